"""Decompresses a file and checks that it is UTF-8 text."""

import bz2
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import zstandard

from isoflop.errors import UserError

STEP = 2**11
PLAIN_STEP = 2**14
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".gz": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
    **dict.fromkeys((".zst", ".zstd"), lambda: zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()),
}
READ_ERRORS = OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zstandard.ZstdError


class _Decompressor(io.RawIOBase):
    """Decompresses in fixed steps, so that the file position, which orders a Hub stream, is the same on any Python.

    The libraries' readers look ahead by amounts that vary, and zstandard's takes a truncated file for whole.
    """

    def __init__(self, raw: IO[bytes], compression: str) -> None:
        self.raw, self.ready, self.new_frame = raw, io.BytesIO(), DECOMPRESSORS.get(compression)
        self.frame = self.new_frame and self.new_frame()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self.ready.readinto(buffer)) and (step := self._next()) is not None:
            self.ready = io.BytesIO(step)
        return count

    def _next(self) -> bytes | None:
        if not (self.new_frame and self.frame):
            return self.raw.read(PLAIN_STEP) or None
        if self.frame.eof:
            packed = self.frame.unused_data
            while not (packed := packed.lstrip(b"\0")):  # frames may be padded
                if not (packed := self.raw.read(STEP)):
                    return None
            self.frame = self.new_frame()
        elif not (packed := self.raw.read(STEP)):
            raise EOFError("it ends in the middle of a frame")
        return bytes(self.frame.decompress(packed))


def open_text(raw: IO[bytes], compression: str) -> IO[str]:
    """Open `raw` as text, leaving invalid UTF-8 for `blocks` to report. Closing the text leaves `raw` open."""
    return io.TextIOWrapper(io.BufferedReader(_Decompressor(raw, compression)), "utf-8-sig", "surrogateescape")


def blocks(text: IO[str], size: int, where: str) -> Iterator[str]:
    """Yield `size` characters at a time, and refuse invalid UTF-8 with its line number."""
    number = 1
    while block := text.read(size):
        try:
            fault = block.find("\0")
            block.encode()
        except UnicodeEncodeError as error:
            fault = error.start
        if fault >= 0:
            line = number + block.count("\n", 0, fault)
            raise UserError(
                f"{where}, line {line}: this is not UTF-8 text, or it has a NUL byte. Save the file as UTF-8, "
                "or leave it out with a glob such as \"data.files='corpus/**/*.txt'\". Token files go in data.tokens."
            )
        yield block
        number += block.count("\n")
