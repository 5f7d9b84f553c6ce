"""Forecasts that were recorded before their run was trained, and how they came out."""

from dataclasses import dataclass

from isoflop.planning.runs import Run
from isoflop.study.folder import Study


@dataclass(frozen=True)
class Check:
    run: Run
    predicted: float
    low: float
    high: float
    distance: float
    """The run's compute over that of the largest run behind the forecast."""
    recorded: str
    loss: float | None
    """The measured loss, or None if the run is unfinished or diverged."""

    @property
    def inside(self) -> bool | None:
        return None if self.loss is None else self.low <= self.loss <= self.high


def checks(study: Study, plan: str | None = None) -> list[Check]:
    """Read a study's checks. A forecast is part of its round's record, which nothing rewrites."""
    return [
        Check(run=run, loss=study.loss(run), **round_.notes["forecast"])
        for round_ in study.rounds(plan)
        if "forecast" in round_.notes
        for run in round_.runs
    ]
