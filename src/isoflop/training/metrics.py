"""A run's metrics: a row for each step, the curve and throughput made from them, and time by phase.

The rows are checkpointed with the weights, so branching and resuming never show in a curve.
"""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoflop.planning.hyper import lr_at
from isoflop.planning.runs import Run
from isoflop.study.records import PHASES, Phase, Point
from isoflop.training.step import STEP_METRICS

COLUMNS = (*STEP_METRICS, "seconds", "capacity", "validation_loss")
"""`capacity` is the FLOPs that the devices could have done in `seconds`. NaN stands for not measured."""
LOSS, GRAD_NORM, BALANCE, LOAD, SECONDS, CAPACITY, VALIDATION = range(len(COLUMNS))

POINTS_PER_DOUBLING = 16
RUNAWAY_STEPS = 50
RUNAWAY_FACTOR = 1.2
"""A run has run away when RUNAWAY_STEPS in a row average this many times the loss of a uniform guess."""

History = NDArray[np.float64]
"""A history has a row for each step, and COLUMNS."""


def empty_history(steps: int) -> History:
    return np.full((steps, len(COLUMNS)), np.nan)


def divergence(history: History, run: Run, checked: int = 0) -> str | None:
    """Say why the run has diverged, if it has. The first `checked` steps are known to be sound."""
    first = checked - checked % RUNAWAY_STEPS
    history = history[first:]
    broken = np.flatnonzero(~np.isfinite(history[:, [LOSS, GRAD_NORM]]).all(1))
    finite = broken[0] if len(broken) else len(history)
    means = history[: finite - finite % RUNAWAY_STEPS, LOSS].reshape(-1, RUNAWAY_STEPS).mean(1)
    if len(runaway := np.flatnonzero(means > RUNAWAY_FACTOR * math.log(run.shape.vocab_size))):
        return f"the loss ran away to {means[runaway[0]]:.3g} by step {first + (runaway[0] + 1) * RUNAWAY_STEPS}"
    return f"the loss or its gradient was not finite at step {first + finite + 1}" if len(broken) else None


def throughput(history: History, run: Run) -> tuple[float | None, float | None]:
    """Return tokens per second and MFU, over the steps that were timed."""
    timed = history[np.isfinite(history[:, SECONDS])]
    if not len(timed):
        return None, None
    tokens = len(timed) * run.hyper.batch_size
    return float(tokens / timed[:, SECONDS].sum()), float(tokens * run.shape.flops_per_token / timed[:, CAPACITY].sum())


def _point_steps(steps: int) -> Iterator[int]:
    """Yield the steps of a curve: log-spaced, with every power of two, and the same for runs of any length."""
    step = 0
    while step < steps:
        step = min(steps, step + max(1, (1 << step.bit_length()) // (2 * POINTS_PER_DOUBLING)))
        yield step


def _finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def curve(history: History, run: Run) -> list[Point]:
    points, start = [], 0
    for step in _point_steps(run.steps):
        rows = history[start:step]
        if step > len(history) or not np.isfinite(rows[:, [LOSS, GRAD_NORM]]).all():
            break
        means = rows.mean(0)
        tokens_per_second, mfu = throughput(rows, run)
        point = Point(
            step=step,
            tokens=step * run.hyper.batch_size,
            loss=means[LOSS],
            grad_norm=means[GRAD_NORM],
            lr=lr_at(run.hyper, run.steps, step - 1),
            tokens_per_second=tokens_per_second,
            mfu=mfu,
            validation_loss=_finite_or_none(rows[-1, VALIDATION]),
            balance_loss=_finite_or_none(means[BALANCE]),
            expert_load=_finite_or_none(means[LOAD]),
        )
        points.append(point)
        start = step
    return points


class PhaseTimer:
    """A stopwatch whose every lap goes to one phase, so that the phases add up to the wall time."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self.reset()

    def reset(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.steps = 0

    def lap(self, phase: Phase) -> float:
        last, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - last
        return self._last - last

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "seconds": dict(self.seconds)}

    def add_state_dict(self, state: dict[str, Any]) -> None:
        """Add the steps and seconds that an earlier attempt spent."""
        self.steps += state["steps"]
        for phase in PHASES:
            self.seconds[phase] += state["seconds"][phase]
