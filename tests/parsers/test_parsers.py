"""What is well formed comes back unchanged, however it is cut up; all else is refused clearly."""

import gzip
import json
import struct

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from clearspan.frontends.inference import raw_tensor
from clearspan.frontends.json_codec import depth as json_depth
from clearspan.frontends.kserve_grpc import messages
from clearspan.frontends.kserve_http import infer_format
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol import frames
from clearspan_engines.protocol.packets import Unpacker, pack
from clearspan_engines.protocol.tensors import DTYPES, Tensor, pack_elements, to_array
from harness import grpc_request
from parsers.targets import REGIONS, SETTINGS, TARGETS, Socket, memory

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
NUMERIC = sorted(DTYPES.keys() - {"BYTES", "BF16"})
JSON = st.recursive(
    st.none() | st.text('[]{}"\\a', max_size=6),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[{"\\', max_size=3), inner),
    max_leaves=12,
)


@st.composite
def tensors(draw):
    datatype, shape = draw(st.sampled_from([*NUMERIC, "BYTES", "BYTES"])), draw(SHAPES)
    if datatype == "BYTES":
        count = int(np.prod(shape))
        texts = draw(st.lists(st.text(max_size=5), min_size=count, max_size=count))
        return Tensor("T", datatype, shape, pack_elements(texts))
    elements = {"allow_nan": False} if datatype.startswith("FP") else None
    array = draw(arrays.arrays(DTYPES[datatype], shape, elements=elements))
    return Tensor("T", datatype, shape, array.tobytes())


def plain(inputs):
    return [(tensor.datatype, tensor.shape, bytes(tensor.data)) for tensor in inputs]


@pytest.mark.parametrize("name", TARGETS)
@given(data=st.data())
def test_damaged_input_is_read_or_refused(name, data):
    target, seeds = TARGETS[name]
    damaged = bytearray(data.draw(st.sampled_from(seeds)))
    for _ in range(data.draw(st.integers(0, 4))):
        at = data.draw(st.integers(0, len(damaged)))
        damaged[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    target(bytes(damaged))


@given(st.lists(st.tuples(tensors(), st.booleans()), max_size=4))
def test_an_http_body_gives_back_its_json_and_binary_tensors(sent):
    entries, tail = [], b""
    for tensor, is_binary in sent:
        entries.append({"name": "T", "datatype": tensor.datatype, "shape": tensor.shape})
        if is_binary:
            entries[-1]["parameters"] = {"binary_data_size": len(tensor.data)}
            tail += tensor.data
        else:
            entries[-1]["data"] = to_array(tensor).tolist()
    head = json.dumps({"inputs": entries}, default=bytes.decode).encode()

    def read(body):
        parts = infer_format.split_body(body, b"%d" % len(head), SETTINGS)
        return infer_format.read_request(*parts, REGIONS, SETTINGS).inputs

    assert plain(read(head + tail)) == plain(tensor for tensor, _ in sent)
    for wrong in (head + tail + b"\0", (head + tail)[:-1]):
        with pytest.raises(Fault):
            read(wrong)


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=6), st.integers(1, 80))
def test_bytes_elements_come_back_and_a_cut_is_noticed(elements, cut):
    raw, shape = pack_elements(elements), (len(elements),)
    assert to_array(raw_tensor("T", "BYTES", shape, raw)).tolist() == elements
    with pytest.raises(Fault):
        raw_tensor("T", "BYTES", shape, raw[:-cut])


@given(st.lists(st.lists(tensors(), max_size=2), max_size=4), st.integers(1, 60))
def test_frames_come_back_in_order_from_pieces_of_any_size(outputs, size):
    sent = [frames.Response(call, each) for call, each in enumerate(outputs)]
    stream = pack(sent[:2]) + pack(sent[2:])
    unpacker = Unpacker(frames.WorkerFrame, memory().open_block)
    pieces = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert [frame for piece in pieces for frame in unpacker.feed(piece)] == sent


@pytest.mark.parametrize(
    "reference",
    [b"short", *(struct.pack("<QQ", *at) for at in [(0, 8), (4096, 2**40), (2**63, 1)])],
)
def test_a_block_outside_the_pools_is_a_frame_that_cannot_be_read(reference):
    tensor = Tensor("T", "INT8", (8,), msgspec.msgpack.Ext(1, reference))
    with pytest.raises(msgspec.DecodeError):
        Unpacker(frames.WorkerFrame, memory().open_block).feed(pack([frames.Response(1, [tensor])]))


def test_a_frame_that_nests_too_deeply_cannot_be_read():
    body = pack([frames.Answer(1, "deep")])[4:].replace(b"\xa4deep", b"\x91" * 50_000 + b"\x01")
    with pytest.raises(msgspec.DecodeError):
        Unpacker(frames.WorkerFrame, memory().open_block).feed(struct.pack("<I", len(body)) + body)


@given(st.lists(st.integers(0, 40_000), max_size=4), st.text(max_size=200))
def test_a_large_grpc_message_gives_the_same_tensors_as_protobuf(sizes, id):
    inputs = {f"T{n}": np.arange(size, dtype=np.int32) for n, size in enumerate(sizes)}
    request, raw = messages.parse_request(
        grpc_request("m", inputs, id=id).SerializeToString(), SETTINGS
    )
    read = messages.read_inputs(request, raw, REGIONS, SETTINGS)
    assert request.id == id
    assert [bytes(tensor.data) for tensor in read] == [a.tobytes() for a in inputs.values()]


@given(JSON, st.integers(1, 9))
def test_json_depth_is_exact_whatever_its_strings_hold(value, piece_bytes):
    def depth(item):
        inner = item.values() if isinstance(item, dict) else item
        return 1 + max(map(depth, inner), default=0) if isinstance(item, (list, dict)) else 0

    text = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_depth, "_PIECE_BYTES", piece_bytes)
        json_depth.check_depth(text, depth([value]))
        with pytest.raises(Fault):
            json_depth.check_depth(text, depth(value))


@given(
    st.lists(st.tuples(st.binary(max_size=3000), st.booleans(), st.booleans()), max_size=4),
    st.integers(1, 5000),
)
def test_pipelined_bodies_are_answered_in_order_from_pieces_of_any_size(requests, size):
    stream = expected = b""
    for body, is_chunked, is_packed in requests:
        expected += b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        stream += b"POST / HTTP/1.1\r\nhost: h\r\n" + b"content-encoding: gzip\r\n" * is_packed
        body = gzip.compress(body) if is_packed else body
        if is_chunked:
            chunks = [body[at : at + 7] for at in range(0, len(body), 7)] + [b""]
            framed = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
            stream += b"transfer-encoding: chunked\r\n\r\n" + framed
        else:
            stream += b"content-length: %d\r\n\r\n%b" % (len(body), body)
    socket = Socket()
    socket.send(stream, size)
    assert socket.written == expected
