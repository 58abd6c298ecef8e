"""The gateway's end of the pipes to the sender, which is started when it is first needed.

Making and encoding a trace's spans costs several times what serving a small request does. On a
thread that would hold the GIL, so it happens in another process.
"""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from msgspec import DecodeError, json

from .config import ExportConfig
from .messages import ExportProgress


class SenderLink:
    """Passes one batch at a time to the sender, and replaces a sender that has died."""

    def __init__(self, config: ExportConfig) -> None:
        self._config = config
        self._thread = ThreadPoolExecutor(1, "clearspan-export")
        self._process: subprocess.Popen[bytes] | None = None

    async def send(self, batch: bytes) -> ExportProgress:
        """Have the sender export an encoded list of `QueuedTrace`, and return how far it got."""
        try:
            process = self._process = self._process or self._start()
        except OSError as error:
            return ExportProgress(failure=f"the sender cannot start: {error}")
        loop = asyncio.get_running_loop()
        progress = await loop.run_in_executor(self._thread, _exchange, process, batch)
        if not progress.is_final:
            self._process = None
            progress.failure = f"the sender exited with status {process.returncode}"
        return progress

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
            stderr=subprocess.DEVNULL,  # Its text would break the JSON log.
            env=config.variables,
            start_new_session=True,  # It must outlive a Ctrl-C to send the last traces.
        )


def _exchange(process: subprocess.Popen[bytes], batch: bytes) -> ExportProgress:
    """Write a batch, and return the sender's last report. That is not final if the sender died."""
    assert process.stdin and process.stdout
    progress = ExportProgress()
    with suppress(OSError, DecodeError):
        process.stdin.write(len(batch).to_bytes(8) + batch)
        process.stdin.flush()
        for line in process.stdout:
            progress = json.decode(line, type=ExportProgress)
            if progress.is_final:
                return progress
    with suppress(OSError), process:  # Leaving the block closes the pipes.
        process.kill()
    process.wait()
    return progress
