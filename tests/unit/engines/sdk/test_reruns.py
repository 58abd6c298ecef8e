"""A batch that is run again one by one is reported by what the second runs showed."""

from types import SimpleNamespace

import pytest

from clearspan.privacy.redaction import redact_finding
from clearspan_engines.findings.catalogue.lifecycles import EXECUTE_RAISED
from clearspan_engines.sdk import reruns
from harness.fake_worker import FakeWorker

ERROR = EXECUTE_RAISED("model `m` failed in PyTorch with Fail: secret", "", exception="Fail")
CALLS = [SimpleNamespace(id=id) for id in (1, 2, 3)]


@pytest.mark.parametrize(
    ("succeeded", "codes"), [(3, ["batching_failed"]), (2, ["batch_rerun"]), (0, [])]
)
def test_broken_batching_is_told_from_a_bad_request(succeeded, codes):
    worker = FakeWorker()
    reruns.RerunReporter(worker.reporter).record(ERROR, CALLS, CALLS[:succeeded])
    assert [finding.code for finding in worker.reported()] == codes
    for finding in worker.reported():
        assert finding.message.endswith(": Fail: secret")
        assert "secret" not in str(redact_finding(finding))


def test_repeats_are_counted_and_reported_once_a_minute(monkeypatch):
    worker = FakeWorker()
    reporter = reruns.RerunReporter(worker.reporter)
    for seconds in (1, 2, 30, 62):
        monkeypatch.setattr(reruns, "monotonic_ns", lambda seconds=seconds: seconds * 10**9)
        reporter.record(ERROR, CALLS, CALLS)
    assert [finding.context["batches_rerun"] for finding in worker.reported()] == [1, 4]
