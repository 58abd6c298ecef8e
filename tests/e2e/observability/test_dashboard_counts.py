"""The dashboards count a remote model once, see a first error, and mark only real deploys."""

import json
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from harness import (
    NUMBERS,
    Server,
    ensemble,
    ints,
    json_tensor,
    needs,
    probe,
    scale,
    step,
    wait_until,
)
from harness.dashboards import BOARDS, query_of, watched, with_variables
from harness.launch import free_port
from harness.remotes import remote

DEPLOYS = BOARDS[0]["annotations"]["list"][0]["expr"]


def infer(server, model, **parameters):
    body = {"inputs": [json_tensor("IN", ints([1]))], "parameters": parameters}
    return server.http.post(f"/v2/models/{model}/infer", json=body).status_code


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Clients send five requests, of which one fails. Four of them pass through the gateway."""
    needs.program("prometheus")
    directory = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        node = stack.enter_context(Server(directory / "node", [probe("deep"), scale("double", 2)]))
        models = [
            remote("alias", [node], remote_model="deep"),
            remote("second_alias", [node], remote_model="deep"),
            remote("double", [node]),
            ensemble("chain", NUMBERS, step("double", {"IN": "IN"}, {"OUT": "OUT"})),
        ]
        flags = ["--model-control-mode=explicit", "--load-model=*"]
        gateway = stack.enter_context(Server(directory / "gateway", models, flags))
        prometheus = stack.enter_context(watched(directory, [gateway, node], lambda: None))
        prometheus.wait_for("count(clearspan_process_start_time_seconds) == 2")
        assert [infer(gateway, model) for model in ("double", "chain", "alias")] == [200] * 3
        assert infer(gateway, "alias", **{"raise": "no"}) == 500
        assert infer(node, "double") == 200
        prometheus.wait_for("sum(clearspan_requests_total) == 9")
        yield SimpleNamespace(gateway=gateway, node=node, prometheus=prometheus)


def values(fleet, query, by="model", **selected):
    results = fleet.prometheus.get("query", with_variables(query, **selected))["result"]
    return {result["metric"].get(by): float(result["value"][1]) for result in results}


def counts(fleet, title, **selected):
    """A panel's rates over an hour, as whole counts by model."""
    rates = values(fleet, query_of(title), interval_secs=3600, **selected)
    return {model: round(rate * 3600) for model, rate in rates.items() if rate}


def test_a_request_counts_where_its_client_sent_it(fleet):
    assert counts(fleet, "Requests") == {"double": 2, "chain": 1, "alias": 2}
    assert values(fleet, query_of("Failed requests")) == {None: 1}
    assert values(fleet, query_of("Error rate")) == {None: pytest.approx(0.2)}


def test_a_call_and_an_error_count_where_the_model_ran(fleet):
    assert counts(fleet, "Calls by version") == {"double": 3, "chain": 1, "deep": 2}
    assert counts(fleet, "Errors by code") == {"deep": 1}
    gateways = 'label_replace(vector(1), "side", "via gateway", "", "")'
    at_nodes = f"{query_of('Failures by version')} unless on (side) {gateways}"
    assert values(fleet, at_nodes) == {"double": 0, "chain": 0, "deep": 0.5}
    assert values(fleet, query_of("Models down")) == {None: 0}
    assert values(fleet, query_of("Servers that can serve each model"))["double"] == 1


def test_one_instance_alone_shows_all_that_it_saw(fleet):
    node, gateway = (server.address["metrics"] for server in (fleet.node, fleet.gateway))
    assert counts(fleet, "Requests", instance=node) == {"double": 3, "deep": 2}
    assert counts(fleet, "Calls by version", instance=gateway) == {
        "double": 2,
        "chain": 1,
        "alias": 2,
    }
    assert counts(fleet, "Errors by code", instance=gateway) == {"alias": 1}


def test_a_failed_reload_shows_until_it_is_mended_and_only_a_change_is_a_deploy(fleet):
    gateway = fleet.gateway
    config = gateway.repository / "chain/config.pbtxt"
    original = config.read_text()

    def load(text):
        config.write_text(text)
        return gateway.http.post("/v2/repository/models/chain/load").is_success

    def loaded_at():
        return gateway.metric("clearspan_model_loaded_timestamp_seconds", model="chain")

    first = loaded_at()
    assert not load(original + " nonsense {")
    fleet.prometheus.wait_for(f"{query_of('Failed loads')} == 1")
    assert gateway.model_ready("chain")

    assert load(original)
    assert gateway.metric("clearspan_model_load_failed") == 0
    assert loaded_at() == first

    assert load(original + ' parameters { key: "note" value { string_value: "new" } }')
    assert loaded_at() > first
    mark_ms = pytest.approx(loaded_at() * 1000, abs=1)
    wait_until(lambda: values(fleet, DEPLOYS).get("chain") == mark_ms, "the deploy is marked")


def test_a_gateway_that_cannot_reach_its_healthy_node_shows(tmp_path):
    needs.program("prometheus")
    unreachable = remote("double", [f"127.0.0.1:{free_port()}"], NUMBERS)
    flags = ["--strict-readiness=false", "--exit-on-error=false"]
    with (
        Server(tmp_path / "node", [scale("double", 2)]) as node,
        Server(tmp_path / "gateway", [unreachable], flags) as gateway,
        watched(tmp_path, [gateway, node], lambda: None) as prometheus,
    ):
        fleet = SimpleNamespace(prometheus=prometheus)
        prometheus.wait_for("count(clearspan_process_start_time_seconds) == 2")
        assert [infer(server, "double") for server in (gateway, node)] == [503, 200]
        prometheus.wait_for("sum(clearspan_requests_total) == 2")

        assert values(fleet, query_of("Models down")) == {None: 1}
        servers = values(fleet, query_of("Servers that can serve each model"), by="side")
        assert servers == {None: 1, "via gateway": 0}
        failures = values(fleet, query_of("Failures by version"), by="side")
        assert failures == {None: 0, "via gateway": pytest.approx(1)}


def check_with_promtool(directory, series, query, expected):
    """Each of `series` has a sample a minute. The query runs at minute 100."""
    check = {"expr": with_variables(query, interval_secs=240), "eval_time": "100m"}
    check["exp_samples"] = [
        {"labels": labels, "value": value} for labels, value in expected.items()
    ]
    inputs = [{"series": name, "values": samples} for name, samples in series.items()]
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (directory / "test.yml").write_text(json.dumps({"tests": [case]}))
    command = [needs.program("promtool"), "test", "rules", directory / "test.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("started", "errors", "expected"),
    [
        pytest.param("0x100", "_x98 1 1 1", 1, id="a first error"),
        pytest.param("0x100", "_x100 3", 3, id="first errors in the last scrape"),
        pytest.param("0x100", "_x10 1x90", 0, id="an error before the range"),
        pytest.param("0x100", "1x70 2x29", 1, id="a second error"),
        pytest.param("_x98 5820x2", "_x98 2x2", 2, id="errors before a new server's first scrape"),
        pytest.param("_x98 0x2", "_x98 500x2", 0, id="an old server that is newly scraped"),
        pytest.param("0x30 stale _x20 0x48", "9x30 stale _x20 9x48", 0, id="a gap in the scrapes"),
    ],
)
def test_a_counter_counts_from_zero_only_if_it_is_new(tmp_path, started, errors, expected):
    series = {
        'clearspan_process_start_time_seconds{job="j", instance="a"}': started,
        'clearspan_findings_total{job="j", instance="a", model="m", severity="error"}': errors,
    }
    check_with_promtool(tmp_path, series, query_of("Errors"), {"{}": expected})


def test_a_new_replica_is_not_a_deploy(tmp_path):
    name = 'clearspan_model_loaded_timestamp_seconds{model="m", digest="%s", instance="%s"}'
    series = {
        name % ("old", "a"): "0x100",
        name % ("old", "replica"): "_x99 5900x1",
        name % ("new", "canary"): "_x99 5910x1",
    }
    check_with_promtool(tmp_path, series, DEPLOYS, {'{model="m", digest="new"}': 5_910_000})


def test_a_triton_nodes_calls_are_not_added_to_the_gateways(tmp_path):
    gateway, triton = (f'job="j", instance="{name}", model="m"' for name in ("gateway", "triton"))
    series = {f'clearspan_model_info{{{gateway}, kind="remote", target="m"}}': "1x100"}
    for labels in (gateway, triton):
        for metric in ("nv_inference_count", "nv_inference_request_success"):
            series[f"{metric}{{{labels}}}"] = "0+60x100"
    check_with_promtool(tmp_path, series, query_of("Calls"), {'{model="m"}': 1})
