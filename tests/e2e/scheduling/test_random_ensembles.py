"""A few random ensembles on a real server. unit/models/ensemble runs many more in memory."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Stream, ints, python_model
from harness.random_ensembles import TENSORS, generate

HELPERS = """
    import random, threading, time

    def read(request):
        return (int(pb_utils.get_input_tensor_by_name(request, n).as_numpy()[0]) for n in "AB")

    def response(x, y):
        time.sleep(random.random() ** 4 / 500)  # so that steps finish out of order
        values = {"X": x % 9973, "Y": y % 9973}
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array([v], np.int32)) for name, v in values.items()]
        )
"""
MIX = f"""{HELPERS}
    class TritonPythonModel:
        def execute(self, requests):
            return [response(3 * a + b + 1, a * b + 7) for a, b in map(read, requests)]
"""
FAN = f"""{HELPERS}
    def stream(sender, a, b):
        for index in range((a + b) % 7 % 4):
            sender.send(response(a + 11 * index, b * (index + 2)))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                arguments = (request.get_response_sender(), *read(request))
                threading.Thread(target=stream, args=arguments).start()
"""
ALL, CONFIGS = generate(10)
MODELS = [
    python_model("mix", TENSORS + "instance_group { count: 3 }", MIX),
    python_model("fan", TENSORS + "model_transaction_policy { decoupled: true }", FAN),
    *CONFIGS,
]


@pytest.mark.parametrize("graph", ALL, ids=lambda graph: graph.name)
def test_responses_are_those_of_the_reference_and_in_its_order(server, graph):
    rng = random.Random(graph.name)
    cases = [
        (rng.randrange(999), rng.randrange(999), wanted) for wanted in ("XY",) * 3 + ("X", "Y")
    ]

    def ask(case):
        a, b, wanted = case
        with Stream(server) as stream:
            outputs = [{"name": name} for name in wanted]
            stream.send(graph.name, {"A": ints([a]), "B": ints([b])}, outputs=outputs)
            messages = stream.finish()
        assert [message.error for message in messages if message.error] == []
        return [{name: value for name, (value,) in m.outputs.items()} for m in messages]

    with ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(ask, cases)) == [graph.run(*case) for case in cases]


def test_none_of_them_gives_a_warning_at_run_time(server):
    assert [f["message"] for f in server.findings() if f["code"] != "ensemble_wiring"] == []
