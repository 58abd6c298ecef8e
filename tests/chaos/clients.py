"""Four ways to send one request. Each gives the rows that came back, and the error if any."""

import asyncio
import json
from contextlib import suppress

import grpc
import numpy as np
from tritonclient.grpc import service_pb2_grpc

from harness import grpc_request
from harness.launch import HOST
from harness.server import CHANNEL_OPTIONS


def _rows(response):
    return [np.frombuffer(raw, np.int32).tolist() for raw in response.raw_output_contents]


class Http:
    """One keep-alive connection, on which a stray answer would be taken for the next one's."""

    def __init__(self, port):
        self._port, self._writer = port, None

    def close(self):
        if self._writer is not None:
            self._writer.transport.abort()
            self._writer = None

    async def send(self, path, body, headers="", missing=0):
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_connection(HOST, self._port)
        headers += "host: localhost\r\n"
        head = f"POST {path} HTTP/1.1\r\n{headers}content-length: {len(body) + missing}\r\n\r\n"
        self._writer.write(head.encode() + body)

    async def post(self, path, body, headers=""):
        try:
            await self.send(path, body, headers)
            return await self._receive()
        except BaseException:  # which is how this protocol cancels
            self.close()
            raise

    async def _receive(self):
        reader = self._reader
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers:
            size = int(await reader.readline(), 16)
            body += (await reader.readexactly(size + 2))[:-2]
            if not size:
                break
        return int(status.split()[1]), headers, body

    async def infer(self, model, row, parameters):
        entry = {"name": "IN", "datatype": "INT32", "shape": [1, len(row)]}
        entry["parameters"] = {"binary_data_size": row.nbytes}
        parameters = parameters | {"binary_data_output": True}
        head = json.dumps({"inputs": [entry], "parameters": parameters}).encode()
        length = "inference-header-content-length"
        status, headers, body = await self.post(
            f"/v2/models/{model}/infer", head + row.tobytes(), f"{length}: {len(head)}\r\n"
        )
        if status != 200:
            return [], json.loads(body)["error"]
        return [np.frombuffer(body[int(headers[length]) :], np.int32).tolist()], ""

    async def generate_stream(self, model, row, parameters):
        fields = json.dumps({"IN": row.tolist(), **parameters}).encode()
        *_, body = await self.post(f"/v2/models/{model}/generate_stream", fields)
        events = [json.loads(line.removeprefix(b"data:")) for line in body.splitlines() if line]
        errors = [event["error"] for event in events if "error" in event]
        return [event["OUT"] for event in events if "OUT" in event], "".join(errors[:1])


class Grpc:
    """Unary calls, and one long stream that all the clients share."""

    def __init__(self, address, complain):
        self.channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        self._complain = complain
        self._open, self._sent = {}, 0
        self._outbox = asyncio.Queue()
        self._reader = asyncio.create_task(self._read(self._stub.ModelStreamInfer(self._write())))

    async def close(self):
        self._outbox.put_nowait(None)
        await self._reader
        await self.channel.close()

    async def infer(self, model, row, parameters):
        try:
            request = grpc_request(model, {"IN": row[None]}, parameters)
            return _rows(await self._stub.ModelInfer(request)), ""
        except grpc.aio.AioRpcError as error:
            return [], error.details()

    async def own_stream(self, model, row, parameters):
        request = grpc_request(model, {"IN": row[None]}, parameters)
        call = self._stub.ModelStreamInfer(iter([request]))
        try:
            messages = [message async for message in call]
        finally:
            call.cancel()
        rows = [row for message in messages for row in _rows(message.infer_response)]
        return rows, next(filter(None, (message.error_message for message in messages)), "")

    async def shared_stream(self, model, row, parameters):
        self._sent += 1
        parameters = parameters | {"triton_enable_empty_final_response": True}
        request = grpc_request(model, {"IN": row[None]}, parameters, id=str(self._sent))
        rows, errors, end = self._open[request.id] = [], [], asyncio.Event()
        self._outbox.put_nowait(request)
        await end.wait()
        return rows, "".join(errors[:1])

    async def _write(self):
        while request := await self._outbox.get():
            yield request

    async def _read(self, call):
        with suppress(asyncio.CancelledError):
            async for message in call:
                response = message.infer_response
                if response.id not in self._open:
                    self._complain("duplicated", f"a message for {response.id} after its end")
                    continue
                rows, errors, end = self._open[response.id]
                rows += _rows(response)
                errors += filter(None, [message.error_message])
                if response.parameters["triton_final_response"].bool_param:
                    del self._open[response.id]
                    end.set()
