"""What to train next. A round is decided only from whole earlier rounds, so no interruption changes a decision."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from isoflop.config.schema import Config
from isoflop.data.manifest import Manifest
from isoflop.data.overlap import record_overlap
from isoflop.data.prepare import NoRoom, download, prepare
from isoflop.planning.grid import grid
from isoflop.planning.hours import cap_hours, token_limit
from isoflop.planning.runs import Run, by_job
from isoflop.planning.speed import Rates, run_seconds
from isoflop.search import adaptive, check
from isoflop.search import grid as fixed
from isoflop.search import tune as tune_rounds
from isoflop.search.budgets import latest_budgets, resized
from isoflop.search.request import Course
from isoflop.study.folder import Study
from isoflop.study.records import Round
from isoflop.study.tasks import Cap, Task

LATER_ROUNDS = 2
"""A later round may add a smaller size, which reads more. This many times the grid's text is downloaded for it."""


def _decide(course: Course, earlier: Sequence[Round]) -> Round | None:
    if course.goal.kind == "check":
        return check.next_round(course, earlier)
    if course.goal.kind == "tune":
        return tune_rounds.next_round(course, earlier)
    if course.config.sweep.adaptive:
        if course.goal.hours and earlier:
            course = Course(dataclasses.replace(course.goal, budgets=latest_budgets(earlier)), course.study)
        return resized(course, earlier) or adaptive.next_round(course, earlier)
    return fixed.next_round(course, earlier)


def pending(course: Course, say: Callable[[str], None]) -> list[Run]:
    """The runs to train now, from a new round if the last is whole. Empty once all have finished or failed."""
    study = course.study
    while True:
        rounds = study.rounds(course.goal.plan)
        if missing := study.missing({run.id: run for round_ in rounds for run in round_.runs}.values()):
            failed = study.failures()
            return [run for run in missing if run.job not in failed]
        if (decided := _decide(course, rounds)) is None:
            return []
        notes = dict(decided.notes)
        if not rounds:
            notes["budgets"] = list(course.config.sweep.budgets)
            notes |= {"hours": course.goal.hours} if course.goal.hours else {}
        study.add_round(dataclasses.replace(decided, notes=notes), after=len(rounds))
        for reason in decided.reasons if rounds else ():
            say(reason)


def prepare_tokens(config: Config, manifest: Manifest, runs: Sequence[Run], download_only: bool = False) -> None:
    """Make sure that the cache holds, undamaged, all that these runs read, and search it for held-out text."""
    cache_dir, seq_len = Path(config.cache_dir), config.model.seq_len
    for unique in {run.unique_tokens for run in runs}:
        tokens = max(run.tokens for run in runs if run.unique_tokens == unique)
        (download if download_only else prepare)(
            manifest, config.data, cache_dir, tokens, seq_len=seq_len, unique_tokens=unique
        )
        if not download_only and Study.exists(config.dir):
            read = min(tokens, (unique or tokens) // seq_len * seq_len)
            record_overlap(Path(config.dir), manifest, cache_dir, read, seq_len)


def download_ahead(config: Config, manifest: Manifest, runs: Sequence[Run]) -> None:
    """What later rounds of a sweep may read beyond `runs`, since they may be decided where there is no network."""
    if not runs or (config.sweep.sizes and not config.sweep.adaptive) or runs[0].role != "sweep":
        return
    runs = [*grid(config, manifest.id, manifest.vocab_size), *runs]
    most = min(LATER_ROUNDS * max(run.tokens for run in runs), token_limit(config, manifest))
    longer = [dataclasses.replace(run, steps=max(run.steps, int(most // run.hyper.batch_size))) for run in runs]
    # These runs may never be asked for, so a source that ends before them is no fault.
    endless = dataclasses.replace(config, data=dataclasses.replace(config.data, max_epochs=1e9))
    try:
        prepare_tokens(endless, manifest, longer, download_only=True)
    except NoRoom as error:
        print(
            f"Warning: text for later rounds was not downloaded, so they may need the network. {error}", file=sys.stderr
        )


def shared_cap(courses: Sequence[Course]) -> Cap | None:
    """One cap for all the studies of a command."""
    hours = min(filter(None, (cap_hours(course.config) for course in courses)), default=None)
    return Cap(studies=tuple(str(course.study.path) for course in courses), seconds=3600 * hours) if hours else None


def tasks_for(course: Course, runs: Sequence[Run], cap: Cap | None, whole_jobs: bool = False) -> list[Task]:
    """One task for each run, which takes up its trunk from the last one's checkpoint; or one for each job."""
    config = course.config
    size = len(runs) if whole_jobs or not config.train.checkpoint_minutes else 1
    return [
        Task(
            study=str(course.study.path),
            cache_dir=config.cache_dir,
            runs=tuple(job[start : start + size]),
            later=tuple(job[start + size :]),
            train=config.train,
            cap=cap,
        )
        for job in by_job(runs).values()
        for start in range(0, len(job), size)
    ]


def in_order(tasks: Sequence[Task]) -> list[Task]:
    """Budget by budget across all studies, so that whatever has finished can be fitted and compared.

    Within a budget the longest go first, which leaves the least idle time at the end.
    """
    runs = [run for task in tasks for run in task.runs]
    length = run_seconds(runs, Rates(device="any", peak_flops=1), held_out_tokens=0)
    return sorted(tasks, key=lambda task: (task.runs[0].budget, -sum(length[run.id] for run in task.runs)))
