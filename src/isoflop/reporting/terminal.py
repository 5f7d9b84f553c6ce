"""A study's progress for people: a live display on a terminal, and timestamped lines in a log."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.live import Live

from isoflop.counts import format_count, format_duration
from isoflop.planning.runs import Run
from isoflop.reporting.status import headline, status_text, summarise
from isoflop.study.fallbacks import Fallback, fallbacks_of
from isoflop.study.folder import Study
from isoflop.study.records import Result

REFRESH_SECONDS = 1.0
LOG_SECONDS = 60.0


def finish_line(run: Run, result: Result) -> str:
    if result.loss is None:
        return f"{run.name} diverged: {result.reason}"
    speed = (
        f"{format_count(result.tokens_per_second)} tokens/s, MFU {result.mfu:.1%}, " if result.tokens_per_second else ""
    )
    took = format_duration(sum(result.seconds.values()))
    return f"{run.name} D={format_count(run.tokens)}: loss {result.loss:.4f}, {speed}{took}"


def _stamped(text: str) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"


def log(text: str) -> None:
    """Print a line with the time, for a process whose output is a log file."""
    print(_stamped(text), flush=True)


def run_log(study: Path) -> Path:
    """The file to which a command's output goes when it has no terminal."""
    (study / "logs").mkdir(parents=True, exist_ok=True)
    return study / "logs" / "run.log"


def move_output_to_log(study: Path) -> None:
    with run_log(study).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


class ProgressDisplay:
    """Follows studies on standard error. Losing the terminal only moves its output to the first study's log."""

    def __init__(self, studies: Sequence[Study]) -> None:
        self._studies = studies
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)  # users' names stay as typed
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self._announced = {(study.path, run.id) for study in studies for run in study.runs() if study.is_finished(run)}
        self._fallbacks = set(self._all_fallbacks())
        self._next_refresh = 0.0
        self._next_line = time.monotonic() + LOG_SECONDS

    def _all_fallbacks(self) -> dict[tuple[str, str], Fallback]:
        return {(each.device, each.part): each for study in self._studies for each in fallbacks_of(study.path)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()

    def pause(self) -> None:
        """Take the live part off the screen until the next tick, so that something else can draw."""
        with suppress(OSError):
            self._live.stop()

    def say(self, text: str) -> None:
        try:
            if self._live.is_started:
                self._console.print(text, soft_wrap=True)
            else:
                print(text if sys.stderr.isatty() else _stamped(text), file=sys.stderr, flush=True)
        except OSError:
            with suppress(OSError):
                move_output_to_log(self._studies[0].path)

    def conclude(self, text: str) -> None:
        """Print the command's result, which alone goes to standard output."""
        try:
            print(f"\n{text}", flush=True)
        except OSError:
            with suppress(OSError):
                move_output_to_log(self._studies[0].path)
                print(text, flush=True)

    def tick(self, now: bool = False) -> None:
        """Redraw if it is time. Call it as often as you like: it takes a twentieth of the time at most."""
        start = time.monotonic()
        if start < self._next_refresh and not now:
            return
        states = [study.states() for study in self._studies]
        for key, fallback in self._all_fallbacks().items():
            if key not in self._fallbacks:
                self._fallbacks.add(key)
                self.say(str(fallback))
        for study, of_study in zip(self._studies, states, strict=True):
            label = f"{study.identity.name}: " if len(self._studies) > 1 else ""
            for run, _, result in of_study:
                if result and (study.path, run.id) not in self._announced:
                    self._announced.add((study.path, run.id))
                    self.say(label + finish_line(run, result))
        statuses = map(summarise, self._studies, states)
        if sys.stderr.isatty():
            with suppress(OSError):
                self._live.start()
                self._live.update("\n\n".join(map(status_text, statuses)), refresh=True)
        elif start > self._next_line:
            self.pause()
            self._next_line = start + LOG_SECONDS
            for status in statuses:
                self.say(headline(status))
        self._next_refresh = start + max(REFRESH_SECONDS, 20 * (time.monotonic() - start))
