"""Reads the runs of a Weights & Biases project as a table."""

import os
import re
from typing import Any

import pandas as pd

from isoflop.errors import UserError, one_line
from isoflop.tables.formats import check_length, from_records

SCHEME = "wandb://"


def read_project(address: str) -> pd.DataFrame:
    """Return a row for each run, oldest first: its id, name and state, its config and its summary."""
    path = address.removeprefix(SCHEME).strip("/")
    if not re.fullmatch(r"[^/]+/[^/]+", path):
        raise UserError(f"{address} does not name a project. Write it as {SCHEME}ENTITY/PROJECT.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    records: dict[str, dict[str, Any]] = {}
    count, cause = None, "the list ended early"
    try:
        # Without lazy=False the client makes one more request for each run's config and summary.
        runs = wandb.Api().runs(path, order="+created_at", per_page=200, lazy=False)
        check_length(count := len(runs))
        for run in runs:
            if run.id in records:  # the client starts again where a page has no cursor, and would never end
                break
            records[run.id] = _record(run)
        # It takes a page that is empty or null for the last.
        if len(records) >= count and not runs.more:
            return from_records(dict(enumerate(records.values(), 1)))
    except UserError:
        raise
    except Exception as error:  # the client's errors have no common kind
        cause = one_line(error)
    if count is None:
        raise UserError(
            f"Cannot read {address}: {cause}. Check the name, that you may see the project, and `wandb login`; "
            "or export the runs as CSV."
        )
    raise UserError(
        f"Cannot read all of {address}: W&B gave {len(records)} of its {count} runs ({cause}). "
        "Try again, or export the runs as CSV."
    )


def _record(run: Any) -> dict[str, Any]:
    config = {key: value for key, value in run.config.items() if not key.startswith("_")}
    summary = {key: value for key, value in run.summary_metrics.items() if not key.startswith("_")}
    # What a run logged outranks what it was asked to do. The request stays, under config.<key>.
    config = {f"config.{key}" if key in summary else key: value for key, value in config.items()}
    return {"run_id": run.id, "name": run.name, "group": run.group, **config, **summary, "state": run.state}
