"""Each target takes any bytes, and raises only if its parser has a bug."""

import json
import math
import os
import struct
from contextlib import suppress
from functools import cache

import msgspec
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from clearspan.frontends.admission import Budget, Reservation, UnreadAnswers
from clearspan.frontends.errors import ErrorFormat
from clearspan.frontends.inference import raw_tensor, read_options
from clearspan.frontends.kserve_grpc import messages
from clearspan.frontends.kserve_http import infer_format
from clearspan.frontends.kserve_http.content_coding import unpack
from clearspan.frontends.shared_memory import SharedMemoryRegions
from clearspan.settings import Settings
from clearspan.transport.http1.connection import Http1Connection, SharedByConnections
from clearspan.transport.http1.write_batcher import WriteBatcher
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol import frames, queries, shared_memory
from clearspan_engines.protocol.packets import Unpacker, pack
from clearspan_engines.protocol.tensors import (
    Tensor,
    byte_size,
    pack_elements,
    to_array,
    unpack_elements,
)

from .http2 import HTTP2_SEEDS, http2_framing

SETTINGS = Settings(max_header_bytes=1024, max_request_bytes=20_000, max_decompressed_bytes=50_000)
REGIONS = SharedMemoryRegions(is_allowed=False)


def _check_refusal(fault):
    assert fault.finding.status in ("INVALID_ARG", "TOO_LARGE", "NOT_FOUND")
    for is_plain in (False, True):
        msgspec.json.encode(ErrorFormat(is_plain).document(fault.finding, None))
    msgspec.msgpack.encode(fault.finding)


def _check_accepted(inputs, options):
    """What a front end lets through can be sent to a worker, and made into arrays there."""
    pack([frames.Execute(1, [frames.Request(1, inputs, (), options)])])
    for tensor in inputs:
        # A wrong number of bytes is refused later, when the request is fitted to its model.
        if byte_size(tensor.datatype, tensor.shape) in (None, len(tensor.data)):
            assert to_array(tensor).shape == tensor.shape


def http_body(data):
    """Up to the first newline is Inference-Header-Content-Length: `-` for none, `=` for right."""
    length, _, body = data.partition(b"\n")
    if length == b"=":
        head, _, tail = body.partition(b"\n")
        length, body = b"%d" % len(head), head + tail
    try:
        head, tail = infer_format.split_body(body, None if length == b"-" else length, SETTINGS)
        if head is not None:
            decoded = infer_format.read_request(head, tail, REGIONS, SETTINGS)
            _check_accepted(decoded.inputs, read_options(head.id or "", decoded.parameters))
    except Fault as fault:
        _check_refusal(fault)


def bytes_tensor(data):
    """The first byte is the number of elements that the client declares."""
    count, raw = sum(data[:1]), data[1:]
    try:
        tensor = raw_tensor("IN", "BYTES", (count,), memoryview(raw))
    except Fault as fault:
        _check_refusal(fault)
        with suppress(ValueError):
            assert len(unpack_elements(raw)) != count
    else:
        assert pack_elements(to_array(tensor).tolist()) == raw


@cache
def memory():
    descriptor = shared_memory.create_file()
    try:
        return shared_memory.SharedMemory(descriptor, is_worker=False)
    finally:
        os.close(descriptor)


def worker_frames(data):
    """The first byte is the size of the pieces, which must make no difference."""

    def read(size):
        unpacker = Unpacker(frames.WorkerFrame, memory().open_block)
        try:
            pieces = (stream[at : at + size] for at in range(0, len(stream), size))
            return pack([frame for piece in pieces for frame in unpacker.feed(piece)])
        except msgspec.DecodeError:
            return None

    stream = data[1:]
    if sum(data[:1]) % 2:  # a right length, which a fuzzer would rarely keep
        stream = struct.pack("<I", len(stream)) + stream
    assert read(1 + sum(data[:1])) == read(1 + len(stream))


def grpc_message(data):
    try:
        expected = service_pb2.ModelInferRequest.FromString(data)
    except DecodeError:
        expected = None
    if split := messages.split_raw_contents(data):
        try:
            rejoined = service_pb2.ModelInferRequest.FromString(split[0])
            rejoined.raw_input_contents.extend(map(bytes, split[1]))
        except DecodeError:
            assert expected is None
        else:  # as text, since NaN equals nothing
            assert str(rejoined) == str(expected)
    try:
        request, raw = messages.parse_request(data, SETTINGS)
        inputs = messages.read_inputs(request, raw, REGIONS, SETTINGS)
        messages.read_requested_outputs(request, REGIONS)
        parameters = messages.read_parameters(request.parameters)
        _check_accepted(inputs, read_options(request.id, parameters))
    except Fault as fault:
        _check_refusal(fault)


class Socket:
    """Stands in for a connection's transport and its tracker, and answers with each body."""

    def __init__(self):
        self.budget = Budget(SETTINGS, ())
        self.written, self.is_closed = b"", False
        self._soon = []
        writes, limits = WriteBatcher(self._soon.append), SETTINGS.connection_limits
        shared = SharedByConnections(limits, self, self.handler, UnreadAnswers, writes)
        self.connection = Http1Connection(shared)
        self.connection.connection_made(self)

    def send(self, data, piece_bytes):
        for at in range(0, len(data), piece_bytes):
            if not self.is_closed:
                self.connection.data_received(data[at : at + piece_bytes])
            while self._soon:
                self._soon.pop()()
        self.connection.connection_lost(None)

    def handler(self, connection, head):
        return _Echo(connection, Reservation(self.budget, ""), head.headers), None

    def write(self, data):
        self.written += data

    def writelines(self, parts):
        self.write(b"".join(parts))

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def get_extra_info(self, name):
        return ("127.0.0.1", 1) if name == "peername" else self

    def ignore(self, *_):
        pass

    abort = pause_reading = write_eof = close
    add = remove = fileno = resume_reading = ignore


class _Echo:
    def __init__(self, connection, reservation, headers):
        self._connection, self._headers, self.reservation = connection, headers, reservation
        self.disconnected = reservation.release

    def start(self, chunks, _size):
        try:
            body = unpack(chunks, self._headers, SETTINGS)
        except Fault as fault:
            self.refuse(fault)
        else:
            self.reservation.release()
            self._connection.respond(200, b"", [body])

    def refuse(self, fault):
        _check_refusal(fault)
        self.reservation.release()
        self._connection.respond(413, b"", [])


def http_framing(data):
    """The first byte is the size of the pieces."""
    socket = Socket()
    socket.send(data[1:], 1 + sum(data[:1]))
    assert socket.budget.in_flight.total == 0
    assert b"User callback error" not in socket.written or b"User callback" in data
    assert not socket.written or socket.written.startswith(b"HTTP/1.1 ")


def _seeds():
    elements = pack_elements([b"one", b"", b"three"])
    entries = [
        {"name": "A", "datatype": "BYTES", "shape": [3], "parameters": {"binary_data_size": 20}},
        {"name": "B", "datatype": "FP16", "shape": [2, 1], "data": [[1.5], [math.nan]]},
        {"name": "C", "datatype": "BF16", "shape": [1], "data": [1e30]},
        {"name": "D", "datatype": "UINT64", "shape": [1], "data": [7]},
        {"name": "E", "datatype": "BYTES", "shape": [1], "data": ['é"\\']},
        {"name": "F", "datatype": "BOOL", "shape": [], "data": True},
    ]
    rest = {
        "id": "r",
        "outputs": [{"name": "O", "parameters": {"classification": 2, "binary_data": True}}],
        "parameters": {"sequence_id": 4, "sequence_start": True, "priority": 1, "own": 0.5},
    }
    request = service_pb2.ModelInferRequest(model_name="m", id="r", raw_input_contents=[elements])
    request.inputs.add(name="A", datatype="BYTES", shape=[3])
    request.inputs.add(name="B", datatype="INT8", shape=[2]).contents.int_contents.extend([1, 2])
    request.outputs.add(name="O").parameters["classification"].int64_param = 2
    request.parameters["timeout"].double_param = 5
    block = msgspec.msgpack.Ext(1, struct.pack("<QQ", 4096, 8))
    outputs = [Tensor("O", "INT64", (1,), block), Tensor("P", "BYTES", (3,), elements)]
    said = [
        frames.Executed(1, 2, 3, 4, 5, [frames.Response(1, outputs)], [], False),
        frames.Logged((1,), 2, "info", "stdout", "text"),
        frames.Ask(1, queries.IsModelReady("m", "1")),
    ]
    post = b"\x10POST /x HTTP/1.1\r\nHost: h\r\n"
    return {
        http_body: [
            b"=\n%b\n%b" % (json.dumps({"inputs": entries, **rest}).encode(), elements),
            b"-\n" + json.dumps({"inputs": entries[1:]}).encode("utf-16"),
        ],
        bytes_tensor: [b"\x03" + elements],
        worker_frames: [b"\x02" + pack(said) * 2, *(b"\x03" + pack([one])[4:] for one in said)],
        grpc_message: [request.SerializeToString()],
        http_framing: [
            post + b"Content-Length: 2\r\nExpect: 100-continue\r\n\r\nhiHEAD / HTTP/1.0\r\n\r\n",
            post + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nTrailer: t\r\n\r\n",
            post + b"Content-Encoding: deflate\r\nContent-Length: 8\r\n\r\nx\x9c\x03\0\0\0\0\x01",
        ],
        http2_framing: HTTP2_SEEDS,
    }


# Each target's name, with the target and good inputs to start from.
TARGETS = {target.__name__: (target, seeds) for target, seeds in _seeds().items()}
