"""What passes between a launcher and a worker: frozen JSON files in a folder of their own, the inbox."""

import errno
import json
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from isoflop.config.fields import from_plain, record, to_plain
from isoflop.config.schema import TrainConfig
from isoflop.files import write_atomic
from isoflop.planning.runs import Run
from isoflop.planning.speed import Rates

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
GRACE_SECONDS = 120.0
"""How long a worker that is to end has for its checkpoint."""


@record
class Cap:
    """A limit on the device time of some studies together."""

    studies: tuple[str, ...]
    seconds: float


@record
class Task:
    """Missing runs of one job."""

    study: str
    cache_dir: str
    runs: tuple[Run, ...]
    """Shortest first."""
    train: TrainConfig
    cap: Cap | None = None
    later: tuple[Run, ...] = ()
    """The job's longer runs, which follow in later tasks and also gain from compiling."""
    probe: bool = False
    """Only time a few steps of the first run, on random tokens. `study` is then a scratch folder."""

    @property
    def job(self) -> str:
        return self.runs[0].job

    @property
    def folder(self) -> Path:
        return Path(self.study, "jobs", self.job)

    @property
    def suspect_file(self) -> Path:
        """Exists while the self-check tries a part of the fast path."""
        return self.folder / "suspect.json"


Ending = Literal["done", "claimed", "stopped", "capped", "disk_full", "damaged", "refused", "failed"]
"""`claimed`: another live worker has the job. `damaged`: its tokens are. `refused`: the device cannot do what is asked.
`failed`: another try would end the same way."""


@record
class Outcome:
    ending: Ending
    message: str = ""
    rates: Rates | None = None
    """What a probe measured."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Inbox:
    """Files, because `accelerate launch` passes on neither signals nor exit codes."""

    path: Path

    @property
    def driver_file(self) -> Path:
        """The launcher's claim. When it is released, or the launcher dies, the worker checkpoints and ends."""
        return self.path / "driver.json"

    @property
    def alive_file(self) -> Path:
        """Touched whenever the worker gets somewhere."""
        return self.path / "alive"

    def send(self, task: Task) -> None:
        self.alive_file.touch()
        write_atomic(self.path / "task.json", json.dumps(to_plain(task)), durable=False)

    def answer(self, outcome: Outcome) -> None:
        write_atomic(self.path / "outcome.json", json.dumps(to_plain(outcome)), durable=False)

    def take_task(self) -> Task | None:
        plain = self._take("task.json")
        return from_plain(Task, plain) if plain else None

    def take_outcome(self) -> Outcome | None:
        plain = self._take("outcome.json")
        return from_plain(Outcome, plain) if plain else None

    def _take(self, name: str) -> object:
        if not (file := self.path / name).exists():
            return None
        plain = json.loads(file.read_bytes())
        file.unlink()
        return plain
