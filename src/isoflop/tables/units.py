"""Refuses columns whose values cannot be what their names say, since a law fitted to them would look fine."""

import itertools
import math
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from isoflop.counts import format_count, format_flops
from isoflop.errors import UserError
from isoflop.laws.form import Floats, floats
from isoflop.tables.names import COMPUTE, Column, compute_field, flag, is_perplexity
from isoflop.tables.numbers import Mask, median

SMALLEST_COUNT = 1000
TOKENS_PER_PARAM = (1e-2, 1e6)
"""A table's median must be within these bounds. Real sweeps lie between 1 and a few thousand."""
UNIFORM_GUESS_LOSS = 13
"""A uniform guess among 440,000 tokens scores this many nats."""
FAR_FROM_6ND = 100
OUTLIER_FACTOR = 5
COUNT_UNITS = (1.0, 1e3, 1e6, 1e9, 1e12)
_COMPUTE_UNITS = (1.0, 1e9, 1e12, 1e15, 1e18, 8.64e19, 1e21)


def _with_factor(field: str, column: Column, factor: float) -> str:
    return flag("column", field, f"{column.name}*{format_flops(column.scale * factor)}")


def check_counts(frame: pd.DataFrame, columns: Mapping[str, Column], are_runs: bool) -> None:
    for field in ("params", "params_total", "tokens", "unique_tokens"):
        # A loss curve may start after a few hundred tokens, but no model has so few parameters.
        typical = frame[field].quantile(0 if field == "params" else 0.5) if field in columns else np.nan
        if typical < SMALLEST_COUNT:
            raise _wrong_unit(frame, columns, field, f"row {frame[field].idxmin()} has {frame[field].min():g}")
    ratios = frame["tokens"] / frame["params"]
    ratio = ratios.median()
    too_few_tokens = are_runs and ratio < 0.1 and ratios.max() < 1
    if too_few_tokens or not TOKENS_PER_PARAM[0] < ratio < TOKENS_PER_PARAM[1]:
        field = "tokens" if ratio < 1 else "params"
        if not ({"params", "tokens"} <= columns.keys() or (ratio >= 1 and field in columns)):
            field = compute_field(columns)
        raise _wrong_unit(frame, columns, field, f"the typical row has {ratio:.2g} tokens for each parameter")


def _wrong_unit(frame: pd.DataFrame, columns: Mapping[str, Column], field: str, evidence: str) -> UserError:
    factors, params, tokens = _likeliest_units(frame, columns)
    if field in ("params_total", "unique_tokens"):
        # The least unit that holds all the active parameters, or the unit nearest to one epoch.
        bound = params if field == "params_total" else tokens / 100
        factors[field] = next((unit for unit in COUNT_UNITS if unit * frame[field].median() >= 0.99 * bound), 1.0)
    flags = " ".join(_with_factor(name, columns[name], factor) for name, factor in factors.items() if factor != 1)
    run = f"{format_count(params, 2)} parameters on {format_count(tokens, 2)} tokens"
    remedy = f"If the typical run is {run}, add {flags}. Otherwise write" if flags else "Write"
    return UserError(
        f"{columns[field].name!r} looks like {'PF-days or exaFLOPs' if field in COMPUTE else 'millions or billions'}, "
        f"not a plain count: {evidence}. {remedy} the values in full, "
        f"or name another column with --column {field}=NAME."
    )


def _likeliest_units(frame: pd.DataFrame, columns: Mapping[str, Column]) -> tuple[dict[str, float], float, float]:
    """Guess the units of the two columns that give N and D together, and return the typical N and D under them.

    The units are empty where none gives a plausible number of tokens per parameter.
    """
    pair = [field for field in ("params", "tokens", compute_field(columns)) if field in columns][:2]
    params, tokens, smallest = frame["params"].median(), frame["tokens"].median(), frame["params"].min()
    stated = frame[compute_field(columns)].median() if compute_field(columns) in columns.keys() - pair else np.nan
    plausible = []
    for units in itertools.product(*(_COMPUTE_UNITS if field in COMPUTE else COUNT_UNITS for field in pair)):
        factors = dict(zip(pair, units, strict=True))
        of_params = factors.get("params", units[1] / units[0])
        n, d = params * of_params, tokens * factors.get("tokens", units[1] / units[0])
        if 0.5 < d / n < 2e4 and smallest * of_params >= SMALLEST_COUNT and n < 1e13:
            # Best is what agrees with a stated compute, then the fewest units, then 20 tokens each for 300M parameters.
            oddity = abs(math.log(d / n / 20)) + abs(math.log(n / 3e8)) / 2 + 2 * sum(unit != 1 for unit in units)
            plausible.append((not 0.1 < stated / (6 * n * d) < 10, oddity, (factors, n, d)))
    return min(plausible, key=lambda one: one[:2])[2] if plausible else ({}, params, tokens)


@np.errstate(all="ignore")
def ratio_to_6nd(given: pd.DataFrame, field: str) -> Floats:
    """Divide a stated compute by 6ND. The ratio is NaN in a row that lacks one of the three."""
    ratio = floats(given[field] / (6 * given["params"] * given["tokens"]))
    return np.where(np.isfinite(ratio) & (ratio > 0), ratio, np.nan)


def is_not_6nd(ratios: Floats) -> bool:
    return abs(math.log(median(ratios, 1.0))) > 0.05


def check_compute(ratios: Floats, field: str, column: Column) -> list[str]:
    """Refuse a compute in another unit, and return a note for one that is only counted in another way."""
    typical = median(ratios, 1.0)
    if 1 / FAR_FROM_6ND < typical < FAR_FROM_6ND:
        note = f"{column.name!r} is typically {typical:.2f} times 6ND, by which laws count compute."
        return [note] if is_not_6nd(ratios) else []
    factor = min(_COMPUTE_UNITS, key=lambda unit: abs(math.log(typical * unit)))
    fits = np.mean(np.abs(np.log(ratios[np.isfinite(ratios)] * factor)) < math.log(3)) > 0.8
    remedy = f"Give its unit with {_with_factor(field, column, factor)}" if fits else "Check the units of all three"
    raise UserError(
        f"{column.name!r} is typically {typical:.2g} times 6 × params × tokens. {remedy}, "
        f"or, if it is not a run's training FLOPs, leave it out with --column {field}=."
    )


def outliers(ratios: Floats, params: Floats, field: str, column: Column) -> Mask:
    """Mark the few rows whose compute, N or D must be mistyped. If they are many, refuse the column."""
    far: Mask = np.abs(np.log(ratios / median(ratios, 1.0))) > math.log(OUTLIER_FACTOR)
    if not far.any():
        return far
    # Attention and embeddings can make up most of a small model's compute, but they change only with its size.
    logs = pd.Series(np.log(ratios)).iloc[np.argsort(params, kind="stable")].dropna()
    off = (logs - logs.rolling(5, min_periods=1, center=True).median()).abs()
    outlier: Mask = far & (off.reindex(range(len(far))) > math.log(OUTLIER_FACTOR)).to_numpy()
    if (off > math.log(2)).sum() > max(1, len(off) / 4):
        raise UserError(
            f"{column.name!r} runs from {np.nanmin(ratios):.2g} to {np.nanmax(ratios):.2g} times 6 × params × tokens, "
            f"so it is not each row's training FLOPs. Leave it out with --column {field}=."
        )
    return outlier


def epoch_notes(frame: pd.DataFrame, columns: Mapping[str, Column]) -> list[str]:
    epochs = next((name for name in map(str, frame) if re.search(r"(?i)(^|[_./ ])epochs?$", name)), None)
    if epochs and "unique_tokens" not in columns and frame[epochs].dtype.kind in "iuf" and frame[epochs].max() > 1.5:
        return [f"{epochs!r} suggests repeated data. Add a unique_tokens column, or all tokens count as fresh."]
    return []


def check_loss(loss: pd.Series, column: Column) -> None:
    finite = loss[np.isfinite(loss)]
    too_high = finite.median() > UNIFORM_GUESS_LOSS or (finite.min() > 6 and finite.quantile(0.75) > UNIFORM_GUESS_LOSS)
    if is_perplexity(column.name) or (too_high and not column.chosen):
        raise UserError(
            f"{column.name!r} looks like perplexity, not loss: it runs from {finite.min():.3g} to {finite.max():.3g}. "
            f"Use --column 'perplexity={column.name}' to fit its logarithm"
            + ("." if is_perplexity(column.name) else f", or --column 'loss={column.name}' if it is a loss.")
        )
