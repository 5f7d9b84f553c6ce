import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from isoflop.fitting.fit import fit_document
from isoflop.fitting.profiles import budget_minimum, find_budgets

SIZES = np.geomspace(1e6, 1.6e7, 5)


@given(st.floats(1.5e6, 1.1e7), st.floats(0.01, 1))
def test_the_vertex_of_an_exact_parabola(best, curve):
    minimum = budget_minimum(SIZES, 3 + curve * np.log(SIZES / best) ** 2)
    assert minimum.bracketed
    assert (minimum.params, minimum.loss) == pytest.approx((best, 3))


@pytest.mark.parametrize(
    ("losses", "problem", "size"),
    [
        ([1, 2, 3, 4, 5], "smallest", 0),
        ([5, 4, 3, 2, 1], "largest", 4),
        ([np.nan, np.inf, 3, 2, np.nan], "few sizes", 3),
    ],
)
def test_an_unbracketed_curve_gives_its_best_run(losses, problem, size):
    minimum = budget_minimum(SIZES, losses)
    assert (minimum.bracketed, minimum.problem, minimum.log_sd) == (False, problem, None)
    assert minimum.params == pytest.approx(SIZES[size])


def test_a_lucky_run_on_a_hump_is_no_minimum():
    assert budget_minimum(np.geomspace(1e6, 4e6, 7), [3, 3.2, 3.3, 2.99, 3.3, 3.2, 3]).problem == "not convex"


def test_the_stated_uncertainty_is_the_real_one():
    rng = np.random.default_rng(0)
    clean = 3 + 0.1 * np.log(SIZES / 4.3e6) ** 2
    found = [budget_minimum(SIZES, clean + rng.normal(0, 0.005, 5), noise=0.005) for _ in range(400)]
    assert np.median([one.log_sd for one in found]) == pytest.approx(
        np.log([one.params for one in found]).std(), rel=0.15
    )


def test_far_sizes_do_not_bias_the_minimum(truth, true_optimum):
    sizes = true_optimum(1e20) * np.geomspace(1 / 4, 200, 14)
    assert budget_minimum(sizes, truth(sizes, 1e20 / 6 / sizes)).params == pytest.approx(true_optimum(1e20), rel=0.01)


def test_budgets_are_found_through_jitter_and_not_invented():
    rng = np.random.default_rng(0)
    budgets = np.repeat([1e18, 2e18, 1e19], 6)
    found = find_budgets(np.append(budgets * rng.uniform(0.97, 1.03, 18), 4e18), rng.uniform(1e7, 1e9, 19))
    assert found[:-1] == pytest.approx(budgets, rel=0.03)
    assert len(set(found[:-1])) == 3
    assert np.isnan(found[-1])
    assert np.isnan(find_budgets(10 ** rng.uniform(18, 21, 500), rng.uniform(1e7, 1e9, 500))).all()


@pytest.mark.parametrize(
    ("name", "published", "within"),
    [
        ("llama3_isoflop", 0.463, 0.02),
        ("porian_rw_tuned_isoflop", 0.497, 0.02),
        ("porian_rw_cosine_isoflop", 0.5715, 0.04),
        ("porian_rw_kaplan_isoflop", 0.8353, 0.04),
        ("porian_owt2_tuned_isoflop", 0.5185, 0.04),
    ],
)
def test_published_exponents_with_no_budget_column(tables, name, published, within):
    table = pd.read_csv(tables / f"{name}.csv")
    found = fit_document(table[["params", "tokens", "loss"]])["isoflop"]
    assert found["a"] == pytest.approx(published, abs=within)
    assert [one["budget"] for one in found["budgets"]] == pytest.approx(sorted(set(table.budget)), rel=0.01)


def test_the_envelope_of_loss_curves(truth):
    params, tokens = (grid.ravel() for grid in np.meshgrid(np.geomspace(3e7, 1e10, 12), np.geomspace(1e8, 1e12, 80)))
    envelope = fit_document(pd.DataFrame({"params": params, "tokens": tokens, "loss": truth(params, tokens)}))[
        "envelope"
    ]
    assert envelope["a"] == pytest.approx(0.37 / 0.72, abs=0.02)
    assert {point["params"] for point in envelope["points"] if point["used"]}.isdisjoint({params.min(), params.max()})
