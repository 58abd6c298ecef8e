"""Reads what a child process prints, so that the server can log it."""

import asyncio
import subprocess
from collections.abc import Callable

_MAX_OUTPUT_BYTES = 64 << 10


async def read_output(process: "subprocess.Popen[bytes]", take: Callable[[str], None]) -> None:
    """Pass on what a process prints, such as a traceback, until it exits."""
    output = asyncio.StreamReader()
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(output), process.stdout
    )
    try:
        while printed := await output.read(_MAX_OUTPUT_BYTES):
            take(printed.decode(errors="replace").rstrip())
    finally:
        pipe.close()
