"""The saved workspace that lays a study out."""

import re
from typing import Any

import wandb_workspaces.reports.v2.interface as wr
import wandb_workspaces.workspaces as ws

from isoflop.study.folder import Study
from isoflop.tracking.client import group
from isoflop.tracking.fit_run import CHARTS, TABLES

MAX_RUNS = 100
"""W&B draws ten unless it is told otherwise."""
COLUMNS = (
    *(f"config:{name}.value" for name in ("budget", "params", "tokens", "seed", "data")),
    *(f"summary:{name}" for name in ("status", "loss", "flops_per_second", "mfu")),
)


def _curve(title: str, x: str, y: str, log_y: bool = False) -> wr.LinePlot:
    return wr.LinePlot(title=title, x=x, y=[y], log_x=True, log_y=log_y, max_runs_to_show=MAX_RUNS)


def _runs(title: str, x: str, y: str, colour: str) -> wr.ScatterPlot:
    return wr.ScatterPlot(
        title=title, x=wr.Config(x), y=wr.SummaryMetric(y), z=wr.Config(colour), log_x=True, log_z=True
    )


def _sections(study: Study) -> dict[str, list[Any]]:
    charts = [
        wr.CustomChart(
            query={"summaryTable": {"tableKey": f"{key}_table"}},
            chart_name=chart.preset,
            chart_fields=chart.fields,
            chart_strings={"title": chart.title},
        )
        for key, chart in CHARTS.items()
    ]
    experts = [
        _curve("Balance loss", "tokens", "experts/balance_loss"),
        _curve("The busiest expert's load", "tokens", "experts/load"),
    ]
    return {
        "Finished runs": [
            _runs("Loss against size, by budget", "params", "loss", "budget"),
            _runs("Loss against compute, by size", "flops", "loss", "params"),
        ],
        "Fit": [*charts, *(wr.WeavePanelSummaryTable(table_name=key) for key in TABLES)],
        "Curves": [
            _curve(f"{title} against {axis}", x, metric, log_y=True)
            for title, metric in (("Training loss", "train/loss"), ("Held-out loss", "val/loss"))
            for axis, x in (("tokens", "tokens"), ("FLOPs", "flops"))
        ],
        "Optimiser": [
            _curve("Learning rate", "tokens", "train/lr"),
            _curve("Gradient norm", "tokens", "train/grad_norm", log_y=True),
        ],
        "Speed": [
            _runs("MFU against size", "params", "mfu", "budget"),
            _runs("FLOP/s against size", "params", "flops_per_second", "budget"),
            _curve("Tokens per second", "tokens", "speed/tokens_per_second"),
            _curve("MFU", "tokens", "speed/mfu"),
        ],
        **({"Experts": [*experts]} if study.identity.model.experts else {}),
    }


def workspace(study: Study, entity: str, project: str) -> ws.Workspace:
    return ws.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w .,=+-]", "", group(study)),  # W&B refuses emoji here
        sections=[ws.Section(name=name, panels=panels, is_open=True) for name, panels in _sections(study).items()],
        settings=ws.WorkspaceSettings(x_axis="tokens", max_runs=MAX_RUNS),
        runset_settings=ws.RunsetSettings(
            filters=ws.And(ws.Config("study_uid") == study.identity.uid), pinned_columns=list(COLUMNS)
        ),
    )
