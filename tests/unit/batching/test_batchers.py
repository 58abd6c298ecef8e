"""Whatever happens in whatever order, a batcher keeps its promises and loses no request."""

from collections import defaultdict

from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2

from clearspan.batching.controls import Controls
from clearspan.batching.dynamic import DynamicBatcher
from clearspan.batching.policy import BatchPolicy, Take, Waiting, WaitUntil, plan_batch
from clearspan.batching.sequences import SequenceBatcher
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import SEQUENCE_END, SEQUENCE_START
from clearspan_engines.protocol.signature import Signature, TensorSpec

MAX_ROWS = 4
SIGNATURE = Signature("m", "1", {"IN": TensorSpec("IN", "INT8", (-1, -1))}, {}, MAX_ROWS)
HOUR_NS = 3600 * 10**9
small = st.integers(0, 3)


def events(**kinds):
    return st.lists(
        st.one_of(*(st.tuples(st.just(kind), value) for kind, value in kinds.items())),
        min_size=15,
        max_size=60,
    )


def test_a_late_arrival_does_not_extend_the_wait():
    waiting = [Waiting("first", 1, 0, None), Waiting("second", 1, 900, None)]
    policy = BatchPolicy(max_rows=8, max_delay_ns=1000)

    assert plan_batch(waiting, 999, policy) == WaitUntil(1000)
    assert plan_batch(waiting, 1000, policy) == Take(["first", "second"], "delay_elapsed")


@given(
    requests=st.lists(st.tuples(st.integers(1, 8), st.integers(0, 100), small), min_size=1),
    preferred=st.frozensets(st.integers(1, 8)),
    delay_ns=st.integers(0, 200),
    now_ns=st.integers(100, 250),
)
def test_a_plan_is_a_front_of_the_queue_that_fits(requests, preferred, delay_ns, now_ns):
    waiting = [Waiting(index, *request) for index, request in enumerate(requests)]
    policy = BatchPolicy(8, preferred, delay_ns)

    plan = plan_batch(waiting, now_ns, policy)
    if isinstance(plan, WaitUntil):
        assert now_ns < plan.due_ns <= waiting[0].arrived_ns + delay_ns
        plan = plan_batch(waiting, plan.due_ns, policy)

    taken = waiting[: len(plan.calls)]
    assert taken and plan.calls == [request.call for request in taken]
    assert sum(request.rows for request in taken) <= 8
    assert len({request.layout for request in taken}) == 1


@settings(max_examples=200)
@given(
    config=st.builds(
        model_config_pb2.ModelDynamicBatching,
        preferred_batch_size=st.lists(st.integers(1, MAX_ROWS), max_size=2),
        max_queue_delay_microseconds=small,
        priority_levels=st.just(3),
        default_priority_level=st.just(2),
        default_queue_policy=st.builds(
            model_config_pb2.ModelQueuePolicy,
            max_queue_size=small,
            default_timeout_microseconds=small,
            allow_timeout_override=st.booleans(),
            timeout_action=st.sampled_from(["REJECT", "DELAY"]),
        ),
    ),
    script=events(
        add=st.tuples(st.integers(1, MAX_ROWS), st.integers(1, 2), small, small),
        take=st.booleans(),
        cancel=small,
        wait=st.integers(0, 2000),
    ),
)
def test_the_dynamic_batcher_ends_each_request_once(new_call, config, script):
    batcher, now_ns, waiting = DynamicBatcher(SIGNATURE, config), 0, []
    policy = config.default_queue_policy

    def level(call):
        return call.options.priority or 2

    def take(put_back=False):
        for call, finding in batcher.expire(now_ns):
            assert (finding.code, policy.timeout_action) == ("queue_timeout", policy.REJECT)
            assert now_ns - call.step.start_ns >= finding.context["limit"] * 1000 > 0
            waiting.remove(call)
        dispatch = batcher.take(0, now_ns)
        if dispatch is None:
            assert not waiting or now_ns < batcher.next_deadline_ns(now_ns)
            return
        assert sum(call.rows for call in dispatch.calls) <= MAX_ROWS
        assert len({call.inputs[0].shape[1:] for call in dispatch.calls}) == 1
        if policy.timeout_action == policy.REJECT:
            assert dispatch.calls == sorted(waiting, key=level)[: len(dispatch.calls)]
        if put_back:
            batcher.put_back(dispatch.calls)
        for call in () if put_back else dispatch.calls:
            waiting.remove(call)

    for kind, value in script:
        if kind == "add":
            rows, width, priority, timeout_us = value
            call = new_call(now_ns, rows, width, priority=priority, timeout_us=timeout_us)
            is_full = 0 < policy.max_queue_size <= sum(level(c) == level(call) for c in waiting)
            try:
                batcher.add(call, now_ns)
                waiting.append(call)
            except Fault as fault:
                assert fault.finding.code == "queue_full"
            assert is_full == (call not in waiting)
        elif kind == "take":
            take(put_back=value)
        elif kind == "cancel" and value < len(waiting):
            batcher.remove(waiting.pop(value))
        elif kind == "wait":
            now_ns += value
        assert batcher.size == len(waiting) and set(batcher.waiting()) == set(waiting)

    now_ns += HOUR_NS
    for _ in range(len(waiting)):
        take()
    assert waiting == [] and batcher.size == 0


@settings(max_examples=300)
@given(
    strategy=st.sampled_from([{"direct": {}}, {"oldest": {"max_candidate_sequences": 2}}]),
    script=events(
        add=st.tuples(st.integers(1, 3), st.sampled_from([0, 0, 1, 1, 2, 3])),
        open=st.integers(1, 12),
        take=st.integers(0, 1),
        finish=st.integers(0, 1),
        lose=st.integers(0, 1),
        restart=st.integers(0, 1),
        cancel=small,
        wait=st.integers(0, 3000),
    ),
)
def test_a_sequence_runs_in_order_on_one_instance(new_call, strategy, script):
    config = model_config_pb2.ModelSequenceBatching(max_sequence_idle_microseconds=5, **strategy)
    batcher = SequenceBatcher(SIGNATURE, config, 2, Controls(SIGNATURE, config, None))
    now_ns, queues, running, homes = 0, defaultdict(list), {0: [], 1: []}, {}
    down = set()

    def leave(refusals):
        for call, _ in refusals:
            queues[call.options.sequence_id].remove(call)

    def take(instance):
        dispatch = None if running[instance] else batcher.take(instance, now_ns)
        assert dispatch is None or instance not in down
        for call in dispatch.calls if dispatch else ():
            id = call.options.sequence_id
            assert queues[id].pop(0) is call
            assert all(other.options.sequence_id != id for other in running[instance])
            index = next(i for i, r in enumerate(dispatch.requests) if r.options is call.options)
            place = (instance, index if "direct" in strategy else None)
            if call.options.flags & SEQUENCE_START:
                homes[id] = place
            assert homes[id] == place
            if call.options.flags & SEQUENCE_END:
                del homes[id]
            running[instance].append(call)
        assert dispatch is None or len(dispatch.requests) <= MAX_ROWS

    def finish(instance):
        while running[instance]:
            batcher.executed(running[instance].pop(), now_ns, again=False)

    for kind, value in script:
        waiting = [call for queue in queues.values() for call in queue]
        if kind in ("add", "open"):
            id, flags = value if kind == "add" else (value, SEQUENCE_START)
            call = new_call(now_ns, sequence_id=id, flags=flags)
            try:
                batcher.add(call, now_ns)
                queues[id].append(call)
            except Fault:
                assert not flags & SEQUENCE_START
        elif kind == "lose":
            leave(batcher.instance_lost(value))
            down.add(value)
            batcher.avoid(down)
            running[value].clear()
            homes = {id: place for id, place in homes.items() if place[0] != value}
        elif kind == "restart":
            down.discard(value)
            batcher.avoid(down)
        elif kind == "cancel" and value < len(waiting):
            leave([(waiting[value], None), *batcher.remove(waiting[value])])
        elif kind == "wait":
            now_ns += value
            leave(batcher.expire(now_ns))
        elif kind != "cancel":
            {"take": take, "finish": finish}[kind](value)
        assert batcher.size == sum(map(len, queues.values()))

    down.discard(0)  # one instance is enough for all that wait
    batcher.avoid(down)
    for _ in range(batcher.size + 1):
        now_ns += HOUR_NS
        for instance in running:
            finish(instance)
        leave(batcher.expire(now_ns + HOUR_NS))
        for instance in running:
            take(instance)
    assert not any(queues.values())
