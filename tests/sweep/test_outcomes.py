"""What a command accepts takes effect, and its exit code says how it went."""

import errno
import re
import shutil

import pytest

import isoflop
from isoflop.reporting import report
from isoflop.study.folder import Study


@pytest.fixture
def study(undisturbed, tmp_path):
    return Study.open(shutil.copytree(undisturbed, tmp_path / "study"))


def test_a_study_in_which_every_run_diverged_fails_and_tells_on_finish(cli, tiny, tmp_path):
    told = f"launcher.on_finish='echo $ISOFLOP_EXIT_CODE > {tmp_path}/code'"
    outcome = cli("run", *tiny, "recipe.lr=1e20", f"dir={tmp_path / 'study'}", told)
    assert (outcome.code, (tmp_path / "code").read_text()) == (1, "1\n") and "Every run diverged" in outcome.out


def test_too_few_runs_for_a_fit_are_no_failure(cli, tiny, tmp_path):
    outcome = cli("run", *tiny, "sweep.budgets=[1e9]", "sweep.sizes=[{width:12}]", f"dir={tmp_path / 'study'}")
    assert outcome.code == 0 and "No fit" in outcome.out


@pytest.mark.parametrize(
    ("number", "code", "said"), [(errno.ENOSPC, 3, "disk is full"), (errno.EIO, 1, "Cannot write")]
)
def test_a_report_that_cannot_be_written_is_no_success(cli, longer, study, monkeypatch, number, code, said):
    def fail(*_, **__):
        raise OSError(number, "It failed")

    (study.path / "report.html").unlink()
    monkeypatch.setattr(report, "write_atomic", fail)
    outcome = cli("run", *longer, f"dir={study.path}")
    assert outcome.code == code and said in outcome.out


@pytest.mark.parametrize("override", ["sweep.seeds=[1]", "sweep.hours=1", "dir=elsewhere", "+tune.batch=false"])
def test_a_check_refuses_what_it_would_ignore(cli, study, override):
    outcome = cli("check", study.path, "--flops", "1e11", override)
    assert outcome.code == 2 and "no effect" in outcome.err


def test_run_refuses_the_keys_of_tune(cli, tmp_path):
    assert "isoflop tune" in cli("run", "tune.batch=false", f"dir={tmp_path}").err


@pytest.mark.parametrize("adaptive", [True, False])
def test_tunes_share_is_of_the_sweep_that_would_run(cli, adaptive):
    overrides = ["experiment=h100_1h", "sweep.gpu=h100", f"sweep.adaptive={adaptive}"]
    flops, share = re.search(r"about (\S+) FLOPs, (\d+)% of", cli("tune", "--plan", *overrides).out).groups()
    assert int(share) == pytest.approx(100 * float(flops) / isoflop.plan(overrides).flops, rel=0.06)
