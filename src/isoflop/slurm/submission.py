"""One round on Slurm: a record in each study of what was queued, and a private folder that the jobs read.

A launcher's shell lines and options may hold credentials, so all that holds them stays in the private folder.
"""

import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from isoflop.config.fields import record
from isoflop.errors import UserError
from isoflop.slurm import commands
from isoflop.slurm.refusals import SiteRules
from isoflop.study.claims import hold
from isoflop.study.folder import Study
from isoflop.study.storage import load, save

PREPARE, FINISH = "prepare", "finish"
LOCK_POLL_SECONDS = 0.1


@record
class TaskRuns:
    """What one array task trains."""

    study: str
    job: str
    runs: tuple[str, ...]


@record
class Submission:
    token: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    label: Annotated[str, Field(pattern=r"^[\w+-]+$")]
    cache_dir: str
    studies: tuple[str, ...]
    """The folders of the studies at submission. A copy of one elsewhere does not own the jobs."""
    plans: tuple[str, ...]
    parts: dict[str, tuple[TaskRuns, ...]]
    """There is one part for each sbatch call, in order. Only the arrays have tasks."""
    repairs: int = 0
    """How many rounds before this one found the token store damaged."""
    terms: SiteRules = field(default_factory=SiteRules)

    @property
    def folder(self) -> Path:
        return Path(self.cache_dir, "submissions", self.token)

    @property
    def requests_file(self) -> Path:
        return self.folder / "requests.json"  # named as in 0.2.0, whose submissions may still be in the queue

    def job_name(self, part: str) -> str:
        return f"{self.label}.{self.token}.{part}"

    def log_file(self, part: str, index: int | str = 0) -> Path:
        name = "run.log" if part in (PREPARE, FINISH) else f"slurm-{self.token}-{part}_{index}.log"
        return Path(self.studies[0], "logs", name)

    def _record_files(self) -> list[Path]:
        return [Path(study, "slurm", f"{self.token}.json") for study in self.studies]

    def save(self) -> None:
        """Write the records. Do so before any job is submitted, so that none is ever in the queue unrecorded."""
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700)
        self.log_file(FINISH).parent.mkdir(exist_ok=True)
        for file in (self.folder / "submission.json", *self._record_files()):
            save(file, self)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        for file in self._record_files():
            file.unlink(missing_ok=True)


@dataclass(frozen=True)
class Queued:
    entry: commands.Entry
    submission: Submission
    part: str

    @property
    def work(self) -> TaskRuns | None:
        tasks = self.submission.parts[self.part]
        return tasks[self.entry.index] if self.entry.index < len(tasks) else None


def task_file(folder: Path, part: str, index: int) -> Path:
    return folder / part / f"{index}.json"


def submissions(studies: Iterable[Study]) -> list[Submission]:
    found = {}
    for study in studies:
        for file in study.path.glob("slurm/*.json"):
            with suppress(FileNotFoundError):
                submission = load(file, Submission, "Cancel its jobs with scancel, then delete it.")
                if str(study.path) in submission.studies:
                    found[submission.token] = submission
    return list(found.values())


def queued(recorded: Sequence[Submission]) -> list[Queued]:
    """List the jobs of these submissions that Slurm has yet to end, but for the job that asks."""
    if not commands.is_installed():
        return []
    named = {submission.job_name(part): (submission, part) for submission in recorded for part in submission.parts}
    try:
        entries = commands.queue(named)
    except UserError as error:
        raise UserError(f"Slurm does not say what is in its queue ({error}). Try again when it answers.") from None
    return [Queued(entry, *named[entry.name]) for entry in entries if entry.id != commands.own_id()]


@contextmanager
def queue_lock(studies: Sequence[Study]) -> Iterator[None]:
    """One command at a time reads the queue and changes it, so that two never submit the same run."""
    with ExitStack() as stack:
        for study in sorted(studies, key=lambda study: study.path):
            while not stack.enter_context(hold(study.claim_file("driver-slurm"))):
                time.sleep(LOCK_POLL_SECONDS)
        yield


def forget_ended(studies: Sequence[Study], keep: Submission | None = None) -> list[Queued]:
    """Delete the submissions whose jobs have all ended, and return the jobs of the rest. Hold `queue_lock` for it."""
    recorded = submissions(studies)
    live = queued(recorded)
    tokens = {job.submission.token for job in live} | ({keep.token} if keep else set())
    for submission in recorded:
        if submission.token not in tokens:
            submission.delete()
    return live
