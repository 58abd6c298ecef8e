"""What the capture of a running request counts and records."""

from types import SimpleNamespace

from clearspan.mute_rules import MuteRule
from clearspan.storage.pending_capture import CapturePolicy, PendingCapture


def running_call(gateway):
    gateway.load("m")
    calls = []
    gateway.model("m").capture_recorder = SimpleNamespace(
        submitted=calls.append, responded=lambda call, response: None
    )
    gateway.send("m", 4)
    return calls[0]


def test_parameters_count_against_the_memory_limit(gateway):
    call = running_call(gateway)
    call.options.parameters = {"prompt": "x" * 100_000, "seed": 1}
    pending = PendingCapture(call, None, CapturePolicy("failures"))

    pending.measure()

    assert 100_000 < pending.size < 110_000


def test_a_capture_has_the_codes_that_the_server_muted_for_its_models(gateway):
    rules = MuteRule("nan_output", "m"), MuteRule("stall"), MuteRule("training_mode", "other")

    pending = PendingCapture(running_call(gateway), None, CapturePolicy("all", mutes=rules))

    assert pending.capture().muted == ["nan_output", "stall"]
