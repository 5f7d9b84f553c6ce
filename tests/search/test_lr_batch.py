import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy.stats import linregress

from isoflop.search.lr_batch import RATES, Cell, CellSearch, correct

SIZES = np.array([1e6, 2.2e6, 5e6])
FALLING = (-1.0, 0.0)


def searched(loss, start, batches=range(20), halving_gain=0.0):
    losses = {}
    search = CellSearch(losses, batches, halving_gain)
    cells = search.first_cells(start, scan=True)
    while cells:
        losses.update({cell: loss(cell) for cell in cells})
        cells = search.next_cells()
    return search


def bowl(lr, batch, cliff=math.inf):
    def loss(cell):
        return math.exp(0.01 * (cell.lr - lr) ** 2 + 0.004 * (cell.batch - batch) ** 2) if cell.lr < cliff else math.inf

    return loss


@given(st.floats(-14, -3), st.floats(2, 12), st.integers(-18, 0), st.integers(0, 15))
def test_the_grid_grows_until_the_optimum_is_inside(lr, batch, start_lr, start_batch):
    search = searched(bowl(lr, batch), Cell(start_lr, start_batch))
    optimum = search.optimum()
    assert (optimum.lr, optimum.batch) == pytest.approx((lr, batch))
    assert optimum.lr_inside and optimum.batch_inside
    assert len(search.losses) <= 10 + 3 * (abs(lr - start_lr) + abs(batch - start_batch) + 1)


def test_a_start_where_everything_diverges_walks_down_and_stops_short_of_the_cliff():
    optimum = searched(bowl(-9, 5, cliff=-10), Cell(-1, 5)).optimum()
    assert -11.5 <= optimum.lr < -11
    assert optimum.lr_inside


def test_a_start_sixteen_times_off_is_mended_in_the_first_round():
    for best in (-12, -4):
        assert Cell(best, 5) in CellSearch({}, range(20)).first_cells(Cell(-8, 5), scan=True)


def test_a_search_gives_up_when_the_lowest_rate_diverges():
    search = searched(lambda cell: math.inf, Cell(-6, 5))
    assert search.optimum() is None
    assert min(search.losses).lr < RATES[0] + 3 and len(search.losses) < 12


def test_a_batch_at_its_limit_is_not_called_an_optimum():
    optimum = searched(bowl(-7, -3), Cell(-7, 4)).optimum()
    assert (optimum.batch, optimum.batch_inside) == (0, False)


def test_a_smaller_batch_must_earn_its_steps():
    def loss(cell):  # each halving gains 0.1% up to a batch of 2^6, and 3% above it
        return math.exp(0.01 * (cell.lr + 7) ** 2 + 0.001 * cell.batch + 0.03 * max(0, cell.batch - 6))

    assert searched(loss, Cell(-7, 8)).best.batch == 0
    assert searched(loss, Cell(-7, 8), halving_gain=0.002).best.batch == 6


@given(st.floats(0.1, 10), st.lists(st.floats(-0.4, 0.4), min_size=3, max_size=3))
def test_noise_at_three_sizes_moves_the_level_and_never_the_slope(factor, noise):
    assumed = SIZES**-0.33
    correction = correct(SIZES, factor * assumed * 2 ** np.array(noise), assumed, [True] * 3, FALLING)
    assert correction.shift == 0
    assert correction.factor == pytest.approx(factor * 2 ** (SIZES @ noise / SIZES.sum()))


def test_a_contradicted_slope_moves_towards_the_truth_and_further_with_more_sizes():
    def slope(sizes):
        correction = correct(sizes, sizes**-0.9, sizes**-0.2, [True] * len(sizes), FALLING)
        return correction.assumed + correction.shift

    assert -0.9 < slope(1e6 * 2.0 ** np.arange(9)) < -0.8 < slope(SIZES) < -0.4


def test_no_optima_make_the_rate_grow_with_size():
    correction = correct(SIZES, SIZES**1.5, SIZES**-0.33, [True] * 3, FALLING)
    assert correction.assumed + correction.shift == pytest.approx(0)


def test_optima_that_scatter_allow_the_slopes_of_a_least_squares_line():
    sizes, assumed = 1e6 * 2.0 ** np.arange(6), 2.0 ** (-0.33 * np.arange(6))
    optima = assumed * 2.0 ** np.array([1.5, -1.5, 1, -1, 1.5, -1.5])
    line = linregress(np.log2(sizes), np.log2(optima))
    allowed = correct(sizes, optima, assumed, [True] * 6, FALLING).measured
    assert allowed == pytest.approx((line.slope - 2 * line.stderr, line.slope + 2 * line.stderr))


def test_bounds_give_no_slope():
    correction = correct(SIZES, [64, 64, 64], SIZES**0.7, [False, False, True], (0, 0.9))
    assert (correction.shift, correction.measured) == (0, None)


@pytest.mark.parametrize("start", [Cell(-6, 19), Cell(-12, 16)])
def test_on_step_laws_grids_a_few_runs_come_near_the_best_of_all(tables, start):
    runs = pd.read_csv(tables / "steplaw_dense_grid.csv")
    grids = runs[runs.tokens < 25 * runs.params].groupby("params")
    assert len(grids) == 5
    for _, grid in grids:
        logs = np.log2(grid[["lr", "batch_size"]].to_numpy())
        whole = (abs(logs - logs.round()) < 0.05).all(axis=1)
        known = {Cell(*map(round, at)): loss for at, loss in zip(logs[whole], grid.loss[whole], strict=True)}
        search = searched(lambda cell, known=known: known.get(cell, math.inf), start, range(16, 23), 0.002)
        assert search.losses[search.best] < 1.004 * grid.loss.min()
        assert len(search.losses) <= 20 < len(grid) / 5
