"""How to split compute between parameters and tokens.

Without constraints the answers are closed forms. With them, the searches rely on one fact: the logarithm of
L - E is convex in (log N, log D) for every form, so each has one crossing and needs no starting guess.
All functions broadcast, also over the forms of a `form.stack`, and give infinity where there is no answer.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isoflop.laws.form import Floats, Form, floats

PETAFLOP_DAY = 8.64e19
_SEARCHED = (1e-20, 1e80)
_NUDGE = 1e-5  # for central differences: both truncation and rounding stay near 1e-10


def ratio_rule(flops: float, ratio: float) -> tuple[float, float]:
    """The (params, tokens) that spend the budget at a fixed number of tokens per parameter."""
    params = math.sqrt(flops / (6 * ratio))
    return params, ratio * params


def kaplan_rule(flops: float) -> tuple[float, float]:
    """The (non-embedding params, tokens) of Kaplan et al., arXiv 2001.08361."""
    params = 1.3e9 * math.pow(flops / PETAFLOP_DAY, 0.73)
    return params, flops / (6 * params)


def lifetime_flops(params: ArrayLike, tokens: ArrayLike, serve_tokens: float = 0.0) -> Floats:
    """The FLOPs of a model's life: 6ND to train, and 2N for each token served."""
    return floats(params) * (6 * floats(tokens) + 2 * serve_tokens)


def break_even_tokens(extra_flops: float, params_big: float, params_small: float) -> float:
    """The tokens served after which a smaller model has repaid its longer training."""
    return extra_flops / (2 * (params_big - params_small))


@np.errstate(all="ignore")
def flops_for_loss(form: Form, loss: ArrayLike) -> Floats:
    """The least training compute that reaches a loss, with no constraint."""
    at_six_flops = _reducible(form, *form.optimum(6.0))
    return 6 * (at_six_flops / np.maximum(floats(loss) - form.E, 0)) ** (1 / form.gamma)


@np.errstate(all="ignore")
def best_for_budget(
    form: Form, flops: ArrayLike, serve_tokens: float = 0.0, unique_tokens: float | None = None
) -> tuple[Floats, Floats]:
    """The (params, tokens) with the least loss among those with 6ND + 2NQ = flops."""
    if not serve_tokens and unique_tokens is None:
        return form.optimum(flops)

    def params_at(tokens: Floats) -> Floats:
        return floats(flops) / lifetime_flops(1, tokens, serve_tokens)

    tokens = _least(lambda tokens: _better_larger(form, params_at(tokens), tokens, serve_tokens, unique_tokens))
    return params_at(tokens), tokens


@np.errstate(all="ignore")
def cheapest_for_loss(
    form: Form, loss: ArrayLike, serve_tokens: float = 0.0, unique_tokens: float | None = None
) -> tuple[Floats, Floats]:
    """The (params, tokens) with the least 6ND + 2NQ among those that reach a loss."""
    flops = flops_for_loss(form, loss)
    if serve_tokens or unique_tokens is not None:

        def shortfall(flops: Floats) -> Floats:
            best = best_for_budget(form, flops, serve_tokens, unique_tokens)
            return np.log(_reducible(form, *best, unique_tokens) / (floats(loss) - form.E))

        flops = _descend(shortfall, flops)
    params, tokens = best_for_budget(form, flops, serve_tokens, unique_tokens)
    reached = flops < _SEARCHED[1]
    return np.where(reached, params, np.inf), np.where(reached, tokens, np.inf)


@np.errstate(all="ignore")
def tokens_for_loss(form: Form, params: ArrayLike, loss: ArrayLike, unique_tokens: float | None = None) -> Floats:
    """The fewest tokens that take a model of this size to a loss."""
    return _least(lambda tokens: _reducible(form, params, tokens, unique_tokens) <= floats(loss) - form.E)


@np.errstate(all="ignore")
def tokens_for_size(form: Form, params: float, serve_tokens: float = 0.0, unique_tokens: float | None = None) -> Floats:
    """The tokens at which this size is the optimal one."""
    if not serve_tokens and unique_tokens is None:
        return (floats(params) / form.G) ** (1 / form.a) / params
    return _least(lambda tokens: _better_larger(form, floats(params), tokens, serve_tokens, unique_tokens))


@np.errstate(all="ignore")
def lowest_loss(form: Form, params: float | None = None, unique_tokens: float | None = None) -> float:
    """The loss that endless training approaches, at this size or at any."""
    return float(form.loss(params or 1e300, 1e300, unique_tokens))


@np.errstate(all="ignore")
def smallest_size(form: Form, loss: float, unique_tokens: float | None = None) -> float:
    """The N below which no number of tokens reaches a loss."""
    return float(_least(lambda params: _reducible(form, params, 1e300, unique_tokens) <= loss - form.E))


@np.errstate(all="ignore")
def efficient_sizes(
    form: Form, flops: float, waste: float, serve_tokens: float = 0.0, unique_tokens: float | None = None
) -> tuple[float, float]:
    """The smallest and largest N that, given `flops`, do as well as the best N does with a share `waste` less."""
    params, tokens = best_for_budget(form, floats([flops, flops * (1 - waste)]), serve_tokens, unique_tokens)
    tolerated = _reducible(form, params[1], tokens[1], unique_tokens)
    is_smallest = np.array([True, False])

    def past_the_end(tried: Floats) -> NDArray[np.bool]:
        inside = _reducible(form, flops / lifetime_flops(1, tried, serve_tokens), tried, unique_tokens) <= tolerated
        beyond_best = tried > tokens[0]
        return np.asarray(np.where(is_smallest, beyond_best & ~inside, beyond_best | inside), dtype=np.bool)

    smallest, largest = flops / lifetime_flops(1, _least(past_the_end), serve_tokens)
    return float(smallest), float(largest)


def _reducible(form: Form, params: ArrayLike, tokens: ArrayLike, unique_tokens: float | None = None) -> Floats:
    """L - E, without the rounding that subtracting E would bring."""
    _, of_size, of_data = form.terms(params, tokens, unique_tokens)
    return of_size + of_data


def _better_larger(
    form: Form, params: Floats, tokens: Floats, serve_tokens: float, unique_tokens: float | None
) -> NDArray[np.bool]:
    """Whether a larger model on fewer tokens does at least as well for the same 6ND + 2NQ."""
    fewer, more = tokens * (1 - _NUDGE), tokens * (1 + _NUDGE)
    growth = _NUDGE * 3 * tokens / (3 * tokens + serve_tokens)
    larger = _reducible(form, params * (1 + growth), fewer, unique_tokens)
    return larger <= _reducible(form, params * (1 - growth), more, unique_tokens)


def _least(holds: Callable[[Floats], NDArray[np.bool]]) -> Floats:
    """The least value at which a condition holds, by bisecting the logarithm."""
    low, width = floats(_SEARCHED[0]), math.log(_SEARCHED[1] / _SEARCHED[0])
    while width > 1e-12:
        width /= 2
        middle = low * math.exp(width)
        low = np.where(holds(middle), low, middle)
    return np.where(low < 0.999 * _SEARCHED[1], low * math.exp(width), np.inf)


def _descend(excess: Callable[[Floats], Floats], start: Floats) -> Floats:
    """The root of a function that falls, convex in the logarithm, from `start`. Secants cannot overshoot it."""
    value, step = start, floats(0.01)
    before, height = excess(value * np.exp(-step)), excess(value)
    while np.any(moving := (height > 1e-13) & (height < before) & (value < _SEARCHED[1])):
        step = np.where(moving, np.minimum(step * height / (before - height), 20), 0)
        value = value * np.exp(step)
        before, height = height, excess(value)
    return np.where(height < 1e-9, value, np.inf)
