from clearspan.tune.knobs import Knobs, TunableModel
from clearspan.tune.moves import SearchSpace, batching_pays, bottleneck, propose
from clearspan.tune.rig import Measurement, ModelActivity

SATURATED = {"time_share": 1, "busy_share": 1, "execution_ns": 1e7}


def measured(**models):
    return Measurement(100, models={name: ModelActivity(**each) for name, each in models.items()})


def proposals(measurement, *models):
    space = SearchSpace({model.name: model for model in models}, 32, cores=4, max_instances=8)
    return propose(space, space.original, measurement)


def moves(model, **activity):
    return [move.values for (move,) in proposals(measured(m=SATURATED | activity), model)]


def test_a_caller_that_waits_is_not_the_bottleneck_but_gets_instances():
    measurement = measured(
        caller=SATURATED | {"time_share": 0.95, "callee_share": 0.9},
        callee=SATURATED | {"time_share": 0.05, "busy_share": 0.9},
    )
    models = (TunableModel(name, Knobs(max_batch_size=32)) for name in ("caller", "callee"))

    assert bottleneck(measurement) == "callee"
    assert dict(proposals(measurement, *models)[0]) == {
        "caller": {"instances": 8},
        "callee": {"dynamic_batching": True, "max_batch_size": 32},
    }


def test_nothing_is_proposed_when_no_model_is_busy():
    measurement = measured(m={"time_share": 1, "busy_share": 0.2, "execution_ns": 1e5})

    assert bottleneck(measurement) == ""
    assert proposals(measurement, TunableModel("m", Knobs(max_batch_size=8))) == []


def test_a_model_with_sequences_gets_slots_and_never_a_dynamic_batcher():
    found = moves(TunableModel("m", Knobs(max_batch_size=2), has_sequences=True), busy_share=0.1)

    assert found[0]["max_batch_size"] == 32
    assert not any("dynamic_batching" in values for values in found)


def test_a_batcher_with_priorities_is_never_removed():
    knobs = Knobs(2, True, 8)

    plain, ruled = (
        moves(TunableModel("m", knobs, needs_batcher=needs), batch_rows=8)
        for needs in (False, True)
    )

    assert any(values.get("dynamic_batching") is False for values in plain)
    assert not any("dynamic_batching" in values for values in ruled)


def test_instances_of_a_library_share_the_cores_out():
    found = moves(TunableModel("m", Knobs(threads=1), thread_parameter="threads"), cpu_share=1)

    assert {"instances": 4, "threads": 1} in found
    assert {"instances": 1, "threads": 4} in found
    assert {"instances": 2, "threads": 2} in found


def test_the_servers_own_division_of_the_cores_is_not_proposed_as_a_change():
    found = moves(TunableModel("m", Knobs(instances=2), thread_parameter="threads"), cpu_share=1)

    assert {"instances": 4, "threads": 0} in found
    assert {values.get("threads", 0) for values in found} == {0, 1}


def test_batches_are_sized_for_the_rows_that_clients_send():
    found = moves(TunableModel("m", Knobs(max_batch_size=8)), call_rows=8, batch_rows=8)

    assert found[0] == {"dynamic_batching": True, "max_batch_size": 256}
    assert {"dynamic_batching": True, "max_batch_size": 8} not in found


def test_batching_pays_only_if_a_row_gets_cheaper():
    alone = measured(m={"batch_rows": 1, "execution_ns": 10})

    assert batching_pays("m", [alone]) is None
    assert batching_pays("m", [alone, measured(m={"batch_rows": 8, "execution_ns": 20})]) is True
    assert batching_pays("m", [alone, measured(m={"batch_rows": 8, "execution_ns": 79})]) is False


def test_a_long_queue_delay_is_the_bottleneck_though_a_window_misses_one_batch_in_three():
    assert bottleneck(measured(m={"time_share": 1, "busy_share": 0.02, "queue_share": 0.6})) == "m"
