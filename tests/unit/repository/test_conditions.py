"""Ensembles with conditions: each mistake is found once, at its line, and sound ones pass."""

import pytest

from clearspan.models.ensemble import logic
from clearspan.repository.drawing import draw_ensemble
from clearspan.repository.survey import apply_mutes
from harness import DECOUPLED, inp, out, param, step

ENDS = inp("X", "FP32", [4]) + out("Y", "FP32", [4])


def when(**conditions):
    return "".join(param(f"CLEARSPAN_WHEN:{model}", text) for model, text in conditions.items())


def call(model, reads, writes):
    return step(model, {"IN": reads}, {"OUT": writes})


def join(model, left, right):
    return step(model, {"IN": left, "OTHER": right}, {"OUT": "Y"})


EITHER = [call("left", "X", "Y"), call("right", "X", "Y")]


@pytest.fixture
def ensemble(repository):
    """Write an ensemble beside a shelf of models, and return all the repository's findings."""
    given, made = inp("IN", "FP32", [4]), out("OUT", "FP32", [4])
    shelf = dict.fromkeys(("left", "right", "third"), made) | {
        "judge": out("OUT", "BOOL", [1]),
        "judge_rows": out("OUT", "BOOL", [1]) + "max_batch_size: 8",
        "judge_free": out("OUT", "BOOL", [-1]),
        "judge_each": out("OUT", "BOOL", [4]),
        "wide": out("OUT", "FP32", [8]),
        "ints": out("OUT", "INT32", [4]),
        "words": made + DECOUPLED,
        "tokens": made + DECOUPLED,
        "strict": made + inp("OTHER", "FP32", [4]),
        "lenient": made + inp("OTHER", "FP32", [4], "optional: true"),
    }
    for name, config in shelf.items():
        repository.add(name, given + config)
    repository.add("unknown", None, {"1/model.onnx": "weights"})

    def write(parameters, *steps, ends=ENDS, name="e"):
        ends += inp("FLAG", "BOOL", [1]) if "FLAG" in parameters + "".join(steps) else ""
        scheduling = f"ensemble_scheduling {{\n{''.join(steps)}}}"
        repository.add(name, f'platform: "ensemble"\n{ends}{parameters}{scheduling}', {})
        return repository.survey().findings

    return write


@pytest.mark.parametrize(
    ("parameters", "steps"),
    [
        (when(left="FLAG", right="!FLAG"), EITHER),
        (when(left=" FLAG ", right="! FLAG"), EITHER),
        *(
            (when(left="c", right="!c"), [*EITHER, call(judge, "X", "c")])
            for judge in ("judge", "judge_rows", "judge_free", "unknown")
        ),
        (when(left="FLAG"), [call("left", "X", "a"), join("lenient", "X", "a")]),
        (when(left="FLAG"), [call("left", "X", "a"), join("unknown", "X", "a")]),
        (
            when(left="FLAG", right="!FLAG"),
            [call("left", "X", "a"), call("unknown", "a", "Y"), call("right", "X", "Y")],
        ),
        (
            when(judge="FLAG", left="c", right="!c", third="!FLAG"),
            [call("judge", "X", "c"), *EITHER, call("third", "X", "Y")],
        ),
        (
            when(left="FLAG", right="!FLAG"),
            [call("left", "X", "a"), call("left", "a", "Y"), call("right", "X", "Y")],
        ),
        (
            when(words="FLAG", tokens="!FLAG"),
            [call("words", "X", "a"), call("tokens", "X", "a"), join("strict", "a", "X")],
        ),
    ],
)
def test_sound_branches_have_no_finding(ensemble, parameters, steps):
    assert ensemble(parameters, *steps) == []


def test_makers_may_differ_in_a_size_that_their_readers_leave_free(ensemble):
    ends = ENDS.replace(out("Y", "FP32", [4]), out("Y", "FP32", [-1]))
    steps = call("left", "X", "Y"), call("wide", "X", "Y")
    assert ensemble(when(left="FLAG", wide="!FLAG"), *steps, ends=ends) == []


@pytest.mark.parametrize(
    ("parameters", "steps", "code", "line", "words"),
    [
        (when(left="FLAG"), EITHER[:1], "output_unset", '"Y"', ["when `FLAG` is false", "`left`"]),
        (
            when(judge="FLAG", left="c", right="!c"),
            [call("judge", "X", "c"), *EITHER],
            "output_unset",
            '"Y"',
            ["when `FLAG` is false,"],
        ),
        (
            when(judge="FLAG", left="c", third="!FLAG"),
            [call("judge", "X", "c"), EITHER[0], call("third", "X", "Y")],
            "output_unset",
            '"Y"',
            ["when `FLAG` is true and `c` is false,"],
        ),
        (when(lefft="FLAG", right="!FLAG"), EITHER, "ensemble_condition", "lefft", ["WHEN:left`?"]),
        (when(left="FLAG", right="!FLAGG"), EITHER, "ensemble_condition", "FLAGG", ["`FLAG`?"]),
        (when(left="FLAG", right=""), EITHER, "ensemble_condition", "right", ["names no tensor"]),
        (when(left="FLAG == 1"), EITHER, "ensemble_condition", "==", ["`TENSOR` or `!TENSOR`"]),
        (
            when(left="OUT", right="!c"),
            [call("judge", "X", "c"), *EITHER],
            "ensemble_condition",
            "WHEN:left",
            ["write `c`"],
        ),
        (when(left="X"), EITHER, "ensemble_condition", "WHEN:left", ["BOOL", "as FP32 [4]"]),
        (
            when(left="c"),
            [call("judge_each", "X", "c"), EITHER[0]],
            "ensemble_condition",
            "WHEN:left",
            ["one element", "step `judge_each` gives `c` as BOOL [4]"],
        ),
        (
            when(left="c"),
            [EITHER[0], call("judge", "Y", "c")],
            "ensemble_cycle",
            "WHEN:left",
            ["`c` -> the condition of step `left`"],
        ),
        (
            when(judge="c"),
            [EITHER[0], call("judge", "X", "c")],
            "ensemble_cycle",
            "WHEN:judge",
            ["`c` must be known before"],
        ),
        (when(left="FLAG"), EITHER, "ensemble_wiring", '"Y"', ["both run when `FLAG` is true"]),
        (
            when(left="FLAG", right="!c"),
            [call("judge", "X", "c"), *EITHER],
            "ensemble_wiring",
            '"Y"',
            ["two writers", "`FLAG` is true", "`c` is false"],
        ),
        (when(left="FLAG"), [EITHER[0]] * 2, "ensemble_wiring", '"Y"', ["all steps of a model"]),
        (
            when(left="FLAG", ints="!FLAG"),
            [EITHER[0], call("ints", "X", "Y")],
            "dtype_mismatch",
            "output_map",
            ["step `ints` gives `Y` as INT32 [4]", "step `left` gives FP32 [4]"],
        ),
        (
            when(left="FLAG", wide="!FLAG"),
            [call("wide", "X", "Y"), EITHER[0]],
            "shape_mismatch",
            "output_map",
            ["step `wide` gives `Y` as FP32 [8]", "step `left` gives FP32 [4]"],
        ),
        (
            when(left="c"),
            [
                call("words", "X", "a"),
                call("tokens", "X", "b"),
                call("judge", "b", "c"),
                call("left", "a", "d"),
                join("lenient", "X", "d"),
            ],
            "ensemble_streams",
            "input_map",
            ["`words`", "`tokens`"],
        ),
    ],
)
def test_each_mistake_is_reported_once(ensemble, parameters, steps, code, line, words):
    (finding,) = ensemble(parameters, *steps)

    assert finding.code == code and finding.hint
    assert finding.severity == ("warning" if code == "output_unset" else "error")
    assert line in finding.source and finding.context["where"].startswith("models/e/config.pbtxt:")
    for word in words:
        assert word in f"{finding.message} {finding.hint}"


def test_a_step_that_requires_both_branches_never_runs(ensemble):
    steps = call("left", "X", "a"), call("right", "X", "b"), join("strict", "a", "b")

    unset, dead = ensemble(when(left="FLAG", right="!FLAG"), *steps)

    assert "step `strict` of ensemble `e` never runs" in dead.message and "optional" in dead.hint
    assert "`Y` unset on every branch" in unset.message


@pytest.mark.parametrize("key", ["CLEARSPAN_WHEN", "clearspan_when:left", "CLEARSPAN_WHEN_left"])
def test_a_misspelt_parameter_is_not_ignored_in_silence(ensemble, key):
    found = ensemble(param(key, "FLAG"), EITHER[0])
    assert ["CLEARSPAN_WHEN:" in f.hint for f in found if f.code == "setting_ignored"] == [True]


def test_a_condition_in_a_steps_own_config_is_sent_to_the_ensemble(repository):
    (finding,) = repository.read(ENDS + when(m="FLAG")).findings
    assert finding.code == "setting_ignored" and "config of the ensemble" in finding.hint


def test_an_output_that_is_meant_to_be_unset_can_be_muted(repository, ensemble):
    ensemble(when(left="FLAG") + param("CLEARSPAN_MUTE", "output_unset:Y"), EITHER[0])
    apply_mutes(survey := repository.survey())
    assert [finding.severity for finding in survey.findings] == ["info"]


def test_conditions_are_followed_into_a_nested_ensemble(ensemble):
    ensemble(when(left="FLAG"), EITHER[0], name="inner")
    nested = step("inner", {"X": "X", "FLAG": "FLAG"}, {"Y": "Y"})

    def outer(*arguments):
        return [f.message for f in ensemble(*arguments) if f.context["model"] == "e"]

    assert outer(when(right="!FLAG"), nested, EITHER[1]) == []
    assert "both run when `FLAG` is true" in outer(when(right="FLAG"), nested, EITHER[1])[0]
    assert "`Y` unset when `FLAG` is false" in outer("", nested)[0]


def test_many_conditions_are_checked_without_trying_each_combination(repository, ensemble):
    parameters, steps, names = "", [], ["X", *(f"t{n}" for n in range(1, 40)), "Y"]
    for number in range(40):
        steps.append(call("judge", names[number], f"c{number}"))
        for model, sign in ((f"yes{number}", ""), (f"no{number}", "!")):
            repository.add(model, inp("IN", "FP32", [4]) + out("OUT", "FP32", [4]))
            steps.append(call(model, names[number], names[number + 1]))
            parameters += when(**{model: f"{sign}c{number}"})

    assert ensemble(parameters, *steps) == []


def features(repository, count):
    """Make the config of a step `merge` that needs a tensor from each of many two-level choices."""
    ends, parameters, steps = ENDS, "", []
    for number in range(count):
        ends += inp(f"a{number}", "BOOL", [1])
        for kind, condition, made in (("look", "a", "b"), ("use", "b", "t"), ("fill", "!a", "t")):
            output = out("OUT", "BOOL", [1]) if made == "b" else out("OUT", "FP32", [4])
            repository.add(f"{kind}{number}", inp("IN", "FP32", [4]) + output)
            steps.append(call(f"{kind}{number}", "X", f"{made}{number}"))
            parameters += when(**{f"{kind}{number}": f"{condition}{number}"})
    names = {f"t{number}": f"t{number}" for number in range(count)}
    repository.add("merge", "".join(inp(n, "FP32", [4]) for n in names) + out("OUT", "FP32", [4]))
    return ends, parameters, [*steps, step("merge", names, {"OUT": "Y"})]


def test_many_choices_side_by_side_are_checked_alone_and_nested(repository, ensemble):
    ends, parameters, steps = features(repository, 30)
    ensemble(parameters, *steps, ends=ends, name="inner")
    passed = {name: name for name in ("X", *(f"a{number}" for number in range(30)))}

    found = ensemble("", step("inner", passed, {"Y": "Y"}), ends=ends)

    assert sorted((f.context["model"], f.code) for f in found) == [
        ("e", "output_unset"),
        ("inner", "output_unset"),
    ]


def test_conditions_that_are_too_tangled_to_check_are_refused(repository, ensemble, monkeypatch):
    monkeypatch.setattr(logic, "_MAX_CHOICES", 50)
    ends, parameters, steps = features(repository, 10)

    (finding,) = ensemble(parameters, *steps, ends=ends)

    assert (finding.code, finding.severity) == ("ensemble_condition", "error")
    assert "too many ways" in finding.message
    survey = repository.survey()
    assert "  [31] merge" in draw_ensemble(survey.models["e"], survey.steps["e"])


def test_the_drawing_shows_conditions_and_both_makers(repository, ensemble):
    steps = call("judge", "X", "c"), call("words", "X", "a"), call("right", "X", "a")
    ensemble(when(words="c", right="!c"), *steps, call("left", "a", "Y"))
    survey = repository.survey()

    lines = list(draw_ensemble(survey.models["e"], survey.steps["e"]))

    assert "  [2] words  (only if c, from [1] judge; streams)" in lines
    assert "  [3] right  (only if !c, from [1] judge)" in lines
    assert "      <- a (as IN)   FP32 [4]  from [2] words or [3] right" in lines
