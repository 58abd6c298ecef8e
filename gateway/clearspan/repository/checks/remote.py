"""Checks the parameters of a remote model."""

import re
from collections.abc import Iterator

from clearspan_engines.findings.catalogue.configs import CONFIG_INVALID, SETTING_IGNORED
from clearspan_engines.findings.finding import Finding, name_list, near_match

from ..aliases import ALIAS_PARAMETERS
from ..config.conditions import WHEN_PARAMETER
from ..config.padding import PAD_PARAMETER, TRIM_PARAMETER
from ..model_source import ModelSource
from .mutes import MUTE_PARAMETER
from .sharing import SHARE_PARAMETER

_PARAMETERS = (
    "endpoint",
    "remote_model",
    "remote_version",
    "connect_secs",
    "api_key_env",
    "tls",
    "tls_root_cert",
    "tls_client_cert",
    "tls_client_key",
)
# Other checks look at these, and a second warning would only repeat theirs.
_CHECKED_ELSEWHERE = (MUTE_PARAMETER, PAD_PARAMETER, TRIM_PARAMETER, SHARE_PARAMETER)
_HOST_AND_PORT = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


def read_hosts(text: str) -> tuple[tuple[str, int], ...]:
    """Parse a list of HOST:PORT, split by commas or spaces. Raises ValueError for a bad one."""
    hosts = []
    for entry in text.replace(",", " ").split() or [""]:
        match = _HOST_AND_PORT.fullmatch(entry)
        if not match or not 0 < int(match[3]) < 2**16:
            raise ValueError(f"`{entry}` is not HOST:PORT" if entry else "it names none")
        hosts.append((match[1] or match[2], int(match[3])))
    return tuple(dict.fromkeys(hosts))


def check_remote(source: ModelSource) -> Iterator[Finding]:
    if source.engine != "remote":
        return
    given = source.parameters

    def invalid(key: str, problem: str, hint: str) -> Finding:
        message = f"remote model `{source.name}` {problem}"
        return source.finding(CONFIG_INVALID, ("parameters", key), message, hint)

    for key in sorted(given.keys() - {*_PARAMETERS, *ALIAS_PARAMETERS, *_CHECKED_ELSEWHERE}):
        if key.startswith(WHEN_PARAMETER):  # `check_condition_keys` warns of it.
            continue
        # A misspelling is an error: ignoring `TLS` would send everything in the clear.
        if meant := near_match(key, _PARAMETERS):
            yield invalid(key, f"has the unknown parameter `{key}`", f"did you mean `{meant}`?")
        else:
            message = f"the parameter `{key}` of remote model `{source.name}` has no effect"
            hint = f"move it to the remote's config; this one takes {name_list(_PARAMETERS)}"
            yield source.finding(SETTING_IGNORED, ("parameters", key), message, hint)
    try:
        read_hosts(given.get("endpoint", ""))
    except ValueError as error:
        hint = 'add `parameters { key: "endpoint" value { string_value: "HOST:8001" } }`'
        yield invalid("endpoint", f"needs the gRPC endpoints of its servers, but {error}", hint)
    if ("tls_client_cert" in given) != ("tls_client_key" in given):
        yield invalid("tls_client_cert", "has half of a client certificate", "give the other too")
