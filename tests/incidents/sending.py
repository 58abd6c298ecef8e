"""Sends an incident's requests, over each protocol, and keeps all that their clients saw."""

import json
import queue
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
import httpx
import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

from .serving import DEADLINE_SECS, Server, Table

Tensors = dict[str, NDArray[Any]]


@dataclass
class Call:
    """One request and all that its client saw."""

    spec: Table
    inputs: Tensors
    id: str = field(default_factory=lambda: f"req-{uuid.uuid4().hex}")
    responses: list[Tensors] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    hung: bool = False


def make_tensor(spec: Table, rng: np.random.Generator) -> NDArray[Any]:
    """Build an input from its `data`, or at random from its `random` shape."""
    dtype = triton_to_np_dtype(spec["type"])
    if "data" in spec:
        return np.array(spec["data"], dtype=dtype)
    shape = [d if isinstance(d, int) else rng.integers(d[0], d[1] + 1) for d in spec["random"]]
    return np.asarray(rng.integers(0, 256, size=shape)).astype(dtype)


def post(server: Server, call: Call, action: str, body: Table) -> list[Table]:
    """POST a JSON body; return the JSON reply, or each server-sent event."""
    url = f"/v2/models/{call.spec['model']}/{action}"
    end = time.monotonic() + DEADLINE_SECS
    content = b""
    try:
        with server.http.stream("POST", url, json={"id": call.id, **body}) as reply:
            for chunk in reply.iter_bytes():
                content += chunk
                if time.monotonic() > end:
                    raise httpx.ReadTimeout("deadline")
    except httpx.TimeoutException:
        call.hung = True
        return []
    except httpx.HTTPError as error:
        call.errors.append(f"connection failed: {error}")
        return []
    text = content.decode(errors="replace")
    documents = []
    for part in re.findall(r"^data: ?(.*)$", text, re.MULTILINE) or ([text] if text else []):
        try:
            document = json.loads(part)
        except ValueError:
            call.errors.append("the reply is not JSON")
            continue
        if "error" in document:
            call.errors.append(str(document["error"]))
        else:
            documents.append(document)
    if reply.is_error and not call.errors:
        call.errors.append(f"HTTP {reply.status_code}")
    return documents


def send_http(server: Server, call: Call) -> None:
    """Send a JSON inference request, built from `inputs` or given as `body`."""
    inputs = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(array.dtype),
            "shape": array.shape,
            "data": array.ravel().tolist(),
        }
        for name, array in call.inputs.items()
    ]
    for document in post(server, call, "infer", call.spec.get("body", {"inputs": inputs})):
        try:
            outputs = document.get("outputs", [])
            call.responses.append(
                {out["name"]: np.array(out["data"]).reshape(out["shape"]) for out in outputs}
            )
        except (KeyError, ValueError):
            call.errors.append("the client cannot decode the reply")


def send_generate(server: Server, call: Call) -> None:
    """Send `body` to the streaming generate endpoint."""
    envelope = {"id", "model_name", "model_version"}
    for event in post(server, call, "generate_stream", call.spec["body"]):
        call.responses.append(
            {
                name: np.array(value)
                for name, value in event.items()
                if name not in envelope and not name.startswith("sequence_")
            }
        )


def to_proto(call: Call) -> Any:
    """Encode a call as a ModelInferRequest."""
    request = service_pb2.ModelInferRequest(model_name=call.spec["model"], id=call.id)
    for name, array in call.inputs.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        if array.dtype == object:
            items = [item.encode() for item in array.ravel()]
            raw = b"".join(len(item).to_bytes(4, "little") + item for item in items)
        else:
            raw = array.tobytes()
        request.raw_input_contents.append(raw)
    return request


def record_proto(call: Call, response: Any) -> None:
    """Decode a ModelInferResponse the way tritonclient does."""
    result = InferResult(response)
    try:
        call.responses.append({out.name: result.as_numpy(out.name) for out in response.outputs})
    except (TypeError, ValueError):
        call.errors.append("the client cannot decode the reply")


def record_rpc_error(call: Call, error: Any, end: float) -> None:
    """Note a failed RPC: a hang if it lasted until about `end`, else an error."""
    if time.monotonic() > end - 0.5:
        call.hung = True
    else:
        call.errors.append(error.details() or "")


def send_grpc(server: Server, call: Call) -> None:
    """Send a unary gRPC request."""
    end = time.monotonic() + DEADLINE_SECS
    try:
        record_proto(call, server.rpc.ModelInfer(to_proto(call), timeout=DEADLINE_SECS))
    except grpc.RpcError as error:
        record_rpc_error(call, error, end)


def send_stream(server: Server, calls: list[Call]) -> None:
    """Send all the calls down one gRPC stream, kept open until each has ended."""
    outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for call in calls:
        request = to_proto(call)
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        outbox.put(request)
    by_id = {call.id: call for call in calls}
    waiting = dict(by_id)
    algorithm = calls[0].spec.get("compression")
    compression = grpc.Compression[algorithm.title()] if algorithm else None
    end = time.monotonic() + DEADLINE_SECS
    try:
        for message in server.rpc.ModelStreamInfer(
            iter(outbox.get, None), timeout=DEADLINE_SECS, compression=compression
        ):
            response = message.infer_response
            call = by_id.get(response.id) or next(iter(waiting.values()), calls[0])
            final = response.parameters.get("triton_final_response")
            if message.error_message:
                call.errors.append(message.error_message)
            elif response.outputs:
                record_proto(call, response)
            if final.bool_param if final is not None else message.error_message:
                waiting.pop(call.id, None)
            if not waiting:
                outbox.put(None)
        for call in waiting.values():
            call.errors.append("the stream was cut short")
    except grpc.RpcError as error:
        for call in waiting.values():
            record_rpc_error(call, error, end)
    finally:
        outbox.put(None)


SENDERS = {
    "http": send_http,
    "raw-http": send_http,
    "generate": send_generate,
    "grpc": send_grpc,
}


def send(server: Server, spec: Table) -> list[Call]:
    """Carry out one [[request]] table."""
    time.sleep(spec.get("wait", 0))
    rng = np.random.default_rng(0)
    calls = [
        Call(
            spec,
            {name: make_tensor(t, rng) for name, t in spec.get("inputs", {}).items()},
        )
        for _ in range(spec.get("repeat", 1))
    ]
    if spec["protocol"] == "stream":
        send_stream(server, calls)
    else:
        sender = SENDERS[spec["protocol"]]
        with ThreadPoolExecutor(spec.get("concurrency", 1)) as pool:
            list(pool.map(lambda c: any(o.hung for o in calls) or sender(server, c), calls))
    return calls
