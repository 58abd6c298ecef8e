"""A profile's event names the model's hottest line, and stays small."""

import msgspec

from clearspan_engines.worker.loaded_source import remember_source
from clearspan_engines.worker.places import Places
from clearspan_engines.worker.profile import Profile, StackFrame, Times

PLACES = Places("/srv/m", "models/m")


def own(line):
    return StackFrame("/srv/m/1/model.py", line, "TritonPythonModel.execute", True)


def library(line, function="forward"):
    return StackFrame("/opt/env/lib/python3.11/site-packages/torch/nn.py", line, function, False)


def facts_of(*samples):
    profile = Profile(0)
    for stack, wall_ns, cpu_ns in samples:
        profile.add([(stack, Times(wall_ns, cpu_ns))])
    event = profile.event(PLACES)
    return event and event.attributes


def test_a_line_counts_all_that_it_called():
    facts = facts_of(((own(5),), 40, 0), ((own(7), library(1)), 30, 30), ((own(7),), 20, 5))

    assert facts["where"] == "models/m/1/model.py:7"
    assert (facts["where_ns"], facts["where_cpu_ns"], facts["wall_ns"]) == (50, 35, 90)
    assert [stack["frames"] for stack in facts["stacks"]] == [[0], [1, 2], [1]]
    assert facts["frames"][2] == {"file": "torch/nn.py", "line": 1, "function": "forward"}


def test_a_line_is_quoted_only_if_the_text_that_was_loaded_is_certain(tmp_path):
    file = tmp_path / "helper.py"
    file.write_text("on_disk()")

    def quoted():
        return facts_of(((StackFrame(str(file), 1, "f", True),), 10, 0))["frames"][0]["source"]

    assert quoted() == ""
    remember_source(str(file), b"  loaded()\r\n")
    assert quoted() == "loaded()"
    remember_source(str(file), b"loaded_again()")
    assert quoted() == ""


def test_time_outside_the_model_makes_no_event():
    assert facts_of(((), 100, 0)) is None


def test_ever_new_stacks_keep_the_event_small_and_each_lines_time_right():
    below = [tuple(library(n * 24 + depth, "f" * 500) for depth in range(24)) for n in range(3000)]
    facts = facts_of(*(((own(n % 3 + 1), *stack), 10 + n % 3, 0) for n, stack in enumerate(below)))
    lines = [facts["frames"][stack["frames"][0]]["line"] for stack in facts["stacks"]]
    on_line_3 = [s["wall_ns"] for s, line in zip(facts["stacks"], lines, strict=True) if line == 3]

    assert len(msgspec.json.encode(facts)) < 40_000
    assert facts["where_ns"] == sum(on_line_3) == 12_000
    assert facts["wall_ns"] == sum(stack["wall_ns"] for stack in facts["stacks"]) == 33_000


def test_a_name_that_is_not_valid_unicode_can_be_sent():
    facts = facts_of(((own(1), StackFrame("/x/\udcff.py", 1, "\udcff", False)), 10, 0))

    assert b"udcff" in msgspec.msgpack.encode(facts)
