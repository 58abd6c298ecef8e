"""The gRPC listener."""

import resource
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2
from tritonclient.grpc import service_pb2

from clearspan_engines.contract.findings import Fault

from ...settings import Settings
from ..errors import malformed
from ..gateway import Gateway
from .intake import Intake
from .management import APIS, PROBES, Fields, Management
from .status import abort
from .stream import Streams
from .unary import SERVICE, model_infer

_MAX_MESSAGE_BYTES = 2**31 - 1
_WINDOW_BYTES = 1 << 20
# Each setting grpc_NAME is the channel option grpc.VALUE.
_CHANNEL_OPTIONS = {
    "keepalive_time": "keepalive_time_ms",
    "keepalive_timeout": "keepalive_timeout_ms",
    "keepalive_permit_without_calls": "keepalive_permit_without_calls",
    "http2_max_pings_without_data": "http2.max_pings_without_data",
    "http2_min_recv_ping_interval_without_data": "http2.min_ping_interval_without_data_ms",
    "http2_max_ping_strikes": "http2.max_ping_strikes",
    "max_connection_age": "max_connection_age_ms",
    "max_connection_age_grace": "max_connection_age_grace_ms",
}


class GrpcServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._streams = Streams(gateway)
        self._intake = Intake(gateway.settings)

    async def listen(self, address: str, port: int) -> int:
        """Returns the port, which the system chooses if it is 0. Raises OSError."""
        settings = self._gateway.settings
        compresses = settings.grpc_infer_response_compression_level != "none"
        self._server = grpc.aio.server(
            handlers=[self._inference_service(), self._health_service()],
            options=_channel_options(settings),
            compression=grpc.Compression.Gzip if compresses else None,
        )
        host = f"[{address}]" if ":" in address and not address.startswith("[") else address
        try:
            bound = self._bind(f"{host}:{port}")
        except RuntimeError as error:
            raise OSError("the address is in use, or is not this machine's") from error
        await self._server.start()
        return bound

    async def drain(self, grace_secs: float) -> None:
        """Take no new call, and return when the open ones are over or the time is."""
        self._streams.drain()
        await self._server.stop(grace_secs)

    def _bind(self, address: str) -> int:
        tls = self._gateway.access.grpc_tls
        if tls is None:
            return self._server.add_insecure_port(address)
        credentials = grpc.ssl_server_credentials(
            [(tls.key, tls.chain)], tls.roots, bool(tls.roots)
        )
        return self._server.add_secure_port(address, credentials)

    def _inference_service(self) -> grpc.GenericRpcHandler:
        gateway = self._gateway
        # On the wire stream-unary is the same as unary, but it can refuse or wait before it reads.
        handlers: dict[str, Any] = {
            "ModelInfer": grpc.stream_unary_rpc_method_handler(
                partial(model_infer, gateway, self._intake)
            ),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._streams.serve),
        }
        management = Management(gateway)
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            if answer := getattr(management, method.name, None):
                request_type = getattr(service_pb2, method.input_type.name)
                response_type = getattr(service_pb2, method.output_type.name)
                handlers[method.name] = self._unary(
                    method.name, answer, request_type, response_type
                )
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _health_service(self) -> grpc.GenericRpcHandler:
        async def check(_request: Any) -> Fields:
            return {"status": "SERVING" if self._gateway.is_ready() else "NOT_SERVING"}

        handler = self._unary(
            "Check", check, health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
        )
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": handler})

    def _unary(
        self,
        method: str,
        answer: Callable[[Any], Awaitable[Fields]],
        request_type: Any,
        response_type: Any,
    ) -> Any:
        gateway, api, is_probe = self._gateway, APIS[method], method in PROBES

        async def handle(_requests: Any, context: Any) -> bytes:
            try:
                metadata = dict(context.invocation_metadata())
                if refusal := gateway.access.check_grpc(api, metadata, needs_key=not is_probe):
                    gateway.recorder.report_alone(refusal.finding)
                    raise refusal
                # A probe's message is empty, and anyone may call it.
                request = request_type.FromString(
                    b"" if is_probe else await self._intake.read(context)
                )
                return bytes(response_type(**await answer(request)).SerializeToString())
            except DecodeError:
                message = f"the message is not a {request_type.__name__}"
                finding = malformed(message, "build the client from Triton's .proto").finding
            except Fault as fault:
                finding = fault.finding
            except Exception as error:
                finding = gateway.recorder.report_bug(error)
            return await abort(context, finding, None)

        return grpc.stream_unary_rpc_method_handler(handle)


def _channel_options(settings: Settings) -> list[tuple[str, int]]:
    given = {
        f"grpc.{option}": getattr(settings, f"grpc_{name}")
        for name, option in _CHANNEL_OPTIONS.items()
    }
    # HTTP counts its descriptors one by one. These it cannot, and workers need some too.
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    given |= {
        "grpc.max_allowed_incoming_connections": min(settings.max_connections, descriptors // 2),
        "grpc.max_metadata_size": settings.max_header_bytes,
        "grpc.absolute_max_metadata_size": settings.max_header_bytes,
        "grpc.server_handshake_timeout_ms": 1000 * settings.half_sent_secs,
    }
    return [
        # On by default, which lets a second server take a port that is in use without a word.
        ("grpc.so_reuseport", int(settings.reuse_grpc_port)),
        ("grpc.max_receive_message_length", min(_MAX_MESSAGE_BYTES, settings.max_request_bytes)),
        # With a window that adapts, each call that waits to be read would buffer 4 MiB or more.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.http2.max_frame_size", _WINDOW_BYTES),
        ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
        *((name, min(int(v), _MAX_MESSAGE_BYTES)) for name, v in given.items() if v is not None),
    ]
