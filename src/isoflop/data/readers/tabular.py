"""Reads the text in one column of a table: JSON Lines, JSON, CSV, Parquet or Arrow."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from isoflop.errors import UserError
from isoflop.text import listing

Block = tuple[list[bytes], float]
"""A block is some documents, and the share of the file that has been read by then."""

ROWS_AT_A_TIME = 64
MAX_HEADER_LINE = 20
"""How far down a CSV file its header may be."""
MAX_LINE = 2**26
_SPACE = re.compile(r"\s*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def top_column(column: str, present: Iterable[str], where: str) -> str:
    """Return `column`, or for a nested field such as `meta.text` the column that holds it."""
    if column in present:
        return column
    if (top := column.partition(".")[0]) in present:
        return top
    listed = listing(map(repr, present), 40) or "none"
    raise UserError(f"{where} has no column {column!r}. Its columns are {listed}; name one with data.text_column.")


def _cell(value: object, name: str, column: str, where: str) -> list[bytes]:
    """Return the documents at `column` in the cell `name`. Null and blank cells hold none."""
    if value is None:
        return []
    if name == column and isinstance(value, str):
        # JSON can spell half of a surrogate pair.
        return [value.encode(errors="replace")] if value and not value.isspace() else []
    if name != column and isinstance(value, list):
        return [document for item in value for document in _cell(item, name, column, where)]
    if name != column and isinstance(value, dict):
        key = top_column(column.removeprefix(f"{name}."), value, f"{where}: {name!r}")
        return _cell(value[key], f"{name}.{key}", column, where)
    inner = value[0] if isinstance(value, list) and value else value
    fields = listing((f"{name}.{key}" for key in inner), 40) if isinstance(inner, dict) else ""
    raise UserError(
        f"{where}: the column {name!r} holds {type(value).__name__} values, not "
        f"{'text' if name == column else 'fields'}. Name a column of strings with data.text_column"
        + (f", such as one of {fields}." if fields else ".")
    )


def column_documents(values: Iterable[object], name: str, column: str, where: str) -> list[bytes]:
    return [document for value in values for document in _cell(value, name, column, where)]


def _lines(blocks: Iterable[str]) -> Iterator[list[str]]:
    """Yield the lines that each block completes."""
    rest: list[str] = []
    for block in blocks:
        first, *others = block.split("\n")
        rest.append(first)
        if others:
            yield ["".join(rest), *others[:-1]]
            rest = others[-1:]
    yield ["".join(rest)]


def _json_row(row: object, column: str, where: str) -> list[bytes]:
    if not isinstance(row, dict):
        raise UserError(f"{where} is a JSON {type(row).__name__}. {_json_remedy(column)}")
    name = top_column(column, row, where)
    return _cell(row[name], name, column, where)


def _json_remedy(column: str) -> str:
    return f'Each row must be one object, like {{"{column}": "..."}}: repair or remove it.'


def _invalid(where: str, error: object, column: str) -> UserError:
    return UserError(f"{where} is not valid JSON ({getattr(error, 'msg', error)}). {_json_remedy(column)}")


def _has(row: dict[str, Any], column: str) -> bool:
    return column in row or column.partition(".")[0] in row


def _json_lines(blocks: Iterable[str], column: str, where: str, sparse: bool) -> Iterator[list[bytes]]:
    number, has_text = 0, False
    for lines in _lines(blocks):
        documents, lacking = [], None
        for line in lines:
            number += 1
            if line and not line.isspace():
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise _invalid(f"{where}, line {number}", error, column) from None
                if sparse and isinstance(row, dict) and not _has(row, column):
                    lacking = row
                else:
                    documents += _json_row(row, column, f"{where}, line {number}")
        has_text = has_text or bool(documents)
        if lacking and not has_text:
            top_column(column, lacking, where)
        yield documents


def _json_values(blocks: Iterator[str], column: str, where: str) -> Iterator[list[bytes]]:
    """Read the items of a JSON array one at a time, or objects that span lines."""
    decoder, text, at, line, in_array, closed = json.JSONDecoder(), "", 0, 1, False, False
    documents: list[bytes] = []
    while True:
        gap = (_BETWEEN_ITEMS if in_array else _SPACE).match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if not closed and text.startswith("]" if in_array else "[", at):
            at, in_array, closed = at + 1, not in_array, in_array
            continue
        try:
            if closed and at < len(text):
                raise json.JSONDecodeError("more follows the array", text, at)
            row, end = decoder.raw_decode(text, at)
        except (json.JSONDecodeError, RecursionError) as error:
            fault = getattr(error, "pos", at)
            is_cut_short = fault > len(text) - 16 or "Unterminated" in str(error)
            # Doubling what is held keeps one long item from being parsed once for each block.
            more = next(blocks, "") if is_cut_short else ""
            while 0 < len(more) < len(text) - at and (block := next(blocks, "")):
                more += block
            if not more and (in_array or at < len(text)):
                number = line + text.count("\n", at, fault)
                raise _invalid(f"{where}, line {number}", error, column) from None
            yield documents
            if not more:
                return
            text, at, documents = text[at:] + more, 0, []
            continue
        documents += _json_row({column: row} if isinstance(row, str) else row, column, f"{where}, line {line}")
        line, at = line + text.count("\n", at, end), end


def json_documents(blocks: Iterator[str], column: str, where: str, sparse: bool = False) -> Iterator[list[bytes]]:
    """Read JSON or JSON Lines. With `sparse`, lines that lack the column are skipped, unless all the first ones do."""
    first = next(blocks, "")
    start = first.lstrip()
    line, newline, _ = start.partition("\n")
    spans_lines = start.startswith("[") or (start.startswith("{") and newline and not _object(line))
    blocks = chain([first], blocks)
    return _json_values(blocks, column, where) if spans_lines else _json_lines(blocks, column, where, sparse)


def _object(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def is_json(text: IO[str], column: str) -> bool:
    """Recognise JSON rows by their start: an array of objects, two lines of objects, or one that has `column`."""
    start = text.read(1024).lstrip()
    if not start.startswith("{"):
        return bool(re.match(r'\[\s*\{\s*"', start))
    lines = chain((start + text.readline(MAX_LINE)).split("\n"), iter(lambda: text.readline(MAX_LINE), ""))
    first, *second = map(_object, islice(filter(str.strip, lines), 2))
    return first is not None and (_has(first, column) or any(second))


def _csv_header(head: Sequence[str], column: str, where: str) -> tuple[int, str, list[str]]:
    """Find the header's line, its delimiter and its column names."""

    def names(line: str, delimiter: str) -> list[str]:
        typed = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
        return [column if column not in typed and name.lower() == column.lower() else name for name in typed]

    found = [(index, delimiter, names(line, delimiter)) for index, line in enumerate(head) for delimiter in ",\t;|"]
    named = (header for header in found if column in header[2])
    header = next(named, None) or max(found[:4], key=lambda header: len(header[2]))
    top_column(column, header[2], where)
    return header


def csv_documents(blocks: Iterator[str], column: str, where: str, tabs: bool) -> Iterator[list[bytes]]:
    csv.field_size_limit(2**31 - 1)
    lines = chain.from_iterable(_lines(blocks))
    head = list(islice(lines, MAX_HEADER_LINE))
    index, delimiter, names = _csv_header(head, column, where)
    delimiter = "\t" if tabs and len(names) == 1 else delimiter
    name = top_column(column, names, where)
    reader = csv.reader((f"{line}\n" for line in chain(head[index + 1 :], lines)), delimiter=delimiter, strict=True)

    def cell(row: list[str]) -> str:
        if len(row) != len(names):
            raise csv.Error(f"{len(row)} fields where the header has {len(names)}")
        return row[names.index(name)]

    cells = (cell(row) for row in reader if any(map(str.strip, row)))
    try:
        while some := list(islice(cells, ROWS_AT_A_TIME)):
            yield column_documents(some, name, column, where)
    except csv.Error as error:
        raise UserError(
            f"{where}, line {index + 1 + reader.line_num} is not valid CSV ({error}). Put quotes round any text that "
            "holds a delimiter, a quote or a line break, or save the file as JSON Lines."
        ) from None


def open_parquet(raw: IO[bytes], buffer_size: int) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(raw, buffer_size=buffer_size, pre_buffer=False)


def parquet_documents(file: Any, groups: Sequence[int], column: str, where: str) -> Iterator[Block]:
    name = top_column(column, file.schema_arrow.names, where)
    done, rows = 0, sum(file.metadata.row_group(group).num_rows for group in groups)
    for group in groups:
        for batch in file.iter_batches(ROWS_AT_A_TIME, [group], [name], use_threads=False):
            done += len(batch)
            yield column_documents(batch[name].to_pylist(), name, column, where), done / rows


def arrow_documents(raw: IO[bytes], size: int, column: str, where: str) -> Iterator[Block]:
    import pyarrow.ipc

    # Arrow's file format is its stream format (which `datasets` saves) behind eight bytes of magic.
    raw.seek(8 if raw.read(6) == b"ARROW1" else 0)
    reader = pyarrow.ipc.open_stream(raw)
    name, begin = top_column(column, reader.schema.names, where), raw.tell()
    for batch in reader:
        for row in range(0, len(batch), ROWS_AT_A_TIME):
            position = begin + (raw.tell() - begin) * min(1, (row + ROWS_AT_A_TIME) / len(batch))
            values = batch[name].slice(row, ROWS_AT_A_TIME).to_pylist()
            yield column_documents(values, name, column, where), position / size
        begin = raw.tell()


def line_documents(blocks: Iterator[str]) -> Iterator[list[bytes]]:
    return ([line.encode() for line in lines if line.strip()] for lines in _lines(blocks))
