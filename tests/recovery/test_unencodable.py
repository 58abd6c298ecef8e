"""A value that cannot pass between a worker and the gateway fails only the call that holds it."""

from harness import inp, ints, out, python_model, scale

CALLS_THREE_TIMES = """
import asyncio, support

class TritonPythonModel:
    async def execute(self, requests):
        inputs = requests[0].inputs()
        calls = [
            pb_utils.InferenceRequest(model_name="double", inputs=inputs, timeout=us).async_exec()
            for us in (0, 2**70, 0)
        ]
        errors = [r.error() and r.error().message() for r in await asyncio.gather(*calls)]
        return [pb_utils.InferenceResponse([support.report(errors)])]
"""
MODELS = [
    scale("double", 2),
    python_model(
        "caller", inp("IN", "INT32", [-1]) + out("REPORT", "STRING", [1]), CALLS_THREE_TIMES
    ),
]


def test_the_calls_beside_it_are_answered(http_client):
    first, bad, last = http_client.infer("caller", {"IN": ints([1])}).report

    assert first is last is None
    assert "a call to another model" in bad and "cannot pass" in bad
