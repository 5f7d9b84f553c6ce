"""What a study would run and what that takes, worked out with no network and without writing anything."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from isoflop.config.schema import Config
from isoflop.counts import format_count, format_duration, format_flops
from isoflop.data.manifest import Survey
from isoflop.errors import UserError
from isoflop.launch.devices import check_precision, is_large, usable_cores
from isoflop.planning.footprint import disk_bytes, memory_bytes
from isoflop.planning.grid import grid
from isoflop.planning.hours import cap_hours, device_seconds, hours_allowed, spent_seconds, token_limit
from isoflop.planning.hyper import is_mostly_warmup
from isoflop.planning.ladder import listed_shape
from isoflop.planning.rates import known_rates
from isoflop.planning.runs import MIN_STEPS, Run, own_steps
from isoflop.planning.speed import Rates
from isoflop.search.adaptive import expected_runs
from isoflop.search.budgets import budgets_within, corpus_holds, hours_to_fill, recorded_budgets, scaled_budgets
from isoflop.search.request import Goal, Request, configs_of, with_budgets
from isoflop.study.folder import Study
from isoflop.study.match import existing_study, survey_for

CLOSING_SECONDS = 4.0
SURELY_SHORT = {"measured": 1.1, "guessed": 2.0}
"""By how much a plan must exceed a corpus's estimated size to be refused before the corpus is tokenized."""


@dataclass(frozen=True)
class Plan:
    config: Config
    """With the budgets that `sweep.hours` chose, if it did."""
    data: Survey
    runs: list[Run]
    """For an adaptive study, those that it has trained and those that it expects to."""
    missing: list[Run]
    """Those that the study folder lacks."""
    flops: float
    """6ND of the missing runs, with shared steps counted once."""
    epochs: dict[str, float | None]
    """How often the longest run reads each source's distinct text, where its size is known."""
    memory_bytes: int
    """For the hungriest run's whole batch at once. A smaller device takes it in pieces."""
    disk_bytes: int
    token_bytes: int
    rates: Rates | None
    workers: int
    device_seconds: float | None
    warnings: list[str]

    @property
    def wall_seconds(self) -> float | None:
        """Workers end about half a run apart, and then come the fit and the report."""
        if not self.device_seconds:
            return self.device_seconds
        ragged = (1 - 1 / self.workers) * self.device_seconds / len(self.missing) / 2
        return self.device_seconds / self.workers + ragged + CLOSING_SECONDS


def plan(request: Request = (), *, config_dir: str | Path | None = None) -> Plan:
    (config,) = configs_of(request, config_dir)
    return plan_all([config])[0]


def plan_all(configs: Sequence[Config]) -> list[Plan]:
    """For studies that run together."""
    surveys = list(map(survey_for, configs))
    studies: list[Study | None] = []
    conflicts: list[list[str]] = []
    for config, data in zip(configs, surveys, strict=True):
        try:
            studies.append(existing_study(config, data))
            conflicts.append([])
        except UserError as error:
            studies.append(None)
            conflicts.append([f"`isoflop run` would refuse this folder. {error}"])
    plans = make_plans(configs, surveys, studies)
    return [dataclasses.replace(p, warnings=more + p.warnings) for p, more in zip(plans, conflicts, strict=True)]


def make_plans(configs: Sequence[Config], surveys: Sequence[Survey], studies: Sequence[Study | None]) -> list[Plan]:
    """Studies that share their hours all take the budgets that one has begun with, or that the slowest can afford."""
    each = list(zip(configs, surveys, studies, strict=True))
    begun = [recorded_budgets(Goal(kind="sweep", config=c), study) for c, _, study in each if hours_to_fill(c)]
    affordable = list(filter(None, begun)) or [
        _budgets_for(config, data, study, hours / len(configs))
        for config, data, study in each
        if (hours := hours_to_fill(config))
    ]
    return [
        _make_plan(config, min(affordable, key=max) if hours_to_fill(config) else config.sweep.budgets, data, study)
        for config, data, study in each
    ]


def expected_workers(config: Config) -> int:
    local_cpu = config.train.device == "cpu" and config.launcher.name == "local"
    return config.launcher.workers or (usable_cores() if local_cpu else 1)


def _make_plan(asked: Config, budgets: Sequence[float], data: Survey, study: Study | None) -> Plan:
    config = with_budgets(asked, budgets)
    check_precision(config)
    rates, workers = known_rates(config, data.vocab_size), expected_workers(config)
    full = grid(config, data.id, data.vocab_size)
    runs = expected_runs(config, data) if config.sweep.adaptive else full
    _check_corpus(config, data, runs)
    if config.sweep.adaptive and study:
        runs = expected_runs(config, data, study, study.rounds(Goal(kind="sweep", config=asked).plan)) or runs
    missing = study.missing(runs) if study else runs
    longest = max(min(run.tokens, run.unique_tokens or run.tokens) for run in runs)
    steps = own_steps(runs)
    seconds = device_seconds(config, data, runs, rates, workers, missing) if rates else None
    return Plan(
        config=config,
        data=data,
        runs=runs,
        missing=missing,
        flops=sum(run.flops * steps[run.id] / run.steps for run in missing),
        epochs={source.name: _epochs(runs, source.weight, source.tokens) for source in data.sources},
        memory_bytes=max(memory_bytes(run, run.sequences) for run in runs),
        disk_bytes=disk_bytes(missing, config.train),
        token_bytes=longest * data.bytes_per_stored_token,
        rates=rates,
        workers=workers,
        device_seconds=seconds,
        warnings=list(_warnings(config, data, runs, full, seconds and seconds + spent_seconds(study))),
    )


def _budgets_for(config: Config, data: Survey, study: Study | None, hours: float) -> tuple[float, ...]:
    if (rates := known_rates(config, data.vocab_size)) is None:
        if not hours_allowed(config):
            return max(scaled_budgets(config, data, max(config.sweep.budgets)), key=max)
        raise UserError(
            "To plan from hours or dollars, isoflop must know how fast the device is. Run `isoflop calibrate` "
            "on it with the same overrides, or name it, as in sweep.gpu=h100."
        )
    return budgets_within(config, data, rates, hours, expected_workers(config), study)


def _epochs(runs: Sequence[Run], weight: float, has: int | None) -> float | None:
    if has is None:
        return None
    return max(run.tokens * weight / min(has, weight * (run.unique_tokens or has / weight)) for run in runs)


def _check_corpus(config: Config, data: Survey, runs: Sequence[Run]) -> None:
    margin = SURELY_SHORT["measured" if data.tokens_known else "guessed"]
    longest = max(runs, key=lambda run: run.tokens)
    if longest.tokens > margin * token_limit(config, data):
        source = min(data.sources, key=lambda source: (source.tokens or float("inf")) / source.weight)
        raise UserError(
            f"The run {longest.name} reads {format_count(longest.tokens * source.weight)} tokens of {source.name}, "
            f"which has about {format_count(source.tokens or 0)} of distinct text (data.max_epochs is "
            f"{config.data.max_epochs:g}). Lower sweep.budgets, add text, or allow repeats with a higher "
            "data.max_epochs."
        )


def _warnings(
    config: Config, data: Survey, runs: Sequence[Run], full: Sequence[Run], seconds: float | None
) -> Iterator[str]:
    if heavy := {run.shape for run in runs if run.shape.params_head > run.params / 2}:
        worst = max(shape.params_head / shape.params for shape in heavy)
        yield (
            f"The output head is over half of N in {len(heavy)} of {len({run.shape for run in runs})} sizes (up to "
            f"{worst:.0%}), which bends the small end of the law. Use a smaller data.vocab_size or larger budgets."
        )
    sizes = Counter(budget for budget, _ in {(run.budget, run.shape) for run in full})
    if config.sweep.sizes:
        listed = len({listed_shape(config.model, data.vocab_size, size) for size in config.sweep.sizes})
        if left_out := sum(listed - count for count in sizes.values()):
            yield f"{left_out} pairs of budget and listed size are left out: each would have under {MIN_STEPS} steps."
    if starved := [run for run in runs if is_mostly_warmup(run.hyper, run.steps)]:
        run = max(starved, key=lambda run: run.hyper.warmup_steps / run.steps)
        yield (
            f"Warmup takes much of {len(starved)} of the runs, which bends their curves: {run.hyper.warmup_steps:,} "
            f"of the {run.steps:,} steps of {run.name}. List smaller sizes, or lower recipe.warmup_tokens."
        )
    launcher = config.launcher
    if launcher.gpus_per_job * launcher.nodes > 1 and not any(is_large(r, launcher, config.train.device) for r in runs):
        yield "No size is large enough to gain from several GPUs, so each job gets one. See launcher.large_params."
    if few := [format_flops(budget) for budget, count in sorted(sizes.items()) if count < 3]:
        yield f"There are under three sizes at {', '.join(few)}, so no minimum can be bracketed there."
    if not data.vocab_size_known:
        yield (
            f"The tokenizer has not been downloaded, so shapes assume a vocabulary of {data.vocab_size:,}. "
            "`isoflop prepare` fetches it."
        )
    if max(run.tokens for run in runs) > token_limit(config, data):
        yield "The longest run may need more tokens than the corpus has. `isoflop prepare` counts them."
    if hours_to_fill(config) and not corpus_holds(config, data, 1.5 * max(config.sweep.budgets)):
        yield "The corpus leaves no room for larger budgets, whatever the hours. Add text, or raise data.max_epochs."
    if seconds and (cap := cap_hours(config)) and seconds > 3600 * cap:
        yield f"The cap of {format_duration(3600 * cap)} will end the study before its largest runs."
