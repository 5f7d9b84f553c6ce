"""Fills the token stores as far as a run reads them, and repairs what is damaged.

A chunk's bytes depend on the manifest and its number alone, and appear under their name all at once. So any number of
processes may prepare in one cache, without locks, and preparing more changes nothing that was there.
"""

import math
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from isoflop.config.data import DataConfig
from isoflop.counts import format_count
from isoflop.data import shards, store
from isoflop.data.batches import sequences_by_source, unique_by_source
from isoflop.data.manifest import Manifest, SourceRecord
from isoflop.data.pipeline import Pipeline
from isoflop.data.progress import progress
from isoflop.data.shards import Corpus, HubCorpus, Shard
from isoflop.data.store import Chunk, chunk_path, held_out_path, verified_chunk
from isoflop.data.token_files import spans
from isoflop.data.token_files.corpus import TokenCorpus
from isoflop.data.token_files.leaks import TokenFilter
from isoflop.data.tokenizer import Encoder
from isoflop.errors import UserError
from isoflop.files import nearest_existing

SHARDS_IN_FLIGHT = 3
"""The tokenizer spreads one batch over every core. The other shards keep it fed while Python handles this one."""
COMPRESSED_SHARE = 0.45
DOWNLOAD_MARGIN = 1.15
"""A download cannot count tokens, so it fetches this much more than the measured bytes per token call for."""


class NoRoom(UserError):
    """The cache's disk is too small for what was asked."""


@dataclass(frozen=True)
class _Demand:
    """What one run asks of one source, in sequences."""

    source: SourceRecord
    read: int
    """The distinct sequences that the run reads, if the source has that many."""
    minimum: int
    """The fewest sequences that the source may have."""
    remedy: str

    @property
    def counted_share(self) -> float:
        """The share of stored tokens that count as distinct, for a stream whose size only tokenizing can show."""
        return self.source.distinct_share if self.source.tokens is None else 1

    @property
    def stored(self) -> int:
        return max(self.read, math.ceil(self.minimum / self.counted_share))


class _Preparer(Pipeline):
    def __init__(self, manifest: Manifest, config: DataConfig, cache_dir: Path, seq_len: int) -> None:
        super().__init__(config, Path(cache_dir), manifest.settings, manifest)
        self.manifest, self.seq_len, self.width = manifest, seq_len, manifest.bytes_per_stored_token
        self.verified: dict[Path, Chunk | None] = {}

    def demands(self, tokens: float, unique_tokens: int | None) -> Iterator[_Demand]:
        counts = sequences_by_source(self.manifest, math.ceil(tokens / self.seq_len))
        uniques = unique_by_source(self.manifest, self.seq_len, unique_tokens)
        for source, count, unique in zip(self.manifest.sources, counts, uniques, strict=True):
            if unique is None:
                remedy = "Lower the budgets, add text, or allow repeats with a higher data.max_epochs"
                yield _Demand(source, count, math.ceil(count / self.config.max_epochs), remedy)
            else:
                count = min(count, unique)
                yield _Demand(source, count, count, "Ask for fewer unique tokens, or add text")

    @cached_property
    def encoder(self) -> Encoder:
        if not store.has_tokenizer(self.manifest, self.cache_dir):
            rebuilt = self.vocabulary().content.encode()
            store.save_tokenizer(self.manifest, self.cache_dir, rebuilt, "The tokenizer that data.tokenizer now gives")
        content = store.tokenizer_path(self.manifest, self.cache_dir).read_text(encoding="utf-8")
        return Encoder(self.manifest.tokenizer, content, self.manifest.end_token)

    def chunk(self, source: SourceRecord, index: int) -> Chunk | None:
        if (path := chunk_path(source, self.cache_dir, index)) not in self.verified:
            self.verified[path] = verified_chunk(path, self.width)
        return self.verified[path]

    def missing(self, demand: _Demand, margin: float = 1) -> list[int]:
        """List the chunks to make next, by the estimated size of each. Empty only if the store has all it can give."""
        missing, index, sequences = [], 0, 0.0
        size = shards.SHARD_BYTES / demand.source.bytes_per_token / self.seq_len / margin
        if demand.source.in_place and isinstance(corpus := self.training[demand.source.name], TokenCorpus):
            size = corpus.tokens / corpus.shard_count() / self.seq_len
        while sequences < demand.stored:
            if chunk := self.chunk(demand.source, index):
                sequences += chunk.windows(self.seq_len)
                if chunk.is_last:
                    break
            else:
                missing.append(index)
                sequences += size
                if index + 1 == self.training[demand.source.name].shard_count():
                    break
            index += 1
        return missing

    def check_size(self, demand: _Demand, has: float, about: str = "") -> None:
        if has < demand.minimum * self.seq_len:
            share = demand.source.distinct_share
            repeats = f" once its repeats, {1 - share:.0%} of it, are left out" * (share < 1)
            raise UserError(
                f"The plan reads {format_count(demand.read * self.seq_len, 4)} tokens of {demand.source.name}, "
                f"which has {about}{format_count(has, 4)} to train on{repeats} "
                f"(data.max_epochs is {self.config.max_epochs:g}). {demand.remedy}."
            )

    def check_feasible(self, demands: list[_Demand]) -> None:
        """Refuse too small a corpus or disk at once, rather than after hours of downloading and tokenizing."""
        size = 0.0
        disk = shutil.disk_usage(nearest_existing(self.cache_dir))
        for demand in demands:
            # Counting tokens cannot tell which are repeats, so for those the estimate decides.
            margin = 1.5 if demand.source.distinct_share == 1 else 1
            if demand.source.tokens and demand.minimum * self.seq_len > margin * demand.source.tokens:
                self.check_size(demand, demand.source.tokens, "about ")
            if demand.source.in_place:
                continue
            if demand.minimum * self.seq_len * self.width > disk.total:  # not worth counting its chunks
                size += demand.minimum * self.seq_len * self.width
            elif (missing := self.missing(demand)) and isinstance(corpus := self.training[demand.source.name], Corpus):
                text = min(len(missing) * shards.SHARD_BYTES, corpus.text_bytes() or math.inf)
                copies = 2 if isinstance(corpus, HubCorpus) else 1  # as downloaded, and as shards
                size += text / demand.source.bytes_per_token * self.width
                size += 0 if corpus.path(missing[-1]).exists() else text * COMPRESSED_SHARE * copies
        if size > disk.free:
            raise NoRoom(
                f"The text and tokens need about {size / 1e9:.3g} GB more in {self.cache_dir}, which has "
                f"{disk.free / 1e9:.3g} GB free. Make room, or set cache_dir to a larger disk."
            )

    def locate_token_files(self) -> None:
        """Tell the workers where the token files are now."""
        for source in self.manifest.sources:
            if source.in_place and isinstance(corpus := self.training[source.name], TokenCorpus):
                folder = chunk_path(source, self.cache_dir, 0).parent
                spans.write_layouts(folder, [file.layout for file in corpus.files])
        self.inventory.remember()

    @cached_property
    def token_filter(self) -> TokenFilter:
        letters = next(corpus.letters for corpus in self.training.values() if isinstance(corpus, TokenCorpus))
        ids = (self.held_out_ids(name, self.encoder, self.manifest.tokenizer_id, whole=True) for name in self.held_out)
        texts = (text for each in ids for text in letters.of_documents(each, self.manifest.end_token).texts)
        drawn = ((each.fingerprint, each.start, each.start + len(each.ids)) for each in self.drawn_documents)
        return TokenFilter(letters, texts, drawn)

    def _list_spans(self, source: SourceRecord, corpus: TokenCorpus, indices: list[int]) -> None:
        """Read these chunks of token files once, to check their ids and find the spans that may be trained on."""
        trainable, end = self.token_filter, corpus.end_token

        def list_chunk(index: int) -> Chunk:
            found = [
                (block.file, stop - start, block.start + start, spans.checksum(block.ids[start:stop], self.width))
                for block in corpus.blocks(index)
                for start, stop in trainable(corpus.files[block.file].fingerprint, block.start, block.ids, end)
            ]
            path = chunk_path(source, self.cache_dir, index)
            return store.write_chunk(path, np.array(found, spans.SPAN), index + 1 == corpus.shard_count())

        with progress(f"Checking {source.name}", len(indices)) as advance, ThreadPoolExecutor(SHARDS_IN_FLIGHT) as pool:
            for chunk in pool.map(list_chunk, indices):
                self.verified[chunk.path] = chunk
                advance(1)

    def _tokenize(self, source: SourceRecord, corpus: Corpus, indices: list[int]) -> None:
        encoder, decontaminate = self.encoder, self.decontaminate
        corpus.fetch(indices)

        def tokenize_shard(index: int, shard: Shard) -> None:
            path = chunk_path(source, self.cache_dir, index)
            tokens = encoder.encode(decontaminate(shard.documents), self.width)
            self.verified[path] = store.write_chunk(path, tokens, shard.is_last)

        indices = [index for index in indices if index < (corpus.shard_count() or math.inf)]
        running: deque[Future[None]] = deque()
        with (
            progress(f"Tokenizing {source.name}", len(indices)) as advance,
            ThreadPoolExecutor(SHARDS_IN_FLIGHT) as pool,
        ):
            for index in indices:
                # Another process may have got there first.
                if chunk := verified_chunk(chunk_path(source, self.cache_dir, index), self.width):
                    self.verified[chunk.path] = chunk
                    advance(1)
                    continue
                running.append(pool.submit(tokenize_shard, index, corpus.shard(index)))
                if len(running) == SHARDS_IN_FLIGHT:
                    running.popleft().result()
                    advance(1)
            for future in running:
                future.result()
                advance(1)

    def fill(self, demand: _Demand) -> None:
        while indices := self.missing(demand):
            if isinstance(corpus := self.training[demand.source.name], TokenCorpus):
                self._list_spans(demand.source, corpus, indices)
            else:
                self._tokenize(demand.source, corpus, indices)
        index = sequences = 0
        while sequences < demand.stored and (chunk := self.chunk(demand.source, index)):
            index, sequences = index + 1, sequences + chunk.windows(self.seq_len)
        self.check_size(demand, sequences * self.seq_len * demand.counted_share)

    def missing_held_out(self) -> list[str]:
        paths = {name: held_out_path(self.manifest, self.cache_dir, name) for name in self.manifest.held_out}
        return [name for name, path in paths.items() if not verified_chunk(path, self.width)]

    def download(self, demands: list[_Demand]) -> None:
        if self.missing_held_out() or any(map(self.missing, demands)):
            _ = self.held_out, self.encoder  # either may come from the Hub
        for demand in demands:
            if self.missing(demand) and isinstance(corpus := self.training[demand.source.name], HubCorpus):
                indices = self.missing(demand, DOWNLOAD_MARGIN)
                corpus.fetch([*indices, indices[-1] + 1], verify=True)


def prepare(
    manifest: Manifest,
    config: DataConfig,
    cache_dir: Path,
    tokens: float,
    *,
    seq_len: int,
    unique_tokens: int | None = None,
    download_only: bool = False,
) -> None:
    """Make sure that the cache holds, undamaged, the held-out sets and all that a run of `tokens` tokens reads.

    When it does, neither a text corpus nor the network is touched. With `download_only`, do only the part that needs
    the network, after which the rest needs none.
    """
    with _Preparer(manifest, config, cache_dir, seq_len).opened() as preparer:
        demands = list(preparer.demands(tokens, unique_tokens))
        preparer.check_feasible(demands)
        preparer.locate_token_files()
        if download_only:
            preparer.download(demands)
            return
        for name in preparer.missing_held_out():
            encoded = preparer.held_out_ids(name, preparer.encoder, manifest.tokenizer_id).astype(f"<u{preparer.width}")
            store.write_chunk(held_out_path(manifest, cache_dir, name), encoded, is_last=True)
        for demand in demands:
            preparer.fill(demand)
