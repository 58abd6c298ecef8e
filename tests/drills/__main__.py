"""Runs drills and prints a line for each. It ends all its descendants, so it needs a process."""

import argparse
import shutil
import signal
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from pathlib import Path

from harness.launch import server_command

from . import DRILLS
from .rig import Abort, Rig, adopt_orphans, keep_freed_memory


def run(name: str, command: list[str], logs: Path | None) -> bool:
    with tempfile.TemporaryDirectory(prefix="drill-") as folder:
        rig = Rig(command, Path(folder))
        try:
            try:
                DRILLS[name](rig)
            except Abort as reason:
                rig.faults.append(f"aborted: {reason}")
            except Exception as error:  # an answer so odd that the drill tripped over it
                traceback.print_exc()
                rig.faults.append(f"aborted: {error!r}")
            rig.expect_exit()
        finally:
            rig.close()
        if logs and (rig.root / "server.log").exists():
            logs.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(rig.root / "server.log", logs / f"{name}.log")
    parts = filter(None, ("; ".join(rig.faults), "; ".join(rig.figures)))
    print(f"{'FAIL' if rig.faults else 'held'}  {name:<28} {' | '.join(parts)}", flush=True)
    return not rig.faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m drills", description=__doc__)
    parser.add_argument("--only", metavar="GLOB", action="append", help="may be repeated")
    parser.add_argument("--logs", metavar="DIR", type=Path, help="keep each server's output here")
    args = parser.parse_args()
    names = [name for name in DRILLS if any(fnmatch(name, glob) for glob in args.only or ["*"])]
    if not names:
        parser.error(f"no drill matches; there are: {', '.join(DRILLS)}")
    command = server_command()
    if shutil.which(command[0]) is None:
        parser.error(f"{command[0]!r} not found; set SERVER_CMD")

    adopt_orphans()
    keep_freed_memory()
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the server is ended too
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    held = sum(run(name, command, args.logs) for name in names)
    print(f"{held}/{len(names)} drills held")
    return 0 if held == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
