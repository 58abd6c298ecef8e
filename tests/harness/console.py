"""Runs `clearspan ui` in a process of its own."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from .launch import CLEARSPAN
from .util import TIMEOUT


class RunningConsole(NamedTuple):
    """`link` is the one that the command printed, which signs in."""

    link: str

    @property
    def base(self):
        return self.link.partition("/?")[0]

    def signed(self, path):
        return f"{self.base}{path}{'&' if '?' in path else '?'}{self.link.partition('?')[2]}"


@contextmanager
def running_console(env, *flags):
    command = [CLEARSPAN, "ui", "--port=0", *map(str, flags)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert "http://" in line, "the console did not start"
            yield RunningConsole(line.split()[-1])
        finally:
            process.terminate()
            process.wait(TIMEOUT)


def console_of(server, *flags):
    return running_console(server.env, "--url", server.address["http"], *flags)
