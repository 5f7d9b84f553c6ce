"""What an answer says about the law behind it, and about how far it can be relied on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from isoflop.counts import format_count
from isoflop.laws.law import NATS, Law, counting_text
from isoflop.laws.uncertainty import Interval
from isoflop.text import bullets, paragraphs, wrap

# Past these ratios of an interval's ends, an answer is too wide to narrow a decision.
_WIDEST = {"params": 10.0, "tokens": 10.0, "loss": 1.5}

BORROWED_REPEATS = (
    "This law was not fitted to repeated data. The worth of repeats is borrowed from Muennighoff et al. "
    "(arXiv 2305.16264), who measured it on C4; the intervals leave out the error of that."
)


@dataclass(frozen=True)
class LawInfo:
    """The law behind an answer, as `--json` describes it."""

    name: str
    source: str
    counting: str
    warnings: tuple[str, ...]
    loss_unit: str
    reading: str | None
    """Which column of the fitted table became what."""

    @classmethod
    def of(cls, law: Law) -> "LawInfo":
        return cls(
            law.name, law.source, law.counting, law.warnings, law.loss_unit, law.fit.reading if law.fit else None
        )

    @property
    def loss_label(self) -> str:
        return "loss" if self.loss_unit == NATS else f"loss ({self.loss_unit})"

    def page(self, warnings: tuple[str, ...], *sections: Iterable[str]) -> str:
        """Lay out an answer. Its own warnings come first, since they decide how to read it, and the fit's last."""
        count = len(warnings) - len(self.warnings)
        own = (line for text in warnings[:count] for line in wrap(f"Warning: {text}"))
        others = (text for text in self.warnings if text not in warnings[:count])
        source = wrap(f"Law: {self.name} ({self.source}). {counting_text(self.counting)}.")
        return paragraphs(own, *sections, source, bullets("Warnings from the law's fit", others))


def too_wide(intervals: Mapping[str, Interval]) -> str | None:
    """Give the warning for an answer whose intervals are too wide to act on, if they are."""
    for name, limit in _WIDEST.items():
        low, high = intervals.get(name, (1, 1))
        if not high <= limit * low:
            upper = f"to {format_count(high, 2)}" if high < float("inf") else "upward, without limit"
            return (
                f"This law is too uncertain to support this answer: the {name} could be anywhere from "
                f"{format_count(low, 2)} {upper}. Runs nearer this scale would narrow it."
            )
    return None
