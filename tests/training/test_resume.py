"""Branching and resuming, against a plain loop and against the checkpoint files themselves."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from isoflop.config.compose import compose
from isoflop.data.batches import Batches
from isoflop.planning.grid import grid
from isoflop.planning.hyper import lr_at
from isoflop.training import metrics, trainer
from isoflop.training.checkpoint import TRUNK, Checkpoint, CheckpointManager, branch_at
from isoflop.training.decoder import Decoder
from isoflop.training.step import StepPath, Stepper, new_stepper

ONE_RUN = "sweep.budgets=[5e8]"


@pytest.fixture(autouse=True)
def one_step_at_a_time(monkeypatch):
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)


def test_a_stopped_and_branched_run_ends_with_the_weights_of_a_plain_loop(cpu, bench):
    """The run has a seed and repeats its data, so that the loop must pass both on."""
    trained = bench(cpu, "sweep.seeds=[3]", "sweep.unique_tokens=[4000]", "train.keep_weights=true")
    while trained.train(stop_at=25)[0].ending == "stopped":
        pass
    _, run = trained.study.runs()

    cache_dir, seq_len = Path(trained.config.cache_dir), run.shape.seq_len
    batches = Batches(trained.study.manifest, cache_dir, seq_len=seq_len, seed=3, unique_tokens=4000)
    stepper = new_stepper(cpu, run, StepPath(run.sequences))
    for step in range(run.steps):
        tokens = torch.from_numpy(batches.read(step * run.sequences, run.sequences))
        stepper.enqueue(tokens[None], [lr_at(run.hyper, run.steps, step)])
    weights = safetensors.torch.load_file(trained.study.weights_file(run))
    assert run.tokens > 2 * 4000 and run.steps > 2 * 25
    torch.testing.assert_close(weights, stepper.decoder.plain_weights(), rtol=0, atol=0)


def test_a_model_that_draws_random_numbers_resumes_exactly(cpu, bench, monkeypatch):
    def noisy(self, inputs, targets):
        loss, routing = forward(self, inputs, targets)
        return loss * (0.5 + torch.rand(())) if torch.is_grad_enabled() else loss, routing

    forward, undisturbed, stopped = Decoder.forward, bench(cpu, ONE_RUN, name="a"), bench(cpu, ONE_RUN, name="b")
    monkeypatch.setattr(Decoder, "forward", noisy)
    torch.manual_seed(0)
    undisturbed.train()
    torch.manual_seed(0)
    stopped.train(stop_at=20)
    torch.manual_seed(1)
    stopped.train()
    assert stopped.losses() == undisturbed.losses()


def test_a_resumed_run_counts_the_time_of_every_step(cpu, bench, monkeypatch):
    """The clock ticks once for each lap, and each step is one lap."""
    monkeypatch.setattr(metrics, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    stopped = bench(cpu, ONE_RUN)
    stopped.train(stop_at=20)
    stopped.train()
    (run,), (result,) = stopped.study.runs(), stopped.results()
    assert result.seconds["train"] + result.seconds["compile"] == run.steps


def test_a_crash_loses_only_the_steps_since_the_last_timed_checkpoint(cpu, bench, monkeypatch):
    """The clock shows a second for each step, and a checkpoint is due after more than six."""

    def crashing(self, *arguments):
        if len(steps) == 20:
            raise SystemError
        steps.append(1)
        return enqueue(self, *arguments)

    enqueue, steps, crashed = Stepper.enqueue, [], bench(cpu, ONE_RUN, "train.checkpoint_minutes=0.1")
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: len(steps)))
    monkeypatch.setattr(Stepper, "enqueue", crashing)
    with pytest.raises(SystemError):
        crashed.train()
    (file,) = crashed.checkpoints()
    assert file.name.startswith("trunk-14-")

    file.with_name(f".{file.name}.0123abcd.partial").write_bytes(b"a save that was killed")
    crashed.train(stop_at=1)
    assert crashed.checkpoints() == [file]


@pytest.fixture(scope="module")
def job():
    """A short and a long run that share a trunk."""
    return grid(compose(["sweep.sizes=[{width:12}]", "sweep.budgets=[5e8,1e9]"]), "data", 257)


@pytest.fixture
def checkpoints(tmp_path):
    return CheckpointManager(tmp_path)


def save(checkpoints, run, step):
    checkpoints.save(Checkpoint(branch_at(run, step), step, {}, {}))
    checkpoints.wait()


def latest_step(checkpoints, run):
    found = checkpoints.load_latest(run, beyond=0)
    return found and found.step


def test_the_trunk_ends_at_the_last_state_that_the_schedules_share(job):
    short, long = job
    differing = (
        s for s in range(short.steps) if lr_at(short.hyper, short.steps, s) != lr_at(long.hyper, long.steps, s)
    )
    last = max(step for step in range(short.steps) if branch_at(short, step) == TRUNK)
    assert last == short.branch_step <= next(differing)


def test_a_run_never_loads_a_trunk_that_has_passed_its_branch_point(job, checkpoints):
    short, long = job
    save(checkpoints, long, short.branch_step)
    assert latest_step(checkpoints, short) == short.branch_step
    save(checkpoints, long, short.branch_step + 1)
    assert [latest_step(checkpoints, run) for run in job] == [None, short.branch_step + 1]


def test_a_run_never_loads_the_cooldown_of_another(job, checkpoints):
    short, long = job
    save(checkpoints, short, short.branch_step)
    save(checkpoints, short, short.steps - 1)
    save(checkpoints, long, long.steps - 1)
    assert [latest_step(checkpoints, run) for run in job] == [short.steps - 1, long.steps - 1]
    checkpoints.discard(long)
    assert [latest_step(checkpoints, run) for run in job] == [short.steps - 1, short.branch_step]
