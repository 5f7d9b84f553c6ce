"""The page that `isoflop advise` prints."""

from collections.abc import Callable, Iterator

from isoflop.advice.advise import WASTE, Advice
from isoflop.advice.cost_text import Row, cost_rows
from isoflop.advice.digits import Digits
from isoflop.advice.tradeoffs import Choice
from isoflop.counts import format_count, format_flops
from isoflop.text import bullets, table, wrap


def advice_text(advice: Advice) -> str:
    digits = Digits(advice.reliable)
    # What follows from a given budget is exact, however uncertain the law.
    of_budget = Digits(advice.reliable or "flops" not in advice.intervals)
    return advice.law.page(
        advice.warnings,
        _answer(advice, digits, of_budget),
        (line for sentence in _remarks(advice, digits) for line in wrap(sentence, "  ", "    ")),
        bullets("Constraints", _constraints(advice, digits)),
        _alternatives(advice, digits, of_budget),
        _model(advice),
        table(cost_rows(advice.cost, of_budget), title="Cost of 6ND"),
        _target(advice, digits),
        bullets("Assuming", advice.cost.assumptions),
    )


def _heading(advice: Advice) -> str:
    question = advice.question
    size = question.params and f"a model of {format_count(question.params)} parameters"
    if question.flops:
        budget = f"{format_flops(question.flops)} FLOPs"
        if size:
            return f"What {budget} buy {size}"
        if question.serve_tokens:
            return f"The cheapest model to train and serve, at the loss that {budget} buy"
        return f"The best run for {budget}"
    if question.loss:
        return f"The cheapest way{f' for {size}' if size else ''} to a loss of {question.loss:g}"
    return f"The run for which {size} is optimal"


def _answer(advice: Advice, digits: Digits, of_budget: Digits) -> list[str]:
    def row(label: str, name: str, show: Callable[[float], str]) -> Row:
        interval = advice.intervals.get(name)
        return label, show(getattr(advice, name)), " to ".join(map(show, interval)) if interval else ""

    has_experts = advice.params_total > advice.params
    rows = [
        row(
            "active parameters" if has_experts else "parameters",
            "params",
            format_count if advice.question.params else digits.count,
        ),
        *([row("total parameters", "params_total", digits.count)] if has_experts else []),
        row("tokens", "tokens", digits.count),
        ("tokens per parameter", digits.ratio(advice.tokens, advice.params), ""),
        row("training FLOPs", "flops", of_budget.flops),
        row(advice.law.loss_label, "loss", digits.loss),
        *([] if advice.perplexity is None else [row("perplexity", "perplexity", digits.count)]),
    ]
    for name, (score, low, high) in advice.accuracy.items():
        rows.append((name, digits.percent(score), f"{digits.percent(low)} to {digits.percent(high)}"))
    return table(rows, ("", "", "95% interval"), _heading(advice))


def _remarks(advice: Advice, digits: Digits) -> Iterator[str]:
    floor, model, data = digits.terms(advice.terms.values())
    yield f"The loss is {floor} (floor) + {model} (finite model) + {data} (finite data)."
    smallest, largest = map(digits.count, advice.efficient_params)
    yield f"From {smallest} to {largest} parameters, under {WASTE:.0%} of this compute is wasted."
    if advice.distance > 1:
        yield f"This is {format_count(advice.distance, 2)} times the compute of the law's largest run."
    else:
        yield "This takes no more compute than the law's largest run."
    if advice.corpus_epochs:
        yield f"The tokens are {digits.count(advice.corpus_epochs)} epochs of the study's corpus."


def _constraints(advice: Advice, digits: Digits) -> Iterator[str]:
    if serving := advice.serving:
        rival = serving.training_optimal
        yield (
            f"Training, and serving {format_count(serving.serve_tokens)} tokens, take "
            f"{digits.flops(serving.lifetime_flops)} FLOPs: {digits.percent(abs(serving.saving))} "
            f"{'less' if serving.saving > -1e-9 else 'more'} than the training-optimal model of the same loss "
            f"({digits.count(rival.params)} parameters, {digits.count(rival.tokens)} tokens)."
        )
        if serving.break_even_tokens is not None:
            yield (f"It breaks even after {digits.count(serving.break_even_tokens)} tokens served.")
    if repeats := advice.repeats:
        unique = f"{format_count(repeats.unique_tokens)} unique tokens"
        yield (
            f"{digits.count(repeats.epochs)} epochs of {unique} are worth {digits.count(repeats.effective_tokens)} "
            f"fresh ones. The loss is {digits.loss(repeats.loss_given_up)} higher than with unlimited data."
            if repeats.epochs > 1
            else f"{unique} are enough: this is {digits.count(repeats.epochs)} epochs."
        )
    if cap := advice.cap:
        effect = (
            f"raises the loss by {digits.loss(cap.loss_given_up)} for this compute" if cap.binds else "does not bind"
        )
        yield (f"The cap of {format_count(cap.max_params)} parameters {effect}.")


def _alternatives(advice: Advice, digits: Digits, of_budget: Digits) -> Iterator[str]:
    def row(label: str, run: Choice, sizes: Digits = digits) -> Row:
        counts = map(sizes.count, (run.params, run.tokens))
        return label, *counts, sizes.ratio(run.tokens, run.params), digits.loss(run.loss)

    unlimited = (
        ", with unlimited data" if advice.repeats and advice.optimum.tokens > advice.repeats.unique_tokens else ""
    )
    rows = [
        row(f"this law's optimum{unlimited}", advice.optimum),
        row(f"ratio rule ({advice.ratio:g} to 1)", advice.ratio_rule, of_budget),
        row("Kaplan (N without embeddings)", advice.kaplan, of_budget),
    ]
    if advice.serving and advice.serving.within_budget:
        rows.append(row("if serving comes out of the budget", advice.serving.within_budget))
    yield f"Ways to spend {of_budget.flops(advice.question.flops or advice.flops)} FLOPs"
    yield from table(rows, ("", "parameters", "tokens", "per parameter", "loss by this law"))


def _model(advice: Advice) -> Iterator[str]:
    if (model := advice.model) and model.loss:
        sizes = map(format_count, (model.params, model.params_total, model.params_non_embedding))
        yield "The nearest run in the study's model family" + (
            " (--export DIR writes its configs)" * (not advice.target)
        )
        yield from table(
            [
                (
                    "shape",
                    f"{model.layers}x{model.width} (layers x width), {model.heads} heads, context {model.seq_len}",
                ),
                ("parameters", "N = {}; {} in all, {} without embeddings".format(*sizes)),
                ("tokens", f"{format_count(model.tokens)}: {model.steps:,} steps of {model.batch_size:,}"),
                ("learning rate", f"{model.lr:.3g}, after {model.warmup_steps:,} steps of warmup"),
                ("loss", Digits(advice.reliable).loss(model.loss)),
            ]
        )


def _target(advice: Advice, digits: Digits) -> Iterator[str]:
    if not (target := advice.target):
        return
    sizes = map(digits.count, (target.params_total, target.params_non_embedding))
    heads = f"{target.heads} heads" + f" ({target.kv_heads} key-value)" * (target.kv_heads != target.heads)
    rows: list[Row] = [
        ("shape", f"{target.layers}x{target.width} (layers x width), {heads}, MLP width {target.mlp_width}"),
        ("input", f"vocabulary {target.vocab_size:,}, context {target.seq_len:,}"),
        ("parameters", "{} in all, {} without embeddings".format(*sizes)),
    ]
    if target.tokens and target.flops and target.cost:
        per_token = f", at {target.bytes_per_token:.3g} bytes each" if target.bytes_per_token else ""
        attention = f"{target.attention_share:.0%} of it attention"
        rows.append(("tokens", f"{digits.count(target.tokens)}{per_token}"))
        rows.append(("compute", f"{digits.flops(target.flops)} FLOPs, {attention}"))
        rows.extend(cost_rows(target.cost, digits))
    yield "The target run (approximate)" + ", which --export DIR writes" * bool(target.model)
    yield from table(rows)
    yield ""
    changes = (f"{one.what}: {one.study} -> {one.target}" for one in target.differences)
    yield from bullets("From the law's runs to the target", changes)
