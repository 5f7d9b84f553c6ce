"""What a search is likely to cost, said before it starts."""

import dataclasses
from collections.abc import Iterator, Sequence

from isoflop.config.schema import Config
from isoflop.counts import format_count, format_duration, format_flops
from isoflop.data.manifest import Survey
from isoflop.errors import UserError
from isoflop.planning.footprint import disk_bytes
from isoflop.planning.grid import grid
from isoflop.planning.hours import cap_hours, device_seconds
from isoflop.planning.plan_text import time_lines
from isoflop.planning.runs import Run, own_steps
from isoflop.search.adaptive import expected_runs
from isoflop.search.request import Course, Goal
from isoflop.search.tune import Site, next_round, sites
from isoflop.study.folder import Study
from isoflop.study.table import fresh_tokens
from isoflop.sweep.plan import SURELY_SHORT, Plan


def search_plan(goal: Goal, sweep: Plan, study: Study | None) -> Plan:
    """In place of the plan of the sweep that it tunes for. Runs that are yet to be decided are stand-ins."""
    config, data = sweep.config, sweep.data
    if study and any(run.role != "tune" for run in study.runs()):
        raise UserError(f"{config.dir} holds a sweep. Leave out dir=, or give the search a folder of its own.")
    rounds = study.rounds(goal.plan) if study else []
    chosen = sites(config, data.vocab_size, rounds)
    _check_corpus(config, data, chosen[-1])
    runs = [run for round_ in rounds for run in round_.runs]
    if not (study and rounds) or study.missing(runs) or next_round(Course(goal, study), rounds):
        for site in chosen:
            decided = sum(run.shape == site.shape for run in runs)
            runs += _typical(site, data.id, scan=site is chosen[0])[decided:]
    missing = study.missing(runs) if study else runs
    seconds = device_seconds(config, data, runs, sweep.rates, sweep.workers, missing) if sweep.rates else None
    return dataclasses.replace(
        sweep,
        runs=runs,
        missing=missing,
        flops=sum(run.flops for run in missing),
        disk_bytes=disk_bytes(missing, config.train),
        device_seconds=seconds,
        warnings=list(_warnings(config, chosen, seconds)),
    )


def _typical(site: Site, data_id: str, scan: bool) -> list[Run]:
    """As many runs as a search takes whose best cell moves once."""
    count = 3 * scan + (8 if site.config.tune.batch else 4)
    return site.runs(data_id, [site.start.moved(lr=-step) for step in range(count)])


def _check_corpus(config: Config, data: Survey, largest: Site) -> None:
    margin, fresh = SURELY_SHORT["measured" if data.tokens_known else "guessed"], fresh_tokens(data)
    if fresh is not None and largest.tokens > margin * fresh * config.data.max_epochs:
        raise UserError(
            f"Tuning at {format_count(largest.shape.params)} parameters reads {format_count(largest.tokens)} tokens, "
            f"and the data has about {format_count(fresh)}. Lower tune.sizes or tune.tokens_per_param, add text, "
            "or allow repeats with a higher data.max_epochs."
        )


def _warnings(config: Config, chosen: Sequence[Site], seconds: float | None) -> Iterator[str]:
    if len(chosen) == 1:
        yield "One size gives no slope, so the rules keep the exponents that they start with."
    if seconds and (cap := cap_hours(config)) and seconds > 3600 * cap:
        yield f"The cap of {format_duration(3600 * cap)} (sweep.max_hours) may end the search before it has a recipe."


def opening_lines(plan: Plan) -> Iterator[str]:
    config, tune = plan.config, plan.config.tune
    sizes = ", ".join(format_count(params) for params in sorted({run.params for run in plan.runs}))
    finished = len(plan.runs) - len(plan.missing)
    yield (
        f"{config.name}: the learning rate{' and batch' * tune.batch} at N = {sizes}, with {tune.tokens_per_param:g} "
        f"tokens a parameter. {'About ' * bool(plan.missing)}{len(plan.runs)} runs"
        + f", {finished} of them finished" * bool(finished)
        + "."
    )
    if plan.missing:
        data = plan.data
        sweep = expected_runs(config, data) if config.sweep.adaptive else grid(config, data.id, data.vocab_size)
        steps = own_steps(sweep)
        share = plan.flops / sum(run.flops * steps[run.id] / run.steps for run in sweep)
        yield (
            f"To train: about {format_flops(plan.flops, 2)} FLOPs, {share:.0%} of the sweep's. "
            "It is more if the optima lie far from the starting recipe."
        )
    yield from time_lines(plan)
    yield from (f"Warning: {warning}" for warning in plan.warnings)
