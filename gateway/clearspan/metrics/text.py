"""Prometheus's text format, for families whose names must stay exactly as they are.

prometheus-client would add `_total` to Triton's counters, which empties every existing query.
"""

from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client.utils import floatToGoString


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float
    suffix: str = ""


class Family(NamedTuple):
    name: str
    kind: str
    description: str
    samples: list[Sample]


def render(families: Iterable[Family]) -> bytes:
    lines = []
    for name, kind, description, samples in families:
        lines += [f"# HELP {name} {_escape(description)}\n", f"# TYPE {name} {kind}\n"]
        for labels, value, suffix in samples:
            pairs = ",".join(f'{key}="{_escape_label(text)}"' for key, text in labels.items())
            number = value if isinstance(value, int) else floatToGoString(value)  # type: ignore[no-untyped-call]
            lines.append(f"{name}{suffix}{f'{{{pairs}}}' if pairs else ''} {number}\n")
    return "".join(lines).encode(errors="replace")


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _escape_label(text: str) -> str:
    return _escape(text).replace('"', '\\"')
