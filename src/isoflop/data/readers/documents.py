"""Reads the documents of one file. A document is UTF-8 bytes, never empty."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO

from isoflop.data.readers import tabular
from isoflop.data.readers.decoding import DECOMPRESSORS, READ_ERRORS, blocks, open_text
from isoflop.data.readers.tabular import Block
from isoflop.errors import UserError

MAX_DOCUMENT_BYTES = 256 * 1024
"""A longer text, such as a book or a corpus in one file, is cut into passages that count as documents."""
PASSAGE_BYTES = 4096
BLOCK = 1024 * 1024
ROWS_BLOCK = 64 * 1024
"""Tables are read in smaller blocks than text, since a Hub stream holds two blocks of each of dozens of files."""
BATCH_BYTES = 500_000

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow"}
PART_NUMBER = re.compile(r"[._-](part)?\d+(-of-\d+)?$")

Format = tuple[str, str]
"""A format is `text` or a kind of table, with the compression's suffix if there is one."""


def suffix_format(path: PurePath) -> Format:
    *_, inner, outer = "", "", *(suffix.lower() for suffix in path.suffixes)
    return (FORMATS.get(inner, "text"), outer) if outer in DECOMPRESSORS else (FORMATS.get(outer, "text"), "")


def file_format(path: Path, column: str) -> Format:
    """Tell a file's format from its name, ignoring a part number, or else from its first bytes."""
    kind, compression = suffix_format(path)
    if kind == "text":
        name = path.stem if compression else path.name
        kind, inner = suffix_format(PurePath(PART_NUMBER.sub("", name)))
        compression = compression or inner
    if kind == "text":
        with read_errors(str(path), (kind, compression)), path.open("rb") as raw:
            start = raw.peek()
            kind = next((kind for magic, kind in MAGIC.items() if start.startswith(magic)), kind)
            if kind == "text" and start and tabular.is_json(open_text(raw, compression), column):
                kind = "jsonl"
    return kind, compression


def character_start(text: bytes, position: int) -> int:
    while position < len(text) and text[position] & 0xC0 == 0x80:
        position -= 1
    return position


def passages(text: bytes) -> list[bytes]:
    """Cut a text at paragraphs, else lines, else words, into pieces of 2 to 6 KB. A passage is never cut again."""
    pieces, start = [], 0
    while len(text) - start > PASSAGE_BYTES * 3 // 2:
        for gap in (b"\n\n", b"\n", b" "):
            if (found := text.rfind(gap, start + PASSAGE_BYTES // 2, start + PASSAGE_BYTES)) >= 0:
                end = found + len(gap)
                break
        else:
            end = character_start(text, start + PASSAGE_BYTES)
        pieces.append(text[start:end])
        start = end
    return [*pieces, text[start:]]


def split_long(documents: Iterable[bytes], longest: int = MAX_DOCUMENT_BYTES) -> list[bytes]:
    return [piece for text in documents for piece in (passages(text) if len(text) > longest else (text,))]


def batch_by_bytes(texts: Iterable[bytes], size: int = BATCH_BYTES) -> Iterator[list[bytes]]:
    batch, held = [], 0
    for text in texts:
        batch.append(text)
        if (held := held + len(text)) >= size:
            yield batch
            batch, held = [], 0
    yield batch


def _text(text: Iterable[str]) -> Iterator[list[bytes]]:
    rest = b""
    for block in text:
        *whole, rest = split_long([rest + block.encode()], PASSAGE_BYTES if rest else MAX_DOCUMENT_BYTES)
        yield whole
    yield [rest] if rest.strip() else []


@contextmanager
def read_errors(where: str, form: Format) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise UserError(f"{where} cannot be read as {''.join(form)}: {error}. Replace it or leave it out.") from None


def parse(raw: IO[bytes], size: int, form: Format, column: str, where: str, sparse: bool = False) -> Iterator[Block]:
    """Yield a file's documents in flat memory: one for a text, one a row for a table, and one a line for `lines`."""
    kind, compression = form
    if not size:
        return iter(())
    if kind == "parquet":
        file = tabular.open_parquet(raw, BLOCK)
        return tabular.parquet_documents(file, range(file.num_row_groups), column, where)
    if kind == "arrow":
        return tabular.arrow_documents(raw, size, column, where)
    text = blocks(open_text(raw, compression), BLOCK if kind == "text" else ROWS_BLOCK, where)
    if kind == "jsonl":
        lists = tabular.json_documents(text, column, where, sparse)
    elif kind in ("csv", "tsv"):
        lists = tabular.csv_documents(text, column, where, tabs=kind == "tsv")
    else:
        lists = tabular.line_documents(text) if kind == "lines" else _text(text)
    return ((documents, raw.tell() / size) for documents in lists)


def read_documents(path: Path, column: str, form: Format | None = None) -> Iterator[Block]:
    form = form or file_format(path, column)
    with read_errors(str(path), form), path.open("rb") as raw:
        for documents, done in parse(raw, path.stat().st_size, form, column, str(path)):
            yield split_long(documents), done
