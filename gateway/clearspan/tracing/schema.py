"""What the debug API's documents have in common. Their readers need no more of `tracing`."""

from typing import Any

SCHEMA = 1
Document = dict[str, Any]
