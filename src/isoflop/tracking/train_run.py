"""A training run as a W&B run: its config, curves and summary, which use the names of runs.csv."""

from collections.abc import Mapping
from typing import Any

from isoflop.config.fields import to_plain
from isoflop.planning.runs import Run
from isoflop.study import table
from isoflop.study.folder import Study
from isoflop.study.records import Point

CURVES = {
    "train/loss": "loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "lr",
    "val/loss": "validation_loss",
    "speed/tokens_per_second": "tokens_per_second",
    "speed/mfu": "mfu",
    "experts/balance_loss": "balance_loss",
    "experts/load": "expert_load",
}
"""CURVES maps each W&B metric to its field of a Point."""


def study_config(study: Study) -> dict[str, Any]:
    """Describe a study by names and ids only, since a path or a source's settings could hold a secret."""
    identity, manifest = study.identity, study.manifest
    return {
        "study": identity.name,
        "study_uid": identity.uid,
        "data": manifest.name,
        "data_id": manifest.id,
        "tokenizer_id": manifest.tokenizer_id,
        "vocab_size": manifest.vocab_size,
        "model": identity.model.name,
        "seq_len": identity.model.seq_len,
        "recipe": identity.recipe.name,
    }


def config(study: Study, run: Run) -> dict[str, Any]:
    """Collect what was decided before the run began."""
    row = table.row(study.manifest, run, "queued", None)
    planned = {key: value for key, value in row.items() if value is not None and key != "status"}
    hyper = {f"hyper_{key}": value for key, value in to_plain(run.hyper).items() if key not in planned}
    return planned | {"tokens_per_param": run.tokens / run.params} | study_config(study) | hyper


def history(run: Run, point: Point) -> dict[str, float]:
    values = {metric: getattr(point, field) for metric, field in CURVES.items()}
    axes = {"tokens": point.tokens, "flops": 6.0 * run.params * point.tokens}
    return axes | {metric: value for metric, value in values.items() if value is not None}


def summary(row: Mapping[str, Any], planned: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the status and the measurements out of a row of runs.csv."""
    return {key: value for key, value in row.items() if value is not None and key not in planned}
