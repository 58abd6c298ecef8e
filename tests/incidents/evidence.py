"""What a server said about a fault, and whether that names the facts."""

import re
from collections.abc import Iterator
from typing import Any

import httpx

from .serving import Server, Table, UnscorableError, model_index

LOG_LINE = re.compile(r"([IWE])\d{4} [\d:.]+ +\d+ (\S+):\d+\] ?(.*)")
NO_GPU_NOISE = re.compile(r"CUDA|CudaDriverHelper|DCGM|NVML|pinned system memory")


def peer_evidence(server: Server) -> list[str]:
    """Return Triton's warnings, errors, stray stderr and model-status reasons."""
    found, stray = [], []
    for line in server.process.log().splitlines():
        if not line.strip() or line.startswith(("+-", "|")) or NO_GPU_NOISE.search(line):
            continue
        match = LOG_LINE.match(line)
        if match is None:
            stray.append(re.sub(r"^\[libprotobuf [^]]*\] ", "", line))
        elif match[1] != "I":
            found.append(match[3].replace("\\n", "\n").replace('\\"', '"'))
    found += [f"{m['name']}: {m['reason']}" for m in model_index(server) if m.get("reason")]
    return [*found, "\n".join(stray)] if stray else found


def values_of(value: Any) -> Iterator[str]:
    """Yield the values, never the keys, of nested JSON; a shape stays whole."""
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, list) and all(isinstance(item, int) for item in value):
        value = str(value)
    if isinstance(value, list):
        for item in value:
            yield from values_of(item)
    elif value is not None:
        yield str(value)


def finding_evidence(server: Server) -> list[str]:
    """Return the text of each warning or error finding."""
    try:
        findings = server.http.get("/debug/findings").raise_for_status().json()["findings"]
    except (httpx.HTTPError, KeyError, ValueError) as error:
        raise UnscorableError(f"GET /debug/findings failed: {type(error).__name__}") from error
    return [
        "\n".join(values_of([finding.get(key) for key in ("message", "hint", "context")]))
        for finding in findings
        if finding.get("severity") in ("warning", "error")
    ]


def normalise(text: str) -> str:
    """Lower the case, and spell locations as `model.py:7` and shapes as `[1,4]`."""
    text = re.sub(r"req-[0-9a-f]{32}", "req", text.lower())
    text = re.sub(r"(\.py|\.pbtxt)\W{1,4}(?:(?:at )?line )?(\d+)", r"\1:\2", text)
    return re.sub(
        r"[\[(] ?(-?\d+(?:, ?-?\d+)*),? ?[\])]",
        lambda m: f"[{m[1].replace(' ', '')}]",
        text,
    )


def names(text: str, fact: list[str]) -> bool:
    """Tell whether the text has a spelling: a whole word, or a stem ending in *."""
    for spelling in fact:
        word = normalise(spelling.removesuffix("*"))
        pattern = re.escape(word)
        if word[0].isalnum():
            pattern = r"(?<!\w)(?<!\d\.)" + pattern
        if word[-1].isalnum() and not spelling.endswith("*"):
            pattern += r"(?![a-z0-9]|_[a-z]|\.\d)"
        if re.search(pattern, text):
            return True
    return False


def unnamed(incident: Table, evidence: list[str]) -> list[list[str]]:
    """Return the facts that the evidence fails to name."""
    texts = evidence if incident.get("together") and evidence else ["\n\n".join(evidence)]
    gaps = [[f for f in incident["must_name"] if not names(normalise(t), f)] for t in texts]
    return min(gaps, key=len)
