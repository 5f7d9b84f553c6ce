import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isoflop.fitting.profiles import budget_minimum
from isoflop.search.placement import MOST_TO_BRACKET, Curve, place

bench = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/bench/adaptive.py")))

LADDER = [1e5 * 1.45**rung for rung in range(30)]
BUDGETS = [1e16 * 2**doubling for doubling in range(6)]
EVERY = dict.fromkeys(BUDGETS, LADDER)


def bowl(ratio=20.0, exponent=0.5, noise=0.0, seed=0):
    """A lopsided curve that is not of the benchmark's family, and the size at which it is least."""
    rng = np.random.default_rng(seed)

    def best(budget):
        return math.sqrt(BUDGETS[0] / 6 / ratio) * (budget / BUDGETS[0]) ** exponent

    def loss(budget, size):
        off = math.log(size / best(budget))
        return 3 + 1.5 * (math.exp(0.3 * off) - 0.3 * off - 1) + noise * rng.normal()

    return loss, best


def minima(runs):
    return {budget: budget_minimum(own.params, own.loss) for budget, own in runs.groupby("budget")}


def test_a_good_guess_takes_three_sizes_a_budget_and_few_rounds():
    runs = bench.replay(EVERY, bowl()[0])
    assert runs.groupby("budget").size().tolist() == [5, 3, 3, 3, 3, 3]
    assert runs.groupby("round").size().tolist() == [5, 6, 6, 3]


@given(st.floats(math.log(0.5), math.log(1000)), st.floats(0.25, 0.8))
def test_every_minimum_is_found_from_a_wrong_guess(log_ratio, exponent):
    loss, best = bowl(math.exp(log_ratio), exponent)
    runs = bench.replay(EVERY, loss)
    for budget, minimum in minima(runs).items():
        assert minimum.bracketed
        assert minimum.params == pytest.approx(best(budget), rel=0.08)
    assert (runs.budget == BUDGETS[-1]).sum() == 3


def test_noise_buys_more_runs():
    def count(noise):
        return np.mean([len(bench.replay(EVERY, bowl(noise=noise, seed=seed)[0])) for seed in range(10)])

    assert count(0.0005) == 20
    assert count(0.03) > 30


def test_seeds_are_added_when_no_size_is_left():
    runs = zip([1e7, 2e7, 4e7] * 2, [3.05, 3.0, 3.0, 2.99, 3.0, 3.06], strict=True)
    (placed,) = place([Curve(1e16, [1e7, 2e7, 4e7]).after(runs)], 20)
    assert placed.sizes == (1e7, 4e7)
    assert "times off, so next: 10M (another seed), 40M (another seed)." in placed.reason


def test_a_skipped_size_is_trained_when_the_candidates_end():
    curve = Curve(1e16, [1e7, 2e7, 3e7, 4e7]).after([(1e7, 3.2), (2e7, 3.05), (4e7, 3.04)])
    assert [placed.sizes for placed in place([curve], 20)] == [(3e7,)]


@pytest.mark.parametrize("spoilt", [math.nan, 9.0])
def test_a_diverged_flank_is_replaced_and_not_repeated(spoilt):
    loss, best = bowl()
    first = bench.replay(EVERY, loss)
    victim = BUDGETS[2], first[first.budget == BUDGETS[2]].params.max()
    runs = bench.replay(EVERY, lambda *run: spoilt if run == victim else loss(*run))
    assert len(runs) == len(first) + 1
    assert minima(runs[runs.loss < 5])[BUDGETS[2]].params == pytest.approx(best(BUDGETS[2]), rel=0.08)


@given(st.data())
def test_any_losses_end_within_the_candidates_and_ignore_larger_budgets(data):
    candidates = {budget: data.draw(st.lists(st.sampled_from(LADDER[6:20]), unique=True)) for budget in BUDGETS[:4]}
    losses = data.draw(st.lists(st.floats(2, 2.5) | st.sampled_from([2.0, 9.0, math.nan, math.inf]), min_size=1))

    def loss(budget, size):
        return losses[hash((budget, size)) % len(losses)]

    runs = bench.replay(candidates, loss)
    assert all(run.params in candidates[run.budget] for run in runs.itertuples())
    assert (runs.groupby("budget")["round"].nunique() <= MOST_TO_BRACKET).all()
    assert set(runs.budget) == {budget for budget in candidates if candidates[budget]}
    fewer = bench.replay({budget: candidates[budget] for budget in BUDGETS[:2]}, loss)
    columns = ["round", "budget", "params"]
    assert fewer[columns].to_numpy().tolist() == runs[runs.budget <= BUDGETS[1]][columns].to_numpy().tolist()


@pytest.mark.parametrize("name", [*bench.PORIAN, "llama3"])
def test_published_grids_give_the_same_answer_for_half_the_compute(tables, name):
    found = bench.replay_table(pd.read_csv(tables / f"{name}_isoflop.csv"), noise=0, seeds=1).iloc[0]
    assert found["top off"] <= 0.05
    assert found["a off"] <= 0.02
    assert found["compute"] <= (0.55 if "cosine" in name else 0.5)


def test_the_flattest_grid_gives_honest_intervals_under_noise(tables):
    table = pd.read_csv(tables / "porian_rw_cosine_isoflop.csv")
    found = bench.summarise(bench.replay_table(table, bench.NOISE, seeds=200))
    assert found["covered"] >= 0.9
    assert found["half-width"] <= 0.05
    assert found["compute"] <= 0.7
