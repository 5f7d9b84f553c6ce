import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from isoflop.fitting.profiles import budget_minima, budget_minimum, optimal_size
from isoflop.search.placement import MOST_TO_BRACKET, Curve, place

PORIAN = ("porian_rw_tuned", "porian_owt2_tuned", "porian_rw_cosine")
LADDER = [1e5 * 1.45**rung for rung in range(30)]
BUDGETS = [1e16 * 2**doubling for doubling in range(6)]
EVERY = dict.fromkeys(BUDGETS, LADDER)


def replay(candidates, loss):
    """The runs that the planner asks for, in order, from a first guess of 20 tokens a parameter."""
    curves, rows, number = {budget: Curve(budget, sizes) for budget, sizes in candidates.items()}, [], 0
    while placements := place(curves.values(), 20):
        number += 1
        for placed in placements:
            runs = [(size, loss(placed.budget, size)) for size in placed.sizes]
            curves[placed.budget] = curves[placed.budget].after(runs)
            rows += [(number, placed.budget, *run) for run in runs]
    return pd.DataFrame(rows, columns=["round", "budget", "params", "loss"])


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
    runs = replay(EVERY, bowl()[0])
    assert runs.groupby("budget").size().tolist() == [5, 3, 3, 3, 3, 3]
    assert runs.groupby("round").size().tolist() == [5, 6, 6, 3]


@given(st.floats(math.log(0.5), math.log(1000)), st.floats(0.25, 0.8))
def test_every_minimum_is_found_from_a_wrong_guess(log_ratio, exponent):
    loss, best = bowl(math.exp(log_ratio), exponent)
    runs = replay(EVERY, loss)
    for budget, minimum in minima(runs).items():
        assert minimum.bracketed
        assert minimum.params == pytest.approx(best(budget), rel=0.08)
    assert (runs.budget == BUDGETS[-1]).sum() == 3


def test_noise_buys_more_runs():
    def count(noise):
        return np.mean([len(replay(EVERY, bowl(noise=noise, seed=seed)[0])) for seed in range(10)])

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
    first = replay(EVERY, loss)
    victim = BUDGETS[2], first[first.budget == BUDGETS[2]].params.max()
    runs = replay(EVERY, lambda *run: spoilt if run == victim else loss(*run))
    assert len(runs) == len(first) + 1
    assert minima(runs[runs.loss < 5])[BUDGETS[2]].params == pytest.approx(best(BUDGETS[2]), rel=0.08)


@given(st.data())
def test_any_losses_end_within_the_candidates_and_ignore_larger_budgets(data):
    candidates = {budget: data.draw(st.lists(st.sampled_from(LADDER[6:20]), unique=True)) for budget in BUDGETS[:4]}
    losses = data.draw(st.lists(st.floats(2, 2.5) | st.sampled_from([2.0, 9.0, math.nan, math.inf]), min_size=1))

    def loss(budget, size):
        return losses[hash((budget, size)) % len(losses)]

    runs = replay(candidates, loss)
    assert all(run.params in candidates[run.budget] for run in runs.itertuples())
    assert (runs.groupby("budget")["round"].nunique() <= MOST_TO_BRACKET).all()
    assert set(runs.budget) == {budget for budget in candidates if candidates[budget]}
    fewer = replay({budget: candidates[budget] for budget in BUDGETS[:2]}, loss)
    columns = ["round", "budget", "params"]
    assert fewer[columns].to_numpy().tolist() == runs[runs.budget <= BUDGETS[1]][columns].to_numpy().tolist()


def test_a_first_guess_that_is_far_off_takes_two_sizes_a_round_towards_the_minimum():
    runs = replay({BUDGETS[0]: LADDER}, bowl(ratio=1000)[0])
    first, second = (runs[runs["round"] == number].params for number in (1, 2))
    assert len(second) == 2 and second.max() < first.min()


def test_noise_that_never_settles_gets_two_more_rounds_and_no_more():
    curve = Curve(1e16, [1e7, 2e7, 4e7])
    noisy = list(zip([1e7, 2e7, 4e7] * 2, [3.05, 3.0, 3.0, 2.99, 3.0, 3.06], strict=True))
    for goes_on in (True, True, False):
        curve = curve.after(noisy)
        assert bool(place([curve], 20)) == goes_on


def test_one_minimum_predicts_the_next_by_the_square_root_of_the_budget():
    loss, best = bowl()
    fine = [1e6 * 1.02**rung for rung in range(400)]
    runs = replay({1e16: fine, 1e18: fine}, loss)
    assert runs[runs.budget == 1e18].params.iloc[1] == pytest.approx(best(1e18), rel=0.05)


def test_a_prediction_follows_the_recent_budgets_when_the_exponent_changes():
    def best(budget):
        return 1e7 * (budget / 1e16) ** 0.5 * min(1, budget / 1e19) ** 0.3

    budgets, fine = [1e16 * 4**step for step in range(12)], [1e5 * 1.05**rung for rung in range(400)]
    runs = replay(dict.fromkeys(budgets, fine), lambda budget, size: 3 + 0.1 * math.log(size / best(budget)) ** 2)
    assert runs[runs.budget == budgets[-1]].params.iloc[1] == pytest.approx(best(budgets[-1]), rel=0.05)


def replay_table(table, noise=0.0, seed=0):
    """Let the planner pick from a published grid. Return its law and minima, and its share of the grid's compute."""
    losses, rng = table.groupby(["budget", "params"]).loss.mean().to_dict(), np.random.default_rng(seed)
    candidates = {budget: sorted(set(runs.params)) for budget, runs in table.groupby("budget")}
    runs = replay(candidates, lambda *run: losses[run] + noise * rng.normal())
    return *approach_2(runs), runs.budget.sum() / table.budget.sum()


def approach_2(runs):
    found = budget_minima(runs.budget, runs.params, runs.loss)
    return optimal_size(found), found[max(found)].params


def test_published_grids_give_the_same_answer_for_half_the_compute(tables):
    shares = []
    for name in (*PORIAN, "llama3"):
        table = pd.read_csv(tables / f"{name}_isoflop.csv")
        (whole, whole_top), (law, top, share) = approach_2(table), replay_table(table)
        assert law.a == pytest.approx(whole.a, abs=0.02) and top == pytest.approx(whole_top, rel=0.05), name
        shares.append(share)
    assert np.mean(shares) <= 0.5 and max(shares) <= 0.55


@pytest.mark.parametrize("name", PORIAN)
def test_published_grids_give_honest_intervals_under_noise(tables, name):
    table = pd.read_csv(tables / f"{name}_isoflop.csv")
    whole, _ = approach_2(table)
    laws, _, shares = zip(*(replay_table(table, noise=0.02, seed=seed) for seed in range(60)), strict=True)
    low, high = np.transpose([law.intervals["a"] for law in laws])
    assert np.mean((low <= whole.a) & (whole.a <= high)) >= 0.9
    assert np.median(high - low) / 2 <= 0.05
    assert np.mean(shares) <= 0.7
