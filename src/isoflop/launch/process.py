"""One worker: an `accelerate launch` and the ranks under it."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from isoflop.config.fields import record
from isoflop.config.launcher import LauncherConfig
from isoflop.errors import UserError
from isoflop.launch.entry import launcher_file
from isoflop.study.claims import hold, holder
from isoflop.study.tasks import STOP_SIGNALS, Inbox

TAIL_LINES = 20
FOREIGN = re.compile(r"(ACCELERATE|PMI|OMPI|PET)_.*|(LOCAL_)?(RANK|WORLD_SIZE)")
"""These variables describe some other launch, so workers do not inherit them."""


@record
class Launch:
    """How a worker is started, on whichever devices."""

    cpu: bool
    python: tuple[str, ...]
    """The interpreter, with any wrapper before it."""
    compile_cache: str | None


def launch_of(launcher: LauncherConfig, device: str, compile_cache: Path | None = None) -> Launch:
    words = [*shlex.split(launcher.wrapper or ""), launcher.python or sys.executable]
    python = tuple(map(os.path.expanduser, words))
    if not shutil.which(python[0]):  # not named in the message, which may be stored: it could be TOKEN=...
        raise UserError(
            "Cannot start a worker: the program that launcher.wrapper or launcher.python names is not here."
        )
    return Launch(cpu=device == "cpu", python=python, compile_cache=str(compile_cache) if compile_cache else None)


def launch_command(inbox: Inbox, ranks: int, launch: Launch, across: Mapping[str, object] | None = None) -> list[str]:
    """Build the command, with a config file of every setting: Accelerate would silently read the user's own."""
    settings = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if ranks > 1 else "NO",  # also for CPU ranks: see ACCELERATE_USE_CPU
        "num_processes": ranks,
        "num_machines": 1,
        "main_process_port": 0,  # any free one
        "mixed_precision": "no",
        "use_cpu": launch.cpu and ranks == 1,
        "machine_rank": 0,
        **(across or {}),
    }
    (config_file := inbox.path / f"accelerate-{settings['machine_rank']}.json").write_text(json.dumps(settings))
    accelerate = [*launch.python, "-P", "-m", "isoflop.launch.entry", "--config_file", str(config_file)]
    return [*accelerate, "--module", "isoflop.training.worker", str(inbox.path), "--since", str(time.time())]


def worker_environment(devices: Sequence[str], launch: Launch) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not FOREIGN.fullmatch(name)}
    return {
        **({"TORCHINDUCTOR_CACHE_DIR": launch.compile_cache} if launch.compile_cache else {}),
        **inherited,
        "CUDA_VISIBLE_DEVICES": "" if launch.cpu else ",".join(devices),
        "ACCELERATE_USE_CPU": str(launch.cpu),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "PYTHONSAFEPATH": "1",  # a user's own random.py or datasets/ in the working directory is not ours to import
        "PYTHONUNBUFFERED": "1",
    }


class Worker:
    def __init__(self, devices: Sequence[str], launch: Launch, log_dir: Path, inbox_dir: Path | None = None) -> None:
        self.devices = tuple(devices)
        self.inbox = Inbox(Path(tempfile.mkdtemp(prefix="isoflop-", dir=inbox_dir)))
        self.log_file = log_dir / f"worker-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}.log"
        self._driving = ExitStack()
        self._driving.enter_context(hold(self.inbox.driver_file))
        log_dir.mkdir(parents=True, exist_ok=True)
        # A wrapper starts with the signals blocked, as `entry` blocks them. Its own session keeps the terminal's away.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with self.log_file.open("ab") as log:
                self._process = subprocess.Popen(
                    self.command(launch),
                    env=worker_environment(devices, launch),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def command(self, launch: Launch) -> list[str]:
        return launch_command(self.inbox, len(self.devices), launch)

    @property
    def has_ended(self) -> bool:
        return self._root() is None

    def _root(self) -> int | None:
        """The id of the worker's topmost live process. A wrapper may die while its ranks checkpoint."""
        if self._process.poll() is None:
            return self._process.pid
        launcher = holder(launcher_file(self.inbox.path))
        return launcher.pid if launcher else None

    @property
    def silent_seconds(self) -> float:
        return time.time() - self.inbox.alive_file.stat().st_mtime

    def log_tail(self) -> str:
        """The last lines before the launcher's own account of its child's death, which says nothing new."""
        text = self.log_file.read_text(errors="replace") if self.log_file.exists() else ""
        launcher = text.rfind("accelerate/commands/launch.py")
        cut = text.rfind("Traceback (most recent call last)", 0, launcher) if launcher >= 0 else len(text)
        lines = text[:cut].splitlines()[-TAIL_LINES:]
        return "\n".join([*lines, *text[cut:].splitlines()[-1:]])

    def ask_to_end(self) -> None:
        """Tell the worker to checkpoint and end."""
        self._driving.close()

    def kill(self) -> None:
        """Kill the worker and its ranks, or clean up after one that has ended by itself."""
        self.ask_to_end()
        if pid := self._root():
            with suppress(psutil.Error):
                # With several ranks, each has a session of its own.
                for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                    with suppress(psutil.Error):
                        process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.inbox.path, ignore_errors=True)
