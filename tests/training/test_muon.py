import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings, strategies as st

from isoflop.training import muon
from isoflop.training.model import initial_weights, load_model
from isoflop.training.muon import Muon
from isoflop.training.step import StepPath, new_stepper

MUON = ("sweep.sizes=[{width:16}]", "sweep.budgets=[2e9]", "recipe.optimizer=muon")
FUSED = st.tuples(
    st.sampled_from([(), (2,), (2, 2)]), st.lists(st.sampled_from([3, 8, 12]), min_size=1, max_size=3), st.just(8)
)
"""A weight's experts, the rows of its parts, and its columns."""


def torch_muon(matrices, **settings):
    return torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **settings)


def in_fp32():
    """torch's Muon always iterates in bf16."""
    return mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)


def apart(tensor, rows):
    return [part for matrix in tensor.reshape(-1, *tensor.shape[-2:]) for part in matrix.split(rows)]


def both_movements(layouts, dtype, seed):
    """How ours moves fused weights, and how torch's moves their parts. One weight has no gradient in each step."""
    generator, lr = torch.Generator().manual_seed(seed), torch.zeros(())
    rows = {torch.randn(*lead, sum(parts), columns, generator=generator): parts for lead, parts, columns in layouts}
    plain = {weight: [part.clone() for part in apart(weight, parts)] for weight, parts in rows.items()}
    matrices = [matrix for parts in plain.values() for matrix in parts]
    start = torch.cat([matrix.flatten() for matrix in matrices])
    ours, theirs = Muon(rows, lr, 0.9, 0.2, dtype), torch_muon(matrices, momentum=0.9, weight_decay=0.2)
    for step, rate in enumerate([0.02, 0.1, 0.05, 0.03]):
        for number, (weight, parts) in enumerate(rows.items()):
            gradient = torch.randn(weight.shape, generator=generator)
            weight.grad = None if number == step - 1 else gradient
            for matrix, part in zip(plain[weight], apart(gradient, parts), strict=True):
                matrix.grad = None if number == step - 1 else part.clone()
        lr.fill_(rate)
        theirs.param_groups[0]["lr"] = rate
        ours.step()
        theirs.step()
    ends = [part for weight, parts in rows.items() for part in apart(weight, parts)], matrices
    return [torch.cat([matrix.flatten() for matrix in end]) - start for end in ends]


@settings(max_examples=15)
@given(st.lists(FUSED, min_size=1, max_size=4), st.sampled_from([1, 200, 2**25]), st.integers(0, 99))
def test_fused_and_batched_weights_move_as_their_parts_do_under_torchs_muon(layouts, most_batched, seed):
    with in_fp32(), mock.patch.object(muon, "MOST_BATCHED", most_batched):
        torch.testing.assert_close(*both_movements(layouts, torch.float32, seed), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_either_precision_is_within_rounding_of_torchs_muon_as_it_is(dtype):
    ours, theirs = both_movements([((), [16, 4, 4], 16), ((2,), [24, 24], 16)], dtype, seed=0)
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def test_an_expert_with_no_token_only_decays():
    weight = torch.ones(2, 4, 6)
    weight.grad = torch.stack([torch.zeros(4, 6), torch.eye(4, 6)])
    Muon({weight: [4]}, torch.tensor(0.5), 0.95, 0.5, torch.float32).step()
    assert (weight[0] == 0.75).all() and (weight[1].diagonal() < 0.75).all()


def test_steps_follow_a_textbook_loop_with_torchs_muon_and_adamw(cpu, one_run, random_batches):
    run = one_run(*MUON, "recipe.momentum=0.9")
    hyper, batches, rates = run.hyper, random_batches(run, 6), [1e-3 * step for step in range(1, 7)]
    model = load_model(run.shape, initial_weights(run.shape, hyper.init_std, run.seed))
    named = dict(model.named_parameters())
    rest = [
        {"params": [weight], "weight_decay": hyper.weight_decay * ("lm_head" in name)}
        for name, weight in named.items()
        if "_proj" not in name
    ]
    optimizers = (
        torch.optim.AdamW(rest, betas=(hyper.beta1, hyper.beta2)),
        torch_muon([named[name] for name in named if "_proj" in name], momentum=0.9, weight_decay=hyper.weight_decay),
    )
    for tokens, rate in zip(batches, rates, strict=True):
        model.zero_grad()
        F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), hyper.grad_clip)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            with in_fp32():
                optimizer.step()
    stepper = new_stepper(cpu, run, StepPath(micro_batch=64))
    stepper.enqueue(batches, rates)
    torch.testing.assert_close(stepper.decoder.plain_weights(), model.state_dict(), rtol=0, atol=2e-5)


def test_a_study_that_is_stopped_and_branched_ends_bit_for_bit_as_its_longest_run_alone(cpu, bench, monkeypatch):
    monkeypatch.setattr("isoflop.training.trainer.CHUNK_SECONDS", 0)
    settings = ("recipe.optimizer=muon", "model=moe")
    alone, stopped = bench(cpu, *settings, "sweep.budgets=[1e9]", name="a"), bench(cpu, *settings, name="b")
    alone.train()
    while stopped.train(stop_at=45)[0].ending == "stopped":
        pass
    ((run, loss),) = alone.losses().items()
    assert stopped.losses()[run] == loss < math.log(257) - 1


def test_its_state_is_smaller_than_the_adamw_state_that_plans_assume(cpu, one_run):
    ours, adamw = (
        sum(tensor.nbytes for tensor in new_stepper(cpu, one_run(*overrides), StepPath(1)).snapshot().values())
        for overrides in (MUON, MUON[:2])
    )
    assert ours < adamw
