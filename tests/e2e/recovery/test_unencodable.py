"""A value that cannot pass between a worker and the gateway fails only the call that holds it.

The models' API refuses every such value that it knows of, so these models go behind its back.
"""

from harness import NUMBERS, TIMEOUT, inp, ints, out, python_model, scale

CALLS_THREE_TIMES = """
import asyncio, support

class TritonPythonModel:
    async def execute(self, requests):
        inputs = requests[0].inputs()
        calls = [pb_utils.InferenceRequest(model_name="double", inputs=inputs) for _ in range(3)]
        calls[1]._model = "\\ud800"
        responses = await asyncio.gather(*(call.async_exec() for call in calls))
        errors = [response.error() and response.error().message() for response in responses]
        return [pb_utils.InferenceResponse([support.report(errors)])]
"""
SPOILS_NEGATIVES = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request.inputs()[0].as_numpy()) for request in requests]

    def respond(self, values):
        response = pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)])
        response._parameters = {"size": 2**70 if values.item() < 0 else 1}
        return response
"""
FULL_BATCHES = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 600000000 }"
REPORTS = inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1])
MODELS = [
    scale("double", 2),
    python_model("caller", REPORTS, CALLS_THREE_TIMES),
    python_model("spoiler", NUMBERS + FULL_BATCHES, SPOILS_NEGATIVES),
]


def test_the_calls_beside_it_are_answered(http_client):
    first, bad, last = http_client.infer("caller", {"IN": ints([1])}).report

    assert first is last is None
    assert "a call to another model" in bad and "surrogates not allowed" in bad


def test_the_other_responses_of_its_batch_arrive(server, http_client):
    first, bad, last = (http_client.submit("spoiler", {"IN": ints([[n]])}) for n in (1, -1, 2))

    assert [future.result(TIMEOUT)["OUT"].item() for future in (first, last)] == [1, 2]
    assert "a response of model `spoiler` cannot pass" in str(bad.exception(TIMEOUT))
    assert server.findings("value_unencodable", "spoiler")
