"""Reads whether each row's run finished. Only a word that is known to say so counts."""

import re
import unicodedata

import pandas as pd

from isoflop.tables.names import key

_FINISHED = ("done", "finished", "completed", "complete", "success", "successful", "succeeded", "ok", "converged")
_NOT_FINISHED = (
    *("queued", "pending", "running", "failed", "crashed", "killed", "preempted", "cancelled", "canceled"),
    *("stopped", "timeout", "error", "oom", "aborted", "interrupted", "diverged"),
)
_EXIT_CODES = ("exitcode", "returncode", "exitstatus")
_YES, _NO = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0", "")


def _flag_word(name: str) -> str | None:
    """Return the status that a column of true and false is named for, as `finished` and `is_crashed` are."""
    word = key(name).removeprefix("is").removeprefix("has")
    return word if word in _FINISHED + _NOT_FINISHED else None


def _plain(cells: pd.Series) -> pd.Series:
    """Lower the cells' case, and strip the marks around a word, as in "Done." or "[OK]"."""
    codes, distinct = pd.factorize(cells)
    lower = (unicodedata.normalize("NFKC", cell).lower() for cell in distinct)
    plain = pd.Series([re.sub(r"^[^\w-]+|\W+$", "", cell) or cell for cell in lower], dtype=cells.dtype)
    return plain.take(codes).set_axis(cells.index)


def holds_statuses(cells: pd.Series, name: str) -> bool:
    """Tell from its values whether a column that is not named `status` holds statuses."""
    text = _plain(cells)
    if key(name) in _EXIT_CODES and text.eq("0").any():
        return True
    if _flag_word(name):
        return bool(text.isin(_YES + _NO).all())
    return bool(text.isin(_FINISHED).any() and text.isin(_FINISHED + _NOT_FINISHED).mean() > 0.5)


def read(cells: pd.Series, name: str) -> pd.Series:
    """Normalize a column of statuses, with "done" for every way to say finished."""
    status = _plain(cells)
    if key(name) in _EXIT_CODES:
        status = status.mask(status == "0", "done")
    if word := _flag_word(name):
        status = status.mask(status.isin(_YES), word)
        status = status.mask(status.isin(_NO), f"not {word}" if word in _FINISHED else "done")
    finished = status.isin(_FINISHED)
    # Where only the failures are marked, a blank is a run that finished.
    return status.mask(finished if finished.any() else status == "", "done")
