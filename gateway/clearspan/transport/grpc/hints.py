"""How a finding's hint is marked in a gRPC status message, which is all that most clients show."""

HINT_LEAD = "; hint: "
# Either copy of the hint may have been cut short, so only their beginnings are compared.
_COMPARED_CHARS = 16


def without_hint(message: str, hint: str) -> str:
    """Return a status message as it was before `hint` was added to it."""
    cause, lead, _ = message.rpartition(HINT_LEAD + hint[:_COMPARED_CHARS])
    return cause if lead and hint else message
