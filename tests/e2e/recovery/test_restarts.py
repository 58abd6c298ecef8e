"""A worker that spoils its own socket is replaced."""

from harness import inp, ints, out, python_model, rejected

SOURCE = """
import os, stat

class TritonPythonModel:
    def execute(self, requests):
        value = requests[0].inputs()[0].as_numpy()
        if value == 1:
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if os.path.exists(descriptor) and stat.S_ISSOCK(os.stat(descriptor).st_mode):
                    os.write(descriptor, b"\\x01\\0\\0\\0?")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value)])]
"""
TENSORS = inp("IN", "INT32", [1]) + out("OUT", "INT32", [1])
MODELS = [python_model("garbling", TENSORS, SOURCE)]
GOOD, GARBLE = ({"IN": ints([value])} for value in range(2))


def test_a_worker_that_cannot_be_understood_is_replaced_and_blamed_for_that(http_client):
    with rejected(naming="sent a frame that cannot be read"):
        http_client.infer("garbling", GARBLE)
    assert http_client.infer("garbling", GOOD)["OUT"] == 0
