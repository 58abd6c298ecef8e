"""The stops of the tour. Each sends requests, checks the answers, and tells them in a line."""

from collections.abc import Awaitable, Callable
from pathlib import PurePath
from typing import NamedTuple

from ..tracing.schema import Document
from .client import Answer, Client

_BURST_SIZE = 100


class Surprise(Exception):
    """The server did not do what a stop is there to show."""


class Sight(NamedTuple):
    text: str
    answer: Answer


Stop = Callable[[Client], Awaitable[Sight]]


async def ensemble_over_http(client: Client) -> Sight:
    text = "what a great day"
    answer = await client.http("sentiment", TEXT=text)
    await _expect_values(client, answer, ["positive"])
    return Sight(f'sentiment: "{text}" is {answer.values[0]}', answer)


async def ensemble_over_grpc(client: Client) -> Sight:
    text = "good plot but awful acting"
    answer = await client.grpc("sentiment", TEXT=text)
    await _expect_values(client, answer, ["negative"])
    return Sight(f'sentiment: "{text}" is {answer.values[0]}', answer)


async def streamed_words(client: Client) -> Sight:
    text = "hello dear world"
    (answer,) = await client.stream("translator", [{"TEXT": text}])
    await _expect_values(client, answer, ["hola", "querido", "mundo"])
    return Sight(f'translator: "{text}" streams {", ".join(answer.values)}', answer)


async def burst_of_futures(client: Client) -> Sight:
    answers = await client.stream("translator", [{"TEXT": "hello"}] * _BURST_SIZE)
    futures: set[int] = set()
    for answer in answers:
        trace = await _expect_values(client, answer, ["hola"])
        events = [event for span in trace["spans"] for event in span["events"]]
        futures |= {event["attributes"]["id"] for event in events if event["name"] == "future"}
    _expect(len(futures) >= len(answers), f"only {len(futures)} futures were traced")
    text = f"{len(answers)} instant requests: {len(futures)} futures traced, no false alarm"
    return Sight(text, answers[-1])


async def dead_task(client: Client) -> Sight:
    (answer,) = await client.stream("translator", [{"TEXT": "hello moon"}])
    facts = await _expect_fault(client, answer, "future_failed", "translator")
    return Sight(f"a task died of {facts['exception']} at {_place(facts)}", answer)


async def step_that_did_not_load(client: Client) -> Sight:
    answer = await client.http("digest", TEXT="a great day")
    await _expect_fault(client, answer, "model_unavailable", "digest")
    facts = await _load_fault(client, "digest", "step_unavailable")
    exception = facts["root_message"].rpartition(" raised ")[2]
    _expect(exception in answer.errors[0], f"the client was not told of {exception}")
    return Sight(f"digest is down: {facts['failed_model']} raised {exception}", answer)


async def response_then_final(client: Client) -> Sight:
    answer = await client.http("moderator", TEXT="free money inside")
    await _expect_values(client, answer, ["spam"])
    return Sight(f'a response, then FINAL: one reply, "{answer.values[0]}"', answer)


async def error_then_final(client: Client) -> Sight:
    answer = await client.grpc("moderator", TEXT="")
    facts = await _expect_fault(client, answer, "model_error", "moderator")
    return Sight(f"an error, then FINAL: one error, from {_place(facts)}", answer)


async def stream_joined_with_input(client: Client) -> Sight:
    (answer,) = await client.stream("subtitles", [{"SPEAKER": "Ana", "TEXT": "hello friend"}])
    await _expect_values(client, answer, ["Ana: hola", "Ana: amigo"])
    lines = ", ".join(f'"{line}"' for line in answer.values)
    return Sight(f"a stream joins an input, and runs: {lines}", answer)


async def misspelt_tensor(client: Client) -> Sight:
    answer = await client.grpc("sentiment_draft", TEXT="a great day")
    await _expect_fault(client, answer, "model_unavailable", "sentiment_draft")
    facts = await _load_fault(client, "sentiment_draft", "ensemble_wiring")
    text = f"nothing writes {facts['tensor']}; the near match is {facts['near_match']}"
    return Sight(text, answer)


async def empty_tensor(client: Client) -> Sight:
    answer = await client.http("sentiment", TEXT="it arrived on Tuesday")
    facts = await _expect_fault(client, answer, "byte_size_mismatch", "word_counter")
    text = (
        f"{facts['model']} made {facts['actual_bytes']} bytes; "
        f"{facts['consumer']} needs {facts['expected_bytes']}"
    )
    return Sight(text, answer)


async def doubling_stream(client: Client) -> Sight:
    (answer,) = await client.stream(
        "voice", [{"TEXT": "long enough to fill all the memory there is"}]
    )
    ended = await _expect_fault(client, answer, "response_too_large", "voice")
    flagged = _facts_of(await client.debug(f"traces/{answer.span_id}"), "runaway_growth")
    text = (
        f"{ended['model']}'s {ended['tensor']}: flagged at response {len(flagged['sizes_bytes'])}, "
        f"cut off at {ended['actual_bytes'] >> 20} MiB"
    )
    return Sight(text, answer)


CHAPTERS: dict[str, list[Stop]] = {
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
}


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Surprise(otherwise)


async def _expect_values(client: Client, answer: Answer, expected: list[str]) -> Document:
    """Returns the request's trace."""
    _expect(not answer.errors, " ".join(answer.errors))
    _expect(answer.values == expected, f"expected {expected}, but got {answer.values}")
    _expect(answer.ended, "the stream closed before the request had ended")
    trace = await client.debug(f"traces/{answer.span_id}")
    _expect(trace["status"] == "ok", f"its trace is {trace['status']}: {trace['codes']}")
    return trace


async def _expect_fault(client: Client, answer: Answer, code: str, model: str) -> Document:
    """Returns the context of the finding that ended the request."""
    _expect(len(answer.errors) == 1, f"expected one error, {code}, but got {answer.errors}")
    trace = await client.debug(f"traces/{answer.span_id}")
    _expect(trace["code"] == code, f"expected {code}, but got: {answer.errors[0]}")
    facts = _facts_of(trace, code)
    _expect(facts["model"] == model, f"{code} blames {facts['model']}, and not {model}")
    return facts


async def _load_fault(client: Client, model: str, code: str) -> Document:
    findings = (await client.debug("findings"))["findings"]
    return _facts_of(
        {"findings": [f for f in findings if f["context"].get("model") == model]}, code
    )


def _facts_of(document: Document, code: str) -> Document:
    for finding in document["findings"]:
        if finding["code"] == code:
            return dict(finding["context"])
    raise Surprise(f"the finding {code} was not reported")


def _place(facts: Document) -> str:
    """`where`, without the repository's folder."""
    return str(PurePath(*PurePath(facts["where"]).parts[1:]))
