"""One round on Slurm: a record in each study of what was queued, and a private folder that the jobs read.

A launcher's shell lines and options may hold credentials, so all that holds them stays in the private folder.
"""

import json
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field

from isoflop.config.fields import from_plain, record, to_plain
from isoflop.errors import UserError
from isoflop.files import write_atomic
from isoflop.slurm import commands
from isoflop.slurm.refusals import Terms
from isoflop.study.claims import hold
from isoflop.study.folder import Study

T = TypeVar("T")

PREPARE, FINISH = "prepare", "finish"
TURN_SECONDS = 0.1


@record
class Work:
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
    """Where they were. The jobs are not those of a copy."""
    plans: tuple[str, ...]
    parts: dict[str, tuple[Work, ...]]
    """Each sbatch call, in order. Only the arrays have work."""
    repairs: int = 0
    """How many rounds before this one found the token store damaged."""
    terms: Terms = field(default_factory=Terms)

    @property
    def folder(self) -> Path:
        return Path(self.cache_dir, "submissions", self.token)

    def job_name(self, part: str) -> str:
        return f"{self.label}.{self.token}.{part}"

    def log_file(self, part: str, index: int | str = 0) -> Path:
        name = "run.log" if part in (PREPARE, FINISH) else f"slurm-{self.token}-{part}_{index}.log"
        return Path(self.studies[0], "logs", name)

    def record_files(self) -> list[Path]:
        return [Path(study, "slurm", f"{self.token}.json") for study in self.studies]


@dataclass(frozen=True)
class Queued:
    entry: commands.Entry
    submission: Submission
    part: str

    @property
    def work(self) -> Work | None:
        tasks = self.submission.parts[self.part]
        return tasks[self.entry.index] if self.entry.index < len(tasks) else None


def dump(file: Path, value: Any) -> None:
    write_atomic(file, json.dumps(to_plain(value)), durable=False)


def load(file: Path, cls: type[T]) -> T:
    try:
        return from_plain(cls, json.loads(file.read_bytes()))
    except ValueError:
        raise UserError(f"{file} is damaged.") from None


def task_file(folder: Path, part: str, index: int) -> Path:
    return folder / part / f"{index}.json"


def save(submission: Submission) -> None:
    """Before any job is submitted, so that none is ever in the queue unrecorded."""
    submission.folder.parent.mkdir(parents=True, exist_ok=True)
    submission.folder.mkdir(mode=0o700)
    submission.log_file(FINISH).parent.mkdir(exist_ok=True)
    for file in (submission.folder / "submission.json", *submission.record_files()):
        write_atomic(file, json.dumps(to_plain(submission)))


def forget(submission: Submission) -> None:
    shutil.rmtree(submission.folder, ignore_errors=True)
    for file in submission.record_files():
        file.unlink(missing_ok=True)


def submissions(studies: Iterable[Study]) -> list[Submission]:
    found = {}
    for study in studies:
        for file in study.path.glob("slurm/*.json"):
            try:
                submission = load(file, Submission)
            except FileNotFoundError:
                continue
            except UserError as error:
                raise UserError(f"{error} Cancel its jobs with scancel, then delete it.") from None
            if str(study.path) in submission.studies:
                found[submission.token] = submission
    return list(found.values())


def queued(recorded: Sequence[Submission]) -> list[Queued]:
    """Their jobs that Slurm has yet to end, but for the one that asks."""
    if not commands.is_installed():
        return []
    named = {submission.job_name(part): (submission, part) for submission in recorded for part in submission.parts}
    try:
        entries = commands.queue(named)
    except UserError as error:
        raise UserError(f"Slurm does not say what is in its queue ({error}). Try again when it answers.") from None
    return [Queued(entry, *named[entry.name]) for entry in entries if entry.id != commands.own_id()]


@contextmanager
def turn(studies: Sequence[Study]) -> Iterator[None]:
    """One command at a time reads the queue and changes it, so that two never submit the same run."""
    with ExitStack() as stack:
        for study in sorted(studies, key=lambda study: study.path):
            while not stack.enter_context(hold(study.claim_file("driver-slurm"))):
                time.sleep(TURN_SECONDS)
        yield


def forget_ended(studies: Sequence[Study], keep: Submission | None = None) -> list[Queued]:
    """Returns the jobs of the rest. Call it in one's `turn`."""
    recorded = submissions(studies)
    live = queued(recorded)
    tokens = {job.submission.token for job in live} | ({keep.token} if keep else set())
    for submission in recorded:
        if submission.token not in tokens:
            forget(submission)
    return live
