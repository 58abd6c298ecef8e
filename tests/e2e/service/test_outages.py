"""`why --model` names a model that has no worker now, or whose latest load failed."""

from harness import LENIENT, NUMBERS, Server, ensemble, python_model, scale, step, wait_until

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


def test_a_failed_load_is_named_until_it_is_put_right(tmp_path):
    outer = ensemble("outer", NUMBERS, step("inner", {"IN": "IN"}, {"OUT": "OUT"}))
    models = [scale("inner", 2), outer, python_model("never", NUMBERS, "import absent")]
    flags = [*LENIENT, "--model-control-mode=explicit", "--load-model=*"]
    with Server(tmp_path, models, flags) as server:

        def causes(model):
            found = server.debug("diagnosis", model=model)["causes"]
            return [(cause["kind"], cause["model"], cause["context"]["serving"]) for cause in found]

        def control(action, model):
            return server.http.post(f"/v2/repository/models/{model}/{action}").status_code

        assert causes("never") == [("load_failed", "never", [])] and causes("outer") == []
        config = server.repository / "inner/config.pbtxt"
        good = config.read_text()
        config.write_text("not a config")
        assert control("load", "inner") != 200
        assert causes("outer") == causes("inner") == [("load_failed", "inner", ["1"])]
        shown = " ".join(server.cli("why", "--model", "outer").stdout.split())
        config.write_text(good)
        assert control("load", "inner") == 200

        assert "the latest load of `inner` failed" in shown and "still serves" in shown
        assert causes("outer") == causes("inner") == []
        assert control("unload", "inner") == control("unload", "never") == 200
        assert causes("outer") == causes("never") == []
