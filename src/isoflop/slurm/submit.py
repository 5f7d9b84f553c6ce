"""Puts a round on Slurm: a job that tokenizes, arrays that train, and a job that follows them."""

import dataclasses
import json
import re
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from isoflop.config.fields import to_plain
from isoflop.config.launcher import LauncherConfig
from isoflop.config.schema import Config
from isoflop.counts import format_duration
from isoflop.data.manifest import Manifest, Survey
from isoflop.errors import UserError
from isoflop.files import write_atomic
from isoflop.planning.hours import held_out_tokens
from isoflop.planning.rates import known_rates
from isoflop.planning.runs import Run, by_job
from isoflop.planning.speed import run_seconds
from isoflop.search.request import Course, Goal
from isoflop.slurm import commands
from isoflop.slurm.arrays import Array, Demand, arrays
from isoflop.slurm.refusals import Refused, Terms, fewer_tasks, first_terms, other_gpu_request
from isoflop.slurm.scripts import check_setup, sbatch_script, setup_script, submit_script
from isoflop.slurm.submission import (
    FINISH,
    PREPARE,
    Queued,
    Submission,
    Work,
    dump,
    forget,
    forget_ended,
    queued,
    save,
    task_file,
    turn,
)
from isoflop.study.tasks import Task
from isoflop.sweep.local import courses_from
from isoflop.sweep.loop import shared_cap, tasks_for
from isoflop.sweep.plan import Plan

LEAVE_SECONDS = 20
"""How long cancelled jobs get to leave the queue, and so make room in it."""


@dataclass(frozen=True)
class Draft:
    """A submission before anything is written."""

    submission: Submission
    arrays: dict[str, Array]
    scripts: dict[str, str]

    @property
    def tasks(self) -> int:
        return sum(len(array.demands) for array in self.arrays.values())

    @property
    def asks_for_gpus(self) -> bool:
        return any(array.demands[0].task.train.device == "cuda" for array in self.arrays.values())


def check_cluster(goals: Sequence[Goal]) -> None:
    """What can be refused before anything is downloaded."""
    launcher = goals[0].config.launcher
    check_setup(launcher)
    if any("\\" in goal.config.dir for goal in goals):
        raise UserError("Slurm cannot write its logs to a path with a backslash in it. Choose another dir.")
    if launcher.dry_run and not commands.is_installed():
        return
    known = commands.limits().minutes
    for key, names in (("partition", launcher.partition), ("cpu_partition", launcher.cpu_partition)):
        if unknown := [name for name in (names.split(",") if names else ()) if name not in known]:
            raise UserError(f"This cluster has no partition {unknown[0]}. Set launcher.{key} to: {', '.join(known)}.")


def submit(
    courses: Sequence[Course],
    due: Sequence[Sequence[Run]],
    say: Callable[[str], None],
    after: Submission | None = None,
    repairs: int = 0,
) -> None:
    """Queue those of the `due` runs that are not in the queue, or as many as it has room for.

    The last job of the submission `after` has tokenized.
    """
    studies, goals = [course.study for course in courses], [course.goal for course in courses]
    with turn(studies):
        if any(study.stop_file.exists() for study in studies):
            return say("The study was stopped, so nothing was submitted.")
        live = forget_ended(studies, keep=after)
        stale = _stale(courses, live)
        demands = list(_demands(courses, due, live, stale))
        earlier = sorted({job.entry.array for job in live if job.work})
        followers = [job for job in live if job.part == FINISH and _is_replaced(job.submission, goals)]
        same = [] if stale else [job.submission for job in followers if _has_goals(job.submission, goals)]
        if same and not demands:
            return say("Every missing run is already in Slurm's queue, so nothing was submitted.")
        if any(each.terms.most_tasks is not None for each in same):
            return say("The study is already in Slurm's queue, and submits its other runs as it gets room for them.")

        def written(terms: Terms) -> Draft:
            _write(draft := _draft(goals, demands, earlier, terms, tokenize=after is None, repairs=repairs), goals)
            return draft

        launcher = goals[0].config.launcher
        # Behind the study's earlier tasks a submission may have had room for none. They have ended now.
        terms = after.terms if after else first_terms(launcher)
        terms = dataclasses.replace(terms, most_tasks=terms.most_tasks or None)
        if not launcher.submit and after is None:
            script = written(terms).submission.folder / "submit.sh"
            return say(f"Nothing was submitted. To submit the round: bash {shlex.quote(str(script))}")
        draft, ids = _negotiate(written, terms, launcher, [*stale, *followers], may_be_empty=bool(earlier))
        if stale:
            say(f"Cancelled {len(stale)} Slurm jobs with runs that this command no longer asks for.")
        for line in _account(draft, ids, len(demands)):
            say(line)
    return None


def _negotiate(
    written: Callable[[Terms], Draft],
    terms: Terms,
    launcher: LauncherConfig,
    replaced: Sequence[Queued],
    may_be_empty: bool,
) -> tuple[Draft, dict[str, str]]:
    """Submit on ever easier terms until Slurm accepts, and cancel the jobs that are `replaced`."""
    about_gpus: Refused | None = None
    while True:
        draft = written(terms)
        try:
            ids = _run_script(draft.submission)
        except Refused as refused:
            easier = None
            if refused.is_queue_full and replaced:
                _withdraw(replaced)
                easier, replaced = terms, ()
            elif refused.is_queue_full:
                easier = fewer_tasks(terms, draft.tasks, fewest=0 if may_be_empty else 1)
            elif refused.is_about_gpus and draft.asks_for_gpus:
                easier, about_gpus = other_gpu_request(terms, launcher), about_gpus or refused
            if easier is None:
                raise (about_gpus if about_gpus and refused.is_about_gpus else refused) from None
            terms = easier
        else:
            commands.cancel(job.entry for job in replaced)
            return draft, ids


def dry_run(goals: Sequence[Goal], plans: Sequence[Plan]) -> str:
    """The scripts that would submit the missing runs."""
    demands: list[Demand] = []
    for plan in plans:
        config, jobs = plan.config, by_job(plan.missing).values()
        tasks = [
            Task(study=config.dir, cache_dir=config.cache_dir, runs=tuple(job), train=config.train) for job in jobs
        ]
        demands += _estimated(config, plan.data, tasks)
    if not demands:
        return "No run is missing, so nothing would be submitted."
    draft = _draft(goals, demands, (), first_terms(goals[0].config.launcher), tokenize=True)
    texts = {draft.submission.folder / name: text for name, text in draft.scripts.items()}
    texts |= {file: file.read_text() for file in map(sbatch_script, (PREPARE, "train", FINISH))}
    return "\n".join(f"# ==> {file} <==\n{text}" for file, text in texts.items())


def courses_of(submission: Submission) -> list[Course]:
    """Without those whose request a later command has changed."""
    try:
        courses = courses_from((file := submission.folder / "goals.json").read_bytes())
    except ValueError:
        raise UserError(f"{file} is damaged. Type the same command on the login node to go on.") from None
    return [each for each in courses if each.goal.kind == "check" or each.study.request()["plan"] == each.goal.plan]


def _is_replaced(old: Submission, goals: Sequence[Goal]) -> bool:
    """Whether its last job would do what that of a submission of `goals` does, or has nothing left to do."""
    if list(zip(old.studies, old.plans, strict=True)) == [(goal.config.dir, goal.plan) for goal in goals]:
        return True
    with suppress(OSError, UserError):  # another user's folder, for one
        return not courses_of(old)
    return False


def _stale(courses: Sequence[Course], live: Sequence[Queued]) -> list[Queued]:
    """Tasks of a request that was since changed. What is still wanted of them is submitted again."""
    wanted = {str(course.study.path): {run.id for run in course.study.runs()} for course in courses}
    return [
        job
        for job in live
        if (work := job.work) and work.study in wanted and not wanted[work.study].issuperset(work.runs)
    ]


def _demands(
    courses: Sequence[Course], due: Sequence[Sequence[Run]], live: Sequence[Queued], stale: Sequence[Queued]
) -> Iterator[Demand]:
    # A task that is completing may have been cancelled. If it was requeued, the one that follows it finds no work.
    dropped = {job.entry.id for job in stale} | {job.entry.id for job in live if job.entry.state == "COMPLETING"}
    cap = shared_cap(courses)
    for course, runs in zip(courses, due, strict=True):
        mine = [(job.entry, job.work) for job in live if job.work and job.work.study == str(course.study.path)]
        covered = {run for entry, work in mine if entry.id not in dropped for run in work.runs}
        on_trunk: dict[str, list[str]] = {}
        for entry, work in mine:
            on_trunk.setdefault(work.job, []).append(entry.id)
        missing = course.study.missing(run for run in runs if run.id not in covered)
        tasks = tasks_for(course, missing, cap, whole_jobs=True) if missing else []
        for demand in _estimated(course.config, course.study.manifest, tasks):
            yield dataclasses.replace(demand, after=tuple(on_trunk.get(demand.task.job, ())))


def _estimated(config: Config, data: Survey | Manifest, tasks: Sequence[Task]) -> Iterator[Demand]:
    rates, scored = known_rates(config, data.vocab_size), held_out_tokens(config, data)
    for task in tasks:
        yield Demand(task, sum(run_seconds(task.runs, rates, scored).values()) if rates else None)


def _draft(
    goals: Sequence[Goal],
    demands: Sequence[Demand],
    earlier: Sequence[str],
    terms: Terms,
    tokenize: bool,
    repairs: int = 0,
) -> Draft:
    config = goals[0].config
    limits = commands.limits() if commands.is_installed() else commands.Limits()
    ordered = sorted(demands, key=lambda demand: (demand.task.runs[0].budget, demand.task.runs[0].params))
    fitting = arrays(ordered[: terms.most_tasks], config.launcher, limits)
    named = {f"train{number}": array for number, array in enumerate(fitting, 1)}
    trained = {
        part: tuple(
            Work(study=demand.task.study, job=demand.task.job, runs=tuple(run.id for run in demand.task.runs))
            for demand in array.demands
        )
        for part, array in named.items()
    }
    submission = Submission(
        token=uuid.uuid4().hex[:8],
        label=re.sub(r"[^A-Za-z0-9_+-]+", "_", config.name)[:32] or "isoflop",
        cache_dir=config.cache_dir,
        studies=tuple(goal.config.dir for goal in goals),
        plans=tuple(goal.plan for goal in goals),
        parts={**({PREPARE: ()} if tokenize and named else {}), **trained, FINISH: ()},
        repairs=repairs,
        terms=terms,
    )
    scripts = {
        "submit.sh": submit_script(submission, list(named.values()), earlier, config.launcher, limits),
        "setup.sh": setup_script(submission, config.launcher),
    }
    return Draft(submission, named, scripts)


def _frozen(goals: Sequence[Goal]) -> str:
    return json.dumps([to_plain(goal) for goal in goals])


def _has_goals(submission: Submission, goals: Sequence[Goal]) -> bool:
    with suppress(OSError):
        return (submission.folder / "goals.json").read_bytes() == _frozen(goals).encode()
    return False


def _write(draft: Draft, goals: Sequence[Goal]) -> None:
    folder = draft.submission.folder
    try:
        save(draft.submission)
        for name, text in (draft.scripts | {"goals.json": _frozen(goals)}).items():
            write_atomic(folder / name, text)
        dump(folder / "launcher.json", goals[0].config.launcher)
        for part, array in draft.arrays.items():
            for index, demand in enumerate(array.demands):
                dump(task_file(folder, part, index), demand.task)
    except OSError as error:
        raise UserError(f"Cannot write the submission to {folder}: {error.strerror}. Check cache_dir.") from None


def _run_script(submission: Submission) -> dict[str, str]:
    """All of its jobs or none. Returns their ids."""
    try:
        return _ids(commands.call("bash", str(submission.folder / "submit.sh")))
    except commands.Failed as error:
        refused = next((part for part in submission.parts if part not in _ids(error.printed)), FINISH)
        _withdraw(queued([submission]))
        forget(submission)
        raise Refused(refused, bool(submission.parts[refused]), str(error)) from None


def _ids(printed: str) -> dict[str, str]:
    return {part: job for part, _, job in (line.partition(" ") for line in printed.splitlines())}


def _withdraw(jobs: Sequence[Queued]) -> None:
    commands.cancel(job.entry for job in jobs)
    ids, deadline = {job.entry.id for job in jobs}, time.monotonic() + LEAVE_SECONDS
    while any(job.entry.id in ids for job in queued([job.submission for job in jobs])) and time.monotonic() < deadline:
        time.sleep(0.5)


def _account(draft: Draft, ids: dict[str, str], wanted: int) -> Iterator[str]:
    yield "Submitted to Slurm:"
    for part in draft.submission.parts:
        if (array := draft.arrays.get(part)) is None:
            what = "tokenize" if part == PREPARE else "the next round, or the fit and the report"
        else:
            unit = "GPU" if array.demands[0].task.train.device == "cuda" else "core"
            each = _some(array.devices, unit) + f" on each of {array.nodes} nodes" * (array.nodes > 1)
            runs = _some(sum(len(demand.task.runs) for demand in array.demands), "run")
            limit = format_duration(60 * array.minutes)
            what = f"{runs} in {_some(len(array.demands), 'task')}, each with {each} for up to {limit}"
        yield f"  {ids[part]}  {what}"
    if draft.asks_for_gpus and draft.submission.terms.gpu_request == "none":
        yield "Slurm is not asked for GPUs, so each task takes whole nodes. See launcher.gpus_per_job to fill them."
    if left := wanted - draft.tasks:
        yield f"The cluster limits your jobs in its queue, so {_some(left, 'more task')} will follow as these end."


def _some(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
