"""Makes the data configs of a multirun comparable."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from isoflop.config.data import DataConfig, Source

T = TypeVar("T")


def _union(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Keep each distinct value once, under its first name, which is numbered if another value has taken it."""
    union: dict[str, T] = {}
    for name, value in named:
        if value not in union.values():
            names = (f"{name}-{number}" if number > 1 else name for number in count(1))
            union[next(free for free in names if free not in union)] = value
    return union


def _tokenizer_mix(configs: Sequence[DataConfig]) -> dict[str, Source]:
    """Every distinct mix counts equally, so that the tokenizer favours none."""
    mixes = _union((config.name, config.tokenizer_mix()) for config in configs).values()
    parts = [(name, replace(source, weight=1), source.weight) for mix in mixes for name, source in mix.items()]
    return {
        name: replace(source, weight=sum(weight for _, other, weight in parts if other == source))
        for name, source in _union((name, source) for name, source, _ in parts).items()
    }


def share(configs: Sequence[DataConfig]) -> list[DataConfig]:
    """Give the configs the union of their held-out sets, in one order, and the first one's tokenizer.

    Where one corpus appears with several tokenizers, they are what is being compared, and each config keeps its own.
    Token files cannot change theirs, so they keep it too, and text takes that of the first of them.
    """
    if all(config == configs[0] for config in configs):
        return list(configs)
    held_out = _union(item for config in configs for item in config.held_out_sets().items())
    compares_tokenizers = any(
        a.mix() == b.mix() and (a.tokenizer, a.vocab_size) != (b.tokenizer, b.vocab_size)
        for a in configs
        for b in configs
    )
    fixed = [config for config in configs if any(source.tokens for source in config.mix().values())]
    sample = _tokenizer_mix([config for config in configs if config not in fixed])
    models = [config if compares_tokenizers or config in fixed else (fixed or configs)[0] for config in configs]
    return [
        replace(
            config, held_out=held_out, tokenizer=model.tokenizer, vocab_size=model.vocab_size, tokenizer_sources=sample
        )
        for config, model in zip(configs, models, strict=True)
    ]
