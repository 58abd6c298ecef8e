"""Puts the document together, from the server's route tables and its access settings."""

import re
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

from fastapi.openapi.utils import get_openapi
from starlette.routing import BaseRoute

from clearspan_engines.protocol.openai import EVENT_STREAM

from ....tracing.schema import Document
from ...exchange import FrontendContext
from ...openai.errors import is_openai_path
from ..listener import PROBES, inference_paths
from . import debug, kserve, metrics_port, openai
from .operation import JSON, Content, Operation
from .schemas import STRING, Schema, hoist

OPERATIONS = kserve.OPERATIONS | openai.OPERATIONS | debug.OPERATIONS | metrics_port.OPERATIONS
_VERSION_PART = "/versions/{version}"
_DESCRIPTION = (
    "KServe v2 with Triton's extensions, the OpenAI API, and the debug API. Every GET route also "
    "answers HEAD. A request's body may have a Content-Encoding of gzip or deflate."
)
_INFERENCE_HEADERS = {
    "traceparent": "The W3C trace context that becomes the request's parent.",
    "X-Request-Id": "An ID by which `clearspan why` and /debug find the request.",
}
_ID_HEADERS = {
    "x-trace-id": {"description": "The ID of the request's trace.", "schema": STRING},
    "x-span-id": {"description": "The ID that `clearspan why` takes.", "schema": STRING},
}
_RETRY_AFTER = {"description": "The seconds after which a 503 may pass.", "schema": STRING}


class _Route(NamedTuple):
    """A served route. `api` is its group for --http-restricted-api, and the debug API has none."""

    method: str
    path: str
    api: str
    query: Sequence[Document] = ()


def openapi_document(context: FrontendContext, routes: Sequence[BaseRoute]) -> Document:
    """Describe this server, given the routes of its FastAPI application."""
    paths: dict[str, Document] = {}
    for route in _served_routes(routes):
        paths.setdefault(route.path, {})[route.method] = _describe(route, _security(route, context))
    if context.settings.allow_metrics:
        paths.update(_metrics_port_paths(context))
    schemas: dict[str, Schema] = {}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "clearspan",
            "version": version("clearspan"),
            "description": _DESCRIPTION,
        },
        "paths": hoist(paths, schemas),
        "components": {
            "schemas": dict(sorted(schemas.items())),
            "securitySchemes": _security_schemes(context),
        },
    }


def _served_routes(routes: Sequence[BaseRoute]) -> Iterator[_Route]:
    for path in inference_paths():
        yield _Route("post", path, "inference")
    for path, methods in get_openapi(title="-", version="-", routes=routes)["paths"].items():
        for method, found in methods.items():
            query = [each for each in found.get("parameters", ()) if each["in"] == "query"]
            yield _Route(method, path, "".join(found.get("tags", ())), query)


def _describe(route: _Route, security: list[Document]) -> Document:
    operation = OPERATIONS[f"{route.method.upper()} {route.path.replace(_VERSION_PART, '')}"]
    has_version = _VERSION_PART in route.path
    body = {"required": operation.needs_body, "content": _content(operation.request)}
    described = {
        "operationId": operation.id + ("ByVersion" if has_version else ""),
        "summary": operation.summary + (" (one version)" if has_version else ""),
        "description": operation.description,
        "tags": ["openai" if is_openai_path(route.path) else route.api or "debug"],
        "parameters": list(_parameters(route, operation)),
        "requestBody": body if operation.request else None,
        "responses": _responses(route, operation),
        "security": security,
    }
    return {key: value for key, value in described.items() if value}


def _parameters(route: _Route, operation: Operation) -> Iterator[Document]:
    texts = {**(kserve.PARAMETERS if route.api else debug.PARAMETERS), **operation.parameters}
    for name in re.findall(r"\{(\w+)\}", route.path):
        yield _parameter(name, "path", texts[name]) | {"required": True}
    for found in route.query:
        yield found | {
            "description": texts[found["name"]],
            "schema": _query_schema(found["schema"]),
        }
    if route.api == "inference":
        for name, description in {**operation.headers, **_INFERENCE_HEADERS}.items():
            yield _parameter(name, "header", description)


def _parameter(name: str, place: str, description: str) -> Document:
    return {"name": name, "in": place, "description": description, "schema": STRING}


def _query_schema(schema: Schema) -> Schema:
    """Simplify FastAPI's schema. A query cannot hold the null that stands for leaving one out."""
    schema = schema | schema.get("anyOf", [{}])[0]
    # The only exclusive maximum is that of 64-bit integers, which FastAPI rounds to a float.
    simple = {k: v for k, v in schema.items() if k not in ("anyOf", "title", "exclusiveMaximum")}
    return simple | {"format": "int64"} if simple["type"] == "integer" else simple


def _content(content: Content) -> Document:
    return {media_type: {"schema": schema} for media_type, schema in content.items()}


def _responses(route: _Route, operation: Operation) -> Document:
    ids = _ID_HEADERS if route.api == "inference" else {}
    responses: Document = {}
    if not operation.always_fails:
        success = {"content": _content(operation.response), "headers": ids}
        responses["200"] = {"description": "Success."} | {k: v for k, v in success.items() if v}
    for status, description in operation.empty_statuses.items():
        responses[status] = {"description": description}
    errors = {JSON: openai.ERROR if is_openai_path(route.path) else kserve.ERROR}
    if route.path.endswith("/generate_stream"):
        errors[EVENT_STREAM] = kserve.ERROR
    responses["default"] = {
        "description": "A failure, whose `code` names the cause. 401 and 403 are for credentials.",
        "headers": ids | {"retry-after": _RETRY_AFTER},
        "content": _content(errors),
    }
    return responses


def _security(route: _Route, context: FrontendContext) -> list[Document]:
    """List the sets of credentials that open a route. An empty set means that it needs none."""
    always = ["clientCertificate"] if context.settings.http_use_ssl_mutual else []
    for group in context.settings.http_restricted_api:
        if route.api in group.apis:
            always.append(_restriction_scheme(group.header))
    choices = [always]
    if route.path.encode() not in PROBES:
        # A client made from an open server's document should still be able to send a key.
        choices.insert(0, [*always, "apiKey" if route.api else "debugToken"])
        if context.access.has_keys or route.path in debug.TOKEN_ONLY:
            choices.pop()
    return [{name: [] for name in names} for names in choices]


def _restriction_scheme(header: str) -> str:
    return "restricted-" + re.sub(r"[^\w-]", lambda match: f".{ord(match[0]):x}", header)


def _security_schemes(context: FrontendContext) -> Document:
    bearer = {"type": "http", "scheme": "bearer"}
    schemes = {
        "apiKey": bearer | {"description": "A key of --api-key or --api-key-file."},
        "debugToken": bearer
        | {"description": "--debug-token. Without API keys, a direct loopback caller needs none."},
    }
    for group in context.settings.http_restricted_api:
        schemes[_restriction_scheme(group.header)] = {
            "type": "apiKey",
            "in": "header",
            "name": group.header,
            "description": "The value that --http-restricted-api gives this header.",
        }
    if context.settings.http_use_ssl_mutual:
        schemes["clientCertificate"] = {"type": "mutualTLS"}
    return schemes


def _metrics_port_paths(context: FrontendContext) -> Iterator[tuple[str, Document]]:
    port = context.state.ports.get("metrics", context.settings.metrics_port)
    variables = {"host": {"default": "localhost"}, "port": {"default": str(port)}}
    server = {"url": "http://{host}:{port}", "description": "The metrics port."}
    for key in metrics_port.OPERATIONS:
        method, path = key.lower().split()
        operation = _describe(_Route(method, path, "metrics"), [{}])
        yield path, {"servers": [server | {"variables": variables}], method: operation}
