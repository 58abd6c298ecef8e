"""Counts how often `why --model` finds a cause in simulated traffic that has nothing wrong.

    .venv/bin/python benchmarks/false_alarms.py [--windows N] [--first-seed N] [--only llm|tensor]

The traffic is that of healthy_traffic.py and healthy_llms.py, in tests/harness. Each window has its
own seed.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from harness.healthy_llms import LLM_KINDS
from harness.healthy_traffic import KINDS, MODEL
from harness.simulated_service import SimulatedHistory

GOAL = 0.01
FAMILIES = {"tensor": KINDS, "llm": LLM_KINDS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--windows", type=int, default=300, help="for each kind of traffic")
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument("--only", choices=FAMILIES, help="one family of services")
    arguments = parser.parse_args()
    worst = 0
    for kind in FAMILIES.get(arguments.only, (*KINDS, *LLM_KINDS)):
        alarms = ended = 0
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.windows):
            records = kind(random.Random(seed))
            diagnosis = SimulatedHistory(records, period_secs=10).diagnose(MODEL)
            alarms += bool(diagnosis["causes"])
            ended += bool(diagnosis["ended"])
            for cause in (diagnosis["causes"] + diagnosis["ended"])[:1]:
                print(f"  seed {seed}, {cause['kind']}: {cause['message']}")
        print(
            f"{kind.__name__:18} {alarms} of {arguments.windows} have a cause, {ended} a past one"
        )
        worst = max(worst, alarms / arguments.windows)
    return int(worst > GOAL)


if __name__ == "__main__":
    sys.exit(main())
