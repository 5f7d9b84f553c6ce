"""Parses cells into numbers, however they were typed: 1.3B, 2e9, 1,300,000, 1.300.000, 2,75 or 6×10^18."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from isoflop.counts import SUFFIXES
from isoflop.errors import UserError
from isoflop.laws.form import Floats, floats

BLANKS = ("", "-", "–", "—", "--", "?", "na", "n/a", "#n/a", "null", "none", "<na>")
Mask = NDArray[np.bool_]
_POWERS = {
    **{suffix.lower(): round(math.log10(scale)) for suffix, scale in SUFFIXES.items()},
    "thousand": 3,
    "million": 6,
    "billion": 9,
    "bn": 9,
    "trillion": 12,
    "%": -2,
}
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)(?P<digits>[\d.,]*\d\.?)(?:(?:e|[x×*·]10(?:\^|\*\*)?)(?P<power>[+-]?\d{{1,3}}))?"
    rf"(?P<suffix>{'|'.join(_POWERS)})?(?:tokens|params|parameters|flops?|nats)?"
)
_WITH_DECIMAL_MARK = {
    ".": re.compile(r"(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?"),
    ",": re.compile(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d+)?"),
}


@dataclass(frozen=True)
class Numbers:
    values: Floats
    """A value is NaN where its cell is blank, is unreadable, or says NaN."""
    blank: Mask
    unreadable: Mask


def text_of(cells: pd.Series) -> pd.Series:
    return cells.astype("string[pyarrow]").fillna("").str.strip()


def is_blank(cells: pd.Series) -> Mask:
    return (cells.isna() if cells.dtype.kind in "iufb" else text_of(cells) == "").to_numpy(bool)


def median(values: Floats, default: float = math.nan) -> float:
    """Take the median without the NaNs, or return `default` if no value is finite."""
    return float(np.nanmedian(values)) if np.isfinite(values).any() else default


def _match_number(cell: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(
        re.sub(r"""[\s_'’"~≈=]""", "", unicodedata.normalize("NFKC", cell).lower()).replace("−", "-")
    )


def _marks(number: re.Match[str]) -> set[str]:
    """Return the decimal marks under which these digits are a number."""
    marks = {mark for mark, pattern in _WITH_DECIMAL_MARK.items() if pattern.fullmatch(number["digits"])}
    if len(marks) == 2 and number["power"]:  # Nobody groups the thousands of a mantissa.
        return marks & set(number["digits"]) or marks
    return marks


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that these cells agree on. 2,75 and 1.300.000 show a comma; 1,300 shows nothing."""
    return _common_mark(map(_match_number, cells))


def _common_mark(numbers: Iterable[re.Match[str] | None]) -> str | None:
    shown = {marks.pop() for number in numbers if number and len(marks := _marks(number)) == 1}
    return shown.pop() if len(shown) == 1 else None


def _value(number: re.Match[str], mark: str, scale: float) -> float:
    digits = number["digits"].replace("." if mark == "," else ",", "").replace(",", ".")
    power = int(number["power"] or 0) + _POWERS.get(number["suffix"], 0)
    # "1.3B" under "params (B)" says its unit twice.
    return float(Decimal(f"{number['sign']}{digits}e{power}") * Decimal(repr(1.0 if number["suffix"] else scale)))


def _guess_mark(number: re.Match[str], count: bool, scale: float, table_mark: str | None) -> str | None:
    """Guess the decimal mark of a cell such as 1,300 or 1.300, where the rest of its column gives no sign."""
    mark = "," if "," in number["digits"] else "."
    if not count:
        return mark
    if scale == 1 and not number["suffix"]:
        # A bare count is whole, so its comma groups thousands. A 125.000 that is read as 125 is refused later.
        return "," if mark == "." and table_mark == "," else "."
    return table_mark or (mark if mark == "." else None)


def read_numbers(cells: pd.Series, count: bool = False, scale: float = 1.0, table_mark: str | None = None) -> Numbers:
    """Parse a column. `count` says that it holds whole amounts, and `table_mark` is the table's decimal mark."""
    nowhere = np.zeros(len(cells), bool)
    if cells.dtype.kind in "iuf" and scale == 1:
        return Numbers(cells.to_numpy(float, na_value=np.nan), nowhere, nowhere)
    text = text_of(cells)
    blank = text.str.lower().isin(BLANKS).to_numpy(bool)
    ambiguous = count and text.str.fullmatch(r"\d{1,3}[.,]\d{3}").any()
    commas, points = (text.str.contains(mark, regex=False).any() for mark in ",.")
    if scale == 1 and not ambiguous and not (commas and points):
        with suppress(ValueError):
            # Arrow's conversion is exact, which pandas.to_numeric is not.
            plain = text.str.replace(",", ".").mask(blank).astype("float64[pyarrow]")
            return Numbers(floats(plain.to_numpy(float, na_value=np.nan)), blank, nowhere)
    values, readable = _parse_cells(cells, text, count, scale, table_mark)
    return Numbers(values, blank, ~readable & ~blank)


def _parse_cells(
    cells: pd.Series, text: pd.Series, count: bool, scale: float, table_mark: str | None
) -> tuple[Floats, Mask]:
    """Parse each distinct cell once, and return the values and which cells were readable."""
    codes, distinct = pd.factorize(text)
    typed = distinct.tolist()
    numbers = [_match_number(cell) for cell in typed]
    column_mark = _common_mark(numbers) if cells.dtype.kind == "O" else "."
    values, readable = np.full(len(typed), np.nan), np.ones(len(typed), bool)
    for position, (cell, number) in enumerate(zip(typed, numbers, strict=True)):
        if not number and re.fullmatch(r"[+-]?(nan|inf|infinity)", cell, re.IGNORECASE):
            values[position] = float(cell)
        elif not number or not (marks := _marks(number)):
            readable[position] = False
        elif len(marks) == 1 or number["digits"].isdigit():
            values[position] = _value(number, min(marks), scale)
        elif mark := column_mark or _guess_mark(number, count, scale, table_mark):
            values[position] = _value(number, mark, scale)
        else:
            raise UserError(
                f"Row {cells.index[codes == position][0]} of {cells.name!r} is {cell!r}, whose comma could "
                "mark thousands or decimals. Write it with no comma, like 1300M or 1.3B."
            )
    return values[codes], readable[codes]
