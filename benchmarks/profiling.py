"""What stack sampling costs: a server's CPU with --profile-after-ms at its default, over that at 0.

The two servers take turns, and the ratio is the median over the turns. It may be at most 1.03 for
http-small, and 1.02 for a model that computes in pure Python for 100 ms. Each round starts new
servers, because one can be a few percent slower than its twin for as long as it runs.

`sampler µs` is the extra CPU of the workers' background threads for each request. It is most of the
cost, and far less noisy than the ratio.
"""

import argparse
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from loads import (
    HTTP_SMALL,
    measure,
    only_model,
    process_seconds,
    processes,
    serving,
    timing_options,
)

from harness import NUMBERS, ints, json_tensor, python_model

COMPUTE_SECS = 0.1
TRIAL_STEPS = 500_000
# The loop uses only small integers, which Python does not allocate. The speed of one that allocates
# depends by 10% and more on the state of the heap, which would hide what is being measured.
COMPUTES = python_model(
    "computes",
    NUMBERS,
    """
    import itertools

    def mix(total, number):
        return (total * 3 + number) % 61

    class TritonPythonModel:
        def execute(self, requests):
            total, (steps,) = 0, pb_utils.get_input_tensor_by_name(requests[0], "IN").as_numpy()
            for number in itertools.repeat(7, steps):
                total = mix(total, number)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", np.int32([total]))])]
    """,
)


def main_thread_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


class Clocks:
    """A server's CPU time to the nanosecond, where psutil counts in ticks of 10 ms."""

    def __init__(self, server):
        self.pids = [process.pid for process in processes(server)]

    def total(self):
        return sum(map(process_seconds, self.pids))

    def background(self):
        """The seconds of the workers' threads, apart from the main ones, which run the models."""
        return sum(process_seconds(pid) - main_thread_seconds(pid) for pid in self.pids[1:])


def small_round(server, seconds):
    """The CPU µs of each http-small request: in all, and on the workers' background threads."""
    clocks = Clocks(server)
    before = clocks.background()
    rate, micros = measure(HTTP_SMALL, server, seconds)
    return micros, (clocks.background() - before) * 1e6 / (rate * seconds)


def computing_round(server, steps):
    """The same two figures, for one request that runs a loop of `steps`."""
    clocks = Clocks(server)
    total, background = clocks.total(), clocks.background()
    body = {"inputs": [json_tensor("IN", ints([steps]))]}
    server.http.post("/v2/models/computes/infer", json=body).raise_for_status()
    time.sleep(0.03)  # The sampler's last poll comes after the reply.
    return (clocks.total() - total) * 1e6, (clocks.background() - background) * 1e6


@contextmanager
def new_servers(model):
    """A server that samples and one that does not, each with only this model."""
    flags = only_model(model)
    with (
        serving(written=[COMPUTES], flags=flags) as on,
        serving(written=[COMPUTES], flags=[*flags, "--profile-after-ms=0"]) as off,
    ):
        yield on, off


def in_both_orders(one_round, on, off):
    """Two pairs of results, so that neither server gains from always going first."""
    first_on, first_off, second_off, second_on = map(one_round, (on, off, off, on))
    return [(first_on, first_off), (second_on, second_off)]


def small_pairs(arguments):
    for _ in range(arguments.rounds):
        with new_servers(HTTP_SMALL.model) as servers:
            yield from in_both_orders(partial(small_round, seconds=arguments.seconds), *servers)


def computing_pairs(arguments):
    for _ in range(arguments.computing_rounds):
        with new_servers(COMPUTES.name) as servers:
            trials = [computing_round(server, TRIAL_STEPS)[0] for server in 2 * servers]
            steps = int(TRIAL_STEPS * COMPUTE_SECS * 1e6 / min(trials))
            for _ in range(3):
                yield from in_both_orders(partial(computing_round, steps=steps), *servers)


def report(name, limit, pairs):
    """Print a workload's row, and return whether it is within its limit."""
    ratio = statistics.median(on[0] / off[0] for on, off in pairs)
    micros = [statistics.median(pair[side][0] for pair in pairs) for side in (0, 1)]
    micros.append(statistics.median(on[1] - off[1] for on, off in pairs))
    figures = "".join(f"{figure:12.2f}" for figure in micros)
    print(f"{name:16}{figures}{ratio:12.3f}{limit:12.2f}", flush=True)
    return ratio <= limit


WORKLOADS = (("http-small", 1.03, small_pairs), ("computes-100ms", 1.02, computing_pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--computing-rounds", type=int, default=40, help="of the 100 ms model")
    arguments = timing_options(parser, rounds=9, seconds=2)
    columns = ("on µs", "off µs", "sampler µs", "CPU", "limit")
    print(f"{'workload':16}" + "".join(f"{column:>12}" for column in columns))
    missed = [
        name for name, limit, pairs in WORKLOADS if not report(name, limit, list(pairs(arguments)))
    ]
    print(f"{len(WORKLOADS) - len(missed)}/{len(WORKLOADS)} within the limit", *missed, sep="; ")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
