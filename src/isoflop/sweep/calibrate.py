"""Times this machine's device on a few of a plan's sizes."""

import dataclasses
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from isoflop.config.schema import Config
from isoflop.data.manifest import Survey, survey
from isoflop.launch.devices import local_devices
from isoflop.launch.pool import local_pool
from isoflop.planning.grid import grid
from isoflop.planning.hours import hours_to_fill
from isoflop.planning.rates import cache_rates, known_rates
from isoflop.planning.runs import Run, by_job
from isoflop.planning.speed import Rates
from isoflop.search.budgets import scaled_budgets, unscaled_budgets
from isoflop.search.request import Overrides, configs_of, with_sweep
from isoflop.study.fallbacks import Fallback, fallbacks_of
from isoflop.study.tasks import Task

PROBES = {"cuda": 3, "cpu": 6}
"""This many sizes are timed. A GPU compiles for each, though a study that follows finds that work in the cache."""
TOP_SHARE = 0.15
"""One run at a study's top budget takes about this share of its hours."""


def calibrate(overrides: Overrides = (), *, config_dir: str | Path | None = None) -> Rates:
    """Time the device, and cache the rates for `plan` and for `sweep.hours`."""
    (config,) = configs_of(overrides, config_dir)
    data = survey(config.data, Path(config.cache_dir))
    time_device(config, data)
    rates = known_rates(with_sweep(config, gpu=None), data.vocab_size)
    assert rates
    return rates


def time_device(config: Config, data: Survey) -> list[Fallback]:
    """Cache the rates of the path that will train. Print and return what failed the self-check."""
    devices, hours = local_devices(config), hours_to_fill(config)
    budgets = next(scaled_budgets(config, data)) if hours else unscaled_budgets(config, data)
    print(f"Timing this machine's {'GPU' if config.train.device == 'cuda' else 'CPU'}.", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        with local_pool(config, devices, Path(scratch), print) as pool:

            def time(jobs: Sequence[Sequence[Run]]) -> list[Rates]:
                blank = Task(study=scratch, cache_dir=config.cache_dir, runs=(), train=config.train, probe=True)
                pool.run([dataclasses.replace(blank, runs=tuple(job)) for job in jobs], stop=lambda: False)
                return [outcome.rates for outcome in pool.outcomes if outcome.rates]

            (first,) = time(_jobs(config, data, budgets)[:1])[0].samples
            if hours:  # the sizes that matter depend on how fast the device is
                top = TOP_SHARE * 3600 * hours * 6 * first.params * first.tokens_per_second
                budgets = max(scaled_budgets(config, data, top), key=max)
            jobs = [job for job in _jobs(config, data, budgets) if job[0].params != first.params]
            count = PROBES[config.train.device] - 1
            chosen = sorted({round((rank + 1) * len(jobs) / count) - 1 for rank in range(count)} - {-1})
            measured = time([jobs[index] for index in chosen])
        fallbacks = fallbacks_of(Path(scratch))
    for fallback in fallbacks:
        print(fallback, file=sys.stderr, flush=True)
    # Only a worker's first task follows its launch.
    launch_seconds = max(rates.launch_seconds or 0 for rates in measured)
    launched = (dataclasses.replace(rates, launch_seconds=launch_seconds) for rates in measured)
    cache_rates(config, data.vocab_size, launched, here=True, slowed=bool(fallbacks))
    return fallbacks


def _jobs(config: Config, data: Survey, budgets: Sequence[float]) -> list[list[Run]]:
    """Make one job for each size of the grid, smallest first."""
    one_seed = with_sweep(config, seeds=(0,), unique_tokens=(), budgets=tuple(budgets))
    jobs = by_job(grid(one_seed, data.id, data.vocab_size)).values()
    return sorted({job[0].shape: job for job in jobs}.values(), key=lambda job: job[0].params)
