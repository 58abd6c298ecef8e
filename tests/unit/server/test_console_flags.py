"""The flags of `serve --ui`, and the addresses that follow from them."""

import pytest

from clearspan.cli.flags import read_flags
from clearspan.cli.ignored_flags import IGNORED
from clearspan.server.addresses import console_link, local_url
from clearspan.settings import FLAGS

TLS = ["--http-server-cert=a", "--http-server-key=b", "--http-root-cert=c"]


def read(*flags, **environment):
    return read_flags([*flags, "--model-repository=models"], environment)[0]


def test_the_console_is_off_and_on_loopback_unless_asked():
    assert (read().ui, read("--ui").ui, read("--ui=true").ui) == (False, True, True)
    assert not read("--ui=false", "--ui-port=1", "--reuse-http-port").ui
    assert (read("--ui").ui_address, read("--ui").ui_port) == ("127.0.0.1", 8003)


def test_hosts_come_from_repeated_flags_or_from_one_variable():
    repeated = read("--ui", "--ui-allow-host=a.example", "--ui-allow-host", "[::1]")
    listed = read(CLEARSPAN_UI="true", CLEARSPAN_UI_ALLOW_HOST="a.example, ::1")
    assert repeated.ui_allow_host == listed.ui_allow_host == ("a.example", "::1")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--ui", "--allow-http=false"], "--allow-http=false turns off"),
        (["--ui", "--http-use-ssl-mutual", *TLS], "has no client certificate"),
        (["--ui", "--reuse-http-port"], "any of the servers"),
        (["--ui", "--debug-token=caf\u00e9"], "printable ASCII"),
        (["--ui", "--ui-allow-host=a.example:443"], "with no scheme, port or wildcard"),
        (["--ui", "--ui-allow-host=*"], "with no scheme, port or wildcard"),
        (["--ui", "--ui-address="], "expected only a name or an address"),
        (["--ui-port=9000"], "--ui-port needs --ui"),
    ],
)
def test_a_console_that_could_not_work_is_refused_with_the_reason(flags, reason, capsys):
    with pytest.raises(SystemExit):
        read(*flags)
    assert reason in capsys.readouterr().err


def test_the_consoles_flags_make_no_abbreviation_of_another_flag_ambiguous():
    others = [
        name for flag in FLAGS if flag.topic != "The console" for name in (flag.option, flag.alias)
    ]
    assert [name for name in (*others, *IGNORED) if name.startswith("--u")] == []


@pytest.mark.parametrize(
    ("address", "host"),
    [("0.0.0.0", "127.0.0.1"), ("::", "[::1]"), ("[fd00::1]", "[fd00::1]"), ("10.1.2.3",) * 2],
)
def test_a_bound_address_becomes_one_to_connect_to(address, host):
    assert local_url(address, 1, "https") == f"https://{host}:1"
    assert console_link(address, 1, "a+b") == f"http://{host}:1/?token=a%2Bb"
