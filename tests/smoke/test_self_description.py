"""The server describes itself on both protocols."""

import re

import grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from harness.server import CHANNEL_OPTIONS


def test_each_get_route_of_the_openapi_document_is_served(server):
    paths = server.http.get("/openapi.json").json()["paths"]

    assert {"/v2/models/{model}/infer", "/v1/chat/completions", "/debug/traces"} <= set(paths)
    for path, item in paths.items():
        if "get" in item and "servers" not in item:
            response = server.http.get(re.sub(r"\{\w+\}", "1", path))
            assert response.is_success or "there is no endpoint" not in response.text, path


def test_reflection_lists_the_inference_service_and_finds_its_methods(server):
    with grpc.insecure_channel(server.address["grpc"], CHANNEL_OPTIONS) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)

        assert "inference.GRPCInferenceService" in database.get_services()
        (service,) = database.FindFileContainingSymbol("inference.GRPCInferenceService").service
        assert "ModelInfer" in [method.name for method in service.method]
