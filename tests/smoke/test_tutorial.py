"""Follows docs/tutorial.md as a reader would, taking the files and commands from the page itself.

The language of each fenced block says what to do with it:

- `protobuf` or `python` is a file, whose path is the last one named before the block.
- `diff` is an edit to that file, after which the reader waits for the server to reload it.
- `sh` is a command. If it is `clearspan serve`, it keeps running, on free ports.
- `console` holds commands, each followed by the output that it must give.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from harness import TIMEOUT, wait_until
from harness.launch import CLEARSPAN, HOST, SERVICES, ServerProcess, free_port, isolated_environment
from harness.needs import ROOT, program

BLOCK = re.compile(r"(.*?)^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ (.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", re.MULTILINE)
ID_OR_DURATION = re.compile(r"\b[0-9a-f]{16}\b|\b[\d.]+ ?(?:µs|ms|s)\b")


def comparable(output):
    """The output without what differs between runs: IDs, durations, and the padding around them."""
    lines = ID_OR_DURATION.sub("#", output).splitlines()
    return "".join(" ".join(line.split()) + "\n" for line in lines)


def matches(shown, actual):
    """Whether `actual` is the output that the page shows, where `...` stands for any lines."""
    parts = comparable(shown).split("...\n")
    return re.fullmatch(r"(?:.*\n)*".join(map(re.escape, parts)), comparable(actual))


class Reader:
    """Carries out the tutorial's steps in one folder."""

    def __init__(self, folder, cleanup):
        self.folder = folder
        self.cleanup = cleanup
        self.server = None
        self.ports = {service: free_port() for service in SERVICES}
        self.address = f"{HOST}:{self.ports['http']}"
        tools = [Path(sys.executable).parent, Path(program("curl")).parent]
        self.env = isolated_environment(folder) | {
            "PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]]),
            "CLEARSPAN_URL": f"http://{self.address}",
            "COLUMNS": "80",
            "NO_COLOR": "1",
            "no_proxy": HOST,
        }

    def run(self, command, status=0):
        result = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", command.replace("localhost:8000", self.address)],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
        return result.stdout

    def serve(self, command):
        _, _, flag, repository, *flags = shlex.split(command.replace("\\\n", ""))
        assert flag == "--model-repository"
        self.server = server = ServerProcess(
            self.folder, repository, flags, command=[CLEARSPAN, "serve"], ports=self.ports
        )
        self.cleanup.callback(server.reap, TIMEOUT)
        self.cleanup.callback(server.terminate)

        def is_serving():
            assert server.process.poll() is None, server.log()
            return '"serving"' in server.log()

        wait_until(is_serving, "the server logs `serving`")

    def edit(self, file, diff):
        before, after = (
            "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in (sign, " "))
            for sign in "-+"
        )
        text = file.read_text()
        assert text.count(before) == 1
        loads = self.server.log().count("is ready")
        file.write_text(text.replace(before, after))
        wait_until(lambda: self.server.log().count("is ready") > loads, "the model is reloaded")

    def file_named_in(self, prose):
        return self.folder / re.findall(r"`(\S+\.(?:py|pbtxt))`", prose)[-1]


def test_each_step_gives_the_output_that_the_page_shows(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    checked = 0
    with ExitStack() as cleanup:
        reader = Reader(tmp_path, cleanup)
        for prose, language, block in BLOCK.findall(page):
            match language:
                case "protobuf" | "python":
                    reader.file_named_in(prose).write_text(block)
                case "diff":
                    reader.edit(reader.file_named_in(prose), block)
                case "sh" if block.startswith("clearspan serve"):
                    reader.serve(block)
                case "sh":
                    reader.run(block)
                case "console":
                    for command, shown in COMMAND.findall(block):
                        status = 1 if re.search(r"^\d+ failed", shown, re.MULTILINE) else 0
                        actual = reader.run(command.replace("\n> ", "\n"), status)
                        assert matches(shown, actual), f"$ {command}{actual}"
                        checked += 1
                case _:
                    raise AssertionError(f"this test cannot follow a `{language}` block")

    assert checked == page.count("\n$ ") > 0
