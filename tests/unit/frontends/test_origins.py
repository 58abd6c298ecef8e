"""Who a request's headers say that it is from."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.cli.flags import read_flags
from clearspan.frontends.access import Access
from clearspan.frontends.origins import MAX_NAME_CHARS, OriginReader
from clearspan.settings import SettingError
from clearspan.tracing.records import Record
from clearspan.tracing.relay import request_metadata

LONG_KEY = "k" * 300
KEYS = f"s3cret # shop\nunnamed\n{LONG_KEY}\nnew # replaces (s3cret)\n"
RELAYED = {b"clearspan-caller": b"edge:8000", b"clearspan-client": b"Zo%C3%AB"}


def reader(*flags):
    given, _ = read_flags(["--model-repository=models", *flags], {})
    return OriginReader(given, Access(given), ["debug-token"])


def client(origins, headers, *, is_grpc=True):
    sender = origins.read(headers, is_grpc=is_grpc)
    return sender.client if sender else ""


def new_record(**fields):
    return Record("span", "trace", "grpc", "route", "m", 0, 0, [], **fields)


@pytest.fixture
def origins(tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    return reader(
        f"--api-key-file={tmp_path}/keys",
        "--client-header=X-Tenant",
        "--client-baggage-key=tenant.id",
        "--http-restricted-api=logging:admin=admin-value",
    )


def test_each_source_of_a_name_yields_to_those_before_it(origins):
    headers = RELAYED | {
        b"x-tenant": b"header",
        b"authorization": b"Bearer s3cret",
        b"baggage": b"other=1, tenant.id = two%20words;ttl=5",
    }
    names = []
    for source in (b"clearspan-client", b"x-tenant", b"authorization", b"baggage"):
        names.append(client(origins, headers))
        del headers[source]

    assert names == ["Zoë", "header", "shop", "two words"]
    assert client(origins, headers) == ""


def test_a_blank_header_names_nobody(origins):
    assert client(origins, {b"x-tenant": b" ", b"authorization": b"Bearer s3cret"}) == "shop"


def test_with_no_flags_ordinary_headers_are_not_read():
    headers = {b"x-tenant": b"a", b"authorization": b"Bearer b", b"traceparent": b"c"}

    assert reader().read(headers, is_grpc=True) is None


@pytest.mark.parametrize("key", [b"unnamed", b"wrong", b"new"])
def test_a_key_without_a_usable_name_gives_none(origins, key):
    assert client(origins, {b"authorization": b"Bearer " + key}) == ""


@pytest.mark.parametrize("form", ["{}", "Bearer {}", '"{}"'])
@pytest.mark.parametrize("secret", ["s3cret", LONG_KEY, "admin-value", "debug-token"])
def test_a_secret_that_is_sent_as_a_name_is_dropped(origins, form, secret):
    assert client(origins, {b"x-tenant": form.format(secret).encode()}) == ""


@pytest.mark.parametrize("flag", ["--client-header", "--client-baggage-key"])
@pytest.mark.parametrize(
    "name", ["Authorization", "proxy-authorization", "Cookie", "X-API-Key", "x-auth-token"]
)
def test_a_credential_cannot_be_chosen_as_the_name(capsys, flag, name):
    with pytest.raises(SystemExit):
        reader(f"{flag}={name}")
    assert "likely to be a secret" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "header"),
    [
        ("--http-restricted-api", "Admin"),
        ("--grpc-restricted-protocol", "triton-grpc-protocol-admin"),
    ],
)
def test_a_restricted_header_cannot_be_chosen_either(flag, header):
    with pytest.raises(SettingError, match="opens a restricted API"):
        reader(f"{flag}=logging:admin=value", f"--client-header={header}")


def test_a_header_line_is_not_a_name(capsys):
    with pytest.raises(SystemExit):
        reader("--client-header=X-Tenant: shop")
    assert "expected only a name" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sent", "name"),
    [("Zoë 🙂".encode(), "Zoë 🙂"), (b"Zo\xeb", r"Zo\xeb"), (b"a\x1b[2J\tb", r"a\x1b[2J\tb")],
)
def test_odd_text_stays_readable(origins, sent, name):
    assert client(origins, {b"x-tenant": sent}) == name


@pytest.mark.parametrize(("flags", "is_grpc"), [([], False), (["--trust-gateways=false"], True)])
def test_a_gateway_is_believed_only_over_grpc_and_if_trusted(flags, is_grpc):
    sender = reader(*flags).read(RELAYED, is_grpc=is_grpc)

    assert (sender.caller, sender.client) == ("", "")


def test_a_relayed_name_needs_a_gateway(origins):
    assert client(origins, {b"clearspan-client": b"other", b"x-tenant": b"own"}) == "own"


def test_baggage_is_not_recorded_and_tracestate_needs_a_parent():
    sender = reader().read({b"baggage": b"email=jane", b"tracestate": b"a=1"}, is_grpc=False)
    orphan, child = new_record(), new_record(parent_id="1" * 16)
    sender.write_to(orphan)
    sender.write_to(child)

    assert (orphan.tracestate, child.tracestate) == ("", "a=1")
    assert "jane" not in repr(child)


GATEWAY, NODE = reader("--client-header=x-tenant"), reader()
VALUES = st.binary(max_size=200) | st.text(max_size=200).map(str.encode)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(VALUES, VALUES, st.sampled_from([1, 1, 50]))
def test_any_headers_give_valid_metadata_and_the_same_client_on_a_node(name, other, repeats):
    headers = dict.fromkeys((b"x-request-id", b"tracestate", b"baggage"), b"k=" + other * repeats)
    sender = GATEWAY.read(headers | {b"x-tenant": name * repeats}, is_grpc=False)
    sender.write_to(record := new_record(parent_id="1" * 16))

    metadata = request_metadata(record, "hôte:8000", sender.baggage)
    relayed = NODE.read({key.encode(): value.encode() for key, value in metadata}, is_grpc=True)

    assert all(v.isascii() and v.isprintable() and v == v.strip() for _, v in metadata)
    assert sum(len(value) for _, value in metadata) < 7000
    assert len(record.client) <= MAX_NAME_CHARS
    assert (relayed.client, relayed.caller) == (record.client, "hôte:8000")
