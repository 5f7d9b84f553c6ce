"""Finds repeated text by its shingles: hashed runs of letters, ignoring case, accents, spacing and punctuation."""

import functools
from collections.abc import Callable
from unicodedata import ucd_3_2_0 as unicode  # the one version that every Python has

import numpy as np
import xxhash
from numpy.typing import NDArray

from isoflop.data.readers.documents import BATCH_BYTES

Hashes = NDArray[np.uint64]
Indices = NDArray[np.intp]

WORD = 8
"""Letters are hashed this many at a time, as one 64-bit number."""
ODD = np.uint64(0x9E3779B97F4A7C15)

REPEAT_LENGTH = 64
"""A repeat is a run of this many letters that came before."""
ANCHOR_SPACING = 32
SKETCH_SIZE = 2**16
IGNORED_REPEAT_SHARE = 0.05
"""Any real corpus has some repeats. Up to this share they are not counted."""

_ASCII = bytes(ord(chr(code).lower()) if code < 128 and chr(code).isalnum() else 0 for code in range(256))
_NOT_LETTERS = bytes(code for code in range(256) if not _ASCII[code])
_EMOJI = slice(0x1F000, 0x1FB00)


def _fold_character(character: str) -> int:
    parts = unicode.normalize("NFKD", character)
    base = parts[0] if all(unicode.category(mark)[0] == "M" for mark in parts[1:]) else character
    if (category := unicode.category(base))[0] not in "LN" and category != "Cn":
        return 0
    code = ord(base.upper().lower()[0])
    return code if code < 128 else 128 + code % 127


@functools.cache
def _fold_table() -> NDArray[np.uint8]:
    """Letters beyond ASCII share 127 values, which is plenty to tell runs of them apart."""
    table = (128 + np.arange(0x110000) % 127).astype(np.uint8)
    table[:0x10000] = [_fold_character(chr(code)) for code in range(0x10000)]
    table[_EMOJI] = 0
    return table


def _fold(document: bytes) -> bytes:
    """Map each character to one byte, which is zero unless it is a letter or a digit."""
    if document.isascii():
        return document.translate(_ASCII)
    return _fold_table().take(np.frombuffer(document.decode().encode("utf-32-le"), "<u4")).tobytes()


def normalize(document: bytes) -> bytes:
    """Reduce a document to one byte for each letter or digit. No byte is under 48, so lower ones can be padding."""
    if document.isascii():
        return document.translate(_ASCII, _NOT_LETTERS)
    return _fold(document).translate(None, b"\0")


def extract_spans(document: bytes, spans: list[tuple[int, int]]) -> bytes:
    """Join the parts of the original document that these spans of its normalized form come from."""
    text = document.decode()
    places = np.flatnonzero(np.frombuffer(_fold(document) + b"$", np.uint8) != 0)
    return "".join(text[places[start] if start else 0 : places[stop]] for start, stop in spans).encode()


def _words(text: bytes) -> Hashes:
    """View the text as the 64-bit word that starts at each byte."""
    return np.ndarray(max(0, len(text) - WORD + 1), "<u8", text, strides=(1,))


def shingle_hashes(text: bytes, length: int, starts: Indices | range) -> Hashes:
    words = _words(text)
    hashes = np.zeros(len(starts), np.uint64)
    index = slice(starts.start, max(0, starts.stop), starts.step) if isinstance(starts, range) else starts
    for offset in range(0, length, WORD):
        hashes ^= words[offset:][index]
        hashes ^= hashes >> np.uint64(29)
        hashes *= ODD
    return hashes


class HashSet:
    """Sorted hashes, behind a bitmap of their top bits that spares most searches."""

    def __init__(self, hashes: Hashes) -> None:
        hashes.sort()
        self.sorted = hashes
        size = max(16, (2 * len(hashes)).bit_length())
        self._shift, self._bitmap = np.uint64(64 - size), np.zeros(2**size, np.uint8)
        for first in range(0, len(hashes), BATCH_BYTES):
            np.bitwise_or.at(self._bitmap, *self._bits(hashes[first : first + BATCH_BYTES]))

    def _bits(self, hashes: Hashes) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        """Return each hash's byte of the bitmap, and its bit in that byte."""
        return (hashes >> self._shift).view(np.int64), np.left_shift(1, hashes.astype(np.uint8) >> 5)

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """Return the indices of the `hashes` that are in the set, and where each first comes in `sorted`."""
        slots, bits = self._bits(hashes)
        maybe = np.flatnonzero(self._bitmap.take(slots) & bits != 0)
        maybe = maybe[np.argsort(hashes[maybe])]  # searching in order is several times faster
        places = np.minimum(np.searchsorted(self.sorted, hashes[maybe]), len(self.sorted) - 1)
        found = np.flatnonzero(self.sorted[places] == hashes[maybe])
        found = found[np.argsort(maybe[found])]
        return maybe[found], places[found]


class DistinctCounter:
    """Counts distinct shingles in flat memory, from the smallest of their hashes (Bar-Yossef et al., 2002).

    Shingles start where the text itself says so, and so are the same in every copy, wherever that was cut.
    """

    def __init__(self, normalize: Callable[[bytes], bytes] = normalize) -> None:
        self._normalize = normalize
        self._smallest, self._total = np.empty(0, np.uint64), 0
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0

    def add(self, documents: list[bytes]) -> None:
        self._waiting += documents
        self._waiting_bytes += sum(map(len, documents))
        if self._waiting_bytes >= BATCH_BYTES:
            self._count()

    def _count(self) -> None:
        normalized = list(map(self._normalize, self._waiting))
        self._waiting, self._waiting_bytes = [], 0
        long = [text for text in normalized if len(text) >= REPEAT_LENGTH + ANCHOR_SPACING]
        whole = [xxhash.xxh3_64_intdigest(text) for text in normalized if len(text) < REPEAT_LENGTH + ANCHOR_SPACING]
        text, ends = b"".join(long), np.cumsum([len(text) for text in long], dtype=np.intp)
        starts = np.flatnonzero(_words(text) * ODD < np.uint64(2**64 // ANCHOR_SPACING))
        starts = starts[starts + REPEAT_LENGTH <= ends[np.searchsorted(ends, starts, side="right")]]
        hashes = np.concatenate([shingle_hashes(text, REPEAT_LENGTH, starts), np.array(whole, np.uint64)])
        self._total += len(hashes)
        if len(self._smallest) == SKETCH_SIZE:
            hashes = hashes[hashes < self._smallest[-1]]
        merged = np.sort(np.concatenate([self._smallest, np.sort(hashes)]), kind="stable")
        self._smallest = np.delete(merged, np.flatnonzero(merged[1:] == merged[:-1]))[:SKETCH_SIZE]

    def distinct_share(self) -> float:
        self._count()
        distinct: float = len(self._smallest)
        if distinct == SKETCH_SIZE:
            distinct *= 2**64 / int(self._smallest[-1])
        return distinct / self._total if distinct < (1 - IGNORED_REPEAT_SHARE) * self._total else 1.0
