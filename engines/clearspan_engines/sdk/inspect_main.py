"""The child process in which `clearspan check` reads model files. It runs no model.

It reads a JSON list of `FileToInspect` from standard input, and writes a line of `Inspected` for
each, so that the parent keeps the earlier answers if a library crashes or hangs on a later file.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

import msgspec

from ..protocol.inspection import FileToInspect, Inspected
from ..worker.places import summarize
from .inspection import CannotInspect


def inspect(request: FileToInspect) -> Inspected:
    try:
        engine = import_module(f"clearspan_engines.{request.engine}.inspection")
        flaws = engine.inspect_file(
            request.model, Path(request.file), request.config, completes=request.completes
        )
        findings = [flaw.finding(request.model, request.version, request.where) for flaw in flaws]
        return Inspected(findings, config=request.config)
    except CannotInspect as error:
        return Inspected(obstacle=str(error))
    except Exception as error:
        return Inspected(obstacle=f"reading it raised {summarize(error).splitlines()[0]}")


def main() -> None:
    requests = msgspec.json.decode(sys.stdin.buffer.read(), type=list[FileToInspect])
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # What a library prints must not mix with the answers.
        for request in requests:
            answers.write(msgspec.json.encode(inspect(request)) + b"\n")
            answers.flush()
    os._exit(0)  # PyTorch takes a second to shut down, and nothing is left to save.


if __name__ == "__main__":
    main()
