"""Warns when large tensors travel as JSON, and converting them is much of a request's time.

Only a request whose body or response is converted off the event loop is timed, so that a small one
costs nothing.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from clearspan_engines.findings.catalogue.waste import LARGE_JSON_TENSOR
from clearspan_engines.findings.finding import Finding
from clearspan_engines.protocol.signature import Signature
from clearspan_engines.protocol.tensors import Tensor

from ..wording import duration
from .throttle import Throttle

_MIN_NUMBERS = 50_000
_MIN_CONVERSION_NS = 5_000_000
_MIN_SHARE = 0.2
# One request proves little, because it may have waited for a helper process to start.
_MIN_STREAK = 3
_MAX_MODELS = 1024


@dataclass(frozen=True)
class JsonConversion:
    """The decoding of a request's inputs, or the encoding of its outputs."""

    is_input: bool
    took_ns: int
    numbers: int
    largest_tensor: str


def measure_conversion(
    tensors: Iterable[Tensor], took_ns: int, *, is_input: bool
) -> JsonConversion | None:
    """Describe the conversion of tensors from or to JSON. Returns None if they are small."""
    # Strings are left out, since they are about as cheap in JSON as in binary.
    counts = {t.name: math.prod(t.shape) for t in tensors if t.datatype != "BYTES"}
    if (numbers := sum(counts.values())) < _MIN_NUMBERS:
        return None
    return JsonConversion(is_input, took_ns, numbers, max(counts, key=counts.__getitem__))


class JsonTensors:
    """Counts, for each model, the requests in a row for which JSON was costly."""

    def __init__(self) -> None:
        self._streaks: dict[str, int] = {}
        self._throttle = Throttle()

    def inspect(
        self,
        signature: Signature,
        conversions: tuple[JsonConversion, ...],
        start_ns: int,
        now_ns: int,
        *,
        has_binary_form: bool,
    ) -> Finding | None:
        """Judge an answered request. `has_binary_form` says if its route takes binary tensors."""
        model, total_ns = signature.model, now_ns - start_ns
        json_ns = sum(conversion.took_ns for conversion in conversions)
        streak = self._streaks.pop(model, 0) + 1
        if json_ns < max(_MIN_CONVERSION_NS, _MIN_SHARE * total_ns):
            return None
        self._streaks[model] = streak
        if len(self._streaks) > _MAX_MODELS:
            del self._streaks[next(iter(self._streaks))]
        if streak < _MIN_STREAK or not self._throttle.allows((model, signature.version), now_ns):
            return None
        tensors = " and ".join(
            f"{'input' if each.is_input else 'output'} `{each.largest_tensor}`"
            for each in conversions
        )
        numbers = sum(conversion.numbers for conversion in conversions)
        return LARGE_JSON_TENSOR(
            f"a request to model `{model}` spent {duration(json_ns)} of its {duration(total_ns)} "
            f"on converting {numbers:,} numbers that travel as JSON text, mostly in {tensors}",
            _hint(conversions, has_binary_form=has_binary_form),
            model=model,
            version=signature.version,
            # The input comes first. Choosing by time would make the name vary, and defeat muting.
            tensor=conversions[0].largest_tensor,
            elements=numbers,
            json_ms=json_ns // 10**6,
            request_ms=total_ns // 10**6,
        )


def _hint(conversions: tuple[JsonConversion, ...], *, has_binary_form: bool) -> str:
    if not has_binary_form:
        return "`generate` speaks only JSON; call `infer` with binary tensors, or use gRPC"
    remedies = [
        "send inputs as binary tensors (`binary_data=True` in tritonclient, or the parameter "
        "`binary_data_size`)"
        if conversion.is_input
        else 'ask for binary outputs (the request parameter `"binary_data_output": true`, or '
        "`binary_data=True` on each output)"
        for conversion in conversions
    ]
    return f"{' and '.join(remedies)}; or use gRPC or shared memory"
