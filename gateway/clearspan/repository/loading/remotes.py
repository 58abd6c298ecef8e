"""Loads a model with `backend: "remote"`: its parameters, and its tensors if it declares none."""

import asyncio
import dataclasses
import os
from collections.abc import Callable
from typing import TypeVar

import grpc
from tritonclient.grpc import service_pb2

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID
from clearspan_engines.findings.catalogue.remotes import REMOTE_UNAVAILABLE
from clearspan_engines.findings.finding import Fault
from clearspan_engines.findings.nearby import describe_folder

from ...models.remote.endpoints import Endpoint, Endpoints, Target, describe_failure
from ...models.remote.model import RemoteModel, no_endpoint
from ...parse_values import boolean, seconds
from ...tracing.recorder import Recorder
from ...tracing.records import Record
from .. import fingerprint
from ..aliases import copy_aliases
from ..checks.remote import read_hosts
from ..model_source import ModelSource, signature_of

T = TypeVar("T")
_FIRST_CHECK_SECS = 2.0


async def load_remote(
    source: ModelSource, version: int, recorder: Recorder, record: Record
) -> RemoteModel:
    """Connect to a remote model's endpoints. Raises Fault.

    A model that declares its tensors loads even while no endpoint is ready. One that does not must
    wait for an endpoint, to copy them from its config.
    """
    target = await asyncio.to_thread(_read_target, source)

    def on_down(endpoint: Endpoint) -> None:
        finding = REMOTE_UNAVAILABLE(
            f"endpoint {endpoint.address} of remote model `{source.name}` is down: "
            f"{endpoint.problem}",
            "it gets requests again as soon as it is ready",
            model=source.name,
            where=endpoint.name,
        )
        recorder.report_alone(finding.with_severity("warning"))

    endpoints = Endpoints(target, on_down)
    try:
        has_tensors = source.config.input or source.config.output
        first = await endpoints.wait_ready(_FIRST_CHECK_SECS)
        if first is None:
            recorder.report(no_endpoint(source.name, endpoints).with_severity("warning"), record)
        if not has_tensors:
            first = first or await endpoints.wait_ready(target.connect_secs)
            if first is None:
                raise Fault(no_endpoint(source.name, endpoints))
            source = await _with_remote_tensors(source, target, first)
        digest = await asyncio.to_thread(fingerprint.digest, source, version)
    except BaseException:
        await endpoints.close()
        raise
    signature = signature_of(source, version)
    return RemoteModel(signature, source.config, digest, recorder, target, endpoints)


async def _with_remote_tensors(
    source: ModelSource, target: Target, endpoint: Endpoint
) -> ModelSource:
    request = service_pb2.ModelConfigRequest(name=target.model, version=target.version)
    try:
        answer = await endpoint.stub.ModelConfig(
            request, timeout=target.connect_secs, metadata=target.metadata
        )
    except grpc.aio.AioRpcError as error:
        message = (
            f"remote model `{source.name}` declares no tensors, and {endpoint.address} did not "
            f"give the config of `{target.model}`: {describe_failure(error)}"
        )
        hint = "let this server read the config there, or list `input` and `output` in config.pbtxt"
        raise Fault(source.finding(REMOTE_UNAVAILABLE, ("backend",), message, hint)) from None
    theirs, config = answer.config, type(source.config)()
    config.CopyFrom(source.config)
    config.max_batch_size = theirs.max_batch_size
    config.model_transaction_policy.CopyFrom(theirs.model_transaction_policy)
    config.input.extend(theirs.input)
    config.output.extend(theirs.output)
    copy_aliases(theirs, config)
    for tensor in (*config.input, *config.output):  # The remote server does the reshaping.
        tensor.ClearField("reshape")
    for tensor in config.output:
        tensor.ClearField("label_filename")
    return dataclasses.replace(source, config=config)


def _read_target(source: ModelSource) -> Target:
    given = source.parameters

    def read(key: str, parse: Callable[[str], T], default: T) -> T:
        try:
            return parse(given[key]) if given.get(key) else default
        except (OSError, ValueError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            message = f"{key} of remote model `{source.name}` is `{given[key]}`: {why}"
            path = ("parameters", key)
            hint = "correct it"
            if isinstance(error, OSError):
                nearby = describe_folder(source.directory, source.directory, source.label)
                hint = f"check the path, which starts at the model's folder if relative; {nearby}"
            raise Fault(source.finding(CONFIG_INVALID, path, message, hint)) from None

    def pem(key: str) -> bytes | None:
        return read(key, lambda path: (source.directory / path).read_bytes(), None)

    credentials = None
    if read("tls", boolean, any(key.startswith("tls_") for key in given)):
        credentials = grpc.ssl_channel_credentials(
            pem("tls_root_cert"), pem("tls_client_key"), pem("tls_client_cert")
        )
    return Target(
        read_hosts(given["endpoint"]),
        given.get("remote_model") or source.name,
        given.get("remote_version", ""),
        credentials,
        read("api_key_env", _authorization, ()),
        read("connect_secs", seconds, Target.connect_secs),
    )


def _authorization(variable: str) -> tuple[tuple[str, str], ...]:
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("that environment variable does not hold a key")
    return (("authorization", f"Bearer {key}"),)
