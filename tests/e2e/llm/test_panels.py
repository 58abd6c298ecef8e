"""The dashboards' LLM panels, on a real Prometheus that scrapes the real vLLM."""

import pytest

from harness.dashboards import check_panel, is_llm, panels, watched

from . import support


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    def send_traffic():
        body = {"text_input": "Count to ten.", "parameters": support.greedy(4)}
        server.http.post("/v2/models/llm/generate", json=body).raise_for_status()

    with watched(tmp_path_factory.mktemp("prometheus"), [server], send_traffic) as prometheus:
        yield prometheus


@panels(is_llm)
def test_a_panel_has_data(prometheus, panel):
    check_panel(prometheus, panel)
