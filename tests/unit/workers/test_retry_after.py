"""A refusal during a load or a restart says when to try again."""

from base64 import b64decode

import grpc
import pytest

from clearspan.frontends.errors import ErrorFormat, error_headers
from clearspan.frontends.kserve_grpc import status
from clearspan.models.remote.errors import read_failure
from clearspan.repository.registry import ModelEntry
from clearspan.workers.retry_after import load_remaining_secs, with_retry_after
from clearspan_engines.findings.catalogue.lifecycles import MODEL_ERROR
from clearspan_engines.findings.catalogue.requests import MODEL_UNAVAILABLE, OVERLOADED, QUEUE_FULL
from clearspan_engines.findings.catalogue.workers import LOAD_FAILED, WORKER_HUNG
from clearspan_engines.findings.finding import Fault
from clearspan_engines.protocol.frames import Unfit

CANNOT_LOAD = LOAD_FAILED("its weights are gone", "")


def retry_after(finding):
    headers = dict(line.split(": ") for line in error_headers(finding).decode().splitlines())
    return int(headers["retry-after"]) if "retry-after" in headers else None


@pytest.mark.parametrize(
    ("elapsed", "last_load", "secs"),
    [(0, 0, 1), (10, 40, 30), (-4, 20.5, 25), (50, 40, 5), (30, 0, 15), (0, 900, 60)],
)
def test_it_is_the_rest_of_the_last_load_or_else_grows_with_the_wait(elapsed, last_load, secs):
    refusal = with_retry_after(MODEL_UNAVAILABLE("", ""), load_remaining_secs(elapsed, last_load))

    assert retry_after(refusal) == secs


def test_a_failed_restart_asks_for_its_back_off_and_the_last_load(gateway):
    (worker,) = gateway.load("m")
    gateway.model("m").statistics.load_secs = 20
    gateway.load_errors["m"] = CANNOT_LOAD
    worker.crash()
    assert retry_after(gateway.send("m", 1).error) == 21

    gateway.loop.advance(16)  # The seventh attempt failed at 15.75 s, and the next is 10 s later.
    assert retry_after(gateway.send("m", 1).error) == 30
    gateway.loop.advance(6)
    assert retry_after(gateway.send("m", 1).error) == 24


@pytest.mark.parametrize(("instances", "secs"), [(1, 20), (2, 1)])
def test_a_call_lost_with_its_worker_waits_for_the_restart_unless_another_serves(
    gateway, instances, secs
):
    workers = gateway.load("m", instances=instances)
    gateway.model("m").statistics.load_secs = 20
    caller = gateway.send("m", 1)
    (busy,) = [worker for worker in workers if worker.batches]
    busy.begin()

    busy.say(Unfit(WORKER_HUNG("it hung", "")))

    assert retry_after(caller.error) == secs


def test_a_model_that_loads_again_asks_for_its_last_load_time(gateway):
    gateway.load("m")
    model, entry = gateway.model("m"), gateway.registry.entries["m"]
    model.statistics.load_secs = 900
    entry.serve([model])
    gateway.unload("m")
    entry.loading = 1

    with pytest.raises(Fault) as refusal:
        gateway.model("m")

    assert retry_after(refusal.value.finding) == 60


def test_a_gateway_passes_on_its_nodes_estimate():
    refusal = with_retry_after(MODEL_UNAVAILABLE("it is still loading", ""), 42)
    details = dict(status.failure(refusal, None, ErrorFormat()))[b"grpc-status-details-bin"]
    trailers = grpc.aio.Metadata(("grpc-status-details-bin", b64decode(details + b"==")))
    error = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), trailers)

    assert retry_after(read_failure(error, "m", "m", endpoint="node:8001").finding) == 42


def test_only_a_refusal_that_passes_by_itself_has_the_header(gateway):
    gateway.registry.entries["broken"] = ModelEntry("broken", failure=CANNOT_LOAD)
    with pytest.raises(Fault) as broken:
        gateway.model("broken")
    lasting = [broken.value.finding, MODEL_ERROR("", "").with_status("UNAVAILABLE")]

    assert [retry_after(code("", "")) for code in (OVERLOADED, QUEUE_FULL)] == [1, 1]
    assert [retry_after(finding) for finding in lasting] == [None, None]
