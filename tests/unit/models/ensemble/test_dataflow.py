"""The actions that each event gives, for one request to an ensemble."""

import pytest

from clearspan.models.ensemble.dataflow import Dataflow, PauseStep, StepTask
from clearspan.models.ensemble.graph import Node
from clearspan.models.ensemble.plan import Plan
from clearspan_engines.protocol.frames import Response
from clearspan_engines.protocol.tensors import Tensor
from harness.fake_process import numbers, tensors
from harness.scripted_model import signature

END = ("end", {})


class Flow:
    """Drives a Dataflow whose input is `a`, and returns its actions as plain values.

    A step such as "fan: a => b" reads `a` and streams `b`. With "->" it answers once. A call of a
    step is named by the step and its lineage, as in "square.0".
    """

    def __init__(self, *steps, outputs, requested=(), max_inflight=0, inputs=None):
        nodes = [_node(position, text) for position, text in enumerate(steps)]
        plan = Plan(signature("ensemble", "a", outputs), nodes, max_inflight, requested)
        self._dataflow = Dataflow(plan, tensors(a=1) if inputs is None else inputs)
        self._tasks = {}
        self.first_actions = self._plain(self._dataflow.start())

    def send(self, name, **values):
        return self.respond(name, Response(0, tensors(**values), None, False))

    def finish(self, name, **values):
        return self.respond(name, Response(0, tensors(**values) or None))

    def respond(self, name, response):
        return self._plain(self._dataflow.step_responded(self._tasks[name], response))

    def pause(self, paused):
        return self._plain(self._dataflow.caller_paused(paused))

    def _plain(self, actions):
        plain = []
        for action in actions:
            if isinstance(action, StepTask):
                assert self._tasks.setdefault(_name(action), action) is action, "it ran twice"
                plain.append((_name(action), numbers(action.inputs)))
            elif isinstance(action, PauseStep):
                plain.append(("pause" if action.paused else "resume", _name(action.task)))
            else:
                plain.append(("end" if action.final else "respond", numbers(action.outputs)))
        return plain


def _node(position, text):
    name, wiring = text.split(":")
    reads, writes = (side.split() for side in wiring.replace("=>", "->").split("->"))
    model = signature(name, reads, writes, decoupled="=>" in wiring)
    return Node(position, model, "", {n: n for n in reads}, {n: n for n in writes})


def _name(task):
    return ".".join([task.step.node.signature.model, *map(str, task.lineage)])


def test_independent_steps_start_together_and_a_join_waits_for_both():
    flow = Flow("join: b c -> d", "left: a -> b", "right: a -> c", outputs="d")

    assert flow.first_actions == [("left", {"a": 1}), ("right", {"a": 1})]
    assert flow.finish("right", c=3) == []
    assert flow.finish("left", b=2) == [("join", {"b": 2, "c": 3})]
    assert flow.finish("join", d=4) == [("end", {"d": 4})]


def test_a_step_that_no_requested_output_needs_does_not_run():
    flow = Flow("left: a -> b", "right: a => c", outputs="bc", requested=("b",))

    assert flow.first_actions == [("left", {"a": 1})]
    assert flow.finish("left", b=2) == [("end", {"b": 2})]


def test_an_absent_tensor_is_passed_on_as_absent_and_nothing_waits_for_it():
    flow = Flow("first: a -> b c", "second: b c -> d", outputs="cd", inputs=[])

    assert flow.first_actions == [("first", {})]
    assert flow.finish("first", b=2) == [("second", {"b": 2})]
    assert flow.finish("second", d=4) == [("end", {"d": 4})]


def test_a_tensor_from_outside_a_stream_joins_each_response_even_if_it_comes_late():
    flow = Flow("fan: a => b", "slow: a -> c", "join: a b c -> d", outputs="d")

    assert flow.send("fan", b=10) == []
    assert flow.finish("slow", c=3) == [("join.0", {"a": 1, "b": 10, "c": 3})]
    assert flow.send("fan", b=11) == [("join.1", {"a": 1, "b": 11, "c": 3})]


def test_in_nested_streams_a_step_gets_the_tensors_of_its_own_lineage():
    flow = Flow("outer: a => b", "inner: b => c", "join: b c -> d", outputs="d")
    flow.send("outer", b=10)
    flow.send("outer", b=20)

    assert flow.send("inner.1", c=21) == [("join.1.0", {"b": 20, "c": 21})]
    assert flow.send("inner.0", c=11) == [("join.0.0", {"b": 10, "c": 11})]
    assert flow.finish("join.1.0", d=2) == []
    assert flow.finish("join.0.0", d=1) == [("respond", {"d": 1})]
    assert flow.finish("inner.0") == [("respond", {"d": 2})]


def test_responses_leave_in_the_producers_order_and_the_last_carries_the_end():
    flow = Flow("fan: a => b", "square: b -> c", outputs="c")
    flow.send("fan", b=2)
    flow.finish("fan", b=3)

    assert flow.finish("square.1", c=9) == []
    assert flow.finish("square.0", c=4) == [("respond", {"c": 4}), ("end", {"c": 9})]


def test_an_output_from_outside_a_stream_is_awaited_and_repeated_in_each_response():
    flow = Flow("fan: a => b", "slow: a -> c", outputs="bc")

    assert flow.send("fan", b=10) == []
    assert flow.finish("slow", c=3) == [("respond", {"b": 10, "c": 3})]
    assert flow.finish("fan", b=11) == [("end", {"b": 11, "c": 3})]


def test_independent_streams_are_paired_by_index_for_as_long_as_either_lasts():
    flow = Flow("long: a => b", "short: a => c", outputs="bc")

    assert flow.send("long", b=10) == flow.send("long", b=11) == []
    assert flow.send("short", c=20) == [("respond", {"b": 10, "c": 20})]
    assert flow.finish("short") == [("respond", {"b": 11})]
    assert flow.finish("long") == [END]


@pytest.mark.parametrize("outputs", [None, []])
def test_a_stream_that_only_ends_runs_no_later_step(outputs):
    flow = Flow("fan: a => b", "square: b -> c", outputs="c")

    assert flow.respond("fan", Response(0, outputs)) == [END]


def test_past_max_inflight_requests_the_producer_is_paused_until_a_response_leaves():
    flow = Flow("fan: a => b", "square: b -> c", outputs="c", max_inflight=2)
    flow.send("fan", b=1)
    flow.send("fan", b=2)

    assert flow.send("fan", b=3) == [("pause", "fan")]
    assert flow.finish("square.1", c=4) == []
    assert flow.finish("square.0", c=1) == [
        ("square.2", {"b": 3}),
        ("resume", "fan"),
        ("respond", {"c": 1}),
        ("respond", {"c": 4}),
    ]


def test_responses_that_were_held_back_still_run_after_their_stream_has_ended():
    flow = Flow("fan: a => b", "square: b -> c", outputs="c", max_inflight=1)
    flow.send("fan", b=1)

    assert flow.finish("fan", b=2) == []
    assert flow.finish("square.0", c=1) == [("square.1", {"b": 2}), ("respond", {"c": 1})]
    assert flow.finish("square.1", c=4) == [("end", {"c": 4})]


def test_a_producer_is_paused_while_later_steps_hold_16_mib_of_its_responses():
    flow = Flow("fan: a => b", "square: b -> c", outputs="c")
    large = Tensor("b", "INT32", (4 << 20,), bytes(16 << 20))
    flow.respond("fan", Response(0, [large], None, False))

    assert flow.send("fan", b=2) == [("pause", "fan")]
    assert ("resume", "fan") in flow.finish("square.0", c=0)


def test_the_callers_pause_reaches_every_stream_including_those_that_begin_later():
    flow = Flow("outer: a => b", "inner: b => c", "plain: a -> d", outputs="cd")

    assert flow.pause(True) == [("pause", "outer")]
    assert flow.send("outer", b=1) == [("inner.0", {"b": 1}), ("pause", "inner.0")]
    assert flow.pause(False) == [("resume", "outer"), ("resume", "inner.0")]


def test_the_caller_cannot_resume_a_stream_that_is_paused_for_being_too_far_ahead():
    flow = Flow("fan: a => b", "square: b -> c", outputs="c", max_inflight=1)
    flow.send("fan", b=1)
    flow.send("fan", b=2)

    assert flow.pause(True) == flow.pause(False) == []
