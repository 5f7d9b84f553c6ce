"""Removes held-out text from training text, however it has been cut, wrapped, spaced or capitalised."""

from collections.abc import Callable, Iterable
from itertools import groupby

import numpy as np

from isoflop.data.readers.documents import batch_by_bytes
from isoflop.data.shingles import WORD, HashSet, Indices, extract_spans, normalize, shingle_hashes

SHINGLE = 40
"""A shingle is this many letters, or about nine words of English."""
COMMON_PHRASE_COPIES = 4
MAX_COMMON_PHRASE = 200
"""A phrase that the held-out text itself has again and again, such as a story's usual first line, is the language and
not a leak. A model that never saw it would be scored on a surprise that the corpus does not hold."""
CHANCE_SHINGLES = 2
"""A common phrase may match this many more shingles by chance, where they overlap the letters beside it."""


class LeakFilter:
    """Cuts out every run of SHINGLE + WORD - 1 letters that a document shares with the held-out text.

    All of the held-out text's shingles are indexed, so only one in WORD of the training text's need be looked up.
    """

    def __init__(self, held_out: Iterable[bytes], normalize: Callable[[bytes], bytes] = normalize) -> None:
        normalized = dict.fromkeys(map(normalize, held_out))
        self._short = {text for text in normalized if len(text) < MAX_COMMON_PHRASE + 2 * WORD}
        # Training text is padded with another byte, so no shingle that spans two documents can match.
        texts = [b"\1".join(batch) for batch in batch_by_bytes(normalized)]
        starts = [range(len(text) - SHINGLE + 1) for text in texts]
        hashes, at = np.empty(sum(map(len, starts)), np.uint64), 0
        for text, some in zip(texts, starts, strict=True):
            hashes[at : (at := at + len(some))] = shingle_hashes(text, SHINGLE, some)
        self._shingles = HashSet(hashes)

    def _extend(self, text: bytes, starts: Indices, direction: int) -> Indices:
        """Move each of `starts` in `direction` for as long as the shingles that were not looked up still match."""
        near = (starts[:, None] + direction * np.arange(1, WORD)).ravel()
        matches = np.zeros(len(near), bool)
        matches[self._shingles.find(shingle_hashes(text, SHINGLE, near))[0]] = True
        steps: Indices = matches.reshape(-1, WORD - 1).cumprod(axis=1).sum(axis=1)
        return starts + direction * steps

    def _find_leaks(self, text: bytes) -> tuple[Indices, Indices]:
        """Return where each leak starts and stops. The text must have WORD spare bytes at each end."""
        known = self._shingles.sorted
        found, places = self._shingles.find(shingle_hashes(text, SHINGLE, range(0, len(text) - SHINGLE + 1, WORD)))
        if not len(hits := found * WORD):
            return hits, hits
        further = places + COMMON_PHRASE_COPIES - 1
        is_common = (further < len(known)) & (known.take(further, mode="clip") == known[places])
        firsts = np.flatnonzero(np.diff(hits, prepend=-2 * SHINGLE) > SHINGLE)
        starts, lasts = hits[firsts], np.maximum.reduceat(hits, firsts)
        is_leak = (
            ~np.logical_or.reduceat(is_common, firsts)
            | (np.add.reduceat(~is_common, firsts) > CHANCE_SHINGLES)
            | (lasts + SHINGLE - starts >= MAX_COMMON_PHRASE)
        )
        return self._extend(text, starts[is_leak], -1), self._extend(text, lasts[is_leak], 1) + SHINGLE

    def remainders(self, normalized: list[bytes]) -> dict[int, list[tuple[int, int]]]:
        """Map the index of each normalized document that has a leak to the spans of it that stay."""
        # Each starts at a whole word, so what is found in it does not depend on the others.
        padded = [text + bytes(WORD - len(text) % WORD) for text in normalized]
        starts, stops = self._find_leaks(b"".join([bytes(WORD), *padded, bytes(WORD)]))
        offsets = np.cumsum([WORD, *map(len, padded)])
        owners = np.searchsorted(offsets, starts, side="right") - 1
        runs = np.column_stack([owners, starts - offsets[owners], stops - offsets[owners]]).tolist()
        kept = {}
        for owner, own in groupby(runs, key=lambda run: run[0]):
            edges = [0, *(edge for run in own for edge in run[1:]), len(normalized[owner])]
            kept[owner] = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a >= SHINGLE]
        return kept | {owner: [] for owner, text in enumerate(normalized) if text in self._short}

    def _clean(self, documents: list[bytes]) -> list[bytes]:
        kept = list(documents)
        for owner, spans in self.remainders(list(map(normalize, documents))).items():
            kept[owner] = extract_spans(documents[owner], spans) if spans else b""
        return list(filter(None, kept))

    def __call__(self, documents: list[bytes]) -> list[bytes]:
        """Return the documents with their leaks cut out, and without any remainder shorter than a shingle."""
        return [document for batch in batch_by_bytes(documents) for document in self._clean(batch)]
