"""An HTTP/1.1 connection in memory: what it serves, what it refuses, and when it closes."""

import re
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearspan.frontends.admission import Budget, Reservation, UnreadAnswers
from clearspan.frontends.errors import http_status
from clearspan.settings import Settings
from clearspan.transport.http1.connection import Http1Connection, SharedByConnections
from clearspan.transport.http1.head_cache import cached_head
from clearspan.transport.http1.write_batcher import WriteBatcher

SETTINGS = Settings(model_repository=(), max_request_bytes=1000, max_header_bytes=1000)
HOST, CHUNKED, EXPECT = "Host: h", "Transfer-Encoding: chunked", "Expect: 100-continue"
CHUNKS = b"2\r\nhi\r\n0\r\n\r\n"


def request(*lines, start="POST /x HTTP/1.1", body=b""):
    return "\r\n".join([start, *lines, "", ""]).encode() + body


GOOD = request(HOST, "Content-Length: 2", body=b"hi")


class RequestHandler:
    """Answers at once, and notes how its request ended."""

    def __init__(self, peer, connection, head):
        self.peer, self.connection, self.head = peer, connection, head
        self.reservation = Reservation(peer.budget, "")

    def start(self, chunks, _size):
        self.peer.served.append((self.head.target, self.head.headers, b"".join(chunks)))
        self.reservation.release()
        self.connection.respond(200, b"", [])

    def refuse(self, fault):
        self.peer.refused.append((self.head.target, fault.finding.message))
        self.connection.respond(http_status(fault.finding), b"", [])

    def disconnected(self):
        self.reservation.release()


class Peer:
    """Stands in for a connection's transport and its tracker."""

    def __init__(self):
        self.budget = Budget(SETTINGS, ())
        self.written, self.state, self.served, self.refused = b"", "open", [], []
        self._soon = []
        writes = WriteBatcher(self._soon.append)
        shared = SharedByConnections(
            SETTINGS.connection_limits, self, self._handler, UnreadAnswers, writes
        )
        self.connection = Http1Connection(shared)
        self.connection.connection_made(self)

    def send(self, *pieces):
        """Returns the status of every answer so far."""
        for piece in pieces:
            if not self.is_closing():
                self.connection.data_received(piece)
            while self._soon:
                self._soon.pop()()
        return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", self.written)]

    def _handler(self, connection, head):
        return RequestHandler(self, connection, head), None

    def write(self, data):
        assert self.state == "open"
        self.written += data

    def write_eof(self):
        self.state = "lingering"

    def close(self):
        self.state = "closed"

    def is_closing(self):
        return self.state == "closed"

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, name):
        return ("127.0.0.1", 1) if name == "peername" else self

    def ignore(self, *_):
        pass

    abort = close
    add = remove = fileno = ignore


def one_by_one(data):
    return [data[at : at + 1] for at in range(len(data))]


MALFORMED = {
    "no_host": (request(), 400, "no Host"),
    "two_hosts": (request(HOST, HOST), 400, "more than one Host"),
    "two_empty_hosts": (request("Host:", "Host:"), 400, "more than one Host"),
    "host_with_path": (request("Host: h/x"), 400, "Host"),
    "host_with_user": (request("Host: me@h"), 400, "Host"),
    "host_with_bad_port": (request("Host: h:80x"), 400, "Host"),
    "url_without_host_header": (request(start="GET http://h/x HTTP/1.1"), 400, "no Host"),
    "url_with_user": (request(HOST, start="GET http://me@h/x HTTP/1.1"), 400, "target"),
    "url_without_host": (request(HOST, start="GET http:///x HTTP/1.1"), 400, "target"),
    "other_scheme": (request(HOST, start="GET ftp://h/x HTTP/1.1"), 400, "target"),
    "fragment": (request(HOST, start="GET /x#y HTTP/1.1"), 400, "target"),
    "asterisk": (request(HOST, start="GET * HTTP/1.1"), 400, "target"),
    "tunnel": (request(HOST, start="CONNECT h:80 HTTP/1.1"), 400, "tunnel"),
    "no_version": (request(start="GET /x"), 400, "version"),
    "version_2": (request(HOST, start="GET /x HTTP/2.0"), 400, "version"),
    "garbage": (b"garbage\r\n\r\n", 400, "not valid HTTP"),
    "space_before_colon": (request(HOST, "Name : value"), 400, "header"),
    "folded_header": (request(HOST, "Name: a", " b"), 400, "header"),
    "two_lengths": (request(HOST, "Content-Length: 1", "Content-Length: 2"), 400, "Length"),
    "signed_length": (request(HOST, "Content-Length: +1"), 400, "Length"),
    "length_and_chunks": (request(HOST, CHUNKED, "Content-Length: 2"), 400, "Length"),
    "unknown_coding": (request(HOST, "Transfer-Encoding: made-up, chunked"), 501, "made-up"),
    "two_coding_lines": (request(HOST, "Transfer-Encoding: gzip", CHUNKED), 501, "gzip"),
    "not_chunked": (request(HOST, "Transfer-Encoding: identity"), 400, "chunked"),
    "old_chunks": (request(CHUNKED, start="POST /x HTTP/1.0", body=CHUNKS), 400, "HTTP/1.0"),
    "bad_chunk_size": (request(HOST, CHUNKED, body=b"2\r\nhi\r\nZZ\r\n"), 400, "chunked body"),
    "long_chunk": (request(HOST, CHUNKED, body=b"1\r\nhi\r\n"), 400, "chunked body"),
    "large_header": (request(HOST, "Name: " + "a" * 1000), 431, "headers are larger"),
    "large_trailer": (
        request(HOST, CHUNKED, body=b"0\r\nName: " + b"a" * 1000 + b"\r\n\r\n"),
        431,
        "trailers",
    ),
    "long_target": (request(HOST, start=f"GET /{'a' * 1000} HTTP/1.1"), 414, "URL"),
}


@pytest.mark.parametrize("cut", [lambda data: [data], one_by_one], ids=["whole", "bytes"])
@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_request_is_refused_in_its_turn_and_nothing_after_it_is_served(case, cut):
    data, status, cause = MALFORMED[case]
    peer = Peer()

    assert peer.send(*cut(GOOD + data + GOOD)) == [200, status]
    ((_, message),) = peer.refused
    assert cause in message
    assert peer.written.count(b"connection: close") == 1
    assert (peer.state, peer.budget.in_flight.total) == ("lingering", 0)


@pytest.mark.parametrize("host", ["h", "a_b.example:8000", "[::1]:80", "10.0.0.1", "h \t", ""])
def test_ordinary_hosts_are_served(host):
    assert Peer().send(request(f"Host: {host}")) == [200]


def test_old_http_needs_no_host_and_gets_no_interim_answer():
    old = request(EXPECT, "Content-Length: 2", start="POST /x HTTP/1.0")
    assert Peer().send(old, b"hi") == [200]


@pytest.mark.parametrize(
    ("url", "path", "host"),
    [
        ("http://there:81/a/b?c=/d", b"/a/b?c=/d", b"there:81"),
        ("HTTPS://[::1]", b"/", b"[::1]"),
        ("http://there?q", b"/?q", b"there"),
        ("http://there//a", b"//a", b"there"),
        ("//there/a", b"//there/a", b"h"),
    ],
)
def test_a_whole_url_gives_the_path_and_overrides_host(url, path, host):
    peer = Peer()
    peer.send(request(HOST, start=f"GET {url} HTTP/1.1"))
    assert peer.served == [(path, {b"host": host}, b"")]


def test_an_unreadable_head_keeps_its_path_for_the_trace():
    peer = Peer()
    peer.send(request(HOST, "Bad : header", start="POST http://h/model HTTP/1.1"))
    assert [path for path, _ in peer.refused] == [b"/model"]


def test_what_follows_a_last_request_gets_no_answer():
    peer = Peer()
    assert peer.send(request(HOST, "Connection: close") + GOOD) == [200]
    assert (peer.state, peer.refused) == ("lingering", [])


def test_a_declared_excess_is_refused_at_once_and_its_body_is_skipped():
    peer = Peer()
    assert peer.send(request(HOST, "Content-Length: 1001")) == [413]
    assert peer.send(bytes(1001), GOOD) == [413, 200]


def test_a_client_that_expects_continue_gets_the_refusal_instead():
    """It may then send its body or not, so the connection serves nothing more."""
    peer = Peer()
    assert peer.send(request(HOST, EXPECT, "Content-Length: 1001")) == [413]
    assert b"connection: close" in peer.written
    assert peer.send(bytes(1001) + GOOD) == [413]
    assert peer.state == "closed"


def test_a_bad_chunk_after_a_refusal_gets_no_second_answer():
    peer = Peer()
    assert peer.send(request(HOST, CHUNKED), b"3e9\r\n" + bytes(1001), b"\r\nZZ\r\n") == [413]
    assert peer.state == "lingering"


def test_continue_is_sent_when_a_pipelined_request_has_its_turn():
    peer = Peer()
    assert peer.send(GOOD + request(HOST, EXPECT, "Content-Length: 2")) == [200, 100]
    assert peer.send(b"hi") == [200, 100, 200]


def test_pipelined_offers_of_an_upgrade_are_all_declined():
    offer = request(HOST, "Connection: upgrade", "Upgrade: h2c", CHUNKED, body=CHUNKS)
    peer = Peer()
    assert peer.send(offer * 3) == [200] * 3
    assert [body for *_, body in peer.served] == [b"hi"] * 3


def test_lingering_is_bounded_in_time_and_in_bytes():
    trickling, flooding = Peer(), Peer()
    trickling.send(b"garbage")
    refused_at = trickling.connection.active_at
    trickling.send(b"more")
    trickling.connection.drop_if_stuck(refused_at + 0.5, 1)
    assert trickling.state == "lingering"
    trickling.connection.drop_if_stuck(refused_at + 1.5, 1)
    flooding.send(b"garbage", *[bytes(1 << 20)] * 17)
    assert trickling.state == flooding.state == "closed"


LINES = [
    HOST,
    CHUNKED,
    EXPECT,
    "Content-Length: 2",
    "Connection: close",
    "Connection: keep-alive",
    "Connection: upgrade\r\nUpgrade: h2c",
    "traceparent: 00-TRACE-1111111111111111-01",
    "Traceparent: 00-TRACE-1111111111111111-01 ",
    "Name: value ",
    "TRACEPARENT: 00-TRACE-1111111111111111-01",
    "Name: bare\n\nPOST /y HTTP/1.1",
]
HEADS = st.tuples(
    st.sampled_from(["POST /x HTTP/1.1", "POST http://u/x HTTP/1.1", "\r\nPOST /x HTTP/1.0"]),
    st.lists(st.sampled_from(LINES), max_size=2),
    st.sampled_from([b"hi", b"hi", b"hi", b"h", b"hi\r\n", b"hi!"]),
)


@given(st.lists(HEADS, min_size=1, max_size=3))
def test_remembered_heads_are_served_exactly_as_the_parser_would(heads):
    def outcomes():
        for trace in "abc":
            peer = Peer()
            for start, lines, body in heads:
                data = request(HOST, "Content-Length: 2", *lines, start=start, body=body)
                peer.send(data.replace(b"TRACE", trace.encode() * 32))
            yield peer.written, peer.served, peer.refused, peer.state

    with patch("clearspan.transport.http1.connection.cached_head", return_value=None):
        parsed = list(outcomes())
    assert list(outcomes()) == parsed


def test_a_head_is_parsed_once_however_its_traceparent_changes():
    def head(trace):
        text = request(HOST, "Content-Length: 2", f"traceparent: 00-{trace * 32}-{'1' * 16}-01")
        return cached_head(text, 1000)

    first, second = head("a"), head("b")

    assert first.target is second.target
    assert b"a" * 32 in first.headers[b"traceparent"]
    assert b"b" * 32 in second.headers[b"traceparent"]


@pytest.mark.parametrize("cut", [lambda data: [data], one_by_one], ids=["whole", "bytes"])
def test_a_body_is_refused_when_the_budget_is_full_however_it_arrives(cut):
    peer = Peer()
    Reservation(peer.budget, "").keep(SETTINGS.max_inflight_bytes)

    assert peer.send(*cut(GOOD), *cut(GOOD)) == [503, 503]
    assert not peer.served
