"""Every panel's PromQL, on a real Prometheus that scrapes real servers under traffic.

The LLM panels are in tests/llm, which has a vLLM running.
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import yaml

from harness import (
    NUMBERS,
    Model,
    Server,
    ensemble,
    inp,
    ints,
    json_tensor,
    needs,
    out,
    probe,
    python_model,
    scale,
    step,
    wait_until,
)
from harness.collector import Collector
from harness.dashboards import (
    BOARDS,
    FOLDER,
    PANELS,
    autoscaler_query,
    check_panel,
    is_llm,
    panels,
    watched,
)
from harness.gpus import fake_gpus
from harness.remotes import remote

GROUPS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
# Exempt from real traffic: their numbers come from a stand-in for NVIDIA's driver.
GPU_ONLY = {"GPU utilization", "GPU memory", "GPU power"}

MODELS = [
    Model("repeat", "repeat.py", NUMBERS + "model_transaction_policy { decoupled: true }"),
    probe("probe"),
    scale("cached", 1, "response_cache { enable: true }"),
    ensemble(
        "chain",
        NUMBERS,
        step("repeat", {"IN": "IN"}, {"OUT": "each"}),
        step("far", {"IN": "each"}, {"OUT": "OUT"}),
    ),
    python_model(
        "careless",
        inp("IN", "INT32", [-1]) + out("OUT", "FP32", [1]),
        """
        import threading, time

        class TritonPythonModel:
            def execute(self, requests):
                threading.Thread(target=time.sleep, args=[2], daemon=True).start()
                tensor = pb_utils.Tensor("OUT", np.array([np.nan], np.float32))
                return [pb_utils.InferenceResponse([tensor])]
        """,
    ),
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A gateway, the engine node behind it, and the Prometheus that watches both."""
    needs.program("prometheus")
    directory = tmp_path_factory.mktemp("fleet")
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        node = Server(
            directory / "node", [scale("far", 2), probe("far_probe")], env=fake_gpus(directory)
        )
        stack.enter_context(node)
        gateway = Server(
            directory / "gateway",
            [*MODELS, remote("far", [node]), remote("far_probe", [node])],
            ["--cache-config=local,size=1048576"],
            env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url},
        )
        stack.enter_context(gateway)

        def send_traffic():
            body = {"inputs": [json_tensor("IN", ints([1]))]}
            gateway.http.post("/v2/models/chain/generate_stream", json={"IN": [1, 2, 3]})
            for model in ("cached", "careless", "probe"):
                gateway.http.post(f"/v2/models/{model}/infer", json=body)
            failing = body | {"parameters": {"raise": "no"}}
            for model in ("probe", "far_probe"):
                gateway.http.post(f"/v2/models/{model}/infer", json=failing)

        yield gateway, stack.enter_context(watched(directory, [gateway, node], send_traffic))


def test_the_committed_json_is_current():
    result = subprocess.run([sys.executable, FOLDER / "generate.py", "--check"])
    assert result.returncode == 0


def test_every_panel_has_a_unit_a_description_and_the_chosen_data_source():
    for panel in PANELS:
        axis = panel["options"].get("yAxis") or panel["fieldConfig"]["defaults"]
        assert axis["unit"] in ("s", "ops", "reqps", "short", "bytes", "percentunit")
        assert panel["description"]
        assert {target["datasource"]["uid"] for target in panel["targets"]} == {"${datasource}"}
    assert {panel["title"] for panel in PANELS if "nv_gpu" in str(panel)} == GPU_ONLY


@panels(lambda panel: not is_llm(panel))
def test_a_panel_has_data(fleet, panel):
    check_panel(fleet[1], panel)


@panels(lambda panel: panel["targets"][0]["exemplar"])
def test_a_panels_exemplar_leads_to_why(fleet, panel):
    gateway, prometheus = fleet

    def exemplars():
        groups = prometheus.get("query_exemplars", panel["targets"][0]["expr"])
        ours = [g for g in groups if g["seriesLabels"]["instance"] == gateway.address["metrics"]]
        return [exemplar["labels"] for group in ours for exemplar in group["exemplars"]]

    ids = wait_until(exemplars, "Prometheus has an exemplar")[-1]
    assert gateway.trace(ids["span_id"])["trace_id"] == ids["trace_id"]
    assert (
        json.loads(gateway.cli("why", ids["span_id"], "--json").stdout)["span_id"] == ids["span_id"]
    )


def test_the_variables_have_values(fleet):
    for board in BOARDS:
        datasource, *variables = board["templating"]["list"]
        assert [datasource["name"], *(v["name"] for v in variables)] == [
            "datasource",
            "job",
            "instance",
            "model",
        ]
        for variable in variables:
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert fleet[1].wait_for(series)[0]["metric"][label]


def test_the_alerts_read_metrics_that_exist_and_see_the_nan(fleet):
    """promtool's tests make up their series, so they would pass with a misspelt name."""
    _, prometheus = fleet
    for rule in RULES:
        for name in re.findall(r"(?<!:)clearspan_\w+", rule["expr"]):
            prometheus.wait_for(name)
    (silent,) = [rule for rule in RULES if rule.get("alert") == "ClearspanSilentFault"]
    (firing,) = prometheus.wait_for(silent["expr"])
    assert firing["metric"] == {"job": "test", "model": "careless", "code": "nan_output"}


def test_the_autoscalers_query_gives_each_server_a_queue_time(fleet):
    query = autoscaler_query("instance", 'job="test"')
    wait_until(lambda: len(fleet[1].wait_for(query)) == 2, "both servers have one")
