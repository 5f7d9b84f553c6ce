import dataclasses
import math

import pytest
import torch

from isoflop.training import selfcheck, step
from isoflop.training.decoder import Decoder
from isoflop.training.metrics import PhaseTimer
from isoflop.training.selfcheck import FastPathError, checked_stepper
from isoflop.training.step import StepPath, new_stepper
from isoflop.training.wrapped import WrappedModel

SIZE = ("sweep.sizes=[{width:16}]", "sweep.budgets=[2e9]")


@pytest.fixture
def check(cpu, one_run, tmp_path, monkeypatch):
    """Checks a path whose compiler is `compile_regions`, and whose graph is a call through `replayed`."""

    def run(*overrides, compile_regions=None, replayed=None):
        run = one_run(*SIZE, *overrides)
        monkeypatch.setattr(WrappedModel if run.shape.built else Decoder, "compile_regions", compile_regions)
        monkeypatch.setattr(step, "CudaGraphed", replayed)
        path = StepPath(2, compiled=bool(compile_regions), cuda_graph=bool(replayed))
        return run, checked_stepper(cpu, run, path, PhaseTimer(), tmp_path / "suspect.json")

    return run


def scaling(name, factor):
    return lambda decoder: decoder.get_parameter(name).register_hook(lambda gradient: gradient * factor)


@pytest.mark.parametrize(
    "variant",
    [
        ["model=qwen3"],
        ["recipe.precision=bf16"],
        ["model=moe", "recipe.precision=bf16"],
        ["recipe.optimizer=muon"],
        ["model.architecture=olmo2"],
        ["model.architecture=gemma3_text", "+model.config.sliding_window=16", "recipe.precision=bf16"],
    ],
)
def test_a_sound_path_passes_and_then_trains_as_if_unchecked(check, cpu, random_batches, tmp_path, variant):
    torch._dynamo.reset()
    real, state = {kind: kind.compile_regions for kind in (Decoder, WrappedModel)}, torch.get_rng_state()
    run, checked = check(
        *variant, compile_regions=lambda self: real[type(self)](self, "aot_eager"), replayed=lambda call: call
    )
    assert not (tmp_path / "suspect.json").exists() and torch.equal(state, torch.get_rng_state())
    fresh, batches = new_stepper(cpu, run, checked.path), random_batches(run, 3)
    assert torch.equal(checked.enqueue(batches, [1e-3] * 3), fresh.enqueue(batches, [1e-3] * 3))


@pytest.mark.parametrize("name", ["embedding", "blocks.0.qk_norm", "blocks.1.down", "head.norm"])
@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.01), ("bf16", 1.15), ("bf16", math.nan)])
def test_one_wrong_gradient_is_found(check, name, precision, factor):
    named = "" if math.isnan(factor) else name  # clipping spreads a NaN to all
    with pytest.raises(FastPathError, match=f"gradient of {named}") as raised:
        check(f"recipe.precision={precision}", compile_regions=scaling(name, factor), replayed=lambda call: call)
    assert raised.value.fallback.part == "compile"


def test_clipping_hides_no_error_in_the_size_of_all_gradients(check):
    def doubling(decoder):
        for weight in decoder.parameters():
            weight.register_hook(lambda gradient: 2 * gradient)

    with pytest.raises(FastPathError, match=r"100\.0% away"):
        check("recipe.grad_clip=1e-3", compile_regions=doubling)


def test_a_wrong_loss_is_found(check):
    def offset(decoder):
        decoder.head.register_forward_hook(lambda head, inputs, loss: loss + 0.05 * inputs[-1].numel())

    with pytest.raises(FastPathError, match="the loss is"):
        check(compile_regions=offset)


@pytest.mark.parametrize(("frozen", "symptom"), [("_tokens", "gradient of"), ("_lr", "weights move")])
def test_a_graph_that_keeps_an_input_of_its_capture_is_blamed_and_not_the_compiler(check, frozen, symptom):
    def replayed(call):
        seen, tensor = [], getattr(call.__self__, frozen)

        def replay():
            seen.append(tensor.clone())
            tensor.copy_(seen[: selfcheck.WARMUP_CALLS][-1])
            return call()

        return replay

    with pytest.raises(FastPathError, match=symptom) as raised:
        check(compile_regions=lambda _: None, replayed=replayed)
    assert raised.value.fallback.part == "cuda_graph"


def test_running_out_of_memory_is_not_the_fast_paths_fault(check, tmp_path):
    with pytest.raises(RuntimeError, match="allocate memory") as raised:
        check(compile_regions=lambda _: torch.empty(2**50))
    assert not isinstance(raised.value, FastPathError) and not (tmp_path / "suspect.json").exists()


def test_a_run_that_is_not_finite_on_any_path_keeps_the_fast_one(cpu, one_run, tmp_path, monkeypatch):
    monkeypatch.setattr(Decoder, "compile_regions", lambda _: None)
    run = one_run(*SIZE)
    run = dataclasses.replace(run, hyper=dataclasses.replace(run.hyper, init_std=1e38))
    assert math.isnan(selfcheck.eager_reference(cpu, run, 2).result.loss)
    assert checked_stepper(cpu, run, StepPath(2, compiled=True), PhaseTimer(), tmp_path / "suspect.json").path.compiled
