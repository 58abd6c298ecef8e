"""An element that its datatype cannot hold gets advice on what the client seems to have meant."""

import msgspec
import pytest

from clearspan.frontends.json_codec.tensors import pack_text
from clearspan_engines.findings.finding import Fault


@pytest.mark.parametrize(
    ("datatype", "data", "advice"),
    [
        ("BYTES", [{"b64": "secret"}], "binary tensor"),
        ("BYTES", [{"b64": "secret" * 50_000}], "binary tensor"),
        ("UINT8", {"b64": "secret" * 50_000}, "binary tensor"),
        ("BYTES", [{"text": "secret"}], "JSON in a string"),
        ("BYTES", [255, 216], "UINT8"),
        ("FP32", ["1.5"], "without quotes"),
        ("FP32", [None], '"NaN"'),
        ("FP16", [1e9], "wider datatype"),
        ("INT8", [1, 300], "-128 to 127"),
        ("INT64", [1.5], "whole numbers"),
        ("BOOL", ["true"], "true or false"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_hint_fits_the_element_and_never_quotes_it(datatype, data, advice):
    with pytest.raises(Fault) as caught:
        pack_text("X", datatype, msgspec.Raw(msgspec.json.encode(data)))

    assert advice in caught.value.finding.hint
    assert "secret" not in str(caught.value.finding)
