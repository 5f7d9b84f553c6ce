"""One task of a Slurm array: it trains one job through a Pool, and goes back in the queue if Slurm cuts it short."""

import os
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from isoflop.config.fields import record
from isoflop.config.launcher import LauncherConfig
from isoflop.errors import UserError
from isoflop.launch.devices import devices_for, nodes_for, visible_gpus
from isoflop.launch.pool import Pool, reached
from isoflop.launch.process import Worker, launch_of
from isoflop.slurm import commands
from isoflop.slurm.nodes import SpreadWorker
from isoflop.slurm.submission import dump, load, task_file
from isoflop.study.device_time import is_spent
from isoflop.study.folder import Study
from isoflop.study.records import Failure
from isoflop.study.tasks import Ending, Task

REQUEUED = ("timeout", "preempted")


@record
class Attempt:
    """How a task's latest start ended. Without `sacct`, this is all that the job after it can know."""

    ending: Ending | commands.Cause | None = None
    """None if it is still at work, or was killed outright."""
    began_at: str = ""
    """What the job had on disk."""
    stalls: int = 0
    """The starts in a row, before this one, that ran out of time and got nowhere."""

    def stalled(self, study: Study, task: Task) -> bool:
        return self.ending == "timeout" and self.began_at == reached(study, task)


def latest_attempt(file: Path) -> Attempt:
    """For the task in `file`."""
    with suppress(FileNotFoundError, UserError):
        return load(file.with_suffix(".attempt"), Attempt)
    return Attempt()


STALLED = Failure(
    message="It reached Slurm's time limit without a new checkpoint. Keep train.checkpoint_minutes set, and allow "
    "a longer limit (launcher.options=--time=...) or an earlier warning (launcher.warning_seconds)."
)


def say(text: str) -> None:
    print(time.strftime("%Y-%m-%d %H:%M:%S"), text, flush=True)


def supervise(folder: Path, part: str, index: int) -> int:
    """Returns the exit code."""
    signals: set[int] = set()
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.add(received))
    file, launcher = task_file(folder, part, index), load(folder / "launcher.json", LauncherConfig)
    task, last = load(file, Task), latest_attempt(file)
    study = Study.open(task.study)
    began_at = reached(study, task)
    stalls = last.stalls + (last.ending == "timeout") if last.began_at == began_at else 0

    def note(ending: Ending | commands.Cause | None) -> None:
        with suppress(OSError):  # a full disk
            dump(file.with_suffix(".attempt"), Attempt(ending=ending, began_at=began_at, stalls=stalls))

    def cause() -> commands.Cause:
        note(found := commands.cause_of_signal(terminated=signal.SIGTERM in signals))
        return found

    note(None)
    gpus = f", GPU {os.environ['CUDA_VISIBLE_DEVICES']}" if os.environ.get("CUDA_VISIBLE_DEVICES") else ""
    say(f"Slurm job {commands.own_id()} on {socket.gethostname()}{gpus}: {'; '.join(run.name for run in task.runs)}")
    ending: Ending = "done"
    try:
        if stalls > launcher.retries and study.missing(task.runs):
            raise UserError(STALLED.message)
        with _pool(task, launcher, study, folder) as pool:
            ending = _needless(study, task) or pool.run([task], stop=lambda: bool(signals))
            if signals:
                cause()  # now, in case SIGKILL comes before the checkpoint is whole
                say("Slurm is ending this job. Writing a checkpoint.")
    except UserError as error:
        study.save_failure(task.job, Failure(message=str(error)))
        say(f"{task.runs[0].name} failed. {error}")
        ending = "failed"
    if signals and ending == "stopped" and study.missing(task.runs) and not study.stop_file.exists():
        say(f"Cut short: {(why := cause())}.")
        if why in REQUEUED:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            commands.requeue()
        return 1
    note(ending)
    left = len(study.missing(task.runs))
    say(f"Ended ({ending}) with {len(task.runs) - left} of {len(task.runs)} runs finished.")
    return int(bool(left) and ending not in ("stopped", "capped"))


def _needless(study: Study, task: Task) -> Ending | None:
    """A worker would find this out too, after its seconds of start-up on a GPU."""
    if not study.missing(task.runs):
        return "done"
    if study.stop_file.exists():
        return "stopped"
    return "capped" if is_spent(task.cap) else None


def _pool(task: Task, launcher: LauncherConfig, study: Study, folder: Path) -> Pool:
    # No compile cache of ours: cache_dir is a network disk here, and torch's default is the node's own.
    launch, logs = launch_of(launcher, task.train.device), study.path / "logs"

    def spawn(devices: Sequence[str]) -> Worker:
        if nodes_for(task, launcher) > 1:
            return SpreadWorker(devices, launch, logs, inbox_dir=folder)
        return Worker(devices, launch, logs)

    count = devices_for(task, launcher)
    return Pool(launcher, [str(rank) for rank in range(count)] if launch.cpu else visible_gpus(count), spawn, say)


if __name__ == "__main__":
    try:
        sys.exit(supervise(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
    except UserError as error:
        sys.exit(f"isoflop: {error}")
