"""A call to one of the methods other than inference."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from google.protobuf import symbol_database
from google.protobuf.descriptor import MethodDescriptor
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from clearspan_engines.findings.finding import Fault, Finding

from ...kserve import COLD_IS_READY
from ...tasks import start_task
from ...tracing.recorder import internal_error
from ...transport.grpc.reader import Message
from ...transport.http2.streams import Http2Stream
from ..admission import REQUEST_OVERHEAD_BYTES, Reservation
from ..exchange import FrontendContext
from ..management import MANAGEMENT_QUEUE, Management
from ..management_failures import ManagementFailures
from ..offload import compute
from . import messages, status
from .fields import read_fields
from .management import APIS, PROBES, ManagementMethods, is_failure_recorded
from .rpc import Metadata, Rpc

METHODS = {
    f"{service.full_name}/{method.name}": method
    for module in (service_pb2, health_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if method.name in APIS
}


# This takes a method's name and its request's fields, and gives the encoded response.
AnswerMethod = Callable[[str, Any], Awaitable[bytes]]


def method_answerer(api: Management, report: Callable[[Finding], None]) -> AnswerMethod:
    """Make the function that answers the methods, in the process that has the models."""
    methods, failures = ManagementMethods(api), ManagementFailures(report, api.registry)
    response_types = {method.name: method.output_type.full_name for method in METHODS.values()}

    async def answer(name: str, request: Any) -> bytes:
        with failures.recorded(name) if is_failure_recorded(name, request) else nullcontext():
            fields = await getattr(methods, name)(request)
        response = symbol_database.Default().GetSymbol(response_types[name])(**fields)
        return bytes(response.SerializeToString())

    return answer


class MethodCall(Rpc):
    """One call to a management method, which is answered in a task of its own."""

    def __init__(
        self,
        method: MethodDescriptor,
        answer_method: AnswerMethod,
        context: FrontendContext,
        stream: Http2Stream,
        metadata: Metadata,
    ) -> None:
        super().__init__(context, stream, metadata)
        self._method = method
        self._answer_method = answer_method
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        if self._method.name in PROBES:
            self._inbox.small_call = "a health check"

    def refuse(self, finding: Finding) -> None:
        self.context.core.report(finding)
        self.fail(finding, None)

    def _accept(self, message: Message, reservation: Reservation | None) -> None:
        held = reservation or Reservation(self.context.budget, "")
        held.keep(max(0, REQUEST_OVERHEAD_BYTES + len(message.data) - held.size))
        self._task = start_task(self._answer(message, held))
        self._task.add_done_callback(lambda _: held.release())

    def _abandon(self, why: str, code: str) -> None:
        if self._task is not None:
            self._task.cancel()

    def _read_request(self, message: Message) -> Any:
        is_ignored = self._method.name in PROBES or not message.data
        data = b"" if is_ignored else messages.unpacked(message, self.context.settings)
        return compute(len(data), read_fields, self._method.input_type.full_name, data)

    async def _read_off_loop(self, message: Message, reservation: Reservation) -> Any:
        read = partial(self._read_request, message)
        try:
            return await self.context.offloader.run(MANAGEMENT_QUEUE, read, reservation)
        except Fault as fault:
            self.context.core.report(fault.finding.with_context(operation=self._method.name))
            raise

    async def _answer(self, message: Message, reservation: Reservation) -> None:
        try:
            request = await self._read_off_loop(message, reservation)
            if self._method.name == "ModelReady":
                request.cold_is_ready = COLD_IS_READY.encode() in self.metadata
            self.outbox.put([await self._answer_method(self._method.name, request)])
            self.end(status.OK)
        except Fault as fault:
            self.fail(fault.finding, None)
        except Exception as error:
            self.refuse(internal_error(error))
