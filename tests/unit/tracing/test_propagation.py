"""Which members of `tracestate` and `baggage` are passed on."""

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.trace import TraceState

from clearspan.tracing.propagation import baggage_value, read_baggage, read_tracestate


def test_tracestate_loses_only_its_invalid_and_repeated_members():
    header = b"rojo=00f0, ,Upper=1,\ttenant@vendor=a b ,rojo=again,bad=\xff,empty="

    assert read_tracestate(header) == "rojo=00f0,tenant@vendor=a b"


MEMBERS = st.text("ab1@=é ,A", max_size=8) | st.integers(0, 99).map("k{0}=value{0}".format)


@settings(derandomize=True, deadline=None)
@given(st.lists(MEMBERS, max_size=80))
def test_the_sdk_accepts_every_tracestate_that_is_kept(members):
    kept = read_tracestate(",".join(members).encode())

    assert TraceState.from_header([kept]).to_header() == kept


def test_a_long_tracestate_keeps_its_first_members():
    members = [f"k{number}=v" for number in range(50)]

    assert read_tracestate(",".join(members).encode()) == ",".join(members[:32])


def test_baggage_that_is_too_large_or_not_ascii_is_dropped_by_member():
    header = b"a=1;ttl=2, big=%b,raw=\xc3\xab,no key,z=%%C3%%AB" % (b"x" * 5000)

    assert read_baggage(header) == "a=1;ttl=2,z=%C3%AB"


def test_a_baggage_value_is_never_read_in_part():
    assert baggage_value(b"pad=%b,user=jane" % (b"x" * 8180), b"user") == b""
    assert baggage_value(b"superuser=root,user=a+b%3D", b"user") == b"a+b="
