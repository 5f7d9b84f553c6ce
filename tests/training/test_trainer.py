import errno
import math
import shutil

import pytest
import torch

from isoflop.study.claims import hold
from isoflop.training import checkpoint, job, trainer
from isoflop.training.decoder import Decoder
from isoflop.training.step import StepPath


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    """So that there is a check for a stop at every step."""
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)


def endings(outcomes):
    return [outcome.ending for outcome in outcomes]


@pytest.mark.parametrize("model", ["qwen3", "moe"])
def test_a_branched_run_equals_the_same_run_trained_alone(cpu, bench, monkeypatch, model):
    together = bench(cpu, f"model={model}")
    together.train()
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0.25)
    losses, curves = {}, {}
    for budget in together.config.sweep.budgets:
        alone = bench(cpu, f"model={model}", f"sweep.budgets=[{budget}]", name=str(budget))
        alone.train()
        losses |= alone.losses()
        curves |= alone.curves()
    assert together.losses() == losses and len(set(losses.values())) == 2
    assert together.curves() == curves
    short, long = together.study.runs()
    assert [result.own_steps for result in together.results()] == [short.steps, long.steps - short.branch_step]


@pytest.mark.parametrize("schedule", ["wsd", "cosine"])
def test_stopping_again_and_again_changes_nothing_and_repeats_no_step(cpu, bench, schedule):
    undisturbed, stopped = (bench(cpu, f"recipe.schedule={schedule}", name=name) for name in "ab")
    undisturbed.train()
    stops = 0
    while "stopped" in endings(stopped.train(stop_at=9)):
        stops += 1
    assert stops > 8
    assert (stopped.losses(), stopped.curves()) == (undisturbed.losses(), undisturbed.curves())
    assert [each.own_steps for each in stopped.results()] == [each.own_steps for each in undisturbed.results()]
    assert len(stopped.checkpoints()) == (schedule == "wsd")


def test_a_larger_budget_continues_the_trunk_and_a_smaller_one_leaves_it(cpu, bench):
    budgets = "sweep.budgets=[4e8,5e8,1e9,2e9]"
    at_once = bench(cpu, budgets, name="at once")
    at_once.train()
    bench(cpu).train()
    extended = bench(cpu, budgets)
    extended.train()
    assert extended.losses() == at_once.losses()
    *_, top, new = extended.study.runs()
    assert extended.results()[-1].own_steps == new.steps - top.branch_step


def test_without_checkpoints_nothing_is_written_and_the_losses_are_the_same(cpu, bench):
    without, usual = bench(cpu, "train.checkpoint_minutes=null", name="a"), bench(cpu, name="b")
    without.train()
    usual.train()
    assert (without.losses(), without.checkpoints()) == (usual.losses(), [])


@pytest.mark.parametrize("damage", ["flipped", "cut", "trunk lost"])
def test_a_damaged_checkpoint_is_trained_again(cpu, bench, damage, caplog):
    sound, damaged = bench(cpu, name="a"), bench(cpu, name="b")
    sound.train()
    damaged.train(stop_at=sound.study.runs()[0].branch_step + 3)
    files = damaged.checkpoints()
    assert len(files) == 2
    for file in files:
        content = bytearray(file.read_bytes())
        content[-9] ^= 1
        if damage != "trunk lost" or file.name.startswith("trunk"):
            file.write_bytes(content[:100] if damage == "cut" else content)
    assert endings(damaged.train()) == ["done"]
    assert damaged.losses() == sound.losses()
    assert "is damaged" in caplog.text


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_batch(cpu, bench, monkeypatch):
    roomy, cramped = (bench(cpu, "recipe.batch_size=256", "sweep.budgets=[1e9]", name=name) for name in "ab")
    roomy.train()
    forward = Decoder.forward

    def limited(self, inputs, targets):
        if len(inputs) > 1 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, inputs, targets)

    monkeypatch.setattr(Decoder, "forward", limited)
    assert endings(cramped.train()) == ["done"]
    assert [each.results()[0].execution.micro_batch for each in (roomy, cramped)] == [4, 1]
    assert cramped.losses() == pytest.approx(roomy.losses(), rel=1e-4)


def test_a_model_that_cannot_fit_fails_with_the_remedy(cpu, bench, monkeypatch):
    monkeypatch.setattr(Decoder, "forward", lambda *_: torch.empty(2**50))
    (outcome,) = bench(cpu).train()
    assert outcome.ending == "failed" and "model.seq_len" in outcome.message


@pytest.mark.parametrize(("rate", "reason"), [(1e20, "not finite"), (10, "ran away")])
def test_a_diverged_trunk_ends_its_runs_at_once(cpu, bench, rate, reason):
    wild = bench(cpu, f"recipe.lr={rate}", "recipe.weight_decay=0", "sweep.budgets=[1e9,2e9]")
    assert endings(wild.train()) == ["done"]
    assert [(row["status"], row["loss"]) for row in wild.study.rows()] == [("diverged", None)] * 2
    first, second = wild.results()
    assert reason in first.reason and second.own_steps == 0


def test_a_full_disk_stops_cleanly_and_loses_nothing_finished(cpu, bench, monkeypatch):
    sound, full = bench(cpu, name="a"), bench(cpu, name="b")
    sound.train()
    write, writes = checkpoint.write_atomic, []

    def fills_up(path, content):
        writes.append(path)
        if len(writes) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write_atomic", fills_up)
        assert endings(full.train()) == ["disk_full"]
    assert [row["status"] for row in full.study.rows()] == ["done", "queued"]
    full.train()
    assert full.losses() == sound.losses()


def test_a_claimed_job_is_left_alone(cpu, bench):
    study = bench(cpu)
    study.train(stop_at=1)
    with hold(study.study.claim_file(study.study.runs()[0].job)):
        assert endings(study.train()) == ["claimed"]


def test_a_missing_token_store_is_reported(cpu, bench, tmp_path):
    study = bench(cpu, f"cache_dir={tmp_path / 'cache'}")
    shutil.rmtree(tmp_path / "cache/tokens")
    assert endings(study.train()) == ["damaged"]


def test_what_a_run_records(cpu, bench):
    study = bench(cpu, "model=moe")
    study.train()
    run, result, row = study.study.runs()[1], study.results()[1], study.study.rows()[1]
    curve = study.study.curve(run)
    assert curve[0].loss == pytest.approx(math.log(257), rel=0.1)
    assert (curve[-1].tokens, curve[-1].validation_loss) == (run.tokens, result.loss)
    assert all(point.expert_load >= 1 and point.balance_loss > 0.9 for point in curve)
    assert sum(point.validation_loss is not None for point in curve) > 1
    assert row["flops_per_second"] == pytest.approx(row["tokens_per_second"] * run.shape.flops_per_token)
    assert row["mfu"] == pytest.approx(row["flops_per_second"] / result.execution.peak_flops)
    assert row["mfu_6nd"] == pytest.approx(6 * run.params * row["tokens_per_second"] / result.execution.peak_flops)
    assert row["bits_per_byte"] == pytest.approx(row["loss"] / math.log(2), rel=0.02)
    assert row["seconds"] == pytest.approx(sum(result.seconds.values()))


def test_what_running_out_of_memory_taught_ends_with_the_command(cpu, bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", lambda *_: torch.empty(2**50))
        assert endings(bench(cpu).train()) == ["failed"]
    again = bench(cpu)
    again.train()
    assert again.results()[0].execution.micro_batch == 3


def test_a_compiler_that_fails_costs_only_speed(cpu, bench, monkeypatch):
    def broken(*_):
        raise RuntimeError("Failed to find C compiler")

    def compiling_if_auto(accelerator, runs, train, limit):
        return StepPath(3, compiled=train.compile == "auto")

    compile_regions, usual, study = Decoder.compile_regions, bench(cpu, name="a"), bench(cpu, name="b")
    usual.train()
    monkeypatch.setattr(Decoder, "compile_regions", lambda self: compile_regions(self, broken))
    monkeypatch.setattr(job, "choose_path", compiling_if_auto)
    assert endings(study.train()) == ["done"]
    assert study.losses() == usual.losses() and not study.results()[0].execution.compiled


def test_the_claim_of_a_worker_that_shows_no_progress_is_dropped(cpu, bench):
    trained = bench(cpu)
    trained.train(stop_at=1)
    study = trained.study
    with hold(study.claim_file(name := study.runs()[0].job)):
        study.drop_silent_claim(name, seconds=600)
        assert endings(trained.train()) == ["claimed"]
        study.drop_silent_claim(name, seconds=0)
        assert endings(trained.train()) == ["done"]


def test_evaluation_and_uncompiled_steps_keep_off_cudnn_which_plans_every_batch_shape(cpu, bench, monkeypatch):
    def attention(*arguments, **options):
        allowed.add((torch.is_grad_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
        return original(*arguments, **options)

    original, allowed = torch.nn.functional.scaled_dot_product_attention, set()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    bench(cpu).train()
    assert allowed == {(True, False), (False, False)} and torch.backends.cuda.cudnn_sdp_enabled()
