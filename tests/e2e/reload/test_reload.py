"""`serve --reload`, with files saved as editors save them."""

import itertools
import os
import shutil

import pytest

from harness import NUMBERS, Server, ensemble, inp, out, python_model, step, wait_until

FLAGS = ["--reload", "--strict-readiness=false"]
TIMES = """
    from helper import FACTOR

    class TritonPythonModel:
        def execute(self, requests):
            values = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values * FACTOR)])]
"""
SCRIBE = """
    import pathlib, threading, time

    HERE = pathlib.Path(__file__).parent

    def note(name):
        with (HERE / name).open("a") as file:
            file.write("x")

    def beat():
        while True:
            time.sleep(0.4)
            note("beats")

    class TritonPythonModel:
        def initialize(self, args):
            note("loads")
            note(f"generated_{time.time_ns()}.py")
            threading.Thread(target=beat, daemon=True).start()

        def execute(self, requests):
            note("requests")
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.ones(1, np.int32))])]

        def finalize(self):
            note("stops")
"""
HANG = "import pathlib, time\npathlib.Path('hanging').touch()\ntime.sleep(600)\n"


def times(name, helper="FACTOR = 2\n"):
    return python_model(name, NUMBERS, TIMES, files={"1/helper.py": helper})


def chain(name, model):
    return ensemble(name, NUMBERS, step(model, {"IN": "IN"}, {"OUT": "OUT"}))


MODELS = [
    *map(times, ("edited", "sturdy", "calm", "clock", "step", "slow")),
    times("broken", "FACTOR = (\n"),
    chain("over_broken", "broken"),
    chain("pipeline", "step"),
    python_model("scribe", NUMBERS, SCRIBE, files={"1/loads": ""}),
]
_factors = itertools.count(100)


def answer(server, model):
    """What the model makes of 1, or None if it does not serve."""
    tensor = {"name": "IN", "datatype": "INT32", "shape": [1], "data": [1]}
    response = server.http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]})
    return response.json()["outputs"][0]["data"][0] if response.status_code == 200 else None


def wait_answer(server, model, expected):
    wait_until(lambda: answer(server, model) == expected, f"{model} answers {expected}")


def wait_printed(server, text, count=1):
    wait_until(lambda: server.log().count(text) >= count, f"the server prints {text!r}")


def set_factor(server, model, factor):
    (server.repository / model / "1/helper.py").write_text(f"FACTOR = {factor}\n")


def let_scans_pass(server):
    """Reload another model twice, by when any earlier change has been acted on."""
    for factor in itertools.islice(_factors, 2):
        set_factor(server, "clock", factor)
        wait_answer(server, "clock", factor)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("my models"), MODELS, FLAGS) as server:
        yield server


def test_a_model_that_is_broken_at_the_start_loads_once_fixed(server):
    wait_printed(server, "--> repository/broken/1/helper.py:1")
    assert "`broken` did not load. It loads once it is fixed." in server.log()
    set_factor(server, "broken", 5)
    wait_answer(server, "over_broken", 5)
    wait_printed(server, "`over_broken` is ready")


def test_each_way_of_saving_is_followed(server):
    helper = server.repository / "edited/1/helper.py"
    first = helper.stat()

    helper.write_text("FACTOR = 3\n")
    os.utime(helper, ns=(first.st_atime_ns, first.st_mtime_ns))
    wait_answer(server, "edited", 3)

    helper.with_name("new").write_text("FACTOR = 4\n")
    helper.with_name("new").replace(helper)
    wait_answer(server, "edited", 4)

    helper.rename(helper.with_name("helper.py~"))
    helper.write_text("FACTOR = 5\n")
    wait_printed(server, "Loading `edited`: `1/helper.py` changed.", 3)
    helper.write_text("FACTOR = 6\n")
    wait_answer(server, "edited", 6)

    times("edited", "FACTOR = 7\n").write(server.directory / "other")
    (server.directory / "other/edited/1").rename(server.repository / "edited/2")
    wait_answer(server, "edited", 7)
    assert "`edited` did not load" not in server.log()


def test_the_last_good_version_serves_and_each_bad_save_is_explained(server):
    model, config = (server.repository / "sturdy" / name for name in ("1/model.py", "config.pbtxt"))
    good = model.read_text()
    for count in (1, 2):
        model.write_text(good.replace("requests):", "requests)"))
        wait_printed(server, "--> repository/sturdy/1/model.py:6", count)
        assert answer(server, "sturdy") == 2
    assert " 6 | def execute(self, requests)\n" in server.log()
    assert "`sturdy` did not load. Its last good version still serves." in server.log()

    model.write_text(good.replace("* FACTOR", "+ FACTOR"))
    wait_answer(server, "sturdy", 3)
    config.write_text(config.read_text() + "max_batch_sise: 4\n")
    wait_printed(server, "--> repository/sturdy/config.pbtxt:5")
    assert answer(server, "sturdy") == 3


def test_an_editors_own_files_reload_nothing(server):
    (server.repository / "calm/1/__pycache__").mkdir()
    for name in (".model.py.swp", "model.py~", "#model.py#", "4913", "__pycache__/helper.pyc"):
        (server.repository / "calm/1" / name).write_text("x")
    let_scans_pass(server)
    assert "Loading `calm`" not in server.log()


def test_a_models_own_files_reload_nothing(server):
    folder = server.repository / "scribe/1"

    def loads_after_some_beats():
        assert answer(server, "scribe") == 1
        wait_until((folder / "beats").exists, "it has a first beat")
        enough = (folder / "beats").stat().st_size + 2
        wait_until(lambda: (folder / "beats").stat().st_size >= enough, "it beats twice")
        let_scans_pass(server)
        return (folder / "loads").stat().st_size

    assert loads_after_some_beats() == 1
    (folder / "model.py").touch()
    wait_until((folder / "stops").exists, "the old version has stopped")
    assert loads_after_some_beats() == 2


def test_models_come_and_go(server):
    chain("over_late", "late").write(server.repository)
    wait_printed(server, "`over_late` did not load")
    for factor in (8, 9):
        times("late", f"FACTOR = {factor}\n").write(server.repository)
        wait_answer(server, "over_late", factor)
        shutil.rmtree(server.repository / "late")
        wait_printed(server, "Unloaded `late`", factor - 7)
        assert (answer(server, "late"), answer(server, "over_late")) == (None, None)


def test_an_ensemble_follows_its_step(server):
    set_factor(server, "step", 3)
    wait_answer(server, "pipeline", 3)
    config = server.repository / "step/config.pbtxt"
    good = config.read_text()
    config.write_text(good.replace(NUMBERS, inp("IN", "FP32", [-1]) + out("OUT", "FP32", [-1])))
    wait_printed(server, "`pipeline` did not load")
    config.write_text(good)
    wait_printed(server, "`pipeline` is ready again, serving version 1.")
    assert answer(server, "pipeline") == 3


def test_a_load_that_hangs_delays_no_other_and_gives_way_to_the_next_save(server):
    (server.repository / "slow/1/helper.py").write_text(HANG)
    wait_until((server.directory / "hanging").exists, "the load hangs")
    let_scans_pass(server)
    assert answer(server, "slow") == 2
    set_factor(server, "slow", 3)
    wait_answer(server, "slow", 3)
    loads = server.debug("traces", model="slow", kind="load")["traces"]
    assert "cancelled" in [load["status"] for load in loads]
    assert "running" not in [load["status"] for load in loads]
    assert server.findings("internal_error") == []


def test_explicit_mode_follows_only_the_loaded_models(tmp_path):
    flags = ["--reload", "--model-control-mode=explicit", "--load-model=clock"]
    with Server(tmp_path, [times("clock"), times("spare")], flags) as server:
        set_factor(server, "spare", 3)
        let_scans_pass(server)
        assert answer(server, "spare") is None

        server.http.post("/v2/repository/models/spare/load").raise_for_status()
        set_factor(server, "spare", 4)
        wait_answer(server, "spare", 4)

        server.http.post("/v2/repository/models/spare/unload").raise_for_status()
        set_factor(server, "spare", 5)
        let_scans_pass(server)
        assert answer(server, "spare") is None


def test_it_does_not_wait_for_poll_mode_and_fixes_a_first_load_that_hangs(tmp_path):
    flags = ["--reload", "--model-control-mode=poll", "--repository-poll-secs=3600"]
    server = Server(tmp_path, [times("slow", HANG)], flags)
    try:
        wait_until((tmp_path / "hanging").exists, "the load hangs")
        set_factor(server, "slow", 3)
        server.wait_started()
        set_factor(server, "slow", 4)
        wait_answer(server, "slow", 4)
    finally:
        server.__exit__()
    assert server.process.returncode == 0


def test_exit_on_error_can_still_be_asked_for(tmp_path):
    server = Server(tmp_path, [times("broken", "(")], ["--reload", "--exit-on-error=true"])
    try:
        wait_until(lambda: server.process.poll() is not None, "the server exits")
    finally:
        server.__exit__()
    assert server.process.returncode == 1
