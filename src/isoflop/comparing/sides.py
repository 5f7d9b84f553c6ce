"""The two sides of a comparison: two sources, or two series of one table."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from isoflop.errors import UserError
from isoflop.fitting.sources import RunTable, TableLike, read_runs
from isoflop.tables import filters, names
from isoflop.tables.numbers import text_of
from isoflop.tables.read import FILTERED

Pairs = Mapping[str, str]


def read_sides(
    a: TableLike, b: TableLike | None, by: str | None, columns: Pairs | None, where: Pairs | None
) -> tuple[RunTable, RunTable]:
    if b is None and by is not None:
        return _split(_read(a, columns, where), by, where or {})
    if b is None or by is not None:
        raise UserError("Give two studies or tables, or one table with --by COLUMN.")
    sides = _named(a, b, _read(a, columns, where), _read(b, columns, where))
    if all(side.study for side in sides) and "loss" in (columns or {}):
        raise UserError(
            "For two studies, choose the loss with --held-out NAME, which checks that the text is the same."
        )
    return sides


def _read(source: TableLike, columns: Pairs | None, where: Pairs | None) -> RunTable:
    if not isinstance(source, pd.DataFrame):
        path = Path(source).expanduser()
        if path.name == "runs.csv" and path.with_name("study.json").is_file():
            source = path.parent  # which knows its held-out text and its tokenizer
    return read_runs(source, columns, where)


def _named(source_a: TableLike, source_b: TableLike, a: RunTable, b: RunTable) -> tuple[RunTable, RunTable]:
    """Rename two tables of one name after the part of their paths that differs."""
    if a.name == b.name and not isinstance(source_a, pd.DataFrame) and not isinstance(source_b, pd.DataFrame):
        parts = zip(*(reversed(Path(source).resolve().parts) for source in (source_a, source_b)), strict=False)
        name_a, name_b = next(((one, other) for one, other in parts if one != other), (a.name, b.name))
        return replace(a, name=name_a), replace(b, name=name_b)
    return a, b


def _split(table: RunTable, by: str, where: Pairs) -> tuple[RunTable, RunTable]:
    """A and B are the two values that --where gives the column, or else its only two, in the table's order."""
    cells = table.frame.rename(columns=table.columns)
    cells = cells.loc[:, ~cells.columns.duplicated()]
    header = list(map(str, cells))
    column = names.find(by, header, "--by")
    picked = next((str(value).split(",") for key, value in where.items() if names.key(key) == names.key(column)), [])
    held = text_of(cells[column].convert_dtypes()).unique().tolist()
    values = picked if len(picked) == 2 and ",".join(picked) not in held else held
    if len(values) != 2:
        remedy = f"Pick two with {names.flag('where', column, ','.join(values[:2]))}."
        raise UserError(
            f"--by compares two series, and {column!r} holds {len(values)}: {names.listed(values, 10)}. "
            + (remedy if len(values) > 2 else "Name a column that tells them apart.")
        )
    rows = [filters.matches(cells, column, value) for value in values]
    if (rows[0] & rows[1]).any():
        raise UserError(f"Some rows have both {column}={values[0]} and {column}={values[1]}. Narrow the patterns.")
    table = replace(table, dropped=[gone for gone in table.dropped if not gone.reason.startswith(FILTERED)])
    a, b = (
        replace(table, name=f"{column}={value}", frame=table.frame[chosen], folder=None)
        for value, chosen in zip(values, rows, strict=True)
    )
    return a, b
