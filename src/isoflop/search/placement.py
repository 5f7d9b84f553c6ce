"""Which sizes to train next, from the losses so far. NumPy only: real studies and replays of tables both call it.

What is chosen for a budget depends on no larger budget, so a study that is extended decides its past again as it did.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from isoflop.counts import format_count, format_flops
from isoflop.fitting.profiles import MAX_LOG_SD, NEAR, Minimum, budget_minimum
from isoflop.laws.form import Z95

SPREAD = 1.7
"""Each flank is this factor from the predicted best size. Closer, noise hides the slope; further, skew biases it."""
FURTHEST = SPREAD**2.25
"""A size that is trained to test the first guess lies within this factor of it."""
REACH = 4.5
"""Budgets up to this far above the last bracketed one start together, which halves the rounds when they double."""
RECENT = 4
"""Noise and the exponent both drift with scale, so each is judged from the last few budgets that show it."""
OUTLIER = 1.15
"""A loss this far above its neighbours' best says nothing of the minimum, and the fit may leave it out."""
TIGHT = 0.1
"""A minimum whose `log_sd` is under this gets no more runs."""
LOOSER_PER_DECADE = 0.07
"""The further a budget is from the smallest, the less its error moves the exponent and the more its runs cost."""
MOST_TO_BRACKET, MOST_TO_SHARPEN = 5, 3
"""A budget gets at most this many rounds. A minimum further out, or noisier, points to a bad recipe."""

SIDES = {-1: "smaller", 1: "larger"}


@dataclass(frozen=True)
class Curve:
    """One budget's isoFLOP curve, as far as it has been trained."""

    budget: float
    candidates: Sequence[float]
    """The sizes that may be trained."""
    runs: tuple[tuple[float, float], ...] = ()
    """The size and loss of each run. The loss of a diverged run is NaN."""
    rounds: int = 0

    def after(self, runs: Iterable[tuple[float, float]]) -> Self:
        """Add the runs of one more round, which counts only if it had any at this budget."""
        new = tuple(runs)
        return dataclasses.replace(self, runs=self.runs + new, rounds=self.rounds + bool(new))


@dataclass(frozen=True)
class Placement:
    budget: float
    sizes: tuple[float, ...]
    """The sizes to train. One that was trained before stands for another seed."""
    reason: str


def place(curves: Iterable[Curve], tokens_per_param: float, ahead: bool = False) -> list[Placement]:
    """Choose the next round, which is empty once the study is complete.

    `tokens_per_param` is the first guess at the optimum. `ahead` adds the sizes that all later budgets will start from
    if the predictions hold.
    """
    ordered = sorted((curve for curve in curves if curve.candidates), key=lambda curve: curve.budget)
    placements: list[Placement] = []
    found: dict[float, float] = {}
    scatters: list[float] = []
    for curve in ordered:
        if not curve.rounds:
            if placements and curve.budget > REACH * max(found, default=0) and not ahead:
                break
            placements.append(_first_sizes(curve, found, tokens_per_param, wide=not (found or placements)))
        elif sound := _inliers(curve):
            params, losses = zip(*sound, strict=True)
            scatters += filter(None, [budget_minimum(params, losses).noise])
            minimum = budget_minimum(params, losses, float(np.median(scatters[-RECENT:])) if scatters else None)
            tolerance = min(max(TIGHT, LOOSER_PER_DECADE * math.log10(curve.budget / ordered[0].budget)), MAX_LOG_SD)
            if open_sides := [side for side in SIDES if not _beside(params, minimum.params, side)]:
                placements += _bracket(curve, minimum.params, open_sides, strides=1 if found else 2)
            elif not minimum.bracketed or (minimum.log_sd or 0) > tolerance:
                placements += _sharpen(curve, minimum, params)
            if minimum.bracketed:
                found[curve.budget] = minimum.params
    return placements


def _inliers(curve: Curve) -> list[tuple[float, float]]:
    finite = [(size, loss) for size, loss in curve.runs if math.isfinite(loss)]
    best, least = min(finite, key=lambda run: run[1], default=(1, 1))
    return [(size, loss) for size, loss in finite if loss <= OUTLIER * least or not 1 / NEAR < size / best < NEAR]


def _predicted(budget: float, found: Mapping[float, float]) -> float:
    """Extend a power law through the recent minima. Its exponent leans to 0.5 while they are few and close."""
    x, y = np.log(list(found.items())[-RECENT:]).T
    across, prior_weight = (
        x - x.mean(),
        0.5,
    )  # (the error of a minimum, 0.1, over the spread of exponents, 0.14) squared
    exponent = (across @ y + 0.5 * prior_weight) / (across @ across + prior_weight)
    return math.exp(y.mean() + exponent * (math.log(budget) - x.mean()))


def _nearest(sizes: Iterable[float], targets: Iterable[float]) -> list[float]:
    """Pick a different size for each target, the nearest that is left, until the sizes run out."""
    left, chosen = sorted(set(sizes)), []
    for target in targets:
        if left:
            chosen.append(left.pop(int(np.abs(np.log(np.divide(left, target))).argmin())))
    return chosen


def _beside(sizes: Iterable[float], size: float, side: int, least: float = 1.001, most: float = math.inf) -> set[float]:
    return {other for other in sizes if least < (other / size) ** side < most}


def _untried(curve: Curve) -> set[float]:
    return set(curve.candidates) - {size for size, _ in curve.runs}


def _first_sizes(curve: Curve, found: Mapping[float, float], tokens_per_param: float, wide: bool) -> Placement:
    """Start a budget with three sizes around a prediction, or five around a guess, which also show the noise."""
    if found:
        centre = _predicted(curve.budget, found)
        why = f"the smaller budgets put the best size near {format_count(centre)}"
    else:
        centre = math.sqrt(curve.budget / 6 / tokens_per_param)
        why = f"the first guess is {tokens_per_param:.0f} tokens for each parameter"
    powers = (0, -1.5, 1.5, -0.75, 0.75) if wide else (0, -1, 1)  # ends first, or a coarse ladder pushes them out
    sizes = _nearest(curve.candidates, (centre * SPREAD**power for power in powers))
    # Where the candidates end on one side, the further sizes would land far out on the other.
    near = [size for size in sizes[3:] if 1 / FURTHEST < size / centre < FURTHEST]
    return _placement(curve, [*sizes[:3], *near], why)


def _bracket(curve: Curve, best: float, open_sides: Sequence[int], strides: int) -> list[Placement]:
    """Step outward on each side of the best size that has no sound run yet.

    Where the candidates end, the minimum may still hide between the best size and the next that was trained.
    """
    sizes, tried = [], [size for size, _ in curve.runs]
    for side in open_sides:
        targets = (best * SPREAD ** (side * stride) for stride in range(1, strides + 1))
        inward = min(((size / best) ** -side for size in _beside(tried, best, -side)), default=1)
        skipped = _beside(_untried(curve), best, -side, most=inward)
        sizes += _nearest(_beside(_untried(curve), best, side), targets) or _nearest(skipped, [best])
    why = f"{format_count(best)} is the best size, with no usable {' or '.join(map(SIDES.__getitem__, open_sides))} one"
    return [_placement(curve, sizes, why)] if sizes and curve.rounds < MOST_TO_BRACKET else []


def _sharpen(curve: Curve, minimum: Minimum, sound: Sequence[float]) -> list[Placement]:
    """Add a run on each flank, since those fix the slope: a new size if the parabola would use it, else a seed."""
    sizes, best = [], minimum.params
    for side in SIDES:
        flank = _beside(_untried(curve), best, side, math.sqrt(SPREAD), NEAR)
        seeds = _beside(set(sound) & set(curve.candidates), best, side)
        sizes += _nearest(flank or seeds, [best * math.sqrt(SPREAD * NEAR) ** side])
    error = format_count(math.exp(min(Z95 * (minimum.log_sd or 0), 5)), 2)
    why = (
        f"the best size, {format_count(best)}, could be {error} times off"
        if minimum.log_sd
        else "the losses are too noisy to show a minimum"
    )
    return [_placement(curve, sizes, why)] if sizes and curve.rounds < MOST_TO_SHARPEN else []


def _placement(curve: Curve, sizes: Iterable[float], why: str) -> Placement:
    ordered, new = tuple(sorted(set(sizes))), _untried(curve)
    names = ", ".join(format_count(size) + " (another seed)" * (size not in new) for size in ordered)
    return Placement(curve.budget, ordered, f"At {format_flops(curve.budget)} {why}, so next: {names}.")
