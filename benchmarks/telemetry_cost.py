"""What metrics and OTLP export add to one small request: `python benchmarks/telemetry_cost.py`.

Each part runs alone, on the record of a one-step HTTP request. Times are CPU times, from the best
of five rounds. With `--instructions`, valgrind counts instructions, which load does not change.
"""

import argparse
import asyncio
import os
import re
import secrets
import subprocess
import sys
import time

from msgspec import msgpack
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from clearspan.metrics.requests import RequestMeter
from clearspan.metrics.statistics import Statistics
from clearspan.otlp.config import read_config
from clearspan.otlp.export_spans import RecordConverter
from clearspan.otlp.exporter import Exporter
from clearspan.otlp.sampling import SamplingRules
from clearspan.tracing.records import BatchFact, Record, ResponseFact, Step

# Enough of each for the work that is done once for thousands of requests to be included.
COUNTS = {"metrics": 10_000, "choosing 1%": 10_000, "choosing all": 2_000, "sending one": 200}


def small_request():
    start = time.monotonic_ns()
    response = ResponseFact(0, start + 900_000, (("Y", "FP32", (1, 16), 64),))
    step = Step(1, "echo", "1", "0123456789ab", start, (("X", "FP32", (1, 16), 64),), [response])
    step.queued, step.instance, step.batch = True, "echo_0", BatchFact(1, 1, 1, "unbatched")
    step.begun_ns = step.called_ns = start + 800_000
    step.returned_ns = step.end_ns = start + 1_000_000
    step.response_count, step.response_bytes = 1, 64
    ids = secrets.token_hex(8), secrets.token_hex(16)
    record = Record(*ids, "http", "/v2/models/{model}/infer", "echo", time.time_ns(), start, [step])
    record.end_ns, record.status, record.step_count = step.end_ns, "200", 1
    return record


def metrics():
    meter, statistics = RequestMeter(lambda _: True), Statistics()

    def count(records):
        for record in records:
            statistics.record_success(record.steps[0], record.end_ns, 1)
            meter.ended(record, True)

    return count


def choosing(share):
    """The gateway's part of export. The loop never runs, so nothing is sent."""
    sampler = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": share}
    config = read_config((), sampler | {"OTEL_TRACES_EXPORTER": "otlp"})
    exporter, encode = Exporter(config, SamplingRules(), {}, print), msgpack.Encoder().encode

    def choose(records):
        for record in records:
            exporter.offer(record)
        while trace := exporter.backlog.take(2**62):
            encode(trace)

    return choose


def sending():
    """The sender's part, up to the bytes that it writes to the collector."""
    converter = RecordConverter("http")

    def send(records):
        spans = [span for record in records for span in converter.convert(record, {})]
        encode_spans(spans).SerializeToString()

    return send


async def cpu_micros(part, *, rounds):
    work = {
        "metrics": metrics,
        "choosing 1%": lambda: choosing("0.01"),
        "choosing all": lambda: choosing("1"),
        "sending one": sending,
    }[part]()
    records = [small_request() for _ in range(COUNTS[part])]
    times = []
    for _ in range(rounds):
        start = time.process_time()
        work(records)
        times.append(time.process_time() - start)
    return min(times) / len(records) * 1e6


def instructions(part):
    def total(rounds):
        command = [
            "valgrind",
            "--tool=cachegrind",
            "--cache-sim=no",
            "--cachegrind-out-file=/dev/null",
        ]
        command += [sys.executable, __file__, "--only", part, "--rounds", str(rounds)]
        env = os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        log = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
        return int(re.search(r"I\s+refs:\s+([\d,]+)", log)[1].replace(",", ""))

    return (total(6) - total(1)) / 5 / COUNTS[part]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", action="store_true")
    parser.add_argument("--only", choices=COUNTS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for part in [arguments.only] if arguments.only else COUNTS:
        micros = asyncio.run(cpu_micros(part, rounds=arguments.rounds))
        counted = f"{instructions(part):12,.0f} instructions" if arguments.instructions else ""
        print(f"{part:14}{micros:8.2f} µs{counted}", flush=True)


if __name__ == "__main__":
    main()
