"""Prometheus's two text formats, for families whose names must stay exactly as they are.

prometheus-client would add `_total` to Triton's counters, which empties every existing query.
"""

from collections.abc import Iterable
from typing import NamedTuple

from prometheus_client.utils import floatToGoString


class TextSample(NamedTuple):
    """One line of a metric family. `suffix` is added to the family's name, as in `_bucket`."""

    labels: dict[str, str]
    value: float
    suffix: str = ""


class TextFamily(NamedTuple):
    """A metric family whose name is written exactly as it is given."""

    name: str
    kind: str
    description: str
    samples: list[TextSample]


def render(families: Iterable[TextFamily], *, open_metrics: bool = False) -> bytes:
    """Write the families as text. OpenMetrics ends with `# EOF`, which is left to the caller."""
    lines = []
    for name, kind, description, samples in families:
        title = name
        if open_metrics and kind == "counter":
            # There a counter's samples end in `_total`, and its family's name does not.
            title = name.removesuffix("_total")
            kind = "unknown" if title == name else kind
        help_text = _escape_label(description) if open_metrics else _escape(description)
        lines += [f"# HELP {title} {help_text}\n", f"# TYPE {title} {kind}\n"]
        for labels, value, suffix in samples:
            pairs = ",".join(f'{key}="{_escape_label(text)}"' for key, text in _ordered(labels))
            number = value if isinstance(value, int) else floatToGoString(value)  # type: ignore[no-untyped-call]
            lines.append(f"{name}{suffix}{f'{{{pairs}}}' if pairs else ''} {number}\n")
    return "".join(lines).encode(errors="replace")


def _ordered(labels: dict[str, str]) -> list[tuple[str, str]]:
    """Sort labels as Triton does, with a bucket or a quantile last, since scripts match on that."""
    return sorted(labels.items(), key=lambda label: (label[0] in ("le", "quantile"), label[0]))


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _escape_label(text: str) -> str:
    return _escape(text).replace('"', '\\"')
