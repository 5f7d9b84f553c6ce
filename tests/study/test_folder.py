"""`stored/` holds a real finished study in each format that was released. Never change one: add another."""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from accelerate import Accelerator

import isoflop
from isoflop.planning.grid import grid
from isoflop.planning.runs import by_job
from isoflop.study.folder import Study
from isoflop.study.records import FORMAT, Round
from isoflop.training.checkpoint import CheckpointManager
from isoflop.training.metrics import curve
from isoflop.training.step import StepPath, new_stepper

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT + 1))
def study(tmp_path, request):
    return Study.open(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "study"))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_study_opens_whole(version, tmp_path, cli):
    folder = shutil.copytree(STORED / f"format-{version}", tmp_path / "study")
    with (folder / "runs.csv").open() as file:
        written = list(csv.DictReader(file))
    law, study = isoflop.load_law(folder), Study.open(folder)
    for row, then in zip(study.rows(), written, strict=True):
        assert {key: "" if row[key] is None else str(row[key]) for key in then} == then
        assert law.form.loss(row["params"], row["tokens"]) == pytest.approx(row["loss"], rel=0.05)
    assert all(study.curve(run)[-1].validation_loss == study.result(run).loss for run in study.runs())
    assert all(cli(verb, folder).code == 0 for verb in ("status", "fit", "report"))


def test_a_stored_checkpoint_fits_todays_model(study):
    (folder,) = study.path.glob("jobs/*/checkpoints")
    run = by_job(study.runs())[folder.parent.name][-1]
    checkpoint = CheckpointManager(folder).load_latest(run, beyond=0)
    stepper = new_stepper(Accelerator(cpu=True), run, StepPath(1))
    stepper.restore(checkpoint.tensors)
    assert checkpoint.step == run.branch_step and stepper.snapshot()["step.embedding"] == checkpoint.step
    shared = [point.loss for point in study.curve(run) if point.step <= run.branch_step]
    assert [point.loss for point in curve(checkpoint.tensors["history"].numpy(), run)] == pytest.approx(shared)


def test_planning_a_stored_study_again_names_the_same_runs(study):
    assert grid(study.config(), study.manifest.id, study.manifest.vocab_size) == list(study.rounds()[0].runs)


def test_a_newer_format_is_refused(study, cli):
    (study.path / "study.json").write_text(json.dumps({"format": FORMAT + 1, "all": "different"}))
    refusal = cli("status", study.path)
    assert refusal.code == 2 and "Upgrade isoflop" in refusal.err


def test_a_damaged_result_is_named(study, cli):
    (result := study.run_dir(study.runs()[0]) / "result.json").write_text("{")
    refusal = cli("status", study.path)
    assert refusal.code == 2 and str(result) in refusal.err


def test_the_first_result_and_the_first_decision_stand(study):
    run, rounds = study.runs()[0], study.rounds()
    result = study.result(run)
    study.finish(run, dataclasses.replace(result, losses={"stdlib": 0.1}), [])
    study.add_round(Round(plan=rounds[0].plan, reasons=("late",), runs=()), after=0)
    assert (study.result(run), study.rounds()) == (result, rounds) and study.curve(run)


def test_unfinished_runs_of_a_changed_request_are_dropped(study):
    finished = study.runs()
    mistake = dataclasses.replace(finished[0], id="mistake", budget=1e20)
    study.add_round(Round(plan="typo", reasons=(), runs=(mistake,)), after=0)
    study.save_request(study.config(), "typo")
    assert study.runs() == [*finished, mistake]
    study.save_request(study.config(), "corrected")
    assert study.runs() == finished


def test_a_launchers_shell_lines_are_not_stored(study):
    study.save_request(isoflop.compose(["launcher.on_finish='curl -u me:hunter2'"]), "plan")
    assert "hunter2" not in (study.path / "request.json").read_text()
