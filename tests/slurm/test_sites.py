"""The rules of real clusters, played by a wrapper around the private cluster's sbatch."""

import os
import re
import shutil
from unittest.mock import Mock

import pytest

import isoflop
from isoflop.slurm import launcher
from isoflop.slurm.refusals import Refused
from isoflop.slurm.submission import submissions
from isoflop.study.folder import Study

HELD = ["launcher.options=--hold", "launcher.cpu_options=--hold"]
ON_GPUS = ["sweep.sizes=[{width:16}]", "train.device=cuda", "launcher.gpu_type=h100", "launcher.cpu_options=--hold"]
POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
LIMIT = f"""
[[ $* =~ --array=0-([0-9]+) ]] && new=$((BASH_REMATCH[1] + 1)) || new=1
[[ $* =~ --job-name=([^.]+) ]]  # the jobs of other tests do not count
if (($(squeue --noheader --array --format=%%j | grep -c "^${{BASH_REMATCH[1]}}[.]") + new > %d)); then
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit
sbatch: error: Batch job submission failed: {POLICY}" >&2
    exit 1
fi
"""
REJECT = '[[ $* =~ %s ]] && { echo "--> Submission error: GPUs are not requested with --gres here"; exit 1; }'


@pytest.fixture
def site(cluster, tmp_path, monkeypatch):
    """Puts shell lines before, and after, one of Slurm's commands."""
    (programs := tmp_path / "site").mkdir()
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", f"{programs}:{path}")

    def wrap(before, after="", program="sbatch", through=""):
        real = shutil.which(program, path=path)
        (programs / program).write_text(f'#!/bin/bash\n{before}\n{real} "$@" {through} || exit\n{after}\n')
        (programs / program).chmod(0o755)

    return wrap


@pytest.fixture
def jobs(cluster, folder):
    """What Slurm says of each of the study's queued jobs, by its part."""

    def show():
        ids = {entry.name.rpartition(".")[2]: entry.id for entry in isoflop.status(folder).slurm}
        said = {part: cluster("scontrol", "--oneliner", "show", "job", job) for part, job in ids.items()}
        return {part: dict(re.findall(r"(\S+?)=(\S*)", text)) for part, text in said.items()}

    return show


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("printf -- '-----\\n| Welcome | to | us | all |\\n\\n--> Verifying 3 things; wait...OK\\n'", ""),
        ("echo 2026", "echo 99; echo 'Your balance is 12'"),
        ("printf 'No line ends here: '", ""),
    ],
    ids=["banner", "numbers", "same line"],
)
def test_a_banner_is_not_taken_for_a_job_id(before, after, site, submit, jobs):
    site(before, after)
    for program in ("squeue", "sinfo"):
        site("printf -- '| Welcome | to | us | all |\\n\\n'", program=program)
    printed = re.findall(r"(?m)^  (\S+)  ", submit(*HELD).out)
    prepare, train, finish = (jobs()[part] for part in ("prepare", "train1", "finish"))
    assert printed == [prepare["JobId"], train["ArrayJobId"], finish["JobId"]]
    assert f"afterok:{printed[0]}(" in train["Dependency"] and f"afterany:{printed[1]}_" in finish["Dependency"]


@pytest.mark.slurm
def test_a_study_finishes_where_only_four_jobs_may_be_submitted(site, submit, folder, ended, local, losses, logs):
    site(LIMIT % 4)
    command = ["name=four", "launcher.on_finish='echo exit=$ISOFLOP_EXIT_CODE'"]
    assert "1 more task will follow" in submit(*command).out
    assert "already in Slurm's queue" in submit(*command).out
    ended(folder)
    assert losses(folder) == local and re.findall(r"exit=\d", logs(folder, "run.log")) == ["exit=0"]


@pytest.mark.slurm
def test_a_changed_command_takes_over_a_full_queue(site, submit, jobs):
    site(LIMIT % 5)
    submit("name=five", *HELD)
    before = jobs()
    assert "3 more tasks will follow" in submit("name=five", *HELD, "sweep.seeds=[0,1]").out
    assert jobs()["finish"]["JobId"] != before["finish"]["JobId"]
    assert f"afterany:{before['train1']['ArrayJobId']}_" in jobs()["finish"]["Dependency"]


@pytest.mark.slurm
def test_a_queue_with_no_room_is_explained_and_left_empty(site, submit, folder, jobs):
    site(LIMIT % 2)
    assert "room for three jobs" in submit("name=two", *HELD, code=2).err
    assert not jobs() and not submissions([Study.open(folder)])


def test_the_last_job_waits_for_room_and_for_nothing_else(monkeypatch):
    submit = Mock(side_effect=[Refused("train1", True, said) for said in (POLICY, POLICY, "Invalid account")])
    monkeypatch.setattr(launcher, "submit", submit)
    monkeypatch.setattr(launcher, "ROOM_SECONDS", 0)
    with pytest.raises(Refused, match="Invalid account"):
        launcher.SlurmLauncher(after=Mock(repairs=0)).train([])


@pytest.mark.parametrize(
    ("said", "full"),
    [
        (f"AssocMaxSubmitJobLimit {POLICY}", True),
        (f"MaxSubmitJobsPerAccount {POLICY}", True),
        (f"QOSGrpSubmitJobsLimit {POLICY}", True),
        (POLICY, True),
        ("ERROR: Too many simultaneous jobs in queue.", True),
        (f"QOSMaxWallDurationPerJobLimit {POLICY}", False),
        (f"QOSMinGRES {POLICY}", False),
        ("Batch job submission failed: Invalid account or account/partition combination specified", False),
    ],
)
def test_a_full_queue_is_told_from_other_refusals(said, full):
    assert Refused("train1", True, said).is_queue_full == full


@pytest.mark.slurm
def test_a_site_that_rejects_gres_is_asked_in_another_way(site, submit, jobs):
    site(REJECT % "--gres")
    submit(*ON_GPUS)
    assert jobs()["train1"]["TresPerNode"].endswith("gpu:h100:1")


@pytest.mark.slurm
def test_a_job_asks_for_no_gpu_only_where_slurm_hands_out_none(site, submit, jobs):
    site(REJECT % "--g(res|pus)")
    error = submit(*ON_GPUS, code=2).err
    assert "not requested with --gres here" in error and "launcher.gpu_request=none" in error and not jobs()
    site("", program="sinfo", through="| sed 's/^gpu:.*/(null)/'")
    assert "whole nodes" in submit(*ON_GPUS).out
    assert "TresPerNode" not in jobs()["train1"] and jobs()["train1"]["OverSubscribe"] == "NO"


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--cpus-per-gpu=6", "--mem-per-gpu=2G"], {"CpusPerTres": "gpu:6", "TresPerNode": "gpu:h100:1"}),
        (["--gpus-per-task=2", "--mem-per-cpu=1G"], {"TresPerTask": "gpu:2", "MinMemoryCPU": "1G"}),
        (["--gres=gpu:a100:2", "--time=0-2"], {"TresPerNode": "gpu:a100:2", "TimeLimit": "02:00:00"}),
    ],
)
def test_the_users_options_take_the_place_of_ours(options, expected, submit, jobs):
    submit(*ON_GPUS, f"launcher.options={options}")
    train = jobs()["train1"]
    assert {key: train[key].removeprefix("gres:") for key in expected} == expected


def test_scratch_space_keeps_the_gpus_and_a_short_limit_moves_the_warning(cli, small, no_slurm):
    options = "launcher.options=['--gres=lscratch:10','--time=2']"
    script = cli("run", *small, *ON_GPUS, "launcher=slurm", "launcher.dry_run=true", options).out
    (call,) = re.findall(r".*--array=0-0.*", script)
    assert re.findall(r"--gres=\S+", call) == ["--gres=gpu:h100:1,lscratch:10"] and "USR1@30" in call
