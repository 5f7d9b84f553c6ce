"""Carries goals to their end on this machine: round after round, then the fit."""

import json
import os
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from isoflop.config.fields import from_plain, to_plain
from isoflop.errors import UserError
from isoflop.launch.devices import local_devices
from isoflop.launch.pool import Pool, local_pool
from isoflop.reporting.terminal import Display, run_log
from isoflop.search.request import Course, Goal
from isoflop.study.claims import hold
from isoflop.study.device_time import is_spent
from isoflop.study.folder import Study
from isoflop.study.tasks import Ending, is_disk_full
from isoflop.sweep.conclude import Conclusion, conclude
from isoflop.sweep.loop import in_order, pending, prepare_tokens, shared_cap, tasks_for
from isoflop.sweep.signals import interruptible, outliving_terminal
from isoflop.tracking.follow import following

MAX_REPAIRS = 2


def drive(courses: Sequence[Course]) -> list[Conclusion]:
    """Train, conclude, print each conclusion, and run `launcher.on_finish` unless a person stopped the work."""
    display = Display([course.study for course in courses])
    exit_code, by_hand = 1, False
    try:
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            stack.enter_context(outliving_terminal(courses[0].study.path))
            for course in courses:
                stack.enter_context(hold(course.study.claim_file(f"driver-{uuid.uuid4().hex[:8]}")))
            studies = [course.study for course in courses]
            stack.enter_context(following(studies, courses[0].config.wandb, display.say))
            with display:
                ending = _train(courses, display)
            by_hand = ending == "stopped"
            conclusions = [conclude(course, ending) for course in courses]
            display.conclude(closing_text(conclusions))
            exit_code = max(conclusion.exit_code for conclusion in conclusions)
            return conclusions
    except KeyboardInterrupt:
        by_hand = True
        raise
    finally:
        if not by_hand:
            run_on_finish(courses, exit_code)


def closing_text(conclusions: Sequence[Conclusion]) -> str:
    texts = [conclusion.text for conclusion in conclusions]
    if len(conclusions) > 1 and not any(each.recipe or each.fruitless for each in conclusions):
        texts.append(f"Compare them: isoflop compare {shlex.join(str(each.path) for each in conclusions[:2])}")
    return "\n\n".join(texts)


def run_on_finish(courses: Sequence[Course], exit_code: int) -> None:
    if command := courses[0].config.launcher.on_finish:
        folder = os.path.commonpath([course.study.path for course in courses])
        environment = os.environ | {"ISOFLOP_STUDY": folder, "ISOFLOP_EXIT_CODE": str(exit_code)}
        if code := subprocess.run(command, shell=True, env=environment, stdin=subprocess.DEVNULL).returncode:
            print(f"launcher.on_finish exited with code {code}.", file=sys.stderr)


def _train(courses: Sequence[Course], display: Display) -> Ending:
    try:
        with ExitStack() as stack:
            pools: list[Pool] = []

            def pool() -> Pool:
                """Made when there is work: a finished study needs no GPU."""
                if not pools:
                    config, log_dir = courses[0].config, courses[0].study.path / "logs"
                    pools.append(stack.enter_context(local_pool(config, local_devices(config), log_dir, display.say)))
                return pools[0]

            try:
                return _rounds(courses, pool, display)
            except KeyboardInterrupt:
                display.pause()
                display.say("Stopping. Workers are writing their checkpoints; press Ctrl-C again to kill them.")
                return "stopped"
    except OSError as error:
        if not is_disk_full(error):
            raise
        return "disk_full"


def _rounds(courses: Sequence[Course], pool: Callable[[], Pool], display: Display) -> Ending:
    cap, repairs = shared_cap(courses), 0
    while any(due := [pending(course, display.say) for course in courses]):
        if is_spent(cap):
            return "capped"
        display.pause()
        tasks = []
        for course, runs in zip(courses, due, strict=True):
            course.study.write_table()
            prepare_tokens(course.config, course.study.manifest, runs)
            tasks += tasks_for(course, runs, cap)
        ending = pool().run(
            in_order(tasks), stop=lambda: any(course.study.stop_file.exists() for course in courses), tick=display.tick
        )
        display.tick(now=True)
        if ending == "damaged":
            damage = pool().outcomes[-1].message
            if (repairs := repairs + 1) > MAX_REPAIRS:
                raise UserError(f"The token store keeps being damaged: {damage} Set cache_dir to a sound disk.")
            display.say(f"Repairing the token store. {damage}")
            pool().close()
        elif ending != "done":
            return ending
    return "done"


def detach(courses: Sequence[Course]) -> Path:
    """Go on in a process that outlives this one and its terminal. Returns its log."""
    log_file = run_log(courses[0].study.path)
    with log_file.open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "isoflop.sweep.local"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    assert child.stdin
    with child.stdin as goals:  # not a file in the study: a launcher's shell lines may hold credentials
        goals.write(json.dumps([to_plain(course.goal) for course in courses]).encode())
    # Wait until it shows in `isoflop status`.
    while child.poll() is None and all(claim.pid != child.pid for claim in courses[0].study.live_claims().values()):
        time.sleep(0.05)
    return log_file


def courses_from(text: str | bytes) -> list[Course]:
    goals = [from_plain(Goal, plain) for plain in json.loads(text)]
    return [Course(goal, Study.open(goal.config.dir)) for goal in goals]


if __name__ == "__main__":
    try:
        sys.exit(max(conclusion.exit_code for conclusion in drive(courses_from(sys.stdin.read()))))
    except UserError as error:
        sys.exit(f"isoflop: {error}")
