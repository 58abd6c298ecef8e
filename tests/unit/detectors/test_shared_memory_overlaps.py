"""Which uses of shared memory are worth a warning."""

import pytest

from clearspan.detectors.shared_memory_overlaps import SharedMemoryOverlaps, SliceUse
from harness.scripted_model import signature


def writes(request, start=0, end=8, *, tensor="OUT", region="results", object_id=1):
    return SliceUse(object_id, start, end, True, tensor, region, "/data", "m", request)


def reads(request, start=0, end=8):
    return SliceUse(1, start, end, False, "IN", "results", "/data", "m", request)


def findings_of(*requests):
    overlaps = SharedMemoryOverlaps()
    return [found for uses in requests if (found := overlaps.add(signature(), uses, 0))]


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([[writes("a")], [writes("b", 7, 16)]], "in 1 bytes of the shared-memory region `results`"),
        ([[writes("a")], [writes("b", region="copy")]], "both on the key `/data`"),
        ([[writes("a"), writes("a", 4, 12, tensor="MORE")]], "`OUT` of the same request"),
        ([[reads("a")], [writes("b")]], "overlaps input `IN` of another request"),
        ([[writes("a")], [reads("b")]], "overlaps output `OUT` of another request"),
    ],
)
def test_an_output_over_bytes_that_are_in_use_is_reported(requests, words):
    (finding,) = findings_of(*requests)

    assert (finding.code, finding.severity) == ("shared_memory_overlap", "warning")
    assert words in finding.message


@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([[writes("a", 8, 16)], [writes("b")], [writes("c", 16, 24)]], id="adjacent"),
        pytest.param([[writes("a")], [writes("b", object_id=2)]], id="another object"),
        pytest.param([[reads("a")], [reads("b")]], id="a shared input"),
        pytest.param([[writes("a"), reads("a")]], id="in place"),
        pytest.param([[writes("a")], [writes("b", 4, 4)]], id="empty"),
    ],
)
def test_safe_sharing_is_not_reported(requests):
    assert findings_of(*requests) == []


def test_bytes_may_be_used_again_after_the_answer():
    overlaps, first = SharedMemoryOverlaps(), [writes("a"), reads("a", 8, 16)]
    overlaps.add(signature(), first, 0)

    overlaps.remove(first)

    assert overlaps.add(signature(), [writes("b", 0, 16)], 0) is None


def test_one_request_a_minute_is_flagged_however_many_of_its_tensors_overlap():
    overlaps = SharedMemoryOverlaps()

    def is_flagged(secs):
        uses = [writes(str(secs)), writes(str(secs), 8, 16, tensor="MORE")]
        return overlaps.add(signature(), uses, secs * 10**9)

    assert list(filter(is_flagged, range(100))) == [1, 61]
