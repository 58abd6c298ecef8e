"""Where the readers get their documents from, and what they say when they cannot."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from clearspan.readers.server import _is_local
from e2e.cli.shelf import EMBED, ENCODER, TOKENIZER, clearspan, embed, run, watching
from harness import Server, wait_until


def sentence(result):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    return line


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("stopped"), [TOKENIZER, ENCODER, EMBED]) as server:
        server.healthy_why = run(server, "why"), run(server, "findings")
        server.good = [embed(server, "one two") for _ in range(5)][-1]
        server.bad = [embed(server, "fail") for _ in range(2)][-1]
    return server


def test_a_healthy_server_has_nothing_to_explain(stopped):
    why, findings = stopped.healthy_why

    assert why.startswith("No recorded request has failed.")
    assert findings == "Nothing has gone wrong.\n"


def test_a_stopped_server_is_read_from_its_state_folder(stopped):
    folder = stopped.directory / ".clearspan"

    def read(*arguments):
        result = clearspan(*arguments, "--state-dir", folder, env=stopped.env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert f"clearspan trace {stopped.bad[:8]} --state-dir {folder}\n" in read("why")
    assert json.loads(read("why", stopped.good, "--json"))["usual"]["requests"] == 4
    assert "tokenizing one two" in read("trace", stopped.good[:6])
    assert len(read("traces", "--status", "error", "--since", "1h").splitlines()) == 3
    assert "error[execute_raised] 2 times" in read("findings")
    assert "execute_raised" in read("diff", stopped.good, stopped.bad)
    assert "No recorded request has the ID `ffff0000ffff`" in sentence(
        clearspan("why", "ffff0000ffff", "--state-dir", folder, env=stopped.env)
    )


@pytest.mark.parametrize("content", [None, b"not a database, but long enough to have a header" * 9])
def test_a_folder_with_no_readable_traces_gets_a_sentence(server, tmp_path, content):
    if content:
        (tmp_path / "traces.sqlite").write_bytes(content)

    result = clearspan("traces", "--state-dir", tmp_path, env=server.env)

    assert "The traces cannot be read" in sentence(result)


@pytest.mark.parametrize("command", ["why", "traces", "traces -f", "trace x", "ps", "ps -w"])
def test_an_unreachable_server_gets_a_sentence(server, command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"

        result = clearspan(*command.split(), "--url", url, env=server.env)

    assert f"No server answers at {url} (Connection refused)" in sentence(result)


@pytest.mark.parametrize("id", ["0123456789abcdef", "../findings", "a b?c#d", "\udcff", "\x1b[2J"])
def test_an_unknown_id_gets_a_sentence(server, id):
    line = sentence(server.cli("why", id))

    assert "No recorded request has the ID" in line
    assert line.isprintable()


@pytest.mark.parametrize("port", ["grpc", "metrics"])
def test_another_port_of_the_server_gets_a_sentence(server, port):
    result = clearspan("traces", "--url", server.address[port], env=server.env)

    assert "--url" in sentence(result)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1:1", "127.0.0.1:http", "http://", "http://[::1"])
def test_what_is_not_an_address_gets_a_sentence(server, url):
    assert "is not an address" in sentence(clearspan("traces", "--url", url, env=server.env))


def test_a_redirect_is_not_followed(server):
    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302)
            self.send_header("Location", f"http://{server.address['http']}{self.path}")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirect) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()

        result = clearspan("traces", "--url", f"127.0.0.1:{other.server_port}", env=server.env)

    assert "it sent HTTP status 302" in sentence(result)


def test_without_the_token_it_says_what_is_held_back(server, tmp_path):
    id = embed(server, "fail")
    elsewhere = {"XDG_CONFIG_HOME": str(tmp_path)}

    page = run(server, "why", id, env=elsewhere)

    assert "execute_raised" in page
    assert "tokenizing" not in page
    assert "need the debug token" in page
    assert "tokenizing" in run(server, "why", id, "--token", server.token, env=elsewhere)
    by_variable = elsewhere | {"CLEARSPAN_DEBUG_TOKEN": server.token}
    assert "tokenizing" in run(server, "why", id, env=by_variable)


def test_this_machines_token_is_only_for_servers_on_this_machine():
    def between(own, peer):
        return SimpleNamespace(getsockname=lambda: (own, 1), getpeername=lambda: (peer, 2))

    assert _is_local(between("127.0.0.1", "127.0.0.2"))
    assert _is_local(between("192.0.2.1", "192.0.2.1"))
    assert not _is_local(between("192.0.2.1", "192.0.2.2"))


@pytest.mark.parametrize("path", ["running", "surroundings/abcd"])
def test_the_routes_behind_ps_and_why_need_the_token_through_a_proxy(server, path):
    response = server.http.get(f"/debug/{path}", headers={"x-forwarded-for": "192.0.2.1"})

    assert response.status_code == 401


def test_follow_waits_out_a_restart(tmp_path):
    models = [TOKENIZER, ENCODER, EMBED]
    first = Server(tmp_path, models)
    with first, watching(first, tmp_path / "out", "traces", "-f") as lines:
        wait_until(lines, "it has started")
        first.__exit__()
        wait_until(lambda: "Waiting for it" in lines()[-1], "it has noticed")
        with Server(tmp_path, models, ports=first.ports) as second:
            id = embed(second, "one")

            wait_until(lambda: lines()[-1].startswith(id[:8]), "the new request is listed")
