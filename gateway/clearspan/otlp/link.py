"""The gateway's end of the pipes to the sender, which is started when it is first needed.

Making and encoding a trace's spans costs several times what serving a small request does. On a
thread that would hold the GIL, so it happens in another process.
"""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from .config import ExportConfig


class SenderLink:
    def __init__(self, config: ExportConfig) -> None:
        self._config = config
        self._thread = ThreadPoolExecutor(1, "clearspan-export")
        self._process: subprocess.Popen[bytes] | None = None

    async def send(self, batch: bytes) -> tuple[str, int]:
        """Returns what went wrong, if anything did, and how many records were left out."""
        try:
            process = self._process = self._process or self._start()
        except OSError as error:
            return f"the sender cannot start: {error}", 0
        loop = asyncio.get_running_loop()
        if reply := await loop.run_in_executor(self._thread, _exchange, process, batch):
            problem, skipped = json.loads(reply)
            return problem, skipped
        self._process = None
        return f"the sender exited with status {process.returncode}", 0

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._thread.shutdown()

    def _start(self) -> subprocess.Popen[bytes]:
        config = self._config
        # -P keeps the working directory's modules from hiding the sender's.
        command = [sys.executable, "-P", "-m", f"{__package__}.sender"]
        arguments = (
            config.protocol,
            config.url_scheme,
            config.max_batch_spans,
            config.timeout_secs,
        )
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it would break the JSON log
            env=config.variables,
            start_new_session=True,  # so that it outlives a Ctrl-C, and sends the last traces
        )


def _exchange(process: subprocess.Popen[bytes], batch: bytes) -> bytes:
    """The sender's reply, or nothing if it is gone."""
    assert process.stdin and process.stdout
    with suppress(OSError):
        process.stdin.write(len(batch).to_bytes(8) + batch)
        process.stdin.flush()
        if reply := process.stdout.readline():
            return reply
    with suppress(OSError), process:  # closes the pipes, and waits
        process.kill()
    process.wait()
    return b""
