"""Takes out of the report what its author would not want in a public bug."""

import re
from collections.abc import Mapping

from ..privacy.masking import MASK

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|OTLP\w*_HEADERS|CONNECTION_STRING")
# A shorter value, such as the `false` of TOKENIZERS_PARALLELISM, would mask ordinary words.
_SHORTEST_SECRET = 8
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def scrub(text: str, environment: Mapping[str, str]) -> str:
    """Mask secret variables' values and URLs' logins, and write the home folder as `~`.

    The checks read no secret. But they quote libraries' errors, which can hold anything.
    """
    secrets = [value for name, value in environment.items() if _SECRET_NAME.search(name.upper())]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    if home := environment.get("HOME", "").rstrip("/"):
        text = re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w.-])", "~", text)
    return _URL_LOGIN.sub(f"{MASK}@", text)
