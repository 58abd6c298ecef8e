"""A stream that is cancelled leaves nothing in its worker."""

from harness import DECOUPLED, NUMBERS, Stream, ints, python_model, wait_until

# Given 1, it streams until it is cancelled. Given 0, it counts its blocks that are still lent.
SOURCE = """
from clearspan_engines.python.pb_utils import _state

class TritonPythonModel:
    def execute(self, requests):
        sender, values = requests[0].get_response_sender(), np.ones(1 << 18, np.int32)
        if requests[0].inputs()[0].as_numpy()[0]:
            while not sender.is_cancelled():
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values)]))
        memory = _state.worker.link.memory
        memory._forget_released()
        lent = pb_utils.Tensor("OUT", np.int32([len(memory._in_use)]))
        sender.send(pb_utils.InferenceResponse([lent]), flags=1)
"""
MODELS = [python_model("large", NUMBERS + DECOUPLED, SOURCE)]


def test_a_cancellation_during_a_copy_frees_the_block(server, http_client):
    for _ in range(60):
        with Stream(server) as stream:
            stream.send("large", {"IN": ints([1])})
            next(stream.call)

    wait_until(lambda: http_client.infer("large", {"IN": ints([0])})["OUT"] == 0, "all are free")
