"""docs/debug-api.md describes every route of the debug API, and the fields that a server sends."""

import re
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from harness import ints, json_tensor, wait_until
from harness.needs import ROOT

PAGE = (ROOT / "docs/debug-api.md").read_text()
SECTIONS = dict(re.findall(r"^#+ ([^\n]+)\n(.*?)(?=^#+ |\Z)", PAGE, re.DOTALL | re.MULTILINE))
# The server publishes no list of its routes, so they are taken from the decorators in its source.
ROUTES = sorted(
    "/debug" + path.replace(":path", "")
    for file in (ROOT / "gateway/clearspan/frontends/debug").glob("*.py")
    for path in re.findall(r'@\w+\.(?:get|post|put|patch|delete)\(\s*"(/[^"]*)"', file.read_text())
)


def undocumented(document, *headings):
    """The fields of `document` that none of these sections names in backticks."""
    text = "".join(SECTIONS[heading] for heading in headings)
    return {field for field in document if f"`{field}`" not in text} - {"schema"}


def infer(server, model, value):
    body = {"inputs": [json_tensor("IN", ints(value))]}
    return server.http.post(f"/v2/models/{model}/infer", json=body)


@pytest.fixture(scope="module")
def span_id(server):
    """The ID of a failed request, which follows a healthy one so that it has a baseline."""
    assert infer(server, "double_then_divide", [1]).status_code == 200
    return infer(server, "double_then_divide", [0]).json()["span_id"]


def test_the_page_has_a_section_for_each_route_and_for_no_other():
    assert sorted(h.removeprefix("GET ") for h in SECTIONS if h.startswith("GET ")) == ROUTES


@pytest.mark.parametrize("route", ROUTES)
def test_the_top_level_fields_are_described(server, span_id, route):
    path = re.sub(r"\{\w+\}", span_id, route)
    needs_model = route in ("/debug/diagnosis", "/debug/heatmap", "/debug/selection")
    query = {"model": "double_then_divide"} if needs_model else {}
    response = server.http.get(
        path, params=query, headers={"Authorization": f"Bearer {server.token}"}
    )
    assert response.status_code == 200, response.text

    is_json = "json" in response.headers["content-type"]
    document = response.json() if is_json else msgspec.msgpack.decode(response.content)
    shared = ["Summary"] if route == "/debug/traces/{id}" else []
    assert not undocumented(document, f"GET {route}", *shared)


def test_the_fields_of_summaries_findings_and_spans_are_described(server, span_id):
    trace = server.trace(span_id)
    assert not undocumented(server.debug("traces")["traces"][0], "Summary")
    assert not undocumented(trace["findings"][0], "Finding")
    assert not undocumented(server.findings()[0], "Finding", "GET /debug/findings")
    for span in trace["spans"]:
        assert not undocumented(span, "Span")
        for tensor in span["attributes"].get("clearspan.inputs", []):
            assert not undocumented(tensor, "Tensor")


def test_the_fields_of_a_baseline_are_described(server, span_id):
    document = server.debug(f"surroundings/{span_id}")
    usual = document["usual"]
    for part in (usual, usual["stages"][0], usual["models"][0], document["steps"][0]):
        assert not undocumented(part, "GET /debug/surroundings/{id}")


def test_the_fields_of_a_running_request_are_described(server):
    def with_a_step():
        return [request for request in server.debug("running")["requests"] if request["steps"]]

    # The model `batched` runs only full batches of three rows, so one row waits for two more.
    with ThreadPoolExecutor() as pool:
        pool.submit(infer, server, "batched", [[1]])
        try:
            request, *_ = wait_until(with_a_step, "the request is queued")
        finally:
            infer(server, "batched", [[2], [3]])

    assert not undocumented(request, "Summary", "GET /debug/running")
    for part in (request["steps"][0], server.debug("running")["models"][0]):
        assert not undocumented(part, "GET /debug/running")


@pytest.mark.usefixtures("span_id")
def test_the_fields_of_groups_and_changes_are_described(server):
    document = server.debug("stats", by="step")
    assert not undocumented(document["groups"][0], "Group")
    assert not undocumented(document["changes"][-1], "Change")
    assert not undocumented(server.debug("overview")["groups"][0], "Group")


@pytest.mark.usefixtures("span_id")
def test_the_fields_of_models_and_selections_are_described(server):
    (model,) = server.debug("models", model="batched")["models"]
    for part in (model, model["versions"][0], model["workers"][0]):
        assert not undocumented(part, "GET /debug/models")
    selection = server.debug("selection", model="double_then_divide", failed=True)
    for part in (selection["selected"], selection["requests"][0]):
        assert not undocumented(part, "GET /debug/selection")


def test_a_config_needs_the_token(server):
    (model,) = server.http.get("/debug/models", params={"model": "batched"}).json()["models"]
    assert model["state"] == "ready" and "config" not in model
