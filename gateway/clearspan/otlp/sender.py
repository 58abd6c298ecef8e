"""The child process that converts records to spans, and sends them to the collector.

It reads batches of `QueuedTrace` from stdin, each with its length in front. It answers each batch
with one or more lines of `ExportProgress` on stdout, of which the last is marked as final.
"""

import os
import re
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from msgspec import Raw, json, msgpack
from opentelemetry.sdk.trace import ReadableSpan

from .client import CollectorClient, ExportError
from .export_spans import RecordConverter
from .messages import ExportProgress, QueuedTrace

_split = msgpack.Decoder(list[Raw]).decode
_decode = msgpack.Decoder(QueuedTrace).decode
# Errors may quote a URL with its password, and `requests` quotes a header that it will not send.
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=in header value): .*")
_MAX_QUOTED_CHARS = 500


class SpanSender:
    """Sends a batch of traces in requests of at most `max_spans`, and tracks what arrived."""

    def __init__(self, protocol: str, url_scheme: str, max_spans: str, timeout_secs: str) -> None:
        self._protocol = protocol
        self._url_scheme = url_scheme
        self._max_spans = int(max_spans)
        self._timeout_secs = float(timeout_secs)

    def send(self, batch: bytes) -> Iterator[ExportProgress]:
        """Yield the progress after each request to the collector, and once more at the end."""
        progress = ExportProgress()
        try:
            yield from self._send(_split(batch), progress)
        except Exception as error:  # For example, a certificate file may be missing.
            kind = "" if isinstance(error, ExportError) else f"{type(error).__name__}: "
            progress.failure = _SECRETS.sub("", f"{kind}{error}")
        progress.is_final = True
        yield progress

    def _send(self, traces: list[Raw], progress: ExportProgress) -> Iterator[ExportProgress]:
        converter, client = self._converter, self._client
        spans: list[ReadableSpan] = []
        owners: list[int] = []  # For each span, this has the position of its trace in the batch.
        unencodable, rejected = set[int](), set[int]()
        for position, raw in enumerate(traces):
            try:
                unsent = _unsent_spans(_decode(raw), converter)
            except Exception:  # One record must not cost the others their export.
                unencodable.add(position)
            else:
                spans += unsent
                owners += [position] * len(unsent)
        # With no spans there is still one round, which counts the traces as finished.
        for start in range(0, len(spans) or 1, self._max_spans):
            end = min(start + self._max_spans, len(spans))
            if spans and (outcome := client.export(spans[start:end])).ListFields():
                # The collector does not say which spans it rejected, so the last ones are blamed.
                rejected.update(owners[max(start, end - outcome.rejected_spans) : end])
                progress.partial_success = (
                    f"it rejected {outcome.rejected_spans} of {end - start} spans, and said: "
                    f"{outcome.error_message[:_MAX_QUOTED_CHARS] or 'nothing'}"
                )
            progress.finished = finished = owners[end] if end < len(spans) else len(traces)
            progress.unencodable = sum(position < finished for position in unencodable)
            progress.rejected = sum(position < finished for position in rejected)
            partly_sent = spans[bisect_left(owners, finished) : end]
            progress.delivered_span_ids = [span.context.span_id for span in partly_sent]
            yield progress

    # These two are made for the first batch, so that a bad variable becomes that batch's failure.
    @cached_property
    def _converter(self) -> RecordConverter:
        return RecordConverter(self._url_scheme)

    @cached_property
    def _client(self) -> CollectorClient:
        # Each transport's library takes memory, so only the one in use is imported.
        if self._protocol == "grpc":
            from .grpc_client import GrpcCollectorClient

            return GrpcCollectorClient(self._timeout_secs)
        from .http_client import HttpCollectorClient

        return HttpCollectorClient(self._timeout_secs)


def _unsent_spans(trace: QueuedTrace, converter: RecordConverter) -> list[ReadableSpan]:
    delivered = set(trace.delivered_span_ids)
    spans = converter.convert(trace.record, trace.mates)
    return [span for span in spans if span.context.span_id not in delivered]


def main() -> None:
    os.nice(10)  # Serving requests comes first.
    sender = SpanSender(*sys.argv[1:])
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        for progress in sender.send(sys.stdin.buffer.read(size)):
            replies.write(json.encode(progress) + b"\n")
            replies.flush()


if __name__ == "__main__":
    main()
