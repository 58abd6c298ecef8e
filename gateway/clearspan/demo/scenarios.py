"""The tour's scenarios. Each sends requests, checks what comes back, and reports in one line."""

from collections.abc import Awaitable, Callable
from pathlib import PurePath
from typing import NamedTuple

from .. import wording
from ..tracing.schema import Document
from .client import DemoClient, DemoResult

_BURST_SIZE = 100
_SEARCHES = 40


class ScenarioError(Exception):
    """The server did not do what a scenario is there to show."""


class ScenarioReport(NamedTuple):
    """The line that the tour prints for a scenario, and the request whose ID goes beside it."""

    text: str
    result: DemoResult


Scenario = Callable[[DemoClient], Awaitable[ScenarioReport]]


async def ensemble_over_http(client: DemoClient) -> ScenarioReport:
    text = "what a great day"
    result = await client.http("sentiment", TEXT=text)
    await _expect_values(client, result, ["positive"])
    return ScenarioReport(f'sentiment: "{text}" is {result.values[0]}', result)


async def ensemble_over_grpc(client: DemoClient) -> ScenarioReport:
    text = "good plot but awful acting"
    result = await client.grpc("sentiment", TEXT=text)
    await _expect_values(client, result, ["negative"])
    return ScenarioReport(f'sentiment: "{text}" is {result.values[0]}', result)


async def streamed_words(client: DemoClient) -> ScenarioReport:
    text = "hello dear world"
    (result,) = await client.stream("translator", [{"TEXT": text}])
    await _expect_values(client, result, ["hola", "querido", "mundo"])
    return ScenarioReport(f'translator: "{text}" streams {", ".join(result.values)}', result)


async def burst_of_futures(client: DemoClient) -> ScenarioReport:
    results = await client.stream("translator", [{"TEXT": "hello"}] * _BURST_SIZE)
    futures: set[int] = set()
    for result in results:
        trace = await _expect_values(client, result, ["hola"])
        events = [event for span in trace["spans"] for event in span["events"]]
        futures |= {event["attributes"]["id"] for event in events if event["name"] == "future"}
    _expect(len(futures) >= len(results), f"only {len(futures)} futures were traced")
    text = f"{len(results)} instant requests: {len(futures)} futures traced, no false alarm"
    return ScenarioReport(text, results[-1])


async def dead_task(client: DemoClient) -> ScenarioReport:
    (result,) = await client.stream("translator", [{"TEXT": "hello moon"}])
    context = await _expect_fault(client, result, "future_failed", "translator")
    return ScenarioReport(f"a task died of {context['exception']} at {_place(context)}", result)


async def step_that_did_not_load(client: DemoClient) -> ScenarioReport:
    result = await client.http("digest", TEXT="a great day")
    await _expect_fault(client, result, "model_unavailable", "digest")
    context = await _load_fault(client, "digest", "step_unavailable")
    exception = context["root_message"].rpartition(" raised ")[2]
    _expect(exception in result.errors[0], f"the client was not told of {exception}")
    return ScenarioReport(f"digest is down: {context['failed_model']} raised {exception}", result)


async def response_then_final(client: DemoClient) -> ScenarioReport:
    result = await client.http("moderator", TEXT="free money inside")
    await _expect_values(client, result, ["spam"])
    return ScenarioReport(f'a response, then FINAL: one reply, "{result.values[0]}"', result)


async def error_then_final(client: DemoClient) -> ScenarioReport:
    result = await client.grpc("moderator", TEXT="")
    context = await _expect_fault(client, result, "model_error", "moderator")
    return ScenarioReport(f"an error, then FINAL: one error, from {_place(context)}", result)


async def stream_joined_with_input(client: DemoClient) -> ScenarioReport:
    (result,) = await client.stream("subtitles", [{"SPEAKER": "Ana", "TEXT": "hello friend"}])
    await _expect_values(client, result, ["Ana: hola", "Ana: amigo"])
    lines = ", ".join(f'"{line}"' for line in result.values)
    return ScenarioReport(f"a stream joins an input, and runs: {lines}", result)


async def misspelt_tensor(client: DemoClient) -> ScenarioReport:
    result = await client.grpc("sentiment_draft", TEXT="a great day")
    await _expect_fault(client, result, "model_unavailable", "sentiment_draft")
    context = await _load_fault(client, "sentiment_draft", "ensemble_wiring")
    text = f"nothing writes {context['tensor']}; the near match is {context['near_match']}"
    return ScenarioReport(text, result)


async def empty_tensor(client: DemoClient) -> ScenarioReport:
    result = await client.http("sentiment", TEXT="it arrived on Tuesday")
    context = await _expect_fault(client, result, "byte_size_mismatch", "word_counter")
    text = (
        f"{context['model']} made {context['actual_bytes']} bytes; "
        f"{context['consumer']} needs {context['expected_bytes']}"
    )
    return ScenarioReport(text, result)


async def doubling_stream(client: DemoClient) -> ScenarioReport:
    (result,) = await client.stream(
        "voice", [{"TEXT": "long enough to fill all the memory there is"}]
    )
    ended = await _expect_fault(client, result, "response_too_large", "voice")
    trace = await client.debug(f"traces/{result.span_id}")
    flagged = _context_of(trace["findings"], "runaway_growth")
    text = (
        f"{ended['model']}'s {ended['tensor']}: flagged at response {len(flagged['sizes_bytes'])}, "
        f"cut off at {ended['actual_bytes'] >> 20} MiB"
    )
    return ScenarioReport(text, result)


async def bad_deploy(client: DemoClient) -> ScenarioReport:
    async def search() -> DemoResult:
        result = await client.http("search", TEXT="a great film with an awful end")
        _expect(not result.errors, " ".join(result.errors))
        return result

    # Each version needs enough requests to be judged by. Those of the background traffic count.
    await client.deploys.wait_until_due()
    while client.sent["search"] < _SEARCHES:
        await search()
    await client.deploys.deploy()
    enough = client.sent["search"] + _SEARCHES
    result = await search()
    while client.sent["search"] < enough:
        result = await search()
    causes = (await client.debug("diagnosis?model=search"))["causes"]
    _expect(bool(causes) and causes[0]["kind"] == "deploy", f"no deploy was blamed: {causes}")
    model, context = causes[0]["model"], causes[0]["context"]
    factor = wording.times(context["after_ns"] / context["before_ns"])
    text = f"search: its step {model} takes {factor} as long in version {context['version']}"
    return ScenarioReport(text, result)


CHAPTERS: dict[str, list[Scenario]] = {
    "Healthy traffic": [ensemble_over_http, ensemble_over_grpc, streamed_words],
    "1. An async model loses track of its futures": [burst_of_futures, dead_task],
    "2. An ensemble's step fails to load": [step_that_did_not_load],
    "3. A model sends its answer and the FINAL flag apart": [response_then_final, error_then_final],
    "4. An ensemble's steps do not fit together": [
        stream_joined_with_input,
        misspelt_tensor,
        empty_tensor,
    ],
    "5. A streamed tensor doubles with each response": [doubling_stream],
    "6. A deploy makes a service slow, and nothing fails": [bad_deploy],
}


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ScenarioError(otherwise)


async def _expect_values(client: DemoClient, result: DemoResult, expected: list[str]) -> Document:
    """Check that a request succeeded with these values, and return its trace."""
    _expect(not result.errors, " ".join(result.errors))
    _expect(result.values == expected, f"expected {expected}, but got {result.values}")
    _expect(result.ended, "the stream closed before the request had ended")
    trace = await client.debug(f"traces/{result.span_id}")
    _expect(trace["status"] == "ok", f"its trace is {trace['status']}: {trace['codes']}")
    return trace


async def _expect_fault(client: DemoClient, result: DemoResult, code: str, model: str) -> Document:
    """Check that `code` ended a request and blames `model`, and return that finding's context."""
    _expect(len(result.errors) == 1, f"expected one error, {code}, but got {result.errors}")
    trace = await client.debug(f"traces/{result.span_id}")
    _expect(trace["code"] == code, f"expected {code}, but got: {result.errors[0]}")
    context = _context_of(trace["findings"], code)
    _expect(context["model"] == model, f"{code} blames {context['model']}, and not {model}")
    return context


async def _load_fault(client: DemoClient, model: str, code: str) -> Document:
    """Return the context of a finding from a model's failed load."""
    findings = (await client.debug("findings"))["findings"]
    return _context_of([f for f in findings if f["context"].get("model") == model], code)


def _context_of(findings: list[Document], code: str) -> Document:
    for finding in findings:
        if finding["code"] == code:
            return dict(finding["context"])
    raise ScenarioError(f"the finding {code} was not reported")


def _place(context: Document) -> str:
    """Return a finding's `where`, without the repository's folder."""
    return str(PurePath(*PurePath(context["where"]).parts[1:]))
