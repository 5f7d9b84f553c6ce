"""The rounds of a search for a recipe: the smallest size alone, then the others from where that one ended."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from isoflop.config.recipe import Rule
from isoflop.config.schema import Config
from isoflop.counts import format_count
from isoflop.errors import UserError
from isoflop.planning.grid import grid_shapes
from isoflop.planning.hyper import apply_rule, resolve
from isoflop.planning.ladder import family, nearest_shape, shape_of
from isoflop.planning.runs import MIN_STEPS, Run, make_run
from isoflop.planning.shapes import Shape
from isoflop.search.lr_batch import RATES, Cell, Search
from isoflop.search.request import Course
from isoflop.study.records import Round

SPREAD = (2.2, 5.0)
"""The default sizes after the first, as multiples of it. A run's cost grows with the square."""
PUBLISHED = {"lr": -1 / 3, "batch_size": 0.7}
"""Exponents of N for a rule that has none: those of OLMo-core's ladder and of Porian et al."""


@dataclass(frozen=True, eq=False)
class Site:
    """One size of a search, which turns cells into runs. A cell's batch is in doublings of `unit`."""

    config: Config
    shape: Shape

    @property
    def tokens(self) -> float:
        return self.config.tune.tokens_per_param * self.shape.params

    @property
    def budget(self) -> float:
        return 6 * self.shape.params * self.tokens

    @property
    def unit(self) -> int:
        if self.config.tune.batch:
            return self.shape.seq_len
        return resolve(self.config.recipe, self.shape, self.budget)[0].batch_size

    @property
    def batches(self) -> range:
        count = int(self.tokens / (MIN_STEPS * self.unit)).bit_length()
        return range(count if self.config.tune.batch else min(count, 1))

    def value(self, rule: Rule) -> float:
        return apply_rule(rule, self.shape, self.budget)

    def nearest(self, lr: float, batch_size: float) -> Cell:
        def within(value: float, allowed: range) -> int:
            return min(max(round(math.log2(value)), allowed[0]), allowed[-1])

        return Cell(within(lr, RATES), within(batch_size / self.unit, self.batches))

    @property
    def start(self) -> Cell:
        return self.nearest(self.value(self.config.recipe.lr), self.value(self.config.recipe.batch_size))

    def runs(self, data_id: str, cells: Sequence[Cell]) -> list[Run]:
        recipes = (
            dataclasses.replace(
                self.config.recipe, lr=Rule(scale=2.0**cell.lr), batch_size=Rule(scale=self.unit << cell.batch)
            )
            for cell in cells
        )
        return [
            make_run(data_id, recipe, self.shape, self.budget, seed, role="tune")
            for recipe in recipes
            for seed in dict.fromkeys(self.config.tune.seeds)
        ]

    def search(self, losses: dict[Cell, float]) -> Search:
        return Search(losses, self.batches, self.config.tune.halving_gain)


def by_size(config: Config, key: str, site: Site) -> Rule:
    """The recipe's rule `key` in terms of N and width alone, equal to it at `site`: what the search starts from."""
    rule: Rule = getattr(config.recipe, key)
    if (rule.params or rule.width) and not (rule.tokens or rule.flops):
        return rule
    # At a fixed number of tokens a parameter, D grows as N does and C as its square.
    exponent = rule.params + rule.tokens + 2 * rule.flops if rule.tokens or rule.flops else PUBLISHED[key]
    scale = site.value(rule) / site.shape.width**rule.width
    return Rule(scale=scale, at_params=site.shape.params, params=exponent, width=rule.width)


def sites(config: Config, vocab_size: int, earlier: Sequence[Round] = ()) -> list[Site]:
    """Smallest first. Those of the first round stand, whatever budgets a later timing gives the sweep."""
    if earlier:
        return [Site(config, shape_of(config.model, vocab_size, *size)) for size in earlier[0].notes["sizes"]]
    shapes = _listed(config, vocab_size) if config.tune.sizes else _small_end(config, vocab_size)
    chosen = [Site(config, shape) for shape in shapes]
    if short := next((site for site in chosen if not site.batches), None):
        raise UserError(
            f"At {format_count(short.shape.params)} parameters, {format_count(short.tokens)} tokens make under "
            f"{MIN_STEPS} steps of {short.unit:,} tokens. Raise tune.tokens_per_param or tune.sizes."
        )
    return chosen


def _listed(config: Config, vocab_size: int) -> list[Shape]:
    shapes = {size: nearest_shape(config.model, vocab_size, size) for size in sorted(config.tune.sizes)}
    for size, shape in shapes.items():
        if not 0.5 <= shape.params / size <= 2:
            raise UserError(
                f"tune.sizes asks for {size:,.0f} parameters, but the nearest shape in the family has "
                f"{shape.params:,}. Give parameter counts, such as [5M,10M,25M], or choose another scale."
            )
    return list(dict.fromkeys(shapes.values()))


def _small_end(config: Config, vocab_size: int) -> list[Shape]:
    shapes = [grid_shapes(config, vocab_size, min(config.sweep.budgets))[0]]
    for multiple in SPREAD:
        larger = (shape for shape in family(config.model, vocab_size) if shape.params > shapes[-1].params)
        shapes.append(min(larger, key=lambda shape: abs(math.log(shape.params / shapes[0].params / multiple))))
    return shapes


def searches(course: Course, rounds: Sequence[Round]) -> dict[Site, Search]:
    """What each size has shown. Every run of `rounds` must have finished."""
    found = {}
    for site in sites(course.config, course.study.manifest.vocab_size, rounds):
        losses: dict[Cell, list[float]] = {}
        for run in (run for round_ in rounds for run in round_.runs if run.shape == site.shape):
            result = course.study.result(run)
            cell = site.nearest(run.hyper.lr, run.hyper.batch_size)
            losses.setdefault(cell, []).append((result and result.loss) or math.inf)
        found[site] = site.search({cell: statistics.fmean(each) for cell, each in losses.items()})
    return found


def next_round(course: Course, earlier: Sequence[Round]) -> Round | None:
    found = searches(course, earlier)
    (first, scout), *others = found.items()
    wanted = {first: scout.extension() if earlier else scout.opening(first.start, scan=True)}
    if not wanted[first] and (optimum := scout.optimum()):
        lr, batch = (by_size(course.config, key, first) for key in PUBLISHED)
        for site, search in others:
            guess = site.nearest(
                2**optimum.lr * site.value(lr) / first.value(lr),
                2**optimum.batch * first.unit * site.value(batch) / first.value(batch),
            )
            wanted[site] = search.extension() if search.losses else search.opening(guess, scan=False)
    runs = [run for site, cells in wanted.items() for run in site.runs(course.study.manifest.id, cells)]
    if not runs:
        return None
    return Round(
        plan=course.goal.plan,
        reasons=tuple(_reason(site, found[site], len(cells)) for site, cells in wanted.items() if cells),
        runs=tuple(runs),
        notes={} if earlier else {"sizes": [[site.shape.width, site.shape.layers] for site in found]},
    )


def _reason(site: Site, search: Search, count: int) -> str:
    at, points = f"At {format_count(site.shape.params)}", f"{count} point{'s' * (count > 1)}"
    if not search.losses:
        return f"{at} the search opens with {points}."
    if (best := search.best) is None:
        return f"{at} every run diverged, so lower rates follow."
    return (
        f"{at} the best so far is lr={2.0**best.lr:.2g} batch={site.unit << best.batch}, "
        f"with {points} beside it still to train."
    )
