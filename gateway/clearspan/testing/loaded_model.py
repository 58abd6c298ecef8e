"""What a test does with a model that `load_model` has loaded."""

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, overload

from clearspan_engines.findings.catalogue import AREAS
from clearspan_engines.findings.catalogue.waste import SEQUENCE_SLOTS_FULL
from clearspan_engines.findings.finding import Finding, name_list

from ..repository.config.json_form import config_to_json
from .arrays import Inputs, Outputs
from .errors import FindingError
from .finding_log import distinct
from .session import LogLine, ModelSession
from .waiting import DEFAULT_TIMEOUT_SECS

RequestParameters = Mapping[str, bool | int | float | str]
_REFUSALS = {code.name for code in (*AREAS["Requests and limits"], SEQUENCE_SLOTS_FULL)}


class LoadedModel:
    """A Python model that runs in this process. Any thread may use it.

    `timeout` is how many seconds to wait for each response, or None to wait for ever. The time
    that a debugger is stopped for does not count.
    """

    def __init__(self, session: ModelSession) -> None:
        self._session = session
        self._sequence_ids = itertools.count(1)
        self.name: str = session.model.name
        self.version: str = session.model.version

    def __repr__(self) -> str:
        return f"<model {self.name!r}, version {self.version}>"

    @property
    def config(self) -> dict[str, Any]:
        """The config that `initialize` was given: with defaults, and after auto-complete."""
        return config_to_json(self._session.model.config)

    @property
    def logs(self) -> list[LogLine]:
        """The lines that the model has given to `pb_utils.Logger`. Each is a str with a `level`."""
        self._session.catch_up()
        return self._session.logs.copy()

    @property
    def findings(self) -> list[Finding]:
        """Every finding so far, whether it was raised or allowed."""
        self._session.catch_up()
        return self._session.findings.seen.copy()

    def infer(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | None = None,
        request_id: str = "",
        timeout: float | None = DEFAULT_TIMEOUT_SECS,
    ) -> Outputs:
        """Send one request, and return its outputs by name. Raises FindingError."""
        __tracebackhide__ = True
        session = self._session
        self.check()
        request = session.new_request(inputs, outputs, parameters, request_id)
        (result,) = session.infer_batch([request], timeout)
        if isinstance(result, FindingError):
            raise result
        self.check()
        return result

    @overload
    def infer_batch(
        self,
        requests: Sequence[Inputs],
        *,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | Sequence[RequestParameters | None] | None = None,
        timeout: float | None = ...,
        return_errors: Literal[False] = False,
    ) -> list[Outputs]: ...

    @overload
    def infer_batch(
        self,
        requests: Sequence[Inputs],
        *,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | Sequence[RequestParameters | None] | None = None,
        timeout: float | None = ...,
        return_errors: Literal[True],
    ) -> list[Outputs | FindingError]: ...

    def infer_batch(
        self,
        requests: Sequence[Inputs],
        *,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | Sequence[RequestParameters | None] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT_SECS,
        return_errors: bool = False,
    ) -> Sequence[Outputs | FindingError]:
        """Give several requests to one call of `execute`, and return the outputs of each.

        `parameters` is for all of them, or is a list with an entry for each. If some have findings,
        this raises a FindingError whose `results` has every request's outcome. With
        `return_errors`, it returns that list.
        """
        __tracebackhide__ = True
        if isinstance(requests, Mapping):
            raise TypeError("`infer_batch` takes a list, with a dict of inputs for each request")
        if parameters is None or isinstance(parameters, Mapping):
            parameters = [parameters] * len(requests)
        if len(parameters) != len(requests):
            raise ValueError(f"there are {len(parameters)} parameters for {len(requests)} requests")
        session = self._session
        self.check()
        pending = [
            session.new_request(inputs, outputs, each, "")
            for inputs, each in zip(requests, parameters, strict=True)
        ]
        results = session.infer_batch(pending, timeout)
        failed = [result for result in results if isinstance(result, FindingError)]
        if failed and not return_errors:
            error = FindingError(distinct(finding for each in failed for finding in each.findings))
            error.results = results
            raise error.with_traceback(failed[0].__traceback__)
        self.check()
        return results

    def stream(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | None = None,
        request_id: str = "",
        timeout: float | None = DEFAULT_TIMEOUT_SECS,
    ) -> Generator[Outputs, None, None]:
        """Send one request now, and return its responses as they come.

        The request is cancelled if the generator is closed or dropped early, as by a `break`.
        """
        __tracebackhide__ = True
        session = self._session
        self.check()
        responses = session.stream(
            session.new_request(inputs, outputs, parameters, request_id), timeout
        )
        next(responses)
        return responses

    @contextmanager
    def sequence(self, id: int | str | None = None) -> Iterator["ModelSequence"]:
        """Open a sequence. If it has had no request with `end=True`, leaving the block drops it."""
        id = next(self._sequence_ids) if id is None else id
        try:
            yield ModelSequence(self, id)
        finally:
            self._session.gateway.post(partial(self._session.model.abandon_sequence, id))

    def check(self) -> None:
        """Raise FindingError for the findings that no call has raised yet. Leaving does this."""
        __tracebackhide__ = True
        self._session.raise_late_findings()

    def is_ready(self) -> bool:
        """Return what the model's `is_ready` says, or True if it has none."""
        return self._session.gateway.runtime.is_ready()

    def metric(self, name: str, /, **labels: str) -> float:
        """Return the sum of a custom metric's series that have these labels.

        A histogram has NAME_count, NAME_sum and NAME_bucket. Raises KeyError if nothing matches.
        """
        self._session.catch_up()
        samples = [
            (family.name + sample.suffix, sample)
            for family in self._session.gateway.metrics.families()
            for sample in family.samples
        ]
        values = [s.value for n, s in samples if n == name and labels.items() <= s.labels.items()]
        if not values:
            known = name_list(dict.fromkeys(known for known, _ in samples))
            raise KeyError(
                f"no series of `{name}` has the labels {labels}; the metrics are {known}"
            )
        return sum(values)


class ModelSequence:
    """The requests of one sequence. The first starts it, and one with `end=True` ends it."""

    def __init__(self, model: LoadedModel, id: int | str) -> None:
        self.id = id
        self._model = model
        self._has_started = False

    def infer(
        self,
        inputs: Inputs,
        *,
        end: bool = False,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | None = None,
        request_id: str = "",
        timeout: float | None = DEFAULT_TIMEOUT_SECS,
    ) -> Outputs:
        """Send the sequence's next request, as `LoadedModel.infer` does."""
        __tracebackhide__ = True
        with self._next(parameters, end) as marked:
            return self._model.infer(
                inputs, outputs=outputs, parameters=marked, request_id=request_id, timeout=timeout
            )

    def stream(
        self,
        inputs: Inputs,
        *,
        end: bool = False,
        outputs: Sequence[str] | None = None,
        parameters: RequestParameters | None = None,
        request_id: str = "",
        timeout: float | None = DEFAULT_TIMEOUT_SECS,
    ) -> Generator[Outputs, None, None]:
        """Send the sequence's next request, as `LoadedModel.stream` does."""
        __tracebackhide__ = True
        with self._next(parameters, end) as marked:
            return self._model.stream(
                inputs, outputs=outputs, parameters=marked, request_id=request_id, timeout=timeout
            )

    @contextmanager
    def _next(self, parameters: RequestParameters | None, end: bool) -> Iterator[RequestParameters]:
        __tracebackhide__ = True
        controls = {"sequence_id": self.id, "sequence_start": not self._has_started}
        try:
            yield {**controls, "sequence_end": end, **(parameters or {})}
        except FindingError as error:
            # A first request that was refused has started nothing.
            self._has_started |= error.code not in _REFUSALS
            raise
        self._has_started = True
