"""The plugin's fixtures, in a user's project that a pytest of its own runs."""

import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest

from harness import NUMBERS, TIMEOUT, python_model

# It doubles its input. It raises for 0, and in `finalize` if its last input was 9.
# For 7 it leaves a thread, which raises once the test sets its `go` event.
MODEL = python_model(
    "double",
    NUMBERS,
    """
    class TritonPythonModel:
        last = None

        def execute(self, requests):
            values = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
            self.last = values[0]
            assert self.last != 0
            if self.last == 7:
                import threading

                late = threading.Thread(target=lambda: late.go.wait() and 1 / 0, name="late")
                late.go = threading.Event()
                late.start()
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", values * 2)])]

        def finalize(self):
            with open("finalized", "a") as file:
                file.write(f"{self.last}\\n")
            assert self.last != 9
    """,
)
TESTS = """
    import pathlib, socket, threading, urllib.request
    import pytest
    from clearspan.testing import serve_repository

    addresses = []

    def fail_with_own_client(server):
        body = b'{"inputs": [{"name": "IN", "datatype": "INT32", "shape": [1], "data": [0]}]}'
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(OSError) as raised:
            opener.open(f"{server.url}/v2/models/double/infer", body)
        raised.value.close()

    @pytest.fixture(scope="module")
    def shared_model(clearspan_model):
        model = clearspan_model("models/double")
        yield model
        model.infer({"IN": [5]})

    @pytest.fixture(scope="class")
    def server(clearspan_server):
        return clearspan_server("models")

    @pytest.fixture(scope="module")
    def server_of_with():
        with serve_repository("project/models") as server:
            yield server

    def test_path_above_the_file(clearspan_model):
        assert clearspan_model("models/double").infer({"IN": [1]})["OUT"] == 2

    def test_closed_with_its_test():
        assert pathlib.Path("finalized").read_text() == "1\\n"

    def test_path_from_the_current_folder(clearspan_model):
        assert clearspan_model("project/models/double").infer({"IN": [2]})["OUT"] == 4

    def test_misspelt_path(clearspan_model):
        clearspan_model("models/duble")

    def test_finding_at_the_close(clearspan_model):
        clearspan_model("models/double").infer({"IN": [9]})

    def test_late_thread(shared_model):
        shared_model.infer({"IN": [7]})
        (late,) = [thread for thread in threading.enumerate() if thread.name == "late"]
        late.go.set()
        late.join()

    @pytest.mark.parametrize("value", [3, 4])
    def test_shared_model(shared_model, value):
        assert shared_model.infer({"IN": [value]})["OUT"] == 2 * value

    class TestServer:
        def test_own_client(self, server):
            addresses.append(server.http_address.split(":"))
            fail_with_own_client(server)

        def test_own_failure(self, server):
            fail_with_own_client(server)
            assert 1 == 2

        def test_innocent(self, server):
            assert server.infer("double", {"IN": [1]})["OUT"] == 2

    def test_server_stopped_with_its_fixture():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(addresses[0])

    def test_own_client_in_with(server_of_with):
        fail_with_own_client(server_of_with)

    def test_innocent_in_with(server_of_with):
        pass
"""


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-Werror", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=4 * TIMEOUT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def run(folder):
    MODEL.write(folder / "project/models")
    (folder / "project/tests").mkdir()
    (folder / "project/pytest.ini").write_text("")
    (folder / "project/tests/test_double.py").write_text(textwrap.dedent(TESTS))
    return run_pytest(folder, "project/tests", "--junitxml=report.xml")


@pytest.fixture(scope="module")
def problems(run, folder):
    """This maps each test that did not pass to the kind of its problem, and the report's text."""
    cases = list(ElementTree.parse(folder / "report.xml").iter("testcase"))
    assert len(cases) == 14, run.stdout
    return {case.get("name"): (each.tag, each.text) for case in cases for each in case}


def test_only_the_tests_at_fault_fail_and_none_in_a_teardown(problems, run):
    failing = ["misspelt_path", "finding_at_the_close", "late_thread", "own_client", "own_failure"]
    expected = {f"test_{name}": "failure" for name in (*failing, "own_client_in_with")}
    assert {name: kind for name, (kind, _) in problems.items()} == expected, run.stdout


@pytest.mark.parametrize(
    ("test", "text"),
    [
        ("test_misspelt_path", "did you mean `double`?"),
        ("test_finding_at_the_close", "finalize_failed"),
        ("test_late_thread", "ZeroDivisionError"),
        ("test_own_client", "models/double/1/model.py:9"),
        ("test_own_client_in_with", "execute_raised"),
        ("test_own_failure", "assert 1 == 2"),
    ],
)
def test_each_failure_says_why(problems, test, text):
    assert text in problems[test][1]


def test_a_failed_test_also_shows_its_late_findings(run):
    assert "execute_raised" in run.stdout.partition("Captured findings call")[2][:200]


def test_a_shared_model_loads_once_and_outlasts_its_fixtures_teardown(run, folder):
    finalized = (folder / "finalized").read_text().split()
    assert "5" in finalized and not {"3", "4"} & set(finalized)


def test_a_run_that_does_not_use_the_kit_imports_none_of_it(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    ours = {name for name in sys.modules if name.startswith('clearspan')}\n"
        "    assert ours == {'clearspan', 'clearspan.pytest_plugin'}\n"
    )
    run = run_pytest(tmp_path)
    assert run.returncode == 0, run.stdout
