"""Loaded models do not see each other's modules, and leave the process as it was."""

import asyncio
import importlib
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from clearspan.testing import FindingError, load_model
from harness.model_folders import answering
from harness.repository import DECOUPLED, NUMBERS

SIBLINGS = """
    def initialize(self, args):
        import utils
        from . import utils as relative
        self.seen = [utils.N, relative.N]

    def execute(self, requests):
        import utils
        from parts.late import N
        pb_utils.Logger.log_info(pb_utils.get_model_dir()[-3])
        return [reply([*self.seen, utils.N, N])]
"""


def with_siblings(write, name, number):
    files = dict.fromkeys(["1/utils.py", "parts/late.py"], f"N = {number}")
    return write(SIBLINGS, name=name, files=files)


def ask(model):
    return model.infer({"IN": [0]})["OUT"].tolist()


def process_state():
    return {
        "imports": (sys.path.copy(), sys.meta_path.copy(), sys.path_hooks.copy()),
        "modules": {"1", "utils", "triton_python_backend_utils"} & sys.modules.keys(),
        "streams": (sys.stdout, sys.stderr),
        "hooks": [dict(vars(c)) for c in (threading.Thread, Future, ThreadPoolExecutor)],
        "loop hooks": dict(vars(asyncio.BaseEventLoop)),
        "filters": logging.getLogger("concurrent.futures").filters.copy(),
        "signals": (signal.signal, signal.getsignal(signal.SIGTERM)),
        "environment": (dict(os.environ), Path.cwd()),
        "threads": set(threading.enumerate()),
        "descriptors": sorted(path.name for path in Path("/proc/self/fd").iterdir()),
    }


@pytest.fixture
def own_utils(tmp_path, monkeypatch):
    """A `utils` of the test's own, which comes first on the path and is imported already."""
    (tmp_path / "utils.py").write_text("N = 0")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("utils")
    del sys.modules["utils"]


def test_two_models_at_once_keep_their_own_modules_and_logs(write, own_utils):
    first, second = (
        load_model(with_siblings(write, "a", 1)),
        load_model(with_siblings(write, "b", 2)),
    )
    a = first.__enter__()
    with second as b:
        assert [ask(a), ask(b), ask(a)] == [[1] * 4, [2] * 4, [1] * 4]
        first.__exit__(None, None, None)  # Fixtures need not end in the reverse order.
        assert ask(b) == [2] * 4

    assert (a.logs, b.logs) == (["a", "a"], ["b", "b"])
    assert importlib.import_module("utils") is own_utils


def test_a_sender_answers_its_own_model_from_any_thread(write):
    methods = """
        def execute(self, requests):
            sys.kept_sender = requests[0].get_response_sender()
            sys.kept_sender.send(reply([1]))
    """
    with load_model(write(methods, NUMBERS + DECOUPLED)) as model:
        responses = model.stream({"IN": [0]})
        next(responses)
        with load_model(write(answering("reply(x)"), name="other")):
            vars(sys).pop("kept_sender").send(flags=1)

        assert list(responses) == []


def test_a_model_that_is_edited_between_loads_runs_its_new_code(write):
    for number in (1, 2):
        with load_model(with_siblings(write, "a", number)) as model:
            assert ask(model) == [number] * 4


def test_a_folder_that_a_model_adds_to_the_path_is_its_own(write, tmp_path):
    for number in (1, 2):
        (shared := tmp_path / f"shared{number}").mkdir()
        (shared / "common.py").write_text(f"N = {number}")
        methods = f"""
        sys.path.insert(0, {str(shared)!r})
        import common
        """
        with load_model(write(methods + answering("reply([self.common.N])"))) as model:
            assert ask(model) == [number]


def test_an_installed_package_wins_over_a_sibling_as_in_a_worker(write):
    files = dict.fromkeys(["1/json.py", "1/numpy.py"], "raise SystemExit")

    with load_model(write(answering("reply(x)"), files=files)) as model:
        assert ask(model) == [0]


def test_a_patch_of_the_models_own_module_applies(write):
    with load_model(write(answering("reply([1])"))) as model:
        original = sys.modules["1.model"].reply
        with mock.patch("model.reply", lambda _: original([7])):
            assert ask(model) == [7]
        assert ask(model) == [1]
    assert "model" not in sys.modules


def test_a_patch_of_a_helper_that_the_test_has_imported_applies(write, monkeypatch):
    folder = write(answering("reply([__import__('helper').N])"), files={"1/helper.py": "N = 1"})
    monkeypatch.syspath_prepend(folder / "1")
    monkeypatch.setattr("helper.N", 5)

    with load_model(folder) as model:
        assert ask(model) == [5]
    del sys.modules["helper"]


@pytest.mark.parametrize("fault", ["pass", "raise ValueError"])
def test_the_process_is_left_as_it_was(write, fault):
    methods = f"""
        def initialize(self, args):
            import signal, utils
            signal.signal(signal.SIGTERM, print)
            os.environ["SET_BY_THE_MODEL"] = "1"
            os.chdir(pb_utils.get_model_dir())
            sys.path.append("/nowhere")
            {fault}

        async def execute(self, requests):
            self.endless = asyncio.create_task(asyncio.Event().wait())
            return [reply([1])]

        async def finalize(self):
            self.endless.cancel()
    """
    folder = write(methods, files={"1/utils.py": ""})
    before = process_state()

    with suppress(FindingError), load_model(folder) as model:
        assert ask(model) == [1]

    after = process_state()
    assert after.pop("threads") <= before.pop("threads")
    assert set(after.pop("descriptors")) <= set(before.pop("descriptors"))
    assert after == before


def test_a_model_that_parses_its_arguments_does_not_get_the_test_runners(write, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pytest", "-q"])
    parsing = """
        def initialize(self, args):
            __import__("argparse").ArgumentParser().parse_args()
    """

    with load_model(write(parsing + answering("reply(x)"))) as model:
        assert ask(model) == [0] and sys.argv == ["pytest", "-q"]


def test_the_tests_own_threads_and_tasks_are_not_the_models(write):
    async def fail():
        raise ValueError

    with load_model(write(answering("reply(x)"))) as model, ThreadPoolExecutor() as pool:
        thread = threading.Thread(target=int)
        thread.start()
        pool.submit(asyncio.run, fail()).exception()

        assert not thread.daemon and model.findings == []
