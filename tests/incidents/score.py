"""Score a Triton-compatible server on the incident benchmark (see README.md)."""

import argparse
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from incidents.serving import end_all
from incidents.verdicts import ROOT, read_incidents, run


def main() -> int:
    """Score the chosen incidents and print a line for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="store_true", help="read Triton's log, not findings")
    parser.add_argument("--only", default="*", metavar="GLOB", help="incident folders to run")
    parser.add_argument("--root", type=Path, default=ROOT, metavar="DIR")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="servers at a time")
    parser.add_argument("--verbose", action="store_true", help="print the evidence too")
    args = parser.parse_args()
    incidents = read_incidents(args.root, args.only)
    if not incidents:
        parser.error(f"no incident in {args.root} matches {args.only!r}")

    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    faults: list[bool] = []
    controls: list[bool] = []
    pool = ThreadPoolExecutor(args.jobs)
    try:
        verdicts = pool.map(lambda item: run(*item, peer=args.peer), incidents.items())
        for (folder, incident), verdict in zip(incidents.items(), verdicts, strict=True):
            (controls if incident["expect"] == "healthy" else faults).append(not verdict.problems)
            why = " ".join("; ".join(verdict.problems).split())[:200]
            mark = "MISS" if why else "PASS"
            line = f"{mark} {incident['expect']:<9} {folder.name:<36} {why}"
            print(line.rstrip(), flush=True)
            for text in verdict.evidence if args.verbose else ():
                print("     > " + text.strip().replace("\n", "\n       "), flush=True)
    except KeyboardInterrupt:
        return 130
    finally:
        end_all()
        pool.shutdown(cancel_futures=True)
    print(f"{sum(faults)}/{len(faults)} incidents, {sum(controls)}/{len(controls)} controls clean")
    return 0 if all(faults + controls) else 1


if __name__ == "__main__":
    sys.exit(main())
