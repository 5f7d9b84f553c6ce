"""Looking in on a study, and stopping it, from another terminal."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from isoflop.reporting.status import Status, summarise
from isoflop.slurm import commands
from isoflop.slurm.queue import cancel_waiting, read_queue
from isoflop.slurm.submission import submissions
from isoflop.study.folder import Study

STOP_SECONDS = 150
QUEUE_SECONDS = 15.0
"""Slurm's queue is read at most this often while following a study: one controller answers the whole cluster."""

_queued_until: dict[Path, float] = {}


@dataclass(frozen=True, repr=False)
class LiveStatus(Status):
    """The status of a study's folder, together with its place in Slurm's queue."""

    slurm: list[commands.Entry]
    """The study's jobs in Slurm's queue."""
    slurm_problem: str | None
    """Why the queue could not be read. The study then counts as active."""


def is_active(study: Study) -> bool:
    """Whether anything is at work on the study, here or on Slurm. It is cheap enough to call in a loop."""
    # Slurm is asked seldom, but a study's last job shows its end by removing its record.
    if study.live_claims() or (time.monotonic() < _queued_until.get(study.path, 0) and submissions([study])):
        return True
    active = any(read_queue(study))
    _queued_until[study.path] = time.monotonic() + QUEUE_SECONDS * active
    return active


def status(study: str | os.PathLike[str]) -> LiveStatus:
    """Say what is done, running, queued and failed, the time left, and the minima so far."""
    opened = Study.open(Path(study))
    entries, problem = read_queue(opened)
    now = vars(summarise(opened, opened.states()))
    now["active"] |= bool(entries or problem)
    return LiveStatus(**now, slurm=entries, slurm_problem=problem)


def stop(study: str | os.PathLike[str]) -> bool:
    """Have every worker checkpoint and end, and wait for that. Returns False if some are still at it.

    The studies of one --multirun stop together.
    """
    opened = Study.open(Path(study))
    opened.stop_file.touch()
    deadline = time.monotonic() + STOP_SECONDS
    while (on_slurm := cancel_waiting(opened)) or opened.live_claims():
        if time.monotonic() > deadline:
            return False
        time.sleep(1 if on_slurm else 0.1)
    return True
