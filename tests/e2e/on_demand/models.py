"""Models that show when they load, and ways to ask a server which are loaded."""

from pathlib import Path

from harness import NUMBERS, inp, out, param, python_model, wait_until

ON_DEMAND = ["--model-control-mode=on-demand"]
# The server's folder is the workers' working directory. A file `hold-load-NAME` there keeps a model
# in `initialize`, and `hold-call-NAME` keeps it in `execute`.
_SOURCE = """
    import json, pathlib, time

    def pass_gate(name):
        while pathlib.Path(name).exists():
            time.sleep(0.01)

    class TritonPythonModel:
        def initialize(self, args):
            self.name = args["model_name"]
            with open(f"loads-{self.name}", "a") as file:
                file.write("x")
            pass_gate(f"hold-load-{self.name}")
            parameters = json.loads(args["model_config"])["parameters"]
            self.weights = np.ones(int(parameters["mib"]["string_value"]) << 20, np.uint8)

        def execute(self, requests):
            pathlib.Path(f"called-{self.name}").touch()
            pass_gate(f"hold-call-{self.name}")
            inputs = [pb_utils.get_input_tensor_by_name(r, "IN").as_numpy() for r in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", 2 * x)]) for x in inputs]
"""
_CALLER = """
    import support

    class TritonPythonModel:
        def execute(self, requests):
            response = pb_utils.InferenceRequest(
                model_name="{target}", requested_output_names=["OUT"], inputs=requests[0].inputs()
            ).exec()
            if response.has_error():
                report = dict(error=response.error().message())
                with open("error-{target}", "w") as file:
                    file.write(report["error"])
            else:
                report = dict(OUT=response.output_tensors()[0].as_numpy().tolist())
            return [pb_utils.InferenceResponse([support.report(report)])]
"""
_RELAY = """
    import pathlib, time

    def call_in(method):
        if method == "{method}":
            response = pb_utils.InferenceRequest(
                model_name="{target}",
                requested_output_names=["OUT"],
                inputs=[pb_utils.Tensor("IN", np.int32([1]))],
            ).exec()
            said = response.error().message() if response.has_error() else "ok"
            pathlib.Path("said-{name}").write_text(said)

    class TritonPythonModel:
        def initialize(self, args):
            pathlib.Path("loads-{name}").write_text("x")
            while pathlib.Path("hold-load-{name}").exists():
                time.sleep(0.01)
            call_in("initialize")

        def execute(self, requests):
            call_in("execute")
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])]

        def finalize(self):
            call_in("finalize")
"""


def caller(name, target, config=""):
    """A model that calls `target`, and reports its answer or its error."""
    config += inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1])
    return python_model(name, config, _CALLER.format(target=target))


def relay(name, target, method="execute", config=""):
    """A model that calls `target` in one of its methods, and writes the outcome to `said-NAME`."""
    source = _RELAY.format(name=name, target=target, method=method)
    return python_model(name, NUMBERS + config, source)


def doubler(name, config="", mib=0):
    """A model that answers OUT = 2 * IN, and holds `mib` MiB of weights."""
    return python_model(name, NUMBERS + param("mib", mib) + config, _SOURCE)


def load_count(server, model):
    path = server.directory / f"loads-{model}"
    return len(path.read_text()) if path.exists() else 0


def hold(server, what, model):
    """Keep a model's `load` or `call` waiting, until the file that this returns is unlinked."""
    gate = Path(server.directory, f"hold-{what}-{model}")
    gate.touch()
    return gate


def said(server, model):
    return (server.directory / f"said-{model}").read_text()


def loaded(server):
    return {
        row["name"] for row in server.http.post("/v2/repository/index", json={"ready": True}).json()
    }


def wait_loaded(server, *models):
    wait_until(lambda: loaded(server) == set(models), f"only {models} are loaded")


def wait_open(server, model, count):
    """Wait until the server has `count` open requests from clients to a model."""

    def open_requests():
        requests = server.debug("running")["requests"]
        return [r for r in requests if r["model"] == model and r["kind"] != "load"]

    wait_until(lambda: len(open_requests()) == count, f"{count} requests to {model} are open")
    return open_requests()


def post(server, model, values=(1,)):
    tensor = {"name": "IN", "datatype": "INT32", "shape": [len(values)], "data": list(values)}
    return server.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]})
