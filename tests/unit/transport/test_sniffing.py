"""A protocol is named only when a connection's first bytes prove it."""

import ssl
from contextlib import suppress

import pytest

from clearspan.transport.http2.connection import PREFACE
from clearspan.transport.sniffing import Greeting, sniff


def client_hello(*alpn):
    context, outgoing = ssl.create_default_context(), ssl.MemoryBIO()
    if alpn:
        context.set_alpn_protocols(alpn)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="host").do_handshake()
    return outgoing.read()


def test_both_versions_of_http_are_recognised():
    assert sniff(b"POST /v2/x HTTP/1.1\r\nHost: h") == Greeting("http1", target=b"/v2/x")
    assert sniff(PREFACE + b"frames") == Greeting("http2")


@pytest.mark.parametrize(
    ("alpn", "protocol"),
    [
        ((), "unknown"),
        (("h2", "http/1.1"), "unknown"),
        (("h2",), "grpc"),
        (("grpc-exp", "h2"), "grpc"),
    ],
)
def test_a_tls_client_is_taken_for_grpc_only_if_it_offers_nothing_else(alpn, protocol):
    assert sniff(client_hello(*alpn)) == Greeting(protocol, uses_tls=True)


@pytest.mark.parametrize("data", [b"\n", b"P", b"PRI * HT", b"GET /v2", b"PING\r\n", b"\x16\x03"])
def test_a_fragment_or_a_probe_proves_nothing(data):
    assert sniff(data) is None
