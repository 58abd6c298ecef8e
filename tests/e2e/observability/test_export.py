"""What reaches a collector, and what happens when it is slow or gone."""

import asyncio
import os
import secrets
import subprocess
import sys

import psutil
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from clearspan.otlp.config import read_config
from clearspan.otlp.exporter import Exporter
from clearspan.otlp.sampling import SamplingRules
from clearspan.tracing.records import Record
from harness import (
    DECOUPLED,
    NUMBERS,
    TIMEOUT,
    Model,
    Server,
    Stream,
    grpc_request,
    inp,
    ints,
    json_tensor,
    out,
    probe,
    python_model,
    scale,
    wait_until,
)
from harness.collector import Collector
from harness.launch import HOST, free_port

DOUBLE = scale("double", 2)
MOODY = python_model(
    "moody",
    inp("IN", "INT32", [1]) + out("OUT", "FP32", [1]),
    """
    import threading, time

    def fail_later():
        time.sleep(0.3)
        raise KeyError("too late")

    class TritonPythonModel:
        def execute(self, requests):
            mood = pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()[0]
            print("a private remark")
            if mood == 1:
                raise ValueError("no luck")
            if mood == 3:
                time.sleep(1)
            if mood == 4:
                threading.Thread(target=fail_later).start()
            value = np.array([np.nan if mood == 2 else 0], np.float32)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", value)])]
    """,
)
HEALTHY, FAILING, FLAGGED, SLOW, FLAGGED_LATE = range(5)
QUICKLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


def infer(server, model, value, traceparent=None):
    """The trace id."""
    body = {"inputs": [json_tensor("IN", ints([value]))]}
    headers = {"traceparent": traceparent} if traceparent else {}
    response = server.http.post(f"/v2/models/{model}/infer", json=body, headers=headers)
    return response.headers["x-trace-id"]


def parent(flags):
    return f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-{flags}"


def dropped(server, reason):
    return server.metric("clearspan_traces_dropped_total", sink="otlp", reason=reason)


class TestSampledAtTheTail:
    @pytest.fixture(scope="class")
    @classmethod
    def collector(cls):
        with Collector() as collector:
            yield collector

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, collector, tmp_path_factory):
        env = QUICKLY | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_TRACES_SAMPLER": "parentbased_always_off",
            "OTEL_SPAN_EVENT_COUNT_LIMIT": "10",
        }
        models = [DOUBLE, MOODY, probe("probe"), Model("repeat", "repeat.py", NUMBERS + DECOUPLED)]
        with Server(tmp_path_factory.mktemp("tail"), models, env=env) as server:
            yield server

    def test_failed_flagged_and_slow_requests_leave_and_healthy_ones_do_not(
        self, server, collector
    ):
        healthy = [infer(server, "moody", HEALTHY) for _ in range(40)]
        for mood in (SLOW, FAILING, FLAGGED, FLAGGED_LATE):
            collector.trace(infer(server, "moody", mood))

        # On a loaded machine, a few may really have been slow.
        for trace_id in collector.trace_ids() & set(healthy):
            assert server.trace(trace_id)["duration_ns"] > 50_000_000

    def test_the_callers_choice_is_followed(self, server, collector):
        unsampled, sampled = infer(server, "double", 1, parent("00")), parent("01")
        root, *_ = collector.trace(infer(server, "double", 1, sampled))

        assert root.parent_id == sampled.split("-")[2]
        assert unsampled not in collector.trace_ids()
        assert root.resource["service.name"] == "clearspan"
        assert root.name == "POST /v2/models/{model}/infer"
        assert root.raw.kind == root.raw.SPAN_KIND_SERVER
        assert (
            root.attributes.items()
            >= {
                "http.request.method": "POST",
                "http.response.status_code": 200,
                "url.path": "/v2/models/double/infer",
                "url.scheme": "http",
            }.items()
        )

    def test_a_clients_fault_is_not_the_servers_error(self, server, collector):
        refused = collector.trace(infer(server, "absent", 1))[0]
        failed = collector.trace(infer(server, "moody", FAILING))[0]

        assert (refused.is_error, failed.is_error) == (False, True)
        assert failed.attributes["error.type"] == "execute_raised"
        assert "no luck" in failed.raw.status.message

    @pytest.mark.parametrize(("code", "is_error"), [("INVALID_ARG", False), ("INTERNAL", True)])
    def test_likewise_over_grpc(self, server, collector, code, is_error):
        call = server.stub.ModelInfer.future(
            grpc_request("probe", {"IN": ints([1])}, {"fail": code})
        )
        root, model, *_ = collector.trace(dict(call.trailing_metadata())["x-trace-id"])

        assert root.name == "inference.GRPCInferenceService/ModelInfer"
        assert (root.is_error, model.is_error) == (is_error, True)

    def test_logs_and_tracebacks_stay_in_the_store(self, server, collector):
        trace_id = infer(server, "moody", FAILING)
        exported = "".join(str(span.raw) for span in collector.trace(trace_id))

        for private in ("a private remark", "Traceback"):
            assert private in str(server.trace(trace_id))
            assert private not in exported

    def test_a_long_stream_keeps_both_ends_and_its_finding(self, server, collector):
        header = parent("01")
        with Stream(server, [("traceparent", header)]) as stream:
            options = {"fail_at": 20, "carry_on": True}
            stream.send("repeat", {"IN": ints(range(40))}, options, empty_final=True)
            first, *_ = stream.read_to_final()
        root, model, *_ = collector.trace(first.response.parameters["trace_id"].string_param)

        assert root.links == [tuple(header.split("-")[1:3])]
        assert len(model.events) == 10 < model.raw.dropped_events_count
        assert "finding" in dict(model.events)
        indexes = [facts["index"] for name, facts in model.events if name == "response"]
        assert (indexes[0], indexes[-1]) == (0, 38)

    def test_exemplars_name_only_traces_that_were_exported(self, server, collector):
        infer(server, "double", 1, parent("01"))
        for _ in range(10):
            infer(server, "double", 1)
        url = f"http://{server.address['metrics']}/metrics"
        page = server.http.get(url, headers={"Accept": "application/openmetrics-text"}).text

        named = {
            sample.exemplar.labels["trace_id"]
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.exemplar and sample.labels["model"] == "double"
        }
        assert named
        wait_until(lambda: named <= collector.trace_ids(), "each of them is exported")

    def test_a_sender_that_dies_is_replaced(self, server, collector):
        collector.trace(infer(server, "moody", FAILING))
        children = psutil.Process(server.process.pid).children()
        (sender,) = [child for child in children if "otlp.sender" in " ".join(child.cmdline())]
        sender.kill()

        collector.trace(infer(server, "moody", FAILING))


def test_grpc_with_the_standard_variables_and_the_last_traces_at_shutdown(tmp_path, collector):
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.grpc_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=blue",
        "OTEL_SERVICE_NAME": "ranker",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
    }
    with Server(tmp_path, [DOUBLE], env=env) as server:
        collector.trace(infer(server, "double", 1))
        last = infer(server, "double", 1)

    spans = [span for span in collector.spans if span.trace_id == last]
    assert [span.name for span in spans[1:]] == ["double", "queue", "execute"]
    assert spans[0].resource["service.name"] == "ranker"
    assert spans[0].resource["deployment.environment.name"] == "test"
    assert collector.headers["x-tenant"] == "blue"


def test_tritons_flags_and_its_settings_api(tmp_path, collector):
    settings = [
        "mode=opentelemetry",
        f"opentelemetry,url={collector.http_url.removeprefix('http://')}/v1/traces",
        "opentelemetry,resource=service.name=old, trusty",
        "opentelemetry,bsp_schedule_delay=50",
        "level=TIMESTAMPS",
        "rate=1",
        "count=2",
    ]
    flags = [f"--trace-config={setting}" for setting in settings]
    with Server(tmp_path, [DOUBLE, scale("other", 1)], flags) as server:
        counted = [infer(server, "double", 1) for _ in range(3)]
        server.http.post("/v2/models/other/trace/setting", json={"trace_count": "-1"})
        unlimited, spent = infer(server, "other", 1), infer(server, "double", 1)
        server.http.post("/v2/models/other/trace/setting", json={"trace_level": ["OFF"]})
        off = infer(server, "other", 1)
        assert collector.trace(unlimited)[0].resource["service.name"] == "old, trusty"
        assert not server.findings("flag_ignored")
        sent = [*counted, unlimited, spent, off]
        slow = {id for id in sent if server.trace(id)["duration_ns"] > 50_000_000}

    # On a loaded machine one may be slow. That one is exported, and leaves its turn to a later one.
    exported = collector.trace_ids() & set(sent)
    assert exported >= {*counted[:2], unlimited}
    assert len(exported) <= 3 + len(slow)


def test_a_stalled_collector_costs_healthy_traces_first_and_no_request(tmp_path, collector):
    env = QUICKLY | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "300000",
        "OTEL_BSP_MAX_QUEUE_SIZE": "50",
    }
    collector.answering.clear()
    with Server(tmp_path, [DOUBLE], env=env) as server:
        wait_until(collector.called.is_set, "the export of the model's load hangs")
        sent = [infer(server, "double", value) for value in [1] * 100 + [-1] * 20 + [1] * 100]
        assert server.metric("clearspan_requests_total", model="double", outcome="ok") == 200
        assert (dropped(server, "backlog_healthy"), dropped(server, "backlog_notable")) == (170, 0)

        collector.answering.set()
        wait_until(lambda: server.metric("clearspan_traces_exported_total") == 51, "the rest leave")
        assert set(sent[100:120]) <= collector.trace_ids()


def test_a_refusal_is_reported_and_a_failed_request_is_sent_again(tmp_path, collector):
    env = QUICKLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url}
    collector.status = 403
    with Server(tmp_path, [DOUBLE], env=env | {"OTEL_TRACES_SAMPLER": "always_off"}) as server:
        trace_id = infer(server, "double", -1)
        (finding,) = wait_until(lambda: server.findings("export_failing"), "it is reported")
        collector.status = 200

        assert "403" in finding["message"]
        collector.trace(trace_id)


def test_a_dead_collector_is_reported_and_does_not_hold_up_the_exit(tmp_path):
    env = QUICKLY | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://user:secret@{HOST}:{free_port()}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "1000",
    }
    with Server(tmp_path, [DOUBLE], env=env) as server:
        infer(server, "double", 1)
        wait_until(lambda: dropped(server, "send_failed"), "the loss is counted")
        assert server.findings("export_failing")
        children = psutil.Process(server.process.pid).children()

    assert server.process.returncode == 0
    assert not [child for child in children if child.is_running()]
    assert "secret" not in server.log()
    assert server.log_events()  # all of it is JSON


def test_a_record_that_cannot_be_encoded_is_counted_and_costs_no_other(collector):
    def record(span_id, request_id=""):
        return Record(span_id, "1" * 32, "grpc", "route", "m", 1, 1, [], "", request_id, 2, "OK")

    async def export():
        env = os.environ | QUICKLY | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.http_url}
        exporter = Exporter(read_config((), env), SamplingRules(), {}, pytest.fail)
        for each in (record("a" * 16, "\ud800"), record("not hex"), record("b" * 16)):
            exporter.offer(each)
        async with asyncio.timeout(TIMEOUT):
            while not exporter.exported:
                await asyncio.sleep(0.02)
        await exporter.close()
        return exporter.exported, exporter.backlog.dropped["unencodable"]

    assert asyncio.run(export()) == (1, 2)
    assert [span.span_id for span in collector.spans] == ["b" * 16]


def test_the_gateway_does_not_import_the_sdk():
    code = "import sys, clearspan.server.lifecycle; print('opentelemetry.sdk' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
