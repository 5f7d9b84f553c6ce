"""Approaches 1 and 2, which both compare only runs of one kind."""

from dataclasses import dataclass

import numpy as np

from isoflop.fitting.identifiability import on_one_line, shows_expert_gain
from isoflop.fitting.noise import power_law
from isoflop.fitting.profiles import Minimum, budget_minima, optimal_size
from isoflop.fitting.result import Envelope, EnvelopePoint, IsoFlop, Profile, SeriesLabel
from isoflop.fitting.runs import Ints, Mask, Runs, cells, levels, means, records
from isoflop.laws.form import Floats

_NEAR_HULL = 0.003


@dataclass(frozen=True)
class Series:
    """The runs of one kind, and the minima of their budgets."""

    label: SeriesLabel
    runs: Runs
    minima: dict[float, Minimum]

    def profiles(self) -> tuple[Profile, ...]:
        return tuple(
            Profile(budget, self.runs.spent(budget, best.params) / 6 / best.params, **vars(best), series=self.label)
            for budget, best in self.minima.items()
        )


def all_series(runs: Runs, noise: float | None) -> list[Series]:
    """Split runs by kind. The first has an exponent if any does, and then the most unique data and experts."""
    found = []
    for experts, of_kind in _by_experts(runs):
        for limit, chosen in _by_unique_tokens(runs[of_kind]):
            part = runs[of_kind][chosen]
            found.append(Series(experts | limit, part, budget_minima(part.budget, part.params, part.loss, noise)))
    if not any(optimal_size(one.minima) for one in found):
        return sorted(found, key=lambda one: -len(one.runs))
    return sorted(found, key=lambda one: optimal_size(one.minima) is None)


def _by_experts(runs: Runs) -> list[tuple[dict[str, float | None], Mask]]:
    if not shows_expert_gain(runs):
        return [({}, np.ones(len(runs), bool))]
    kind = levels(runs.experts, 0.3)
    return [({"experts": float(np.median(runs.experts[kind == one]))}, kind == one) for one in np.unique(kind)[::-1]]


def _by_unique_tokens(runs: Runs) -> list[tuple[dict[str, float | None], Mask]]:
    """A run that repeats nothing belongs to every limit that it stays under. The loosest limit comes first."""
    unique = runs.unique_tokens[np.lexsort((-runs.unique_tokens, runs.tokens))]
    if np.all(unique > 0.98 * np.maximum.accumulate(unique)):  # one corpus, which the longer runs outgrow
        return [({}, np.ones(len(runs), bool))]
    repeats = runs.repeats
    level = levels(runs.unique_tokens[repeats], 0.05)
    limits = means(level, runs.unique_tokens[repeats])[np.bincount(level) >= 3][::-1]
    series: list[tuple[dict[str, float | None], Mask]] = [
        (
            {"unique_tokens": limit},
            np.where(repeats, np.abs(runs.unique_tokens / limit - 1) < 0.05, runs.tokens <= limit),
        )
        for limit in limits.tolist()
    ]
    if (runs.tokens[~repeats] > limits.max(initial=0)).any():
        series.insert(0, ({"unique_tokens": None}, ~repeats))
    return series or [({}, np.ones(len(runs), bool))]


def approach_2(series: Series) -> IsoFlop | str:
    """Fit a line through the budgets' minima, or say why there is none."""
    if law := optimal_size(series.minima):
        if np.ptp(law.intervals.get("a", 0)) > 2:
            return "The budgets' minima are too uncertain to give an exponent. Add seeds, or budgets further apart."
        return IsoFlop(**vars(law), series=series.label, budgets=series.profiles())
    if not series.minima:
        return "No three sizes share a budget. Train several sizes at each of a few values of 6ND."
    bracketed = sum(minimum.bracketed for minimum in series.minima.values())
    return (
        f"It needs bracketed minima at two budgets 1.5x or more apart, and {bracketed} of {len(series.minima)} "
        "budgets have one. Add sizes or budgets."
    )


def approach_1(series: Series) -> Envelope | str:
    """Fit a line through the sizes that have the least loss for their compute, or say why there is none."""
    runs, cell = series.runs, cells(series.runs)
    params, tokens, flops, loss = (
        means(cell, column) for column in (runs.params, runs.tokens, runs.compute, runs.loss)
    )
    on = _envelope(flops, loss, is_budget=means(cell, np.isfinite(runs.budget) * 1.0) > 0)
    # The smallest and largest models stay on the envelope for want of a rival, far from where they are optimal.
    size = levels(params)
    used = (size[on] > 0) & (size[on] < size.max())
    if used.sum() < 3 or np.ptp(size[on][used]) == 0 or flops[on][used].max() < 2 * flops[on][used].min():
        return (
            "It needs three points of the lower envelope, on more than one model between the smallest and the "
            "largest. Add sizes or budgets."
        )
    if on_one_line(runs):
        return "Each size has one amount of data, so the runs are their own envelope. Add runs at other ratios."
    points = records(EnvelopePoint, flops=flops[on], params=params[on], tokens=tokens[on], loss=loss[on], used=used)
    # The best size is known only to the nearest that was run: a rounding error, uniform over one step.
    step = float(np.median(np.diff(means(size, np.log(params)))))
    law = power_law(flops[on][used], params[on][used], np.full(used.sum(), step / np.sqrt(12)))
    return Envelope(**vars(law), points=points)


def _envelope(flops: Floats, loss: Floats, is_budget: Mask) -> Ints:
    """The best run in each narrow band of compute, if it is a budget's best or lies on the lower convex hull."""
    band = levels(flops, 0.2)
    order = np.lexsort((loss, band))
    best = order[np.unique(band[order], return_index=True)[1]]
    best = best[loss[best] <= np.minimum.accumulate(loss[best])]
    x, y = np.log(flops[best]), np.log(loss[best])
    hull: list[int] = []
    for point in range(len(best)):
        while len(hull) > 1 and y[hull[-1]] >= np.interp(x[hull[-1]], x[[hull[-2], point]], y[[hull[-2], point]]):
            hull.pop()
        hull.append(point)
    return best[(y <= np.interp(x, x[hull], y[hull]) + _NEAR_HULL) | is_budget.all()]
