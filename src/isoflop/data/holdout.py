"""Chooses held-out documents, and the excerpts of them that are scored."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import xxhash

from isoflop.data.readers.documents import character_start
from isoflop.data.shards import Corpus
from isoflop.data.token_files.corpus import Document, TokenCorpus
from isoflop.data.token_files.formats import Ids
from isoflop.errors import UserError

D = TypeVar("D", bytes, Document)

MIN_DOCUMENTS = 64
"""A set is drawn from at least this many documents, if its source can spare them."""
MIN_EXCERPT_BYTES = 256


@dataclass(frozen=True)
class HeldOutText:
    excerpts: list[bytes]
    """The excerpts are what a run is scored on."""
    documents: list[bytes]
    """The whole documents behind the excerpts are kept out of training."""
    origins: dict[int, tuple[Document, Ids]] = field(default_factory=dict)
    """Each document that was decoded from a token file, and the ids of its excerpt, by its index."""

    def texts(self) -> list[bytes]:
        return [*self.excerpts, *self.documents]

    @staticmethod
    def from_texts(texts: list[bytes]) -> "HeldOutText":
        return HeldOutText(texts[: len(texts) // 2], texts[len(texts) // 2 :])


def _choose(shards: Iterable[list[D]], distinct_share: float, size: int, max_share: float) -> list[D]:
    """Choose distinct documents from the first shards, taking at most `max_share` of any shard's distinct text."""
    cap = max(MIN_EXCERPT_BYTES, size // MIN_DOCUMENTS)
    chosen: dict[D, None] = {}
    shortest: list[D] = []
    for documents in shards:
        shortest = shortest or sorted(documents, key=len)[:1]
        spare = max_share * sum(map(len, documents)) * distinct_share
        # A document that would use up much of the allowance is the last resort.
        large = spare if max_share == 1 else spare / 16
        for document in sorted(documents, key=lambda document: len(document) > large):
            if len(document) <= spare and document not in chosen:
                # A copy lets go of the block that the document was read with.
                chosen[replace(document, ids=document.ids.copy()) if isinstance(document, Document) else document] = (
                    None
                )
                spare -= len(document)
                size -= min(cap, len(document))
                if size <= 0:
                    return list(chosen)
    return list(chosen) or shortest


def _documents(corpus: Corpus | TokenCorpus, size: int, max_share: float) -> Sequence[bytes] | Sequence[Document]:
    share = corpus.distinct_share if max_share < 1 else 1
    if isinstance(corpus, Corpus):
        return _choose((shard.documents for shard in corpus.shards()), share, size, max_share)
    if chosen := _choose(corpus.shuffled_documents(), share, size, max_share):
        return chosen
    raise UserError(f"The token files of {corpus.name} hold nothing but end tokens. Name some that hold text.")


def _excerpt_bytes(documents: Sequence[Sized], size: int) -> int:
    """Find the greatest length to cut the longest documents to that keeps the total within `size`."""
    lengths = np.sort([len(document) for document in documents])
    shorter = np.cumsum(lengths) - lengths
    return max(4, int(np.max((size - shorter) // np.arange(len(lengths), 0, -1))))


def _excerpt(document: bytes, size: int) -> bytes:
    """Cut from anywhere in a document, or the set would be all titles and licence headers."""
    start = character_start(document, xxhash.xxh3_64_intdigest(document) % max(1, len(document) - size + 1))
    return document[start : character_start(document, start + size)]


def draw(corpora: Sequence[tuple[Corpus | TokenCorpus, float]], size: int, max_share: float) -> HeldOutText:
    """Draw about `size` bytes, in proportion to the sources' weights. A source with too little shrinks them all."""
    drawn = [(corpus, weight, _documents(corpus, round(size * weight), max_share)) for corpus, weight in corpora]
    fair = min(size, *(sum(map(len, documents)) / weight for _, weight, documents in drawn))
    text = HeldOutText([], [])
    for corpus, weight, documents in drawn:
        if fair < size and len(drawn) > 1:
            documents = _documents(corpus, round(fair * weight), max_share)
        cap = _excerpt_bytes(documents, round(fair * weight))
        for document in documents:
            if isinstance(document, Document):
                text.origins[len(text.documents)] = document, (ids := document.excerpt(cap))
                whole = document.corpus.decode(document.ids)
                excerpt = whole if ids is document.ids else document.corpus.decode(ids)
            else:
                excerpt, whole = _excerpt(document, cap), document
            text.excerpts.append(excerpt)
            text.documents.append(whole)
    return text
