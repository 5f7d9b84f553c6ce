"""Approach 2: the best size at each budget, from a parabola in log N, then a power law through those sizes.

NumPy only, so that a planner can call it between rounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from isoflop.fitting.noise import power_law
from isoflop.fitting.result import Exponents
from isoflop.fitting.runs import Runs, as_6nd, levels, means
from isoflop.laws.form import Floats, floats

NEAR = 3.0  # a true curve is lopsided, so a parabola through sizes further than this from the best one is biased
MAX_LOG_SD = 0.25  # a `log_sd` above this leaves the best size open by more than 1.6x either way


@dataclass(frozen=True)
class Minimum:
    params: float
    loss: float
    """The parabola's vertex if `bracketed`, else the best size that was run."""
    bracketed: bool
    problem: str | None
    """Why it is not bracketed: "few sizes" (under three), "smallest" or "largest" (is the best), or "not convex"."""
    log_sd: float | None
    """The standard deviation of ln(params). None unless bracketed, and where nothing shows the noise."""
    window: tuple[float, float]
    """The least and greatest size that the parabola goes through."""
    parabola: tuple[float, float, float] | None
    """The coefficients c, such that the loss is c[0]·x² + c[1]·x + c[2] at x = ln(N / params)."""
    noise: float | None
    """The standard deviation of losses about the parabola, if it has more than three."""


def budget_minimum(params: ArrayLike, losses: ArrayLike, noise: float | None = None) -> Minimum:
    """The minimum of one isoFLOP curve. Seeds are repeated sizes; losses that are not finite are ignored.

    `noise` is the standard deviation of one loss, if known. The larger of it and the curve's own scatter is used.
    """
    finite = np.isfinite(floats(losses))
    params, losses = floats(params)[finite], floats(losses)[finite]
    if not len(params):
        raise ValueError("a budget needs at least one finite loss")
    size = levels(params)
    sizes, averages = np.exp(means(size, np.log(params))), means(size, losses)
    best = int(averages.argmin())
    at_best = float(sizes[best]), float(averages[best])
    if len(sizes) < 3:
        return Minimum(*at_best, False, "few sizes", None, (float(sizes[0]), float(sizes[-1])), None, None)

    near = np.abs(np.log(sizes / sizes[best])) <= math.log(NEAR) + 1e-9
    middle = min(max(best, 1), len(sizes) - 2)
    near[middle - 1 : middle + 2] = True
    window = float(sizes[near][0]), float(sizes[near][-1])
    design, y = np.vander(np.log(params[near[size]] / sizes[best]), 3), losses[near[size]]
    solution = np.linalg.pinv(design)
    curve, slope, level = map(float, solution @ y)
    scatter = float(np.linalg.norm(y - design @ (solution @ y))) / math.sqrt(len(y) - 3) if len(y) > 3 else None

    vertex = -slope / (2 * curve) if curve > 0 else math.inf
    inside = math.log(window[0] / sizes[best]) < vertex < math.log(window[1] / sizes[best])
    problem = {0: "smallest", len(sizes) - 1: "largest"}.get(best, None if inside else "not convex")
    if problem:
        return Minimum(*at_best, False, problem, None, window, (curve, slope, level), scatter)
    sensitivity = float(np.linalg.norm(np.array([-vertex / curve, -1 / (2 * curve), 0]) @ solution))
    log_sd = None if noise is None and scatter is None else sensitivity * max(noise or 0, scatter or 0)
    least = level - curve * vertex**2
    return Minimum(at_best[0] * math.exp(vertex), least, True, None, log_sd, window, (curve, 0.0, least), scatter)


def budget_minima(
    budgets: ArrayLike, params: ArrayLike, losses: ArrayLike, noise: float | None = None
) -> dict[float, Minimum]:
    """The minimum of each budget, in order. Without `noise`, every curve gets at least the curves' typical scatter."""
    budgets, params, losses = floats(budgets), floats(params), floats(losses)
    known = np.flatnonzero(np.isfinite(budgets) & np.isfinite(losses))
    known = known[np.argsort(budgets[known], kind="stable")]
    values, firsts = np.unique(budgets[known], return_index=True)
    members = dict(zip(values.tolist(), np.split(known, firsts[1:]), strict=False))
    minima = {budget: budget_minimum(params[rows], losses[rows], noise) for budget, rows in members.items()}
    scatters = [minimum.noise for minimum in minima.values() if minimum.noise is not None]
    if noise is None and scatters:
        return budget_minima(budgets, params, losses, float(np.median(scatters)) * 1.2)  # a median of few runs low
    return minima


def optimal_size(minima: dict[float, Minimum]) -> Exponents | None:
    """Fit N* as a power of the budget through the bracketed minima, unless they are under two or too close."""
    found = {budget: minimum for budget, minimum in minima.items() if minimum.bracketed}
    if len(found) < 2 or max(found) < 1.5 * min(found):
        return None
    sizes = floats([minimum.params for minimum in found.values()])
    return power_law(floats(list(found)), sizes, floats([minimum.log_sd or 0 for minimum in found.values()]))


def with_budgets(runs: Runs) -> Runs:
    """Keep the table's own budgets if several runs share them, else find those that stand out. FLOPs become 6ND."""
    counted, runs = runs.flops, replace(runs, flops=as_6nd(runs.flops, 6 * runs.params * runs.tokens))
    stated = np.isfinite(runs.budget) & (runs.budget > 0)
    if stated.any():
        level = levels(runs.budget[stated], 0.01)
        if np.bincount(level).max() > 1:
            budget = np.full(len(runs), np.nan)
            budget[stated] = np.array([float(f"{mean:.6g}") for mean in means(level, runs.budget[stated])])[level]
            return replace(runs, budget=budget)
    return replace(runs, budget=find_budgets(counted, runs.params))


def find_budgets(flops: Floats, params: Floats) -> Floats:
    """Each run's budget, or NaN, for a table that does not say.

    A budget is three sizes or more within 6% of one compute, that stand out from the runs within 20% of it.
    Any long table has a few such by chance, so they count only if they hold a third of the runs.
    """
    order = np.argsort(flops, kind="stable")
    logs = np.log(flops[order])
    centres = np.unique(np.round(logs, 2))
    (first, last), (before, after) = (
        (np.searchsorted(logs, centres - reach), np.searchsorted(logs, centres + reach)) for reach in (0.06, 0.2)
    )
    budgets = np.full(len(flops), np.nan)
    taken: list[float] = []
    for peak in np.argsort(first - last, kind="stable"):
        members = order[first[peak] : last[peak]]
        stands_out = len(members) >= max(3, 0.6 * (after[peak] - before[peak]))
        if stands_out and _apart(centres[peak], taken) and levels(params[members]).max() >= 2:
            taken.append(centres[peak])
            budgets[members] = float(f"{np.median(flops[members]):.3g}")
    return budgets if np.isfinite(budgets).mean() >= 1 / 3 else np.full(len(flops), np.nan)


def _apart(centre: float, taken: Sequence[float]) -> bool:
    return all(abs(centre - other) > 0.2 for other in taken)
