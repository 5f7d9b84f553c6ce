"""Rounds the numbers of an answer to what its reliability supports."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from isoflop.counts import format_count, format_flops


@dataclass(frozen=True)
class Digits:
    reliable: bool = True

    @property
    def _significant(self) -> int:
        return 3 if self.reliable else 2

    def ratio(self, above: float, below: float) -> str:
        """Format a ratio. Rough counts are rounded first, so that a reader's own division agrees."""
        if not self.reliable:
            above, below = (float(f"{value:.{self._significant}g}") for value in (above, below))
        return self.count(above / below)

    def terms(self, parts: Iterable[float]) -> list[str]:
        """Format the parts of a loss, rounded so that they add up to the loss as it is printed."""
        sums = [round(total, self._significant) for total in itertools.accumulate(parts, initial=0.0)]
        return [self.loss(after - before) for before, after in itertools.pairwise(sums)]

    def count(self, value: float) -> str:
        return format_count(value, self._significant) if math.isfinite(value) else "no limit"

    def flops(self, value: float) -> str:
        return format_flops(value, self._significant) if math.isfinite(value) else "no limit"

    def loss(self, value: float) -> str:
        return f"{value:.{self._significant}f}" if abs(value) < 1000 else self.count(value)

    def percent(self, share: float) -> str:
        return f"{round(100 * share, 1 if self.reliable else 0) + 0:g}%"
