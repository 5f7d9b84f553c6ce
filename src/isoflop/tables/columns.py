"""Detects which of a table's columns holds each field, by their names and their values."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from isoflop.counts import parse_count
from isoflop.errors import UserError
from isoflop.laws.form import Floats
from isoflop.tables import names, statuses
from isoflop.tables.names import COMPUTE, COUNTS, Column, flag, listed
from isoflop.tables.numbers import Numbers, is_blank, median, read_numbers, text_of
from isoflop.tables.rows import SAMPLE_ROWS
from isoflop.tables.units import COUNT_UNITS, FAR_FROM_6ND

Found = dict[str, Column]

_MIN_COUNT, _MIN_FLOPS = 2e4, 1e8  # above any width or depth, and any count of bytes that goes by the name C
_OTHER = {"params": "tokens", "tokens": "params"}


class _Sample:
    """Answers questions about the columns' values from rows taken evenly across the table."""

    def __init__(self, cells: pd.DataFrame) -> None:
        self.cells = cells
        self._parsed: dict[tuple[str, float], Numbers] = {}

    def rows(self, name: str) -> pd.Series:
        return self.cells[name].iloc[np.linspace(0, len(self.cells) - 1, min(len(self.cells), SAMPLE_ROWS)).astype(int)]

    def _numbers(self, column: Column) -> Numbers:
        if (at := (column.name, column.scale)) not in self._parsed:
            self._parsed[at] = read_numbers(self.rows(column.name), True, column.scale, ".")
        return self._parsed[at]

    def of(self, column: Column) -> Floats:
        values = self._numbers(column).values
        return np.where(np.isfinite(values) & (values > 0), values, np.nan)

    def is_text(self, name: str) -> bool:
        numbers = self._numbers(Column(name))
        return bool(numbers.unreadable.any() and np.isfinite(numbers.values).sum() <= numbers.unreadable.sum() / 10)

    def are_large(self, field: str, name: str) -> bool:
        return median(self.of(_named(field, name))) >= (_MIN_FLOPS if field in COMPUTE else _MIN_COUNT)

    def are_whole(self, name: str) -> bool:
        return not np.any(read_numbers(self.rows(name)).values % 1 > 0)

    def ratio(self, one: Column, other: Column) -> float:
        return median(self.of(one) / self.of(other))

    def same(self, one: str, other: str) -> bool:
        return one == other or text_of(self.cells[one]).equals(text_of(self.cells[other]))


def _named(field: str, name: str) -> Column:
    return Column(name, names.scale(field, name))


def detect_columns(cells: pd.DataFrame, chosen: Mapping[str, str], need_loss: bool) -> tuple[Found, list[str]]:
    """Return the column of each field that the table holds, and notes on the choice."""
    # W&B exports every column of a project, even those that none of these runs has.
    present = [name for name in map(str, cells) if name in chosen.values() or not is_blank(cells[name]).all()]
    values = _Sample(cells)
    notes: list[str] = []
    found = _by_name(present, chosen, values)
    if need_loss and not {"loss", "perplexity"} & found.keys() and (loss := _find_loss(present, found, values, notes)):
        found["loss"] = loss
    _resolve_params(found, values, notes)
    for field in ("params", "tokens"):
        if field not in found and field not in chosen and (column := _by_values(field, present, found, values)):
            found[field] = column
    if not {"params", "tokens"} <= found.keys() and not {*found, *chosen} & set(COMPUTE):
        # Small numbers under C are then a compute that lacks its unit, and are refused as that.
        small = [name for name in names.match_short("flops", present) if not values.is_text(name)]
        found |= {"flops": _unambiguous("flops", small, values)} if small else {}
    _check_required(found, list(map(str, cells)), present, need_loss)
    _resolve_compute(found, values, notes)
    for field in ("params", "tokens"):
        if field not in found and field not in chosen:
            _check_unread(field, present, found, values)
        elif not {field, f"{field}_active"} & chosen.keys() and f"{field}_active" not in found:
            _check_alternatives(field, present, found, values)
    return found, notes


def _unread(present: Sequence[str], found: Found) -> list[str]:
    read = {column.name for column in found.values()}
    return [name for name in present if name not in read]


def _chosen(field: str, typed: str, present: Sequence[str]) -> Column:
    if field not in names.KNOWN:
        known = ", ".join(names.KNOWN)
        raise UserError(f"--column {field}={typed}: {field!r} is not a column that can be set. Use {known}.")
    name, _, factor = (typed, "", "") if typed in present else typed.partition("*")
    name = names.find(name.strip(), present, f"--column {field}")
    if factor:
        return Column(name, parse_count(factor, f"The factor in --column {field}={typed}"), chosen=True)
    return Column(name, names.scale(field, name), chosen=True)


def _unambiguous(field: str, found: Sequence[str], values: _Sample) -> Column:
    if not all(values.same(found[0], other) for other in found[1:]):
        # The likeliest come first: a held-out loss, and a plain name.
        ranked = sorted(found, key=lambda name: (not re.search("(?i)val|smooth", name), len(name)))
        example = flag("column", field, ranked[0])
        raise UserError(f"Several columns could be the {field}: {listed(ranked, 10)}. Choose one, as in {example}.")
    return _named(field, found[0])


def _by_name(present: Sequence[str], chosen: Mapping[str, str], values: _Sample) -> Found:
    found = {field: _chosen(field, typed, present) for field, typed in chosen.items() if typed}
    free = _unread(present, found)
    for field in (field for field in names.STANDARD if field not in chosen):
        pool = present if field in (*COUNTS[1:4], "bits_per_byte") else free
        matches = names.match_standard(field, pool)
        while field not in (*names.LABELS, "seed") and (text := set(filter(values.is_text, matches))):
            pool = [name for name in pool if name not in text]
            matches = names.match_standard(field, pool)
        if matches := matches or [name for name in names.match_short(field, pool) if values.are_large(field, name)]:
            found[field] = _unambiguous(
                field, matches if field in ("params", "tokens", "flops") else matches[:1], values
            )
    if "status" not in found and "status" not in chosen:
        unread = [name for name in _unread(present, found) if values.cells[name].dtype.kind != "f"]
        if name := next((n for n in unread if statuses.holds_statuses(text_of(values.rows(n)), n)), None):
            found["status"] = Column(name)
    return found


def _find_loss(present: Sequence[str], found: Found, values: _Sample, notes: list[str]) -> Column | None:
    free = _unread(present, {field: column for field, column in found.items() if column.chosen})
    matches = names.losses(free)
    matches = [name for name in matches if not values.is_text(name)] or matches
    if plain := [name for name in matches if names.key(name) == "loss"]:
        # A study's loss_<set> columns are parts of its loss. But beside val_loss, a plain loss may be the training one.
        others = [name for name in matches if name not in plain and not name.startswith("loss_")]
        matches = plain + [name for name in others if names.KINDS_OF_LOSS & set(names.words(name))]
        if unused := [name for name in others if name not in matches]:
            notes.append(f"The loss is {matches[0]!r}, not {listed(unused)}. --column loss=NAME chooses another.")
    if not matches and "L" in free and not values.are_whole("L"):  # whole numbers are layers, or a length
        return Column("L")
    if not matches and "bits_per_byte" in found:
        return Column(found["bits_per_byte"].name)
    matches = matches or [name for name in names.in_other_units(free) if not values.are_whole(name)]
    if len(matches) == 1 and {"train", "training"} & set(names.words(matches[0])):
        notes.append(
            f"The loss is {matches[0]!r}. A training loss is noisier than a held-out one, and hides overfitting."
        )
    return _unambiguous("loss", matches, values) if matches else None


def _resolve_params(found: Found, values: _Sample, notes: list[str]) -> None:
    """Make `params` the N of C = 6ND, which for a mixture of experts is the active count."""
    active, params = found.get("params_active"), found.get("params")
    if active and params and not active.chosen and "eff" in active.name.lower() and values.ratio(active, params) > 1:
        del found["params_active"]  # what the model is worth, not what it computes with
    elif active and (active.chosen or not (params and params.chosen)):
        found["params"] = active
        if params and not values.same(params.name, active.name):
            found.setdefault("params_total", params)
            notes.append(f"N is the active count, {active.name!r}; the total is {found['params_total'].name!r}.")
    elif active and params and not values.same(params.name, active.name):
        del found["params_active"]
        notes.append(f"N is {params.name!r}, as asked, though {active.name!r} suggests mixtures of experts.")
    elif not params and (counts := [found[field] for field in COUNTS[2:4] if field in found]):
        _unambiguous("params", [column.name for column in counts], values)
        found["params"] = counts[0]


def _implied(field: str, found: Found, values: _Sample) -> Floats | None:
    """Derive N or D from C = 6ND, if the table gives the other two."""
    compute = found.get("flops") or found.get("budget")
    return values.of(compute) / (6 * values.of(found[_OTHER[field]])) if compute and _OTHER[field] in found else None


def _matching_unit(values: Floats, wanted: Floats, within: float, units: Sequence[float] = (1,)) -> float | None:
    """Return the unit in which `values` rise and fall with `wanted`, and stay `within` a factor of them."""
    known = np.isfinite(values / wanted)
    gaps = np.log(values / wanted)[known]
    if 2 * known.sum() <= np.isfinite(wanted).sum() or gaps.std() > np.log(wanted[known]).std() / 2 + 0.02:
        return None
    return next((unit for unit in units if np.quantile(np.abs(gaps + math.log(unit)), 0.9) < math.log(within)), None)


def _by_values(field: str, present: Sequence[str], found: Found, values: _Sample) -> Column | None:
    """Find N or D under a name that only mentions it, or else under a short name whose numbers lack their unit."""
    unread, implied = _unread(present, found), _implied(field, found, values)
    matches = [name for name in names.match_mentions(field, unread) if values.are_large(field, name)]
    small = [name for name in names.match_short(field, unread) if not values.is_text(name)]
    if implied is not None:
        matches = [name for name in matches if 0.1 < median(values.of(_named(field, name)) / implied) < 10]
        small = [name for name in small if _matching_unit(values.of(_named(field, name)), implied, 4, COUNT_UNITS)]
    return _unambiguous(field, matches or small, values) if matches or small else None


def _check_required(found: Found, header: Sequence[str], present: Sequence[str], need_loss: bool) -> None:
    missing = [field for field in ("params", "tokens") if field not in found]
    lacks_loss = need_loss and not {"loss", "perplexity"} & found.keys()
    if len(missing) > bool(found.keys() & COMPUTE):
        problem, field = "The table needs two of params, tokens and flops", missing[0]
    elif lacks_loss and (perplexity := next(filter(names.is_perplexity, present), None)):
        raise UserError(
            f"The table has perplexity, not loss. Use --column 'perplexity={perplexity}' to fit its logarithm."
        )
    elif lacks_loss:
        problem, field = "The table needs a loss", "loss"
    else:
        return
    shown = [name if name in present else f"{name} (empty)" for name in header]
    raise UserError(f"{problem}, and its columns are {listed(shown)}. Name the right one with --column {field}=NAME.")


def _resolve_compute(found: Found, values: _Sample, notes: list[str]) -> None:
    """Drop a `flops` far from a budget that agrees with 6ND, since it is a rate or the cost of one step."""
    if {"params", "tokens", *COMPUTE} <= found.keys() and not found["flops"].chosen:
        exact = 6 * values.of(found["params"]) * values.of(found["tokens"])
        flops, budget = (abs(math.log(median(values.of(found[field]) / exact))) for field in COMPUTE)
        if budget < math.log(2) and flops > math.log(FAR_FROM_6ND):
            name = found.pop("flops").name
            notes.append(f"{name!r} is far from 6ND and from {found['budget'].name!r}, so it was not read.")


def _check_unread(field: str, present: Sequence[str], found: Found, values: _Sample) -> None:
    """Refuse to derive N or D if an unread column could hold it, whatever its name."""
    implied = _implied(field, found, values)
    assert implied is not None
    for name in _unread(present, found):
        column = _named(field, name)
        # Steps of a million tokens look like tokens in millions.
        units = (1.0,) if re.search("(?i)step|iter", name) else COUNT_UNITS
        near = 4 if names.match_mentions(field, [name]) else 1.5
        if unit := _matching_unit(values.of(column), implied, 4) or _matching_unit(
            values.of(column), implied, near, units
        ):
            typed = name if unit == 1 else f"{name}*1e{round(math.log10(unit * column.scale))}"
            raise UserError(
                f"No column is named for the {field}, but {name!r} could hold them. If so, add "
                f"{flag('column', field, typed)}. To work them out from C = 6ND instead, add --column {field}=."
            )


def _check_alternatives(field: str, present: Sequence[str], found: Found, values: _Sample) -> None:
    """A far smaller count beside N may be the active one, and a short name for D may be the size of the corpus."""
    if field == "tokens" and not names.match_short(field, [found[field].name]):
        return
    unread, ours = _unread(present, found), found[field]
    others = [name for name in names.match_mentions(field, unread) if values.are_large(field, name)]
    implied = _implied(field, found, values)
    if implied is not None and _matching_unit(values.of(ours), implied, 1.1):
        return
    if implied is not None:
        others += [name for name in unread if _matching_unit(values.of(_named(field, name)), implied, 1.1)]
    for name in others:
        ratios = values.of(_named(field, name)) / values.of(ours)
        if np.sum(ratios < 0.5) > np.isfinite(ratios).sum() / 4 or (field == "tokens" and median(ratios) > 2):
            active = f", or {flag('column', 'params_active', name)} for a mixture of experts" * (field == "params")
            raise UserError(
                f"Both {ours.name!r} and {name!r} could be the {field}, and they differ by over 2x. Choose the count "
                f"to use in C = 6ND: {flag('column', field, ours.name)} or {flag('column', field, name)}{active}."
            )
