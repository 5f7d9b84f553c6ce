"""What data format 1 did differently. A study that was begun with it goes on with it, so change nothing here."""

import math
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import xxhash

from isoflop.config.data import Source
from isoflop.data.readers import tabular
from isoflop.data.readers.documents import passages, split_long
from isoflop.data.sources import hub
from isoflop.data.sources.downloads import hub_errors
from isoflop.data.sources.interleave import shuffled

CURSORS = 32
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")


def _keys(document: bytes) -> Iterator[int]:
    return (xxhash.xxh3_64_intdigest(passage.strip()) for passage in passages(document))


@dataclass(frozen=True)
class HeldOutText:
    excerpts: list[bytes]
    keys: frozenset[int]
    """The hashes of the passages of the documents that the excerpts come from."""

    def texts(self) -> list[bytes]:
        return [b" ".join(b"%x" % key for key in sorted(self.keys)), *self.excerpts]

    @staticmethod
    def from_texts(texts: list[bytes]) -> "HeldOutText":
        return HeldOutText(texts[1:], frozenset(int(key, 16) for key in texts[0].split()))

    @staticmethod
    def from_documents(excerpts: list[bytes], documents: list[bytes]) -> "HeldOutText":
        return HeldOutText(excerpts, frozenset(key for document in documents for key in _keys(document)))


def decontaminate(sets: Sequence[HeldOutText], documents: list[bytes]) -> list[bytes]:
    return [document for document in documents if all(text.keys.isdisjoint(_keys(document)) for text in sets)]


def _parquet_cursor(data: hub.HubDataset, url: str, salt: int, part: slice) -> Iterator[list[bytes]]:
    from huggingface_hub import HfFileSystem

    with HfFileSystem().open(url, cache_type="none") as raw:
        file = tabular.open_parquet(raw, hub.REQUEST_BYTES[1])
        groups = shuffled(file.num_row_groups, salt)[part]
        yield from (documents for documents, _ in tabular.parquet_documents(file, groups, data.column, data.title))


def _cursors(data: hub.HubDataset) -> Iterator[Iterator[list[bytes]]]:
    if data.builder.name != "parquet":
        return map(data.shard_documents, shuffled(data.streamed.num_shards, 0))
    urls = sorted(data.urls)
    parts = math.ceil(CURSORS / len(urls))
    return (
        _parquet_cursor(data, urls[index], index, slice(part, None, parts))
        for part in range(parts)
        for index in shuffled(len(urls), 0)
    )


def stream_documents(source: Source, commit: str, cache_dir: Path) -> Generator[list[bytes], None, None]:
    """Take a few rows from each open cursor in turn, and open the next when one ends."""
    with hub_errors(f"the data set {source.hub}"), ThreadPoolExecutor(hub.CONNECTIONS) as pool:
        waiting = _cursors(hub.HubDataset(source, commit, cache_dir))
        cursors: list[Iterator[list[bytes]]] = []
        while cursors := cursors + list(islice(waiting, CURSORS - len(cursors))):
            turn = list(pool.map(lambda cursor: next(cursor, None), cursors))
            cursors = [cursor for cursor, documents in zip(cursors, turn, strict=True) if documents is not None]
            yield from map(split_long, filter(None, turn))
