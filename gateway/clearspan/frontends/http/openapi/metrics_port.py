"""The operations of the metrics port, which asks for no credentials."""

from .operation import Operation
from .schemas import STRING

OPERATIONS = {
    "GET /metrics": Operation(
        "metrics",
        "Get the Prometheus metrics",
        dict.fromkeys(("text/plain", "application/openmetrics-text"), STRING),
    ),
    "GET /livez": Operation("livez", "Ask whether the server is live, without TLS"),
    "GET /readyz": Operation(
        "readyz",
        "Ask whether the server is ready, without TLS",
        empty_statuses={"503": "It is not ready."},
    ),
}
