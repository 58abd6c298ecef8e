"""Warns when an output is given bytes of shared memory that another tensor is still using.

A request's slices are tracked from its submission until its answer. Inputs may share bytes with
each other, and a request may write its output over its own input, which is copied by then.
"""

from collections.abc import Hashable, Sequence

from msgspec import Struct

from clearspan_engines.findings.catalogue.waste import SHARED_MEMORY_OVERLAP
from clearspan_engines.findings.finding import Finding, clip
from clearspan_engines.protocol.signature import Signature

from .throttle import Throttle

# Each new slice is compared with all on its object. These limits bound that work on the event loop.
_MAX_SLICES_PER_REQUEST = 32
_MAX_SLICES_PER_OBJECT = 512
_MAX_NAME_CHARS = 200


class SliceUse(Struct, eq=False, gc=False):
    """The bytes of a shared-memory object that one tensor of an open request reads or writes."""

    object_id: tuple[int, int]  # This is the object's device and inode.
    start: int
    end: int
    is_output: bool
    tensor: str
    region: str
    key: str
    model: str
    span_id: str


class SharedMemoryOverlaps:
    """Knows the slices of all open requests."""

    def __init__(self) -> None:
        self._open: dict[Hashable, dict[SliceUse, None]] = {}
        self._throttle = Throttle()

    def add(self, signature: Signature, uses: Sequence[SliceUse], now_ns: int) -> Finding | None:
        """Mark a new request's bytes as in use, and return a warning if they already were."""
        conflict = None
        for use in uses[:_MAX_SLICES_PER_REQUEST]:
            if use.start == use.end:
                continue
            others = self._open.setdefault(use.object_id, {})
            # Only the first conflict counts, or each of a request's tensors would flag a request.
            if conflict is None and (other := _find_conflict(use, others)):
                conflict = use, other
            if len(others) < _MAX_SLICES_PER_OBJECT:
                others[use] = None
        if conflict is None:
            return None
        key = signature.model, signature.version, conflict[0].tensor
        return (
            _finding(*conflict, signature.version) if self._throttle.allows(key, now_ns) else None
        )

    def remove(self, uses: Sequence[SliceUse]) -> None:
        """Forget the slices of a request that has been answered, or has ended."""
        for use in uses[:_MAX_SLICES_PER_REQUEST]:
            if (others := self._open.get(use.object_id)) is not None:
                others.pop(use, None)
                if not others:
                    del self._open[use.object_id]


def _find_conflict(use: SliceUse, others: dict[SliceUse, None]) -> SliceUse | None:
    start, end = use.start, use.end
    for other in others:
        if other.start < end and start < other.end:
            output_count = use.is_output + other.is_output
            if output_count == 2 or (output_count == 1 and other.span_id != use.span_id):
                return other
    return None


def _finding(use: SliceUse, other: SliceUse, version: str) -> Finding:
    start, end = max(use.start, other.start), min(use.end, other.end)
    if other.span_id == use.span_id:
        owner = "the same request"
        hint = "give each output its own `shared_memory_offset`, or its own region"
    else:
        owner = f"another request to model `{other.model}` that is still open"
        hint = (
            "give each open request its own `shared_memory_offset` or region, or wait for its "
            "response before using the bytes again"
        )
    place = f"the shared-memory region `{clip(use.region, _MAX_NAME_CHARS)}`"
    if other.region != use.region:
        place = (
            f"the shared-memory regions `{clip(use.region, _MAX_NAME_CHARS)}` and "
            f"`{clip(other.region, _MAX_NAME_CHARS)}`, which are both on the key `{use.key}`"
        )
    return SHARED_MEMORY_OVERLAP(
        f"{_subject(use)} of a request to model `{use.model}` overlaps {_subject(other)} of "
        f"{owner}, so one may overwrite the other in {end - start} bytes of {place}",
        hint,
        model=use.model,
        version=version,
        tensor=use.tensor,
        region=use.region,
        offset_in_object=start,
        overlapping_bytes=end - start,
        other_span_id=other.span_id,
    )


def _subject(use: SliceUse) -> str:
    return f"{'output' if use.is_output else 'input'} `{use.tensor}`"
