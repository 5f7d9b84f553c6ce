import dataclasses

import numpy as np
import pandas as pd
import pytest

from isoflop.fitting.fit import fit, fit_document
from isoflop.fitting.load import load_law
from isoflop.laws.uncertainty import BackTest

# The Chinchilla recipe's mean error in percent, on the same split of each table.
RECIPE = {
    "chinchilla_240": 1.63,
    "llama3_isoflop": 0.66,
    "porian_rw_tuned_isoflop": 13.01,
    "porian_rw_cosine_isoflop": 4.74,
    "porian_owt2_tuned_isoflop": 15.05,
    "gadre_c4": 3.55,
    "gadre_redpajama": 1.18,
    "gadre_refinedweb": 1.44,
    "gemstones_10b": 3.13,
    "gemstones_cooldown": 3.81,
    "steplaw_dense_best": 1.92,
    "olmo_ladder": 0.24,
}


def compute(table):
    return table.get("budget", table.get("flops", 6.0 * table.params * table.tokens))


def test_held_out_large_runs_of_public_tables(tables):
    errors, covered, widths = [], [], []
    for name in RECIPE:
        table = pd.read_csv(tables / f"{name}.csv")
        share = compute(table) / compute(table).max()
        law, held = fit(table[share <= 0.1001]), table[share >= 0.333]
        low, high = law.loss_interval(held.params, held.tokens)
        errors.append(100 * np.mean(np.abs(law.form.loss(held.params, held.tokens) / held.loss - 1)))
        covered.append(np.mean((low <= held.loss) & (held.loss <= high)))
        widths.append(np.median((high - low) / 2 / held.loss))
    assert np.mean(errors) <= 1.8
    assert np.exp(np.mean(np.log(errors) - np.log(list(RECIPE.values())))) <= 0.5
    assert np.mean(covered) >= 0.9
    assert np.median(widths) <= 0.04


def test_the_best_size_a_hundred_times_beyond_the_runs(tables):
    covered = []
    for name in ("chinchilla", "llama3", "porian_rw_tuned", "porian_rw_cosine", "porian_owt2_tuned"):
        table = pd.read_csv(tables / f"{name}_isoflop.csv")
        top = [one for one in fit(table).document["isoflop"]["budgets"] if one["bracketed"]][-1]
        low, high = fit(table[table.budget <= top["budget"] / 99]).optimum_interval(top["budget"])["params"]
        covered.append(low <= top["params"] <= high)
    assert sum(covered) >= 4


@pytest.mark.parametrize("k", [0.4, 1, 1.5])
def test_clean_runs_overrule_the_usual_exponent(sweep, k):
    def loss(params, tokens):
        return 1.5 + ((2e8 / params) ** (0.6 / k) + (4e9 / tokens) ** (0.5 / k)) ** k

    assert fit(sweep(loss=loss)).form.loss(1e12, 1e13) == pytest.approx(loss(1e12, 1e13), rel=1e-4)


def test_a_narrow_noisy_sweep_is_honest(sweep, truth, true_optimum, said):
    laws = [fit(sweep((1e18, 2e18, 4e18, 8e18), noise=0.01, seed=seed)) for seed in range(10)]
    size = true_optimum(8e20)
    truths = {"params": size, "loss": truth(size, 8e20 / 6 / size)}
    intervals = [law.optimum_interval(8e20) for law in laws]
    for name, value in truths.items():
        assert sum(one[name][0] <= value <= one[name][1] for one in intervals) >= 9
    assert all(law.tested_distance <= 4 and said(law.document, "only 8x") for law in laws)
    assert "tested only to" in laws[0].caveats(size, 8e20 / 6 / size)[0]


def test_intervals_widen_with_distance(sweep):
    optima = fit(sweep(noise=0.005)).document["forecast"]["optima"]
    for name in ("params", "tokens", "loss"):
        assert (np.diff([np.ptp(np.log(one["intervals"][name])) for one in optima]) > 0).all()


def test_a_law_that_bends_fails_its_back_test_and_widens(sweep, truth, said):
    def bent(params, tokens):
        return truth(params, tokens) * np.maximum(6 * params * tokens / 1e20, 1) ** 0.03

    plain, law = (fit(sweep(np.logspace(18, 21, 7), noise=0.002, loss=loss)) for loss in (truth, bent))
    assert said(law.document, "back-test", "missed")
    assert not said(plain.document, "back-test")
    assert law.error.loss_per_decade > 3 * plain.error.loss_per_decade


def test_the_back_test_never_sees_the_runs_that_it_scores(sweep):
    table = sweep(noise=0.005)
    changed = table.assign(loss=table.loss * np.where(table.index >= 15, 0.95, 1))
    for one, other in zip(fit(table).backtest, fit(changed).backtest, strict=True):
        assert [point.predicted for point in one.points] == [point.predicted for point in other.points]
    assert [test.distance for test in fit(table).backtest] == pytest.approx([10, 100])


def test_the_tested_distance_ends_at_the_first_miss():
    steps = (
        BackTest(distance, 10, 10, 0, 0, 0, covered, None, ())
        for distance, covered in ((2, 1), (4, 0.7), (10, 0.5), (30, 1))
    )
    law = dataclasses.replace(load_law("hoffmann"), backtest=tuple(steps))
    size, tokens = law.form.optimum(5 * law.span.flops[1])
    assert law.tested_distance == 4 and "missed its back-test beyond 4x" in law.caveats(size, tokens)[0]


def test_runs_at_one_ratio_have_no_envelope(said):
    sizes = np.geomspace(1e7, 1e10, 10)
    document = fit_document(pd.DataFrame({"params": sizes, "tokens": 20 * sizes, "loss": 1.7 + 400 / sizes**0.3}))
    assert document["envelope"] is None and said(document, "their own envelope")
