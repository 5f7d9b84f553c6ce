"""The verbs that start training."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from isoflop.config.schema import Config
from isoflop.counts import parse_count
from isoflop.errors import UserError
from isoflop.planning.plan_text import opening_lines
from isoflop.search.check import check_goal
from isoflop.search.request import Goal, Request, configs_of
from isoflop.slurm import submit as slurm
from isoflop.slurm.launcher import hand_over
from isoflop.study.folder import Study
from isoflop.study.match import existing_study
from isoflop.sweep import tune_plan
from isoflop.sweep.begin import begin
from isoflop.sweep.conclude import Conclusion
from isoflop.sweep.local import detach as drive_detached
from isoflop.sweep.local import drive
from isoflop.sweep.plan import Plan, plan_all


def run(
    request: Request = (), *, config_dir: str | Path | None = None, multirun: bool = False, detach: bool = False
) -> list[Conclusion]:
    """Prepare, train, fit and report. Run it again to resume or extend.

    Returns one conclusion for each study, or none where the work goes on elsewhere: detached, or on Slurm.
    """
    configs = configs_of(request, config_dir, multirun)
    typed = () if isinstance(request, Config) else request.split() if isinstance(request, str) else request
    if line := next((line for line in typed if line.lstrip("+").startswith("tune.")), None):
        raise UserError(f"{line} has no effect on `isoflop run`. Give it to `isoflop tune`, or leave it out.")
    return pursue([Goal(kind="sweep", config=config) for config in configs], detach)


def check(
    study: str | os.PathLike[str],
    flops: float | str,
    *,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    detach: bool = False,
) -> list[Conclusion]:
    """Record the study's forecast for a larger budget, train that one run, and say whether it fell in the interval."""
    return pursue([check_goal(Study.open(Path(study)), parse_count(flops, "--flops"), seed, overrides)], detach)


def pursue(goals: Sequence[Goal], detach: bool = False) -> list[Conclusion]:
    if goals[0].config.launcher.name == "slurm":
        return _on_slurm(goals)
    courses = begin(goals, _announce, in_a_hurry=detach)
    if not detach:
        return drive(courses)
    log_file = drive_detached(courses)
    folder = courses[0].study.path
    print(f"Running in the background, with its log in {log_file}.")
    print(f"Follow it with `isoflop status {folder} --watch`, and end it with `isoflop stop {folder}`.")
    return []


def _on_slurm(goals: Sequence[Goal]) -> list[Conclusion]:
    slurm.check_cluster(goals)
    if not goals[0].config.launcher.dry_run:
        return hand_over(begin(goals, _announce))
    plans = plan_all([goal.config for goal in goals])
    if goals[0].kind == "tune":
        studies = [existing_study(planned.config, planned.data) for planned in plans]
        plans = list(map(tune_plan.search_plan, goals, plans, studies))
    for planned in plans if goals[0].kind != "check" else ():
        _announce(planned)
    print(slurm.dry_run(goals, plans))
    return []


def _announce(planned: Plan) -> None:
    lines = tune_plan.opening_lines if planned.runs[0].role == "tune" else opening_lines
    print("\n".join(lines(planned)), file=sys.stderr, flush=True)
