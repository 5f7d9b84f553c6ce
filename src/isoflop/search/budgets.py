"""The budgets that fill a study's hours: chosen before it starts, and corrected as its own runs time the device."""

import itertools
import math
from collections.abc import Iterator, Sequence

from isoflop.config.schema import Config
from isoflop.config.sweep import MAX_BUDGET
from isoflop.counts import format_count, format_duration, format_flops
from isoflop.data.manifest import Manifest, Survey
from isoflop.errors import UserError
from isoflop.planning.grid import grid, grid_shapes
from isoflop.planning.hours import device_seconds, hours_allowed, spent_seconds, token_limit
from isoflop.planning.ladder import ladder
from isoflop.planning.rates import rates_so_far
from isoflop.planning.speed import Rates
from isoflop.search.adaptive import expected_runs
from isoflop.search.request import Course, Goal, with_budgets
from isoflop.study.folder import Study
from isoflop.study.records import Round
from isoflop.study.table import fresh_tokens

FILL = 0.85
"""The share of the hours that is planned for. The rest absorbs the estimate's error and any added runs."""
CLOSE_ENOUGH = (0.7, 0.92)
"""Budgets stand while the work that is left would take such a share of the hours that are left."""
MOST_GROWTH = 4
"""Of the top budget, after the start. Its runs then read twice the text, which is what Slurm's login node fetched."""
SCALES = (1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.8)
"""Times a power of two, so that a study which is given more hours can use the budgets that it has finished."""
STEPS_PER_DOUBLING = len(SCALES)
DEFAULT_BUDGETS = 5
FEWEST_BUDGETS = 3
CLOSEST = math.log2(1.5)
"""Budgets that are closer together give no exponent."""
SMALLER = "choose smaller models, as in scale=small data.vocab_size=2048"


def hours_to_fill(config: Config) -> float | None:
    """The user's, or else the experiment's own, unless the user has listed budgets. A cap changes neither."""
    sweep = config.sweep
    return hours_allowed(config) or (sweep.default_max_hours if sweep.default_budgets else None)


def latest_budgets(rounds: Sequence[Round]) -> tuple[float, ...]:
    return next((tuple(each.notes["budgets"]) for each in reversed(rounds) if "budgets" in each.notes), ())


def recorded_budgets(goal: Goal, study: Study | None) -> tuple[float, ...]:
    """Those that the study has chosen for this request, if it has begun. No new timing changes them.

    An experiment's hours size a study once, so that a request which adds seeds keeps the budgets.
    """
    rounds, listed = study.rounds() if study else [], list(goal.config.sweep.default_budgets)
    if (own := [each for each in rounds if each.plan == goal.plan]) or hours_allowed(goal.config):
        return latest_budgets(own)
    sized = {each.plan for each in rounds if "hours" in each.notes or each.notes.get("budgets") == listed}
    return latest_budgets([each for each in rounds if each.plan in sized])


def starting_budgets(config: Config, data: Survey) -> tuple[float, ...]:
    """The config's own, or else doublings from where the family's third size gets 20 tokens a parameter."""
    lowest = 120 * ladder(config.model, data.vocab_size)[2].params ** 2
    return tuple(sorted(set(config.sweep.budgets))) or tuple(lowest * 2.0**rank for rank in range(DEFAULT_BUDGETS))


def _has_a_curve(config: Config, vocab_size: int, budget: float) -> bool:
    try:
        return len(grid_shapes(config, vocab_size, budget)) >= (1 if config.sweep.sizes else 3)
    except UserError:
        return False


def corpus_holds(config: Config, data: Survey | Manifest, top: float) -> bool:
    """The whole grid of the budget `top`, which is an adaptive study's room to search in."""
    runs = grid(with_budgets(config, [top]), data.id, data.vocab_size)
    return max(run.tokens for run in runs) <= FILL * token_limit(config, data)


def scaled_budgets(config: Config, data: Survey, most: float = MAX_BUDGET) -> Iterator[tuple[float, ...]]:
    """The config's budgets at every scale that the corpus holds, from the smallest to a top budget of `most`.

    Those that are too small for the model family are left out. The smallest scale is given even if it is above `most`.
    """
    base, found = starting_budgets(config, data), False
    for doublings, scale in itertools.product(range(-20, 60), SCALES):
        scaled = [float(f"{budget * scale * 2**doublings:.12g}") for budget in base]
        if scaled[-1] > (most if found else MAX_BUDGET):
            break
        budgets = tuple(budget for budget in scaled if _has_a_curve(config, data.vocab_size, budget))
        if len(budgets) < min(FEWEST_BUDGETS, len(base)):
            continue
        if corpus_holds(config, data, budgets[-1]):
            found = True
            yield budgets
        elif not corpus_holds(config, data, budgets[0]):
            break
    if not found:
        raise UserError(
            f"The corpus, of about {format_count(fresh_tokens(data) or 0)} tokens, is too small for a study of these "
            f"models. Add text, allow repeats with a higher data.max_epochs, or {SMALLER}."
        )


def budgets_within(
    config: Config, data: Survey, rates: Rates, hours: float, workers: int, study: Study | None
) -> tuple[float, ...]:
    """The largest that the hours allow. What `study` has spent is gone from them, and what it has finished is free."""
    best, cheapest = None, 0.0
    left = FILL * max(0.0, 3600 * hours - spent_seconds(study))
    for budgets in scaled_budgets(config, data):
        sized = with_budgets(config, budgets)
        runs = expected_runs(sized, data) if config.sweep.adaptive else grid(sized, data.id, data.vocab_size)
        seconds = device_seconds(config, data, runs, rates, workers, study.missing(runs) if study else runs)
        cheapest = cheapest or seconds
        if seconds > 2 * 3600 * hours:
            break
        if seconds <= left:
            best = budgets
    if best is None:
        raise UserError(
            f"No study fits in {format_duration(left / FILL)} on one {rates.device}: the smallest study takes "
            f"{format_duration(cheapest / FILL)}. Raise sweep.hours, or {SMALLER}."
        )
    return best


def resized(course: Course, earlier: Sequence[Round]) -> Round | None:
    """A round of no runs that changes the budgets not yet begun, if they would end far from the study's hours."""
    study, hours, now = course.study, course.goal.hours, latest_budgets(earlier)
    if not (hours and earlier and earlier[-1].runs and len(now) > 1):
        return None
    if (rates := rates_so_far(course.config, study)) is None:
        return None
    # A cap above the hours lets the budgets that were chosen finish, and adds none.
    spent, cap = spent_seconds(study), course.config.sweep.max_hours or 0
    wanted, allowed = (max(0.0, 3600 * each - spent) for each in (hours, max(hours, cap)))

    def seconds(budgets: Sequence[float]) -> float:
        runs = expected_runs(with_budgets(course.config, budgets), study.manifest, study, earlier)
        return device_seconds(course.config, study.manifest, runs, rates, 1, study.missing(runs))

    if CLOSE_ENOUGH[0] * wanted <= (needed := seconds(now)) <= CLOSE_ENOUGH[1] * allowed:
        return None
    left = wanted if needed < CLOSE_ENOUGH[0] * wanted else allowed
    first, last = latest_budgets(earlier[:1]), max(run.budget for each in earlier for run in each.runs)
    best = begun = tuple(budget for budget in now if budget <= last)
    spacing = math.log2(first[-1] / first[-2])
    steps = STEPS_PER_DOUBLING * math.log2(MOST_GROWTH * first[-1] / last)
    for step in range(math.ceil(STEPS_PER_DOUBLING * spacing / 2), math.floor(steps) + 1):
        doublings = step / STEPS_PER_DOUBLING
        count = max(1, round(doublings / spacing), min(FEWEST_BUDGETS - len(begun), int(doublings / CLOSEST)))
        budgets = (*begun, *(float(f"{last * 2 ** (doublings * (rank + 1) / count):.2g}") for rank in range(count)))
        if not corpus_holds(course.config, study.manifest, budgets[-1]) or seconds(budgets) > FILL * left:
            break
        best = budgets
    if best == now or (needed <= FILL * left and best[-1] <= now[-1]):
        return None
    change = f"are now {', '.join(map(format_flops, best[len(begun) :]))}" if best != begun else "are dropped"
    reason = (
        f"At the rates measured so far the rest would take {format_duration(needed)}, with {format_duration(left)} "
        f"left, so the budgets above {format_flops(last)} {change}."
    )
    return Round(plan=course.goal.plan, reasons=(reason,), runs=(), notes={"budgets": list(best)})
