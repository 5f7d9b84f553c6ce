"""What else could be trained, and what each constraint costs or saves."""

from dataclasses import dataclass, replace

from isoflop.advice.question import Question, solve
from isoflop.laws.allocation import best_for_budget, break_even_tokens, lifetime_flops
from isoflop.laws.form import Form
from isoflop.laws.law import Law
from isoflop.laws.published import for_repeats


@dataclass(frozen=True)
class Choice:
    """A run, and its loss under the law."""

    params: float
    tokens: float
    loss: float


@dataclass(frozen=True)
class Serving:
    """The advice against the model that reaches the same loss with the least training. In FLOPs, not money."""

    serve_tokens: float
    lifetime_flops: float
    training_optimal: Choice
    saving: float
    """The share of that model's lifetime FLOPs. Negative if a size that the user chose costs more."""
    break_even_tokens: float | None
    """The tokens served after which the advised model has repaid its training, or None if it is not the smaller."""
    within_budget: Choice | None
    """The best run if the budget has to pay for serving too."""


@dataclass(frozen=True)
class Repeats:
    unique_tokens: float
    epochs: float
    effective_tokens: float
    """The fresh tokens that would be worth as much."""
    loss_given_up: float
    """How much higher the loss is than for the same compute with unlimited data."""


@dataclass(frozen=True)
class SizeCap:
    max_params: float
    binds: bool
    loss_given_up: float
    """How much higher the loss is than for the same compute with no cap."""


def choice(law: Law, params: float, tokens: float, unique_tokens: float | None = None) -> Choice:
    form = for_repeats(law).form if unique_tokens and tokens > unique_tokens else law.form
    return Choice(float(params), float(tokens), float(form.loss(params, tokens, unique_tokens)))


def _best_within(form: Form, question: Question, flops: float) -> Choice:
    """The best run that the question's constraints allow, when `flops` pays for training and serving."""
    serve, unique = question.serve_tokens, question.unique_tokens
    params, tokens = map(float, best_for_budget(form, flops, serve, unique))
    if (most := question.max_params) and params > most:
        params, tokens = most, max((flops / most - 2 * serve) / 6, tokens)
    return Choice(params, tokens, float(form.loss(params, tokens, unique)))


def serving(form: Form, question: Question, run: Choice) -> Serving:
    serve = question.serve_tokens
    same_loss = Question(loss=run.loss, unique_tokens=question.unique_tokens, max_params=question.max_params)
    params, tokens = map(float, solve(form, same_loss))
    lifetime = float(lifetime_flops(run.params, run.tokens, serve))
    extra = max(6 * (run.params * run.tokens - params * tokens), 0)
    is_smaller = run.params < params * (1 - 1e-6)
    return Serving(
        serve_tokens=serve,
        lifetime_flops=lifetime,
        training_optimal=Choice(params, tokens, run.loss),
        saving=1 - lifetime / float(lifetime_flops(params, tokens, serve)),
        break_even_tokens=break_even_tokens(extra, params, run.params) if is_smaller else None,
        within_budget=_best_within(form, question, question.flops) if question.flops and not question.params else None,
    )


def _given_up(form: Form, freed: Question, run: Choice) -> float:
    compute = float(lifetime_flops(run.params, run.tokens, freed.serve_tokens))
    best = form.loss(run.params, run.tokens) if freed.params else _best_within(form, freed, compute).loss
    return max(run.loss - float(best), 0.0)


def repeats(law: Law, question: Question, run: Choice, unique_tokens: float) -> Repeats:
    if run.tokens <= unique_tokens:
        return Repeats(unique_tokens, run.tokens / unique_tokens, run.tokens, 0.0)
    _, effective = for_repeats(law).form.effective(run.params, run.tokens, unique_tokens)
    given_up = _given_up(law.form, replace(question, unique_tokens=None), run)
    return Repeats(unique_tokens, run.tokens / unique_tokens, float(effective), given_up)


def cap(form: Form, question: Question, run: Choice, max_params: float) -> SizeCap:
    binds = question.params is None and run.params == max_params
    return SizeCap(max_params, binds, _given_up(form, replace(question, max_params=None), run) if binds else 0.0)
