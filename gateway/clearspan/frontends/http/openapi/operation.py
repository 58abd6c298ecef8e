"""What the document says of a route, beyond what the server's route tables hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .schemas import Schema

JSON = "application/json"
Content = Mapping[str, Schema]  # The keys are media types.


@dataclass(frozen=True)
class Operation:
    """One method of one path.

    `parameters` describes those of the path and the query, by name. `headers` does so for the
    request's optional headers. `empty_statuses` are the answers that have no body, by their codes.
    """

    id: str
    summary: str
    response: Content = field(default_factory=dict)
    request: Content = field(default_factory=dict)
    needs_body: bool = True
    description: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    empty_statuses: Mapping[str, str] = field(default_factory=dict)
    always_fails: bool = False
