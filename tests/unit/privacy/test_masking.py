"""What --redact leaves of text that a model or a library wrote."""

import traceback

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from clearspan.privacy.masking import mask_output, mask_text
from clearspan.privacy.redaction import redact_finding
from clearspan_engines.findings.catalogue.lifecycles import EXECUTE_RAISED, MODEL_ERROR

SECRET = "Zq7"
# These are the characters that could make a value look like the text around it.
VALUES = st.lists(
    st.sampled_from([SECRET, "\n", " ", "    ", ": ", "'", '"', "`", "(", "ValueError", "| ", "^"]),
    max_size=8,
).map(lambda parts: "".join(parts) + SECRET)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("no account for jane", "<redacted>"),
        ("could not convert string to float: 'x'", "could not convert string to float: <redacted>"),
        ("division by zero", "division by zero"),
        ("no good (caused by KeyError: 'x')", "<redacted> (caused by KeyError: <redacted>)"),
        (
            "index 7 is out of bounds for axis 0 with size 4",
            "<redacted> is out of bounds for axis 0 with size 4",
        ),
    ],
)
def test_only_stock_phrases_are_kept(text, kept):
    assert mask_text(text) == kept


def traceback_of(value):
    try:
        try:
            raise ExceptionGroup(value, [KeyError(value), ValueError(value)])
        except ExceptionGroup as group:
            raise RuntimeError(value) from group
    except RuntimeError as error:
        error.add_note(value)
        return "".join(traceback.format_exception(error))


PASTED = f"""Traceback (most recent call last):
  File "/home/{SECRET}/app.py", line 3, in {SECRET}
    password = "{SECRET}"
{SECRET}Error: {SECRET}"""


@given(VALUES)
@example(PASTED)
def test_a_traceback_keeps_its_frames_and_loses_its_values(value):
    masked = mask_output(traceback_of(value))

    assert SECRET not in masked
    assert "in traceback_of\n    raise RuntimeError(value) from group" in masked


@given(VALUES)
def test_a_finding_keeps_our_words_and_loses_its_values(value):
    raised = EXECUTE_RAISED(
        f"model `m` raised KeyError: {value}",
        "hint",
        model="m",
        exception="KeyError",
        root_cause=value,
    )
    refused = MODEL_ERROR(f"model `m` answered with an error: {value}", "hint", model="m")
    refused = replace(refused, verbatim=value)

    assert SECRET not in repr([redact_finding(raised), redact_finding(refused)])
    assert redact_finding(raised).message.startswith("model `m` raised KeyError: ")
    assert redact_finding(refused).message.startswith("model `m` answered with an error: ")
