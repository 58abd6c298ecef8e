"""The list of models that a node gives its gateway."""

from hypothesis import given, settings
from hypothesis import strategies as st

from clearspan.tracing.records import Record, Step
from clearspan.tracing.relay import (
    MAX_SERVED_MODELS,
    format_served_by,
    models_run,
    parse_served_by,
)


def step(model, *children, **fields):
    return Step(0, model, "1", f"#{model}", 0, (), [], children=list(children), **fields)


def names(root):
    record = Record("span", "trace", "grpc", "route", root.model, 0, 0, [root])
    return [model for model, _, _ in models_run(record)]


def test_each_model_is_listed_once_and_outermost_first():
    far = step("remote", served_by=(("far", "7", ""),))
    root = step("top", step("inner", step("deep"), step("deep")), far, step("inner"))

    assert names(root) == ["top", "inner", "remote", "far", "deep"]


def test_the_order_in_which_parallel_steps_began_does_not_matter():
    assert names(step("top", step("a"), step("b"))) == names(step("top", step("b"), step("a")))


def test_the_list_is_bounded():
    listed = names(step("top", *(step(f"m{number}") for number in range(100))))

    assert (len(listed), listed[0]) == (MAX_SERVED_MODELS, "top")


FIELD = st.text("aé/,% 🙂", max_size=12)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(FIELD, FIELD, FIELD), max_size=4), st.integers(-1, 2048))
def test_the_trailer_holds_the_first_models_whole(models, room):
    trailer = format_served_by(models, room)
    parsed = list(parse_served_by(trailer.decode("ascii")))

    assert len(trailer) <= max(0, room)
    assert parsed == (models if room > 1800 else models[: len(parsed)])


def test_a_strange_trailer_gives_what_can_be_read_of_it():
    assert parse_served_by("junk,a%1B/1/d/later,,b/2") == ((r"a\x1b", "1", "d"),)
