"""The outcome of one check."""

from typing import Literal

from msgspec import Struct

CheckStatus = Literal["ok", "warning", "failed", "skipped"]


class CheckResult(Struct, frozen=True):
    """One line of the report. A warning or a failure has a `hint`, and may quote a `log`."""

    name: str
    status: CheckStatus
    message: str
    hint: str = ""
    log: tuple[str, ...] = ()
