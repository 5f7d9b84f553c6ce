"""Brings W&B up to date from a study's folder: on demand, or while a command trains."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from isoflop.config.schema import WandbConfig
from isoflop.study.folder import Study
from isoflop.tracking.process import environment, start_logger
from isoflop.tracking.result import SyncResult

WATCH_SECONDS = 1.0
SYNC_IDLE_SECONDS, FOLLOW_IDLE_SECONDS = 180.0, 30.0
"""The final sync is given up after this long without progress."""
FOLLOW_LIMIT_SECONDS = 60.0


def sync(
    study: Study | str | os.PathLike[str],
    *,
    watch: bool = False,
    is_active: Callable[[Study], bool] = lambda study: bool(study.live_claims()),
    mode: Literal["auto", "online", "offline"] = "auto",
    entity: str | None = None,
    project: str | None = None,
    say: Callable[[str], None] = lambda text: None,
) -> SyncResult:
    """Log what W&B lacks; with `watch`, for as long as the study `is_active`. Safe to repeat, and to run twice at once.

    `auto` goes online for a user who is logged in, whatever mode the study was trained in. `offline` is for a machine
    with no network, and does nothing where the study or WANDB_MODE has disabled W&B.
    A W&B that fails raises nothing: see the result's `problem`.
    """
    opened = study if isinstance(study, Study) else Study.open(Path(study))
    stored = opened.config().wandb
    if mode == "offline" and "disabled" in (stored.mode, os.environ.get("WANDB_MODE")):
        return SyncResult(str(opened.path), "disabled")
    settings = WandbConfig(mode=mode, entity=entity or stored.entity, project=project or stored.project)
    live = watch and is_active(opened)
    with start_logger([opened], settings, say, live) as process:
        while live and process.is_alive() and is_active(opened):
            if process.reports[0].mode == "offline":
                process.say_once("offline", "W&B: following the study offline. A live dashboard needs `wandb login`.")
            time.sleep(WATCH_SECONDS)
        return process.finish(SYNC_IDLE_SECONDS, math.inf)[0]


@contextmanager
def following(studies: Sequence[Study], settings: WandbConfig, say: Callable[[str], None]) -> Iterator[None]:
    """Log `studies` while the block runs, then their last runs and their fits, and say where they are.

    The end takes FOLLOW_LIMIT_SECONDS at most, and an exception skips it. `say` is also called from another thread.
    """
    if environment(settings).get("WANDB_MODE") == "disabled":
        yield
        return
    with start_logger(studies, settings, say, live=True) as process:
        yield
        for report in process.finish(FOLLOW_IDLE_SECONDS, FOLLOW_LIMIT_SECONDS):
            if report.runs or report.problem:
                say(str(report))
