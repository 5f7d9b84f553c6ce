"""The chunks of a source that is read in place: lists of spans of its files, each with a checksum of its ids."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from isoflop.data.token_files.formats import Ids, Layout
from isoflop.data.token_files.listing import READERS
from isoflop.errors import UserError
from isoflop.files import try_read, write_atomic

SPAN = np.dtype([("file", "<u4"), ("tokens", "<u4"), ("start", "<u8"), ("checksum", "<u8")])
Spans = NDArray[np.void]
LAYOUTS = "files.json"
"""This file, beside the chunks, says where the token files are now. It is the only record of their paths."""


def checksum(ids: Ids, width: int) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype(f"<u{width}", copy=False).data)


def write_layouts(folder: Path, layouts: Sequence[Layout]) -> None:
    content = json.dumps(list(map(astuple, layouts)))
    if try_read(folder / LAYOUTS, bytes.decode) != content:
        write_atomic(folder / LAYOUTS, content, durable=False)


def read_layouts(folder: Path) -> list[Any] | None:
    return try_read(folder / LAYOUTS, json.loads)


def gather(spans: Spans, layouts: Sequence[Any], width: int, folder: Path) -> NDArray[np.unsignedinteger[Any]]:
    """Read the spans into one array, and refuse any that is not as it was when it was checked."""
    places = np.cumsum(spans["tokens"], dtype=np.int64) - spans["tokens"]
    tokens = np.empty(spans["tokens"].sum(dtype=np.int64), f"<u{width}")

    def read(part: NDArray[np.intp]) -> None:
        for (file, count, start, expected), place in zip(spans[part].tolist(), places[part].tolist(), strict=True):
            layout, own = Layout(*layouts[file]), tokens[place : place + count]
            own[:] = layout.read(start, start + count)
            if checksum(own, width) != expected:
                raise UserError(
                    f"{layout.path} has changed since it was first read, within its tokens {start:,} to "
                    f"{start + count:,}. Restore it. To train on it as it is, delete {folder} and start a new study."
                )

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, np.array_split(np.arange(len(spans)), READERS)))
    return tokens
