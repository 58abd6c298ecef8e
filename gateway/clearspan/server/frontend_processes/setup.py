"""What a front-end process is told when it starts."""

from dataclasses import dataclass

from ...settings import Settings


@dataclass(frozen=True, repr=False)
class FrontendSetup:
    """The server's settings and secrets.

    A front end does not read the key file itself, because the file may have changed or been a pipe.
    """

    settings: Settings
    ports: dict[str, int]
    names_by_key: dict[str, str]
    debug_token: str
