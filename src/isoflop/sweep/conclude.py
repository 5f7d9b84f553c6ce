"""The end of a command: bring a study's views up to date, and say what it found."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isoflop.counts import format_flops
from isoflop.errors import UserError
from isoflop.fitting.refit import refit
from isoflop.fitting.summary import summary
from isoflop.planning.rates import rates_of, remember
from isoflop.reporting.report import report
from isoflop.reporting.status import Status, summarise
from isoflop.reporting.terminal import headline
from isoflop.search import check
from isoflop.search import recipe as tune_recipe
from isoflop.search.request import Course
from isoflop.study.folder import Study
from isoflop.study.tasks import Ending, is_disk_full

ENDINGS: dict[Ending, str] = {
    "stopped": "Stopped. Type the same command to go on from the checkpoints.",
    "capped": "The study has used the hours that it was allowed. To go on, raise sweep.max_hours.",
    "disk_full": "The disk is full. Nothing finished is lost: make room, then type the same command.",
}
EXIT_FAILED, EXIT_STOPPED = 1, 3


@dataclass(frozen=True)
class Conclusion:
    path: Path
    ending: Ending
    status: Status
    fit: dict[str, Any] | None
    """What fit.json holds, if the runs could be fitted."""
    text: str
    recipe: Path | None = None
    """The file that a search wrote."""
    fruitless: bool = False
    """A search ended without one, every run diverged, or the results could not be written."""

    @property
    def exit_code(self) -> int:
        if self.ending in ("stopped", "disk_full"):
            return EXIT_STOPPED
        return EXIT_FAILED if self.status.failed or self.fruitless else 0


def conclude(course: Course, ending: Ending) -> Conclusion:
    study, outputs = course.study, _Outputs()
    try:
        if ending != "disk_full":
            _write_outputs(course, ending, outputs)
    except (OSError, UserError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError):
            raise
        if is_disk_full(cause):
            ending = "disk_full"
        else:
            outputs.parts.append(str(error))
        outputs.failed = True
    parts, now = outputs.parts, summarise(study, study.states())
    results = [study.result(run) for round_ in study.rounds(course.goal.plan) for run in round_.runs]
    if {result.status for result in results if result} == {"diverged"}:
        outputs.failed = True
        if course.goal.kind == "sweep":
            parts.append(
                "Every run diverged. Lower recipe.lr, or find it with `isoflop tune`, in a new dir. "
                "If their training losses did fall, the held-out text is too unlike the corpus."
            )
    parts += map(str, now.failed)
    if now.failed:
        parts.append("Type the same command to try the failed runs again.")
    parts.append("\n".join([headline(now), *filter(None, [ENDINGS.get(ending)]), *_files(study, outputs.fit)]))
    fruitless = outputs.failed or (course.goal.kind == "tune" and not outputs.recipe)
    return Conclusion(study.path, ending, now, outputs.fit, "\n\n".join(parts), outputs.recipe, fruitless)


@dataclass
class _Outputs:
    """What has been written, and is to be said, so far."""

    parts: list[str] = field(default_factory=list)
    fit: dict[str, Any] | None = None
    recipe: Path | None = None
    failed: bool = False


def _write_outputs(course: Course, ending: Ending, outputs: _Outputs) -> None:
    study, config, kind = course.study, course.config, course.goal.kind
    study.write_table()
    if kind != "tune":  # rates are kept for one batch rule, and a search tries many batches
        slowed = any(result.execution.fallbacks for *_, result in study.states() if result)
        remember(config, study.manifest.vocab_size, rates_of(config, study), config.launcher.name == "local", slowed)
    if ending not in ("done", "capped"):
        return
    if kind == "tune":
        outputs.recipe, text = tune_recipe.verdict(course)
        outputs.parts.append(text)
        return
    if kind == "check":
        outputs.parts.append(check.verdict(course))
    else:
        with _optional("fit", outputs):
            outputs.fit = refit(study.path)
            outputs.parts.append(summary(outputs.fit))
    with _optional("report", outputs):
        report(study.path)


@contextmanager
def _optional(what: str, outputs: _Outputs) -> Iterator[None]:
    """Runs that cannot support it are no failure. A disk that cannot take it is one."""
    try:
        yield
    except UserError as error:
        if isinstance(error.__cause__, OSError):
            raise
        outputs.parts.append(f"No {what}: {error}")


def _files(study: Study, fit: dict[str, Any] | None) -> Iterator[str]:
    here = Path.cwd()
    folder = study.path.relative_to(here) if study.path.is_relative_to(here) else study.path
    names = [name for name in ("report.html", "figures", "runs.csv", "fit.json") if (study.path / name).exists()]
    if names:
        yield f"In {folder}: {', '.join(names)}"
    if fit and fit["forecast"]:
        flops = study.config().sweep.target or float(f"{fit['forecast']['optima'][1]['flops']:.0e}")
        yield f"Next: isoflop advise {shlex.quote(str(folder))} --flops {format_flops(flops)}"
