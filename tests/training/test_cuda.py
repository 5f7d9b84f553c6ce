"""The fast path (bf16, compiled, replayed as a CUDA graph) against plain fp32 eager. `scripts/gpu-check` runs these."""

import argparse
from pathlib import Path

import pytest
import torch

import isoflop
from isoflop.config.compose import compose
from isoflop.planning.grid import grid
from isoflop.study.folder import Study
from isoflop.training import trainer
from isoflop.training.device import choose_path, release_memory
from isoflop.training.metrics import PhaseTimer
from isoflop.training.selfcheck import checked_stepper
from isoflop.training.step import StepPath, new_stepper, plain_eager

pytestmark = pytest.mark.cuda

STUDY = (
    *("scale=small", "recipe=olmo", "recipe.lr=0.003", "recipe.batch_size=4096", "train.device=cuda"),
    *("sweep.sizes=[{width:64}]", "sweep.budgets=[6e11,1.2e12]", "data.held_out_bytes=50000"),
)
"""About 200 and 400 steps on one trunk."""
FAST = (*STUDY, "train.compile=true")
EAGER = ("recipe.precision=fp32", "train.compile=false", "train.cuda_graph=false")
PLAIN = (*STUDY, *EAGER)
REAL = ("experiment=h100_1h", "train.compile=true")
TOLERANCE = 0.02
"""Relative, on each held-out loss and each point of each training curve."""
WITH_EXPERTS = 0.05
"""Rounding sends some tokens to other experts. On a CPU, bf16 strays by 1.4% with experts and by 0.14% without."""


def has_grouped_kernel():
    return torch.cuda.get_device_capability()[0] in (9, 10)


def assert_follows(fast, plain):
    for ours, theirs in zip(fast.study.runs(), plain.study.runs(), strict=True):
        curves = [[point.loss for point in each.study.curve(run)] for each, run in ((fast, ours), (plain, theirs))]
        assert curves[0] == pytest.approx(curves[1], rel=WITH_EXPERTS if ours.shape.experts else TOLERANCE)
        assert fast.study.result(ours).loss == pytest.approx(plain.study.result(theirs).loss, rel=TOLERANCE)


@pytest.mark.parametrize("variant", ["model=qwen3", "train.micro_batch=4", "model=moe", "recipe.optimizer=muon"])
def test_the_fast_path_follows_plain_eager_through_a_branch(gpu, bench, variant):
    fast, plain = bench(gpu, *FAST, variant, name="fast"), bench(gpu, *PLAIN, variant, name="plain")
    fast.train()
    plain.train()
    assert_follows(fast, plain)
    on_host = variant == "model=moe" and not has_grouped_kernel()
    assert all(each.execution.compiled == each.execution.cuda_graph != on_host for each in fast.results())


@pytest.mark.parametrize(("width", "model"), [(256, "qwen3"), (512, "qwen3"), (384, "llama"), (384, "moe")])
def test_the_sizes_of_h100_1h_pass_the_self_check(gpu, tmp_path, width, model):
    """At their own batch, vocabulary and head_dim. Above 5·2^20 elements Inductor writes other reduction kernels."""
    config = compose([*REAL, f"sweep.sizes=[{{width:{width}}}]", f"model={model}", "sweep.budgets=[1e17]"])
    (run,) = grid(config, "data", 8192)
    path = choose_path(gpu, [run], config.train)
    assert run.shape.head_dim == 64 and run.hyper.batch_size * width >= 5 * 2**20
    assert path.compiled == path.cuda_graph == (model != "moe" or has_grouped_kernel())
    assert checked_stepper(gpu, run, path, PhaseTimer(), tmp_path / "suspect.json").path == path


def test_a_size_of_h100_1h_follows_plain_eager_on_text(gpu, bench):
    size = (*REAL, "data=stdlib", "sweep.sizes=[{width:384}]", "sweep.budgets=[6e14]", "sweep.adaptive=false")
    size += ("recipe.warmup_tokens=4e6", "recipe.lr=5e-4", "data.held_out_bytes=200000", "data.max_epochs=4")
    fast, plain = bench(gpu, *size, name="fast"), bench(gpu, *size, *EAGER, name="plain")
    fast.train()
    plain.train()
    assert all(each.execution.compiled and each.execution.cuda_graph for each in fast.results())
    assert_follows(fast, plain)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_expert_with_no_token_gets_no_gradient(gpu, one_run, random_batches, compiled):
    """The first step leaves real gradients in the memory that the second takes over (pytorch#172439)."""
    run = one_run(*STUDY, "model=moe")
    stepper = new_stepper(gpu, run, StepPath(run.sequences, compiled and has_grouped_kernel()))
    batch = random_batches(run, 1, "cuda")
    for tokens in (batch, torch.zeros_like(batch)):
        stepper.enqueue(tokens, [0.0])
    with torch.no_grad(), plain_eager():
        loads = stepper.decoder(tokens[0, :, 1:], tokens[0, :, 1:])[1][1]
    for block, load in zip(stepper.decoder.blocks, loads, strict=True):
        for weight in (block.gate_up, block.down):
            busy = (weight.grad != 0).flatten(1).any(1)
            # Every token is the same, so top_k experts take them all. Rounding may swap one for the next best.
            assert weight.grad.isfinite().all() and run.shape.top_k <= busy.sum() <= (load > 0).sum() + 1 < len(load)


def test_the_fast_path_follows_plain_eager_through_resumes(gpu, bench, monkeypatch):
    monkeypatch.setattr(trainer, "CHUNK_SECONDS", 0)
    fast, plain = bench(gpu, *FAST, name="fast"), bench(gpu, *PLAIN, name="plain")
    plain.train()
    stops = 0
    while fast.train(stop_at=90)[0].ending == "stopped":
        stops += 1
    assert stops >= 3 and all(each.execution.compiled and each.execution.cuda_graph for each in fast.results())
    assert_follows(fast, plain)


def test_a_step_never_waits_for_the_host(gpu, one_run, random_batches):
    run = one_run(*STUDY)
    stepper = new_stepper(gpu, run, StepPath(4, compiled=True))
    batches = random_batches(run, 2).numpy()
    stepper.enqueue(stepper.stage(batches), [1e-3] * 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        measures = stepper.enqueue(stepper.stage(batches), [1e-3] * 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert measures.isfinite().all()


def test_ten_shapes_all_compile_follow_plain_eager_and_leave_no_memory_behind(gpu, one_run):
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()), device="cuda").unfold(0, 257, 1)
    batches = text[torch.randint(len(text), (200, 16), generator=torch.Generator().manual_seed(0))]
    rates, allocated, reserved = [2e-3 * min(1, (step + 1) / 20) for step in range(200)], [], []
    for width in range(160, 0, -16):
        size = (*STUDY, f"sweep.sizes=[{{width:{width},layers:2}}]", "sweep.budgets=[1e13]")
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        fast, plain = (
            new_stepper(gpu, one_run(*size, precision), path).enqueue(batches, rates)[:, 0].cpu().view(10, -1).mean(1)
            for precision, path in (
                ("recipe.precision=bf16", StepPath(8, compiled=True, cuda_graph=True)),
                ("recipe.precision=fp32", StepPath(16)),
            )
        )
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 2
        torch.testing.assert_close(fast, plain, rtol=TOLERANCE, atol=0)
        release_memory(gpu)
        allocated.append(torch.cuda.memory_allocated())
        reserved.append(torch.cuda.memory_reserved())
    assert allocated[-1] <= allocated[1] + 2**20
    assert reserved[-1] <= reserved[1] + 2**25  # a graph's pool that was kept would show only here


def test_a_real_worker_compiles_and_replays(gpu, tiny, tmp_path):
    (conclusion,) = isoflop.run([*tiny, *FAST, f"dir={tmp_path / 'study'}"])
    assert conclusion.exit_code == 0, conclusion.text
    assert [(row["compiled"], row["cuda_graph"]) for row in Study.open(conclusion.path).rows()] == [(True, True)] * 2


def test_running_out_of_memory_shrinks_the_micro_batch(gpu, bench):
    large = (*STUDY, "train.compile=false", "recipe.batch_size=131072", "sweep.budgets=[5e12]")
    roomy, cramped = bench(gpu, *large, name="roomy"), bench(gpu, *large, name="cramped")
    roomy.train()
    (usual,) = roomy.results()
    release_memory(gpu)
    total = torch.cuda.get_device_properties(gpu.device).total_memory
    torch.cuda.set_per_process_memory_fraction(0.6 * usual.execution.peak_memory_bytes / total)
    try:
        cramped.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert cramped.results()[0].execution.micro_batch < usual.execution.micro_batch
    assert_follows(cramped, roomy)
