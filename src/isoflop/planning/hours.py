"""A study's device time: what it may use, what it has used, and what its runs will take."""

import math
from collections.abc import Sequence

from isoflop.config.schema import Config
from isoflop.data.manifest import BYTES_PER_TOKEN, Manifest, Survey
from isoflop.planning.runs import Run
from isoflop.planning.speed import LAUNCH_SECONDS, Rates, run_seconds
from isoflop.study.device_time import spending
from isoflop.study.folder import Study
from isoflop.study.table import fresh_tokens


def hours_allowed(config: Config) -> float | None:
    sweep = config.sweep
    return sweep.dollars / sweep.price if sweep.dollars and sweep.price else sweep.hours


def cap_hours(config: Config) -> float | None:
    """Hours that were planned for are also a cap, unless `sweep.max_hours` sets another."""
    return config.sweep.max_hours or hours_allowed(config) or config.sweep.default_max_hours


def spent_seconds(study: Study | None) -> float:
    return spending([study.path])[0] if study else 0.0


def held_out_tokens(config: Config, data: Survey | Manifest) -> float:
    if isinstance(data, Manifest):
        return sum(held.bytes for held in data.held_out.values()) / data.bytes_per_token
    per_token = 1 if config.data.tokenizer == "bytes" else BYTES_PER_TOKEN
    most = (fresh_tokens(data) or math.inf) * per_token
    sets = config.data.held_out_sets().values()
    return sum(min(held.bytes or 0, (held.max_share or 1) * most) for held in sets) / per_token


def device_seconds(
    config: Config, data: Survey | Manifest, runs: Sequence[Run], rates: Rates, workers: int, missing: Sequence[Run]
) -> float:
    """To train the `missing` ones among `runs`."""
    each = run_seconds(runs, rates, held_out_tokens(config, data))
    return sum(each[run.id] for run in missing) + min(workers, len(missing)) * (rates.launch_seconds or LAUNCH_SECONDS)


def token_limit(config: Config, data: Survey | Manifest) -> float:
    """The most tokens that a run may read."""
    fresh = fresh_tokens(data)
    always_repeats = config.sweep.unique_tokens and all(config.sweep.unique_tokens)
    return math.inf if fresh is None or always_repeats else fresh * config.data.max_epochs
