import pytest
from hypothesis import given, strategies as st

from isoflop.counts import format_count, format_duration, format_flops, parse_count, parse_duration
from isoflop.errors import UserError


@pytest.mark.parametrize(("typed", "value"), [("7e9", 7e9), ("7B", 7e9), (" 1.1b", 1.1e9), ("1.4T", 1.4e12), (3, 3)])
def test_counts_are_exact(typed, value):
    assert parse_count(typed) == value


@pytest.mark.parametrize("typed", ["0", "-1", "nan", "inf", "1e999", "", "B", "7 billion", "sNaN"])
def test_only_positive_finite_numbers_pass(typed):
    with pytest.raises(UserError, match="--flops"):
        parse_count(typed, "--flops")


@given(st.floats(1e-3, 1e30))
def test_what_is_printed_can_be_typed(value):
    assert parse_count(format_count(value)) == pytest.approx(value, rel=0.006)
    assert parse_count(format_flops(value)) == pytest.approx(value, rel=0.006)


def test_rounding_carries_into_the_next_unit():
    assert (format_count(999_600), format_flops(9.999e23)) == ("1M", "1e24")
    assert [format_duration(seconds) for seconds in (2.5, 150, 7200, 864_000)] == [
        "2.5 s",
        "2.5 min",
        "2.0 h",
        "10.0 days",
    ]


@pytest.mark.parametrize(
    ("typed", "unit", "value"),
    [
        ("30m", "hours", 0.5),
        ("30M", "hours", 0.5),
        ("5m", "minutes", 5),
        ("1h30m", "minutes", 90),
        ("1 hour 30 min", "hours", 1.5),
        ("1-12:00:00", "days", 1.5),
        ("04:30:00", "minutes", 270),
        ("1-12", "hours", 36),
        ("1.1h", "minutes", 66),
        ("2 weeks", "days", 14),
        ("2wk", "days", 14),
        ("36h", "days", 1.5),
        ("2min", "seconds", 120),
        (1.5, "hours", 1.5),
        ("1e-3", "hours", 0.001),
        ("2K", "hours", 2000),
    ],
)
def test_durations(typed, unit, value):
    assert parse_duration(typed, unit) == value


@pytest.mark.parametrize("typed", ["1:30", "7B", "3 months", "1h30", "-1h", "0s", "", "h", "nan", True])
def test_what_is_no_duration_or_could_be_two_is_refused(typed):
    with pytest.raises(UserError, match="--it"):
        parse_duration(typed, "hours", "--it")


def test_months_are_never_taken_for_minutes():
    with pytest.raises(UserError, match="minutes or months"):
        parse_duration("3m", "days")
