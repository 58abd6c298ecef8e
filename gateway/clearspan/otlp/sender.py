"""The process that sends records as OTLP. For each batch on stdin, it writes a line to stdout."""

import json
import logging
import os
import re
import sys
from functools import cached_property
from importlib import import_module
from typing import Any

from msgspec import Raw, msgpack
from opentelemetry.sdk.trace.export import SpanExportResult

from ..tracing.records import Record
from .encoder import Encoder

_split = msgpack.Decoder(list[Raw]).decode
_decode = msgpack.Decoder(tuple[Record, dict[str, str]]).decode
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


class _Complaints(logging.Handler):
    """An exporter says why it failed only in its log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.first = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or record.getMessage()


class _Sender:
    def __init__(self, protocol: str, url_scheme: str, max_spans: str, timeout_secs: str) -> None:
        self._protocol = protocol
        self._url_scheme = url_scheme
        self._max_spans = int(max_spans)
        self._timeout_secs = float(timeout_secs)
        self._complaints = _Complaints()
        logging.getLogger().addHandler(self._complaints)

    def send(self, batch: bytes) -> tuple[str, int]:
        (encoder, exporter), limit = self._sdk, self._max_spans
        spans, skipped = [], 0
        for parcel in _split(batch):
            try:
                spans += encoder.spans(*_decode(parcel))
            except Exception:  # one record must not cost the others their export
                skipped += 1
        self._complaints.first = ""  # one about a malformed header would quote its secret
        for start in range(0, len(spans), limit):
            if exporter.export(spans[start : start + limit]) is not SpanExportResult.SUCCESS:
                return self._complaints.first or "the collector refused them", 0
        return "", skipped

    @cached_property
    def _sdk(self) -> tuple[Encoder, Any]:
        """Made for the first batch, so that a bad variable comes back as that batch's problem."""
        encoder = Encoder(self._url_scheme)
        transport = self._protocol.removesuffix("/protobuf")
        module: Any = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
        if not hasattr(module, "encode_spans"):
            raise ImportError(f"{module.__name__} is too new; install constraints.txt's version")
        # The exporter is wanted for its settings, TLS and retries, but takes no other encoder.
        module.encode_spans = encoder.request
        return encoder, module.OTLPSpanExporter(timeout=self._timeout_secs)


def main() -> None:
    os.nice(10)  # serving comes first
    sender = _Sender(*sys.argv[1:])
    replies, sys.stdout = sys.stdout, sys.stderr
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        try:
            problem, skipped = sender.send(sys.stdin.buffer.read(size))
        except Exception as error:  # such as a certificate file that is missing
            problem, skipped = f"{type(error).__name__}: {error}", 0
        print(json.dumps([_URL_PASSWORD.sub("", problem), skipped]), file=replies, flush=True)


if __name__ == "__main__":
    main()
