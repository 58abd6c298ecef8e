"""When a worker is replaced, and how soon."""

from harness import inp, ints, out, python_model, rejected, wait_until

SOURCE = """
import os, stat

class TritonPythonModel:
    def execute(self, requests):
        value = requests[0].inputs()[0].as_numpy()
        if value == 1:
            os._exit(3)
        if value == 2:
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                if os.path.exists(descriptor) and stat.S_ISSOCK(os.stat(descriptor).st_mode):
                    os.write(descriptor, b"\\x01\\0\\0\\0?")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value)])]
"""
TENSORS = inp("IN", "INT32", [1]) + out("OUT", "INT32", [1])
MODELS = [python_model(name, TENSORS, SOURCE) for name in ("crashing", "garbling")]
GOOD, CRASH, GARBLE = ({"IN": ints([value])} for value in range(3))


def test_the_wait_doubles_in_a_crash_loop_and_ends_once_a_worker_has_served(server, http_client):
    def crash():
        with rejected(naming="exited with status 3"):
            http_client.infer("crashing", CRASH)

    def waits():
        events = [event for event in server.log_events() if event["event"] == "worker_lost"]
        found = [event["restart_in_s"] for event in events if event["model"] == "crashing"]
        return len(found) == 4 and found

    for _ in range(3):
        crash()
    for _ in range(130):
        http_client.infer("crashing", GOOD)
    crash()
    assert wait_until(waits, "four restarts are logged") == [0, 0.25, 0.5, 0]


def test_a_worker_that_cannot_be_understood_is_replaced_and_blamed_for_that(http_client):
    with rejected(naming="sent a frame that cannot be read"):
        http_client.infer("garbling", GARBLE)
    assert http_client.infer("garbling", GOOD)["OUT"] == 0
