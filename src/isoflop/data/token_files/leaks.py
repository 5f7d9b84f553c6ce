"""Finds held-out text in token ids by the rules that hold for text, without the cost of decoding them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from isoflop.data.decontamination import LeakFilter
from isoflop.data.shingles import Indices, normalize
from isoflop.data.token_files.formats import Ids


@dataclass(frozen=True)
class Spelling:
    texts: list[bytes]
    """The letters of each document."""
    edges: list[int]
    """The token at which each document starts, and then the number of tokens."""
    places: Indices
    """The letter at which each token starts, and then the number of letters."""


class Letters:
    """A table of each token's letters and digits, as `normalize` gives them."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        texts = tokenizer.decode_batch([[token] for token in range(vocab_size)])
        # A token that holds part of a character stands for one letter of its own.
        spelled = [
            normalize(text.encode()) + (bytes([128 + token % 127]) if "\ufffd" in text else b"")
            for token, text in enumerate(texts)
        ]
        self._letters = np.frombuffer(b"".join(spelled), np.uint8)
        self._lengths = np.array(list(map(len, spelled)), np.intp)
        self._starts = np.cumsum(self._lengths) - self._lengths

    def of_documents(self, ids: Ids, end_token: int) -> Spelling:
        """Spell the documents in `ids`. Each starts with the end tokens that come before it."""
        lengths, places = self._lengths.take(ids), np.zeros(len(ids) + 1, np.intp)
        np.cumsum(lengths, out=places[1:])
        sources = np.repeat(self._starts.take(ids) - places[:-1], lengths)
        sources += np.arange(len(sources))
        text = self._letters.take(sources).tobytes()
        is_end = ids == end_token
        edges = [0, *(np.flatnonzero(is_end[1:] & ~is_end[:-1]) + 1).tolist(), len(ids)]
        return Spelling([text[start:stop] for start, stop in pairwise(places[edges].tolist())], edges, places)


class TokenFilter:
    """Leaves out the places that held-out documents were drawn from, and copies of their text anywhere else."""

    def __init__(self, letters: Letters, held_out: Iterable[bytes], drawn: Iterable[tuple[str, int, int]]) -> None:
        """Take each held-out document's letters, and the file's fingerprint and range of each that was `drawn`."""
        self._letters = letters
        self._leaks = LeakFilter(filter(None, held_out), normalize=bytes)
        ranges = defaultdict(list)
        for fingerprint, start, stop in drawn:
            ranges[fingerprint].append((start, stop))
        self._drawn = {fingerprint: np.array(own) for fingerprint, own in ranges.items()}

    def _without_copies(self, ids: Ids, end_token: int) -> NDArray[np.bool_]:
        kept, spelling = np.ones(len(ids), bool), self._letters.of_documents(ids, end_token)
        for document, spans in self._leaks.remainders(spelling.texts).items():
            first, stop = spelling.edges[document : document + 2]
            places = spelling.places[first : stop + 1] - spelling.places[first]
            kept[first:stop] = False
            kept[first] = bool(spans) and ids[first] == end_token
            for start, end in spans:
                # Only tokens that lie wholly in the span stay, with the punctuation after them.
                begin = max(places.searchsorted(start), places.searchsorted(start, "right") - 1) if start else 0
                kept[first + begin : first + places.searchsorted(end, "right") - 1] = True
        return kept

    def __call__(self, fingerprint: str, start: int, ids: Ids, end_token: int) -> list[tuple[int, int]]:
        """Return the ranges of `ids` that may be trained on. They were read from `start` of that file."""
        kept = self._without_copies(ids, end_token)
        if fingerprint in self._drawn:
            ranges = (self._drawn[fingerprint] - start).clip(0, len(ids))
            for first, stop in ranges[ranges[:, 0] < ranges[:, 1]].tolist():
                kept[first - bool(first and ids[first - 1] == end_token) : stop] = False
        edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))
