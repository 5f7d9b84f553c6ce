import pandas as pd
import pytest
from hypothesis import given, strategies as st

from isoflop.errors import UserError
from isoflop.tables.numbers import read_numbers


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(".,"))
def test_floats_survive_exactly(floats, mark):
    cells = pd.Series([repr(value).replace(".", mark) for value in floats])
    assert read_numbers(cells).values.tolist() == floats


@given(st.lists(st.integers(1, 10**15), min_size=1), st.sampled_from([",", ".", " ", "\u202f", "'", "_"]))
def test_grouped_counts(counts, separator):
    counts = [*counts, 1_300_000]
    cells = pd.Series([f"{count:,}".replace(",", separator) for count in counts])
    assert read_numbers(cells, count=True).values.tolist() == counts


@given(st.lists(st.text(alphabet="0123456789.,eEBM-+ x^%", max_size=8), min_size=1))
def test_every_cell_is_a_number_blank_or_unreadable(cells):
    numbers = read_numbers(pd.Series(cells))
    assert (pd.isna(numbers.values) == (numbers.blank | numbers.unreadable)).all()


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("1.1B", 1.1e9),
        ("1,1 B", 1.1e9),
        ("1,250e9", 1.25e9),
        ("6 x 10^18", 6e18),
        ("~7B params", 7e9),
        ("１２５M", 125e6),
    ],
)
def test_spellings(cell, value):
    assert read_numbers(pd.Series([cell]), count=True).values[0] == value


def test_an_ambiguous_comma_follows_the_table_or_is_refused():
    cells = pd.Series(["1,300M", "7B"], name="size")
    assert read_numbers(cells, count=True, table_mark=".").values[0] == 1.3e9
    assert read_numbers(cells, count=True, table_mark=",").values[0] == 1.3e6
    with pytest.raises(UserError, match="'1,300M', whose comma could mark thousands or decimals"):
        read_numbers(cells, count=True)


def test_a_point_groups_thousands_where_the_table_has_decimal_commas(read, values):
    assert values(read("N;D;loss\n125.000;900.000;3,25\n")) == [[125_000, 900_000, 3.25]]
