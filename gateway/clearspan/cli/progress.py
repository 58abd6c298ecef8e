"""What long commands share: a display of their progress on stderr, and a clean way to stop."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import typer

from ..text import printable
from .output import remark

# The arguments are the activity, how much of it is done, and the total, which is 0 if unknown.
ShowProgress = Callable[[str, float, float], None]

_PLAIN_LINE_SECS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class PlainProgress:
    """Prints a line when the activity changes, and otherwise only now and then."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._activity = ""
        self._printed_at = 0.0

    def __call__(self, activity: str, done: float = 0, total: float = 0) -> None:
        now = self._clock()
        if activity != self._activity:
            remark(activity)
        elif total and now - self._printed_at >= _PLAIN_LINE_SECS:
            remark(f"{activity}: {done:,.0f} of {total:,.0f}")
        else:
            return
        self._activity, self._printed_at = activity, now


@contextmanager
def progress_display() -> Iterator[ShowProgress]:
    """Show progress as a bar on a terminal, which is gone at the end, or else as plain lines."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield PlainProgress()
        return
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task, shown = bar.add_task("", total=None), ""

        def show(activity: str, done: float = 0, total: float = 0) -> None:
            nonlocal task, shown
            if activity != shown:  # Rich cannot take a task's total back to "unknown".
                bar.remove_task(task)
                task, shown = bar.add_task(printable(activity), total=None), activity
            bar.update(task, completed=done, total=total or None)

        yield show


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Raise KeyboardInterrupt on Ctrl-C, SIGTERM or SIGHUP, and exit with 128 plus the signal.

    Enter this first, so that every other context has cleaned up before the command ends.
    """
    received = signal.SIGINT.value

    def interrupt(number: int, _frame: FrameType | None) -> None:
        nonlocal received
        received = number
        raise KeyboardInterrupt

    # Under nohup, SIGHUP must stay ignored.
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [each for each in _STOP_SIGNALS if not (is_nohup and each == signal.SIGHUP)]
    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except KeyboardInterrupt:
        with suppress(OSError):  # After SIGHUP, the terminal is gone.
            remark("Stopped.")
        raise typer.Exit(128 + received) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
