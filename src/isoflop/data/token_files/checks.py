"""Checks that token files were made by the tokenizer that the config names."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from isoflop.data.token_files.formats import Ids
from isoflop.data.token_files.listing import say_once
from isoflop.errors import UserError

MAX_CHANGED_SHARE = 0.01
"""A tokenizer gives all its own ids back. scripts/bench/token_formats.py measures how many of another's change."""
MIN_EVIDENCE = 1000
"""With fewer tokens of text than this, a few odd ones could decide."""
MARGIN = 3
"""This many ids at each end of a stretch may change for the cut alone, or for a space that is put before a document."""


def check_id(path: str, token: int, vocab_size: int) -> None:
    if not 0 <= token < vocab_size:
        raise UserError(
            f"{path} holds the id {token:,}, but the vocabulary has {vocab_size:,} tokens. Set data.tokenizer to the "
            "tokenizer that made the file, and check data.dtype. If ids were added to it, raise data.vocab_size. "
            "Otherwise the file is damaged: replace it or leave it out."
        )


def changed_share(tokenizer: Tokenizer, samples: Sequence[Ids]) -> float:
    """Decode the samples and encode them again, and return the share of their ids that do not come back."""
    added = list(tokenizer.get_added_tokens_decoder())
    parts = (part for sample in samples for part in np.split(sample, np.flatnonzero(np.isin(sample, added))))
    stretches = [part.tolist() for part in parts if len(part) > 2 * MARGIN]
    encodings = tokenizer.encode_batch_fast(tokenizer.decode_batch(stretches), add_special_tokens=False)
    inner = [Counter(stretch[MARGIN:-MARGIN]) for stretch in stretches]
    changed = sum((own - Counter(again.ids)).total() for own, again in zip(inner, encodings, strict=True))
    return changed / max(1, sum(own.total() for own in inner))


def _is_random(ids: Ids) -> bool:
    """Recognise made-up ids. In a language, pairs of neighbours recur more often than pairs of distant tokens."""
    near, far = (len(np.unique(ids.astype(np.int64) << 32 | np.roll(ids, gap))) for gap in (1, len(ids) // 3))
    return near > 0.97 * far


def check_tokenizer(tokenizer: Tokenizer, name: str, samples: Sequence[Ids], where: str) -> None:
    """Refuse a tokenizer that would have split the samples' text in another way."""
    # A run of one id is padding or a hole in the file, and says nothing of the tokenizer.
    samples = [sample for sample in samples if np.bincount(sample).max() <= len(sample) / 2]
    if sum(map(len, samples)) < MIN_EVIDENCE or (share := changed_share(tokenizer, samples)) <= MAX_CHANGED_SHARE:
        return
    if _is_random(np.concatenate(samples)):
        say_once(f"Warning: the ids in {where} look random, so the tokenizer cannot be checked against them.")
        return
    raise UserError(
        f"The tokenizer {name} did not make {where}: {share:.0%} of the ids change when they are decoded and encoded "
        f"again, and they read as {tokenizer.decode(samples[0][:16].tolist())!r}. Set data.tokenizer to the one that "
        "did. If it is right, as with BPE dropout, add data.check_tokenizer=false."
    )
