"""The token store: chunks of tokens in the cache, and the tokenizer that made them.

A chunk is written once, whole, and carries a checksum of its place and its contents. For token files, its
contents are the spans of those files that hold its tokens.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from isoflop.data.manifest import Manifest, SourceRecord
from isoflop.data.token_files import spans
from isoflop.data.tokenizer import content_id
from isoflop.errors import UserError
from isoflop.files import digest, write_atomic

Tokens = NDArray[np.unsignedinteger[Any]]
HEADER = struct.Struct("<QQII")
"""A header holds its own checksum, the tokens' checksum, the number of tokens, and whether the chunk is the last."""
SPANS_SUFFIX = ".spans"


class DamagedStore(UserError):
    """A file of the token cache is missing or is not what was written. `prepare` rebuilds it."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is missing or damaged. Run the same command again, or `isoflop prepare`, to rebuild it."
        )


@dataclass(frozen=True)
class Chunk:
    path: Path
    tokens: int
    is_last: bool
    checksum: int

    def windows(self, seq_len: int) -> int:
        """Count the chunk's sequences. Neighbours overlap by the one token that is only a target."""
        return max(0, self.tokens - 1) // seq_len


def chunk_path(source: SourceRecord, cache_dir: Path, index: int) -> Path:
    return Path(cache_dir, "tokens", source.store, f"{index:06d}{SPANS_SUFFIX if source.in_place else '.bin'}")


def held_out_path(manifest: Manifest, cache_dir: Path, name: str) -> Path:
    tokenized = digest([manifest.tokenizer_id, manifest.end_token, manifest.bytes_per_stored_token])
    return Path(cache_dir, "held_out", manifest.held_out[name].id, f"{tokenized}.bin")


def _header(chunk: Chunk) -> bytes:
    fields = chunk.checksum, chunk.tokens, chunk.is_last
    place = f"{chunk.path.parent.name}/{chunk.path.name}/{fields}"
    return HEADER.pack(xxhash.xxh3_64_intdigest(place.encode()), *fields)


def write_chunk(path: Path, content: Tokens | spans.Spans, is_last: bool) -> Chunk:
    tokens = int(content.view(spans.SPAN)["tokens"].sum()) if path.suffix == SPANS_SUFFIX else len(content)
    chunk = Chunk(path, tokens, is_last, xxhash.xxh3_64_intdigest(content.data))
    # Not synced: whatever a power cut spoils fails its checksum and is made again.
    write_atomic(path, _header(chunk) + content.data, durable=False)
    return chunk


def read_header(path: Path) -> Chunk:
    try:
        with path.open("rb") as file:
            header = file.read(HEADER.size)
        _, checksum, tokens, is_last = HEADER.unpack(header)
    except (FileNotFoundError, struct.error):
        raise DamagedStore(path) from None
    chunk = Chunk(path, tokens, bool(is_last), checksum)
    if header != _header(chunk):
        raise DamagedStore(path)
    return chunk


def _read_content(chunk: Chunk, width: int) -> NDArray[np.uint8]:
    """Memory-map a chunk's contents, after checking their checksum."""
    try:
        content = np.asarray(np.memmap(chunk.path, mode="r"))[HEADER.size :]
    except (FileNotFoundError, ValueError):
        raise DamagedStore(chunk.path) from None
    fits = chunk.path.suffix == SPANS_SUFFIX or len(content) == chunk.tokens * width
    if not fits or xxhash.xxh3_64_intdigest(content.data) != chunk.checksum:
        raise DamagedStore(chunk.path)
    return content


def read_tokens(chunk: Chunk, width: int) -> Tokens:
    """Return a chunk's tokens, checked against their checksums, from the cache or from the token files."""
    content, folder = _read_content(chunk, width), chunk.path.parent
    if chunk.path.suffix != SPANS_SUFFIX:
        return content.view(f"<u{width}")
    if (layouts := spans.read_layouts(folder)) is None:
        raise DamagedStore(folder / spans.LAYOUTS)
    return spans.gather(content.view(spans.SPAN), layouts, width, folder)


def verified_chunk(path: Path, width: int) -> Chunk | None:
    try:
        _read_content(chunk := read_header(path), width)
    except DamagedStore:
        return None
    return chunk


def tokenizer_file(tokenizer_id: str, cache_dir: Path) -> Path:
    return Path(cache_dir, "tokenizers", tokenizer_id, "tokenizer.json")


def has_tokenizer(manifest: Manifest, cache_dir: Path) -> bool:
    path = tokenizer_file(manifest.tokenizer_id, cache_dir)
    return path.exists() and content_id(path.read_bytes()) == manifest.tokenizer_id


def tokenizer_path(manifest: Manifest, cache_dir: Path) -> Path:
    """Return the cache's undamaged tokenizer.json, for `transformers.PreTrainedTokenizerFast(tokenizer_file=...)`."""
    path = tokenizer_file(manifest.tokenizer_id, cache_dir)
    if not has_tokenizer(manifest, cache_dir):
        raise DamagedStore(path)
    return path


def save_tokenizer(manifest: Manifest, cache_dir: Path, content: bytes, origin: str) -> None:
    if content_id(content) != manifest.tokenizer_id:
        raise UserError(f"{origin} is not the tokenizer that this study was made with. Bring back its tokenizer.json.")
    write_atomic(tokenizer_file(manifest.tokenizer_id, cache_dir), content)


def restore_tokenizer(manifest: Manifest, cache_dir: Path, path: Path) -> None:
    """Put a study's own copy of its tokenizer into a cache that lacks it."""
    if not has_tokenizer(manifest, cache_dir):
        save_tokenizer(manifest, cache_dir, path.read_bytes() if path.exists() else b"", str(path))
