"""From goals to open studies. Everything that can be refused is refused before a study folder is made."""

import dataclasses
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from isoflop.config.schema import Config
from isoflop.data.manifest import Manifest, Survey, survey_of
from isoflop.data.prepare import make_manifests, restore_tokenizer, tokenizer_path
from isoflop.errors import UserError
from isoflop.files import check_hard_links, nearest_existing
from isoflop.launch.devices import card_name, local_devices
from isoflop.planning.rates import is_timed
from isoflop.search.budgets import hours_to_fill, recorded_budgets
from isoflop.search.request import Course, Goal, Request, configs_of, for_this_device
from isoflop.study.fallbacks import Fallback, save_fallback
from isoflop.study.folder import Study
from isoflop.study.match import existing_study, survey_for
from isoflop.study.table import fresh_tokens
from isoflop.sweep.calibrate import time_device
from isoflop.sweep.loop import download_ahead, prepare_tokens
from isoflop.sweep.plan import Plan, make_plans
from isoflop.sweep.signals import outliving_terminal
from isoflop.sweep.tune_plan import search_plan


def prepare(request: Request = (), *, config_dir: str | Path | None = None, multirun: bool = False) -> list[Plan]:
    """Download and tokenize all that the plans read, into the cache. Makes no study, and needs no GPU."""
    goals = [Goal(kind="sweep", config=config) for config in configs_of(request, config_dir, multirun)]
    plans, _, manifests, _ = _plan_and_pin(goals, may_train_here=False, makes_study=False)
    for planned, manifest in zip(plans, manifests, strict=True):
        prepare_tokens(planned.config, manifest, planned.runs)
        download_ahead(planned.config, manifest, planned.runs)
    return plans


def begin(goals: Sequence[Goal], announce: Callable[[Plan], None], in_a_hurry: bool = False) -> list[Course]:
    """Check, prepare the data, and make or open each study. For Slurm the data is only downloaded.

    `in_a_hurry` leaves tokenizing for later, where the corpus is clearly large enough.
    """
    check_hard_links(Path(goals[0].config.dir))
    local = goals[0].config.launcher.name == "local"
    with outliving_terminal(Path(goals[0].config.dir)):
        plans, studies, manifests, fallbacks = _plan_and_pin(goals, may_train_here=local, makes_study=True)
        for goal, planned, manifest in zip(goals, plans, manifests, strict=True):
            if goal.kind != "check":
                announce(planned)
            ample = 2 * max(run.tokens for run in planned.runs) < (fresh_tokens(manifest) or math.inf)
            if not (in_a_hurry and ample):
                prepare_tokens(planned.config, manifest, planned.missing, download_only=not local)
    courses = []
    for goal, planned, study, manifest in zip(goals, plans, studies, manifests, strict=True):
        config = planned.config
        # The studies of a multirun keep the same budgets, so that they can be compared.
        hours = _hours_to_keep(goal, study) if len(goals) == 1 else None
        try:
            study = study or Study.create(config, manifest, tokenizer_path(manifest, Path(config.cache_dir)))
            existing_study(config, planned.data)  # another command may have made a different one meanwhile
            if goal.kind != "check":
                study.save_request(config, goal.plan)
            study.stop_file.unlink(missing_ok=True)
            study.forget_setbacks()
            for fallback in fallbacks:
                save_fallback(study.path, fallback)
        except OSError as error:
            raise UserError(f"Cannot write to {config.dir}: {error.strerror}. Choose another dir.") from None
        courses.append(Course(dataclasses.replace(goal, budgets=config.sweep.budgets, hours=hours), study))
    return courses


def _hours_to_keep(goal: Goal, study: Study | None) -> float | None:
    """Those that this request's budgets were chosen to fill, now or when it was first made."""
    sized = any("hours" in each.notes for each in study.rounds(goal.plan)) if study else False
    return hours_to_fill(goal.config) if sized or not recorded_budgets(goal, study) else None


def _plan_and_pin(
    goals: Sequence[Goal], may_train_here: bool, makes_study: bool
) -> tuple[list[Plan], list[Study | None], list[Manifest], list[Fallback]]:
    configs = [goal.config for goal in goals]
    surveys = list(map(survey_for, configs))
    studies = [existing_study(config, data) for config, data in zip(configs, surveys, strict=True)]
    plans, fallbacks = _plans(goals, surveys, studies, may_train_here)
    for planned in plans:
        if may_train_here and planned.missing:
            local_devices(planned.config)
    if makes_study:
        _check_disk(plans)
    new = [config.data for config, study in zip(configs, studies, strict=True) if study is None]
    made = iter(make_manifests(new, Path(configs[0].cache_dir)) if new else ())
    manifests = [
        _pinned(config, study) if study else next(made) for config, study in zip(configs, studies, strict=True)
    ]
    if any(map(_misjudged, surveys, manifests)):
        same_models = all(data.vocab_size == each.vocab_size for data, each in zip(surveys, manifests, strict=True))
        plans, more = _plans(goals, list(map(survey_of, manifests)), studies, may_train_here, timed=same_models)
        fallbacks = more or fallbacks
    return plans, studies, manifests, fallbacks


def _misjudged(data: Survey, manifest: Manifest) -> bool:
    """The tokenizer did not exist yet, so its size and the corpus's tokens were guesses, or the text repeats itself."""
    return not data.tokens_known or any(source.distinct_share < 1 for source in manifest.sources)


def _plans(
    goals: Sequence[Goal],
    surveys: Sequence[Survey],
    studies: Sequence[Study | None],
    may_train_here: bool,
    timed: bool = False,
) -> tuple[list[Plan], list[Fallback]]:
    """With what failed the self-check, if the device had to be timed."""
    configs, fallbacks = [], []
    for goal, data, study in zip(goals, surveys, studies, strict=True):
        config = goal.config
        if may_train_here and hours_to_fill(config) and not recorded_budgets(goal, study):
            config = for_this_device(config)
            if not timed and not is_timed(config, data.vocab_size, card_name(config)):
                fallbacks += time_device(config, data)
        configs.append(config)
    plans = make_plans(configs, surveys, studies)
    return list(map(search_plan, goals, plans, studies)) if goals[0].kind == "tune" else plans, fallbacks


def _pinned(config: Config, study: Study) -> Manifest:
    """The study may have come from another machine, whose cache had its tokenizer."""
    restore_tokenizer(study.manifest, Path(config.cache_dir), study.tokenizer_file)
    return study.manifest


def _check_disk(plans: Sequence[Plan]) -> None:
    path = Path(plans[0].config.dir)
    free = shutil.disk_usage(nearest_existing(path)).free
    if (needed := sum(planned.disk_bytes for planned in plans)) > free:
        raise UserError(
            f"The study needs about {needed / 1e9:.3g} GB in {path}, which has {free / 1e9:.3g} GB free. "
            "Make room, choose another dir, or add train.keep_weights=false."
        )
