"""`clearspan verify` with a candidate on disk, which runs on a private server."""

import json
import shutil
import signal
import subprocess

import numpy as np
import psutil
import pytest

from e2e.verify.shelf import (
    FLOATS,
    PIPELINE,
    blamed,
    changed_copy,
    counting,
    function,
    running_total,
    verify,
)
from harness import (
    TIMEOUT,
    Client,
    Server,
    Stream,
    ensemble,
    ints,
    rejected,
    scale,
    step,
    wait_until,
)
from harness.launch import CLEARSPAN

FLAGS = ["--capture", "all"]
MODELS = [
    *PIPELINE,
    function("router", "call('square', call('square', x))"),
    function("noisy", "x + np.random.normal(0, 0.01, x.shape)"),
    function("strict", "x if x.size < 9 else 1 // 0"),
    function("spare", "x"),
    counting(),
    running_total(),
]
LENGTHS = [*range(1, 9)] * 3


def floats(length):
    return {"IN": np.linspace(1, 2, length, dtype=np.float32)}


@pytest.fixture(scope="module", autouse=True)
def traffic(server):
    with Client(server, "http") as client:
        for length in LENGTHS:
            for model in ("pipeline", "router", "noisy", "strict"):
                client.infer(model, floats(length))
        with rejected("500"):
            client.infer("strict", floats(9))
        for sequence in (7, 8):  # The second is never ended.
            for n in range(3):
                flags = {"sequence_start": n == 0, "sequence_end": n == 2 and sequence == 7}
                client.infer("total", {"IN": ints([n + 1])}, sequence_id=sequence, **flags)
    for count in (0, 2, 5, -1):
        with Stream(server) as stream:
            stream.send("count", {"IN": ints([count])}, empty_final=True)
            stream.read() if count < 0 else stream.read_to_final()
    wait_until(lambda: len(server.debug("captures", model="count")["captures"]) == 4, "captured")


def test_rounding_is_forgiven_and_the_live_server_gets_no_load(server, tmp_path):
    copy = changed_copy(server, tmp_path, function("square", "np.exp(2 * np.log(x))"))
    before = server.statistics("pipeline")["inference_count"]

    report = verify(server, "pipeline", copy, status=0)

    assert (report["compared"], report["different"]) == (len(LENGTHS), 0)
    assert report["first_divergence"] is None and report["notes"] == []
    assert 0 < report["within_tolerance"][0]["max_abs"] < 1e-5
    assert report["candidate"]["p50_ns"] > 0
    assert server.statistics("pipeline")["inference_count"] == before
    exact = verify(server, "pipeline", copy, "--rtol=0", "--atol=0", "-n8", status=1)
    assert blamed(exact) == ("square", "OUT")


def test_it_names_the_step_the_size_and_what_the_requests_share(server, tmp_path):
    function("square", "x * x + (x.size > 5)").write(tmp_path)

    report = verify(server, "pipeline", tmp_path / "square", status=1)

    assert report["different"] == 9 and blamed(report) == ("square", "OUT")
    assert [step["model"] for step in report["divergences"]] == ["square"]
    assert report["first_divergence"]["max_abs"] == pytest.approx(1, rel=1e-5)
    assert report["outputs"][0]["max_abs"] == pytest.approx(0.5, rel=1e-5)
    assert report["shared"][0]["summary"] == "the number of elements in `IN` is 6 or more"


def test_the_page_lists_two_changed_steps_in_order(server, tmp_path):
    copy = changed_copy(server, tmp_path, function("halve", "x / 3"), function("shift", "x"))

    result = server.cli("verify", "--model=pipeline", f"--candidate={copy}", "-n4")

    assert result.returncode == 1
    assert result.stdout.startswith("Different: 4 of 4 requests to `pipeline`.")
    assert result.stdout.index("It begins at `shift`") < result.stdout.index("differs at `halve`")
    assert "Comparing the answers" in result.stderr


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        # Only the second call of `square` gets a value above 2.
        (function("square", "x * x + (x > 2)"), "square"),
        # No capture shows `spare`, so it is loaded when it is first called.
        (function("router", "call('square', call('spare', x))"), "router"),
    ],
    ids=["callee", "caller"],
)
def test_calls_between_models(server, tmp_path, change, culprit):
    report = verify(server, "router", changed_copy(server, tmp_path, change), "-n4", status=1)

    assert blamed(report) == (culprit, "OUT") and report["errors"]["new"] == 0


def test_a_noisy_model_passes_until_it_changes_by_more_than_its_noise(server, tmp_path):
    report = verify(server, "noisy", changed_copy(server, tmp_path), "--concurrency=4", status=0)
    assert report["within_noise"] == len(LENGTHS) and report["noise"][0]["tensor"] == "OUT"

    function("noisy", "x + np.random.normal(0.5, 0.01, x.shape)").write(tmp_path)
    assert verify(server, "noisy", tmp_path / "noisy", status=1)["different"] == len(LENGTHS)


def test_errors_are_compared(server, tmp_path):
    function("strict", "x if x.size != 3 else [][0]").write(tmp_path)

    report = verify(server, "strict", tmp_path, status=1)

    assert report["errors"] == {"new": 3, "fixed": 1, "on_both": 0}
    assert blamed(report) == ("strict", None)
    assert "IndexError" in report["first_divergence"]["summary"]


@pytest.mark.parametrize(
    ("fault", "flag"),
    [("__import__('os')._exit(3)", "--concurrency=4"), ("__import__('time').sleep(600)", "-n8")],
    ids=["crash", "hang"],
)
def test_a_request_that_takes_a_worker_down_is_the_only_one_to_differ(
    server, tmp_path, fault, flag
):
    function("square", f"{fault} if x.size == 4 else x * x").write(tmp_path)

    report = verify(server, "pipeline", tmp_path, "-n8", "--timeout=3", flag, status=1)

    assert (report["compared"], report["different"], report["errors"]["new"]) == (8, 1, 1)
    assert blamed(report) == ("square", None)


def test_it_stops_early_if_every_request_crashes_the_candidate(server, tmp_path):
    function("noisy", "__import__('os')._exit(3)").write(tmp_path)

    report = verify(server, "noisy", tmp_path, status=1)

    assert (report["compared"], report["different"]) == (5, 5)
    assert report["notes"][0].startswith("19 of the requests were not sent")


def test_a_misspelt_output_is_explained_by_the_candidates_own_warning(server, tmp_path):
    code = changed_copy(server, tmp_path) / "square/1/model.py"
    code.write_text(code.read_text().replace('Tensor("OUT"', 'Tensor("OUTT"'))

    page = server.cli("verify", "--model=pipeline", f"--candidate={code.parents[1]}", "-n5").stdout

    assert "It begins at `square`\n  `OUT` is missing" in page
    assert "output_undeclared" in page and "square/1/model.py:" in page
    assert "clearspan why" not in page


def test_streams_are_compared_response_by_response(server, tmp_path):
    counting(item="i + (i == 3 and n > 0)").write(tmp_path)

    report = verify(server, "count", tmp_path, status=1)

    assert (report["compared"], report["different"]) == (4, 1)
    assert report["first_divergence"]["response"] == 3


def test_sequences_are_sent_whole(server, tmp_path):
    running_total(keep="np.minimum(total, 2)").write(tmp_path)

    report = verify(server, "total", tmp_path, status=1)

    assert (report["compared"], report["different"], report["notes"]) == (6, 2, [])


def test_a_candidate_that_does_not_load_is_explained(server, tmp_path):
    function("halve", "x /").write(tmp_path)

    error = verify(server, "pipeline", tmp_path, status=2)

    assert "The candidate" in error and "halve/1/model.py" in error and "Traceback" not in error


@pytest.mark.parametrize(
    ("model", "candidate", "complaint"),
    [
        ("spare", ".", "No requests to `spare`"),
        ("pipeline", "no/such/folder", "does not exist"),
        ("pipeline", "{empty}", "holds none of the models"),
        ("pipeline", "square=7", "has no version 7"),
        ("pipeline", "spare=1", "took no part"),
        ("pipeline", "http://{metrics}", "does not answer as a KServe v2 server"),
    ],
)
def test_what_cannot_be_compared_is_said(server, tmp_path, model, candidate, complaint):
    candidate = candidate.format(empty=tmp_path, metrics=server.address["metrics"])
    assert complaint in verify(server, model, candidate, status=2)


def test_ctrl_c_leaves_nothing_behind(server, tmp_path):
    function("halve", "__import__('time').sleep(600)").write(tmp_path / "new")
    (tmp_path / "temp").mkdir()
    command = [CLEARSPAN, "verify", "--model=pipeline", f"--candidate={tmp_path / 'new'}"]
    command.append(f"--url={server.address['http']}")
    env = server.env | {"TMPDIR": str(tmp_path / "temp")}

    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        assert any("Comparing" in line for line in process.stderr)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)

        assert (process.wait(TIMEOUT), process.stderr.read()) == (130, "Stopped.\n")
    wait_until(lambda: not any(map(_is_alive, children)), "the private servers have gone")
    assert children and not list((tmp_path / "temp").iterdir())


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_new_version_in_the_live_folder_is_compared_with_the_served_one(tmp_path):
    pinned = function("halve", "x / 2")
    pinned.config += "version_policy { specific { versions: 1 } }"
    with Server(tmp_path, [*PIPELINE, pinned], [*FLAGS, "--state-dir=state"]) as server:
        with Client(server, "grpc") as client:
            client.infer("pipeline", floats(3))
        for name in ("square", "halve"):
            function(name, "x * 3").write(tmp_path / "drafts")
            shutil.copytree(tmp_path / "drafts" / name / "1", server.repository / name / "2")

        assert blamed(verify(server, "pipeline", "halve=2", status=1)) == ("halve", "OUT")
        assert blamed(verify(server, "pipeline", server.repository, status=1))[0] == "square"
    command = [
        CLEARSPAN,
        "verify",
        "--state-dir=state",
        "--model=square",
        "--candidate=2",
        "--json",
    ]
    stopped = subprocess.run(command, cwd=tmp_path, env=server.env, capture_output=True)
    report = json.loads(stopped.stdout)
    assert [report[side]["version"] for side in ("baseline", "candidate")] == ["1", "2"]


def test_a_version_that_clients_ask_for_and_the_candidate_drops_is_noted(tmp_path):
    policy = "version_policy { all {} }"
    with Server(tmp_path, [scale("double", 2, policy, versions=(1, 2))], FLAGS) as server:
        with Client(server, "http") as client:
            client.infer("double", {"IN": ints([1])}, model_version="1")
        copy = changed_copy(server, tmp_path, scale("double", 2, versions=(1, 2)))

        report = verify(server, "double", copy, status=0)

    assert report["notes"][0].startswith("the candidate does not serve version 1")


def test_a_fault_that_needs_a_batch_is_found_if_the_captures_had_batches(tmp_path):
    batching = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 100000 }"
    paired = function("square", "x * x", FLOATS + batching)
    chain = ensemble(
        "chain", FLOATS + "max_batch_size: 2", step("square", {"IN": "IN"}, {"OUT": "OUT"})
    )
    with Server(tmp_path, [paired, chain], FLAGS) as server:
        with Client(server, "http") as client:
            sent = [client.submit("chain", {"IN": np.float32([[n]])}) for n in range(8)]
            assert all(each.result(TIMEOUT) for each in sent)
        copy = changed_copy(server, tmp_path)
        code = copy / "square/1/model.py"
        code.write_text(code.read_text().replace("for x in arrays]", "for x in arrays[::-1]]"))

        report = verify(server, "chain", copy, status=1)

    assert report["concurrency"] == 2 and blamed(report) == ("square", "OUT")


@pytest.mark.parametrize("flags", [[], ["--max-capture-output-bytes=1"]], ids=["values", "sums"])
def test_files_edited_in_place_are_not_passed_as_equal_to_themselves(tmp_path, flags):
    with Server(tmp_path, [function("square", "x * x")], [*FLAGS, *flags]) as server:
        with Client(server, "http") as client:
            client.infer("square", floats(3))
        function("square", "x * x * x").write(server.repository)

        assert "edited in place" in verify(server, "square", server.repository, status=2)
        live = f"--baseline=http://{server.address['http']}"
        assert verify(server, "square", server.repository, live, status=1)["different"] == 1
