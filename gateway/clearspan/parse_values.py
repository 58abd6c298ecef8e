"""Turns the text of a flag, an environment variable or a config's parameter into its value.

Each parser raises ValueError for bad text. `serve --help` shows a flag's parser by its name.
"""

import ipaddress
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmg])i?)?b?", re.IGNORECASE)
_SHARE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e-\d+)?) *(%?)", re.ASCII)
_RESTRICTION = re.compile(r"([^:]+):([\w.-]+)=([!-~](?:[ -~]*[!-~])?)", re.ASCII)
_TOKEN = re.compile(r"[-\w!#$%&'*+.^`|~]+", re.ASCII)
_HOST_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_CREDENTIAL_NAME = re.compile(
    r"(auth|authorization|cookie|token|jwt|secret|password|credentials?|(api|access)[-_.]?key)$",
    re.IGNORECASE,
)
_MAX_NESTING = 500  # Parsers and call paths recurse, and Python allows 1000 frames.
# These are Triton's groups of endpoints, which a restriction can name.
APIS = (
    "health",
    "metadata",
    "inference",
    "shared-memory",
    "model-config",
    "model-repository",
    "statistics",
    "trace",
    "logging",
)


@dataclass(frozen=True)
class Restriction:
    """A header that requests must carry in order to use some groups of endpoints."""

    apis: tuple[str, ...]
    header: str
    value: str = field(repr=False)


def boolean(text: str) -> bool:
    if text.lower() in ("true", "1", "on", "yes"):
        return True
    if text.lower() in ("false", "0", "off", "no"):
        return False
    raise ValueError("expected true or false")


def size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    total = float(match[1]) * 1024 ** " kmg".index((match[2] or " ").lower()) if match else 0
    if not 1 <= total < math.inf:
        raise ValueError("expected a number of bytes above 0, such as 1048576 or 64MiB")
    return int(total)


def seconds(text: str) -> float:
    if not 0 < float(text) < 10**8:
        raise ValueError("expected a number of seconds above 0")
    return float(text)


def count(text: str) -> int:
    if not text.isdigit():
        raise ValueError("expected a whole number of 0 or more")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise ValueError("expected a whole number above 0")
    return int(text)


def depth(text: str) -> int:
    if not 0 < count(text) <= _MAX_NESTING:
        raise ValueError(f"expected a whole number from 1 to {_MAX_NESTING}")
    return int(text)


def key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise ValueError("expected one or more ASCII characters, with no space")
    return text.strip()


def field_name(text: str) -> str:
    """Accept the name of a header or a baggage key whose value is going to be recorded."""
    if not _TOKEN.fullmatch(text):
        raise ValueError("expected only a name, such as X-Tenant, with no space, colon or value")
    if _CREDENTIAL_NAME.search(text):
        raise ValueError(
            "its value is likely to be a secret, which would be shown in traces and logs; to tell "
            "API keys apart, end their lines in --api-key-file with `# NAME`"
        )
    return text


def capture_mode(text: str) -> str:
    """Accept a name, or a share of healthy requests, which is returned as a percentage."""
    word = text.strip().lower()
    if word in ("none", "failures", "all"):
        return word
    match = _SHARE.fullmatch(word)
    percent = float(match[1]) * (1 if match[2] else 100) if match else None
    if percent is None or percent > 100:
        raise ValueError(
            "expected none, failures, all, or a share of healthy requests, such as 5% or 0.05"
        )
    return {0.0: "failures", 100.0: "all"}.get(percent, f"{percent:g}%")


capture_mode.__name__ = "none|failures|all|SHARE"


def redis_url(text: str) -> str:
    if not text.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("expected redis://, rediss:// or unix://")
    return text


def restriction(text: str) -> Restriction:
    match = _RESTRICTION.fullmatch(text)
    apis = tuple(match[1].split(",")) if match else ()
    if not match or not set(apis) <= set(APIS):
        raise ValueError(f"expected API,API:HEADER=VALUE, with each API one of {', '.join(APIS)}")
    return Restriction(apis, match[2].lower(), match[3])


def port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise ValueError("expected a port from 0 to 65535")
    return int(text)


def is_url(text: str) -> bool:
    """Tell a URL of any scheme from a folder's path."""
    return re.match(r"[a-z][a-z0-9+]*://", text, re.IGNORECASE) is not None


def folder_or_url(text: str) -> Path | str:
    """Keep a URL as text, since a Path would drop one of its slashes."""
    return text if is_url(text) else Path(text)


def host(text: str) -> str:
    """Accept a host's name or address. An IPv6 address loses its brackets."""
    if _HOST_NAME.fullmatch(text):
        return text
    try:
        return str(ipaddress.IPv6Address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        raise ValueError(
            "expected only a name or an address, such as console.example.com, with no scheme, "
            "port or wildcard"
        ) from None


def regex(text: str) -> re.Pattern[str]:
    # Triton's patterns ignore case, unless they start with this RE2 flag.
    is_case_sensitive = text.startswith("(?-i)")
    try:
        return re.compile(text.removeprefix("(?-i)"), 0 if is_case_sensitive else re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def one_of(*choices: str) -> Callable[[str], str]:
    """Make a parser that accepts one of `choices`, in any case."""

    def choice(text: str) -> str:
        for known in choices:
            if known.lower() == text.lower():
                return known
        raise ValueError(f"expected one of {', '.join(choices)}")

    choice.__name__ = "|".join(choices)
    return choice


def pairs(entries: tuple[str, ...]) -> dict[str, str]:
    """Split a repeated KEY=VALUE flag into a dict, in which the last value of a key wins.

    For example, `--cache-config local,size=1` gives {"local,size": "1"}.
    """
    return {name.strip(): value for name, _, value in (entry.partition("=") for entry in entries)}
