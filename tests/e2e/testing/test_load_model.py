"""`load_model` under a real pytest: its report, its debugger, and the end of its process."""

import re
import subprocess
import sys
import textwrap

from harness.model_folders import answering, write_model
from harness.repository import DECOUPLED, NUMBERS
from harness.util import TIMEOUT

DIVIDE = """
    def execute(self, requests):
        divisor = int(read(requests[0])[0])
        share = 60 // divisor
        return [reply([share])]
"""


def run_pytest(folder, body, *flags, typed=""):
    """Run a test, whose body has the model `m` loaded as `model`, and return the outcome."""
    head = "from clearspan.testing import load_model\n\ndef test_it():\n"
    block = "    with load_model('models/m') as model:\n"
    test = head + block + textwrap.indent(textwrap.dedent(body), " " * 8)
    (folder / "test_it.py").write_text(test)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", *flags]
    return subprocess.run(
        command, cwd=folder, input=typed, capture_output=True, text=True, timeout=TIMEOUT
    )


def test_a_failure_shows_the_models_line_and_log_and_pdb_opens_in_its_frame(tmp_path):
    logging = "\n    def initialize(self, args): pb_utils.Logger.log_info('ready to divide')"
    write_model(tmp_path / "models", logging + DIVIDE)

    done = run_pytest(tmp_path, "model.infer({'IN': [0]})", "--pdb", typed="p 'is', divisor\nc\n")

    assert done.returncode == 1 and "('is', 0)" in done.stdout
    for part in ("error[execute_raised]", "--> models/m/1/model.py", "info: ready to divide"):
        assert part in done.stdout
    assert not re.search(r"clearspan/testing/\w+\.py", done.stdout)


def test_a_breakpoint_in_async_code_stops_the_clock(tmp_path):
    methods = """
        async def execute(self, requests):
            share = 60
            breakpoint()
            return [reply([share])]
    """
    write_model(tmp_path / "models", methods)
    body = "assert model.infer({'IN': [0]}, timeout=2)['OUT'] == 7"

    done = run_pytest(tmp_path, body, typed="time.sleep(2.5)\nshare = 7\ncontinue\n")

    assert done.returncode == 0, done.stdout


def test_a_breakpoint_set_from_the_tests_pdb_is_hit_and_quit_ends_the_run(tmp_path):
    file = write_model(tmp_path / "models", DIVIDE) / "1/model.py"
    line = file.read_text().splitlines().index("        share = 60 // divisor") + 1
    typed = f"break {file}:{line}\ncontinue\np 'is', divisor\nquit\n"

    done = run_pytest(tmp_path, "breakpoint()\nmodel.infer({'IN': [3]})", typed=typed)

    assert "('is', 3)" in done.stdout and "Quitting debugger" in done.stdout
    assert done.returncode == 2


def test_stuck_and_dead_threads_neither_warn_nor_keep_pytest_from_exiting(tmp_path):
    methods = """
        def initialize(self, args):
            from concurrent.futures import ThreadPoolExecutor
            threading.Thread(target=threading.Event().wait).start()
            ThreadPoolExecutor().submit(threading.Event().wait)

        def execute(self, requests):
            sender = requests[0].get_response_sender()
            if read(requests[0])[0]:
                threading.Event().wait()
            threading.Thread(target=lambda kept=sender: 1 / 0).start()
    """
    write_model(tmp_path / "models", methods, NUMBERS + DECOUPLED)
    body = """
        import pytest
        with pytest.raises(AssertionError, match="future_failed"):
            model.infer({"IN": [0]})
        with pytest.raises(AssertionError, match=r"(?s)stall.*Event\\(\\).wait\\(\\)"):
            model.infer({"IN": [1]}, timeout=1)
    """

    done = run_pytest(tmp_path, body)

    assert done.returncode == 0, done.stdout


def test_a_model_may_start_processes_that_import_its_files(tmp_path):
    methods = """
        def in_child(self, method, x):
            import multiprocessing, work
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply(work.double, [int(x[0])])
    """
    work = "import triton_python_backend_utils\ndef double(x): return 2 * x"
    execute = answering("reply([self.in_child(method, x) for method in ('fork', 'spawn')])")
    write_model(tmp_path / "models", methods + execute, files={"1/work.py": work})
    body = "assert model.infer({'IN': [2]})['OUT'].tolist() == [4, 4]"

    done = run_pytest(tmp_path, body, "-W", "ignore::DeprecationWarning")

    assert done.returncode == 0, done.stdout
