"""What a gateway and a node tell each other about a relayed call, in gRPC metadata.

The gateway sends its own name and its client's. A node that was told a gateway's name answers with
a trailer that lists the models it ran, so that the gateway's trace shows a deploy on the node.
A second trailer has the call's tokens, if a language model took part. Metadata must be printable
ASCII, so every name is percent-encoded. Triton ignores all of this.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from urllib.parse import quote, unquote

from msgspec.structs import astuple, replace

from ..text import printable
from .records import Record, ServedModel, TokenTotals
from .token_totals import totals_within

CALLER = "clearspan-caller"
CLIENT = "clearspan-client"
SERVED_BY = "clearspan-served-by"
# A stream's first response has this as a parameter too, since a cancelled call gets no trailers.
# The gateway asks for that with metadata of this name. An older one would pass it to its client.
TOKENS = "clearspan-tokens"
MAX_SERVED_MODELS = 32
MAX_SERVED_BY_BYTES = 2048
_MAX_FIELD_CHARS = 256
# This many digits of nanoseconds make over a day.
_MAX_DIGITS = 14
# The history sums tokens over many calls and days, in 64 bits.
_MAX_TOKENS = 10**9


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


def format_tokens(record: Record) -> str:
    """Write the fields of a request's `TokenTotals` so far, with commas, or "" if it has none.

    The two servers share no clock, so the first token's time is counted from the request's start.
    """
    totals = totals_within(record.steps[0], record.span_id) if record.steps else None
    if totals is None:
        return ""
    after_ns = totals.first_token_ns and max(1, totals.first_token_ns - record.start_ns)
    return ",".join(map(str, astuple(replace(totals, first_token_ns=after_ns))))


def parse_tokens(text: object, sent_ns: int) -> TokenTotals | None:
    """Read a node's count for a call that was sent at `sent_ns`, or return None if it is malformed.

    Later releases may add fields, which are ignored.
    """
    count = len(TokenTotals.__struct_fields__)
    fields = str(text).split(",", count)[:count]
    numbers = [int(f) for f in fields if f.isascii() and f.isdigit() and len(f) <= _MAX_DIGITS]
    if len(numbers) < count:
        return None
    totals = TokenTotals(*numbers)
    is_too_many = max(totals.input_tokens, totals.output_tokens) > _MAX_TOKENS
    if is_too_many or totals.cached_tokens > totals.input_tokens:
        return None
    return replace(totals, first_token_ns=totals.first_token_ns and sent_ns + totals.first_token_ns)


def served_model(model: str, version: str, digest: str = "") -> ServedModel:
    """Make an entry from what another server said, which may be of any length and content."""
    model, version, digest = (
        printable(field[:_MAX_FIELD_CHARS]) for field in (model, version, digest)
    )
    return model, version, digest
