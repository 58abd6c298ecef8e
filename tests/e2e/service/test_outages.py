"""`why --model` names a model that has no worker now."""

from harness import NUMBERS, Server, python_model, wait_until

# Its first request ends the worker, and no replacement loads until the file `broken` is gone.
FRAGILE = """
import os

class TritonPythonModel:
    def initialize(self, args):
        assert not os.path.exists("broken")

    def execute(self, requests):
        open("broken", "w").close()
        os._exit(1)
"""


def test_an_outage_is_named_until_it_is_over(tmp_path):
    with Server(tmp_path, [python_model("fragile", NUMBERS, FRAGILE)]) as server:

        def outages():
            causes = server.debug("diagnosis", model="fragile")["causes"]
            return [cause for cause in causes if cause["kind"] == "outage"]

        assert outages() == []
        server.http.post("/v2/models/fragile/generate", json={"IN": 1})
        (cause,) = wait_until(outages, "it has been down for a while")
        shown = server.cli("why", "--model", "fragile").stdout
        (server.directory / "broken").unlink()
        wait_until(lambda: server.model_ready("fragile"), "it has restarted")

        assert cause["context"] == {"code": "load_failed"}
        assert "`fragile` has no worker" in shown
        assert outages() == []
