"""A call that runs long has a profile in its trace, which names the model's slow line.

A busy machine may keep a thread from its core, so computing is measured here as the time that the
thread ran or was ready to run.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from clearspan.analysis.profile import profile_summary
from clearspan.analysis.tree import tree_of
from harness import DECOUPLED, NUMBERS, Server, Stream, ints, json_tensor, python_model, wait_until

HEAD = """\
import asyncio, concurrent.futures, hashlib, mmap, os, queue, subprocess, threading, time

def answer():
    return pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([1]))])

def given(request):
    return int(pb_utils.get_input_tensor_by_name(request, "IN").as_numpy()[0])

class TritonPythonModel:
"""
BATCHED = (
    "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 20000000 }\n" + NUMBERS
)
# The line that each model's profile must name is marked `# slow`.
SOURCES = {
    "sleeps": """
    def execute(self, requests):
        password = "hunter" + str(2)
        time.sleep(given(requests[0]) / 1000)  # slow <b>\x1b[31m
        return [answer()]""",
    "computes": """
    def execute(self, requests):
        end = time.thread_time() + 0.3
        while time.thread_time() < end: [n * n for n in range(2000)]  # slow
        return [answer()]""",
    "holds_gil_in_call": """
    def execute(self, requests):
        total = sum(range(30_000_000))  # slow
        time.sleep(0.001)
        return [answer()]""",
    "holds_gil_then_returns": """
    def execute(self, requests):
        self.total()
        return [answer()]

    def total(self):
        count = 30_000_000
        total = sum(range(count))  # slow
        return total""",
    "holds_gil_in_operator": """
    def execute(self, requests):
        power = 1_500_000 + given(requests[0])
        large = 7**power  # slow
        return [answer()]""",
    "releases_gil": """
    def execute(self, requests):
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 1_500_000)  # slow
        return [answer()]""",
    "in_library": """
    def execute(self, requests):
        subprocess.run(["sleep", "0.4"], capture_output=True)  # slow
        return [answer()]""",
    "awaits": """
    async def execute(self, requests):
        await asyncio.gather(self.fetch())
        return [answer()]

    async def fetch(self):
        await asyncio.sleep(0.4)  # slow""",
    "own_loop": """
    def execute(self, requests):
        asyncio.run(self.fetch())
        return [answer()]

    async def fetch(self):
        await asyncio.sleep(0.4)  # slow""",
    "waits_for_job": """
    def execute(self, requests):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(self.work).result()
        return [answer()]

    def work(self):
        time.sleep(0.4)  # slow""",
    "library_job": """
    async def execute(self, requests):
        await asyncio.to_thread(time.sleep, 0.4)  # slow
        return [answer()]""",
    "waits_for_pool": """
    def initialize(self, args):
        self.start, self.done = threading.Event(), threading.Event()
        threading.Thread(target=self.work).start()

    def work(self):
        self.start.wait()
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 1_500_000)
        self.done.set()

    def execute(self, requests):
        self.start.set()
        self.done.wait()  # slow
        return [answer()]""",
    "calls": """
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="sleeps", inputs=[pb_utils.Tensor("IN", np.int32([400]))],
            requested_output_names=["OUT"])
        call.exec()  # slow
        return [answer()]""",
    "raises": """
    def execute(self, requests):
        time.sleep(0.4)  # slow
        raise ValueError("late")""",
    "crashes": """
    def execute(self, requests):
        time.sleep(2)  # slow
        os._exit(1)""",
    "batched": """
    def execute(self, requests):
        time.sleep(0.4)  # slow
        y = pb_utils.Tensor("OUT", np.int32([[1]]))
        return [pb_utils.InferenceResponse([y]) for _ in requests]""",
    "stream_thread": """
    def execute(self, requests):
        threading.Thread(target=self.work, args=[requests[0].get_response_sender()]).start()

    def work(self, sender):
        for _ in range(8):
            time.sleep(0.05)  # slow
            sender.send(answer())
        sender.send(flags=1)""",
    "stream_task": """
    async def execute(self, requests):
        self.task = asyncio.create_task(self.work(requests[0].get_response_sender()))

    async def work(self, sender):
        await asyncio.sleep(0.4)  # slow
        sender.send(answer(), flags=1)""",
    "stream_shared": """
    def initialize(self, args):
        self.senders = queue.Queue()
        threading.Thread(target=self.work, daemon=True).start()

    def execute(self, requests):
        self.senders.put(requests[0].get_response_sender())

    def work(self):
        while sender := self.senders.get():
            sender.send(answer())
            time.sleep(0.4)  # slow
            sender.send(flags=1)""",
    "stream_stuck": """
    def execute(self, requests):
        threading.Thread(target=self.work, args=[requests[0].get_response_sender()]).start()

    def work(self, sender):
        for seconds in (0.2, 60):
            time.sleep(seconds)  # slow
            sender.send(answer())""",
}


def model(name):
    config = BATCHED if name == "batched" else NUMBERS + DECOUPLED * name.startswith("stream_")
    return python_model(name, config, HEAD + SOURCES[name])


def slow_line(name):
    lines = model(name).files["1/model.py"].splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "# slow" in line)
    return f"repository/{name}/1/model.py:{number}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("profiles"), list(map(model, SOURCES))) as server:
        yield server


def call(server, name, value=400):
    """Send a request, and return its span ID."""
    if name.startswith("stream_"):
        with Stream(server) as stream:
            stream.send(name, {"IN": ints([value])})
            return stream.finish()[0].response.parameters["span_id"].string_param
    body = {"inputs": [json_tensor("IN", ints([value]))]}
    return server.http.post(f"/v2/models/{name}/infer", json=body).headers["x-span-id"]


def step_of(server, id):
    return tree_of(server.trace(id)).steps()[0]


def hottest(server, id):
    return profile_summary(step_of(server, id))["lines"][0]


def ready_share(line):
    return (line["cpu_ns"] + line["runnable_ns"]) / line["ns"]


def words(result):
    assert result.stdout, result.stderr
    return " ".join(result.stdout.split())


@pytest.mark.parametrize(
    "name",
    [
        *("sleeps", "awaits", "own_loop", "waits_for_job", "library_job", "raises"),
        *("stream_thread", "stream_task"),
    ],
)
def test_a_line_that_waits_is_named_by_the_time_of_the_reply(server, name):
    line = hottest(server, call(server, name))

    assert (line["where"], line["activity"]) == (slow_line(name), "waiting")


@pytest.mark.parametrize("name", ["computes", "releases_gil"])
def test_a_line_that_computes_is_named(server, name):
    line = hottest(server, call(server, name))

    assert line["where"] == slow_line(name)
    assert ready_share(line) > 0.5


@pytest.mark.parametrize("name", [name for name in SOURCES if name.startswith("holds_gil")])
def test_time_with_the_gil_held_does_not_go_to_the_next_line(server, name):
    line = hottest(server, call(server, name))

    assert line["where"] == slow_line(name)
    assert line["inferred_ns"] > line["ns"] / 2
    assert ready_share(line) > 0.5


def test_time_in_a_library_names_the_models_line_and_the_call_below_it(server):
    step = step_of(server, call(server, "in_library"))
    line = profile_summary(step)["lines"][0]
    (event,) = step.events("profile")
    facts = event["attributes"]
    stack = [facts["frames"][index] for index in facts["stacks"][0]["frames"]]

    assert line["where"] == facts["where"] == slow_line("in_library")
    assert (line["ns"], line["cpu_ns"]) == (facts["where_ns"], facts["where_cpu_ns"])
    assert line["innermost"]["where"].startswith("selectors.py:")
    assert [frame["function"] for frame in stack[:2]] == ["execute", "run"]


def test_a_wait_for_another_thread_shows_that_threads_computing(server):
    line = hottest(server, call(server, "waits_for_pool"))

    assert line["where"] == slow_line("waits_for_pool")
    assert line["other_cpu_ns"] > 2 * line["cpu_ns"]


def test_a_wait_for_a_called_model_names_it_and_that_model_has_its_own_profile(server):
    caller, callee = map(profile_summary, tree_of(server.trace(call(server, "calls"))).steps())
    line = caller["lines"][0]

    assert line["where"] == slow_line("calls")
    assert (line["activity"], line["calls"]) == ("calling", ["sleeps"])
    assert callee["lines"][0]["where"] == slow_line("sleeps")


def test_a_thread_that_serves_all_requests_is_sampled_and_said_to_be_shared(server):
    line = hottest(server, call(server, "stream_shared"))

    assert line["where"] == slow_line("stream_shared")
    assert line["shared_thread_ns"] == line["ns"]


def test_each_member_of_a_batch_has_the_profile(server):
    def member(_):
        body = {"inputs": [json_tensor("IN", ints([[1]]))]}
        return server.http.post("/v2/models/batched/infer", json=body).headers["x-span-id"]

    with ThreadPoolExecutor(2) as pool:
        profiles = [profile_summary(step_of(server, id)) for id in pool.map(member, range(2))]

    assert [(p["shared"], p["lines"][0]["where"]) for p in profiles] == 2 * [
        (True, slow_line("batched"))
    ]


def test_a_cancelled_call_has_its_profile(server):
    with Stream(server) as stream:
        stream.send("stream_stuck", {"IN": ints([1])})
        id = stream.read().response.parameters["span_id"].string_param

    wait_until(lambda: step_of(server, id).events("profile"), "the profile")
    assert hottest(server, id)["where"] == slow_line("stream_stuck")


def test_a_long_call_keeps_its_profile_if_the_worker_dies(server):
    step = step_of(server, call(server, "crashes"))
    (event,) = step.events("profile")

    assert (step.error, event["attributes"]["where"]) == ("worker_crashed", slow_line("crashes"))


def test_why_and_trace_name_the_line_and_keep_its_source_as_text(server, tmp_path):
    id = call(server, "sleeps", 800)
    why, trace = words(server.cli("why", id)), words(server.cli("trace", id))
    server.cli("trace", id, "--html", str(tmp_path / "trace.html"))
    page = (tmp_path / "trace.html").read_text()
    step = json.loads(server.cli("why", id, "--json").stdout)["step"]

    assert f"{slow_line('sleeps')} (`time.sleep(" in why and "it waited" in why
    assert f"{slow_line('sleeps')} waited" in trace
    assert slow_line("sleeps") in page and "&lt;b&gt;" in page
    assert "\x1b" not in why + trace + page
    assert step["profile"]["lines"][0]["where"] == slow_line("sleeps")


def test_a_profile_needs_the_debug_token_and_holds_no_values(server):
    id = call(server, "sleeps")
    public = server.http.get(f"/debug/traces/{id}").text
    private = json.dumps(server.trace(id))

    assert "model.py" in private and "model.py" not in public
    assert "hunter2" not in private


# Closing an mmap fails while an array views it, so this fails if `view` outlives its function.
CLOSES_MMAP = """
    {kind}def execute(self, requests):
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            with mmap.mmap(-1, 4096) as memory:
                {wait}self.score(memory, 200)
        return [answer()]

    {kind}def score(self, memory, depth):
        view = np.frombuffer(memory, np.uint8)
        if depth:
            return {wait}self.score(memory, depth - 1)
        {pause}
        return int(view[0])
"""


@pytest.mark.parametrize(
    "parts",
    [
        {"kind": "", "wait": "", "pause": "sum(range(2_000_000))"},
        {"kind": "async ", "wait": "await ", "pause": "await asyncio.sleep(0)"},
    ],
    ids=["function", "coroutine"],
)
def test_sampling_does_not_keep_a_returned_functions_locals_alive(tmp_path, parts):
    """The deep stack and the short switch interval make the model run in the middle of a sample."""
    source = "import sys; sys.setswitchinterval(1e-5)\n" + HEAD + CLOSES_MMAP.format(**parts)
    with Server(tmp_path, [python_model("closes", NUMBERS, source)]) as server:
        step = step_of(server, call(server, "closes"))

    assert not step.error
    assert step.events("profile")


def test_a_profile_quotes_the_loaded_code_after_its_file_is_edited(tmp_path):
    with Server(tmp_path, [model("raises")]) as server:
        (file,) = tmp_path.glob("**/raises/1/model.py")
        file.write_text("edited = True\n" * 100)

        assert hottest(server, call(server, "raises"))["source"] == "time.sleep(0.4)  # slow"


def test_redaction_keeps_the_profile(tmp_path):
    with Server(tmp_path, [model("sleeps")], ["--redact"]) as server:
        assert hottest(server, call(server, "sleeps"))["where"] == slow_line("sleeps")


@pytest.mark.parametrize("after_ms", [0, 60_000])
def test_the_flag_turns_sampling_off_or_delays_it(tmp_path, after_ms):
    with Server(tmp_path, [model("sleeps")], [f"--profile-after-ms={after_ms}"]) as server:
        step = step_of(server, call(server, "sleeps", 200))

    assert not step.error and not step.events("profile")
