"""Fit a study or a table, and write fit.json."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from isoflop.errors import UserError
from isoflop.files import write_atomic, write_csv
from isoflop.fitting import diagnostics, pooling
from isoflop.fitting.accuracy import accuracy_stage
from isoflop.fitting.backtest import tested_law
from isoflop.fitting.curves import all_series, approach_1, approach_2
from isoflop.fitting.forecast import CONSTANTS
from isoflop.fitting.noise import MOST_RESAMPLED
from isoflop.fitting.parametric import Constraints, approach_3, one_variable_law
from isoflop.fitting.runs import Runs, records
from isoflop.fitting.screen import Excluded, screen
from isoflop.fitting.sources import COUNTINGS, Origin, Source, read_source, usable_runs, with_budgets
from isoflop.fitting.support import why_degenerate, why_too_few, why_unfit
from isoflop.laws.form import Form
from isoflop.laws.law import Z95, Law
from isoflop.laws.load import FIT_FILE, FORMAT, law_from_document, load_law
from isoflop.tables.wandb_project import SCHEME


class Options(TypedDict, total=False):
    out: str | os.PathLike[str] | None
    """The folder for fit.json. A study's default is its own folder; without it, a table's fit is not saved."""
    keep_all: bool
    """Keep every sweep run with a finite loss: the diverged, the starved, every learning rate and every series."""
    columns: Mapping[str, str] | None
    where: Mapping[str, str] | None
    held_out: str | None
    """Fit the loss on this held-out set."""
    counting: str | None
    """How a table counts N, for the record: matmul, total or non-embedding."""
    tie_exponents: bool
    alpha: float | None
    beta: float | None
    floor: bool
    """These four constrain Approach 3 only."""
    base: Law | str | os.PathLike[str] | None
    """Hold the dense, single-epoch law at this one, and fit only what repeats or experts add."""
    accuracy: Mapping[str, float | None] | None
    """Benchmark columns, each with its chance level or None. The default is every column named acc or accuracy."""


def fit(source: Source, **options: Unpack[Options]) -> Law:
    """The forecast from a study, a file, a DataFrame or wandb://ENTITY/PROJECT. Its `document` is all of fit.json.

    Raises UserError if the runs cannot support a law; `fit_document` then still gives what they do support.
    """
    return law_from_document(fit_document(source, **options))


def fit_document(source: Source, **options: Unpack[Options]) -> dict[str, Any]:
    """What fit.json holds. An approach that the runs cannot support is None, and a warning says why."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"fit() has no option {min(unknown)!r}")
    origin = read_source(source, options.get("columns"), options.get("where"), options.get("held_out"))
    return fit_origin(origin, options)


def fit_origin(origin: Origin, options: Options) -> dict[str, Any]:
    """`fit_document`, for a source that has been read."""
    base = _base(origin, options)
    constraints = Constraints(
        options.get("tie_exponents", False), options.get("alpha"), options.get("beta"), options.get("floor", True), base
    )
    runs, excluded = usable_runs(origin, options.get("keep_all", False))
    pooled = pooling.several(origin, runs) if options.get("keep_all") else None
    if not options.get("keep_all"):
        pooling.check_one_series(origin, runs)
        runs, screened = screen(runs, origin.settings)
        excluded += screened
    runs = with_budgets(runs)
    if base and not (runs.repeats.any() or (runs.expansion > 1).any()):
        raise UserError("--base leaves nothing to fit: these runs neither repeat data nor have experts. Leave it out.")

    document = _provenance(origin, options) | _analysis(origin, runs, _listed(origin, excluded), constraints)
    document["accuracy"], refused = accuracy_stage(origin, runs, options.get("accuracy") or {})
    document["warnings"] += refused
    if pooled:
        document["warnings"].insert(0, f"{pooling.warning(pooled)} --keep-all pools them, so the law holds for none.")
    text = json.dumps(document, indent=1, allow_nan=False)
    if folder := saved_in(origin.folder, options):
        _save(folder, text, origin)
    return dict(json.loads(text))


def _base(origin: Origin, options: Options) -> Form | None:
    if not (named := options.get("base")):
        return None
    if (law := load_law(named)).loss_unit != origin.table.loss_unit:
        raise UserError(
            f"--base is a law in {law.loss_unit}, and these losses are in {origin.table.loss_unit}. Give another law."
        )
    return law.form


def saved_in(study: Path | None, options: Options) -> Path | None:
    """Where fit.json goes. A study's own is replaced only by a fit of its main loss on all its runs."""
    if out := options.get("out"):
        return Path(out).expanduser()
    return None if options.get("held_out") or options.get("where") or options.get("columns") else study


def _save(folder: Path, text: str, origin: Origin) -> None:
    try:
        if origin.table.source.startswith(SCHEME):  # a project changes, and this is what was fitted
            columns = {str(name): origin.text(str(name)) for name in origin.table.frame}
            write_csv(folder / "table.csv", list(columns), records(**columns))
        write_atomic(folder / FIT_FILE, text + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {folder / FIT_FILE}: {error.strerror}. Give --out another folder.") from error


def _provenance(origin: Origin, options: Options) -> dict[str, Any]:
    counting = options.get("counting")
    if counting and (counting not in COUNTINGS or origin.study):
        raise UserError(f"--counting says how a table counts N, and is one of {', '.join(COUNTINGS)}. A study knows.")
    base = options.get("base")
    recorded = {
        name: value for name, value in options.items() if name not in ("out", "base") and value not in (None, {})
    }
    return {
        "format": FORMAT,
        "name": origin.name,
        "source": origin.table.source,
        "digest": origin.table.digest,
        "columns": origin.table.columns,
        "reading": origin.reading,
        "loss_unit": origin.table.loss_unit,
        "options": {"keep_all": False, "tie_exponents": False, "floor": True}
        | recorded
        | ({"base": load_law(base).name} if base else {}),
        "counting": counting or origin.counting(),
        "study": origin.study,
        "notes": origin.table.notes,
    }


def _listed(origin: Origin, excluded: Sequence[Excluded]) -> list[dict[str, Any]]:
    """Every row that was left out, by its number in the source."""
    at = np.array([entry.index for entry in excluded], np.intp)
    rows = records(
        **_identities(origin, at), **{name: origin.column(name)[at] for name in ("params", "tokens", "loss")}
    )
    listed = [row | {"kind": entry.kind, "reason": entry.reason} for row, entry in zip(rows, excluded, strict=True)]
    blank = dict.fromkeys(("row", "run", "params", "tokens", "loss"))
    listed += [blank | {"row": gone.row, "kind": "unusable", "reason": gone.reason} for gone in origin.table.dropped]
    return sorted(listed, key=lambda entry: entry["row"])


def _identities(origin: Origin, at: np.ndarray) -> dict[str, np.ndarray]:
    return {"row": origin.table.frame.index.to_numpy()[at], "run": origin.text("run")[at]}


def _analysis(origin: Origin, runs: Runs, excluded: list[dict[str, Any]], constraints: Constraints) -> dict[str, Any]:
    noise = diagnostics.seed_noise(runs)
    series = all_series(runs, noise)
    forecast, law, about_forecast = _forecast(runs, constraints.base)
    parts = {
        "parametric": approach_3(runs, constraints),
        "isoflop": approach_2(series[0]),
        "envelope": approach_1(series[0]),
        "forecast": forecast,
    }
    document: dict[str, Any] = {name: None if isinstance(part, str) else part for name, part in parts.items()}
    document["one_variable"] = one_variable_law(runs) if not law and why_unfit(runs, 0) else None
    document["profiles"] = [profile for one in series for profile in one.profiles()]
    warnings = _refusals(parts)
    if not any(document.values()):
        raise UserError(f"Nothing can be fitted to {len(runs)} usable run{'s' * (len(runs) > 1)}. {warnings[0]}")

    parametric = document["parametric"]
    others = diagnostics.other_countings(origin, runs, constraints) if parametric and not constraints.base else {}
    warnings += [
        *diagnostics.about_agreement(document, series[0]),
        *diagnostics.about_kinds(runs),
        *diagnostics.about_decay(parametric or {}),
        *about_forecast,
        *(warning for one in series[:4] for warning in diagnostics.about_curves(one, noise)),
        *diagnostics.about_exclusions(origin, excluded),
        *(diagnostics.about_strays(origin, runs, law) if law else ()),
        *diagnostics.about_checkpoints(origin, runs),
        *(diagnostics.about_counting(parametric["a"], others) if others else ()),
    ]
    return document | {
        "seed_noise": noise,
        "other_countings": others,
        "run_count": len(runs),
        "runs": _rows(origin, runs.thinned(MOST_RESAMPLED), law),
        "excluded": excluded,
        "warnings": warnings,
    }


def _refusals(parts: Mapping[str, dict[str, Any] | str]) -> list[str]:
    """One sentence for each reason, with all the approaches that it rules out."""
    refused: dict[str, list[str]] = {}
    for name, part in parts.items():
        if isinstance(part, str):
            refused.setdefault(part, []).append(diagnostics.APPROACHES[name])
    return [f"No result from {' or '.join(names)}. {reason}" for reason, names in refused.items()]


def _forecast(runs: Runs, base: Form | None) -> tuple[dict[str, Any] | str, Law | None, list[str]]:
    """The `forecast` part of fit.json or why there is none, its law, and its warnings."""
    if reason := why_too_few(runs, 2) if base else why_unfit(runs, CONSTANTS):
        return reason, None, []
    law, forecast = tested_law(runs, base)
    if not base and (reason := why_degenerate(law.form, runs)):
        return reason, None, []
    form, top = asdict(law.form), float(runs.compute_6nd.max())
    varying = [name for name in form if any(getattr(draw, name) != form[name] for draw in law.draws)]
    margin = Z95 * math.hypot(float(np.std([draw.a for draw in law.draws])), law.error.params_per_decade / math.log(10))
    document = {
        "form": form,
        "a": law.form.a,
        "b": law.form.b,
        "gamma": law.form.gamma,
        "gamma_without_prior": forecast.free_gamma,
        "residual_correlation": forecast.structure,
        "intervals": {
            name: [max(value - margin, 0), min(value + margin, 1)]
            for name, value in (("a", law.form.a), ("b", law.form.b))
        },
        "optima": [_optimum(law, top, distance) for distance in (1, 10, 100, 1000)],
        "span": asdict(law.span),
        "error": asdict(law.error),
        "tested_distance": law.tested_distance,
        "backtest": law.backtest,
        "draws": {name: [getattr(draw, name) for draw in law.draws] for name in varying},
    }
    return document, law, list(diagnostics.about_forecast(law, forecast, len(runs)))


def _optimum(law: Law, top: float, distance: float) -> dict[str, Any]:
    params, tokens = map(float, law.form.optimum(top * distance))
    answer = {"params": params, "tokens": tokens, "loss": float(law.form.loss(params, tokens))}
    return {"flops": top * distance, "distance": distance, **answer, "intervals": law.optimum_interval(top * distance)}


def _rows(origin: Origin, runs: Runs, law: Law | None) -> list[dict[str, Any]]:
    names = ("params", "tokens", "flops", "budget", "loss", "unique_tokens", "params_total", "experts", "group")
    predicted = law.form.loss(*runs.arguments) if law else np.full(len(runs), np.nan)
    return records(
        **_identities(origin, runs.index), **{name: getattr(runs, name) for name in names}, predicted=predicted
    )
