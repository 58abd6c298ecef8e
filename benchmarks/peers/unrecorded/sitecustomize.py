"""On PYTHONPATH, this takes recording and detectors out of clearspan, which has no such switch.

What is left of them is the making of a request's ids and of its record's few structs. The model
statistics stay, since Triton keeps those with tracing off.
"""

import sys


def nothing(*_):
    return None


def blank(owner, *names):
    for name in names:
        getattr(owner, name)  # fails if it has been renamed
        setattr(owner, name, nothing)


if "worker/launch.py" in sys.orig_argv[1]:
    from clearspan_engines.worker import detectors, watchdog

    detectors.OUTPUT_DETECTORS.clear()
    detectors.WORKER_DETECTORS.clear()
    blank(watchdog.Watchdog, "_tick")
else:
    from clearspan.metrics import requests, timings
    from clearspan.storage import trace_store
    from clearspan.tracing import folding

    blank(trace_store.TraceStore, "keep")
    blank(folding, "add_response")
    blank(requests.RequestMeter, "ended")
    blank(timings.Timings, "add_calls")
