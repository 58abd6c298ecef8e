import itertools
import random
import subprocess

import pytest

from clearspan.replay.errors import ReplayError
from clearspan.repository.config import defaults
from clearspan.repository.config.json_form import config_to_json
from clearspan.repository.config.pbtxt.parser import parse
from clearspan.repository.config.pbtxt.tokens import decode
from clearspan.repository.gpus import NO_GPUS
from clearspan.tune.config_files import ConfigFile, unified_diff, with_knobs, write_configs
from clearspan.tune.knobs import KnobPlan
from clearspan.tune.pipeline import tunable_model
from harness.needs import program

HEAD = 'backend: "onnxruntime"\n'
SIZES = ["max_batch_size: 8\n", "max_batch_size:0x8; # max_batch_size: 9\n"]
BATCHERS = [
    "",
    "dynamic_batching {}\n",
    "dynamic_batching: < preferred_batch_size: 2 preferred_batch_size: 4 >,",
    "dynamic_batching {\n\tpreferred_batch_size: [ 2,\n 4 ] # }\n"
    "\tmax_queue_delay_microseconds: 5\n}\n",
]
GROUPS = [
    "",
    "instance_group []\n",
    "instance_group [ { kind: KIND_CPU } ]\n",
    "instance_group [\n  {\n    count: 3\n  },\n  { count: 5 }\n]\n",
    "instance_group { passive: true }\ninstance_group {\n # none\n}\n",
]
PARAMETERS = [
    "# no end of line",
    "parameters: { key: 'intra_op_thread_count' value: { string_value: '1' '2' } }\n",
    'parameters [{ key: "a" value { string_value: "# count: 1 }" } }]',
]


def model_in(text):
    parsed = parse(decode(text.encode()))
    assert not parsed.faults, text
    defaults.fill_defaults(parsed.config, "m", NO_GPUS)
    return tunable_model(config_to_json(parsed.config))


def edited(text, **values):
    model = model_in(text)
    return with_knobs(text, model, KnobPlan.of({"m": model.knobs}).changed("m", **values)["m"])


def test_any_edit_of_any_layout_reads_back_as_asked():
    rng = random.Random(0)
    for parts in itertools.product(SIZES, BATCHERS, GROUPS, PARAMETERS):
        text = rng.choice(["", "\ufeff"]) + HEAD + "".join(parts)
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        model = model_in(text)
        values = {"instances": 7, "max_batch_size": 16, "threads": 3}
        values["dynamic_batching"] = rng.random() < 0.7
        if values["dynamic_batching"]:
            values |= {"queue_delay_us": rng.choice([0, 9]), "preferred_batch_size": (3,)}
        wanted = KnobPlan.of({"m": model.knobs}).changed("m", **values)["m"]

        result = with_knobs(text, model, wanted)

        assert model_in(result).knobs == wanted, result
        assert with_knobs(text, model, model.knobs) == text
        assert result[0] == text[0]
        assert "\r" not in text or "\n" not in result.replace("\r\n", "")


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("max_batch_size:  8 # why\n", {"max_batch_size": 32}, "max_batch_size:  32 # why\n"),
        ("# a", {"instances": 4}, "# a\ninstance_group { count: 4 }\n"),
        (
            "instance_group [{kind: KIND_CPU}]",
            {"instances": 4},
            "instance_group [{kind: KIND_CPU count: 4 }]",
        ),
        (
            "dynamic_batching {\n\tpreserve_ordering: true # keep\n}\n",
            {"queue_delay_us": 5},
            "dynamic_batching {\n\tpreserve_ordering: true # keep\n"
            "\tmax_queue_delay_microseconds: 5\n}\n",
        ),
        ("# a\n  dynamic_batching {\n}\n# b\n", {"dynamic_batching": False}, "# a\n# b\n"),
        ("dynamic_batching { } # b\n", {"dynamic_batching": False}, "# b\n"),
        (
            "sequence_batching { oldest { max_queue_delay_microseconds: 9 } }",
            {"queue_delay_us": 0},
            "sequence_batching { oldest { max_queue_delay_microseconds: 0 } }",
        ),
    ],
)
def test_an_edit_touches_only_its_field(before, values, after):
    assert edited(before, **values) == after


def test_a_batcher_that_auto_complete_added_is_kept_when_the_batch_size_is_written():
    model = model_in("max_batch_size: 4 dynamic_batching {}")
    knobs = KnobPlan.of({"m": model.knobs}).changed("m", max_batch_size=32)["m"]

    assert with_knobs("", model, knobs) == "max_batch_size: 32\ndynamic_batching { }\n"


@pytest.mark.parametrize("tool", [("git", "apply"), ("patch", "-p1", "--binary")])
@pytest.mark.parametrize(
    "data",
    [None, b"", b"a\n", b"# \x0c no end", b"\xef\xbb\xbf# a\r\n\tb\r\n", b"# caf\xe9\n"],
)
def test_patch_and_git_take_the_diff(tmp_path, tool, data):
    path = tmp_path / "my models/m/config.pbtxt"
    path.parent.mkdir(parents=True)
    if data is not None:
        path.write_bytes(data)
    file = ConfigFile.read(path)
    text = file.text + ("\r\n" if "\r" in file.text else "\n") + "count: 2"
    diff = unified_diff({file: text}, tmp_path).encode(errors="surrogateescape")

    subprocess.run([program(tool[0]), *tool[1:]], cwd=tmp_path, input=diff, check=True)

    assert path.read_bytes() == file.encode(text)


def test_writing_keeps_links_modes_and_encodings(tmp_path):
    target, link = tmp_path / "target", tmp_path / "config.pbtxt"
    target.write_bytes("a".encode("utf-16"))
    target.chmod(0o640)
    link.symlink_to(target)
    file = ConfigFile.read(link)

    write_configs({file: file.text + "b"})

    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == ("ab".encode("utf-16"), 0o640)


def test_nothing_is_written_if_one_file_has_changed(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("old")
    texts = {ConfigFile.read(path): "new" for path in (first, second)}
    second.write_text("theirs")

    with pytest.raises(ReplayError, match="second changed while tune ran"):
        write_configs(texts)

    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {
        "first": "old",
        "second": "theirs",
    }
