"""Time the demo with W&B offline and disabled, and say what the logging itself cost.

Two demos differ by more than the logging does, so the cost is also counted directly: the CPU time of the logging
processes, spread over the machine's cores, and the wait for them after the answer is printed.
An argument is a mode to train the demo in, or the folder of a finished demo, which skips the training.

Example: python scripts/bench/tracking.py offline disabled
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from isoflop.config.schema import WandbConfig
from isoflop.study.folder import Study
from isoflop.tracking.sync import following

ISOFLOP = [sys.executable, "-m", "isoflop"]
os.environ["WANDB_MODE"] = "offline"


def sample_logging(command: subprocess.Popen[str], seconds: dict[int, float]) -> None:
    processes: list[psutil.Process] = []
    while command.returncode is None:
        with suppress(psutil.Error):
            if len(processes) < 2:
                children = psutil.Process(command.pid).children()
                loggers = [child for child in children if "isoflop.tracking.serve" in child.cmdline()]
                cores = [core for logger in loggers for core in logger.children() if core.name() == "wandb-core"]
                processes = loggers + cores
            seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in processes}
        time.sleep(0.02 if len(processes) == 2 else 0.25)


def demo(study: Path, mode: str) -> None:
    cpu: dict[int, float] = {}
    start = time.monotonic()
    arguments = [*ISOFLOP, "run", f"dir={study}", f"wandb.mode={mode}"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as command:
        threading.Thread(target=sample_logging, args=(command, cpu), daemon=True).start()
        lines = [(time.monotonic(), line) for line in command.stdout]
    wall = time.monotonic() - start
    assert command.returncode == 0, "".join(line for _, line in lines)
    print(f"demo, W&B {mode}: {wall:.1f} s")
    if mode == "offline":
        assert "runs offline" in lines[-1][1], lines[-1][1]
        wait, used, cores = lines[-1][0] - lines[-2][0], sum(cpu.values()), len(os.sched_getaffinity(0))
        added = used / cores + wait
        print(f"  logging: {used:.2f} s of CPU, {wait:.2f} s of waiting at the end")
        print(f"  so at most {added:.2f} s on {cores} cores, or {added / (wall - added):.1%}")


def timed(*arguments: str | Path) -> float:
    start = time.monotonic()
    subprocess.run([*ISOFLOP, *map(str, arguments)], check=True, capture_output=True)
    return time.monotonic() - start


def last_pass(study: Study) -> float:
    """The wait at the end of a command, for the fit with its report and figures."""
    shutil.rmtree(study.path / "wandb", ignore_errors=True)
    with following([study], WandbConfig(), lambda text: None):
        while len(list(study.path.glob("wandb/logged/offline/[!.]*"))) < len(study.runs()):
            time.sleep(0.5)
        start = time.monotonic()
    return time.monotonic() - start


def finished(study: Path) -> None:
    waits = sorted(last_pass(Study.open(study)) for _ in range(5))
    print(f"the last pass: {waits[2]:.2f} s (five tries, {waits[0]:.2f} to {waits[-1]:.2f})")
    for mode in ("offline", "disabled"):
        seconds = min(timed("run", f"dir={study}", f"wandb.mode={mode}") for _ in range(2))
        print(f"the finished demo again, W&B {mode}: {seconds:.2f} s")
    print(f"sync with nothing new: {timed('sync', study):.2f} s")
    shutil.rmtree(study / "wandb")
    print(f"sync of the whole demo: {timed('sync', study):.2f} s")


def main() -> None:
    for mode in sys.argv[1:] or ("offline", "disabled"):
        with tempfile.TemporaryDirectory() as folder:
            study = Path(folder, "demo")
            if mode in ("offline", "disabled"):
                demo(study, mode)
            else:
                shutil.copytree(mode, study, symlinks=True)
            if mode != "disabled":
                finished(study)


if __name__ == "__main__":
    main()
