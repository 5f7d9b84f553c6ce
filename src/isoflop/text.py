"""Plain-text layout for everything that isoflop prints: tables, wrapped sentences, lists, plurals and intervals.

It imports no terminal library, since that would double the start-up time of `advise`.
"""

import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence

WIDTH = 100
_NUMBER = re.compile(r"[-+$]?[\d.,/]+(e-?\d+)?( ?[A-Za-z%]+)?")


def printable(text: str) -> str:
    """Replace control characters, so that a name from a user's file cannot drive the terminal or start a line."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)


def paragraphs(*blocks: Iterable[str]) -> str:
    """Join blocks of lines into text that is safe to print, with a blank line between blocks. Empty ones vanish."""
    return "\n\n".join(text for block in blocks if (text := "\n".join(map(printable, block))))


def wrap(sentence: str, first: str = "", rest: str = "  ") -> list[str]:
    """Break a sentence into lines, which start with `first` and then `rest`. Paths and options stay whole."""
    return textwrap.wrap(
        sentence, WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def bullets(title: str, sentences: Iterable[str]) -> list[str]:
    """The lines of a titled list, or none if there are no sentences."""
    lines = [line for sentence in sentences for line in wrap(sentence, "  - ", "    ")]
    return [title, *lines] if lines else []


def table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), title: str = "") -> list[str]:
    """The lines of an indented table, or none if there are no rows. Columns of bare numbers align right."""
    rows = list(rows)
    if not rows:
        return []
    columns = []
    for column in itertools.zip_longest(*([header] if header else []), *rows, fillvalue=""):
        numeric = all(_NUMBER.fullmatch(cell) for cell in column[bool(header) :] if cell)
        width = max(map(len, column))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in column])
    return [*filter(None, [title]), *(("  " + "   ".join(cells)).rstrip() for cells in zip(*columns, strict=True))]


def plural(count: int, noun: str) -> str:
    """A count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(items: Iterable[str], most: int = 6) -> str:
    """Join items with commas, and count those beyond the first `most`, as in "a, b and 3 more"."""
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def with_interval(value: float, interval: Sequence[float] | None, show: Callable[[float], str]) -> str:
    """An estimate and its interval if it has one, as in "2.31 [2.25, 2.38]"."""
    return show(value) + (f" [{show(interval[0])}, {show(interval[1])}]" if interval else "")
