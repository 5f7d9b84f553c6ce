import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from isoflop.config.compose import compose, compose_many
from isoflop.errors import UserError
from isoflop.training import device
from isoflop.training.decoder import Decoder
from isoflop.training.metrics import PhaseTimer
from isoflop.training.selfcheck import checked_stepper
from isoflop.training.step import StepPath, new_stepper

SIZE = ("sweep.sizes=[{width:16}]", "sweep.budgets=[2e9]")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return Path(shutil.copy(Path(__file__).with_name("own_optimizers.py"), tmp_path))


@pytest.fixture
def own(one_run):
    return lambda name: one_run(*SIZE, f"recipe.optimizer=own_optimizers:{name}")


def test_torchs_adamw_as_ones_own_follows_the_built_in_one(cpu, one_run, own, random_batches):
    runs, rates = (own("adamw"), one_run(*SIZE)), [1e-3 * step for step in range(1, 9)]
    steppers = [new_stepper(cpu, run, StepPath(64)) for run in runs]
    torch.testing.assert_close(*(each.enqueue(random_batches(runs[0], 8), rates) for each in steppers))
    torch.testing.assert_close(*(each.decoder.plain_weights() for each in steppers))


def test_groups_keep_the_ratios_of_their_rates(cpu, own, random_batches):
    stepper = new_stepper(cpu, run := own("two_rates"), StepPath(64))
    start = stepper.snapshot()
    stepper.enqueue(random_batches(run, 1), [0.5])
    for name, gradient in stepper.gradients().items():
        rate = 1.5 if name.endswith(("qkv", "gate_up", "down")) or name[-5:] in ("0.out", "1.out") else 0.5
        torch.testing.assert_close(stepper.snapshot()[f"model.{name}"], start[f"model.{name}"] - rate * gradient)


@pytest.mark.parametrize("name", ["Awkward", "Pair"])
@pytest.mark.parametrize("at", [0, 3, 12])
def test_a_checkpoint_resumes_bit_for_bit_in_a_new_stepper_and_in_one_that_went_on(cpu, own, random_batches, name, at):
    run = own(name)
    batches, rates = random_batches(run, 15), [1e-3 * step for step in range(1, 16)]
    used, new = (new_stepper(cpu, run, StepPath(64)) for _ in range(2))
    if at:
        used.enqueue(batches[:at], rates[:at])
    saved = safetensors.torch.load(safetensors.torch.save(used.snapshot()))
    used.enqueue(batches[at:], rates[at:])
    expected = used.snapshot()
    for stepper in (used, new):
        stepper.restore(saved)
        stepper.enqueue(batches[at:], rates[at:])
        torch.testing.assert_close(stepper.snapshot(), expected, rtol=0, atol=0)


def test_it_is_never_captured_and_the_self_check_leaves_no_trace(
    cpu, one_run, own, random_batches, tmp_path, monkeypatch
):
    run, train = own("Awkward"), compose([]).train
    monkeypatch.setattr(Decoder, "compile_regions", lambda _: None)
    checked = checked_stepper(cpu, run, StepPath(2, compiled=True), PhaseTimer(), tmp_path / "suspect.json")
    fresh, batches = new_stepper(cpu, run, checked.path), random_batches(run, 3)
    assert torch.equal(checked.enqueue(batches, [1e-3] * 3), fresh.enqueue(batches, [1e-3] * 3))

    monkeypatch.setattr(device, "describe", lambda *_: device.Device("a GPU", 1e15, False, 2**36))
    gpu = SimpleNamespace(device=torch.device("cuda"), num_processes=1, process_index=0)
    muon = one_run(*SIZE, "recipe.optimizer=muon")
    assert [device.choose_path(gpu, [each], train).cuda_graph for each in (run, muon)] == [False, True]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("a_list", "returned list"),
        ("no_rate", "unexpected keyword argument 'lr'"),
        ("hidden_only", "leaves out embedding"),
        ("needs_a_closure", "failed in step"),
        ("FixedRate", "cannot follow the schedule"),
        ("HiddenState", "takes other steps after a checkpoint"),
        ("Unstorable", "cannot hold the deque"),
        ("ScheduleFree", "wrong weights would be scored"),
        ("missing", "Cannot import"),
    ],
)
def test_an_unsound_one_is_refused_before_its_first_step(cpu, own, name, problem):
    with pytest.raises(UserError, match=problem) as raised:
        new_stepper(cpu, own(name), StepPath(64))
    assert f"recipe.optimizer=own_optimizers:{name}" in str(raised.value)


def test_a_study_trains_with_it_is_read_without_it_and_refuses_an_edit(cpu, bench, source):
    trained = bench(cpu, "recipe.optimizer=own_optimizers:Awkward")
    assert [trained.train(stop_at=3)[0].ending, trained.train()[0].ending] == ["stopped", "done"]
    assert [result.status for result in trained.results()] == ["done", "done"]
    source.write_text("raise SystemExit('imported')")
    report = [sys.executable, "-m", "isoflop", "status", trained.study.path]
    assert subprocess.run(report, capture_output=True).returncode == 0
    with pytest.raises(UserError, match=r"recipe\.optimizer is"):
        bench(cpu, "recipe.optimizer=own_optimizers:Awkward")


def test_each_optimizer_has_its_own_folder_and_runs(one_run):
    names = ["adamw", "muon", "own_optimizers:Pair"]
    overrides = [f"recipe.optimizer={name}" for name in names]
    assert [compose([line]).name for line in overrides] == ["demo-adamw", "demo-muon", "demo-own_optimizers_Pair"]
    assert len({config.dir for config in compose_many([f"recipe.optimizer={','.join(names)}"])}) == 3
    adamw, *others = (one_run(line).job for line in overrides)
    assert one_run("recipe.momentum=0.5").job == one_run().job == adamw and len({adamw, *others}) == 3
