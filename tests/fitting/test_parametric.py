import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import least_squares
from scipy.stats import t

from isoflop.errors import UserError
from isoflop.fitting.fit import fit_document
from isoflop.fitting.noise import student
from isoflop.fitting.parametric import point_fit
from isoflop.fitting.sources import read_runs

OBJECTIVES = {
    "chinchilla_240": 0.00101827402,
    "chinchilla_245": 0.00182601052,
    "chinchilla_isoflop": 0.000579262191,
    "llama3_isoflop": 0.000390467846,
    "porian_rw_tuned_isoflop": 0.00669323934,
    "porian_rw_cosine_isoflop": 0.00106780972,
    "porian_owt2_tuned_isoflop": 0.00684650256,
    "gadre_c4": 0.000529954130,
    "gadre_redpajama": 0.000426510827,
    "gadre_refinedweb": 0.000475725502,
    "gemstones_10b": 0.00659253416,
    "gemstones_cooldown": 0.00196408643,
    "steplaw_dense_best": 4.05324900e-05,
    "olmo_ladder": 9.99859723e-05,
}


def runs_of(table):
    return read_runs(table).runs()


def objective(law, table):
    predicted = law["E"] + law["A"] / table.params ** law["alpha"] + law["B"] / table.tokens ** law["beta"]
    size = np.abs(np.log(predicted / table.loss))
    return np.where(size < 1e-3, size**2 / 2, 1e-3 * (size - 5e-4)).sum()


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_global_optimum_of_public_tables(tables, name):
    law = fit_document(tables / f"{name}.csv", keep_all=True)["parametric"]
    assert law["objective"] == pytest.approx(OBJECTIVES[name], rel=1e-6)
    assert objective(law, pd.read_csv(tables / f"{name}.csv")) == pytest.approx(law["objective"], rel=1e-9)


def test_the_formula_behind_a_synthetic_table_is_recovered(tables):
    document = fit_document(tables / "as-published/isoflops_curves.json")
    expected = {"E": 2.69, "A": 1606.4, "B": 3210.7, "alpha": 0.34, "beta": 0.36}
    for law in (document["parametric"], document["forecast"]["form"]):
        assert {name: law[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert not document["excluded"]


def test_starved_runs_do_not_move_chinchillas_exponent(tables):
    document = fit_document(tables / "as-published/svg_extracted_data.csv")
    assert document["parametric"]["a"] == pytest.approx(0.514, abs=0.02)
    assert {2, 3, 4, 5, 6} <= {entry["row"] for entry in document["excluded"] if entry["kind"] == "starved"}


@settings(max_examples=25)
@given(st.floats(0, 3), st.floats(0.1, 0.9), st.floats(0.1, 0.9), st.floats(0.2, 5))
def test_any_exact_law_is_recovered(sweep, floor, alpha, beta, balance):
    form = point_fit(runs_of(sweep(loss=lambda n, d: floor + balance / 4 * (3e8 / n) ** alpha + (6e9 / d) ** beta / 4)))
    assert (form.E, form.alpha, form.beta) == pytest.approx((floor, alpha, beta), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_scipy_started_at_the_truth_does_no_better(sweep, seed):
    table = sweep(noise=0.02, seed=seed)

    def residuals(c):
        return np.log((c[0] + np.exp(c[1]) / table.params ** c[3] + np.exp(c[2]) / table.tokens ** c[4]) / table.loss)

    theirs = least_squares(residuals, [1.8, 6.17, 7.65, 0.35, 0.37], loss="huber", f_scale=1e-3, bounds=(0, np.inf))
    assert objective(vars(point_fit(runs_of(table))), table) <= theirs.cost * (1 + 1e-9)


@pytest.mark.parametrize(("budgets", "sizes", "repeats", "widest"), [(4, 5, 12, 0.2), (20, 20, 4, 0.03)])
def test_intervals_hold_the_truth(sweep, budgets, sizes, repeats, widest):
    truth = {"E": 1.8, "A": 480, "B": 2100, "alpha": 0.35, "beta": 0.37, "a": 0.37 / 0.72}
    tables = (sweep(np.logspace(18, 21, budgets), sizes, 0.005, seed) for seed in range(repeats))
    intervals = [fit_document(table)["parametric"]["intervals"] for table in tables]
    assert np.mean([one[name][0] <= value <= one[name][1] for one in intervals for name, value in truth.items()]) >= 0.9
    assert np.median([np.ptp(one["a"]) for one in intervals]) < widest


def test_copies_of_a_run_do_not_narrow_the_intervals(sweep):
    table = sweep(noise=0.01).assign(run=lambda table: table.index.astype(str))
    once, often = (fit_document(pd.concat([table] * copies))["parametric"]["intervals"]["a"] for copies in (1, 25))
    assert np.ptp(often) > 0.6 * np.ptp(once)


def test_constraints(sweep):
    table = sweep(noise=0.003)
    free, tied, fixed, floorless = (
        fit_document(table, **options)["parametric"]
        for options in ({}, {"tie_exponents": True}, {"alpha": 0.3}, {"floor": False})
    )
    assert tied["alpha"] == tied["beta"]
    assert fixed["intervals"]["alpha"] == [0.3, 0.3]
    assert floorless["E"] == 0
    for law in (tied, fixed, floorless):
        assert free["objective"] < law["objective"] == pytest.approx(objective(law, table))
        assert all(objective(law | {"A": law["A"] * step}, table) > law["objective"] for step in (0.999, 1.001))


@pytest.mark.parametrize(
    "options",
    [{"alpha": -1}, {"beta": float("nan")}, {"tie_exponents": True, "alpha": 0.3}, {"base": "hoffmann"}],
    ids=str,
)
def test_impossible_constraints_are_refused(sweep, options):
    with pytest.raises(UserError, match="--"):
        fit_document(sweep(), **options)


def test_students_quantile():
    assert [student(n) for n in range(1, 60)] == pytest.approx(t.ppf(0.975, range(1, 60)), rel=0.01)
