"""Reads a data set through many cursors at once, each at a pace that makes any prefix a fair sample of the whole."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import groupby

import xxhash

from isoflop.data.readers.tabular import Block

Positioned = tuple[float, bytes]
"""A document comes with its position: the share of its cursor's bytes that precedes it."""


@dataclass(frozen=True)
class Piece:
    """One of `parts` equal parts of a file."""

    file: int
    part: int
    parts: int
    size: float


def shuffled(count: int, salt: int) -> list[int]:
    return sorted(range(count), key=lambda index: xxhash.xxh3_64_intdigest(b"%d" % index, seed=salt))


def assign_cursors(sizes: Sequence[int], count: int, can_split: bool) -> list[list[Piece]]:
    """Deal every file, whole or in parts, to about `count` cursors.

    A cursor takes one part at a time, so it gets parts that are likely to be alike: of one size, and neighbours.
    """
    total = sum(sizes)
    counts = [math.ceil(count * size / total) if can_split and size else int(size > 0) for size in sizes]
    pieces = [
        Piece(file, part, parts, sizes[file] / parts) for file, parts in enumerate(counts) for part in range(parts)
    ]

    def size_class(piece: Piece) -> int:
        return int(piece.size).bit_length()

    planned = []
    for _, group in groupby(sorted(pieces, key=size_class), key=size_class):
        alike = list(group)
        # Many small files may be several kinds of text, though they are little of it.
        share = max(sum(piece.size for piece in alike) / total, len(alike) / len(pieces) / 2)
        cursors = min(len(alike), math.ceil(count * share))
        for cursor in range(cursors):
            own = alike[len(alike) * cursor // cursors : len(alike) * (cursor + 1) // cursors]
            planned.append([own[index] for index in shuffled(len(own), cursor)])
    return planned


def _positioned(cursor: list[Piece], read: Callable[[Piece], Iterable[Block]]) -> Iterator[list[Positioned]]:
    total, earlier = sum(piece.size for piece in cursor), 0.0
    for piece in cursor:
        before = 0.0
        # The position in a file moves in steps, and one step may give several blocks.
        for done, step in groupby(read(piece), key=lambda block: block[1]):
            if documents := [document for some, _ in step for document in some]:
                each = (done - before) / len(documents)
                yield [
                    ((earlier + piece.size * (before + each * (place + 0.5))) / total, document)
                    for place, document in enumerate(documents)
                ]
                before = done
        earlier += piece.size


def _prefetch(blocks: Iterator[list[Positioned]], pool: Executor) -> Iterator[Positioned]:
    """Read one block ahead in `pool`, starting now."""
    coming: Future[list[Positioned]] = pool.submit(next, blocks, [])

    def documents() -> Iterator[Positioned]:
        nonlocal coming
        while block := coming.result():
            coming = pool.submit(next, blocks, [])
            yield from block

    return documents()


def interleave(cursors: list[list[Piece]], read: Callable[[Piece], Iterable[Block]], pool: Executor) -> Iterator[bytes]:
    """Merge the cursors' documents, always from the one that is least far through, so that all end together."""
    streams = [_prefetch(_positioned(cursor, read), pool) for cursor in cursors]
    return (document for _, document in heapq.merge(*streams))
