"""From tests/: python -m chaos [--requests N] [--seed N]"""

import argparse
import sys
import tempfile

from .run import run

parser = argparse.ArgumentParser(prog="python -m chaos")
parser.add_argument("--requests", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--directory", help="keep the server's log and traces here")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
    counts, failures = run(arguments.directory or scratch, arguments.requests, arguments.seed)
for name, count in counts.most_common():
    print(f"{count:>8}  {name}")
print(*failures, f"{len(failures)} failures", sep="\n")
sys.exit(bool(failures))
