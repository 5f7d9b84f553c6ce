"""Starts, hears and ends the logging process, so that nothing W&B does can hold up the command."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import psutil

from isoflop.config.schema import WandbConfig
from isoflop.study.folder import Study
from isoflop.tracking.result import SyncResult

EXIT_SECONDS = 1.0
"""The process has this long to close its open runs, once the command has gone."""
QUIET_SECONDS = 3.0
"""The last update gets this long without a word to the user, even from a W&B that is already failing."""

OTHER_RUN_VARIABLES = ("RUN_ID", "SERVICE", "SWEEP_", "LAUNCH", "CONFIG_PATHS", "RESUME", "FORK_FROM", "DOCKER", "GIT_")
"""These WANDB_ variables describe some other run. Under a sweep agent's, the client ignores the ids it is given."""


def environment(settings: WandbConfig) -> dict[str, str]:
    """Build the process's environment. As in `wandb.init`, the config outranks W&B's variables and settings files."""
    foreign = tuple(f"WANDB_{name}" for name in OTHER_RUN_VARIABLES)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    chosen = {
        f"WANDB_{key.upper()}": getattr(settings, key)
        for key in ("mode", "entity", "project")
        if getattr(settings, key) != getattr(WandbConfig(), key)
    }
    fixed = {"WANDB_SILENT": "true", "WANDB_SAGEMAKER_DISABLE": "true", "OPENBLAS_NUM_THREADS": "1"}
    return {"WANDB_ERROR_REPORTING": "false"} | inherited | chosen | fixed


def kill_descendants(pid: int) -> None:
    """Kill a process's descendants one by one: wandb-core starts its own session, out of a process group's reach."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


class LoggerProcess:
    """Speaks to `isoflop.tracking.serve`. A line on its input asks for the last update, and closing that stops it."""

    def __init__(
        self, child: subprocess.Popen[bytes], studies: Sequence[Study], say: Callable[[str], None], live: bool
    ) -> None:
        self._child, self._say = child, say
        self._reports = {str(study.path): SyncResult(str(study.path)) for study in studies}
        self._last_report, self._finishing, self._done = time.monotonic(), not live, False
        self._said: set[str] = set()
        self._ended = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines, ExitStack() as stack:
            stack.callback(self._ended.set)
            for line in lines:
                if (fields := json.loads(line)) is None:
                    self._done = True
                    return
                report = SyncResult(**fields)
                self._reports[report.study], self._last_report = report, time.monotonic()
                if report.url:
                    self.say_once(report.url, f"W&B: {report.url}")
                if report.problem:
                    self.say_once("problem", f"W&B: {report.problem}. Training goes on, and W&B will be tried again.")

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said and not self._finishing:
            self._said.add(topic)
            self._say(text)

    @property
    def reports(self) -> list[SyncResult]:
        return list(self._reports.values())

    def is_alive(self) -> bool:
        return not self._ended.is_set()

    def finish(self, idle_limit: float, limit: float) -> list[SyncResult]:
        """Have the rest logged. Gives up after `idle_limit` seconds without progress, or `limit` seconds in all."""
        assert self._child.stdin
        self._finishing, start = True, time.monotonic()
        with suppress(BrokenPipeError):
            self._child.stdin.write(b"\n")

        def is_worth_waiting() -> bool:
            in_time = time.monotonic() < min(self._last_report + idle_limit, start + limit)
            return self.is_alive() and in_time and not any(report.problem for report in self.reports)

        why = "it did not answer in time"
        try:
            self._ended.wait(min(idle_limit, QUIET_SECONDS))
            if is_worth_waiting():
                self._say("Waiting for W&B. Ctrl-C skips that, and loses nothing.")
            while is_worth_waiting():
                self._ended.wait(0.1)
        except KeyboardInterrupt:
            why = "the wait was skipped"
        if self._done:
            return self.reports
        why = why if self.is_alive() else "the process that logs to it ended early"
        return [replace(report, problem=report.problem or why) for report in self.reports]


@contextmanager
def start_logger(
    studies: Sequence[Study], settings: WandbConfig, say: Callable[[str], None], live: bool
) -> Iterator[LoggerProcess]:
    """Run the logging process for as long as the block. Unless it is `live`, it makes one update and ends."""
    paths = [str(study.path) for study in studies]
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "isoflop.tracking.serve", "live" if live else "once", *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        # Artifacts are staged in the data folder until they are uploaded, which offline may be never.
        env={"WANDB_DATA_DIR": str(studies[0].path / "wandb")} | environment(settings),
        process_group=0,  # Ctrl-C and a hang-up are the command's to handle
    )
    assert child.stdin
    try:
        yield LoggerProcess(child, studies, say, live)
    finally:
        try:
            child.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                child.wait(2 * EXIT_SECONDS)
        finally:
            if child.poll() is None:
                kill_descendants(child.pid)
                child.kill()
                child.wait()
