"""What clients see of a finding under `--error-text=plain`.

A model's own error text passes unchanged, because clients may parse it. In all other text, file
paths and network addresses are masked. Exceptions put these anywhere in a message, so they are
recognised by their form. The trace keeps the finding as it was.
"""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from clearspan_engines.findings.finding import Finding

# These are the names that clients use, and they may look like paths, as ONNX tensors' often do.
_NAME_KEYS = ("model", "failed_model", "remote_model", "tensor", "call_path", "parameter")
_LOCATION_KEYS = ("where", "created_at", "endpoint")

_ROUTE = re.compile(r"/(?:v1/[a-z/]*|v2|(?:v2|debug)/[\w/.-]*|debug|metrics)$")
_FILE_TYPES = "py[cx]?|pbtxt|json|ya?ml|onnx|pt2?|pth|plan|bin|safetensors|txt|gz|so|cc|cpp|cu|h"
_PATH = re.compile(
    rf"""
      (?:\.{{0,2}}|~)/[^/].*                        # /srv/models, ./weights
    | [^/]+/[^/]+/.*                                # models/sentiment/1
    | .+\.(?:{_FILE_TYPES})(?:\.\d+)*(?::\d+)*      # model.py:26, libcudnn.so.9
    """,
    re.VERBOSE,
)
_ADDRESS = re.compile(
    r"""
      (?:[a-z][\w+.-]*://|unix:|dns:).+             # redis://cache, unix:/run/socket
    | (?:.*[:@])?\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?   # 10.0.0.5, ipv4:10.0.0.5:8001
    | (?=.*[a-z])[\w.-]+:\d{2,5}                    # gpu-node:8001
    | [\w.-]+\.(?:internal|local|svc|lan|corp)      # db.internal
    | ipv6:.+ | (?=.*\d)(?=.*::|(?:.*:){7})[0-9a-f:]+   # fd00::5
    """,
    re.VERBOSE | re.IGNORECASE,
)
# A hint may list a model's folder, and a bare file name does not look like a path.
_LISTING = re.compile(r"(?<= holds )`[^;]*")
_WORD = re.compile(
    r"""
      (?<=['"`])/[^'"`\n]+(?=['"`])                 # A quoted path may contain spaces.
    | (?P<host>(?<=host=['"])[^'"]+)                # urllib3 names a host apart from its port.
    | (?P<host_of_pair>(?<=\(')[\w.-]+(?=',\ \d{2,5}\)))  # The socket module shows ('db', 5432).
    | (?P<host_of_port>[\w-]+\.[\w.-]+(?="?,?\ port\ \d))  # db.example.com port 5432
    | [^\s'"`()\[\]{}<>,;=]+
    """,
    re.VERBOSE,
)


def plain_finding(finding: Finding) -> Finding:
    """Return a copy without _LOCATION_KEYS, and mask all that looks like a path or an address."""
    context = finding.context
    names = [name for key in _NAME_KEYS if isinstance(name := context.get(key), str)]
    message = finding.message
    if endpoint := context.get("endpoint"):
        message = message.replace(str(endpoint), "<address>")
    return replace(
        finding,
        message=finding.verbatim or mask_locations(message, names),
        hint=mask_locations(_LISTING.sub("<path>", finding.hint), names),
        context={
            key: value if key in _NAME_KEYS else _mask_value(value, names)
            for key, value in context.items()
            if key not in _LOCATION_KEYS
        },
    )


def mask_locations(text: str, names: Collection[str] = ()) -> str:
    """Replace each path with `<path>` and each address with `<address>`, except for `names`."""

    def mask(match: re.Match[str]) -> str:
        word = match[0].rstrip(".:!?")
        punctuation = match[0][len(word) :]
        if word in names or _ROUTE.match(word):
            return match[0]
        if "://" not in word and _PATH.fullmatch(word):
            return "<path>" + punctuation
        if match.lastgroup or _ADDRESS.fullmatch(word):
            return "<address>" + punctuation
        return match[0]

    return _WORD.sub(mask, text)


def _mask_value(value: Any, names: Collection[str]) -> Any:
    if isinstance(value, str):
        return mask_locations(value, names)
    if isinstance(value, list):
        return [_mask_value(item, names) for item in value]
    if isinstance(value, dict):
        return {key: _mask_value(item, names) for key, item in value.items()}
    return value
