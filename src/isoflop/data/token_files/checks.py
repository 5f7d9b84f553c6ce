"""Checks that token files were made by the tokenizer that the config names."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from isoflop.data.token_files.formats import Ids
from isoflop.data.token_files.listing import say_once
from isoflop.errors import UserError

MAX_CHANGED_SHARE = 0.05
"""A tokenizer gives its own ids back, but for the ends of a sample. scripts/bench/token_formats.py measures others."""
MIN_EVIDENCE = 1000
"""With fewer tokens of text than this, the ends of the samples could decide."""


def check_id(path: str, token: int, vocab_size: int) -> None:
    if not 0 <= token < vocab_size:
        raise UserError(
            f"{path} holds the id {token:,}, but the vocabulary has {vocab_size:,} tokens. Set data.tokenizer to the "
            "tokenizer that made the file, and check data.dtype. If ids were added to it, raise data.vocab_size. "
            "Otherwise the file is damaged: replace it or leave it out."
        )


def changed_share(tokenizer: Tokenizer, samples: Sequence[Ids]) -> float:
    """Decode the samples and encode them again, and return the share of their ids that do not come back."""
    texts = tokenizer.decode_batch([sample.tolist() for sample in samples], skip_special_tokens=False)
    changed = 0
    for sample, again in zip(samples, tokenizer.encode_batch_fast(texts, add_special_tokens=False), strict=True):
        changed += (Counter(sample[1:-1].tolist()) - Counter(again.ids)).total()
    return changed / sum(map(len, samples))


def check_tokenizer(tokenizer: Tokenizer, name: str, samples: Sequence[Ids], where: str) -> None:
    """Refuse a tokenizer that would have split the samples' text in another way."""
    # A run of one id is padding or a hole in the file, and says nothing of the tokenizer.
    samples = [sample for sample in samples if np.bincount(sample).max() <= len(sample) / 2]
    if sum(map(len, samples)) < MIN_EVIDENCE or (share := changed_share(tokenizer, samples)) <= MAX_CHANGED_SHARE:
        return
    counts = np.sort(np.unique(np.concatenate(samples), return_counts=True)[1])
    if counts[-len(counts) // 10 :].sum() < counts.sum() / 3:  # in any language, a few tokens are much of the text
        say_once(f"Warning: the ids in {where} look random, so the tokenizer cannot be checked against them.")
        return
    raise UserError(
        f"The tokenizer {name} did not make {where}: {share:.0%} of the ids change when they are decoded and encoded "
        f"again, and they read as {tokenizer.decode(samples[0][:16].tolist())!r}. Set data.tokenizer to the one that "
        "did. If it is right, as with BPE dropout, add data.check_tokenizer=false."
    )
