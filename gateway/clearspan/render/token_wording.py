"""Words for a group's token figures, which the terminal and the console share."""

from .. import wording
from ..tracing.schema import Document

PERCENTILES = (50, 99)


def cached_share(tokens: Document) -> str:
    """Say how much of the input the prefix cache supplied."""
    return wording.percent(tokens["cached"] / max(1, tokens["input"]))


def token_time(percentiles: Document | None, percentile: int) -> str:
    """Format one percentile of a time, which a group lacks if it generated too few tokens."""
    return wording.duration(percentiles[f"p{percentile}_ns"]) if percentiles else "-"
