"""Everything that a report shows, read from a study or from a fit's folder."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from isoflop.errors import UserError
from isoflop.fitting.curves import all_series
from isoflop.fitting.refit import refit
from isoflop.fitting.runs import Runs
from isoflop.fitting.sources import read_source, usable_runs, with_budgets
from isoflop.laws.form import Form
from isoflop.laws.law import NATS, Law, unit_of
from isoflop.laws.load import FIT_FILE, FORMAT, law_from_document
from isoflop.planning.runs import Run
from isoflop.reporting.status import States
from isoflop.study import table
from isoflop.study.checks import Check, checks
from isoflop.study.device_time import spending
from isoflop.study.folder import Study
from isoflop.study.records import Result

Document = Mapping[str, Any]

_PARTS = {"name", "digest", "options", "runs", "excluded", "profiles", "forecast", "warnings", "study"}
_USUAL_DISTANCE = 10
_DRAWN_DISTANCE = 100
_ROUNDING = 1.01


@dataclass(frozen=True)
class Family:
    """The runs of one kind (number of experts, limit on unique tokens) that share budgets, and their minima."""

    label: Mapping[str, float | None]
    runs: Runs
    profiles: Sequence[Document]


@dataclass(frozen=True)
class Optimum:
    """The forecast of the best run at a budget."""

    flops: float
    distance: float
    params: float
    tokens: float
    loss: float
    intervals: Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Evidence:
    name: str
    fit: Document
    """fit.json. Empty if the runs cannot be fitted yet, and `no_fit` then says why."""
    no_fit: str
    law: Law | None
    runs: Runs | None
    """Those that were fitted, or that will be."""
    families: Sequence[Family]
    study: Study | None = None
    states: States = field(default_factory=list)
    checks: Sequence[Check] = ()
    device_seconds: float = 0.0

    @property
    def target(self) -> float:
        """The budget that the answer is for: the study's own target, or a round one ten times beyond the runs."""
        assert self.law
        asked = self.study.request().get("config", {}).get("sweep", {}).get("target") if self.study else None
        return float(asked or f"{_USUAL_DISTANCE * self.law.span.flops[1]:.0e}")

    @cached_property
    def answer(self) -> Optimum:
        return self.optimum(self.target)

    @cached_property
    def optima(self) -> list[Optimum]:
        """From the smallest run to well beyond the largest, which is one of them."""
        assert self.law
        low, top = self.law.span.flops
        far = max(_DRAWN_DISTANCE * top, 1.5 * self.target, *(1.5 * check.run.flops for check in self.checks))
        return [self.optimum(flops) for flops in (*np.geomspace(low, top, 8)[:-1], *np.geomspace(top, far, 12))]

    def optimum(self, flops: float) -> Optimum:
        assert self.law
        params, tokens = map(float, self.law.form.optimum(flops))
        loss, distance = float(self.law.form.loss(params, tokens)), float(self.law.distance(flops))
        return Optimum(float(flops), distance, params, tokens, loss, self.law.optimum_interval(flops))

    @property
    def tested_distance(self) -> float:
        """The furthest that a forecast has held, in the back-test or in a check."""
        assert self.law
        held = [self.law.tested_distance]
        held += [float(self.law.distance(check.run.flops)) for check in self.checks if check.inside]
        return max(held)

    def is_tested(self, distance: float) -> bool:
        return distance <= _ROUNDING * self.tested_distance

    @property
    def parametric(self) -> Form:
        """Approach 3's law for fresh data, at the forecast's ratio of total to active parameters."""
        assert self.law
        part = self.fit["parametric"]
        constants = {name: part[name] for name in ("E", "A", "B", "alpha", "beta", "k", "expert_gain") if name in part}
        return Form(**constants, expansion=self.law.form.expansion)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Those of a study's runs.csv."""
        return [table.row(self.study.manifest, *state) for state in self.states] if self.study else []

    @cached_property
    def best_by_set(self) -> dict[str, dict[float, tuple[float, int]]]:
        """For each held-out set and budget: the least loss, as a mean over seeds, and the size that had it."""
        seeds = defaultdict(list)
        for run, result in self.results:
            for name, loss in result.losses.items() if run.role == "sweep" and result.status == "done" else ():
                seeds[name, run.budget, run.params, run.unique_tokens].append(loss)
        best: dict[str, dict[float, tuple[float, int]]] = {}
        for (name, budget, params, _), losses in seeds.items():
            found = (statistics.fmean(losses), params)
            best.setdefault(name, {})[budget] = min(found, best.get(name, {}).get(budget, found))
        return best

    @property
    def results(self) -> list[tuple[Run, Result]]:
        return [(run, result) for run, _, result in self.states if result]

    @property
    def loss_label(self) -> str:
        if self.study or self.fit.get("study"):
            return f"Held-out loss ({unit_of(self.fit)})"
        return "Loss" + self.unit_suffix

    @property
    def unit_suffix(self) -> str:
        """Empty for nats, which a table's losses are only assumed to be."""
        return "" if (unit := unit_of(self.fit)) == NATS else f" ({unit})"


def of_fit(folder: Path) -> Evidence:
    if (fit := _stored_fit(folder)) is None:
        raise UserError(
            f"{folder / FIT_FILE} is damaged, or is from a newer isoflop. "
            f"Make it again: isoflop fit TABLE --out {folder}"
        )
    runs = _fitted_runs(fit)
    return Evidence(fit["name"], fit, "", _law(fit), runs, _families(runs, fit))


def of_study(study: Study) -> Evidence:
    """Refits the study first, unless its fit.json is of the very runs that it has now."""
    states = study.states()
    fit: Document = {}
    runs, no_fit = None, ""
    stored = _stored_fit(study.path) or {}
    options = stored.get("options", {})
    try:
        origin = read_source(study.path, options.get("columns"), options.get("where"), options.get("held_out"))
        runs = with_budgets(usable_runs(origin, keep_all=False)[0])
        then, now = (
            (each.get("uid"), each.get("checks", [])) for each in (stored.get("study") or {}, origin.study or {})
        )
        fit = stored if (stored.get("digest"), then) == (origin.table.digest, now) else refit(study.path)
        runs = _fitted_runs(fit)
    except UserError as error:
        no_fit = str(error).replace(str(study.path), study.path.name)
    families = _families(runs, fit) if runs else []
    seconds, _ = spending([study.path])
    return Evidence(study.identity.name, fit, no_fit, _law(fit), runs, families, study, states, checks(study), seconds)


def _stored_fit(folder: Path) -> Document | None:
    try:
        fit = json.loads((folder / FIT_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return fit if isinstance(fit, dict) and fit.keys() >= _PARTS and fit.get("format", 0) <= FORMAT else None


def _law(fit: Document) -> Law | None:
    return law_from_document(fit) if fit.get("forecast") else None


def _fitted_runs(fit: Document) -> Runs:
    rows = fit["runs"]
    columns: dict[str, Any] = {
        column.name: np.array([row[column.name] for row in rows], np.intp if column.name == "group" else float)
        for column in fields(Runs)
        if column.name != "index"
    }
    return Runs(index=np.arange(len(rows)), **columns)


def _families(runs: Runs, fit: Document) -> list[Family]:
    """The minima are the fit's own. They are found here only where there is no fit."""
    return [
        Family(
            series.label,
            series.runs[np.isfinite(series.runs.budget)],
            [one for one in fit.get("profiles", ()) if one["series"] == series.label] or series.profiles(),
        )
        for series in all_series(runs, fit.get("seed_noise"))
        if series.minima
    ]
