"""Models for the tests of `clearspan verify`, and a way to run it."""

import json
import shutil

from harness import DECOUPLED, NUMBERS, ensemble, inp, out, python_model, step

FLOATS = inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1])


def function(name, expression, config=FLOATS, **options):
    """A model whose OUT is an expression of its input `x`. `call` calls another model."""
    source = f"""
        def call(model, x):
            inputs = [pb_utils.Tensor("IN", x)]
            response = pb_utils.InferenceRequest(
                model_name=model, requested_output_names=["OUT"], inputs=inputs
            ).exec()
            if response.has_error():
                raise pb_utils.TritonModelException(response.error().message())
            return response.output_tensors()[0].as_numpy()

        def answer(x):
            return pb_utils.Tensor("OUT", np.asarray({expression}, x.dtype))

        class TritonPythonModel:
            def execute(self, requests):
                arrays = [request.inputs()[0].as_numpy() for request in requests]
                return [pb_utils.InferenceResponse([answer(x)]) for x in arrays]
    """
    return python_model(name, config, source, **options)


def counting(name="count", item="i"):
    """A stream of as many responses as its input says, and without end for a negative one."""
    source = f"""
        import itertools, time

        class TritonPythonModel:
            def execute(self, requests):
                for request in requests:
                    sender, n = request.get_response_sender(), request.inputs()[0].as_numpy()[0]
                    for i in itertools.count() if n < 0 else range(n):
                        if n < 0 and (time.sleep(0.01) or request.is_cancelled()):
                            break
                        tensor = pb_utils.Tensor("OUT", np.array([{item}], np.int32))
                        sender.send(pb_utils.InferenceResponse([tensor]))
                    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
    return python_model(name, NUMBERS + DECOUPLED, source)


def running_total(keep="total"):
    """A sequence's sum so far. `keep` is what it carries to the next request."""
    source = f"""
        class TritonPythonModel:
            totals = {{}}

            def execute(self, requests):
                (request,) = requests
                id = request.correlation_id()
                total = 0 if request.flags() & 1 else self.totals[id]
                total = total + request.inputs()[0].as_numpy()
                self.totals[id] = {keep}
                return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", total)])]
    """
    return python_model("total", NUMBERS + "sequence_batching {}", source)


PIPELINE = [
    function("shift", "x + 0.1"),
    function("square", "x * x"),
    function("halve", "x / 2"),
    ensemble(
        "pipeline",
        FLOATS,
        step("shift", {"IN": "IN"}, {"OUT": "shifted"}),
        step("square", {"IN": "shifted"}, {"OUT": "squared"}),
        step("halve", {"IN": "squared"}, {"OUT": "OUT"}),
    ),
]


def changed_copy(server, folder, *models):
    """Copy the server's repository, and write these models over its own."""
    copy = shutil.copytree(
        server.repository, folder / "new models", ignore=lambda *_: ["__pycache__"]
    )
    for model in models:
        model.write(copy)
    return copy


def verify(server, model, candidate, *flags, status):
    result = server.cli("verify", "--model", model, "--candidate", str(candidate), "--json", *flags)
    assert result.returncode == status, result.stdout + result.stderr
    return json.loads(result.stdout) if status < 2 else result.stderr


def blamed(report):
    return report["first_divergence"]["model"], report["first_divergence"]["tensor"]
