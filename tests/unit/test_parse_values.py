import pytest

from clearspan.parse_values import size


@pytest.mark.parametrize(("text", "expected"), [("1", 1), ("0.5k", 512), (" 64 MiB", 64 << 20)])
def test_a_size_may_have_a_fraction_and_a_unit(text, expected):
    assert size(text) == expected


@pytest.mark.parametrize(
    "text", ["0", "0.5", "0.0001k", "", "lots", pytest.param("9" * 400, id="overflow")]
)
def test_a_size_that_comes_to_no_bytes_or_overflows_is_refused(text):
    with pytest.raises(ValueError, match="above 0"):
        size(text)
