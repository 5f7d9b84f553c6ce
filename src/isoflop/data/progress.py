"""Progress on standard error: a bar on a terminal, and an occasional plain line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show progress during the block, and yield a function that adds to the work done."""
    if sys.stderr.isatty():
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, shown = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        if total and time.monotonic() - shown > SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{label}: {min(1, done / total):.0%}", file=sys.stderr, flush=True)

    print(label, file=sys.stderr, flush=True)
    yield advance
