"""Serves a whole repository for a test, in a child process on free loopback ports.

The server counts every finding by its cause. Those of a request made through `infer` or `stream`
are raised by that call. `check` raises whatever else has been counted: the findings of the loads,
of requests from the test's own client, and of work that outlived its request.
"""

import http.client
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from clearspan_engines.findings.finding import Fault, Finding
from clearspan_engines.protocol.frames import Options, Parameters
from clearspan_engines.protocol.signature import TensorSpec
from clearspan_engines.protocol.tensors import Tensor

from ..frontends.inference import read_options
from ..readers.base import ReadError
from ..render.outline import finding_of
from ..replay.errors import ModelsFailedError, ReplayError
from ..replay.outgoing import OutgoingCall
from ..replay.private_server import PrivateServer, only_models, private_server
from ..replay.resend import ReplaySender
from ..tracing.schema import Document
from .arrays import Inputs, Outputs, to_tensors
from .errors import FindingError
from .finding_log import FindingLog, distinct

# These depend on the machine or on the pace of the requests, so they would fail tests at random.
_ENVIRONMENTAL_CODES = frozenset(
    {
        "arena_growth",
        "batch_delay_wasted",
        "batches_split_by_shape",
        "cpu_fallback",
        "cpu_oversubscribed",
        "gpu_missing",
        "large_json_tensor",
        "slow_first_request",
    }
)
# A long wait is a hang, but the first request to a large model can take minutes.
_TIMEOUT_SECS = 300.0


class ServedRepository:
    """A running server. `http_address` and `grpc_address` are `host:port`, as tritonclient takes.

    `url` is the HTTP address with its scheme, and `token` opens the debug API.
    """

    def __init__(self, server: PrivateServer, fails: Callable[[Finding], bool]) -> None:
        self.url = server.url
        self.http_address = server.http_address
        self.grpc_address = server.grpc_address
        self.metrics_address = server.metrics_address
        self.token = server.debug_token
        self._reader = server.reader()
        self._sender = ReplaySender(server.url, lambda: server.grpc_address, "", _TIMEOUT_SECS)
        self._server, self._fails = server, fails
        # This counts the findings that have been raised or let pass, so that none is raised twice.
        self._handled: Counter[tuple[str, ...]] = Counter()

    def infer(
        self,
        model: str,
        inputs: Inputs,
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str = "",
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> Outputs:
        """Send one request over HTTP, and return its outputs. Raises FindingError."""
        __tracebackhide__ = True
        options = _options(request_id, parameters, sequence_id, sequence_start, sequence_end)
        responses = self._send(model, version, inputs, outputs, options, streams=False)
        return responses[0] if responses else Outputs()

    def stream(
        self,
        model: str,
        inputs: Inputs,
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        parameters: Parameters | None = None,
        request_id: str = "",
        sequence_id: int | str = 0,
        sequence_start: bool = False,
        sequence_end: bool = False,
    ) -> list[Outputs]:
        """Send one request over gRPC, and return all its responses. Raises FindingError."""
        __tracebackhide__ = True
        options = _options(request_id, parameters, sequence_id, sequence_start, sequence_end)
        return self._send(model, version, inputs, outputs, options, streams=True)

    def findings(self) -> list[Finding]:
        """List the latest finding of each cause so far, newest first, allowed ones included."""
        return [finding_of(entry) for entry in self._counted()]

    def check(self) -> None:
        """Raise FindingError for the findings that no call has raised yet. Leaving does this."""
        __tracebackhide__ = True
        unhandled, seen = [], Counter[tuple[str, ...]]()
        # The oldest come first, since those are the ones that earlier calls have handled.
        for entry in reversed(self._counted()):
            finding = finding_of(entry)
            group = _group_of(finding)
            seen[group] += entry["count"]
            if seen[group] > self._handled[group] and self._fails_test(finding):
                unhandled.append(finding)
        self._handled |= seen
        if unhandled:
            raise FindingError(distinct(unhandled))

    def log(self) -> str:
        """Return the server's log so far, as JSON lines. It has what the models printed."""
        return self._server.log_file.read_text(errors="replace")

    def _send(
        self,
        model: str,
        version: int | str | None,
        inputs: Inputs,
        outputs: Sequence[str] | None,
        options: Options,
        *,
        streams: bool,
    ) -> list[Outputs]:
        __tracebackhide__ = True
        responses: list[list[Tensor]] = []
        version = "" if version is None else str(version)
        with self._explaining_a_lost_server():
            declared = self._declared_inputs(model, version)
        tensors = to_tensors(inputs, declared)
        names = tuple(_words(outputs or ()))
        call = OutgoingCall(model, version, tensors, names, options, streams, responses.append)
        with self._explaining_a_lost_server():
            self._sender.send([call])
            trace = self._reader.trace(call.trace_id)
        findings = [finding_of(document) for document in trace["findings"]]
        self._handled.update(map(_group_of, findings))
        # A failed request has no outputs to return, so it raises even if its code is allowed.
        failing = [f for f in findings if self._fails_test(f) or f.code == trace["code"]]
        if failing:
            raise FindingError(failing)
        if call.error:
            raise RuntimeError(f"The request to `{model}` failed: {call.error}")
        return [Outputs(response) for response in responses]

    def _fails_test(self, finding: Finding) -> bool:
        is_environmental = finding.severity == "warning" and finding.code in _ENVIRONMENTAL_CODES
        return self._fails(finding) and not is_environmental

    def _declared_inputs(self, model: str, version: str) -> dict[str, TensorSpec]:
        """Return the types for a test's plain values. If the model is not there, it has none."""
        path = quote(f"/v2/models/{model}" + (f"/versions/{version}" if version else ""))
        with closing(http.client.HTTPConnection(self.http_address, timeout=30)) as connection:
            connection.request("GET", path)
            declared = json.load(connection.getresponse()).get("inputs", ())
        specs = (
            TensorSpec(each["name"], each["datatype"], tuple(each["shape"])) for each in declared
        )
        return {spec.name: spec for spec in specs}

    def _counted(self) -> list[Document]:
        with self._explaining_a_lost_server():
            entries: list[Document] = self._reader.get("findings", local="true")["findings"]
        return entries

    @contextmanager
    def _explaining_a_lost_server(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ReadError, ReplayError) as error:
            if not self._server.log_file.exists():
                raise RuntimeError("the server has stopped; use it inside its block") from None
            last_lines = "\n".join(self.log().splitlines()[-5:])
            raise RuntimeError(f"{error}\nThe server's log ends:\n{last_lines}") from None


@contextmanager
def serve_repository(
    directory: str | os.PathLike[str],
    *,
    models: Iterable[str] | None = None,
    flags: Sequence[str] = (),
    allow: Iterable[str] = (),
) -> Iterator[ServedRepository]:
    """Serve a model repository until the block ends. Raises FindingError.

    `models` names the models to load, and by default all are. An ensemble brings its steps.
    `flags` are further flags of `clearspan serve`. `allow` has the codes of the findings that
    should not fail the test.
    """
    __tracebackhide__ = True
    repository = Path(directory).expanduser()
    if not repository.is_dir():
        raise FileNotFoundError(f"There is no model repository at {repository.absolute()}.")
    fails = FindingLog(allow).fails
    arguments = [*([] if models is None else only_models(_words(models))), *_words(flags)]
    with ExitStack() as stack:
        server = _start(stack, repository, arguments, fails)
        served = ServedRepository(server, fails)
        served.check()
        try:
            yield served
        except Exception as error:
            # The test has failed already, but a finding of the server may well be the reason.
            try:
                served.check()
            except (FindingError, RuntimeError) as late:
                error.add_note(f"\nThe server also reported:\n{late}")
            raise
        served.check()


def _start(
    stack: ExitStack, repository: Path, flags: list[str], fails: Callable[[Finding], bool]
) -> PrivateServer:
    __tracebackhide__ = True
    try:
        return stack.enter_context(private_server(repository, flags))
    except ModelsFailedError as error:
        failures = list(filter(fails, error.findings))
    except ReplayError as error:
        raise ValueError(str(error)) from None
    if failures:
        raise FindingError(distinct(failures))
    # The test allows these models to fail, so it gets a server without them.
    return _start(stack, repository, [*flags, "--exit-on-error=false"], fails)


def _options(
    request_id: str, parameters: Parameters | None, id: int | str, starts: bool, ends: bool
) -> Options:
    """Read the reserved parameters, such as `priority`, as the server would."""
    __tracebackhide__ = True
    controls = {"sequence_id": id, "sequence_start": bool(starts), "sequence_end": bool(ends)}
    try:
        return read_options(request_id, {**controls, **(parameters or {})})
    except Fault as fault:
        raise FindingError([fault.finding]) from None


def _words(given: Iterable[str]) -> list[str]:
    """Take a lone string as one word, and not as its letters."""
    return [given] if isinstance(given, str) else list(map(str, given))


def _group_of(finding: Finding) -> tuple[str, ...]:
    """Return the part of a finding's key that the server keeps even when it merges causes."""
    facts = (finding.context.get(name, "") for name in ("model", "version", "where"))
    return (finding.code, *map(str, facts))
