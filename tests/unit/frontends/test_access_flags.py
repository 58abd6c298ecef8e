"""A mistake in an access flag stops the start, and what is left open gives a warning."""

import pytest

from clearspan.cli.flags import read_flags
from clearspan.frontends.access import Access, exposure_warnings
from clearspan.settings import SettingError

SECRET = "s3cr3t-value"


def settings_of(flags, environment=None):
    return read_flags(["--model-repository=models", *flags.split()], environment or {})[0]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--api-key=", "--api-key"),
        (f"--api-key={SECRET}é", "ASCII"),
        (f"--api-kye={SECRET}", "did you mean --api-key"),
        (f"--redis-url=http://:{SECRET}@cache", "redis://"),
        (f"--http-restricted-api=helth:admin={SECRET}", "one of health"),
        (f"--grpc-restricted-protocol=health:{SECRET}", "HEADER=VALUE"),
        ("--http-restricted-api=health:admin=", "HEADER=VALUE"),
        ("--http-restricted-api=trace:a=1 --http-restricted-api=health,trace:b=2", "`trace`"),
        ("--grpc-use-ssl=1 --grpc-server-cert=c", "needs --grpc-server-key"),
        ("--http-use-ssl-mutual --http-server-cert=c --http-server-key=k", "--http-root-cert"),
        ("--grpc-server-cert=c --grpc-server-key=k", "--grpc-use-ssl is not"),
    ],
)
def test_a_bad_flag_is_an_error_that_quotes_no_secret(capsys, flags, complaint):
    with pytest.raises(SystemExit):
        settings_of(flags)
    message = capsys.readouterr().err
    assert complaint in message and SECRET not in message


@pytest.mark.parametrize("variable", ["CLEARSPAN_API_KEY", "CLEARSPAN_API_KEY_FILE"])
def test_an_empty_variable_does_not_switch_the_key_off(variable):
    with pytest.raises((SystemExit, SettingError)):
        Access(settings_of("", {variable: ""}))


@pytest.mark.parametrize("content", [None, "\n \n", f"{SECRET} two\n"])
def test_a_key_file_must_hold_keys(tmp_path, content):
    if content is not None:
        (tmp_path / "keys").write_text(content)
    with pytest.raises(SettingError, match="--api-key-file") as caught:
        Access(settings_of(f"--api-key-file={tmp_path}/keys"))
    assert SECRET not in str(caught.value)


def test_settings_do_not_show_their_secrets():
    flags = (
        "--api-key={0} --debug-token={0} --http-restricted-api=trace:a={0} --redis-url=unix://{0}"
    )
    assert SECRET not in repr(settings_of(flags.format(SECRET)))


EXPLICIT = "--model-control-mode=explicit"
BOTH = ["model-repository", "shared-memory"]
MUTUAL = "--http-use-ssl-mutual --http-server-cert=c --http-server-key=k --http-root-cert=r"


@pytest.mark.parametrize(
    ("flags", "open_apis"),
    [
        ("", ["shared-memory"]),
        ("--allow-client-shm=false", []),
        (EXPLICIT, BOTH),
        (f"{EXPLICIT} --api-key=k", []),
        (f"{EXPLICIT} --http-address=127.0.0.1", BOTH),
        (f"{EXPLICIT} --http-address=localhost --grpc-address=[::1]", []),
        (f"{EXPLICIT} {MUTUAL}", BOTH),
        (f"{EXPLICIT} {MUTUAL} --allow-grpc=false", []),
        (f"{EXPLICIT} --http-restricted-api=model-repository:a=1", BOTH),
        (f"{EXPLICIT} --http-restricted-api=model-repository:a=1 --allow-grpc=0", BOTH[1:]),
    ],
)
def test_what_is_open_beyond_loopback_gives_a_warning(flags, open_apis):
    assert [
        finding.context["where"] for finding in exposure_warnings(settings_of(flags))
    ] == open_apis


def test_an_access_log_that_could_write_nothing_is_refused(capsys):
    with pytest.raises(SystemExit):
        settings_of("--access-log --log-info=false")
    assert "--access-log writes info lines" in capsys.readouterr().err
