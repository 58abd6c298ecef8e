"""Answers reflection requests from the descriptors of the services that this server has."""

from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from tritonclient.grpc import service_pb2

from ...transport.refusals import malformed


def answerer() -> Callable[[bytes], bytes]:
    """Make the function that turns an encoded request into its response, or raises Fault."""
    pool, services = _describe_services()
    servicer = reflection.ReflectionServicer(services, pool)
    # The pool finds the file of every kind of symbol but a method, so its service stands in.
    services_of_methods = {
        method.full_name: name
        for name in services
        for method in pool.FindServiceByName(name).methods
    }

    def answer(data: bytes) -> bytes:
        try:
            request = reflection_pb2.ServerReflectionRequest.FromString(data)
        except DecodeError:
            problem = f"the message of {len(data)} bytes is not a ServerReflectionRequest"
            raise malformed(problem, "use a reflection client, such as grpcurl") from None
        asked = request
        if service := services_of_methods.get(request.file_containing_symbol):
            asked = reflection_pb2.ServerReflectionRequest(file_containing_symbol=service)
        (response,) = servicer.ServerReflectionInfo([asked], None)
        response.original_request.CopyFrom(request)
        return bytes(response.SerializeToString())

    return answer


def _describe_services() -> tuple[Any, list[str]]:
    """Return a pool with the files of this server's services, and those services' names.

    The default pool would also give out whatever else the process has imported.
    """
    # Clients look up ErrorInfo in order to print an error's details.
    modules = (service_pb2, health_pb2, reflection_pb2, error_details_pb2)
    files = _with_imports(module.DESCRIPTOR for module in modules)
    protos = [*files.values(), _reflection_v1()]
    pool = DescriptorPool()
    for proto in protos:
        pool.Add(proto)
    names = [f"{proto.package}.{service.name}" for proto in protos for service in proto.service]
    return pool, names


def _with_imports(files: Iterable[Any]) -> dict[str, FileDescriptorProto]:
    """Map the name of each file to its contents, with each file after those that it imports."""
    protos: dict[str, FileDescriptorProto] = {}
    for file in files:
        protos |= _with_imports(file.dependencies)
        protos[file.name] = _file_proto(file)
    return protos


def _file_proto(file: Any) -> FileDescriptorProto:
    proto = FileDescriptorProto.FromString(file.serialized_pb)
    for message in proto.message_type:
        _add_json_names(message, file.message_types_by_name[message.name])
    return proto


def _add_json_names(message: DescriptorProto, descriptor: Any) -> None:
    """Restore what Python's generated code leaves out.

    Without these names, grpcurl would print other keys than it does when given the .proto file.
    """
    for field in message.field:
        field.json_name = descriptor.fields_by_name[field.name].json_name
    for nested in message.nested_type:
        _add_json_names(nested, descriptor.nested_types_by_name[nested.name])


def _reflection_v1() -> FileDescriptorProto:
    """Describe v1, which grpcio does not ship. It differs from v1alpha only in its package."""
    proto = _file_proto(reflection_pb2.DESCRIPTOR)
    proto.name, proto.package = "grpc/reflection/v1/reflection.proto", "grpc.reflection.v1"
    proto.ClearField("options")  # These mark v1alpha as deprecated.
    for message in proto.message_type:
        for field in message.field:
            if field.type_name:
                field.type_name = field.type_name.replace(".v1alpha.", ".v1.")
    for method in proto.service[0].method:
        method.input_type = method.input_type.replace(".v1alpha.", ".v1.")
        method.output_type = method.output_type.replace(".v1alpha.", ".v1.")
    return proto
