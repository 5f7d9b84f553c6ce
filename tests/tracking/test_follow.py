"""Real logging processes, beside a command that ends well or badly."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from isoflop.config.schema import WandbConfig
from isoflop.study.folder import Study
from isoflop.tracking.sync import following

KEY = "5ec7e7" + "a" * 34


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def loggers(pid):
    """The logging process and its wandb-core, once there are both."""
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            if "isoflop.tracking.serve" in child.cmdline() and (cores := child.children()):
                return [child, *cores]
    return []


def in_second_run(path):
    """The worker, once it has finished a study's first run and begun the next."""
    if list(path.glob("runs/*/result.json")):
        study = Study.open(path)
        run, status, _ = study.states()[-1]
        return status == "running" and psutil.Process(study.live_claims()[run.job].pid)
    return None


def test_a_killed_study_resumes_into_the_same_runs_and_leaks_nothing(tiny, tmp_path, offline, agrees_with_folder):
    study, secret = tmp_path / "study", "hunter2-not-for-wandb"
    subprocess.run(["git", "init", "-q", "."], check=True)
    (tmp_path / "config-defaults.yaml").write_text(f"token:\n  value: {secret}\n")
    subprocess.run(["git", "add", "config-defaults.yaml"], check=True)
    overrides = [*tiny, f"dir={study}", "wandb.mode=auto", "sweep.budgets=[5e8,2e9]", "sweep.sizes=[{width:8}]"]
    command = [sys.executable, "-m", "isoflop", "run", *overrides, f"launcher.on_finish='true {secret}'"]
    environment = os.environ | {"HF_TOKEN": secret, "WANDB_API_KEY": KEY, "WANDB_SAVE_CODE": "true"}

    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as first:
        worker = until(lambda: in_second_run(study))
        worker.suspend()
        until(lambda: len(list(study.glob("wandb/offline-run-*"))) == 2)
        family = psutil.Process(first.pid).children(recursive=True)
        watchers = loggers(first.pid)
        for process in (first, *(process for process in family if process not in watchers)):
            process.kill()
    assert len(list(study.glob("runs/*/result.json"))) == 1
    assert len(watchers) == 2
    until(lambda: not any(map(alive, watchers)))

    second = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert second.returncode == 0 and "runs offline in study/wandb" in second.stderr, second.stderr
    agrees_with_folder(study)
    kinds = {record["type"] for logged in offline(study).values() for record in logged.records}
    assert not kinds & {"environment", "output", "output_raw", "stats"}
    assert {path.name for path in study.glob("wandb/offline-run-*/files/*")} <= {"media"}
    for file in filter(lambda path: path.is_file(), study.rglob("*")):
        assert secret.encode() not in (content := file.read_bytes()) and KEY.encode() not in content, file


def test_the_end_logs_what_the_block_left_in_every_study(lab, agrees_with_folder):
    labs, said = [lab(), lab()], []
    with following([made.study for made in labs], WandbConfig(), said.append):
        for made in labs:
            made.finish_all()
    assert [text.split(" in ")[0] for text in said[-2:]] == ["W&B: 2 runs offline"] * 2
    for made in labs:
        agrees_with_folder(made.study.path)


def test_an_exception_skips_the_last_pass_and_leaves_nothing(lab, tmp_path, monkeypatch):
    made, said = lab().finish_all(), []
    (made.study.path / "fit.json").write_text("{")
    (scratch := tmp_path / "t").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with pytest.raises(KeyboardInterrupt), following([made.study], WandbConfig(), said.append):
        processes = until(lambda: loggers(os.getpid()))
        raise KeyboardInterrupt
    until(lambda: not any(map(alive, processes)))
    assert not said and not list(scratch.iterdir())


@pytest.mark.parametrize("trouble", ["down", "frozen", "killed"])
def test_the_block_ends_whatever_wandb_does(lab, monkeypatch, trouble):
    monkeypatch.setattr("isoflop.tracking.sync.FOLLOW_IDLE_SECONDS", 0.5)
    monkeypatch.setattr("isoflop.tracking.process.EXIT_SECONDS", 0.1)
    study, said = lab().finish_all().study, []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        with following([study], WandbConfig(mode="online"), said.append):
            processes = until(lambda: loggers(os.getpid()))
            if trouble != "down":
                processes[0].send_signal(signal.SIGSTOP if trouble == "frozen" else signal.SIGKILL)
    assert said[-1].startswith("W&B is behind") and "isoflop sync" in said[-1]
    until(lambda: not any(map(alive, processes)))


@pytest.mark.parametrize(("mode", "variable"), [("disabled", "offline"), ("auto", "disabled")])
def test_disabled_starts_nothing(lab, monkeypatch, mode, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    study, said, before = lab().finish_all().study, [], psutil.Process().children()
    with following([study], WandbConfig(mode=mode), said.append):
        assert psutil.Process().children() == before
    assert not said and not (study.path / "wandb").exists()


def test_the_command_itself_never_imports_wandb():
    code = "import sys, isoflop.tracking.sync; sys.exit('wandb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_ctrl_c_skips_a_long_wait_and_nothing_else(lab, monkeypatch):
    monkeypatch.setattr("isoflop.tracking.process.QUIET_SECONDS", 0)
    monkeypatch.setattr("isoflop.tracking.process.EXIT_SECONDS", 0.1)
    said = []

    def say(text):
        said.append(text)
        if "Ctrl-C" in text:
            raise KeyboardInterrupt

    with following([lab().finish_all().study], WandbConfig(), say):
        processes = until(lambda: loggers(os.getpid()))
        processes[0].suspend()
    assert "the wait was skipped" in said[-1]
    until(lambda: not any(map(alive, processes)))
