"""What a command does with launcher=slurm, and the two CPU jobs that carry it on: `prepare` and `finish`."""

import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from isoflop.errors import UserError
from isoflop.planning.runs import Run
from isoflop.search.request import Course
from isoflop.slurm import commands
from isoflop.slurm.refusals import Refused
from isoflop.slurm.submission import PREPARE, Submission, forget_ended, load, queued, submissions, task_file, turn
from isoflop.slurm.submit import courses_of, submit
from isoflop.slurm.train_job import REQUEUED, STALLED, latest_attempt, say
from isoflop.study.device_time import is_spent
from isoflop.study.folder import Study
from isoflop.study.records import Failure
from isoflop.study.tasks import Ending, Task, is_disk_full
from isoflop.sweep.conclude import EXIT_FAILED, Conclusion, conclude
from isoflop.sweep.local import MAX_REPAIRS, closing_text, run_on_finish
from isoflop.sweep.loop import download_ahead, pending, prepare_tokens, shared_cap
from isoflop.tracking.sync import sync

MAX_RESTARTS = 50
"""Of a CPU job, in case it never gets anywhere within its limit."""
TAIL_LINES = 10
ROOM_TRIES, ROOM_SECONDS = 20, 30
"""How often, and how far apart, `finish` tries a queue that the user's other jobs have filled."""


def hand_over(courses: Sequence[Course]) -> list[Conclusion]:
    """Submit what is missing. With nothing to train, conclude here and now."""
    due = _due(courses)
    if ending := _nothing_to_train(courses, due):
        conclusions = _conclude(courses, ending)
        run_on_finish(courses, max(conclusion.exit_code for conclusion in conclusions))
        return conclusions
    for course, runs in zip(courses, due, strict=True):
        prepare_tokens(course.config, course.study.manifest, runs, download_only=True)
        download_ahead(course.config, course.study.manifest, runs)
    submit(courses, due, print)
    if courses[0].config.launcher.submit:
        folder = shlex.quote(str(courses[0].study.path))
        print(f"Follow it with `isoflop status {folder} --watch`, and end it with `isoflop stop {folder}`.")
    return []


def prepare(submission: Submission) -> int:
    with _requeued_if_cut_short():
        courses = courses_of(submission)
        _tokenize(courses, _due(courses))
    (submission.folder / "tokenized").touch()
    return 0


def finish(submission: Submission) -> int:
    """Submit the next round, or conclude. Returns the exit code."""
    courses, code = courses_of(submission), None
    if not courses or any(course.study.stop_file.exists() for course in courses):
        say("The study was stopped, or a later command has taken it over.")
    else:
        try:
            with _requeued_if_cut_short():
                code = _advance(submission, courses)
        except Exception:
            traceback.print_exc()
            code = EXIT_FAILED
    if code is not None:
        run_on_finish(courses, code)
    with suppress(OSError, UserError), turn(studies := [Study.open(path) for path in submission.studies]):
        forget_ended(studies)
    return code or 0


def _advance(submission: Submission, courses: Sequence[Course]) -> int | None:
    """The study's exit code, or None if it goes on."""
    try:
        endings = set(_review(submission, courses))
        if (repairs := submission.repairs + ("damaged" in endings)) > MAX_REPAIRS:
            raise UserError("The token store keeps being damaged. Set cache_dir to a sound disk.")
        due = _due(courses)
        ending = _nothing_to_train(courses, due) or ("disk_full" if "disk_full" in endings else None)
        if ending is None and "capped" in endings:
            ending = "capped"
        if ending is None:
            _tokenize(courses, due)
            _submit_when_there_is_room(courses, due, submission, repairs)
            return None
    except UserError as error:
        _conclude(courses, "done")
        say(f"The next round was not submitted. {error}\nType the same command on the login node to go on.")
        return EXIT_FAILED
    except OSError as error:
        if not is_disk_full(error):
            raise
        ending = "disk_full"
    return max(conclusion.exit_code for conclusion in _conclude(courses, ending))


def _submit_when_there_is_room(
    courses: Sequence[Course], due: Sequence[Sequence[Run]], after: Submission, repairs: int
) -> None:
    for tries in range(1, ROOM_TRIES + 1):
        try:
            return submit(courses, due, say, after, repairs)
        except Refused as refused:
            if not refused.is_queue_full or tries == ROOM_TRIES:
                raise
            say("Slurm's queue has no room for the next tasks. Waiting.")
            time.sleep(ROOM_SECONDS)
    return None


def _due(courses: Sequence[Course]) -> list[list[Run]]:
    due = [pending(course, say) for course in courses]
    for course in courses:
        course.study.write_table()
    return due


def _nothing_to_train(courses: Sequence[Course], due: Sequence[Sequence[Run]]) -> Ending | None:
    return "done" if not any(due) else "capped" if is_spent(shared_cap(courses)) else None


def _review(submission: Submission, courses: Sequence[Course]) -> Iterator[str]:
    """How the unfinished tasks ended. One that another try would not help is recorded as failed."""
    if PREPARE in submission.parts and not (submission.folder / "tokenized").exists():
        return  # none of them started, and tokenizing here will show why
    studies = {str(course.study.path): course.study for course in courses}
    others = queued(submissions(studies.values()))
    taken = {(job.work.study, job.work.job) for job in others if job.work}
    taken |= {(path, job) for path, study in studies.items() for job in study.failures()}
    for part, works in submission.parts.items():
        for index, work in enumerate(works):
            task = load(file := task_file(submission.folder, part, index), Task)
            if (study := studies.get(work.study)) is None or (work.study, work.job) in taken:
                continue
            if not study.missing(task.runs):
                continue
            attempt = latest_attempt(file)
            if attempt.stalled(study, task):
                study.save_failure(task.job, STALLED)
            elif attempt.ending in (*REQUEUED, "stopped", "capped", "disk_full", "damaged"):
                yield attempt.ending
            else:
                study.save_failure(task.job, _lost(submission.log_file(part, index)))


def _lost(log: Path) -> Failure:
    if not log.exists():
        return Failure(message="Its Slurm job never started: it was cancelled, or its node cannot see the study.")
    tail = "\n".join(log.read_text(errors="replace").splitlines()[-TAIL_LINES:])
    return Failure(message=f"Its Slurm job was cancelled, killed or could not start. The log is {log}.", log_tail=tail)


def _tokenize(courses: Sequence[Course], due: Sequence[Sequence[Run]]) -> None:
    for course, runs in zip(courses, due, strict=True):
        prepare_tokens(course.config, course.study.manifest, runs)


@contextmanager
def _requeued_if_cut_short() -> Iterator[None]:
    """For work that keeps what it has done."""

    def leave(number: int, _: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_IGN)
        cause = commands.cause_of_signal(terminated=number == signal.SIGTERM)
        if cause in REQUEUED and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < MAX_RESTARTS:
            commands.requeue()
        sys.exit(f"Cut short: {cause}.")

    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    for number in before:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _conclude(courses: Sequence[Course], ending: Ending) -> list[Conclusion]:
    conclusions = [conclude(course, ending) for course in courses]
    for fallback in dict.fromkeys(text for each in conclusions for text in each.status.fallbacks):
        say(fallback)
    print(f"\n{closing_text(conclusions)}", flush=True)
    for course in courses:
        try:
            if (report := sync(course.study, mode="offline")).mode != "disabled":
                print(report, flush=True)
        except Exception as error:  # W&B is only a view, and must not cost the study its exit code
            print(f"W&B is behind ({error}). Nothing is lost: `isoflop sync` catches up.", flush=True)
    return conclusions


if __name__ == "__main__":
    say(f"Slurm job {commands.own_id()}: {sys.argv[1]}")
    try:
        job = {"prepare": prepare, "finish": finish}[sys.argv[1]]
        sys.exit(job(load(Path(sys.argv[2], "submission.json"), Submission)))
    except UserError as error:
        sys.exit(f"isoflop: {error}")
