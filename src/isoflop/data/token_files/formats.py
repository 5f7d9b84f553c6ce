"""Finds where a token file's ids start, how wide they are and how many there are, and reads them."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoflop.data.readers.documents import suffix_format
from isoflop.errors import UserError, one_line

Ids = NDArray[np.integer[Any]]

SUFFIXES = (".bin", ".npy", ".ds")
OTHER_SUFFIXES = (".txt", ".md", ".npz", ".pt", ".pkl", ".safetensors", ".tar", ".zip")
LLMC_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
"""llm.c's magic number and version, for GPT-2 and for Llama 3, are from its dev/data/data_common.py."""
LLMC_HEADER_BYTES = 1024
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
"""An .idx starts with a magic string, a version, a dtype's code, and its numbers of sequences and documents."""
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
"""The codes are from megatron.core.datasets.indexed_dataset. The others are for floats."""
MEGATRON_NAMES = ("_document", "_sentence")
MAX_VOCAB_SIZE = 2**20
PROBE_BYTES = 4096
NEARLY_ALL = 0.8
"""The width of ids is told from this share of them, so that a few damaged ones cannot change it."""


@dataclass(frozen=True)
class Layout:
    path: str
    offset: int
    """The size of the header, in bytes."""
    dtype: str
    tokens: int

    def read(self, start: int, stop: int) -> Ids:
        """Read a range of ids. The file is not kept open or mapped, so any number of files costs nothing."""
        width, stop = np.dtype(self.dtype).itemsize, min(stop, self.tokens)
        try:
            content = _read(self.path, self.offset + start * width, (stop - start) * width)
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be read: {error.strerror}. Token files are read in place, so every machine that "
                "trains must see them. If they have moved, run again with their new place in data.tokens."
            ) from None
        if len(content) < (stop - start) * width:
            raise UserError(f"{self.path} has been truncated since it was opened. Restore it, and run again.")
        return np.frombuffer(content, self.dtype)


def _read(path: str | Path, offset: int, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is truncated or damaged: {cause}. Copy or write it again, or leave it out.")


def _npy(path: Path) -> Layout:
    with path.open("rb") as file:
        try:
            major, _ = np.lib.format.read_magic(file)
            read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, is_fortran, dtype = read(file)
        except ValueError as error:
            raise _damaged(path, one_line(error)) from None
        if dtype.kind not in "iu" or (is_fortran and len(shape) > 1):
            raise UserError(
                f"{path} holds {dtype.name}{' in Fortran order' * is_fortran}, and not rows of token ids. "
                "Save it as integers in C order, or leave it out."
            )
        return Layout(str(path), file.tell(), dtype.str, int(np.prod(shape, dtype=np.int64)))


def _megatron(path: Path, index: Path) -> Layout:
    header = _read(index, 0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON_DTYPES:
        raise UserError(
            f"{index} is not a Megatron index of token ids. Restore it, or move it away and set data.dtype to read "
            f"{path.name} as bare ids."
        )
    # Each sequence has a length of 4 bytes, and then each has an offset of 8.
    lengths_end, offsets_end = (MEGATRON_HEADER.size + size * sequences for size in (4, 12))
    if index.stat().st_size < offsets_end + 8 * documents:
        raise _damaged(index, f"it is too short for its {sequences:,} sequences")
    dtype, tokens = MEGATRON_DTYPES[code], 0
    if sequences:
        last_start = int.from_bytes(_read(index, offsets_end - 8, 8), "little") // np.dtype(dtype).itemsize
        tokens = last_start + int.from_bytes(_read(index, lengths_end - 4, 4), "little")
    return Layout(str(path), 0, dtype, tokens)


def _datatrove(path: Path, dtype: str | None) -> Layout:
    """The .metadata has `tokenizer|bytes a token` and then a count. The .index has where each document ends."""
    index, metadata = Path(f"{path}.index"), Path(f"{path}.metadata")
    name, count, *_ = (metadata.read_text(errors="replace").splitlines() if metadata.exists() else []) + ["", ""]
    width = name.rpartition("|")[2].strip()
    found = f"<u{width}" if width in ("2", "4") else _bare_dtype(path, dtype)
    tokens = int(count) if count.strip().isdecimal() else path.stat().st_size // np.dtype(found).itemsize
    if index.exists():
        if (size := index.stat().st_size) % 8:
            raise _damaged(index, "it is not a whole number of offsets")
        tokens = int.from_bytes(_read(index, max(0, size - 8), 8), "little")
    return Layout(str(path), 0, found, tokens)


def _apparent_width(path: Path) -> int | None:
    """Tell how many bytes an id takes from the high bytes that wide ids leave empty, or return None if all are."""
    last = max(0, path.stat().st_size - PROBE_BYTES)
    probes = [_read(path, place // 8 * 8, PROBE_BYTES) for place in (0, last // 2, last)]
    content = b"".join(probe[: len(probe) // 8 * 8] for probe in probes)
    words, longs = (ids[ids > 0] for ids in (np.frombuffer(content, "<u4"), np.frombuffer(content, "<u8")))
    if not len(words):
        return None
    if np.mean(longs < MAX_VOCAB_SIZE) > NEARLY_ALL:
        return 8
    # Two ids under 16, as a vocabulary of DNA has, also make a small number. Its low half gives that away.
    is_wide = (words < 2**16) | ((words < MAX_VOCAB_SIZE) & (words % 2**16 >= 16))
    return 4 if is_wide.mean() > NEARLY_ALL else 2


def _bare_dtype(path: Path, dtype: str | None) -> str:
    width = _apparent_width(path)
    if dtype and width and max(2, np.dtype(dtype).itemsize) != width:
        evidence = "pairs of them read as ids beyond any vocabulary" if width == 2 else "their high bytes are empty"
        raise UserError(
            f"data.dtype is {dtype}, but the ids in {path} look like uint{8 * width}: {evidence}. "
            f"Set data.dtype=uint{8 * width}, or leave it out."
        )
    return np.dtype(dtype or f"u{width or 2}").newbyteorder("<").str


def read_layout(path: Path, dtype: str | None, beside_index: bool = False) -> Layout:
    """Recognise a file's format, and check its size and `dtype` against what it says of itself.

    `beside_index` says that other files of its folder have a Megatron index.
    """
    if suffix_format(path) != ("text", "") or path.suffix in OTHER_SUFFIXES:
        raise UserError(
            f"{path} is not a token file that can be read in place. Give text to data.files, and give data.tokens "
            f"uncompressed {', '.join(SUFFIXES)} files."
        )
    start, size, index = _read(path, 0, 12), path.stat().st_size, path.with_suffix(".idx")
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        layout, witness = _npy(path), "its header"
    elif start[:8] in LLMC_DTYPES:
        tokens = int.from_bytes(start[8:], "little")
        layout, witness = Layout(str(path), LLMC_HEADER_BYTES, LLMC_DTYPES[start[:8]], tokens), "its header"
    elif path.suffix == ".ds" and any(Path(f"{path}.{kind}").exists() for kind in ("index", "metadata")):
        layout, witness = _datatrove(path, dtype), "its .index or .metadata"
    elif index.exists():
        layout, witness = _megatron(path, index), index.name
    elif path.suffix == ".bin" and not dtype and (beside_index or path.stem.endswith(MEGATRON_NAMES)):
        raise UserError(
            f"{path} looks like Megatron's, but {index.name} is missing. Copy that beside it, or set data.dtype to "
            "read it as bare ids, with no check that it is whole."
        )
    else:
        found = np.dtype(_bare_dtype(path, dtype))
        if size % found.itemsize:
            raise _damaged(path, f"its {size:,} bytes are not a whole number of {found.name} ids")
        return Layout(str(path), 0, found.str, size // found.itemsize)
    found = np.dtype(layout.dtype)
    if dtype and np.dtype(dtype).itemsize != found.itemsize:
        raise UserError(f"data.dtype is {dtype}, but {path} holds {found.name}, says {witness}. Leave data.dtype out.")
    if size != (expected := layout.offset + layout.tokens * found.itemsize):
        raise _damaged(path, f"it has {size:,} bytes, and {witness} calls for {expected:,}")
    return layout
