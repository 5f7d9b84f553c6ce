"""Checks on the numbers in a question. Each takes a number or the text that a user typed, and the flag's name."""

from collections.abc import Mapping

from isoflop.counts import format_count, parse_count, parse_duration
from isoflop.errors import UserError

Number = float | str
"""A number such as 7e9, or text such as "7B"."""

# Far beyond any real run, and low enough that no product of these overflows.
LARGEST_COUNT = 1e30
LARGEST_FLOPS = 1e60


def amount(value: Number, flag: str, least: float = 1e-15, most: float = LARGEST_COUNT) -> float:
    number = parse_count(value, flag)
    if not least <= number <= most:
        bound = f"at least {format_count(least)}" if number < least else f"at most {format_count(most)}"
        raise UserError(f"{flag} must be {bound}, not {value}. Write it in full, such as 7e9 or 7B for 7 billion.")
    return number


def days_in(value: Number, flag: str) -> float:
    """Read a number of days, or a duration with its own unit, such as 36h."""
    return amount(parse_duration(value, "days", flag), flag)


def count(value: Number | None, flag: str, most: float = LARGEST_COUNT) -> float | None:
    """Read a number of parameters, tokens or FLOPs, if one was given."""
    return None if value is None else amount(value, flag, 1, most)


def is_zero(value: Number) -> bool:
    try:
        return float(value) == 0
    except ValueError:
        return False


def share(value: Number, flag: str) -> float:
    """A number from 0 to 1, which may be typed 40%."""
    typed = str(value).strip()
    try:
        number = float(typed.removesuffix("%")) / (100 if typed.endswith("%") else 1)
    except ValueError:
        number = -1
    if not 0 <= number <= 1:
        raise UserError(f"{flag} is a share from 0 to 1, not {typed}. Write 40 per cent as 0.4 or 40%.")
    return number


def at_most_one(options: Mapping[str, object], why: str) -> None:
    given = [flag for flag, value in options.items() if value is not None]
    if len(given) > 1:
        raise UserError(f"{' and '.join(given)} contradict each other: {why}")


def total_params(params_total: Number | None, params: float | None) -> float | None:
    total = count(params_total, "--params-total")
    if total is not None and (params is None or total < params):
        raise UserError(
            "--params-total counts all experts, so it needs a --params (the active ones) no larger than it."
        )
    return total
