"""Plain functions answer a loaded model's calls to other models."""

import itertools
import threading

import pytest

from clearspan.testing import FindingError, load_model
from harness.model_folders import answering

FORWARD = answering("call('other', x).exec()")
COLLECT = answering(
    "reply([out(r)[0] for r in call('other', x).exec(decoupled=True) if r.output_tensors()])"
)


def double(inputs):
    return {"OUT": 2 * inputs["IN"], "UNREQUESTED": ["text"]}


async def double_later(inputs):
    return double(inputs)


def each(inputs):
    for number in inputs["IN"]:
        yield {"OUT": number[None]}


async def each_later(inputs):
    for response in each(inputs):
        yield response


def refuse(inputs):
    raise ValueError("out of stock")


@pytest.mark.parametrize(
    ("methods", "function", "expected"),
    [
        (FORWARD, double, [2, 4]),
        (FORWARD, double_later, [2, 4]),
        (COLLECT, double, [2]),
        (COLLECT, each, [1, 2]),
        (COLLECT, each_later, [1, 2]),
    ],
    ids=["plain", "async", "plain as a stream", "generator", "async generator"],
)
def test_each_kind_of_function_stands_in(write, methods, function, expected):
    with load_model(write(methods), models={"other": function}) as model:
        assert model.infer({"IN": [1, 2]})["OUT"].tolist() == expected


@pytest.mark.parametrize(
    ("models", "explanation"),
    [
        ({"other": refuse}, r"raised ValueError: out of stock(.|\n)*in refuse"),
        ({"other": lambda _: pytest.fail("not this")}, "not this"),
        ({"other": lambda _: None}, "expected a dict"),
        ({"other": lambda _: {"out": [1]}}, "asked for `OUT`, but gave `out`"),
        ({"other": each}, "decoupled=True"),
        ({"others": double}, r"has no stand-in(.|\n)*there is one for `others`"),
    ],
)
def test_a_failed_call_is_explained(write, models, explanation):
    with load_model(write(FORWARD), models=models) as model:
        with pytest.raises(FindingError, match=explanation) as caught:
            model.infer({"IN": [1, 2]})
        assert len(caught.value.findings) == 1


def expect_five(inputs):
    assert inputs["IN"][0] == 5, "not five"


@pytest.mark.parametrize("stand_in", [expect_five, lambda _: pytest.fail("not five")])
def test_a_stand_ins_assertion_fails_the_test_even_if_the_model_copes(write, stand_in):
    handles = write(answering("reply([call('other', x).exec().has_error()])"))

    with (
        load_model(handles, models={"other": stand_in}) as model,
        pytest.raises(FindingError, match="not five"),
    ):
        model.infer({"IN": [0]})


def test_a_model_may_handle_a_calls_error_but_not_ignore_it(write):
    handles = write(answering("reply([call('other', x).exec().has_error()])"))
    ignores = write(answering("call('other', x).exec() and reply(x)"), name="n")

    with load_model(handles, models={"other": refuse}) as model:
        assert model.infer({"IN": [0]})["OUT"].tolist() == [1]
    for folder, models, code in [
        (ignores, {"other": refuse}, "bls_error_ignored"),
        (handles, {}, "unknown_model"),
    ]:
        with load_model(folder, models=models) as model, pytest.raises(FindingError, match=code):
            model.infer({"IN": [0]})


def test_async_calls_run_side_by_side(write):
    methods = """
        async def execute(self, requests):
            calls = [call("other", [n]).async_exec() for n in read(requests[0])]
            return [reply([out(response)[0] for response in await asyncio.gather(*calls)])]
    """
    barrier = threading.Barrier(3, timeout=20)

    def meet(inputs):
        barrier.wait()
        return double(inputs)

    with load_model(write(methods), models={"other": meet}) as model:
        assert model.infer({"IN": [1, 2, 3]})["OUT"].tolist() == [2, 4, 6]


def test_an_endless_stream_is_closed_when_the_model_cancels_it(write):
    methods = """
        def execute(self, requests):
            responses = call("other", [0]).exec(decoupled=True)
            first = next(responses)
            responses.cancel()
            return [first]
    """
    closed = threading.Event()

    def endless(inputs):
        try:
            yield from itertools.repeat({"OUT": inputs["IN"]})
        finally:
            closed.set()

    with load_model(write(methods), models={"other": endless}) as model:
        assert model.infer({"IN": [1]})["OUT"].tolist() == [0]
        assert closed.wait(20)


def test_another_loaded_model_stands_in_and_keeps_the_blame(write):
    inner = write(answering("reply([6 // int(x[0])])"), name="other")

    with load_model(inner) as other, load_model(write(FORWARD), models={"other": other.infer}) as m:
        assert m.infer({"IN": [2]})["OUT"].tolist() == [3]
        with pytest.raises(FindingError, match=r"other/1/model\.py"):
            m.infer({"IN": [0]})


def test_only_the_model_and_its_stand_ins_are_ready(write):
    folder = write(answering("reply([pb_utils.is_model_ready(name) for name in 'mab'])"))

    with load_model(folder, models={"a": double}) as model:
        assert model.infer({"IN": [0]})["OUT"].tolist() == [1, 1, 0]
