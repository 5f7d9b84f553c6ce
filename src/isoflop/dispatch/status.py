"""Looking in on a study, and stopping it, from another terminal."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from isoflop.errors import UserError
from isoflop.reporting.status import Status, summarise
from isoflop.slurm import commands
from isoflop.slurm.submission import forget_ended, queued, submissions, turn
from isoflop.study.folder import Study

STOP_SECONDS = 150
QUEUE_SECONDS = 15.0
"""Between two looks at Slurm's queue while following a study: one controller answers everyone on the cluster."""

_queued_until: dict[Path, float] = {}


@dataclass(frozen=True)
class Watched(Status):
    slurm: list[commands.Entry]
    """The study's jobs in Slurm's queue."""
    slurm_problem: str | None
    """Why the queue could not be read. The study then counts as active."""


def _in_queue(study: Study) -> tuple[list[commands.Entry], str | None]:
    try:
        return [job.entry for job in queued(submissions([study]))], None
    except UserError as error:
        return [], str(error)


def is_active(study: Study) -> bool:
    """May be called in a loop. Slurm is asked seldom, but a study's last job shows its end by removing its record."""
    if study.live_claims() or (time.monotonic() < _queued_until.get(study.path, 0) and submissions([study])):
        return True
    active = any(_in_queue(study))
    _queued_until[study.path] = time.monotonic() + QUEUE_SECONDS * active
    return active


def status(study: str | os.PathLike[str]) -> Watched:
    opened = Study.open(Path(study))
    entries, problem = _in_queue(opened)
    now = vars(summarise(opened, opened.states()))
    now["active"] |= bool(entries or problem)
    return Watched(**now, slurm=entries, slurm_problem=problem)


def queue_lines(now: Watched) -> Iterator[str]:
    jobs: dict[tuple[str, str], Counter[str]] = {}
    for entry in sorted(now.slurm, key=lambda entry: int(entry.array)):
        reason = f" ({entry.reason})" if entry.state == "PENDING" and entry.reason != "None" else ""
        jobs.setdefault((entry.array, entry.name.rpartition(".")[2]), Counter())[entry.state.lower() + reason] += 1
    for (job, part), states in jobs.items():
        yield f"Slurm job {job}, {part}: {', '.join(f'{count} {state}' for state, count in states.items())}"
    if now.slurm_problem:
        yield now.slurm_problem


def stop(study: str | os.PathLike[str]) -> bool:
    """Have every worker checkpoint and end, and wait for that. Returns False if some are still at it.

    The studies of one --multirun stop together.
    """
    opened = Study.open(Path(study))
    opened.stop_file.touch()
    deadline = time.monotonic() + STOP_SECONDS
    while (on_slurm := _withdraw(opened)) or opened.live_claims():
        if time.monotonic() > deadline:
            return False
        time.sleep(1 if on_slurm else 0.1)
    return True


def _withdraw(study: Study) -> bool:
    """Cancel what waits in Slurm's queue, and say if anything was in it.

    A task that is training ends by the stop file, which leaves it all the time that its checkpoint takes.
    """
    if not (recorded := submissions([study])):
        return False
    for path in {path for submission in recorded for path in submission.studies if Study.exists(path)}:
        Study.open(path).stop_file.touch()
    if not commands.is_installed():
        return False
    with turn([study]):
        live = forget_ended([study])
        commands.cancel(job.entry for job in live if not (job.work and job.entry.state in ("RUNNING", "COMPLETING")))
    return bool(live)
