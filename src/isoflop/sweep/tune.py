"""Find learning rate and batch rules for a study's data and model family."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from isoflop.config.schema import Config
from isoflop.dispatch.run import pursue
from isoflop.search.request import Goal, Request, configs_of
from isoflop.study.match import existing_study, survey_for
from isoflop.sweep.conclude import Conclusion
from isoflop.sweep.plan import Plan, make_plans
from isoflop.sweep.tune_plan import search_plan

SPENT = re.compile(r"[+~]*(dir|recipe|tune)([.=]|$)")
"""Overrides that the sweep must not repeat: the search's folder and settings, and the recipe that it replaces."""


def tune(
    request: Request = (), *, config_dir: str | Path | None = None, multirun: bool = False, detach: bool = False
) -> list[Conclusion]:
    """Search a few small sizes, fit the rules, and write a recipe. Call it again to resume.

    Returns one conclusion for each study, whose `recipe` is the file; or none where the work goes on elsewhere.
    """
    return pursue(tune_goals(request, config_dir, multirun), detach)


def plan_tune(request: Request = (), *, config_dir: str | Path | None = None, multirun: bool = False) -> list[Plan]:
    """What `tune` is likely to cost. Writes nothing."""
    goals = tune_goals(request, config_dir, multirun)
    configs = [goal.config for goal in goals]
    surveys = list(map(survey_for, configs))
    studies = list(map(existing_study, configs, surveys))
    return list(map(search_plan, goals, make_plans(configs, surveys, studies), studies))


def tune_goals(request: Request, config_dir: str | Path | None = None, multirun: bool = False) -> list[Goal]:
    """Each gets its sweep's folder with -tune added, unless the overrides name one."""
    configs = configs_of(request, config_dir, multirun)
    typed = [] if isinstance(request, Config) else request.split() if isinstance(request, str) else request
    suffix = "" if any(re.match(r"\+*dir=", line) for line in typed) else "-tune"
    return [
        Goal(
            kind="tune",
            config=dataclasses.replace(config, name=f"{config.name}-tune", dir=config.dir + suffix),
            overrides=tuple(line for line in lines if not SPENT.match(line)),
            config_dir=str(Path(config_dir).resolve()) if config_dir else None,
        )
        for config, lines in zip(configs, _each_study(typed), strict=True)
    ]


def _each_study(typed: Sequence[str]) -> list[tuple[str, ...]]:
    """The overrides of each study of a multirun, in Hydra's order."""
    choices = [
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_sweep_override()
        else [str(override.input_line)]
        for override in OverridesParser.create().parse_overrides(list(typed))
    ]
    return list(itertools.product(*choices))
