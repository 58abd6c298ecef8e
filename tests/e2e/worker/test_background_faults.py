"""However a model's background work fails, its request ends with the cause and the line."""

import pytest

from harness import NUMBERS, Stream, ints, python_model, wait_until

FLAGS = ["--stall-secs", "2"]
DECOUPLED = NUMBERS + "model_transaction_policy { decoupled: true }"
SOURCE = """
import asyncio, os, threading, time
from concurrent.futures import ThreadPoolExecutor

def fail(sender):
    raise KeyError("lost")

async def fail_later(sender):
    fail(sender)

def wrap(sender):
    try:
        fail(sender)
    except KeyError:
        raise RuntimeError("it went wrong")

def call_nothing(sender):
    pb_utils.InferenceRequest(model_name="")

def leave(sender):
    os._exit(3)

class TritonPythonModel:
    def initialize(self, args):
        self.pool, self.kept, self.jobs = ThreadPoolExecutor(1), [], None

    async def execute(self, requests):
        sender, loop = requests[0].get_response_sender(), asyncio.get_running_loop()
        exec(requests[0].request_id(), globals() | locals())

    def hand_over(self, sender):
        if self.jobs is None:
            self.jobs = asyncio.Queue()
            self.kept.append(asyncio.create_task(self.serve()))
        self.jobs.put_nowait(sender)

    async def serve(self):
        fail(await self.jobs.get())
"""
STALLING = """
import asyncio

async def tokens(seconds):
    await asyncio.sleep(seconds)
    yield

class TritonPythonModel:
    async def execute(self, requests):
        sender, is_stuck = requests[0].get_response_sender(), requests[0].request_id() == "stuck"
        while not sender.is_cancelled():
            async for _ in tokens(600 if is_stuck else 0.05):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
MODELS = [
    python_model("faulty", DECOUPLED, SOURCE),
    python_model("consumer", DECOUPLED, SOURCE),
    python_model("stalling", DECOUPLED, STALLING),
]


def line_of(text, source=SOURCE):
    """The harness puts two lines of imports in front."""
    return f"model.py:{source[: source.index(text)].count(chr(10)) + 2}"


def error_of(server, statement, model="faulty"):
    """The model runs its request's id as a statement."""
    with Stream(server) as stream:
        stream.send(model, {"IN": ints([1])}, id=statement)
        return stream.read().error


@pytest.mark.parametrize(
    "statement",
    [
        "threading.Timer(0.01, fail, [sender]).start()",
        "self.pool.submit(fail, sender)",
        "self.kept.append(self.pool.submit(fail, sender))",
        "self.kept.append(sender); self.pool.submit(fail, None)",
        "self.kept.append(sender); threading.Thread(target=fail, args=[None]).start()",
        "self.pool.submit(time.sleep, 0.1).add_done_callback(lambda _, s=sender: fail(s))",
        "self.kept.append(asyncio.create_task(fail_later(sender)))",
        "asyncio.gather(fail_later(sender), return_exceptions=True)",
        "loop.call_later(0.01, fail, sender)",
        "loop.run_in_executor(None, fail, sender)",
        "self.pool.submit(wrap, sender)",
    ],
)
def test_an_exception_that_nothing_handles(server, statement):
    error = error_of(server, statement)

    assert "KeyError: 'lost'" in error and line_of("raise KeyError") in error


def test_an_exception_from_inside_pb_utils(server):
    error = error_of(server, "threading.Thread(target=call_nothing, args=[sender]).start()")

    assert "`model_name` must name a model" in error and line_of("model_name=") in error


def test_os_exit_names_its_line(server):
    error = error_of(server, "self.pool.submit(leave, sender)")

    assert "exited with status 3" in error and line_of("os._exit") in error


def test_requests_that_are_handed_to_a_dead_task_end_too(server):
    for _ in range(2):
        assert "task `serve`" in error_of(server, "self.hand_over(sender)", "consumer")


def test_a_stalled_stream_is_found_behind_a_healthy_one(server, stream):
    for id in ("healthy", "stuck"):
        stream.send("stalling", {"IN": ints([1])}, id=id)
    wait_until(lambda: server.http.get("/debug/traces/stuck").is_success, "it has arrived")

    (finding,) = wait_until(lambda: server.trace("stuck")["findings"], "it warns")

    assert finding["code"] == "stall"
    assert finding["context"]["where"].endswith(line_of("asyncio.sleep", STALLING))
