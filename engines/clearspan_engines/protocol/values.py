"""What is kept of the values in a model's tensors. The history stores this struct too."""

from typing import Literal

from msgspec import Struct

Side = Literal["input", "output"]


class ValueRange(Struct, array_like=True, gc=False, frozen=True):
    """The typical values of one tensor, over `calls` sampled calls that had different inputs.

    `low`, `high` and `mean` are interquartile means over the calls, of each one's least, greatest
    and mean finite value. The true extremes are not kept, because each would be one client's value.
    """

    side: Side
    tensor: str
    calls: int
    low: float
    high: float
    mean: float
    # This says how much calls vary, so that noise is not taken for a jump. It is the interquartile
    # range of their lows or that of their highs, whichever is wider.
    spread: float
    non_finite_share: float


def format_value(value: float) -> str:
    """Format a value with three significant digits, and with no exponent if it is of usual size."""
    return f"{float(f'{value:.3g}') + 0:g}"  # Adding 0 turns -0 into 0.
