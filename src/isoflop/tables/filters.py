"""Selects the rows that --where keeps."""

import re

import numpy as np
import pandas as pd

from isoflop.errors import UserError
from isoflop.tables import names
from isoflop.tables.numbers import Mask, read_numbers, text_of


def matches(cells: pd.DataFrame, key: str, value: str) -> Mask:
    """Mark the rows whose `key` is `value`, or else one of its parts between commas. A * stands for any text."""
    column = cells[names.find(key, list(cells.columns), "--where")]
    rows = _equal(column, value)
    if not rows.any():
        for part in value.split(","):
            if not (found := _equal(column, part)).any():
                held = names.listed(list(text_of(column).unique()), 10)
                raise UserError(f"No row has {key}={part}. That column holds {held}.")
            rows = rows | found
    return rows


def _equal(column: pd.Series, value: str) -> Mask:
    text, wanted = text_of(column).str.casefold(), value.strip().casefold()
    rows: Mask = (text == wanted).to_numpy(bool)
    number = read_numbers(pd.Series([value], name="--where"), count=True, table_mark=".").values[0]
    if np.isfinite(number):
        rows = rows | np.isclose(read_numbers(column).values, number, rtol=1e-12, atol=0)
    if "*" in wanted and not rows.any():
        rows = text.str.fullmatch(".*".join(map(re.escape, wanted.split("*")))).to_numpy(bool)
    return rows
