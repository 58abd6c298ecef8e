"""What a gateway and a node tell each other about a relayed call, in gRPC metadata.

The gateway sends its own name and its client's. A node that was told a gateway's name answers with
a trailer that lists the models it ran, so that the gateway's trace shows a deploy on the node.
Metadata must be printable ASCII, so every name is percent-encoded. Triton ignores all of this.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from urllib.parse import quote, unquote

from ..text import printable
from .records import Record, ServedModel

CALLER = "clearspan-caller"
CLIENT = "clearspan-client"
SERVED_BY = "clearspan-served-by"
MAX_SERVED_MODELS = 32
MAX_SERVED_BY_BYTES = 2048
_MAX_FIELD_CHARS = 256


def request_metadata(record: Record, server: str, baggage: str) -> list[tuple[str, str]]:
    """Return the metadata that tells a node whose request a call is. `server` is the gateway."""
    header_id = record.header_id
    values = {
        CALLER: quote(server, safe=":", errors="replace"),
        CLIENT: quote(record.client),
        # Other servers read this header too, and they would not undo an encoding.
        "x-request-id": header_id if header_id.isascii() and header_id.isprintable() else "",
        "tracestate": record.tracestate,
        "baggage": baggage,
    }
    return [(key, value) for key, value in values.items() if value]


def models_run(record: Record) -> list[ServedModel]:
    """List the distinct models that ran for a request, here or further away, outermost first."""
    return list(islice(dict.fromkeys(_models_by_depth(record)), MAX_SERVED_MODELS))


def _models_by_depth(record: Record) -> Iterator[ServedModel]:
    steps = record.steps
    while steps:
        # Sorting makes the list the same whichever of two parallel steps began first.
        steps = sorted(steps, key=lambda step: (step.model, step.version))
        yield from ((step.model, step.version, step.digest) for step in steps)
        yield from (model for step in steps for model in step.served_by)
        steps = [child for step in steps for child in step.children or ()]


def format_served_by(models: Iterable[ServedModel], max_bytes: int) -> bytes:
    """Write `MODEL/VERSION/DIGEST,...`, with as many of the first models as fit."""
    text = ""
    for model in models:
        entry = "/".join(quote(field, safe="", errors="replace") for field in model)
        longer = f"{text},{entry}" if text else entry
        if len(longer) > max_bytes:
            break
        text = longer
    return text.encode()


def parse_served_by(text: str) -> tuple[ServedModel, ...]:
    """Read a node's trailer. Later releases may add fields to an entry, which are ignored."""
    entries = (entry.split("/") for entry in text[:MAX_SERVED_BY_BYTES].split(","))
    models = (served_model(*map(unquote, fields[:3])) for fields in entries if len(fields) >= 3)
    return tuple(islice(models, MAX_SERVED_MODELS))


def served_model(model: str, version: str, digest: str = "") -> ServedModel:
    """Make an entry from what another server said, which may be of any length and content."""
    model, version, digest = (
        printable(field[:_MAX_FIELD_CHARS]) for field in (model, version, digest)
    )
    return model, version, digest
