"""The law that is used for extrapolation. docs/forecast.md gives the reasons and the evidence.

It is the coupled form, with runs weighted by the square root of their compute, and with the exponent of the loss
along the optimum drawn toward its usual value by as much as the residuals show the form to be wrong.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from isoflop.fitting.runs import Runs
from isoflop.fitting.solver import Model
from isoflop.fitting.surface import DELTA, FIRST_GUESS, LOG_RD, LOG_RN, P, Q, Surface
from isoflop.laws.form import Floats, Form

# Of ln(gamma) over seven published sources, each fitted with no prior. scripts/bench/forecast.py prints both.
USUAL_GAMMA = 0.121
_GAMMA_SPREAD = 0.2
# The decays' spread about their published values is only enough to settle what the runs leave open.
_SPREADS = np.array([_GAMMA_SPREAD, 0.1, 2.0, 2.0])
_NEIGHBOURS = 4
CONSTANTS = 6


@dataclass(frozen=True)
class ForecastFit:
    form: Form
    draws: tuple[Form, ...]
    scatter: float
    """The standard deviation of ln(loss) about the form, mostly among the largest runs."""
    structure: float
    """The correlation of residuals with their neighbours': about 0 for noise, and up to 1 where the form is wrong."""
    free_gamma: float
    """The exponent that the runs give on their own."""


def fit_forecast(runs: Runs, draws: int, base: Form | None = None, usual_gamma: float = USUAL_GAMMA) -> ForecastFit:
    surface = Surface(runs)
    held: Mapping[int, float] = surface.holding(base) if base else {}
    problem = surface.problem(held, DELTA)
    weights = np.sqrt(runs.flops) / np.sqrt(runs.flops).sum()
    free, misfit = surface.best(problem, weights)
    structure = neighbour_correlation(runs, problem.model(free[None])[0][0])

    # Kish's design effect: errors that neighbours share do not average out, so they count as fewer runs.
    count = 1 / float(np.sum(weights**2))
    independent = count / (1 + (count - 1) * max(structure, 0))
    # For a Laplace likelihood of unknown scale, the misfit over that count is the worth of one nat.
    strength = math.sqrt(misfit / independent)
    scales = strength / _SPREADS
    drawn = replace(problem, prior=_prior(scales))
    constants, _ = surface.best(drawn, weights, scales * _anchors(np.array([usual_gamma]), free[None]))

    # Each draw repeats both stages on resampled runs, with its own guess at the usual exponent.
    gammas = usual_gamma * np.exp(np.random.default_rng(1).normal(scale=_GAMMA_SPREAD, size=draws))
    anchors = scales * _anchors(gammas, surface.refits(problem, free, weights, draws))
    forms = tuple(map(surface.form, surface.refits(drawn, constants, weights, draws, anchors)))

    residuals = problem.model(constants[None])[0][0]
    unseen = count / max(count - CONSTANTS / 2, count / 3)  # the fit passes through some of its heaviest runs
    scatter = math.sqrt(math.pi / 2) * float(weights @ np.abs(residuals)) * unseen
    return ForecastFit(surface.form(constants), forms, scatter, structure, surface.form(free).gamma)


def neighbour_correlation(runs: Runs, residuals: Floats) -> float:
    """The correlation of each residual with those of the nearest other runs in log N and log D, outliers clipped."""
    limit = 2 * np.median(np.abs(residuals))
    clipped = np.clip(residuals, -limit, limit)
    probes = slice(None, None, 1 + len(runs) // 400)
    gaps = sum(np.subtract.outer(logs[probes], logs) ** 2 for logs in (np.log(runs.params), np.log(runs.tokens)))
    gaps = np.where(gaps < 1e-4, np.inf, gaps)  # a run itself, and its other seeds
    nearest = np.argpartition(gaps, min(_NEIGHBOURS, len(runs)) - 1, axis=1)[:, :_NEIGHBOURS]
    return float(clipped[probes] @ clipped[nearest].mean(axis=1) / max(np.sum(clipped[probes] ** 2), 1e-300))


def _anchors(gammas: Floats, free: Floats) -> Floats:
    """Where the prior's four quantities are drawn to.

    The ratio of the exponents stays where the runs alone put it. Otherwise gamma is often lowered through one exponent
    only, which moves the optimal size.
    """
    decays = np.tile(FIRST_GUESS[[LOG_RD, LOG_RN]], (len(free), 1))
    return np.column_stack([np.log(gammas), np.log(free[:, Q] / free[:, P]), decays])


def _prior(scales: Floats) -> Model:
    """Make the prior's residuals: ln(pq / (p + q)), which is ln(gamma), ln(q / p) and the decays' logs, all scaled."""

    def prior(constants: Floats) -> tuple[Floats, Floats]:
        p, q = constants[:, P], constants[:, Q]
        values, slopes = np.empty((len(constants), 4)), np.zeros((*constants.shape, 4))
        values[:, 0], slopes[:, P, 0], slopes[:, Q, 0] = np.log(p * q / (p + q)), q / p / (p + q), p / q / (p + q)
        values[:, 1], slopes[:, P, 1], slopes[:, Q, 1] = np.log(q / p), -1 / p, 1 / q
        values[:, 2:] = FIRST_GUESS[[LOG_RD, LOG_RN]]
        if constants.shape[1] > LOG_RN:
            values[:, 2:], slopes[:, LOG_RD, 2], slopes[:, LOG_RN, 3] = constants[:, [LOG_RD, LOG_RN]], 1, 1
        return scales * values, scales * slopes

    return prior
