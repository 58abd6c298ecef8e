"""The dashboards' panels, and a real Prometheus to run their queries on."""

import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import yaml

from . import needs
from .launch import HOST, free_port
from .services import service
from .util import TIMEOUT, wait_until

FOLDER = needs.ROOT / "dashboards"
BOARDS = [json.loads(path.read_text()) for path in sorted(FOLDER.glob("grafana/*.json"))]
PANELS = [panel for board in BOARDS for panel in board["panels"]]


def query_of(title):
    """The first query of the panel with this title."""
    (panel,) = [panel for panel in PANELS if panel["title"] == title]
    return panel["targets"][0]["expr"]


def with_variables(query, *, interval_secs=60, **selected):
    """Fill in the variables, as Grafana does. Those that are not `selected` are set to All."""
    values = {
        "__rate_interval_ms": interval_secs * 1000,
        "__rate_interval": f"{interval_secs}s",
        "__range_s": 3600,
        "__range": "3600s",
    } | dict.fromkeys(("job", "instance", "model"), ".*")
    for variable, value in (values | selected).items():
        query = query.replace(f"${variable}", str(value))
    return query


def autoscaler_query(group_by, matchers):
    """The chart's query for queue time, filled in as prometheus-adapter does."""
    values = yaml.safe_load((needs.ROOT / "deploy/helm/prometheus-adapter.yaml").read_text())
    (rule,) = values["rules"]["custom"]
    query = rule["metricsQuery"].replace("<<.GroupBy>>", group_by)
    return query.replace("<<.LabelMatchers>>", matchers)


def _hurried_rules(names):
    """A rule file with these shipped alerts. Each fires after seconds, and not after minutes."""
    shipped = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
    rules = [rule | {"for": "3s"} for rule in shipped if rule["alert"] in names]
    return {"groups": [{"name": "hurried", "interval": "1s", "rules": rules}]}


class Prometheus:
    def __init__(self, url):
        self._url = url

    def get(self, path, query):
        query = with_variables(query)
        url = f"{self._url}/api/v1/{path}"
        reply = httpx.get(url, params={"query": query}, trust_env=False, timeout=TIMEOUT).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def wait_for(self, query):
        """A misspelt name gives an empty success, and a quantile of nothing gives NaN."""

        def numbers():
            results = self.get("query", query)["result"]
            return [result for result in results if math.isfinite(float(result["value"][1]))]

        return wait_until(numbers, f"there is data for {query}")

    def firing(self, alert):
        """The models for which an alert that was given to `watched` fires now."""
        results = self.get("query", f'ALERTS{{alertname="{alert}", alertstate="firing"}}')["result"]
        return {result["metric"]["model"] for result in results}


@contextmanager
def watched(directory, servers, send_traffic=lambda: None, alerts=()):
    port = free_port()
    targets = [{"targets": [server.address["metrics"] for server in servers]}]
    job = {"job_name": "test", "scrape_interval": "1s", "static_configs": targets}
    config = {"scrape_configs": [job], "rule_files": ["rules.yml"]}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    (directory / "rules.yml").write_text(json.dumps(_hurried_rules(alerts)))
    command = [needs.program("prometheus"), "--config.file=prometheus.yml"]
    command += [f"--web.listen-address={HOST}:{port}", "--storage.tsdb.path=data"]
    command += ["--enable-feature=exemplar-storage"]
    done = threading.Event()

    def keep_sending():
        while not done.wait(0.2):
            send_traffic()

    with (
        service(directory, command, f"http://{HOST}:{port}/-/ready"),
        ThreadPoolExecutor(1) as pool,
    ):
        traffic = pool.submit(keep_sending)
        try:
            yield Prometheus(f"http://{HOST}:{port}")
        finally:
            done.set()
        traffic.result()


def check_panel(prometheus, panel):
    for target in panel["targets"]:
        results = prometheus.wait_for(target["expr"])
        in_legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        assert in_legend <= {label for result in results for label in result["metric"]}


def panels(wanted):
    chosen = [panel for panel in PANELS if wanted(panel)]
    return pytest.mark.parametrize("panel", chosen, ids=lambda panel: panel["title"])


def is_llm(panel):
    return "vllm:" in str(panel["targets"])
