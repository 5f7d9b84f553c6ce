import dataclasses
import functools

import pytest
from hypothesis import given, strategies as st

from isoflop.config.compose import compose
from isoflop.errors import UserError
from isoflop.files import package_data
from isoflop.planning.grid import grid
from isoflop.planning.hyper import lr_at
from isoflop.planning.rates import cache_rates, known_rates
from isoflop.planning.runs import by_job, own_steps
from isoflop.planning.speed import Rates
from isoflop.search.request import with_sweep
from isoflop.training.model import empty_model

config_of = functools.cache(lambda *overrides: compose(overrides))


def counted(shape):
    """Active matrices but for the input embedding, and everything, from the transformers model."""
    weights = dict(empty_model(shape).named_parameters())
    active = sum(
        weight.numel() * shape.top_k // shape.experts if ".experts." in name else weight.numel()
        for name, weight in weights.items()
        if weight.ndim > 1 and "embed_tokens" not in name
    )
    return active, sum(weight.numel() for weight in weights.values())


def check(runs):
    for run in runs:
        assert 6 * run.params * run.tokens == pytest.approx(run.budget, rel=0.01)
        assert run.hyper.batch_size % run.shape.seq_len == 0
    for shape in {run.shape for run in runs}:
        assert counted(shape) == (shape.params, shape.params_total)


@pytest.mark.parametrize("experiment", sorted(file.stem for file in package_data("conf").glob("experiment/*.yaml")))
@pytest.mark.parametrize("model", ["qwen3", "moe"])
def test_shipped_experiments_spend_their_budgets(experiment, model):
    config = config_of(f"experiment={experiment}", f"model={model}")
    runs = grid(config, "data", 257 if config.data.tokenizer == "bytes" else config.data.vocab_size or 8192)
    assert {run.budget for run in runs} == set(config.sweep.budgets)
    check(runs)


@pytest.mark.parametrize("power", range(10, 23))
def test_budgets_from_1e10_to_1e22(power):
    small = power < 15
    config = with_sweep(config_of("experiment=demo" if small else "experiment=h100_8h"), budgets=(10.0**power,))
    runs = grid(config, "data", 257 if small else 8192)
    assert len(runs) >= 3
    check(runs)


@given(st.floats(9, 22), st.floats(1.1, 8), st.sampled_from(["wsd", "cosine"]))
def test_runs_of_a_job_take_the_same_steps_until_they_branch(power, ratio, schedule):
    config = with_sweep(config_of(f"recipe.schedule={schedule}"), budgets=(10**power, ratio * 10**power))
    runs = grid(config, "data", 257)
    assert all(run.flops == pytest.approx(run.budget, rel=0.01) for run in runs)
    for *shorter, longest in by_job(runs).values():
        assert schedule == "wsd" or not shorter
        for run in shorter:
            assert run.hyper == longest.hyper
            assert run.hyper.warmup_steps <= run.branch_step < run.steps
            for step in (0, run.hyper.warmup_steps, run.branch_step - 1):
                assert lr_at(run.hyper, run.steps, step) == lr_at(run.hyper, longest.steps, step)
        expected = longest.steps + sum(run.steps - run.branch_step for run in shorter)
        assert sum(own_steps([*shorter, longest]).values()) == expected


@pytest.mark.parametrize(("schedule", "last"), [("wsd", 0), ("cosine", 0.1)])
def test_the_rate_warms_up_peaks_and_decays(schedule, last):
    run = grid(config_of(f"recipe.schedule={schedule}"), "data", 257)[0]
    rates = [lr_at(run.hyper, run.steps, step) / run.hyper.lr for step in range(run.steps)]
    peak = run.hyper.warmup_steps - 1
    assert run.hyper.warmup_steps * run.hyper.batch_size == pytest.approx(run.params, abs=run.hyper.batch_size)
    assert rates[peak] == pytest.approx(1) == max(rates)
    assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(rates[peak:], reverse=True)
    assert rates[-1] == pytest.approx(last, abs=0.01)


def test_a_rule_in_tokens_shares_no_trunk():
    runs = grid(config_of("recipe.lr.tokens=0.3"), "data", 257)
    assert len(by_job(runs)) == len(runs)


def test_identity_follows_what_moves_a_loss_and_nothing_else():
    def ids(*overrides, data="data"):
        return {run.id for run in grid(config_of(*overrides), data, 257)}

    assert ids() == ids("dir=elsewhere", "name=other", "launcher.workers=3", "train.micro_batch=1", "recipe.name=x")
    assert not ids() & ids(data="other")
    for override in ("sweep.seeds=[1]", "recipe.weight_decay=0", "recipe.precision=bf16", "sweep.unique_tokens=1e5"):
        assert not ids() & ids(override)
    relabelled = with_sweep(config_of(), budgets=tuple(budget * (1 + 1e-9) for budget in config_of().sweep.budgets))
    assert ids() == {run.id for run in grid(relabelled, "data", 257)}


def test_a_budget_too_small_says_what_would_do():
    with pytest.raises(UserError, match=r"too small for any shape.*needs about"):
        grid(config_of("sweep.budgets=[1e6]"), "data", 257)


def test_too_many_runs_are_refused():
    config = config_of()
    many = dataclasses.replace(config, sweep=dataclasses.replace(config.sweep, seeds=tuple(range(1_000))))
    with pytest.raises(UserError, match="more than 10,000 runs"):
        grid(many, "data", 257)


def test_weight_decay_follows_a_rule_and_a_constant_one_names_the_same_runs_as_a_number():
    assert grid(config_of("recipe.weight_decay={scale:0.1}"), "data", 257) == grid(config_of(), "data", 257)
    for run in grid(config_of("recipe.weight_decay={scale:2,width:-1}"), "data", 257):
        assert run.hyper.weight_decay == pytest.approx(2 / run.shape.width, rel=1e-4)


def test_rates_that_were_measured_under_one_optimizer_are_not_used_for_another(tmp_path):
    adamw, muon = (config_of(f"cache_dir={tmp_path}", f"recipe.optimizer={name}") for name in ("adamw", "muon"))
    cache_rates(adamw, 257, [Rates(device="CPU", peak_flops=1e9)], here=True)
    assert known_rates(adamw, 257) and not known_rates(muon, 257)
