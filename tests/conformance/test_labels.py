"""Whose labels the classification extension gives an ensemble's output."""

import pytest

from harness import NUMBERS, Model, ensemble, inp, ints, out, param, step


def labelled(config_of, labels):
    output = out("OUT", "INT32", [-1], 'label_filename: "labels.txt"')
    model = config_of(inp("IN", "INT32", [-1]) + output)
    model.files["labels.txt"] = labels
    return model


def classifier(name, labels):
    return labelled(lambda tensors: Model(name, "scale.py", tensors + param("factor", 1)), labels)


THEN_FRUIT = (
    step("sizes", {"IN": "IN"}, {"OUT": "middle"}),
    step("fruit", {"IN": "middle"}, {"OUT": "OUT"}),
)
MODELS = [
    classifier("sizes", "small\nlarge\n"),
    classifier("fruit", "plum\nfig\n"),
    ensemble("chain", NUMBERS, *THEN_FRUIT),
    ensemble("nested", NUMBERS, step("chain", {"IN": "IN"}, {"OUT": "OUT"})),
    labelled(lambda tensors: ensemble("own", tensors, *THEN_FRUIT), "no\nyes\n"),
]


@pytest.mark.parametrize(("model", "label"), [("chain", "fig"), ("nested", "fig"), ("own", "yes")])
def test_an_output_has_its_own_labels_or_else_those_of_its_step(client, model, label):
    wanted = client.api.InferRequestedOutput("OUT", class_count=1)

    (entry,) = client.infer(model, {"IN": ints([1, 7])}, [wanted])["OUT"]

    assert entry.decode() == f"7:1:{label}"
