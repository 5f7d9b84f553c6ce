"""Carrying advice over to the real run: what differs from the study, and the run in its own terms."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from isoflop.advice.build import GROUPS, Counts, Model, counted, model_of, study_shapes
from isoflop.advice.cost import Cost, cost_on
from isoflop.advice.question import Question
from isoflop.advice.target_config import TargetConfig, read_target_config
from isoflop.advice.tradeoffs import Choice
from isoflop.config.data import DataConfig
from isoflop.config.fields import from_plain, to_plain
from isoflop.config.recipe import RecipeConfig
from isoflop.counts import format_count, format_flops
from isoflop.data.pipeline import make_manifests
from isoflop.data.tokenizer import GPT2_VOCAB_SIZE, offline_vocab_size
from isoflop.errors import UserError
from isoflop.laws.cost import Cluster
from isoflop.laws.law import Law, counting_text
from isoflop.planning.ladder import family, neighbours
from isoflop.planning.shapes import Shape, transformers_config
from isoflop.study.provenance import Provenance

_PROPORTIONS = ("aspect_ratio", "mlp_ratio", "head_dim", "experts", "top_k")
_CARRIES = "The sizes carry over roughly; the loss does not."
_UNRECORDED = (
    "This law is not from a study, so its data, tokenizer, context, architecture and schedule are not recorded. "
    "Take them all to differ from the target's. The tokens are left as the law counts them."
)
_BUDGET_STEPS = 3
_SCHEDULE = ("schedule", "cooldown", "warmup_tokens")


@dataclass(frozen=True)
class Difference:
    what: str
    """One of data, tokenizer, context, architecture, schedule, recipe and counting."""
    study: str
    target: str


@dataclass(frozen=True)
class Target:
    """The target's shape at the advised size, trained on the advised amount of text. It is approximate."""

    differences: tuple[Difference, ...]
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocab_size: int
    seq_len: int
    params: int
    params_total: int
    params_non_embedding: int
    bytes_per_token: float | None
    tokens: float | None
    """The length in the target's own tokens, or None if its bytes per token could not be measured."""
    flops: float | None
    """The training compute, including attention."""
    attention_share: float
    cost: Cost | None
    model: Model | None
    """The run that `--export` writes."""
    approximate: bool = True


@dataclass(frozen=True)
class _Sized:
    """One size of the target's family, counted as it is built. `shape` is the nearest that isoflop itself trains."""

    shape: Shape
    heads: int
    kv_heads: int
    attention_flops: int
    """The FLOPs of attention for one token."""
    mlp_width: int
    params_total: int
    params_non_embedding: int
    model_config: Mapping[str, Any]

    @property
    def params(self) -> int:
        return self.params_non_embedding + self.shape.params_head


def resolve_target(
    law: Law,
    question: Question,
    run_for: Callable[[Question], Choice],
    target: str | os.PathLike[str] | Sequence[str],
    cluster: Cluster,
    bytes_per_token: float | None,
    is_time: bool,
) -> tuple[Question, Target, list[str]]:
    """The question that is left for the law, the target, and what to warn of.

    Where the budget `is_time` or money, it must pay for the target's attention and vocabulary too.
    """
    spec = read_target_config(law.study, target)
    config, notes = spec.config, list(spec.notes)
    per_token: float | None = 1.0  # the target's tokens for one of the law's
    if law.study:
        bytes_per_token = bytes_per_token or _bytes_per_token(law.study, config.data, Path(config.cache_dir), notes)
        per_token = bytes_per_token and law.study.data.bytes_per_token / bytes_per_token
    else:
        notes.insert(0, f"{_UNRECORDED} {_CARRIES}")
    if (vocab_size := offline_vocab_size(config.data, Path(config.cache_dir))) is None:
        vocab_size = GPT2_VOCAB_SIZE
        notes.append(f"The target's vocabulary is taken as {vocab_size:,}. Add --target data.vocab_size=N.")
    run, budget = run_for(question), question.flops
    sized, about_size = _matching(law, question, run.params, spec, vocab_size)
    tokens = per_token and per_token * run.tokens
    if is_time and budget and per_token:
        for _ in range(_BUDGET_STEPS):
            overhead = per_token * (6 * sized.params + sized.attention_flops) / (6 * run.params)
            question = replace(question, flops=budget / overhead)
            run = run_for(question)
            sized, about_size = _matching(law, question, run.params, spec, vocab_size)
        # The last size differs a little from the one before it, and the tokens make up for that.
        tokens = overhead * 6 * run.params * run.tokens / (6 * sized.params + sized.attention_flops)
        notes.append(
            f"The budget buys {format_flops(budget)} FLOPs of the target run, with its own attention, vocabulary and "
            f"tokens. That is {format_flops(budget / overhead)} as the law counts them."
        )
    shape, per_target_token = sized.shape, 6 * sized.params + sized.attention_flops
    flops = tokens and tokens * per_target_token
    differences = tuple(_differences(law, spec, sized))
    differing = [difference.what for difference in differences if difference.what != "counting"]
    if differing and law.study:
        notes.insert(0, f"The target differs from the study in: {', '.join(differing)}. {_CARRIES}")
    model = None
    if tokens and per_token:
        corpus: float | None = law.study.data.corpus_tokens if law.study and "data" not in differing else None
        unique, corpus = (count and count * per_token for count in (question.unique_tokens, corpus))
        model = _model(law.name, spec, sized, tokens, unique, corpus)
    held = sized.params_total
    carried = Target(
        differences=differences,
        layers=shape.layers,
        width=shape.width,
        heads=sized.heads,
        kv_heads=sized.kv_heads,
        mlp_width=sized.mlp_width,
        vocab_size=vocab_size,
        seq_len=shape.seq_len,
        params=sized.params,
        params_total=sized.params_total,
        params_non_embedding=sized.params_non_embedding,
        bytes_per_token=bytes_per_token,
        tokens=tokens,
        flops=flops,
        attention_share=sized.attention_flops / per_target_token,
        cost=cost_on(cluster, flops, sized.params if shape.experts else held, tokens, held, attention=True)
        if flops
        else None,
        model=None if isinstance(model, str) else model,
    )
    return question, carried, [*notes, *about_size, *([f"For the target: {model}"] if isinstance(model, str) else [])]


def _model(
    name: str, spec: TargetConfig, sized: _Sized, tokens: float, unique: float | None, corpus: float | None
) -> Model | str:
    sections = {key: to_plain(getattr(spec.config, key)) for key in (*GROUPS, "train")}
    model = model_of(f"{name}-target", sections, sized.shape, tokens, unique, corpus)
    if isinstance(model, str) or not spec.reference:
        return model
    return replace(
        model,
        **{key: getattr(sized, key) for key in ("params", "params_total", "params_non_embedding", "heads")},
        flops=6.0 * sized.params * model.tokens,
        model_config=sized.model_config,
        experiment=None,
    )


def _bytes_per_token(study: Provenance, data: DataConfig, cache_dir: Path, notes: list[str]) -> float | None:
    """Measure the target's bytes per token on its own text. A BPE has to be trained for that, once."""
    if study.data.config and data == from_plain(DataConfig, study.data.config):
        return float(study.data.bytes_per_token)
    try:
        return make_manifests([data], cache_dir)[0].bytes_per_token
    except UserError as error:
        notes.append(f"The target's tokens are unknown; give --bytes-per-token. Measuring it failed: {error}")
        return None


def _heads(shape: Shape, spec: TargetConfig) -> tuple[int, int]:
    """Choose query heads of the target's head size, and the key-value heads that come nearest to its grouping."""
    reference = spec.reference
    heads = shape.width * reference.num_attention_heads // reference.hidden_size if reference else shape.heads
    divisors = (number for number in range(1, heads + 1) if heads % number == 0)
    return heads, min(divisors, key=lambda number: abs(math.log(number * spec.heads_per_kv / heads)))


def _keeps_grouping(shape: Shape, spec: TargetConfig) -> bool:
    heads, kv_heads = _heads(shape, spec)
    return 1 / 2 < heads / kv_heads / min(spec.heads_per_kv, heads) < 2


def _sized(shape: Shape, spec: TargetConfig) -> _Sized:
    if (reference := spec.reference) is None:
        counts = shape.params_total, shape.params_non_embedding
        return _Sized(
            shape,
            shape.heads,
            shape.kv_heads,
            shape.flops_per_token - 6 * shape.params,
            shape.mlp_width,
            *counts,
            transformers_config(shape),
        )
    from isoflop.training import hf_config

    heads, kv_heads = _heads(shape, spec)
    config = hf_config.scaled(reference, shape.width, shape.layers, heads, kv_heads)
    config.vocab_size = shape.vocab_size
    try:
        counts = hf_config.counts(config, shape.top_k / shape.experts if shape.experts else 1)
    except ValueError as error:
        raise UserError(f"Cannot count the --target at {shape.label}: {error}") from None
    attention = hf_config.attention_flops(config, shape.seq_len)
    mlp_width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", shape.mlp_width)
    return _Sized(shape, heads, kv_heads, attention, mlp_width, *counts, config.to_diff_dict())


def _matching(
    law: Law, question: Question, params: float, spec: TargetConfig, vocab_size: int
) -> tuple[_Sized, list[str]]:
    """Find the target's size nearest to the advice. A study's N carries over without embeddings, which add little."""
    counting = law.counting
    if counting == "total" and spec.config.model.experts and not question.params:
        counting = "matmul"  # the law's compute pays for the active parameters
    if law.study:
        own = min(study_shapes(law.study, params), key=lambda shape: abs(math.log(counted(shape, counting) / params)))
        params, counting = params * own.params_non_embedding / counted(own, counting), "non-embedding"
    # Building a model takes time, so walk to the nearest size from where the family's own count puts it.
    model = spec.config.model
    near = (
        family(model, vocab_size)
        if spec.reference
        else neighbours(model, vocab_size, params, lambda shape: counted(shape, counting))
    )
    shapes = [shape for shape in near if _keeps_grouping(shape, spec)]
    built = functools.cache(lambda index: _sized(shapes[index], spec))

    def gap(counts: Counts) -> float:
        return abs(math.log(counted(counts, counting) / params))

    at = min(range(len(shapes)), key=lambda index: gap(shapes[index]))
    for step in (-1, 1):
        while 0 <= at + step < len(shapes) and gap(built(at + step)) < gap(built(at)):
            at += step
    if gap(nearest := built(at)) <= math.log(2):
        return nearest, []
    return nearest, [
        f"No shape of the target's family is near the advised size: the nearest has "
        f"{format_count(counted(nearest, counting))} parameters, not {format_count(params)}."
    ]


def _differences(law: Law, spec: TargetConfig, sized: _Sized) -> Iterator[Difference]:
    config = spec.config
    extras = {"heads_per_kv": spec.heads_per_kv, "tied_embedding": spec.tied}
    model = to_plain(config.model) | {"architecture": spec.model_type}
    ours = _facts(config.data, sized.shape.vocab_size, model, to_plain(config.recipe), extras)
    if study := law.study:
        data = from_plain(DataConfig, study.data.config) if study.data.config else None
        own = study_shapes(study, 1)[0]
        plain = {"heads_per_kv": own.heads_per_kv, "tied_embedding": own.tie_embeddings}
        recipe = to_plain(from_plain(RecipeConfig, study.recipe))  # an older fit.json lacks the newer keys
        theirs = _facts(data, study.data.vocab_size, study.model, recipe, plain)
        for what, facts in ours.items():
            keys = [key for key in facts | theirs[what] if facts.get(key) != theirs[what].get(key)]
            if keys:
                yield Difference(what, _described(theirs[what], keys, what), _described(facts, keys, what))
    else:
        for what, key in (("tokenizer", "vocab_size"), ("context", "seq_len"), ("architecture", "architecture")):
            yield Difference(what, "not recorded", _described(ours[what], [key], what))
    counts = (
        f"{format_count(sized.params_total)} in all, {format_count(sized.params)} without the input embedding, "
        f"{format_count(sized.params_non_embedding)} without any embedding"
    )
    yield Difference("counting", counting_text(law.counting), counts)


def _facts(
    data: DataConfig | None,
    vocab_size: int,
    model: Mapping[str, Any],
    recipe: Mapping[str, Any],
    extras: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    sources = data.mix() if data else {}
    return {
        "data": {name: to_plain(replace(source, tokenizer=None), defaults=False) for name, source in sources.items()},
        "tokenizer": {"tokenizer": data and data.tokenizer, "vocab_size": vocab_size},
        "context": {"seq_len": model["seq_len"]},
        "architecture": {key: model[key] for key in ("architecture", *_PROPORTIONS)} | dict(extras),
        "schedule": {key: recipe[key] for key in _SCHEDULE},
        "recipe": {key: value for key, value in recipe.items() if key not in ("name", *_SCHEDULE)},
    }


def _described(facts: Mapping[str, Any], keys: Sequence[str], heading: str) -> str:
    parts = (f"{'' if key == heading else key} {_shown(facts[key])}".lstrip() for key in keys if key in facts)
    return ", ".join(parts) or "without it"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key} {_shown(item)}" for key, item in value.items() if item) + ")"
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
