"""A call to one of the methods other than inference."""

import asyncio
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from clearspan_engines.contract.findings import Fault, Finding

from ..budget import REQUEST_OVERHEAD_BYTES, Claim
from ..errors import malformed
from ..gateway import Gateway
from ..http2.multiplexer import Multiplexer
from ..http2.streams import Stream
from . import messages, status
from .inbox import Message
from .management import APIS, PROBES, Management
from .rpc import Metadata, Rpc


class Method(NamedTuple):
    name: str
    request_type: Any
    response_type: Any


METHODS = {
    f"{service.full_name}/{method.name}": Method(
        method.name,
        getattr(module, method.input_type.name),
        getattr(module, method.output_type.name),
    )
    for module in (service_pb2, health_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if method.name in APIS
}


class MethodCall(Rpc):
    def __init__(
        self,
        method: Method,
        gateway: Gateway,
        streams: Multiplexer,
        stream: Stream,
        metadata: Metadata,
    ) -> None:
        super().__init__(gateway, streams, stream, metadata)
        self._method = method
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        self._inbox.is_for_probe = self._method.name in PROBES

    def refuse(self, finding: Finding) -> None:
        self.gateway.recorder.report_alone(finding)
        self.fail(finding, None)

    def _accept(self, message: Message, claim: Claim | None) -> None:
        held = claim or Claim(self.gateway.budget, "")
        held.keep(max(0, REQUEST_OVERHEAD_BYTES + len(message.data) - held.size))
        self._task = asyncio.create_task(self._answer(message))
        self._task.add_done_callback(lambda _: held.release())

    def _abandon(self, why: str, code: str) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _answer(self, message: Message) -> None:
        gateway, (name, request_type, response_type) = self.gateway, self._method
        try:
            data = b"" if name in PROBES else message.data
            if data and message.is_compressed:
                data = await asyncio.to_thread(messages.unpacked, message, gateway.settings)
            fields = await getattr(Management(gateway), name)(request_type.FromString(data))
            self.outbox.put([response_type(**fields).SerializeToString()])
            self.end(status.OK)
        except DecodeError:
            problem = f"the message is not a {request_type.__name__}"
            self.fail(malformed(problem, "build the client from Triton's .proto").finding, None)
        except Fault as fault:
            self.fail(fault.finding, None)
        except Exception as error:
            self.fail(gateway.recorder.report_bug(error), None)
