"""Who is working on what. A claim only saves work: a wrong guess about one never harms a result."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from isoflop.files import write_atomic, write_if_absent

BEAT_SECONDS = 5.0
LAPSE_SECONDS = 90.0
"""A claim from another host lapses after this much silence. NFS may show a file's age a minute late."""


@dataclass(frozen=True)
class Claim:
    host: str
    pid: int
    started: float
    """The time at which the process began, in seconds since boot: a pid is used again."""
    slurm_job: str | None
    path: str
    """The path at which the claim was made: one that was copied with its study does not hold there."""
    made: float = field(default_factory=time.time)


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def holder(path: Path) -> Claim | None:
    """The claim at `path`, if its process is alive."""
    try:
        claim = Claim(**json.loads(path.read_bytes()))
        if claim.host != socket.gethostname():
            requeued = claim.slurm_job is not None and claim.slurm_job == os.environ.get("SLURM_JOB_ID")
            return None if requeued or time.time() - path.stat().st_mtime > LAPSE_SECONDS else claim
        process = psutil.Process(claim.pid)
        alive = abs(_started(process) - claim.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        return claim if alive and claim.path == str(path.resolve()) else None
    except (FileNotFoundError, ValueError, TypeError, psutil.Error):
        return None


@contextmanager
def heartbeat(beat: Callable[[], object], seconds: float = BEAT_SECONDS) -> Iterator[None]:
    """Call `beat` from a thread, every so often and once more at the end. A failing disk does not stop it."""
    ended = threading.Event()

    def loop() -> None:
        last = False
        while not last:
            last = ended.wait(seconds)
            with suppress(OSError):
                beat()

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _mine(path: Path) -> Claim:
    job = os.environ.get("SLURM_JOB_ID")
    return Claim(socket.gethostname(), os.getpid(), _started(psutil.Process()), job, str(path.resolve()))


def announce(path: Path) -> None:
    """Be the `holder` of `path`, as seen from this host, for the rest of this process's life, through `exec` too."""
    write_atomic(path, json.dumps(asdict(_mine(path))), durable=False)


@contextmanager
def hold(path: Path) -> Iterator[bool]:
    """Claim `path` for this process while the block runs. Yields False if a live process has it."""
    mine = _mine(path)
    if path.exists() and holder(path) is None:
        path.unlink(missing_ok=True)
    if not write_if_absent(path, json.dumps(asdict(mine))):
        yield False
        return
    try:
        with heartbeat(lambda: os.utime(path)):
            yield True
    finally:
        if holder(path) == mine:
            path.unlink(missing_ok=True)
