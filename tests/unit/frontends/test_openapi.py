"""The OpenAPI document has every route that is served and no other, and says who may call each."""

import re
from unittest.mock import MagicMock

import pytest
from fastapi.routing import iter_route_contexts
from msgspec import Struct

from clearspan.frontends.access import Access
from clearspan.frontends.debug.captures import capture_routes
from clearspan.frontends.debug.history import history_routes
from clearspan.frontends.debug.routes import debug_routes
from clearspan.frontends.http import listener
from clearspan.frontends.http.application import main_application, metrics_application
from clearspan.frontends.http.openapi import schemas
from clearspan.frontends.http.openapi.document import OPERATIONS, openapi_document
from clearspan.frontends.http.probes import probe_routes
from clearspan.frontends.server_state import ServerState
from clearspan.parse_values import restriction
from clearspan.settings import Settings

PART = MagicMock()


def describe(**settings):
    """Return the routes of both ports' applications, and the document."""
    keys = {"key": ""} if settings.pop("has_key", False) else {}
    context = MagicMock(
        settings=Settings(**settings), access=Access(Settings(), keys), state=ServerState()
    )
    debug = [debug_routes(*[PART] * 5), history_routes(*[PART] * 5), capture_routes(*[PART] * 4)]
    routes = main_application(context, PART, debug).routes
    others = [*metrics_application(PART, context).routes, *probe_routes(PART).routes]
    return [*routes, *others], openapi_document(context, routes)


def described_routes(document):
    paths = document["paths"]
    return {f"{key.upper()} {path}" for path in paths for key in paths[path] if key != "servers"}


def test_the_document_has_each_served_route_and_no_other():
    """A new route, or a new query parameter, needs its words in frontends/http/openapi/."""
    routes, document = describe()
    served = {
        f"{method} {route.path_format.removesuffix('/')}"
        for route in iter_route_contexts(routes)
        for method in route.methods
    }
    served |= {f"POST {path}" for path in listener.inference_paths()}

    assert described_routes(document) == served
    assert set(OPERATIONS) == {route.replace("/versions/{version}", "") for route in served}


@pytest.mark.parametrize("path", listener.inference_paths())
def test_the_listener_takes_each_inference_path_for_what_it_is_described_as(path):
    assert listener._route(re.sub(r"\{\w+\}", "1", path).encode()).template == path


def test_a_metrics_port_that_is_off_is_left_out():
    assert "/metrics" not in describe(allow_metrics=False)[1]["paths"]


def test_every_route_of_a_port_with_mutual_tls_needs_a_certificate():
    _, document = describe(http_use_ssl_mutual=True, has_key=True)

    assert document["components"]["securitySchemes"]["clientCertificate"] == {"type": "mutualTLS"}
    assert document["paths"]["/health"]["get"]["security"] == [{"clientCertificate": []}]
    assert document["paths"]["/v2"]["get"]["security"] == [{"clientCertificate": [], "apiKey": []}]
    assert document["paths"]["/readyz"]["get"]["security"] == [{}]


def test_restricted_headers_get_distinct_names_that_openapi_allows():
    groups = tuple(map(restriction, ("trace:a.b=1", "logging:a_b=2")))
    schemes = describe(http_restricted_api=groups)[1]["components"]["securitySchemes"]

    assert {scheme.get("name") for scheme in schemes.values()} == {None, "a.b", "a_b"}
    assert all(re.fullmatch(r"[a-zA-Z0-9._-]+", name) for name in schemes)


class Body(Struct):
    name: str
    size: int = 0


def test_a_schema_follows_its_struct():
    schema = schemas.from_struct("Body", Body)

    assert (list(schema["properties"]), schema["required"]) == (["name", "size"], ["name"])
    with pytest.raises(KeyError, match="has no field"):
        schemas.from_struct("Body", Body, renamed=schemas.STRING)


def test_two_schemas_cannot_share_a_title():
    with pytest.raises(ValueError, match="two schemas"):
        schemas.hoist([schemas.record("A", {}), schemas.record("A", {"b": schemas.STRING})], {})
