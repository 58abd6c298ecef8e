"""What holds for every command: colour, width, pipes, completion, and users' text."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import pytest
from rich.cells import cell_len

from e2e.cli.shelf import clearspan, embed, run, send, speak
from harness import TIMEOUT
from harness.launch import CLEARSPAN

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x1b[2J\r\x9b\u202e 長い名前"
COMMANDS = ["why {bad}", "trace {bad}", "trace {stream}", "traces", "findings", "diff {odd} {bad}"]


@pytest.fixture(scope="module")
def ids(server):
    return {
        "stream": speak(server, -10),
        "odd": send(server, "%1b%5b2J" + "long" * 30, {}),
        "good": embed(server, "what a great day", id=HOSTILE),
        "bad": embed(server, f"fail {HOSTILE} {'word ' * 30}{'x' * 200}", id=HOSTILE),
    }


def in_terminal(server, *arguments, env=None, until=None):
    """What it writes to a terminal. It gets Ctrl-C once it has written `until` twice."""
    ours, theirs = pty.openpty()
    command = [CLEARSPAN, *arguments, "--url", server.address["http"]]
    env = server.env | {"TERM": "xterm"} | (env or {})
    written = b""
    with subprocess.Popen(command, env=env, stdout=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # it has closed its end
            while chunk := os.read(ours, 1 << 16):
                written += chunk
                if until and written.count(until) >= 2:
                    process.send_signal(signal.SIGINT)
                    until = None
    os.close(ours)
    return written.decode()


@pytest.mark.parametrize("command", COMMANDS)
def test_it_fits_80_columns_and_holds_no_control_character(server, ids, command):
    page = run(server, *command.format(**ids).split(), env={"COLUMNS": "80"})

    assert max(map(cell_len, page.split("\n"))) <= 80
    assert all(line.isprintable() for line in page.split("\n"))


def test_markup_and_escapes_stay_text(server, ids):
    page = run(server, "why", ids["bad"])

    assert r"fail [bold red]x[/] :smile: \x1b]0;title\x07\x1b[2J\r\x9b\u202e 長い名前" in page


def test_a_pipe_gets_each_message_on_one_line(server, ids):
    headline = re.search(r"^error\[.*", run(server, "why", ids["bad"]), re.MULTILINE)[0]

    assert headline.endswith("x" * 200)


def test_a_terminal_gets_colour_unless_no_color_is_set(server, ids):
    coloured = in_terminal(server, "why", ids["bad"])

    assert "\x1b[1;31merror[execute_raised]" in coloured
    assert "\x1b" not in re.sub(r"\x1b\[[\d;]*m", "", coloured), "only styles"
    assert "\x1b" not in in_terminal(server, "why", ids["bad"], env={"NO_COLOR": "1"})


def test_watch_redraws_a_terminal_and_gives_it_back(server):
    written = in_terminal(server, "ps", "--watch", until=b"REQ/S")

    assert written.index("\x1b[?1049h") < written.index("REQ/S") < written.index("\x1b[?1049l")


def test_an_ascii_terminal_gets_ascii_bars(server, ids):
    page = run(server, "trace", ids["good"], env={"PYTHONIOENCODING": "ascii"})

    assert page.isascii()
    assert re.search(r"^request .* #{20}", page, re.MULTILINE)


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_pipe_that_closes_early_is_no_error(server, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [CLEARSPAN, "traces", *flags, "--url", server.address["http"]]

    result = subprocess.run(
        command, env=server.env, stdout=writing, stderr=subprocess.PIPE, timeout=TIMEOUT
    )

    os.close(writing)
    assert result.stderr == b""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("tra", ["trace", "traces"]), ("explain sender_dr", ["sender_dropped"])],
)
def test_the_shell_completes_commands_and_codes(typed, offered):
    words = {"COMP_WORDS": f"clearspan {typed}", "COMP_CWORD": str(len(typed.split()))}

    result = clearspan(env=os.environ | words | {"_CLEARSPAN_COMPLETE": "complete_bash"})

    assert result.stdout.split() == offered


def imported_by(*arguments, env):
    command = [sys.executable, "-X", "importtime", CLEARSPAN, *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_help_and_the_readers_import_nothing_heavy(server, ids):
    heavy = {"numpy", "grpc", "fastapi", "google.protobuf", "opentelemetry"}

    assert not imported_by("--help", env=server.env) & (heavy | {"rich", "msgspec"})
    why = ("why", ids["bad"], "--url", server.address["http"])
    assert not imported_by(*why, env=server.env) & heavy
