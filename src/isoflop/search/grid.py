"""The rounds of a fixed grid: the grid itself, then one more size wherever a minimum falls on an edge."""

import math
from collections.abc import Sequence

from isoflop.counts import format_count, format_flops
from isoflop.fitting.profiles import budget_minimum
from isoflop.planning.grid import grid, runs_at, trainable
from isoflop.planning.hours import token_limit
from isoflop.planning.ladder import ladder
from isoflop.planning.runs import Run
from isoflop.search.request import Course
from isoflop.study.records import Round

MAX_ADDED = 4
"""Sizes for one budget. A minimum further out than this points to a bad recipe, not a narrow grid."""


def next_round(course: Course, earlier: Sequence[Round]) -> Round | None:
    config, manifest, plan = course.config, course.study.manifest, course.goal.plan
    planned = {run.id for round_ in earlier for run in round_.runs}
    runs = grid(config, manifest.id, manifest.vocab_size)
    if planned.isdisjoint(run.id for run in runs):
        reason = "The listed sizes at each budget." if config.sweep.sizes else "The grid of budgets and sizes."
        return Round(plan=plan, reasons=(reason,), runs=tuple(runs))
    if config.sweep.sizes or len(earlier) > MAX_ADDED:
        return None
    curves: dict[tuple[float, int | None], list[Run]] = {}
    for run in (run for round_ in earlier for run in round_.runs):
        curves.setdefault((run.budget, run.unique_tokens), []).append(run)
    added = [extra for curve in curves.values() if (extra := _beyond_edge(course, curve))]
    reasons, more = tuple(reason for reason, _ in added), tuple(run for _, extra in added for run in extra)
    return Round(plan=plan, reasons=reasons, runs=more) if added else None


def _beyond_edge(course: Course, runs: Sequence[Run]) -> tuple[str, list[Run]] | None:
    config, manifest, budget = course.config, course.study.manifest, runs[0].budget
    losses = [(result and result.loss) or math.nan for result in map(course.study.result, runs)]
    if all(map(math.isnan, losses)):
        return None
    sizes = [run.params for run in runs]
    best = budget_minimum(sizes, losses)
    rungs = ladder(config.model, manifest.vocab_size)
    if best.problem == "smallest" and math.isclose(best.params, min(sizes)):
        shape = next((shape for shape in reversed(rungs) if shape.params < min(sizes)), None)
    elif best.problem == "largest" and math.isclose(best.params, max(sizes)):
        shape = next((shape for shape in rungs if shape.params > max(sizes)), None)
    else:
        return None
    if shape is None or not trainable(config, shape, budget):
        return None
    extra = [run for run in runs_at(config, manifest.id, shape, budget) if run.unique_tokens == runs[0].unique_tokens]
    reason = (
        f"At {format_flops(budget)} the {best.problem} size was the best, so {format_count(shape.params)} is added."
    )
    return (reason, extra) if extra[0].tokens <= token_limit(config, manifest) else None
