"""Finds the line on which a step spent its time, from the stacks that its worker sampled."""

from ..tracing.schema import Document
from .tree import SpanNode


def profile_summary(step: SpanNode) -> Document | None:
    return None
