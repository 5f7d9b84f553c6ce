"""Approach 3: L = E + A/N^alpha + B/D^beta, at the global minimum of the summed Huber loss of log residuals."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from isoflop.errors import UserError
from isoflop.fitting.identifiability import why_degenerate, why_too_few, why_unfit
from isoflop.fitting.noise import MOST_RESAMPLED
from isoflop.fitting.result import OneVariable, Parametric
from isoflop.fitting.runs import Runs, levels
from isoflop.fitting.surface import DELTA, E, K, P, Q, Surface, U, V
from isoflop.laws.form import Form
from isoflop.laws.uncertainty import Interval, as_interval, central_interval

_DRAWS = 400


@dataclass(frozen=True)
class Constraints:
    tie_exponents: bool = False
    alpha: float | None = None
    beta: float | None = None
    floor: bool = True
    base: Form | None = None
    """A form at which the whole dense, single-epoch part of the law is held."""

    def __post_init__(self) -> None:
        fixed = {name: value for name, value in (("alpha", self.alpha), ("beta", self.beta)) if value is not None}
        for name, value in fixed.items():
            if not 0.01 <= value <= 2:
                raise UserError(f"--{name} is {value}. An exponent must be from 0.01 to 2; Chinchilla's are near 0.3.")
        if self.tie_exponents and fixed:
            raise UserError(
                "--tie-exponents contradicts --alpha and --beta. To fix both at one value, give it to both."
            )
        if self.base and (fixed or self.tie_exponents or not self.floor):
            raise UserError("--base fixes the floor and both exponents. Leave out the options that set them.")

    def held(self, surface: Surface) -> dict[int, float]:
        if self.base:
            return surface.holding(self.base)
        given = {K: 1.0, P: self.alpha, Q: self.beta, E: None if self.floor else 0.0}
        return {which: value for which, value in given.items() if value is not None}


FREE = Constraints()


def point_fit(runs: Runs, constraints: Constraints = FREE) -> Form:
    surface = Surface(runs, constraints.tie_exponents)
    return surface.form(surface.best(surface.problem(constraints.held(surface), DELTA), np.ones(len(runs)))[0])


def approach_3(runs: Runs, constraints: Constraints = FREE) -> Parametric | str:
    """Fit Chinchilla's form with intervals, or say why the runs cannot fix it."""
    surface = Surface(runs, constraints.tie_exponents)
    problem = surface.problem(constraints.held(surface), DELTA)
    unknowns = int(np.sum(problem.lower < problem.upper))
    if reason := why_too_few(runs, unknowns) if constraints.base else why_unfit(runs, unknowns):
        return reason
    constants, objective = surface.best(problem, np.ones(len(runs)))
    form = surface.form(constants)
    if not constraints.base and (reason := why_degenerate(form, runs)):
        return reason
    sample, names = Surface(runs.thinned(MOST_RESAMPLED), constraints.tie_exponents), tuple(form.constants())
    unbounded = surface.unbounded(form)
    bounded = [name for name in (*names, "a", "b") if name not in unbounded]
    intervals = _intervals(form, _draws(sample, constraints.held(sample)), bounded)
    return Parametric(form.a, form.coefficient, intervals, replace(form, **unbounded), names, objective)


def one_variable_law(runs: Runs) -> OneVariable | None:
    """Fit a law along the one line that the runs lie on, where they cannot give a law in both N and D."""
    variable: Literal["params", "tokens"] = "params" if runs.params.max() >= 1.5 * runs.params.min() else "tokens"
    x = getattr(runs, variable)
    line = np.polyfit(np.log(x), np.log(runs.flops), 1)[0] if levels(x).max() >= 3 else math.nan
    if not line > 0.9 or runs.repeats.any():  # at one budget the loss is not monotonic
        return None
    term, exponent, names = (V, Q, ["A", "alpha"]) if variable == "params" else (U, P, ["B", "beta"])
    surface, held = Surface(runs.thinned(MOST_RESAMPLED)), {K: 1.0, term: -30.0, exponent: 0.3}
    form = surface.form(surface.best(surface.problem(held, DELTA), np.ones(len(surface.runs)))[0])
    if why_degenerate(form, runs, (variable,)):
        return None
    sources = {"E": "E", "coefficient": names[0], "exponent": names[1]}
    sources |= {"expert_gain": "expert_gain"} if surface.sparse else {}
    intervals = _intervals(form, _draws(surface, held), sources.values())
    values = {ours: getattr(form, name) for ours, name in sources.items()}
    return OneVariable(variable, intervals={ours: intervals[name] for ours, name in sources.items()}, **values)


def _draws(surface: Surface, held: dict[int, float]) -> list[Form]:
    problem, weights = surface.problem(held, DELTA), np.ones(len(surface.runs))
    start, _ = surface.best(problem, weights)
    count = _DRAWS if len(weights) <= 1000 else _DRAWS // 2
    return [surface.form(refit) for refit in surface.refits(problem, start, weights, count)]


def _intervals(form: Form, draws: Sequence[Form], names: Iterable[str]) -> dict[str, Interval]:
    """The interval of each named quantity over the draws, stretched if need be to hold its estimate."""
    ends = {name: as_interval(central_interval([getattr(draw, name) for draw in draws])) for name in names}
    return {name: (min(low, getattr(form, name)), max(high, getattr(form, name))) for name, (low, high) in ends.items()}
