"""Counts and durations as people type and read them: 7e9, 7B, 1.4T, 30m."""

import math
import re
from decimal import Decimal, DecimalException

from isoflop.errors import UserError

SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
SECONDS = {
    name: length
    for names, length in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w wk wks week weeks", 604800),
    )
    for name in names.split()
}
_PART = re.compile(r"(\d+\.?\d*|\.\d+) ?([a-z]+) ?")


def parse_count(text: str | float, name: str = "the count") -> float:
    """Read a positive, finite number. `name` is what an error calls it, such as "--params"."""
    typed = str(text).strip()
    scale = SUFFIXES.get(typed[-1:].upper())
    try:
        # Decimal, so that 1.1B is exactly 1100000000.
        value = float(Decimal(typed[:-1]) * scale if scale else Decimal(typed))
    except (DecimalException, ValueError):
        raise UserError(f"{name} is {typed!r}, which is not a number. Write it like 7e9, 7B or 1.4T.") from None
    if not 0 < value < math.inf:
        raise UserError(f"{name} must be a positive, finite number, not {typed}.")
    return value


def parse_duration(text: str | float, unit: str, name: str = "the duration") -> float:
    """Read 30m, 1h30m, Slurm's 1-12:00:00 or a bare number of `unit`s, and return it in `unit`, such as "hours"."""
    typed = str(text).strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", typed):
        parts = list(zip(clock.groups("0"), "dhms", strict=True))
    elif clock := re.fullmatch(r"(\d+)-(\d+)(?::([0-5]\d))?", typed):
        parts = list(zip(clock.groups("0"), "dhm", strict=True))
    elif re.fullmatch(r"[-+0-9._e]+k?", typed):
        return parse_count(typed, name)
    else:
        parts = [] if _PART.sub("", typed) else _PART.findall(typed)
    if not parts or any(suffix not in SECONDS for _, suffix in parts):
        raise UserError(
            f"{name} is {str(text)!r}, which is not a duration. Give {unit}, or write 90s, 30m, 1h30m or 7d."
        )
    if unit == "days" and [suffix for _, suffix in parts] == ["m"]:
        raise UserError(f"{name} is {str(text)!r}, which could be minutes or months. Write it like 30min or 90d.")
    return parse_count(str(sum(Decimal(number) * SECONDS[suffix] for number, suffix in parts) / SECONDS[unit]), name)


def format_count(value: float, digits: int = 3) -> str:
    """Write a count like 1.4T, 70B or 9.5K, and in scientific notation from a thousand trillion."""
    rounded = float(f"{value:.{digits}g}")
    if not abs(rounded) < 1e15:
        return format_flops(value, digits)
    for suffix in "TBMK":
        if abs(rounded) >= SUFFIXES[suffix]:
            return f"{rounded / SUFFIXES[suffix]:g}{suffix}"
    return f"{rounded:g}"


def format_flops(value: float, digits: int = 3) -> str:
    """Write a number like 1e24 or 5.88e23."""
    if not math.isfinite(value):
        return str(value)
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def format_factor(value: float, digits: int = 2) -> str:
    """Write a factor like 2.3x or 12,000x."""
    return f"{float(f'{value:.{digits}g}'):,.8g}x"


def format_duration(seconds: float) -> str:
    for unit, length, shown_below in (("s", 1, 100), ("min", 60, 100), ("h", 3600, 72)):
        if seconds < shown_below * length:
            return f"{seconds / length:.{1 if seconds < 10 * length else 0}f} {unit}"
    return f"{seconds / 86400:,.1f} days"
