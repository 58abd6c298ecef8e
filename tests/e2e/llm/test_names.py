"""Aliases on the OpenAI routes, and the log of a slow load. Python models stand in for vLLM."""

from clearspan_engines.protocol import llm
from harness import DECOUPLED, Server, inp, out, param, python_model, wait_until
from harness.remotes import remote

SLOW_TO_LOAD = """
import pathlib, time

class TritonPythonModel:
    def initialize(self, args):
        with open("/dev/zero", "rb") as file:
            self.weights = file.read(64 << 20)
        while not pathlib.Path("go").exists():
            time.sleep(0.05)

    def execute(self, requests):
        for request in requests:
            text = pb_utils.Tensor("text_output", np.array(["hello"], dtype=object))
            request.get_response_sender().send(pb_utils.InferenceResponse([text]), 1)
"""
REQUEST = {"model": "org/chat", "prompt": "Hi"}


def aliased_model():
    config = DECOUPLED + param("CLEARSPAN_OPENAI_NAMES", "org/chat")
    config += param("CLEARSPAN_OPENAI_ADAPTERS", "french") + out("text_output", "STRING", [-1])
    for name, (datatype, size) in llm.INPUTS.items():
        if not name.startswith("openai"):
            config += inp(name, datatype.replace("BYTES", "STRING"), [size], "optional: true")
    return python_model("chat", config, SLOW_TO_LOAD)


def listing(server):
    return [(c["id"], c.get("parent")) for c in server.http.get("/v1/models").json()["data"]]


def test_a_slow_load_logs_its_progress_and_its_alias_gets_503_until_it_serves(tmp_path):
    server = Server(tmp_path, [aliased_model()])
    try:
        wait_until(lambda: "model_loading" in server.log(), "the load has logged its progress")
        assert server.http.post("/v1/completions", json=REQUEST).status_code == 503
        assert server.http.get("/v1/models/org/chat").status_code == 503
        assert server.http.get("/v1/models/org/other").status_code == 404
        (tmp_path / "go").touch()
        server.wait_started()

        assert server.http.post("/v1/completions", json=REQUEST).status_code == 200
        assert server.http.get("/v1/models/org/chat").json()["id"] == "org/chat"
        line = next(line for line in server.log_events() if line["event"] == "model_loading")
        assert (line["model"], line["stage"]) == ("chat", "initializing")
        assert line["memory_mib"] > 64 and line["read_mib"] >= 64
    finally:
        server.__exit__()


def test_a_gateway_learns_the_aliases_of_a_node(tmp_path):
    (tmp_path / "node").mkdir()
    (tmp_path / "node/go").touch()
    with Server(tmp_path / "node", [aliased_model()]) as node:
        far = remote("far", [node], remote_model="chat")
        with Server(tmp_path / "gateway", [far]) as gateway:
            reply = gateway.http.post("/v1/completions", json=REQUEST)

            assert reply.json()["choices"][0]["text"] == "hello"
            assert listing(gateway) == [("org/chat", None), ("far", None), ("french", "org/chat")]
