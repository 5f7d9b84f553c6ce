"""Studies on a real Slurm."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
from itertools import takewhile
from pathlib import Path

import psutil
import pytest

import isoflop
from isoflop.slurm.submission import submissions
from isoflop.study.device_time import device_time_used
from isoflop.study.folder import Study

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("cluster")]

ONE_JOB = "sweep.sizes=[{width:16}]"
HELD = "launcher.options=--hold"


@pytest.fixture
def idle_worker(tmp_path):
    """An override for a worker that trains nothing, and ends when it is told to."""
    (worker := tmp_path / "worker").write_text('#!/bin/sh\nwhile [ -e "$8/driver.json" ]; do sleep 0.1; done\n')
    worker.chmod(0o755)
    return f"launcher.python={worker}"


def queue(folder, part="train"):
    return {entry.id for entry in isoflop.status(folder).slurm if entry.name.rpartition(".")[2].startswith(part)}


def show(cluster, job):
    return dict(re.findall(r"(\S+?)=(\S*)", cluster("scontrol", "--oneliner", "show", "job", job)))


def test_preempted_and_out_of_time_a_study_ends_as_it_does_locally(
    cluster, submit, folder, local, losses, until, ended, logs, in_mid_run
):
    """The partition allows a minute. A worker is frozen, in place of training for so long."""
    short = ["launcher.partition=short", "launcher.cpu_partition=main", "launcher.options='--gres=gpu:a100:1'"]
    submit(*short, "launcher.retries=9")  # on a busy machine, starting can take all of the time before the warning
    assert {show(cluster, job)["TimeLimit"] for job in queue(folder)} == {"00:01:00"}
    first = until(folder, lambda: in_mid_run(folder))
    os.kill(first.pid, signal.SIGSTOP)  # Slurm sends SIGCONT before SIGTERM
    cluster("sbatch", "--wait", "--gres=gpu:a100:3", "--output=/dev/null", "--wrap=true")
    assert "DUE TO PREEMPTION" in logs(folder)

    def restarted():
        return next((c for c in Study.open(folder).live_claims().values() if c.slurm_job == first.slurm_job), None)

    second = until(folder, restarted)
    os.kill(second.pid, signal.SIGSTOP)
    log = next(file for file in folder.glob("logs/slurm-*") if f"JOB {first.slurm_job} " in file.read_text())
    until(folder, lambda: log.read_text().endswith("Writing a checkpoint.\n"))
    os.kill(second.pid, signal.SIGCONT)
    ended(folder)
    assert "Cut short: timeout" in log.read_text() and "DUE TO TIME LIMIT" not in log.read_text()
    assert log.read_text().count("Slurm job") >= 3
    assert losses(folder) == local and None not in local.values()
    assert (folder / "report.html").exists() and (folder / "fit.json").exists()
    assert "Submitted" not in logs(folder, "run.log")  # the tasks came back by themselves


def test_the_users_own_model_and_optimizer_end_as_they_do_locally(
    own_code, submit, small, folder, tmp_path, losses, ended
):
    own = [ONE_JOB, "sweep.budgets=[1e9]", *own_code]
    submit(*own)
    isoflop.run([*small, *own, f"dir={tmp_path / 'local'}"])
    ended(folder)
    assert losses(folder) == losses(tmp_path / "local") and None not in losses(folder).values()


@pytest.mark.parametrize("stays", ["", "sh -c '\\\"$@\\\"; exit' sh"], ids=["replaced", "dies first"])
def test_a_wrapper_that_clears_the_signal_mask_keeps_the_checkpoint(stays, submit, folder, until, logs):
    """Slurm signals every process of the job. The worker is frozen for longer than Accelerate would wait for it."""
    wrapper = f'launcher.wrapper="env --default-signal {stays}"'
    submit(ONE_JOB, "sweep.budgets=[1e11]", wrapper)
    study = Study.open(folder)
    job = study.runs()[0].job
    until(folder, lambda: study.progress(job))
    worker = psutil.Process(study.live_claims()[job].pid)
    family = list(takewhile(lambda each: "slurmstepd" not in each.name(), worker.parents()))
    worker.suspend()
    for process in (worker, *family):
        process.terminate()
    until(folder, lambda: "Writing a checkpoint" in logs(folder))
    assert not psutil.wait_procs([worker, family[0]], timeout=6)[0]
    worker.resume()
    until(folder, lambda: "Cut short" in logs(folder))
    assert list(folder.glob("jobs/*/checkpoints/*.safetensors"))


def test_one_job_on_two_nodes_matches_one_rank(submit, folder, local, losses, ended):
    submit(ONE_JOB, "sweep.budgets=[1e9]", "launcher.partition=pair", "launcher.nodes=2")
    ended(folder)
    ((run, _, result),) = Study.open(folder).states()
    assert result.execution.devices == 2
    assert result.loss == pytest.approx(local[run.id], rel=1e-6)


def test_a_job_comes_back_where_preemption_cancels_but_not_from_scancel(
    cluster, submit, folder, until, ended, logs, idle_worker
):
    options = ["launcher.partition=spot", "launcher.cpu_partition=main", "launcher.options='--gres=gpu:l40s:1'"]
    submit(ONE_JOB, *options, idle_worker, "launcher.on_finish='echo exit=$ISOFLOP_EXIT_CODE'")
    until(folder, lambda: logs(folder, "slurm-*").count("Slurm job") == 1)
    cluster("sbatch", "--wait", "--gres=gpu:l40s:1", "--output=/dev/null", "--wrap=true")
    until(folder, lambda: logs(folder, "slurm-*").count("Slurm job") == 2)
    cluster("scancel", *queue(folder))
    ended(folder)
    assert re.findall(r"Cut short: (\w+)", logs(folder, "slurm-*")) == ["preempted", "cancelled"]
    (failed,) = isoflop.status(folder).failed
    assert "cancelled" in failed.message and "exit=1" in logs(folder, "run.log")


@pytest.mark.parametrize("requeue", ["launcher.retries=0", "launcher.options=--no-requeue"])
def test_a_job_that_gets_nowhere_in_its_time_fails(requeue, cluster, submit, folder, until, ended, logs, idle_worker):
    submit(ONE_JOB, idle_worker, requeue)
    until(folder, lambda: list(folder.glob("logs/worker-*")))
    cluster("scancel", "--batch", "--signal=USR1", *queue(folder))
    ended(folder)
    (failed,) = isoflop.status(folder).failed
    assert "time limit without a new checkpoint" in failed.message and len(list(folder.glob("logs/worker-*"))) == 1


def test_where_a_job_may_not_requeue_the_last_job_submits_it_again(
    cluster, submit, folder, local, losses, until, ended, logs, in_mid_run
):
    submit(ONE_JOB, "launcher.options=--no-requeue")
    tasks = queue(folder)
    worker = until(folder, lambda: in_mid_run(folder))
    os.kill(worker.pid, signal.SIGSTOP)
    cluster("scancel", "--batch", "--signal=USR1", *tasks)
    until(folder, lambda: "Writing a checkpoint" in logs(folder))
    os.kill(worker.pid, signal.SIGCONT)
    ended(folder)
    assert "Could not requeue" in logs(folder) and "Submitted" in logs(folder, "run.log")
    assert losses(folder).items() <= local.items()


def test_submitting_again_adds_only_what_is_missing(cluster, submit, folder, cli):
    submit(HELD)
    first, follower = queue(folder), queue(folder, "finish")
    assert len(first) == 3
    assert "already in Slurm's queue" in submit(HELD).out
    assert (queue(folder), queue(folder, "finish")) == (first, follower)

    cluster("scancel", lost := min(first))
    assert "3 runs in 1 task" in submit(HELD).out
    second = queue(folder)
    assert len(second) == 3 and first - second == {lost}
    (follower,) = queue(folder, "finish")
    assert all(f"afterany:{job.partition('_')[0]}_" in show(cluster, follower)["Dependency"] for job in second)

    assert "3 runs in 3 tasks" in submit(HELD, "sweep.budgets=[1e9,2e9,6e9,8e9]").out
    longer = queue(folder) - second
    assert len(longer) == 3 and all(job in show(cluster, min(longer))["Dependency"] for job in second)

    assert "Cancelled 3" in submit(HELD).out
    assert queue(folder) == second
    assert "train1: 2 pending" in cli("status", folder).out
    assert {entry["id"] for entry in json.loads(cli("status", folder, "--json").out)["slurm"]} >= second


def test_arrays_keep_to_the_size_cap_and_the_throttle(cluster, submit, folder):
    submit(HELD, "sweep.seeds=[0,1,2,3]", "launcher.workers=2")
    tasks = queue(folder)
    one, two = sorted({task.partition("_")[0] for task in tasks}, key=int)
    assert len(tasks) == 12 and sum(task.startswith(f"{one}_") for task in tasks) == 8
    assert show(cluster, one)["ArrayTaskThrottle"] == show(cluster, two)["ArrayTaskThrottle"] == "2"
    assert f"afterany:{one}_" in show(cluster, two)["Dependency"]


def test_each_gpu_job_gets_the_gpus_of_its_size(cluster, submit, folder, until, logs):
    """No torch here can use them, so the worker is one that only says which it was given."""
    (worker := folder.parent / "worker").write_text('#!/bin/sh\necho "got $CUDA_VISIBLE_DEVICES."\nexec sleep 5\n')
    worker.chmod(0o755)
    gpus = ["train.device=cuda", "launcher.gpu_type=h100", "launcher.gpus_per_job=2", "launcher.large_params=1e4"]
    submit(*gpus, f"launcher.python={worker}", "launcher.retries=0")
    assert {show(cluster, job)["TimeLimit"] for job in queue(folder)} == {"00:15:00"}
    until(folder, lambda: logs(folder, "worker-*").count("got") == 3)
    given = [found.split(",") for found in re.findall(r"got (.*)\.", logs(folder, "worker-*"))]
    assert sorted(map(len, given)) == [1, 1, 2]
    assert sorted(gpu for gpus in given for gpu in gpus) == ["0", "1", "2", "3"]


def test_stop_empties_the_queue_and_the_same_command_goes_on(
    submit, folder, cli, local, losses, until, ended, in_mid_run, cache_dir
):
    command = ["sweep.sizes=[{width:12},{width:16}]", "launcher.workers=1"]
    submit(*command, f"launcher.on_finish='touch {folder.parent}/ended'")
    (submission,) = submissions([Study.open(folder)])
    shutil.copytree(folder, copy := folder.parent / "copy")
    assert isoflop.stop(copy) and queue(folder)
    until(folder, lambda: in_mid_run(folder))
    assert cli("stop", folder).code == 0
    now = isoflop.status(folder)
    assert not now.active and now.counts["queued"] >= 3 and not now.failed
    assert not submission.folder.exists() and not (folder.parent / "ended").exists()
    submit(*command, "launcher.workers=null")
    ended(folder)
    assert len(losses(folder)) == 6 and losses(folder).items() <= local.items()
    assert "6 done" in submit(*command).out and not queue(folder, "")


def test_a_dependent_job_submits_the_next_round(submit, folder, ended, logs):
    """The grid's three sizes are both too large."""
    grid = ["sweep.sizes=[]", "sweep.budgets=[2e9]", "sweep.tokens_per_param=[1,10]", "sweep.min_sizes=3"]
    submit(*grid, "recipe.warmup_tokens.scale=0.2", "launcher.on_finish='echo exit=$ISOFLOP_EXIT_CODE'")
    ended(folder)
    study = Study.open(folder)
    assert len(study.rounds()) == 2 and not study.missing(study.runs())
    log = logs(folder, "run.log")
    assert log.index("is added") < log.index("1 run in 1 task") and re.findall(r"exit=\d", log) == ["exit=0"]
    assert not submissions([study])


def test_the_studies_of_a_multirun_share_one_cap(submit, folder, until, logs):
    """With the throttle, the second study's task starts once the hours are gone."""
    long = [ONE_JOB, "sweep.budgets=[1e11]", "launcher.workers=1", "sweep.max_hours=0.003"]
    submit(*long, "--multirun", "recipe.weight_decay=0.1,0.2", "launcher.on_finish='echo exit=$ISOFLOP_EXIT_CODE'")
    first, second = sorted(folder.iterdir())
    until(first, lambda: "exit=" in logs(first, "run.log"), pause=0.2)
    assert logs(first, "run.log").count("used the hours") == 2
    assert device_time_used([first])[0] >= 0.003 * 3600 and device_time_used([second])[0] == 0
    assert logs(first, "slurm-*").count("Ended (capped)") == 2


def test_no_credential_reaches_the_study(submit, folder, ended, logs):
    secret = "hunter2"
    submit(
        *(ONE_JOB, HELD, "launcher.submit=false", f"launcher.options='--export=ALL,KEY={secret}'"),
        f"launcher.setup=['set -x','export TOKEN={secret}','echo $TOKEN']",
        f"launcher.wrapper='TOKEN={secret} env'",
        f"launcher.on_finish='test $TOKEN = {secret} && echo set-up ran'",
    )
    (submission,) = submissions([Study.open(folder)])
    assert stat.S_IMODE(submission.folder.stat().st_mode) == 0o700 and not queue(folder, "")
    stored = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    subprocess.run(["bash", submission.folder / "submit.sh"], check=True)  # by hand
    ended(folder)
    assert "launcher.wrapper" in isoflop.status(folder).failed[0].message and "set-up ran" in logs(folder, "run.log")
    stored += b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert secret.encode() not in stored and not submission.folder.exists()


def test_a_set_up_line_that_fails_is_explained_in_private(submit, folder, ended, logs):
    submit(ONE_JOB, """launcher.setup='test -z "$SLURM_ARRAY_TASK_ID" || hunter2'""")
    ended(folder)
    (failed,) = isoflop.status(folder).failed
    kept = Path(failed.log_tail.partition("launcher.setup failed. See ")[2])
    assert "hunter2: command not found" in kept.read_text() and stat.S_IMODE(kept.stat().st_mode) == 0o600
    assert "hunter2" not in logs(folder)


def test_what_slurm_refuses_leaves_nothing_in_the_queue(cluster, submit, folder):
    assert "no partition gpu. Set launcher.partition to: main," in submit("launcher.partition=gpu", code=2).err
    assert not folder.exists()
    error = submit("name=refused", "train.device=cuda", "launcher.gpu_type=z80", code=2).err
    assert "refused the train1 job" in error and "gpu_type" in error
    assert "refused." not in cluster("squeue", "--noheader", "--states=PENDING,RUNNING", "--format=%j")
    assert not submissions([Study.open(folder)])
