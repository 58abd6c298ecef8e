"""A side that is a private server, which is started anew when a case crashes or hangs a worker.

Left to recover by itself, it would fail the cases that follow, and wait ever longer to restart.
"""

import http.client
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from clearspan_engines.findings.catalogue.requests import UNKNOWN_MODEL
from clearspan_engines.findings.catalogue.workers import WORKER_CRASHED

from ..readers.base import ReadError
from ..replay.capture_source import read_capture
from ..replay.private_server import only_models, private_server
from ..replay.resend import ReplaySender
from ..replay.traffic import Case
from ..storage.captures import Capture
from ..tracing.schema import Document
from .folders import ModelFolders, staged
from .outcomes import Outcome
from .sides import SendOptions, Side

_MAX_FATAL_CASES = 5
# A private server keeps the inputs of every step, from which a difference's first step is found.
_CAPTURE_FLAGS = ("--capture=all", "--capture-calls=64", "--max-capture-output-bytes=1")


class PrivateSide(Side):
    """A private server, which loads further models of its repository when they are called."""

    def __init__(
        self, label: str, repository: Path, flags: Sequence[str], options: SendOptions
    ) -> None:
        self._repository, self._flags, self._options = repository, flags, options
        self._running = ExitStack()
        # This has, by its ID, each case that is not sent again, and what it got.
        self._fatal: dict[int, tuple[Case, list[Outcome]]] = {}
        super().__init__(label, self._start(), options.concurrency)

    def close(self) -> None:
        self._running.close()

    def run(self, cases: Sequence[Case], other: Side) -> list[list[Outcome]]:
        safe = [case for case in cases if id(case) not in self._fatal]
        ran = dict(zip(map(id, safe), self._send(safe, other), strict=True))
        failed = [case for case in safe if any(outcome.error for outcome in ran[id(case)])]
        if failed and self._restart_if_broken([ran[id(case)] for case in failed]):
            fatal = failed if len(safe) == 1 else self._isolate(failed, other, ran)
            self._fatal |= {id(case): (case, ran[id(case)]) for case in fatal}
            self.is_given_up = len(self._fatal) >= _MAX_FATAL_CASES
        return [ran.get(id(case)) or self._fatal[id(case)][1] for case in cases]

    def capture_of(self, outcome: Outcome) -> Capture | None:
        with suppress(ReadError):
            return read_capture(self._reader, self._reader.trace(outcome.trace_id)["span_id"])
        return None

    def findings(self) -> list[Document]:
        return list(self._reader.get("findings")["findings"])

    def _isolate(
        self, failed: list[Case], other: Side, ran: dict[int, list[Outcome]]
    ) -> list[Case]:
        """Send cases alone, to tell the fatal ones from those beside them, and update `ran`."""
        fatal: list[Case] = []
        alone = {}
        for case in failed:
            if len(fatal) < _MAX_FATAL_CASES:
                (alone[id(case)],) = self._send([case], other)
                if not self._restart_if_broken([alone[id(case)]]):
                    continue
            fatal.append(case)
        if not fatal:  # The fault needs a batch.
            return failed
        ran |= alone
        return fatal

    def _restart_if_broken(self, ran: list[list[Outcome]]) -> bool:
        is_hung = any(outcome.timed_out for outcomes in ran for outcome in outcomes)
        if not (is_hung or self._findings(WORKER_CRASHED.name)):
            return False
        self.close()
        self._sender = self._start()
        return True

    def _start(self) -> ReplaySender:
        server = self._running.enter_context(private_server(self._repository, self._flags))
        self._address, self._reader = server.http_address, server.reader()
        self._asked_to_load: set[str] = set()
        return ReplaySender(server.url, lambda: server.grpc_address, "", self._options.timeout_secs)

    def _send(self, cases: Sequence[Case], other: Side) -> list[list[Outcome]]:
        outcomes = super()._send(cases, other)
        return self._send(cases, other) if self._load_missing_models() else outcomes

    def _load_missing_models(self) -> bool:
        """Load the models that were called in vain, since no capture showed them."""
        missing = {
            finding["context"]["model"]
            for finding in self._findings(UNKNOWN_MODEL.name)
            if "requested" not in finding["context"]
        } - self._asked_to_load
        for name in missing:
            # If the load fails, the next call of that model fails too, and says why.
            with closing(http.client.HTTPConnection(self._address)) as connection:
                connection.request("POST", quote(f"/v2/repository/models/{name}/load"))
                connection.getresponse()
            self._metadata.cache_clear()
        self._asked_to_load |= missing
        return bool(missing)

    def _findings(self, code: str) -> list[Document]:
        findings = self._reader.get("findings", code=code)["findings"]
        return [finding for finding in findings if finding["code"] == code]


@contextmanager
def private_side(
    folders: ModelFolders, pipeline: Sequence[str], options: SendOptions
) -> Iterator[Side]:
    models = [name for name in pipeline if name in folders.directories]
    flags = [*only_models(models), *_CAPTURE_FLAGS, *options.server_flags]
    with (
        staged(folders) as repository,
        closing(PrivateSide(folders.label, repository, flags, options)) as side,
    ):
        yield side
