"""Lists a Hub data set's files at one commit, and streams their documents in an order that mixes them."""

import io
import json
import re
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any, cast

from isoflop.config.data import Source
from isoflop.data.readers import tabular
from isoflop.data.readers.documents import parse, read_errors, split_long, suffix_format
from isoflop.data.readers.tabular import Block
from isoflop.data.sources.downloads import Downloads, RemoteFile, hub_errors
from isoflop.data.sources.interleave import Piece, assign_cursors, interleave, shuffled
from isoflop.data.text_cache import read_bytes, write_texts
from isoflop.errors import UserError
from isoflop.files import digest, write_if_absent
from isoflop.text import listing

CURSORS = 32
"""About how many places in the data set are read side by side."""
CONNECTIONS = 8
REQUEST_BYTES = 64_000, 4_000_000
"""These bound a request's size. Every cursor holds one request, so those of a small data set are small."""
REQUESTS_PER_CURSOR = 64
KINDS = {"parquet": "parquet", "arrow": "arrow", "json": "jsonl", "csv": "csv", "text": "lines"}
"""The files of these `datasets` builders are read directly. That library parses every column, keeps no download,
and prefetches each open Parquet file whole, in threads that outlive the iterator and abort Python at exit.
"""
OPTIONS = {"field": None, "sample_by": "line", "encoding": "utf-8", "names": None, "column_names": None, "quoting": 0}
"""A data set whose card changes any of these builder options is left for `datasets` to read."""


def revision_key(source: Source) -> str:
    return f"{source.hub}@{source.revision or 'main'}"


def resolve_revision(source: Source, cache_dir: Path) -> str:
    """Return the commit that this cache first saw, so that the studies which share it share their text too."""
    from huggingface_hub import HfApi

    path = cache_dir / "revisions" / digest(revision_key(source))
    if not path.exists():
        with hub_errors(f"the data set {source.hub}"):
            commit = HfApi().dataset_info(str(source.hub), revision=source.revision, timeout=60).sha
        write_if_absent(path, str(commit))
    return path.read_text()


class HubDataset:
    def __init__(self, source: Source, commit: str, cache_dir: Path) -> None:
        self.source, self.commit, self.cache_dir = source, commit, cache_dir
        self.column, self.title = source.text_column or "text", f"The data set {source.hub}"
        self.downloads = Downloads(str(source.hub), commit, cache_dir)

    @cached_property
    def builder(self) -> Any:
        import datasets

        source, cache = self.source, str(self.cache_dir / "hub")
        try:
            # The prefix keeps a local folder of the same name from being loaded instead.
            name = f"hf://datasets/{source.hub}"
            builder = datasets.load_dataset_builder(name, source.subset, revision=self.commit, cache_dir=cache)
        except ValueError as error:
            if not (subsets := re.search(r"(?:available configs|not found\. Available): \[(.*)\]", str(error))):
                raise
            problem = f"has no subset {source.subset!r}" if source.subset else "needs a subset"
            raise UserError(
                f"{self.title} {problem}. It has {subsets[1]}; name one with +data.sources.NAME.subset=..."
            ) from None
        if source.split not in (splits := builder.config.data_files):
            raise UserError(f"{self.title} has no split {source.split!r}. It has {listing(map(str, splits), 40)}.")
        return builder

    @property
    def urls(self) -> list[str]:
        return list(self.builder.config.data_files[self.source.split])

    def _list(self) -> tuple[str | None, list[tuple[str, int]]]:
        from huggingface_hub import HfFileSystem

        system, config = HfFileSystem(), self.builder.config
        names = [url.removeprefix(f"hf://datasets/{self.source.hub}@{self.commit}/") for url in self.urls]
        is_plain = all(getattr(config, option, usual) == usual for option, usual in OPTIONS.items()) and all(
            "://" not in name and not name.lower().endswith((".zip", ".tar", ".lz4")) for name in names
        )
        sizes = [system.info(url)["size"] if url.startswith("hf://") else 1 for url in self.urls]
        return KINDS.get(self.builder.name) if is_plain else None, list(zip(names, sizes, strict=True))

    @cached_property
    def contents(self) -> tuple[str | None, list[tuple[str, int]]]:
        """The files' format (None if `datasets` must read them), and each file's name and size."""
        path = self.downloads.folder / f"{digest([self.source.subset, self.source.split])}.zst"
        if not (stored := read_bytes(path)):
            write_texts(path, [stored := json.dumps(self._list()).encode()])
        kind, files = json.loads(stored)
        return kind, files

    @cached_property
    def _size(self) -> int:
        return sum(size for _, size in self.contents[1])

    @cached_property
    def streamed(self) -> Any:
        return self.builder.as_streaming_dataset(self.source.split)

    def shard_documents(self, index: int) -> Iterator[list[bytes]]:
        """Yield the documents of one file, as `datasets` reads it."""
        for batch in self.streamed.shard(self.streamed.num_shards, index).iter(tabular.ROWS_AT_A_TIME):
            name = tabular.top_column(self.column, batch, self.title)
            yield tabular.column_documents(batch[name], name, self.column, self.title)

    def read(self, piece: Piece) -> Iterator[Block]:
        kind, files = self.contents
        name, size = files[piece.file]
        if kind is None:
            text = 0
            for documents in self.shard_documents(piece.file):
                text += sum(map(len, documents))
                yield documents, text / size  # the best guess, as `datasets` does not say how far it is
            return
        least, most = REQUEST_BYTES
        request = min(most, max(least, self._size // (CURSORS * REQUESTS_PER_CURSOR)))
        raw, where = RemoteFile(self.downloads, name, size), f"{self.title} ({name})"
        named, compression = suffix_format(PurePath(name))
        with read_errors(where, form := ("tsv" if named == "tsv" else kind, compression)):
            if kind != "parquet":
                # A row without text is a null to `datasets`, and the user cannot repair it.
                yield from parse(io.BufferedReader(raw, request), size, form, self.column, where, sparse=True)
                return
            count = (file := tabular.open_parquet(cast(IO[bytes], raw), request)).num_row_groups
            own = range(count * piece.part // piece.parts, count * (piece.part + 1) // piece.parts)
            groups = [own[index] for index in shuffled(len(own), piece.file * piece.parts + piece.part)]
            yield from tabular.parquet_documents(file, groups, self.column, where)


def stream_documents(source: Source, commit: str, cache_dir: Path) -> Generator[list[bytes], None, None]:
    data = HubDataset(source, commit, cache_dir)
    with hub_errors(f"the data set {source.hub}"), ThreadPoolExecutor(CONNECTIONS) as pool:
        try:
            kind, files = data.contents
            cursors = assign_cursors([size for _, size in files], CURSORS, can_split=kind == "parquet")
            documents = interleave(cursors, data.read, pool)
            while some := list(islice(documents, tabular.ROWS_AT_A_TIME)):
                yield split_long(some)
        finally:
            data.downloads.closed.set()
            pool.shutdown(cancel_futures=True)
