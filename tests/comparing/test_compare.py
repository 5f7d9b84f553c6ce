from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import brentq, minimize_scalar
from scipy.stats import ttest_rel

from isoflop.comparing.compare import compare
from isoflop.errors import UserError
from isoflop.laws.form import Form

CHINCHILLA = Form(1.82, 482, 2085, 0.348, 0.366)


@pytest.fixture(scope="module")
def exact(simulate):
    """A table from 1e18 to 1e21 FLOPs with no noise."""

    def make(multiplier=1, **changes):
        law, budgets = replace(CHINCHILLA, **changes), (1e18, 1e19, 1e20, 1e21)
        return simulate(multiplier, np.random.default_rng(0), law, budgets, 7, noise=0).drop(columns=["seed", "job"])

    make.law = CHINCHILLA
    return make


def least_loss(law, flops):
    return minimize_scalar(lambda x: law.loss(np.exp(x), flops / 6 / np.exp(x)), bounds=(5, 35)).fun


@settings(max_examples=8)
@given(st.floats(1.1, 20))
def test_a_planted_multiplier_is_found_and_swapping_inverts_it(exact, multiplier):
    a, b = exact(), exact(multiplier)
    forward, backward = compare(a, b), compare(b, a)
    assert (forward.verdict, backward.verdict, forward.flops, forward.crossover) == ("a", "b", 1e21, None)
    assert [forward.multiplier.value, 1 / backward.multiplier.value] == pytest.approx([multiplier] * 2, rel=0.01)


def test_a_table_against_itself(exact):
    found = compare(exact(), exact().sample(frac=1, random_state=0))
    assert found.verdict == "cannot tell"
    assert found.multiplier.value == pytest.approx(1, abs=1e-3)
    assert "seeds" in found.remedy


def test_a_crossover_beyond_the_runs_agrees_with_a_root_finder(exact):
    changes = {"E": 1.72, "A": 1.3 * exact.law.A, "B": 1.3 * exact.law.B}
    other = replace(exact.law, **changes)
    crossing = 10 ** brentq(lambda x: least_loss(exact.law, 10**x) - least_loss(other, 10**x), 18, 25)
    matching = 10 ** brentq(lambda x: least_loss(other, 10**x) - least_loss(exact.law, 1e24), 18, 25)

    near, far = compare(exact(), exact(**changes)), compare(exact(), exact(**changes), flops="1e24")
    assert (near.verdict, far.verdict, near.crossover.below, near.crossover.above) == ("a", "b", "a", "b")
    assert near.crossover.flops.low < crossing < near.crossover.flops.high < 1.2 * crossing
    assert far.multiplier.value == pytest.approx(matching / 1e24, rel=0.03)
    assert "extrapolation" in far.warnings[0]


def test_the_interval_widens_with_distance(simulate):
    rng = np.random.default_rng(0)
    a, b = (simulate(multiplier, rng) for multiplier in (1, 2))
    near, far = compare(a, b), compare(a, b, flops=1e14)
    assert (near.verdict, far.verdict) == ("a", "cannot tell")
    assert "6.4e11 FLOPs" in far.remedy


def test_noise_that_runs_share_fools_a_paired_t_test_but_not_compare(simulate):
    rng = np.random.default_rng(0)
    studies = [[simulate(multiplier, rng) for multiplier in (1, 1, 2)] for _ in range(20)]
    false = np.mean([compare(a, same).verdict != "cannot tell" for a, same, _ in studies])
    assert false <= 0.05 < 0.25 < np.mean([ttest_rel(a["loss"], same["loss"]).pvalue < 0.05 for a, same, _ in studies])
    planted = [compare(a, slower) for a, _, slower in studies]
    assert np.mean([found.multiplier.low <= 2 <= found.multiplier.high for found in planted]) >= 0.9
    assert np.mean([found.verdict == "a" for found in planted]) >= 0.9


def test_the_least_loss_follows_runs_that_leave_the_law(simulate):
    a = simulate(1, np.random.default_rng(0), budgets=2e10 * 2.0 ** np.arange(7), noise=0.001)
    found = compare(a, a.assign(loss=a["loss"] * np.exp(0.01 * np.sin(1.5 * np.log(a["budget"] / 2e10)))), flops=4e10)
    assert np.log(found.b.loss.value / found.a.loss.value) == pytest.approx(0.01 * np.sin(1.5 * np.log(2)), rel=0.3)


def test_noise_that_belongs_to_trunks_is_not_taken_for_a_bend_in_the_law(simulate):
    rng = np.random.default_rng(0)
    a = simulate(1, rng, budgets=2e10 * 2.0 ** np.arange(7), noise=0.001)
    b = a.assign(loss=a["loss"] + 0.02 * rng.standard_normal(len(a))[a["job"].factorize()[0]])
    known, unknown = (np.ptp(compare(a, table).b.loss.interval) for table in (b, b.drop(columns="job")))
    assert known < 0.85 * unknown


def test_seeds_that_disagree_are_not_averaged_away(simulate):
    rng = np.random.default_rng(0)
    a, b = (simulate(1, rng, seeds=3, noise=0.003) for _ in range(2))
    assert compare(a, b.assign(loss=b["loss"] + 0.03)).verdict == "a"
    assert compare(a, b.assign(loss=b["loss"] + np.array([-0.03, 0.02, 0.1])[b["seed"]])).verdict == "cannot tell"


def test_diverged_runs_are_left_out_and_listed(exact):
    b = exact(2)
    b.loc[[24, 25], "loss"] = np.nan, 7.0
    found = compare(exact(), b)
    assert found.multiplier.value == pytest.approx(2, rel=0.01)
    assert [(entry.row, entry.kind) for entry in found.b.excluded] == [(25, "diverged"), (26, "diverged")]


def test_ladders_at_one_ratio_are_compared_along_it(exact):
    params = np.geomspace(2e7, 1e9, 7)
    a, b = (
        pd.DataFrame({"N": params, "D": 20 * params, "loss": exact.law.loss(params / root, 20 * params / root)})
        for root in (1, 2**0.5)
    )
    found = compare(a, b)
    assert found.multiplier.low < 2 < found.multiplier.high < 2.2
    assert "one size for each budget" in " ".join(found.warnings)


def test_what_cannot_be_compared_is_refused(exact):
    table = exact()
    with pytest.raises(UserError, match="share no budget"):
        compare(table[table["budget"] < 5e19], table[table["budget"] > 5e19])
    with pytest.raises(UserError, match="No law fits"):
        compare(table, table[table["budget"] == 1e21])
    for flops in ("lots", -1, 24, 1e300):
        with pytest.raises(UserError, match="--flops"):
            compare(table, table, flops=flops)


def test_tables_with_different_bytes_per_token_are_compared_in_bits(exact):
    a, b = (table.assign(bits_per_byte=table["loss"] / 3) for table in (exact(), exact(2)))
    found = compare(a, b.assign(loss=b["loss"] / 4))
    assert (found.unit, found.multiplier.value) == ("bits per byte", pytest.approx(2, rel=0.02))
