"""A gRPC error's message carries its hint, within the limits that clients rely on."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from clearspan.frontends.errors import ErrorFormat, grpc_text
from clearspan.transport.grpc.hints import without_hint
from clearspan_engines.findings.catalogue.lifecycles import EXECUTE_RAISED, MODEL_ERROR

RECORD = SimpleNamespace(span_id="abc", trace_id="def")


def message(finding, is_plain=False):
    return ErrorFormat(is_plain).grpc_message(finding, RECORD, is_trailer=True)


def test_the_hint_comes_between_the_place_and_the_id():
    finding = EXECUTE_RAISED("it broke", "mend it", where="m/model.py:3")

    assert message(finding) == "it broke [m/model.py:3]; hint: mend it (clearspan why abc)"
    assert ErrorFormat().text(finding, RECORD) == "it broke [m/model.py:3] (clearspan why abc)"


@pytest.mark.parametrize("cause", ["short", "long " * 900, "日本語" * 900])
@pytest.mark.parametrize("hint", ["mend it", "mend it " * 400, "mend it" + "é%" * 900])
def test_neither_cause_nor_hint_crowds_out_the_other(cause, hint):
    text = message(EXECUTE_RAISED(cause, hint))

    assert text.startswith(cause[:30]) and "; hint: mend it" in text
    assert text.endswith(" (clearspan why abc)") and len(grpc_text(text)) <= 1024
    assert "mend" not in without_hint(text.removesuffix(" (clearspan why abc)"), hint)


def test_a_plain_error_has_a_masked_hint_and_no_id():
    finding = EXECUTE_RAISED("it broke", "look in /srv/models/m")

    assert message(finding, is_plain=True) == "it broke; hint: look in <path>"


def test_a_hint_never_pushes_a_plain_error_past_the_size_that_keeps_its_details():
    assert message(EXECUTE_RAISED("x" * 1000, "mend it " * 20), is_plain=True) == "x" * 1000


def test_a_models_own_error_gets_no_hint():
    finding = replace(MODEL_ERROR("model `m` answered: {}", "see the line"), verbatim="{}")

    assert message(finding, is_plain=True) == "{}"
    assert "hint" not in message(finding)


def test_a_message_that_only_resembles_a_hint_is_left_whole():
    assert without_hint("SQL failed; hint: add an index", "fix that line").endswith("an index")
