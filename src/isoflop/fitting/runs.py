"""The runs that a fit sees, as plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from isoflop.laws.form import Floats

T = TypeVar("T")
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Runs:
    index: Ints
    """The position in the table, for its other columns."""
    params: Floats
    tokens: Floats
    loss: Floats
    flops: Floats
    budget: Floats
    """The budget of each run, with NaN for a run that belongs to none."""
    unique_tokens: Floats
    """The distinct tokens, which equal `tokens` where nothing repeats."""
    params_total: Floats
    """The parameters of all experts, which equal `params` in a dense model."""
    experts: Floats
    """The number of experts: 1 in a dense model, and total over active parameters where a table does not say."""
    group: Ints
    """A number that the branches and checkpoints of one training run share, since they share its noise."""

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, chosen: Mask | Ints) -> "Runs":
        return Runs(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def compute(self) -> Floats:
        """The budget where a run has one, else its FLOPs."""
        return np.where(np.isnan(self.budget), self.flops, self.budget)

    @property
    def compute_6nd(self) -> Floats:
        """The compute as laws count it. That is the round budget, unless the table counts FLOPs in another way."""
        return as_6nd(self.compute, 6 * self.params * self.tokens)

    @property
    def span(self) -> tuple[float, float]:
        """The least and the greatest `compute_6nd`."""
        return float(self.compute_6nd.min()), float(self.compute_6nd.max())

    def spent(self, budget: float, params: float) -> float:
        """Interpolate 6ND for a model of this size at one of the budgets, from the runs there."""
        there = self[self.budget == budget]
        size = levels(there.params)
        logs = means(size, np.log(there.params)), means(size, np.log(6 * there.params * there.tokens))
        return float(as_6nd(budget, np.exp(np.interp(np.log(params), *logs))))

    @property
    def expansion(self) -> Floats:
        return self.params_total / self.params

    @property
    def repeats(self) -> Mask:
        return self.unique_tokens < self.tokens

    @property
    def arguments(self) -> tuple[Floats, Floats, Floats, Floats]:
        """The arguments that a form's `loss` takes."""
        return self.params, self.tokens, self.unique_tokens, self.params_total

    def thinned(self, most: int) -> "Runs":
        """Keep about `most` runs, evenly spread by rank of compute, without losing a rare kind of run."""
        if len(self) <= most:
            return self
        order = np.argsort(self.flops, kind="stable")
        kind = (self.repeats + 2 * (self.experts > 1))[order]
        kinds = [order[kind == one] for one in np.unique(kind)]
        picks = [part[np.linspace(0, len(part) - 1, min(len(part), most // len(kinds))).astype(int)] for part in kinds]
        return self[np.concatenate(picks)]


def as_6nd(stated: Floats | float, exact: Floats) -> Floats:
    return np.where(np.isclose(stated, exact, rtol=0.1), stated, exact)


def levels(values: Floats, tolerance: float = 0.02) -> Ints:
    """Numbers positive values from 0 upward, with one number for those within `tolerance` of a level's lowest.

    Digitised sizes jitter and token counts are rounded to whole steps, so nothing is grouped by equality.
    """
    ordered = np.unique(values)
    starts, position = [], 0
    while position < len(ordered):
        starts.append(ordered[position])
        position = int(np.searchsorted(ordered, ordered[position] * (1 + tolerance), side="right"))
    return np.searchsorted(starts, values, side="right") - 1


def combined(*labels: Ints) -> Ints:
    """One number for each distinct combination of labels."""
    joint = np.zeros_like(labels[0])
    for label in labels:
        joint = np.unique(joint * (label.max() + 1) + label, return_inverse=True)[1]
    return joint


def means(label: Ints, values: Floats) -> Floats:
    return np.bincount(label, values) / np.bincount(label)


def records(make: Callable[..., T], /, **columns: NDArray[Any]) -> tuple[T, ...]:
    """Turn columns into one record for each row, with None for what is not a finite number."""
    lists = [
        (np.where(np.isfinite(column), column, np.array(None)) if column.dtype.kind == "f" else column).tolist()
        for column in columns.values()
    ]
    return tuple(make(**dict(zip(columns, row, strict=True))) for row in zip(*lists, strict=True))


def cells(runs: Runs) -> Ints:
    """One number for the runs of one model on one amount of data."""
    columns = (runs.params, runs.tokens, runs.unique_tokens, runs.params_total)
    return combined(*(levels(column, 0.005) for column in columns))
