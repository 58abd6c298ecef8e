"""Starting the console: beside a server with `serve --ui`, and alone with `clearspan ui`."""

import json
import os
import pty
import re
import select
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from clearspan.server.addresses import open_port
from harness import TIMEOUT, Server, ints, json_tensor, scale, wait_until
from harness.certificates import AUTHORITY, SIGNED, make_certificate
from harness.console import running_console
from harness.demo import run
from harness.launch import CLEARSPAN, HOST, free_port, isolated_environment

MODELS = [scale("double", 2)]
UI = ["--ui", "--ui-port=0"]
TOKEN = "a-token-for-no-log"


def get(url, **options):
    return httpx.get(url, timeout=TIMEOUT, trust_env=False, **options)


def events(server, name):
    whole_lines = server.log().rpartition("\n")[0].splitlines()
    return [event for event in map(json.loads, whole_lines) if event["event"] == name]


def console_url(server):
    return wait_until(lambda: events(server, "console_serving"), "the console is logged")[0]["url"]


def console_process(server):
    def find():
        for child in psutil.Process(server.process.pid).children():
            with suppress(psutil.Error):
                if "clearspan.cli.ui_beside_server" in child.cmdline():
                    return child
        return None

    return wait_until(find, "the console's process runs")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def request_page(server, client=None, token=None):
    """Send a request to the server, and get the console's page for it."""
    body = {"inputs": [json_tensor("IN", ints([21]))]}
    answer = (client or server.http).post("/v2/models/double/infer", json=body)
    assert answer.json()["outputs"][0]["data"] == [42]
    url = f"{console_url(server)}traces/{answer.headers['x-span-id']}"
    return get(url, params={"token": token or server.token})


@contextmanager
def unwatched_server(directory, flags, **options):
    """Run a server whose HTTP port the harness could not ask whether it is ready."""
    server = Server(directory, MODELS, flags, **options)
    try:
        yield server
    finally:
        server.__exit__()


def serving_event(server):
    return wait_until(lambda: events(server, "serving"), "the server serves")[0]


def test_it_serves_beside_a_server_with_a_key_and_keeps_the_token_private(tmp_path):
    flags = [*UI, "--ui-allow-host=one.example", "--ui-allow-host=two.example"]
    env = {"CLEARSPAN_API_KEY": "key", "CLEARSPAN_DEBUG_TOKEN": TOKEN}
    with Server(tmp_path, MODELS, flags, env=env) as server:
        server.http.headers["Authorization"] = "Bearer key"
        page, child = request_page(server, token=TOKEN), console_process(server)
        hosts = ("one.example", "two.example", "three.example")
        statuses = [get(page.url, headers={"Host": host}).status_code for host in hosts]

        assert statuses == [200, 200, 403]
        assert get(page.url.copy_remove_param("token")).status_code == 401
        assert TOKEN not in " ".join(child.cmdline())
        assert "CLEARSPAN_API_KEY" not in child.environ()
        assert console_url(server) == f"http://{HOST}:{serving_event(server)['ui_port']}/"

    assert (server.process.returncode, has_ended(child)) == (0, True)
    assert TOKEN not in server.log()
    assert {event["level"] for event in server.log_events()} == {"info"}


def test_the_server_imports_neither_the_console_nor_its_web_server(tmp_path):
    script = (
        "import atexit, sys; from clearspan.cli import main; "
        "atexit.register(lambda: open('modules', 'w').write(' '.join(sys.modules))); main()"
    )
    with Server(tmp_path, MODELS, UI, command=[sys.executable, "-c", script, "serve"]) as server:
        assert request_page(server).status_code == 200

    modules = set((tmp_path / "modules").read_text().split())
    assert "clearspan.server.console_process" in modules
    assert not modules & {"uvicorn", "clearspan.console"}


def test_a_lost_console_is_replaced_and_none_outlives_a_killed_server(tmp_path):
    with Server(tmp_path, MODELS, UI) as server:
        for _ in range(2):
            console_process(server).kill()
            assert request_page(server).status_code == 200
        wait_until(lambda: len(events(server, "console_exited")) == 2, "both losses are logged")
        exits = [(e["status"], e["restart_in_s"]) for e in events(server, "console_exited")]
        child = console_process(server)
        server.process.kill()
        wait_until(lambda: has_ended(child), "the console has ended")

    assert exits == [(-9, 1), (-9, 2)]


def test_what_a_broken_console_prints_is_logged_as_json_without_the_token(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/uvicorn.py").write_text(
        "import os\nraise RuntimeError(os.environ['CLEARSPAN_DEBUG_TOKEN'] + ' is broken')\n"
    )
    path = os.pathsep.join(filter(None, (str(tmp_path / "broken"), os.environ.get("PYTHONPATH"))))
    with Server(tmp_path, MODELS, UI, env={"PYTHONPATH": path}) as server:
        wait_until(lambda: events(server, "console_exited"), "the console has failed")
        assert server.model_ready("double")

    printed = "".join(event["text"] for event in events(server, "console_output"))
    assert "<token> is broken" in printed
    assert server.token not in server.log()
    assert server.process.returncode == 0


def test_it_reads_over_tls_from_a_certificate_that_names_another_host(tmp_path):
    make_certificate(tmp_path, "ca", AUTHORITY)
    make_certificate(tmp_path, "server", SIGNED)
    both = tmp_path / "both.pem"
    both.write_text("".join((tmp_path / f"server.{kind}").read_text() for kind in ("key", "crt")))
    context = ssl.create_default_context(cafile=tmp_path / "ca.crt")
    context.check_hostname = False
    flags = [*UI, "--http-use-ssl", f"--http-server-cert={both}", f"--http-server-key={both}"]
    with unwatched_server(tmp_path, flags) as server:
        url = f"https://{HOST}:{serving_event(server)['http_port']}"
        with httpx.Client(base_url=url, verify=context, timeout=TIMEOUT, trust_env=False) as client:
            assert request_page(server, client).status_code == 200
        assert "PRIVATE" not in " ".join(console_process(server).cmdline())


@pytest.mark.parametrize("host", ["127.0.0.2", "[::1]"])
def test_it_finds_a_server_on_another_address_and_any_port(tmp_path, host):
    try:
        open_port(host.strip("[]"), 0).close()
    except OSError:
        pytest.xfail(f"this machine has no address {host}")
    flags = [*UI, f"--http-address={host}", "--http-port=0", f"--ui-address={host}"]
    with unwatched_server(tmp_path, flags) as server:
        url = f"http://{host}:{serving_event(server)['http_port']}"
        with httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=False) as client:
            assert request_page(server, client).status_code == 200
        assert console_url(server).startswith(f"http://{host}:")


def test_a_taken_port_stops_the_start_of_either_command(tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        with unwatched_server(tmp_path, ["--ui", f"--ui-port={port}"]) as server:
            assert server.process.wait(TIMEOUT) == 1
        alone = run([CLEARSPAN, "ui", f"--port={port}"], tmp_path)

    reason = f"{HOST}:{port}: Address already in use"
    assert f"{reason}; choose another with --ui-port" in server.log().splitlines()[-1]
    assert alone.returncode == 1
    assert f"{reason}. Choose another with --port" in alone.stderr


@contextmanager
def terminal():
    """Give a terminal's descriptor, and a function that reads on until a link with a token."""
    ours, theirs = pty.openpty()
    seen = []

    def read_link():
        while select.select([ours], [], [], 0)[0]:
            seen.append(os.read(ours, 1 << 16).decode())
        return re.search(r"The console is at (\S+token=\S+)\s", "".join(seen))

    try:
        yield theirs, lambda: wait_until(read_link, "a link is shown")[1]
    finally:
        os.close(ours), os.close(theirs)


def test_a_terminal_gets_a_link_that_signs_in_and_the_log_does_not(tmp_path):
    flags = [*UI, f"--debug-token={TOKEN}", "--log-file=server.log"]
    with terminal() as (output, link), Server(tmp_path, MODELS, flags, output=output) as server:
        assert link() == f"{console_url(server)}?token={TOKEN}"
    assert TOKEN not in server.log()


def test_alone_it_shows_a_given_token_only_to_a_terminal_and_needs_no_server(tmp_path):
    env = isolated_environment(tmp_path)
    flags = [f"--url={HOST}:{free_port()}", f"--token={TOKEN}"]
    with running_console(env, *flags) as console:
        assert "token" not in console.link
        assert get(f"{console.link}health").status_code == 200
    with terminal() as (output, link):
        process = subprocess.Popen([CLEARSPAN, "ui", "--port=0", *flags], env=env, stdout=output)
        try:
            assert link().endswith(f"?token={TOKEN}")
        finally:
            process.terminate()
            process.wait(TIMEOUT)


@pytest.mark.parametrize(
    ("flag", "sentence"),
    [
        ("--state-dir=empty", "The traces cannot be read"),
        ("--allow-host=https://a.example", "--allow-host `https://a.example`: expected only"),
        ("--address=", "--address ``: expected only"),
    ],
)
def test_alone_it_refuses_a_bad_flag_at_once(tmp_path, flag, sentence):
    result = run([CLEARSPAN, "ui", "--port=0", flag], tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"error: {sentence}")


def test_an_address_beyond_loopback_gets_a_warning_from_either_command(tmp_path, capfd):
    with Server(tmp_path, MODELS, [*UI, "--ui-address=0.0.0.0"]) as server:
        assert request_page(server).status_code == 200
    with running_console(server.env, "--address=0.0.0.0", "--state-dir", tmp_path / ".clearspan"):
        (warning,) = capfd.readouterr().err.splitlines()

    assert len(events(server, "console_plain_http")) == 1
    assert warning.startswith("warning: the console is plain HTTP")
