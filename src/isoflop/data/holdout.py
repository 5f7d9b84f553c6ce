"""Chooses held-out documents, and the excerpts of them that are scored."""

from dataclasses import dataclass

import numpy as np
import xxhash

from isoflop.data.readers.documents import character_start
from isoflop.data.shards import Corpus

MIN_DOCUMENTS = 64
"""A set is drawn from at least this many documents, if its source can spare them."""
MIN_EXCERPT_BYTES = 256


@dataclass(frozen=True)
class HeldOutText:
    excerpts: list[bytes]
    """The excerpts are what a run is scored on."""
    documents: list[bytes]
    """The whole documents behind the excerpts are kept out of training."""

    def texts(self) -> list[bytes]:
        return [*self.excerpts, *self.documents]

    @staticmethod
    def from_texts(texts: list[bytes]) -> "HeldOutText":
        return HeldOutText(texts[: len(texts) // 2], texts[len(texts) // 2 :])


def _choose(corpus: Corpus, size: int, max_share: float) -> list[bytes]:
    """Choose distinct documents from the first shards, taking at most `max_share` of any shard's distinct text."""
    cap = max(MIN_EXCERPT_BYTES, size // MIN_DOCUMENTS)
    chosen: dict[bytes, None] = {}
    for shard in corpus.shards():
        spare = max_share * sum(map(len, shard.documents)) * (corpus.distinct_share if max_share < 1 else 1)
        # A document that would use up much of the allowance is the last resort.
        large = spare if max_share == 1 else spare / 16
        for document in sorted(shard.documents, key=lambda document: len(document) > large):
            if len(document) <= spare and document not in chosen:
                chosen[document] = None
                spare -= len(document)
                size -= min(cap, len(document))
                if size <= 0:
                    return list(chosen)
    return list(chosen) or [min(corpus.shard(0).documents, key=len)]


def _excerpts(documents: list[bytes], size: int) -> list[bytes]:
    """Cut the longest documents to one length, the greatest that keeps the total within `size`."""
    lengths = np.sort([len(document) for document in documents])
    shorter = np.cumsum(lengths) - lengths
    cap = max(4, int(np.max((size - shorter) // np.arange(len(lengths), 0, -1))))
    excerpts = []
    for document in documents:
        # From anywhere in it, or the set would be all titles and licence headers.
        start = xxhash.xxh3_64_intdigest(document) % max(1, len(document) - cap + 1)
        start = character_start(document, start)
        excerpts.append(document[start : character_start(document, start + cap)])
    return excerpts


def draw(corpora: list[tuple[Corpus, float]], size: int, max_share: float) -> HeldOutText:
    """Draw about `size` bytes, in proportion to the sources' weights. A source with too little shrinks them all."""
    drawn = [(corpus, weight, _choose(corpus, round(size * weight), max_share)) for corpus, weight in corpora]
    fair = min(size, *(sum(map(len, documents)) / weight for _, weight, documents in drawn))
    excerpts, whole = [], []
    for corpus, weight, documents in drawn:
        if fair < size and len(drawn) > 1:
            documents = _choose(corpus, round(fair * weight), max_share)
        excerpts += _excerpts(documents, round(fair * weight))
        whole += documents
    return HeldOutText(excerpts, whole)
