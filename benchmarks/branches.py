"""The latency of a branch as a conditional ensemble, and as a Python model that calls the others.

Both call a router, and then one of two models. One client sends one request at a time, and
the two take turns. The ensemble should be no slower.
"""

import argparse
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from statistics import median

from loads import SMALL, Workload, serving, timing_options

from harness import ensemble, inp, out, param, python_model, step

GIVEN, MADE = inp("X", "FP32", list(SMALL)), out("Y", "FP32", list(SMALL))
FUNCTION = """
    def call(model, output, request):
        reply = pb_utils.InferenceRequest(
            model_name=model, requested_output_names=[output], inputs=request.inputs()
        ).exec()
        return pb_utils.get_output_tensor_by_name(reply, output).as_numpy()

    def answer(request):
        x = request.inputs()[0].as_numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor({output!r}, {value})])

    class TritonPythonModel:
        def execute(self, requests):
            return [answer(request) for request in requests]
"""
BRANCH = 'call("large" if call("router", "HARD", request)[0] else "small", "Y", request)'


def function(name, made, output, value):
    return python_model(name, GIVEN + made, FUNCTION.format(output=output, value=value))


MODELS = [
    function("router", out("HARD", "BOOL", [1]), "HARD", "np.array([x.sum() > 0])"),
    function("large", MADE, "Y", "x + 1"),
    function("small", MADE, "Y", "x + 2"),
    function("python", MADE, "Y", BRANCH),
    ensemble(
        "ensemble",
        GIVEN + MADE + param("CLEARSPAN_WHEN:large", "c") + param("CLEARSPAN_WHEN:small", "!c"),
        step("router", {"X": "X"}, {"HARD": "c"}),
        step("large", {"X": "X"}, {"Y": "Y"}),
        step("small", {"X": "X"}, {"Y": "Y"}),
    ),
]


def median_ms(work, server, seconds):
    body, _ = work.http_request()
    took, end = [], time.perf_counter() + seconds
    with closing(HTTPConnection(server.address["http"])) as connection:
        while (start := time.perf_counter()) < end:
            connection.request("POST", work.path(), body)
            reply = connection.getresponse()
            if not reply.read() or reply.status != 200:
                sys.exit(f"{work.name}: a request failed")
            took.append(time.perf_counter() - start)
    return 1000 * median(took)


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__), rounds=5, seconds=2)
    works = [Workload(name, "json", name) for name in ("ensemble", "python")]
    with serving(models=None, written=MODELS) as server:
        for work in works:
            work.check(server)
        rounds = [
            [median_ms(work, server, arguments.seconds) for work in works]
            for _ in range(arguments.rounds)
        ]
    for work, times in zip(works, zip(*rounds, strict=True), strict=True):
        print(f"{work.name:8} p50 {median(times):.2f} ms")
    ratio = median(ours / theirs for ours, theirs in rounds)
    print(f"Latency of a conditional ensemble, over a branch in Python: {ratio:.2f} (target 1)")
    return int(ratio > 1)


if __name__ == "__main__":
    sys.exit(main())
