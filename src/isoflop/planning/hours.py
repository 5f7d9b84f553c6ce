"""A study's device time: the hours that it aims to fill, the hours that it may not exceed, and what its runs take."""

from collections.abc import Sequence

from isoflop.config.schema import Config
from isoflop.data.manifest import Manifest, Survey
from isoflop.planning.runs import Run
from isoflop.planning.speed import LAUNCH_SECONDS, Rates, run_seconds
from isoflop.planning.tokens import held_out_tokens


def requested_hours(config: Config) -> float | None:
    """The hours that the user asked for, as `sweep.hours` or as `sweep.dollars`."""
    sweep = config.sweep
    return sweep.dollars / sweep.price if sweep.dollars and sweep.price else sweep.hours


def hours_to_fill(config: Config) -> float | None:
    """The hours that budgets are scaled to: the user's, or else the experiment's unless the user listed budgets."""
    return requested_hours(config) or (config.sweep.default_max_hours if config.sweep.default_budgets else None)


def cap_hours(config: Config) -> float | None:
    """The hours after which training stops: `sweep.max_hours`, or else the hours that were planned for."""
    return config.sweep.max_hours or requested_hours(config) or config.sweep.default_max_hours


def device_seconds(
    config: Config, data: Survey | Manifest, runs: Sequence[Run], rates: Rates, workers: int, missing: Sequence[Run]
) -> float:
    """Estimate the time to launch the workers and train the `missing` ones among `runs`."""
    each = run_seconds(runs, rates, held_out_tokens(config, data))
    return sum(each[run.id] for run in missing) + min(workers, len(missing)) * (rates.launch_seconds or LAUNCH_SECONDS)
