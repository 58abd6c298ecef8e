"""CPU for each unit of work at the usual size and at ten times that: at most half as much more."""

import argparse
import sys
from dataclasses import replace

from loads import HERE, HTTP_SMALL, Workload, in_turns, serving, timing_options

from harness import Model, ensemble, inp, out, step

TENSORS = inp("X", "FP32", [-1, -1]) + out("Y", "FP32", [-1, -1])
TOKENS = (HERE / "models/tokens/1/model.py").read_text()


def adds_one(name):
    return Model(name, HERE / "models/echo/1/model.py", TENSORS)


def chain(length):
    names = ["X", *(f"t{number}" for number in range(1, length)), "Y"]
    steps = (step("echo", {"X": names[at]}, {"Y": names[at + 1]}) for at in range(length))
    return ensemble(f"chain{length}", TENSORS, *steps)


def tokens(count):
    config = TENSORS + "model_transaction_policy { decoupled: true }"
    source = TOKENS.replace("range(64)", f"range({count})")
    return Model(f"tokens{count}", "echo.py", config, files={"1/model.py": source})


def main():
    arguments = timing_options(argparse.ArgumentParser(description=__doc__))
    few = [adds_one("echo"), chain(3), chain(30), tokens(64), tokens(640)]
    many = [*few, *(adds_one(f"other{number}") for number in range(9 * len(few)))]
    worst = 0
    with serving(models=None, written=few) as usual, serving(models=None, written=many) as crowded:
        # For each: the sizes, the workload at a size, and whether a response holds that many units.
        for what, sizes, work_at, is_per_unit in (
            ("ensemble steps", (3, 30), lambda n: Workload("", "json", f"chain{n}", added=n), True),
            (
                "stream length",
                (64, 640),
                lambda n: Workload("", "stream", f"tokens{n}", clients=8, responses=n),
                False,
            ),
            ("clients", (32, 320), lambda n: replace(HTTP_SMALL, clients=n), False),
            ("models", (len(few), len(many)), lambda _: HTTP_SMALL, False),
            ("tensor MiB", (3, 30), lambda n: Workload("", "binary", "echo", (n, 2**18), 4), True),
        ):
            servers = (usual, crowded if what == "models" else usual)
            works = [replace(work_at(size), name=what) for size in sizes]
            small, large = in_turns(list(zip(works, servers, strict=True)), arguments)
            units = sizes if is_per_unit else (1, 1)
            ratio = units[0] / units[1] / small.cpu_ratio
            worst = max(worst, ratio)
            costs = f"{small.micros / units[0]:7.0f} -> {large.micros / units[1]:.0f} µs"
            print(f"{what:16}{sizes[0]:3} -> {sizes[1]:<5}{ratio:5.2f}{costs}", flush=True)
    return int(worst > 1.5)


if __name__ == "__main__":
    sys.exit(main())
