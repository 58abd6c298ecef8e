"""`--capture` and `clearspan replay`, end to end."""

import json
import re
import sqlite3
import stat
import subprocess
from contextlib import closing

import numpy as np
import pytest

from harness import (
    DECOUPLED,
    NUMBERS,
    TIMEOUT,
    Client,
    Server,
    Stream,
    ensemble,
    inp,
    ints,
    json_tensor,
    out,
    python_model,
    scale,
    step,
    strings,
    wait_until,
)
from harness.launch import CLEARSPAN

SHOW_INPUT = "p requests[0].inputs()[0].as_numpy().tolist()\n"
DIVIDE = """
    class TritonPythonModel:
        def execute(self, requests):
            divisor = int(requests[0].inputs()[0].as_numpy()[0]) - 6
            share = 60 // divisor
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.array([share], "i4"))])]
"""
FLOATS = inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1])
TIMES = """
    class TritonPythonModel:
        def execute(self, requests):
            given = requests[0].inputs()[0].as_numpy()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", given * FACTOR)])]
"""
PIPELINE = [
    scale("double", 2),
    python_model("divide", NUMBERS, DIVIDE),
    ensemble(
        "pipeline",
        NUMBERS,
        step("double", {"IN": "IN"}, {"OUT": "doubled"}),
        step("divide", {"IN": "doubled"}, {"OUT": "OUT"}),
    ),
]
FLAGS = ["--capture", "failures"]
MODELS = [
    *PIPELINE,
    python_model(
        "digest",
        inp("F", "FP32", [-1]) + inp("S", "STRING", [-1]) + out("OUT", "INT32", [1]),
        """
        import hashlib

        class TritonPythonModel:
            def execute(self, requests):
                (request,) = requests
                f, s = (pb_utils.get_input_tensor_by_name(request, n).as_numpy() for n in "FS")
                seen = [f.tobytes(), s.tolist(), request.request_id(), request.timeout()]
                seen.append(request.parameters())
                raise ValueError(hashlib.sha256(repr(seen).encode()).hexdigest())
        """,
    ),
    python_model(
        "pads_wrongly",
        inp("IN", "INT32", [-1], "allow_ragged_batch: true")
        + out("OUT", "INT32", [-1])
        + "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 2000000 }",
        """
        class TritonPythonModel:
            def execute(self, requests):
                rows = [request.inputs()[0].as_numpy() for request in requests]
                longest = max(row.shape[1] for row in rows)
                return [
                    pb_utils.InferenceResponse([pb_utils.Tensor("OUT", row)])
                    if row.shape[1] == longest
                    else pb_utils.InferenceResponse(error=pb_utils.TritonError("too short"))
                    for row in rows
                ]
        """,
    ),
    python_model(
        "each",
        NUMBERS + DECOUPLED,
        """
        import asyncio

        class TritonPythonModel:
            async def execute(self, requests):
                sender = requests[0].get_response_sender()
                for value in requests[0].inputs()[0].as_numpy():
                    await asyncio.sleep(0)
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value[None])]))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
    ),
    ensemble(
        "streamed",
        NUMBERS,
        step("each", {"IN": "IN"}, {"OUT": "one"}),
        step("divide", {"IN": "one"}, {"OUT": "OUT"}),
    ),
    python_model(
        "zeros", NUMBERS, DIVIDE.replace('array([share], "i4")', 'zeros(divisor + 6, "i4")')
    ),
    python_model("misnames", NUMBERS, DIVIDE.replace('"OUT"', '"OTU"')),
    python_model("takes_two", inp("IN", "INT32", [2]) + out("OUT", "INT32", [-1]), DIVIDE),
    ensemble(
        "sized",
        NUMBERS,
        step("each", {"IN": "IN"}, {"OUT": "size"}),
        step("zeros", {"IN": "size"}, {"OUT": "zeros"}),
        step("takes_two", {"IN": "zeros"}, {"OUT": "OUT"}),
    ),
    python_model(
        "calls",
        NUMBERS,
        """
        class TritonPythonModel:
            def execute(self, requests):
                call = pb_utils.InferenceRequest(
                    model_name="double", inputs=requests[0].inputs(), requested_output_names=["OUT"]
                )
                raise ValueError(f"got {call.exec().output_tensors()[0].as_numpy()}")
        """,
    ),
]


def send(server, model, values):
    body = {"inputs": [json_tensor("IN", ints(values))]}
    return server.http.post(f"/v2/models/{model}/infer", json=body).headers["x-span-id"]


def send_stream(server, values):
    with Stream(server) as stream:
        stream.send("streamed", {"IN": ints(values)})
        return stream.finish()[0].response.parameters["span_id"].string_param


def replay(server, *arguments, **options):
    result = server.cli("replay", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def refusal(server, *arguments, **options):
    result = server.cli("replay", *arguments, **options)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr


def test_a_failure_is_reproduced(server):
    text = replay(server, send(server, "pipeline", [3]))

    assert text.startswith("Reproduced") and "ZeroDivisionError" in text


def test_the_model_gets_the_same_bits(server, grpc_client):
    odd_floats = np.array([0x7FC01234, 0x80000000, 1], np.uint32).view(np.float32)
    inputs = {"F": odd_floats, "S": strings([b"\xff\0", b""])}
    options = {"request_id": "bits", "timeout": 123_456_789, "parameters": {"a": 1, "b": "é"}}
    with pytest.raises(Exception, match="ValueError"):
        grpc_client.infer("digest", inputs, **options)

    compared = replay(server, "bits", "--json")

    assert compared["replay"]["message"] == compared["original"]["message"]
    assert compared["replay"]["span_id"] != compared["original"]["span_id"]


def test_after_a_restart_and_a_fix_it_says_what_changed(tmp_path):
    with Server(tmp_path, PIPELINE, FLAGS) as server:
        id = send(server, "pipeline", [3])
    fixed = python_model("divide", NUMBERS, DIVIDE.replace("// divisor", "// (divisor or 1)"))

    with Server(tmp_path, [fixed], ["--capture", "all"]) as server:
        compared = replay(server, id, "--json")
        again = replay(server, compared["replay"]["span_id"])

    assert [compared[side]["status"] for side in ("original", "replay")] == ["error", "ok"]
    assert (compared["same"], compared["changed_models"]) == (False, ["divide"])
    assert again.startswith("The same")


def test_another_exception_from_a_newer_version_is_not_the_same_fault(tmp_path):
    with Server(tmp_path, [python_model("divide", NUMBERS, DIVIDE)], FLAGS) as server:
        id = send(server, "divide", [6])
    first, second = (tmp_path / "repository" / "divide" / version for version in "12")
    second.mkdir()
    (second / "model.py").write_text((first / "model.py").read_text().replace("60 //", "{}[0] +"))

    with Server(tmp_path, []) as server:
        text = replay(server, id)

    assert text.startswith("Different") and "KeyError" in text and "version 1 is not served" in text


def test_a_difference_has_a_size_and_rounding_is_told_from_a_change(tmp_path):
    def times(factor):
        return python_model("times", FLOATS, TIMES.replace("FACTOR", factor))

    with (
        Server(tmp_path, [times("2")], ["--capture=all"]) as server,
        Client(server, "http") as client,
    ):
        for id, value in (("small", 1), ("large", 100)):
            client.infer("times", {"IN": np.array([value], np.float32)}, request_id=id)
    times("(2.0000005 if given[0] < 10 else 2000)").write(server.repository)
    (server.repository / "times/1").rename(server.repository / "times/2")

    with Server(tmp_path, []) as server:
        rounded = replay(server, "small", "--exit-code")
        changed = replay(server, "large", "--json")
        strict = server.cli("replay", "small", "--exit-code", "--rtol=0", "--atol=0")
        lenient = replay(server, "large", "--exit-code", "--atol=1e6", "--step=times")
        step = server.cli("replay", "large", "--exit-code", "--step=times")

    assert rounded.startswith("Nearly the same") and re.search(r"version +1 +2\n", rounded)
    assert [changed[side]["version"] for side in ("original", "replay")] == ["1", "2"]
    assert changed["differences"][0]["max_rel"] == 999 and not changed["within_tolerance"]
    assert (strict.returncode, step.returncode) == (1, 1) and "within the tolerance" in lenient
    assert "by up to 2e+05" in step.stdout and "version 2 ran" in step.stdout


def test_a_capture_outlives_its_trace(tmp_path):
    with Server(tmp_path, PIPELINE, FLAGS) as server:
        id = send(server, "pipeline", [3])
    for file in (tmp_path / ".clearspan").glob("traces.*"):
        file.unlink()

    with Server(tmp_path, []) as server:
        text = replay(server, id[:6])
        step = replay(server, id[:6], "--pdb", input="continue\nquit\n")

    assert text.startswith("Reproduced") and "aged out" in text and "ZeroDivisionError" in step


def test_a_replayed_sequence_keeps_no_slot(tmp_path):
    one_slot = scale("slot", 1, "sequence_batching { max_sequence_idle_microseconds: 600000000 }")
    inputs = {"IN": ints([1])}
    with (
        Server(tmp_path, [one_slot], ["--capture=all"]) as server,
        Client(server, "http") as client,
    ):
        client.infer("slot", inputs, request_id="start", sequence_id=1, sequence_start=True)
        client.infer("slot", inputs, sequence_id=1, sequence_end=True)

        assert replay(server, "start").startswith("The same")
        result = client.infer("slot", inputs, sequence_id=2, sequence_start=True)

    assert result.lists() == {"OUT": [1]}


def test_why_blames_the_repeat_that_made_the_bad_tensor(server):
    with Stream(server) as stream:
        stream.send("sized", {"IN": ints([2, 7, 2, 2])}, id="sized")
        stream.finish()

    blamed = json.loads(server.cli("why", "sized", "--json").stdout)["step"]["span_id"]

    (span,) = [span for span in server.trace("sized")["spans"] if span["span_id"] == blamed]
    assert span["attributes"]["clearspan.outputs"][0]["shape"] == [7]
    assert "only the first call" in server.cli("replay", "sized", "--step", "zeros").stderr


def test_a_stream_is_replayed_with_every_response(server):
    compared = replay(server, send_stream(server, [7, 8, 6]), "--json")

    assert compared["same"] and compared["replay"]["responses"] == 2


def test_with_batch_brings_a_healthy_mate_along(server):
    with Client(server, "http") as client:
        short = client.submit("pads_wrongly", {"IN": ints([[1]])}, request_id="short")
        client.infer("pads_wrongly", {"IN": ints([[1, 2, 3]])})
        assert "too short" in str(short.exception())
    id = server.trace("short")["span_id"]

    alone = replay(server, id)
    together = replay(server, id, "--with-batch", "--json")
    here = replay(server, id, "--with-batch", "--step", "pads_wrongly", "--json")

    assert alone.startswith("Not reproduced") and "--with-batch" in alone
    assert together["same"] and together["replay"]["batch_size"] == 2
    assert here["batch_size"] == 2 and "too short" in here["findings"][0]["message"]


def test_a_step_runs_in_this_process_on_what_it_was_given(server):
    text = replay(server, send(server, "pipeline", [3]), "--step", "double")

    assert "identical to the original's: OUT INT32 [1]" in text


def test_pdb_stops_in_the_faulty_step_and_again_where_it_raises(server):
    script = f"{SHOW_INPUT}next\ncontinue\np 'is', divisor\nquit\n"

    text = replay(server, send(server, "pipeline", [3]), "--pdb", input=script)

    assert text.index("(Pdb) [6]") < text.index("ZeroDivisionError") < text.index("('is', 0)")
    assert "error[execute_raised]" in text


def test_pdb_takes_the_repeat_that_failed_and_an_async_step(server):
    id, script = send_stream(server, [7, 8, 6]), f"{SHOW_INPUT}continue\nquit\n"

    assert "(Pdb) [6]" in replay(server, id, "--step", "divide", "--pdb", input=script)
    text = replay(server, id, "--step", "each", "--pdb", input=script)
    assert "(Pdb) [7, 8, 6]" in text and "sent 3 responses" in text


def test_a_steps_calls_to_other_models_go_to_the_server(server):
    assert "ValueError: got [42]" in replay(server, send(server, "calls", [21]), "--step", "calls")


def test_a_step_runs_with_no_server_and_from_another_folder(tmp_path):
    with Server(tmp_path, PIPELINE, FLAGS) as server:
        id = send(server, "pipeline", [3])
    moved = server.repository.rename(tmp_path / "moved")
    command = [CLEARSPAN, "replay", id, "--state-dir", tmp_path / ".clearspan", "--step", "divide"]

    def run(*more):
        return subprocess.run([*command, *more], capture_output=True, text=True, timeout=TIMEOUT)

    assert "--model-repository" in run().stderr
    assert "share = 60 // divisor" in run("--model-repository", moved).stdout


def test_a_step_says_when_its_fault_is_gone(server, tmp_path):
    id, fixed = send(server, "pipeline", [3]), ["--model-repository", str(tmp_path)]
    python_model("divide", NUMBERS, DIVIDE.replace("// divisor", "// 5")).write(tmp_path)

    before = replay(server, id, "--step", "divide")
    after = replay(server, id, "--step", "divide", *fixed)
    document = replay(server, id, "--step", "divide", *fixed, "--json")

    assert "Not reproduced" not in before and "ZeroDivisionError" in before
    assert after.startswith("Not reproduced: `divide` succeeded") and "`execute_raised`" in after
    assert "unlike" not in after
    assert (document["original_status"], document["status"]) == ("error", "ok")


def test_a_fault_that_only_the_next_step_sees_is_not_called_gone(server):
    with Stream(server) as stream:
        stream.send("sized", {"IN": ints([7])}, id="miswired")
        stream.finish()

    text = replay(server, "miswired", "--step", "zeros")

    assert server.trace("miswired")["status"] == "error"
    assert "Not reproduced" not in text and "identical to the original's" in text


def test_a_warning_that_left_no_output_is_not_called_a_failure_that_is_gone(server):
    id = send(server, "misnames", [7])

    text = replay(server, id, "--step", "misnames")
    document = replay(server, id, "--step", "misnames", "--json")

    assert "Not reproduced" not in text and "output_undeclared" in text
    assert document["original_status"] == document["status"] == "flagged"


def test_what_cannot_be_replayed_gets_a_sentence(server, tmp_path):
    failed = send(server, "pipeline", [3])

    assert "only failures are captured" in refusal(server, send(server, "pipeline", [4]))
    assert "refused before" in refusal(server, send(server, "absent", [4]))
    assert "`double`" in refusal(server, failed, "--step", "triple")
    assert "an ensemble" in refusal(server, failed, "--step", "pipeline")
    assert "token" in refusal(server, failed, env={"XDG_CONFIG_HOME": str(tmp_path)})


def test_capture_is_off_by_default(tmp_path):
    with Server(tmp_path, PIPELINE) as server:
        assert "--capture" in refusal(server, send(server, "pipeline", [3]))
    assert not (tmp_path / ".clearspan/captures.sqlite").exists()


def test_captures_stay_private_and_under_their_cap_and_failures_go_last(tmp_path):
    file = tmp_path / ".clearspan/captures.sqlite"
    with Server(tmp_path, PIPELINE, ["--capture", "all", "--max-capture-bytes", "1MiB"]) as server:
        failed, headers = send(server, "pipeline", [3]), {"authorization": f"Bearer {server.token}"}
        ids = []
        for _ in range(30):
            ids.append(send(server, "double", range(25_000)))
            server.http.get(f"/debug/captures/{ids[-1]}", headers=headers).raise_for_status()

        assert replay(server, failed, "--json")["same"]
        assert replay(server, ids[-1], "--json")["same"]
        assert "no room" in refusal(server, ids[0])
    assert file.stat().st_size <= 1 << 20 and stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_damaged_captures_file_is_named_and_deleting_it_is_enough(tmp_path):
    file = tmp_path / ".clearspan/captures.sqlite"
    file.parent.mkdir()
    file.write_bytes(b"x" * 9000)

    with Server(tmp_path, PIPELINE, FLAGS) as server:
        assert "delete captures.sqlite" in refusal(server, send(server, "pipeline", [3]))
        (finding,) = wait_until(lambda: server.findings("store_degraded"), "the server has said so")
        assert "is damaged" in finding["message"] and "delete captures.sqlite" in finding["hint"]

        file.unlink()
        assert replay(server, send(server, "pipeline", [3]), "--json")["same"]


def test_captures_of_a_newer_format_are_left_untouched(tmp_path):
    file = tmp_path / ".clearspan/captures.sqlite"
    file.parent.mkdir()
    with closing(sqlite3.connect(file)) as db:
        db.execute("PRAGMA user_version = 99")
    before = file.read_bytes()

    with Server(tmp_path, PIPELINE, FLAGS) as server:
        assert "format version 99" in refusal(server, send(server, "pipeline", [3]))
        wait_until(lambda: server.findings("store_degraded"), "the server has said so")
    assert file.read_bytes() == before
