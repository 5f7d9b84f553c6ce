"""Damped Gauss-Newton for a Huber loss, on many problems at once.

With the paper's narrow band the loss is almost |r|, and quasi-Newton methods stop early on its kinks. Here a residual
outside the band gets curvature mu × delta / |r|. At mu = 1 that is a safe majorising step, and as mu shrinks on
success it becomes Newton's step, which lands on the optimum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isoflop.laws.form import Floats, floats

Model = Callable[[Floats], tuple[Floats, Floats]]
"""A function from constants (problems, p) to residuals (problems, n) and their derivatives (problems, p, n)."""

_BLOCK = 24_000  # residuals solved together: enough to hide Python's overhead, and few enough to stay in cache


class StopRule(NamedTuple):
    tolerance: float
    """The relative gain below which the search stops."""
    steps: int


EXACT = StopRule(1e-10, 400)
ROUGH = StopRule(1e-5, 60)  # for a resample, which needs only to be well inside its own noise


def _no_prior(constants: Floats) -> tuple[Floats, Floats]:
    return np.zeros((len(constants), 0)), np.zeros((*constants.shape, 0))


@dataclass(frozen=True)
class Problem:
    model: Model
    lower: Floats
    upper: Floats
    """A constant whose bounds are equal is held."""
    delta: float
    prior: Model = _no_prior
    """The prior's residuals, which have no weights and count as half their squared distance from their anchors."""


def huber(residuals: Floats, delta: float) -> Floats:
    inside = np.clip(residuals, -delta, delta)
    return inside * (residuals - inside / 2)


def numerically(residuals: Callable[[Floats], Floats], free: Floats) -> Model:
    """A model whose derivatives, for the constants where `free` is not zero, are forward differences."""
    moves = np.vstack([np.zeros(len(free)), 1e-7 * np.eye(len(free))[free != 0]])

    def model(constants: Floats) -> tuple[Floats, Floats]:
        moved = residuals((constants[:, None] + moves).reshape(-1, len(free))).reshape(len(constants), len(moves), -1)
        slopes = np.zeros((*constants.shape, moved.shape[2]))
        slopes[:, free != 0] = (moved[:, 1:] - moved[:, :1]) / 1e-7
        return moved[:, 0].copy(), slopes

    return model


def minimise(
    problem: Problem, starts: Floats, weights: Floats, stop: StopRule, anchors: Floats | float = 0.0
) -> tuple[Floats, Floats]:
    """The best constants near each start, and their objectives. `weights` and `anchors` broadcast over the starts."""
    anchors = np.broadcast_to(anchors, problem.prior(starts)[0].shape)
    weights = np.broadcast_to(weights, (len(starts), weights.shape[-1]))
    size = max(1, _BLOCK // weights.shape[1])
    blocks = [slice(first, first + size) for first in range(0, len(starts), size)]
    with np.errstate(all="ignore"):  # a wild trial step overflows, and is then refused like any other bad step
        solved = [_descend(problem, starts[block], weights[block], anchors[block], stop) for block in blocks]
    return np.concatenate([found for found, _ in solved]), np.concatenate([objective for _, objective in solved])


def _descend(
    problem: Problem, starts: Floats, weights: Floats, anchors: Floats, stop: StopRule
) -> tuple[Floats, Floats]:
    def evaluate(constants: Floats) -> tuple[Floats, Floats, Floats]:
        residuals, slopes = problem.model(constants)
        penalty = ((problem.prior(constants)[0] - anchors) ** 2).sum(axis=1) / 2
        return np.einsum("rn,rn->r", weights, huber(residuals, problem.delta)) + penalty, residuals, slopes

    constants = np.clip(starts, problem.lower, problem.upper)
    objective, residuals, slopes = evaluate(constants)
    found, least = constants.copy(), objective.copy()
    live, mu = np.arange(len(starts)), np.ones(len(starts))
    for _ in range(stop.steps):
        step = _step(problem, constants, residuals, slopes, weights, anchors, mu)
        trial = np.clip(constants + step, problem.lower, problem.upper)
        tried, new_residuals, new_slopes = evaluate(trial)
        worse = ~(tried < objective)
        # A short step under heavy damping gains little too, without being near the optimum.
        done = ((np.abs(objective - tried) <= stop.tolerance * objective + 1e-28) & (mu < 0.1)) | (mu > 1e7)
        trial[worse], tried[worse] = constants[worse], objective[worse]
        new_residuals[worse], new_slopes[worse] = residuals[worse], slopes[worse]
        constants, objective, residuals, slopes = trial, tried, new_residuals, new_slopes
        mu = np.where(worse, mu * 6, np.maximum(mu / 3, 1e-6))
        found[live], least[live] = constants, objective
        if done.all():
            break
        if done.any():
            live = live[~done]
            constants, objective, residuals, slopes, weights, anchors, mu = (
                array[~done] for array in (constants, objective, residuals, slopes, weights, anchors, mu)
            )
    return found, least


def _step(
    problem: Problem, constants: Floats, residuals: Floats, slopes: Floats, weights: Floats, anchors: Floats, mu: Floats
) -> Floats:
    prior, prior_slopes = problem.prior(constants)
    pull = weights * np.clip(residuals, -problem.delta, problem.delta)
    gradient = (slopes @ pull[..., None] + prior_slopes @ (prior - anchors)[..., None])[..., 0]
    size = np.abs(residuals)
    curvature = weights * np.where(size <= problem.delta, 1, np.minimum(mu, 1)[:, None] * problem.delta / size)
    hessian = (slopes * curvature[:, None]) @ slopes.mT + prior_slopes @ prior_slopes.mT
    free = ~(((constants <= problem.lower) & (gradient >= 0)) | ((constants >= problem.upper) & (gradient <= 0)))
    diagonal = np.einsum("rpp->rp", hessian)  # a view
    diagonal += (1e-5 * mu[:, None] ** 2 + 1e-12) * (diagonal + 1e-6 * diagonal.max(axis=1, keepdims=True)) + 1e-30
    hessian *= free[:, None] & free[..., None]
    diagonal += ~free
    return -floats(np.linalg.solve(hessian, (gradient * free)[..., None])[..., 0])
