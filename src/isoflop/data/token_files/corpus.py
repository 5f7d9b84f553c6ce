"""A source's token files as one corpus, dealt in blocks into chunks that are each a fair sample of all of it."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import xxhash
from tokenizers import Tokenizer

from isoflop.data.shingles import DistinctCounter
from isoflop.data.token_files import checks
from isoflop.data.token_files.formats import Ids
from isoflop.data.token_files.leaks import Letters
from isoflop.data.token_files.listing import TokenFile
from isoflop.data.tokenizer import END_TOKENS, Vocabulary, content_id

BLOCK_TOKENS = 2**15
CHUNK_BLOCKS = 256
PASSAGE_TOKENS = 1024
SAMPLES = 128
CHECKED_TOKENS = 2**16
MEASURED_TOKENS = 2**19
GOLDEN_SECTION = (math.sqrt(5) - 1) / 2


@lru_cache(maxsize=2)  # the sources of a mix share them
def _load(content: str) -> tuple[Tokenizer, str]:
    return Tokenizer.from_str(content), content_id(content.encode())


@lru_cache(maxsize=2)
def _letters(vocabulary: Vocabulary) -> Letters:
    return Letters(_load(vocabulary.content)[0], vocabulary.size)


@dataclass(frozen=True)
class Block:
    """Consecutive ids of one file. It holds whole documents, unless one is longer than a block."""

    file: int
    start: int
    ids: Ids


@dataclass(frozen=True)
class Document:
    """The ids between two end tokens. Copies are equal, and the length is an estimate of the text's, in bytes."""

    content_hash: int
    corpus: "TokenCorpus" = field(compare=False)
    fingerprint: str = field(compare=False)
    start: int = field(compare=False)
    ids: Ids = field(compare=False)

    def __len__(self) -> int:
        return math.ceil(len(self.ids) * self.corpus.bytes_per_token)

    def excerpt(self, size: int) -> Ids:
        """Cut about `size` bytes from anywhere in the document, but keep a start token that it has."""
        if len(self) <= size:
            return self.ids
        count = max(1, int(size / self.corpus.bytes_per_token))
        start = self.content_hash % (len(self.ids) - count + 1)
        keeps_first = start > 0 and self.ids[0] in self.corpus.special
        return np.concatenate([self.ids[: int(keeps_first)], self.ids[start : start + count]])


class TokenCorpus:
    """Opening one checks samples of the files against the vocabulary. Every later read checks all that it returns."""

    def __init__(self, name: str, id: str, files: Sequence[TokenFile], vocabulary: Vocabulary) -> None:
        self.name, self.id, self.files, self.vocabulary = name, id, files, vocabulary
        for file in files:
            checks.check_id(file.layout.path, file.largest, vocabulary.size)
        self.tokenizer, self.tokenizer_id = _load(vocabulary.content)
        self.special = {id for id, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}
        self.tokens = sum(file.layout.tokens for file in files)
        self._first_blocks = np.cumsum([0, *(-(-file.layout.tokens // BLOCK_TOKENS) for file in files)])
        self._chunks = -(-int(self._first_blocks[-1]) // CHUNK_BLOCKS)

    def shard_count(self) -> int:
        return self._chunks

    def _read(self, file: int, start: int, stop: int) -> Ids:
        layout = self.files[file].layout
        ids = layout.read(start, stop)
        for extreme in (ids.min(), ids.max()):
            checks.check_id(layout.path, int(extreme), self.vocabulary.size)
        return ids.astype(np.int32)

    def places(self, chunk: int) -> list[tuple[int, int]]:
        """List the file and start of a chunk's blocks: one from each of up to CHUNK_BLOCKS equal parts of the corpus.

        Each part is entered at random, and crossed in strides of the golden section, which spread any prefix evenly.
        """
        stride = next(
            s for s in itertools.count(round(GOLDEN_SECTION * self._chunks)) if math.gcd(s, self._chunks) == 1
        )
        total = int(self._first_blocks[-1])
        numbers = [
            number
            for first in range(0, total, self._chunks)
            if (number := first + (xxhash.xxh3_64_intdigest(b"%d" % first) + chunk * stride) % self._chunks) < total
        ]
        files = np.searchsorted(self._first_blocks, numbers, side="right") - 1
        return list(zip(files.tolist(), ((numbers - self._first_blocks[files]) * BLOCK_TOKENS).tolist(), strict=True))

    def _block(self, file: int, start: int) -> Block:
        """Read a block, with each edge moved on to the next document if one starts within a block's length."""
        ids = self._read(file, start, start + BLOCK_TOKENS * 9 // 8)  # most documents are short
        if self.end_token not in ids[BLOCK_TOKENS:]:
            ids = self._read(file, start, start + 2 * BLOCK_TOKENS)
        starts = np.append(np.flatnonzero(ids == self.end_token), self.files[file].layout.tokens - start)

        def edge(place: int) -> int:
            found = int(starts[min(int(starts.searchsorted(place)), len(starts) - 1)])
            return found if found < place + BLOCK_TOKENS else place

        first = edge(0) if start else 0
        return Block(file, start + first, ids[first : edge(BLOCK_TOKENS)])

    def blocks(self, chunk: int) -> Iterator[Block]:
        return (block for block in itertools.starmap(self._block, self.places(chunk)) if len(block.ids))

    @cached_property
    def _heads(self) -> list[tuple[int, int]]:
        return [(file, 0) for file in range(0, len(self.files), -(-len(self.files) // SAMPLES))]

    def _sample(self, places: list[tuple[int, int]], tokens: int) -> list[Ids]:
        return [self._read(file, start, start + min(BLOCK_TOKENS, tokens // len(places))) for file, start in places]

    @cached_property
    def samples(self) -> list[Ids]:
        """Short stretches from the starts of files and from all over the corpus."""
        places = dict.fromkeys([*self._heads, *self.places(0)[:: max(1, CHUNK_BLOCKS // SAMPLES)]])
        return self._sample(list(places), CHECKED_TOKENS)

    @cached_property
    def _separator(self) -> int | None:
        """The special token between documents: an end token, or else a start token, as in llm.c's Llama 3 files."""
        unknown = self.tokenizer.token_to_id(getattr(self.tokenizer.model, "unk_token", None) or "")
        is_candidate = np.isin(np.arange(self.vocabulary.size), [*self.special - {unknown}, self.vocabulary.end_token])
        counts: Counter[int] = Counter()
        for file, start in [*self._heads, *self.places(0)]:
            ids = self._read(file, start, start + BLOCK_TOKENS)
            at = np.flatnonzero(is_candidate.take(ids[1:]) & (ids[1:] != ids[:-1]))  # padding counts once
            counts.update(ids[at + 1].tolist())
        ends = set(map(self.tokenizer.token_to_id, END_TOKENS))
        # An end token that a few documents merely spell is not what lies between them.
        return max(counts, key=lambda token: counts[token] * (4 if token in ends else 1), default=None)

    @property
    def end_token(self) -> int:
        return self.vocabulary.end_token if self._separator is None else self._separator

    def packed(self, ids: Ids) -> Ids:
        """Put before a document what the files have between documents."""
        return ids if self._separator is None else np.insert(ids, 0, self._separator)

    def decode(self, ids: Ids) -> bytes:
        text: str = self.tokenizer.decode(ids.tolist())
        return text.encode()

    @cached_property
    def bytes_per_token(self) -> float:
        samples = self._sample(self.places(0), MEASURED_TOKENS)
        return max(1.0, sum(len(self.decode(ids)) for ids in samples) / sum(map(len, samples)))

    @property
    def letters(self) -> Letters:
        return _letters(self.vocabulary)

    @cached_property
    def distinct_share(self) -> float:
        """The share of the first chunk that is left if every repeat counts once."""
        counter = DistinctCounter(normalize=bytes)
        for block in self.blocks(0):
            counter.add(list(filter(None, self.letters.of_documents(block.ids, self.end_token).texts)))
        return counter.distinct_share()

    def _documents(self, block: Block) -> Iterator[Document]:
        # In a small corpus no document may be so large a part that it cannot be held out.
        longest = min(BLOCK_TOKENS - 1, max(PASSAGE_TOKENS, self.tokens // 50))
        edges = np.flatnonzero(np.diff(block.ids != self.end_token, prepend=False, append=False))
        for first, stop in edges.reshape(-1, 2).tolist():
            step = PASSAGE_TOKENS if stop - first > longest else longest
            for start in range(first, stop, step):
                ids = block.ids[start : min(stop, start + step)]
                content = xxhash.xxh3_64_intdigest(ids.data)
                yield Document(content, self, self.files[block.file].fingerprint, block.start + start, ids)

    def shuffled_documents(self) -> Iterator[list[Document]]:
        """Yield the documents of one chunk after another, for as long as they bring any that is new."""
        seen: set[int] = set()
        for chunk in range(self._chunks):
            documents = [document for block in self.blocks(chunk) for document in self._documents(block)]
            if is_stale := seen.issuperset(document.content_hash for document in documents):
                # The files may be all but empty, as when they were made at their full size and then filled.
                documents = [document for place in self._heads for document in self._documents(self._block(*place))]
            seen.update(document.content_hash for document in documents)
            yield sorted(documents, key=lambda each: xxhash.xxh3_64_intdigest(each.fingerprint.encode(), each.start))
            if is_stale:
                return
