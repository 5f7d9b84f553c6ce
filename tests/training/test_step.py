import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from isoflop.planning.hyper import lr_at
from isoflop.training.distributed import rank_slice
from isoflop.training.model import initial_weights, load_model
from isoflop.training.step import StepPath, new_stepper

SIZE = ("sweep.sizes=[{width:16}]", "sweep.budgets=[2e9]")


def test_steps_follow_a_textbook_loop_over_the_transformers_model(cpu, one_run, random_batches):
    run = one_run(*SIZE, "recipe.grad_clip=0.5")
    hyper, batches = run.hyper, random_batches(run, 12)
    rates = [lr_at(hyper, run.steps, step) for step in range(12)]
    model = load_model(run.shape, initial_weights(run.shape, hyper.init_std, run.seed))
    groups = [
        {"params": [weight], "weight_decay": 0 if "norm" in name or "embed" in name else hyper.weight_decay}
        for name, weight in model.named_parameters()
    ]
    optimizer, expected = torch.optim.AdamW(groups, betas=(hyper.beta1, hyper.beta2)), []
    for tokens, rate in zip(batches, rates, strict=True):
        loss = F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        expected.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()])
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    assert max(norm for _, norm in expected) > 0.5
    stepper = new_stepper(cpu, run, StepPath(micro_batch=64))
    torch.testing.assert_close(stepper.enqueue(batches, rates), torch.tensor(expected), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(stepper.decoder.plain_weights(), model.state_dict(), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("model", ["qwen3", "moe"])
def test_the_micro_batch_changes_nothing_but_rounding(cpu, one_run, random_batches, model):
    run = one_run(*SIZE, f"model={model}")
    whole, pieces = (
        new_stepper(cpu, run, StepPath(micro_batch)).enqueue(random_batches(run, 5), [1e-3] * 5)
        for micro_batch in (64, 1)
    )
    assert run.hyper.batch_size > run.shape.seq_len
    torch.testing.assert_close(whole, pieces, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("model", "optimizer"), [("qwen3", "adamw"), ("moe", "adamw"), ("moe", "muon")])
def test_a_recording_of_one_step_can_stand_in_for_all(cpu, one_run, random_batches, model, optimizer):
    """What a CUDA graph needs: static shapes, no read on the host, and all state in tensors that stay in place."""
    run = one_run(*SIZE, f"model={model}", f"recipe.optimizer={optimizer}")
    batches, rates = random_batches(run, 6), [1e-3 * step for step in range(1, 7)]
    expected = new_stepper(cpu, run, StepPath(2)).enqueue(batches, rates)
    stepper = new_stepper(cpu, run, StepPath(2))
    start = stepper.snapshot()
    recording = make_fx(lambda: stepper._step(), tracing_mode="real")()
    assert not [node for node in recording.graph.nodes if "_local_scalar_dense" in str(node.target)]
    stepper.restore(start)
    stepper.take = torch.no_grad()(recording)
    torch.testing.assert_close(stepper.enqueue(batches, rates), expected, rtol=0, atol=0)


@given(st.integers(1, 200), st.integers(1, 16))
def test_ranks_cover_the_batch_evenly(sequences, ranks):
    shares = [range(sequences)[rank_slice(sequences, rank, ranks)] for rank in range(ranks)]
    assert [index for share in shares for index in share] == list(range(sequences))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
