"""`clearspan tune` against an exhaustive search, on three bad configurations and a good one.

The search measures every point of a grid as tune measures a trial: with the same load, for as long,
and reloading only what changed. Tune then gets a fifth of that time as its budget. The grid's best
points and tune's proposal are measured again, in turns, since a grid's maximum is partly luck.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from loads import HERE

from clearspan.replay.differences import Tolerance
from clearspan.replay.private_server import only_models, private_server
from clearspan.replay.staging import staged_repository
from clearspan.replay.traffic import fetch_traffic
from clearspan.tune.answers import AnswerRecord
from clearspan.tune.config_files import ConfigFile
from clearspan.tune.knobs import KnobPlan
from clearspan.tune.pipeline import find_pipeline
from clearspan.tune.plan_server import PlanServer
from clearspan.tune.server_rig import ServerRig
from harness import Model, Server, ensemble, inp, json_tensor, out, param, step, wait_until
from harness.launch import CLEARSPAN

CLIENTS = 32
CAPTURES = 64
WINDOW_SECS = 0.6  # Tune's own is this long at these budgets.
FINALISTS, FINAL_ROUNDS = 3, 5
TENSORS = inp("X", "FP32", [16]) + out("Y", "FP32", [16])


@dataclass(frozen=True)
class Pipeline:
    """The first model is the one that clients call. `grid` lists the knobs to try for each."""

    models: list
    grid: dict


def stage(name, config, **costs):
    parameters = "".join(itertools.starmap(param, costs.items()))
    return Model(name, HERE / "tuning_models/stage.py", f"{TENSORS}{parameters}{config}\n")


def knobs(instances, sizes=(), delays_us=(0,)):
    """Each instance count, with no batcher and with each batch size and delay."""
    batchers = [{"dynamic_batching": False}] + [
        {"dynamic_batching": True, "max_batch_size": size, "queue_delay_us": delay}
        for size, delay in itertools.product(sizes, delays_us)
    ]
    return [{"instances": count} | batcher for count in instances for batcher in batchers]


def ranker(config):
    return stage("rank", config, cpu=0.1, io=0.3, device=12, device_row=0.5)


PIPELINES = {
    # Its batches are too small, and one instance leaves the device idle while it prepares them.
    "batches": Pipeline(
        [ranker("max_batch_size: 2\ndynamic_batching { max_queue_delay_microseconds: 100 }")],
        {"rank": knobs((1, 2, 4, 8), (2, 4, 8, 16, 32), (0, 1000, 5000, 20_000))},
    ),
    # Both steps are about equally slow, so mending either one alone gains nothing.
    "ensemble": Pipeline(
        [
            ensemble(
                "photos",
                f"max_batch_size: 4\n{TENSORS}",
                step("decode", {"X": "X"}, {"Y": "pixels"}),
                step("classify", {"X": "pixels"}, {"Y": "Y"}),
            ),
            stage("decode", "max_batch_size: 4", cpu=1, io=9),
            stage("classify", "max_batch_size: 4", device=10, device_row=0.3),
        ],
        {
            "decode": knobs((1, 2, 4, 8)),
            "classify": knobs((1, 2, 4), (4, 16, 32), (0, 5000)),
        },
    ),
    # The callee can form no batch until its caller has more instances.
    "calls": Pipeline(
        [
            stage("route", "max_batch_size: 8", cpu=0.2, io=3, callee="score"),
            stage("score", "max_batch_size: 8", device=10, device_row=0.3),
        ],
        {
            "route": knobs((1, 2, 4, 8), (8,)),
            "score": knobs((1, 2), (4, 8), (0, 5000)),
        },
    ),
}
WELL_CONFIGURED = Pipeline(
    [
        ranker(
            "max_batch_size: 16\ndynamic_batching { max_queue_delay_microseconds: 20000 }\n"
            "instance_group { count: 2 }"
        )
    ],
    {},
)


@contextmanager
def captured(pipeline):
    """A folder with the pipeline's `repository`, and the state of a server that has served it."""
    with tempfile.TemporaryDirectory() as home:
        name, flags = pipeline.models[0].name, ["--capture=all", f"--state-dir={home}/state"]
        with Server(home, pipeline.models, flags) as server:
            for row in np.random.default_rng(0).random((CAPTURES, 1, 16), np.float32):
                body = {"inputs": [json_tensor("X", row)]}
                server.http.post(f"/v2/models/{name}/infer", json=body).raise_for_status()
            wait_until(lambda: len(server.debug("captures")["captures"]) > 0, "some are captured")
        yield Path(home)


@contextmanager
def rig_for(pipeline, home):
    """Tune's own means of measuring, and the plan that the configs hold."""
    traffic = fetch_traffic(home / "state", pipeline.models[0].name, CAPTURES)
    found = find_pipeline(traffic, None)
    with (
        staged_repository(found.directories) as staged,
        private_server(staged.path, only_models(list(found.directories))) as server,
    ):
        files = {name: ConfigFile.read(staged.config_file(name)) for name in pipeline.grid}
        plans = PlanServer(server, staged, files, time.monotonic() + 3600)
        rig = ServerRig(plans, found, AnswerRecord(Tolerance()), WINDOW_SECS)
        rig.record_answers(traffic.cases, 1, 10)
        yield rig, KnobPlan.of({name: model.knobs for name, model in plans.models.items()})


def grid_plans(pipeline, original):
    for point in itertools.product(*pipeline.grid.values()):
        plan = original
        for name, values in zip(pipeline.grid, point, strict=True):
            plan = plan.changed(name, **values)
        yield plan


def tune(pipeline, home, budget_secs):
    """Run the command as a user does. Returns its JSON, and how long it took."""
    command = [CLEARSPAN, "tune", "--json", "--state-dir=state", f"--concurrency={CLIENTS}"]
    command += [f"--model={pipeline.models[0].name}", f"--budget={budget_secs:.1f}s"]
    began = time.monotonic()
    done = subprocess.run(command, cwd=home, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout), time.monotonic() - began


def proposed_plan(result, original):
    plan = original
    for change in result["changes"]:
        value = change["after"]
        values = {change["setting"]: tuple(value) if isinstance(value, list) else value}
        plan = plan.changed(change["model"], **values)
    return plan


def race(name, pipeline, verbose):
    with captured(pipeline) as home, rig_for(pipeline, home) as (rig, original):
        began = time.monotonic()
        rates = {plan: rig.measure(plan, CLIENTS).rate for plan in grid_plans(pipeline, original)}
        search_secs = time.monotonic() - began
        result, tune_secs = tune(pipeline, home, search_secs / 5)
        tuned = proposed_plan(result, original)
        ranked = sorted(rates, key=rates.get, reverse=True)
        again = {plan: [] for plan in (tuned, *ranked[:FINALISTS])}
        for _, plan in itertools.product(range(FINAL_ROUNDS), again):
            again[plan].append(rig.measure(plan, CLIENTS).rate)
    final = {plan: statistics.median(each) for plan, each in again.items()}
    best = max(ranked[:FINALISTS], key=final.get)
    rate_share, time_share = final[tuned] / final[best], tune_secs / search_secs
    print(
        f"{name}: {result['before']['rate']:.0f}/s as configured\n"
        f"  grid: {final[best]:.0f}/s, {len(rates)} points in {search_secs:.0f} s "
        f"({best.describe(original)})\n"
        f"  tune: {final[tuned]:.0f}/s, {len(result['trials'])} trials in {tune_secs:.0f} s "
        f"({tuned.describe(original) or 'no change'})\n"
        f"  {rate_share:.0%} of the best rate, in {time_share:.0%} of the time",
        flush=True,
    )
    if verbose:
        for plan in ranked[:10]:
            print(f"    grid {rates[plan]:6.0f}/s  {plan.describe(original)}")
        print_trials(result)
    return rate_share >= 0.9 and time_share <= 0.2


def leaves_alone(verbose):
    with captured(WELL_CONFIGURED) as home:
        result, secs = tune(WELL_CONFIGURED, home, 30)
    print(f"well configured: {result['outcome']}, {len(result['trials'])} trials in {secs:.0f} s")
    print(result["diff"], end="")
    if verbose:
        print_trials(result)
    return result["outcome"] == "nothing_better" and not result["diff"]


def print_trials(result):
    for trial in result["trials"]:
        print(
            f"    tune {trial.get('rate', 0):6.0f}/s  {trial['change']} {trial['rejected'] or ''}"
        )
    print("".join(f"    note: {note}\n" for note in result["notes"]), end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*PIPELINES, "good"], help="run one pipeline")
    parser.add_argument("--verbose", action="store_true", help="list the trials")
    arguments = parser.parse_args()
    passed = [
        race(name, pipeline, arguments.verbose)
        for name, pipeline in PIPELINES.items()
        if arguments.only in (None, name)
    ]
    if arguments.only in (None, "good"):
        passed.append(leaves_alone(arguments.verbose))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
