"""Lists of texts in the cache, compressed and checksummed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from isoflop.errors import UserError
from isoflop.files import write_atomic

SEPARATOR = b"\xff"
"""No UTF-8 text holds this byte."""


def write_texts(path: Path, texts: list[bytes]) -> None:
    content = zstandard.ZstdCompressor(level=1, write_checksum=True).compress(SEPARATOR.join(texts))
    write_atomic(path, content, durable=False)


def read_bytes(path: Path) -> bytes | None:
    """Decompress a file of the cache, or return None if it is missing or damaged."""
    try:
        frame = zstandard.ZstdDecompressor().decompressobj()
        content = frame.decompress(path.read_bytes())
    except (FileNotFoundError, zstandard.ZstdError):
        return None
    return content if frame.eof else None


def read_texts(path: Path) -> list[bytes] | None:
    return None if (content := read_bytes(path)) is None else content.split(SEPARATOR)


@contextmanager
def cache_errors(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise
        raise UserError(
            f"The cache {cache_dir} cannot be written: {error.strerror}. Make room or set another cache_dir; "
            "what has been prepared is kept."
        ) from None
