"""What observability costs of http-small's CPU, counting every process of the server.

Recording and detectors may take 15%, and exporting 1% of requests 5% more.
"""

import argparse
import sys

from loads import HERE, HTTP_SMALL, in_turns, measure, serving, timing_options

from harness.collector import Collector


class Sink(Collector):
    def _take(self, request, headers):
        """Drop the spans, since reading them would take CPU from the server."""


def exporting(sink, share):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": sink.http_url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_TRACES_SAMPLER": "traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": share,
    }


def main():
    # The differences are smaller than the machine's noise, so the turns are many and short.
    arguments = timing_options(argparse.ArgumentParser(description=__doc__), rounds=25, seconds=1)

    def against_default(env):
        with serving(env=env) as server:
            measure(HTTP_SMALL, server, 2)  # the exporter starts with its first trace
            result = in_turns([(HTTP_SMALL, server), (HTTP_SMALL, default)], arguments)[0]
            requests = server.metric("clearspan_requests_total")
            exported = server.metric("clearspan_traces_exported_total") or 0
        return result, f"{exported / requests:.1%} exported" if requests else ""

    with Sink() as sink, serving() as default:
        bare, _ = against_default({"PYTHONPATH": str(HERE / "peers/unrecorded")})
        print(f"recording and detectors: {1 - bare.cpu_ratio:.1%} of the default's CPU", flush=True)
        costs = []
        for share in ("0.01", "1"):
            result, exported = against_default(exporting(sink, share))
            costs.append(result.cpu_ratio - 1)
            rate = f"{result.rate_ratio:.2f} of the rate"
            print(
                f"sampling {float(share):.0%}: {costs[-1]:+.1%} CPU, {rate}, {exported}", flush=True
            )
    return int(bare.cpu_ratio < 0.85 or costs[0] > 0.05)


if __name__ == "__main__":
    sys.exit(main())
