"""Values that are written as source come back exactly, and never as code."""

import ast
import random

import numpy as np
import pytest

from clearspan.replay.python_source import array_literal, comment, literal
from clearspan_engines.protocol.tensors import ITEM_BYTES, Tensor, pack_elements, to_bytes


@pytest.mark.parametrize("seed", range(5))
def test_any_text_is_one_literal_or_only_a_comment(seed):
    rng = random.Random(seed)
    for _ in range(200):
        text = "".join(rng.choices("'\"\\\n\r\0\x0c #a{é\u2028", k=rng.randrange(120)))

        assert ast.literal_eval(literal(text)) == text
        assert ast.literal_eval(literal(text.encode())) == text.encode()
        assert ast.parse("\n".join(comment(text))).body == []


@pytest.mark.parametrize("datatype", [*ITEM_BYTES, "BYTES"])
def test_an_array_in_the_source_has_the_same_bits(datatype):
    rng, written = random.Random(0), 0
    for shape in [(), (0, 2), (1,), (1, 2)] * 50:
        count = int(np.prod(shape))
        if datatype == "BYTES":
            data = pack_elements(rng.choice([b"", b"a\0", b"\xff", b"'"]) for _ in range(count))
        else:
            data = rng.randbytes(count * ITEM_BYTES[datatype])
        if source := array_literal(Tensor("X", datatype, shape, data)):
            array = eval(source, {"np": np})
            assert (array.shape, to_bytes(array, datatype)) == (shape, data), source
            written += 1

    assert written >= 50
