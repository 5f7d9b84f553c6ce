"""A source's documents, shuffled into numbered shards of text in the cache. Shards are written as they are needed.

Held-out sets, the tokenizer's sample and token chunks are all made from shards, so each of them is a fair sample of
the source, and needs neither the network nor the original files.
"""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
import zstandard

from isoflop.config.data import Source
from isoflop.data import format1
from isoflop.data.progress import progress
from isoflop.data.readers.documents import MAX_DOCUMENT_BYTES, PASSAGE_BYTES, batch_by_bytes, split_long
from isoflop.data.shingles import DistinctCounter
from isoflop.data.sources import hub, local
from isoflop.data.text_cache import SEPARATOR, read_texts, write_texts
from isoflop.errors import UserError
from isoflop.files import digest

SHARD_BYTES = 16_000_000
MIN_SHARDS_PER_PASS = 16
SPILL_BYTES = 32_000_000
KEY_LENGTH = 16


def _with_shuffle_key(document: bytes, place: int) -> bytes:
    """Prefix a key whose order is a shuffle. It is salted, so that copies of a document do not land side by side."""
    return xxhash.xxh3_64_hexdigest(document, seed=place).encode() + document


@dataclass(frozen=True)
class Shard:
    documents: list[bytes]
    is_last: bool


class Corpus(ABC):
    def __init__(self, name: str, source: Source, description: dict[str, Any], cache_dir: Path, format: int) -> None:
        self.name, self.source, self.description, self.cache_dir = name, source, description, cache_dir
        self.format, self.id = format, digest([format, SHARD_BYTES, description])
        self.folder = cache_dir / "text" / self.id

    @abstractmethod
    def text_bytes(self) -> int | None:
        """Return the size of the whole text, or None for a stream that has not been read to its end."""

    @abstractmethod
    def _distinct_share(self) -> float: ...

    @cached_property
    def distinct_share(self) -> float:
        """The share of the corpus's text that is left if every repeat counts once."""
        return 1.0 if self.format == 1 else self._distinct_share()

    @abstractmethod
    def shard_count(self) -> int | None:
        """Return the number of shards, or None for a stream that has not been read to its end."""

    @abstractmethod
    def _write_shards(self, indices: list[int]) -> None:
        """Write the shards with these indices, as far as the source has them."""

    def fetch(self, indices: list[int], verify: bool = False) -> None:
        """Write any of these shards that the cache lacks, and with `verify` any that is damaged."""
        shards = self.shard_count() or math.inf
        missing = [
            index for index in indices if self._is_missing(index) or (verify and not read_texts(self.path(index)))
        ]
        if missing and missing[0] < shards:
            self._write_shards([index for index in missing if index < shards])

    def close(self) -> None:  # noqa: B027
        """Close any open connection."""

    def path(self, index: int) -> Path:
        return self.folder / f"{index:06d}.zst"

    def shard(self, index: int) -> Shard:
        texts = read_texts(self.path(index))
        if texts is None:
            self._write_shards([index])
            texts = read_texts(self.path(index))
        if texts is None:
            raise UserError(f"{self.path(index)} could not be written. Check the disk, or set another cache_dir.")
        return Shard(texts[1:], is_last=texts[0] == b"last")

    def shards(self) -> Iterator[Shard]:
        for index in count():
            yield (shard := self.shard(index))
            if shard.is_last:
                return

    def _is_missing(self, index: int) -> bool:
        return not self.path(index).exists()

    def _write(self, index: int, keyed: list[bytes], is_last: bool) -> None:
        documents = [document[KEY_LENGTH:] for document in sorted(keyed)]
        write_texts(self.path(index), [b"last" if is_last else b"more", *documents])

    def _read_stat(self, name: str) -> int | None:
        texts = read_texts(self.folder / name)
        return int(texts[0]) if texts else None

    def _write_stat(self, name: str, value: int) -> None:
        write_texts(self.folder / name, [b"%d" % value])


class LocalCorpus(Corpus):
    """Every document goes to the shard that its hash picks, so the shuffle spans all files."""

    @cached_property
    def files(self) -> list[local.File]:
        files = local.list_files(self.source, self.cache_dir, self.format)
        if local.describe(self.source, files, self.format) != self.description:
            raise UserError(
                f"The corpus {self.name} ({local.location(self.source)}) is not the one that this study was made from, "
                "and the cache lacks tokens that the study needs. Bring back the same files or their cache_dir, "
                "or start a new study."
            )
        return files

    def _read_all(self, verb: str) -> Iterator[tuple[list[bytes], int]]:
        with progress(f"{verb} {self.name}", sum(file.size for file in self.files)) as advance:
            for documents, place, size in local.read_source(self.source, self.files, by_suffix=self.format == 1):
                yield documents, place
                advance(size)
        local.check_unchanged(self.files)

    def _measure(self, name: str) -> int:
        """Return the size `name`. The first call reads every line, so a broken one is found before any write."""
        if (known := self._read_stat(name)) is not None:
            return known
        total, counter = 0, DistinctCounter()
        for documents, _ in self._read_all("Checking"):
            total += sum(map(len, documents))
            counter.add(documents)
        if not total:
            raise local.empty_corpus(self.name, self.source)
        sizes = {"bytes": total, "distinct": round(total * counter.distinct_share())}
        for key, size in sizes.items():
            self._write_stat(key, size)
        return sizes[name]

    def text_bytes(self) -> int:
        return self._measure("bytes")

    def _distinct_share(self) -> float:
        return self._measure("distinct") / self.text_bytes()

    def shard_count(self) -> int:
        return math.ceil(self.text_bytes() / SHARD_BYTES)

    def _write_shards(self, indices: list[int]) -> None:
        shards = self.shard_count()
        # A pass reads every file, so it also writes the shards that are likely to be asked for next.
        stop = min(shards, max(indices[0] + MIN_SHARDS_PER_PASS, math.ceil(1.1 * indices[-1]) + 2))
        wanted = indices + [index for index in range(indices[-1] + 1, stop) if self._is_missing(index)]
        with tempfile.TemporaryFile(dir=self.folder) as spill:
            bounds = []
            for buckets in self._partition(shards, wanted):
                frames = (zstandard.compress(SEPARATOR.join([*bucket, b""]), 1) for bucket in buckets)
                bounds.append(np.cumsum([spill.tell(), *map(spill.write, frames)]))
            for slot, index in enumerate(wanted):
                keyed = []
                for offsets in bounds:
                    spill.seek(offsets[slot])
                    keyed += zstandard.decompress(spill.read(offsets[slot + 1] - offsets[slot])).split(SEPARATOR)[:-1]
                self._write(index, keyed, is_last=index == shards - 1)

    def _partition(self, shards: int, wanted: list[int]) -> Iterator[list[list[bytes]]]:
        """Yield the keyed documents of each wanted shard, a few megabytes at a time."""
        # In a small corpus no document may be so large a part that it cannot be held out.
        longest = min(MAX_DOCUMENT_BYTES, max(PASSAGE_BYTES, self.text_bytes() // 50))
        buckets: dict[int, list[bytes]] = {index: [] for index in wanted}
        held = 0
        for documents, first in self._read_all("Shuffling"):
            for place, whole in enumerate(documents, first):
                for document in split_long([whole], longest):
                    keyed = _with_shuffle_key(document, place)
                    if (bucket := buckets.get(int(keyed[:KEY_LENGTH], 16) % shards)) is not None:
                        bucket.append(keyed)
                        held += len(keyed)
            if held > SPILL_BYTES:
                yield list(buckets.values())
                buckets, held = {index: [] for index in wanted}, 0
        yield list(buckets.values())


class HubCorpus(Corpus):
    """Shards are consecutive stretches of one stream. Only a stream that starts from the top is in the same order."""

    _stream: Generator[tuple[list[bytes], bool], None, None] | None = None
    _reached = -1

    def text_bytes(self) -> int | None:
        return self._read_stat("bytes") or self.source.size_bytes

    def _distinct_share(self) -> float:
        """Measure the first shard alone, which is all that a manifest can depend on."""
        counter = DistinctCounter()
        for documents in batch_by_bytes(self.shard(0).documents):
            counter.add(documents)
        return counter.distinct_share()

    def shard_count(self) -> int | None:
        return self._read_stat("shards")

    def _write_shards(self, indices: list[int]) -> None:
        if self._stream is None or indices[0] <= self._reached:
            self.close()
            self._stream, self._reached = self._download(), -1
        wanted = set(indices)
        with progress(f"Downloading {self.name}", indices[-1] - self._reached) as advance:
            while self._reached < indices[-1] and (found := next(self._stream, None)):
                self._reached += 1
                if self._reached in wanted or self._is_missing(self._reached):
                    self._write(self._reached, *found)
                advance(1)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _download(self) -> Generator[tuple[list[bytes], bool], None, None]:
        """Yield each shard's keyed documents, and whether it is the last."""
        keyed: list[bytes] = []
        index = total = 0
        stream = format1.stream_documents if self.format == 1 else hub.stream_documents
        for documents in stream(self.source, self.description["commit"], self.cache_dir):
            if documents and total >= (index + 1) * SHARD_BYTES:
                yield keyed, False
                index, keyed = index + 1, []
            keyed += [_with_shuffle_key(document, place) for place, document in enumerate(documents, len(keyed))]
            total += sum(map(len, documents))
        if not total:
            raise local.empty_corpus(self.name, self.source)
        self._write_stat("bytes", total)
        self._write_stat("shards", index + 1)
        yield keyed, True
