"""What is asked of Slurm, checked without one."""

import dataclasses
import math
import re
import subprocess

import pytest
from hypothesis import given, strategies as st

import isoflop
from isoflop.config.launcher import LauncherConfig
from isoflop.files import package_data
from isoflop.planning.runs import by_job
from isoflop.slurm.arrays import TimedTask, arrays
from isoflop.slurm.commands import Limits, minutes_of
from isoflop.study.tasks import Task


@pytest.fixture(scope="module")
def tasks(small):
    plan = isoflop.plan([*small, "sweep.seeds=[0,1,2,3]"])
    return [
        Task(study="", cache_dir="", runs=tuple(job), train=plan.config.train) for job in by_job(plan.runs).values()
    ]


def scripts_of(output):
    return dict(re.findall(r"# ==> .*/(\S+) <==\n((?:(?!# ==>).*\n)*)", output))


@given(
    seconds=st.lists(st.none() | st.floats(0, 1e7), min_size=12, max_size=12),
    longest=st.sampled_from([1, 20, 2880, math.inf]),
    size=st.integers(0, 13),
    workers=st.none() | st.integers(1, 3),
    gpus=st.integers(1, 8),
)
def test_every_job_is_in_one_array_that_slurm_allows_and_has_time(tasks, seconds, longest, size, workers, gpus):
    launcher = LauncherConfig(name="slurm", partition="p", workers=workers, gpus_per_job=gpus, large_params=1e4)
    timed_tasks = list(map(TimedTask, tasks, seconds))
    made = arrays(timed_tasks, launcher, Limits({"p": longest}, "", size))
    assert sorted(timed.task.job for array in made for timed in array.tasks) == sorted(task.job for task in tasks)
    for array in made:
        assert len(array.tasks) <= max(1, size) and 1 <= array.minutes <= longest
        for timed in array.tasks:
            run = timed.task.runs[0]
            assert array.devices == (min(gpus, run.hyper.batch_size // 64) if run.params >= 1e4 else 1)
            assert array.minutes >= min(longest, (timed.device_seconds or 0) / 60 / array.devices)


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        *(("30:00", 30), ("4:00:00", 240), ("2-12:30:00", 3630), ("infinite", math.inf)),
        *(("90", 90), ("1:30", 2), ("1-2", 1560), ("1-2:30", 1590), ("0", math.inf)),
    ],
)
def test_time_limits_are_read_as_slurm_writes_them(limit, minutes):
    assert minutes_of(limit) == minutes


@pytest.mark.parametrize("verb", ["run", "tune"])
def test_a_dry_run_prints_the_shipped_scripts_and_writes_nothing(verb, cli, tmp_path, no_slurm):
    places = [f"dir={tmp_path / 'study'}", f"cache_dir={tmp_path / 'cache'}"]
    done = cli(verb, "experiment=h100_8h", "launcher=slurm", "launcher.gpu_type=h100", "launcher.dry_run=true", *places)
    assert done.code == 0, done.err
    assert list(tmp_path.iterdir()) == [no_slurm]
    scripts = scripts_of(done.out)
    for name in ("prepare.sbatch", "train.sbatch", "finish.sbatch"):
        assert scripts[name].strip() == (package_data("slurm") / name).read_text().strip()
        assert str(package_data("slurm") / name) in scripts["submit.sh"]
    assert len(set(re.findall(r"--gres=gpu:h100:1 .*--time=(\d+)", scripts["submit.sh"]))) > (verb == "run")


def test_values_reach_sbatch_as_they_were_typed(small, tmp_path, no_slurm, capsys):
    awkward = "a b; $(touch pwned) `touch pwned` 'c' \"d\"\n#SBATCH é *"
    (no_slurm / "sbatch").write_text(f"#!{no_slurm}/bash\nprintf '%s\\0' \"$@\" >>{tmp_path}/calls; echo '7;cluster'\n")
    config = isoflop.compose([*small, "train.device=cuda"])
    values = dict.fromkeys(("partition", "account", "qos", "gpu_type"), awkward)
    launcher = LauncherConfig(name="slurm", dry_run=True, options=[f"--comment={awkward}"], max_minutes=90, **values)
    isoflop.run(dataclasses.replace(config, name=awkward, dir=str(tmp_path / awkward), launcher=launcher))
    (no_slurm / "sbatch").chmod(0o755)
    subprocess.run(["bash", "-c", scripts_of(capsys.readouterr().out)["submit.sh"]], cwd=tmp_path, check=True)
    arguments = (tmp_path / "calls").read_text().split("\0")
    assert {f"--{name}={awkward}" for name in ("partition", "account", "qos", "comment")} <= set(arguments)
    assert {f"--gres=gpu:{awkward}:1", "--time=90", "--dependency=afterany:7:7"} <= set(arguments)
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["launcher.partition=gpu"], "Add launcher=slurm"),
        (["launcher.dry_run=true"], "Add launcher=slurm"),
        (["launcher=slurm"], "login node"),
        (["launcher=slurm", "launcher.options=['-C a100']"], "long form"),
        (["launcher=slurm", "launcher.options=['--partition=gpu']"], "set launcher.partition"),
        (["launcher=slurm", "launcher.options=['--ntasks-per-gpu=1']"], "Set launcher.gpus_per_job"),
        (["launcher=slurm", "launcher.setup=['true','export A=(']"], "Entry 2 of launcher.setup"),
        (['launcher.wrapper="apptainer exec \'open"'], "launcher.wrapper"),
    ],
)
def test_mistakes_are_refused_before_anything_is_made(overrides, message, cli, small, tmp_path, no_slurm):
    done = cli("run", *small, f"dir={tmp_path / 'study'}", *overrides)
    assert done.code == 2 and message in done.err
    assert not (tmp_path / "study").exists()
