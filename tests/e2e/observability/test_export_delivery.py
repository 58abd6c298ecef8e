"""Each span reaches the collector once, or its loss is reported, over both protocols."""

import asyncio
import os
from collections import Counter
from time import monotonic_ns

import psutil
import pytest
import requests.certs

from clearspan.otlp import exporter as exporter_module
from clearspan.otlp.config import read_config
from clearspan.otlp.exporter import Exporter
from clearspan.otlp.sampling import SamplingRules
from e2e.stores.samples import record
from harness import TIMEOUT, Server, scale, wait_until
from harness.certificates import make_certificate
from harness.collector import Collector
from harness.launch import HOST

both_protocols = pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(exporter_module, "_RETRY_SECS", 0.05)


def variables(collector, protocol):
    url = collector.grpc_url if protocol == "grpc" else collector.http_url
    chosen = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
    return collector.env | chosen


def export(env, records, late=()):
    """Offer the records, and wait until each has been exported or dropped."""
    findings = []

    async def run():
        exporter = Exporter(read_config((), os.environ | env), SamplingRules(), {}, findings.append)
        for each in records:
            exporter.offer(each)
        try:
            async with asyncio.timeout(TIMEOUT):
                while exporter.exported + exporter.dropped.total() < len(records):
                    await asyncio.sleep(0.02)
            for each in late:
                exporter.flagged_late(each)
        finally:
            await exporter.close()
        return exporter

    return asyncio.run(run()), findings


def failures(count):
    """Each has five spans."""
    return [record("error", steps=["b", "c", "d"]) for _ in range(count)]


def copies(collector):
    return list(Counter(span.span_id for span in collector.spans).values())


@both_protocols
def test_rejected_spans_give_a_finding_and_are_counted_as_lost(tmp_path, protocol):
    def reject(number, span_count):
        return 200, {"rejected_spans": span_count, "error_message": "over quota"}

    with (
        Collector(reject) as collector,
        Server(tmp_path, [scale("double", 2)], env=variables(collector, protocol)) as server,
    ):
        finding, *_ = wait_until(lambda: server.findings("export_failing"), "it is reported")

        assert "over quota" in finding["message"]
        assert server.metric("clearspan_traces_dropped_total", sink="otlp", reason="send_failed")
        assert server.metric("clearspan_traces_exported_total") == 0


@both_protocols
@pytest.mark.parametrize(("rejected_spans", "lost"), [(0, 0), (1, 1), (6, 2), (1000, 3)])
def test_a_partial_success_is_reported_and_never_retried(protocol, rejected_spans, lost):
    partial = {"rejected_spans": rejected_spans, "error_message": "mind the quota"}
    with Collector(lambda *_: (200, partial)) as collector:
        exporter, (finding,) = export(variables(collector, protocol), failures(3))

    assert "mind the quota" in finding.message
    assert (exporter.exported, exporter.dropped["send_failed"]) == (3 - lost, lost)
    assert copies(collector) == [1] * 15


@both_protocols
@pytest.mark.parametrize("max_spans", ["2", "5", "7"])
def test_a_retry_sends_only_the_spans_that_were_not_accepted(protocol, max_spans):
    """This holds wherever the failures fall: between two traces, or twice within one."""
    with Collector(lambda number, _: (403 if number in (2, 4) else 200, None)) as collector:
        env = variables(collector, protocol) | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": max_spans}
        exporter, findings = export(env, failures(4))

    assert (exporter.exported, len(findings)) == (4, 2)
    assert copies(collector) == [1] * 20


@both_protocols
def test_what_a_sender_delivered_before_it_died_is_not_sent_again(protocol):
    def kill_the_sender_once(number, span_count):
        if number != 2:
            return 200, None
        for child in psutil.Process().children():
            if child.status() != psutil.STATUS_ZOMBIE and "otlp.sender" in str(child.cmdline()):
                child.kill()
        return 500, None

    with Collector(kill_the_sender_once) as collector:
        env = variables(collector, protocol) | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "7"}
        _, (finding,) = export(env, failures(3))

    assert "the sender exited" in finding.message
    assert copies(collector) == [1] * 15


@both_protocols
def test_a_collector_that_is_briefly_unavailable_costs_no_healthy_trace(protocol):
    with Collector(lambda number, _: (503 if number == 1 else 200, None)) as collector:
        exporter, findings = export(variables(collector, protocol), [record()])

    assert (exporter.exported, findings) == (1, [])


def test_a_late_finding_does_not_resend_a_trace_that_left_long_ago(collector, monkeypatch):
    monkeypatch.setattr(exporter_module, "_REMEMBERED", 2)
    records = [record(end_ns=monotonic_ns()) for _ in range(8)]

    export(collector.env, records, late=records)

    assert copies(collector) == [1] * 16


def test_a_late_finding_exports_an_unsampled_request_however_old(collector, monkeypatch):
    monkeypatch.setattr(exporter_module, "_REMEMBERED", 2)
    old = record("flagged", end_ns=monotonic_ns())
    env = collector.env | {"OTEL_TRACES_SAMPLER": "always_off"}

    export(env, [record("error") for _ in range(8)], late=[old, old])

    assert old.trace_id in collector.trace_ids()
    assert copies(collector) == [1] * 18


def test_a_late_finding_does_not_resend_a_request_that_was_flagged_before(collector, monkeypatch):
    monkeypatch.setattr(exporter_module, "_REMEMBERED", 2)
    records = [record("flagged", end_ns=monotonic_ns()) for _ in range(8)]
    for each in records:
        each.findings += record("error").findings

    export(collector.env | {"OTEL_TRACES_SAMPLER": "always_off"}, records, late=records)

    assert copies(collector) == [1] * 16


@both_protocols
def test_a_header_that_cannot_be_sent_is_not_quoted(collector, protocol):
    env = variables(collector, protocol) | {"OTEL_EXPORTER_OTLP_HEADERS": "key=hunter2%0Ax"}

    _, (finding,) = export(env, [record()])

    assert "hunter2" not in finding.message


def test_a_password_in_a_grpc_endpoint_is_not_taken_for_the_host(collector):
    env = variables(collector, "grpc")
    env["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.grpc_url.replace("://", "://me:hunter2@")

    exporter, findings = export(env, [record()])

    assert (exporter.exported, findings) == (1, [])


@pytest.fixture
def tls_collector(tmp_path):
    """A collector that requires mutual TLS, and the variables that a client needs for it."""
    make_certificate(tmp_path, "test", f"-addext subjectAltName=IP:{HOST}")
    key, certificate = tmp_path / "test.key", tmp_path / "test.crt"
    env = {
        "OTEL_EXPORTER_OTLP_CERTIFICATE": str(certificate),
        "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE": str(certificate),
        "OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY": str(key),
    }
    with Collector(tls=(key, certificate)) as collector:
        yield collector, env


@both_protocols
def test_certificates_and_compression_come_from_the_variables(tls_collector, protocol):
    collector, env = tls_collector
    env |= variables(collector, protocol) | {"OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    env["REQUESTS_CA_BUNDLE"] = requests.certs.where()  # This must not win over the certificate.

    exporter, findings = export(env, [record()])

    assert (exporter.exported, findings) == (1, [])
    assert copies(collector) == [1, 1]


@both_protocols
def test_nothing_is_sent_to_a_collector_that_is_not_trusted(tls_collector, protocol):
    collector, env = tls_collector
    del env["OTEL_EXPORTER_OTLP_CERTIFICATE"]
    env |= variables(collector, protocol) | {"OTEL_EXPORTER_OTLP_TIMEOUT": "2000"}

    _, (finding,) = export(env, [record()])

    assert "CERTIFICATE_VERIFY_FAILED" in finding.message
    assert not collector.spans
