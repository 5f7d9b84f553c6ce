"""Sampling error: Student's quantile, a fitted line's interval, and weights for a bootstrap."""

import math

import numpy as np

from isoflop.fitting.result import Exponents
from isoflop.fitting.runs import Ints
from isoflop.laws.form import Z95, Floats, floats

MOST_RESAMPLED = 4000  # a longer table is thinned for its intervals, which errs on the wide side


def student(freedom: float) -> float:
    """The 97.5% quantile of Student's t to within 1%, since importing SciPy takes longer than a whole fit."""
    if freedom < 3:
        return 12.706 if freedom < 2 else 4.303
    return Z95 + 2.372 / freedom + 2.823 / freedom**2 + 3.5 / freedom**3


def power_law(flops: Floats, params: Floats, log_sd: Floats | None = None) -> Exponents:
    """Fit N = coefficient × C^a in logs. The interval holds each point's own `log_sd`, and the scatter left over."""
    x, y = np.log(flops), np.log(params)
    lever = (x - x.mean()) / np.sum((x - x.mean()) ** 2)
    a = float(lever @ y)
    intercept = float(y.mean() - a * x.mean())
    known = 0.0 if log_sd is None else float(np.sum((lever * log_sd) ** 2))
    freedom = len(x) - 2
    seen = float(np.sum((y - intercept - a * x) ** 2) * np.sum(lever**2)) / freedom if freedom else 0.0
    # 2.2 and not 1.96: the points' own errors are estimates too, from about a dozen residuals.
    # They also hint at the scale of what is left over, which is worth about two more points.
    margin = math.hypot(2.2 * math.sqrt(known), student(freedom + 2 * bool(known)) * math.sqrt(max(seen - known, 0)))
    return Exponents(a, math.exp(intercept), exponent_intervals(a, margin) if freedom or known else {})


def exponent_intervals(a: float, margin: float) -> dict[str, tuple[float, float]]:
    return {name: (value - margin, value + margin) for name, value in (("a", a), ("b", 1 - a))}


def resampling_weights(group: Ints, constants: int, count: int) -> Floats:
    """A Bayesian bootstrap over groups: (count, runs) weights. No run is ever left out, so no refit is degenerate.

    A fit hugs a small sample, and a plain bootstrap of it is too narrow. So the weights vary more, by the factors
    that a linear model's t interval has over its naive normal one.
    """
    labels, member = np.unique(group, return_inverse=True)
    if len(labels) < 4:  # too few to resample, and the runs are all there is
        labels = member = np.arange(len(group))
    freedom = max(min(len(group) - constants, len(labels) - 1), 3)
    variance = min(len(group) / max(len(group) - constants, 1) * (student(freedom) / Z95) ** 2, 4)
    weights = np.random.default_rng(0).gamma(1 / variance, size=(count, len(labels)))[:, member] + 1e-6
    return floats(weights / weights.mean(axis=1, keepdims=True))
