"""What a command wants of a study. It is plain data, so that a detached process or a Slurm job can carry it on."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from isoflop.config.compose import compose, compose_many
from isoflop.config.fields import record, to_plain
from isoflop.config.schema import Config
from isoflop.data.sharing import share
from isoflop.files import digest
from isoflop.study.folder import Study

Request = Config | Sequence[str]
"""A config, or the Hydra overrides that compose it."""

UNPLANNED_KEYS = ("max_hours", "default_max_hours", "default_budgets", "target", "gpu")
"""Keys of `sweep` that change no run."""


@record
class Goal:
    kind: Literal["sweep", "tune", "check"]
    config: Config
    budgets: tuple[float, ...] = ()
    """Those that `sweep.hours` chose, in place of the config's."""
    hours: float | None = None
    """What those were chosen to fill, if later rounds may correct them."""
    overrides: tuple[str, ...] = ()
    config_dir: str | None = None
    """With `overrides`, what the user typed for a search and will want again for the sweep."""

    @property
    def plan(self) -> str:
        """Names the request, so that typing it again finds its rounds."""
        sweep = to_plain(self.config.sweep, defaults=False)
        tune = to_plain(self.config.tune, defaults=False) if self.kind == "tune" else None
        return digest([self.kind, {key: sweep[key] for key in sweep if key not in UNPLANNED_KEYS}, tune])


@dataclass(frozen=True)
class Course:
    """A goal with its study, once that exists."""

    goal: Goal
    study: Study

    @property
    def config(self) -> Config:
        return with_budgets(self.goal.config, self.goal.budgets or self.goal.config.sweep.budgets)


def configs_of(request: Request, config_dir: str | Path | None = None, multirun: bool = False) -> list[Config]:
    """The studies of a multirun share one tokenizer and their held-out sets, so that they can be compared."""
    if isinstance(request, Config):
        return [request]
    overrides = request.split() if isinstance(request, str) else request
    if not multirun:
        return [compose(overrides, config_dir)]
    configs = compose_many(overrides, config_dir)
    shared = share([config.data for config in configs])
    return [dataclasses.replace(config, data=data) for config, data in zip(configs, shared, strict=True)]


def with_budgets(config: Config, budgets: Sequence[float]) -> Config:
    return dataclasses.replace(config, sweep=dataclasses.replace(config.sweep, budgets=tuple(budgets)))


def for_this_device(config: Config) -> Config:
    """Without the GPU that was named for estimates."""
    return dataclasses.replace(config, sweep=dataclasses.replace(config.sweep, gpu=None))
