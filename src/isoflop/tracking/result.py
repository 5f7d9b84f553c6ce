"""What `sync` returns: how much of a study W&B holds, and the message that says so."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from isoflop.text import plural, printable

Mode = Literal["online", "offline", "disabled"]


@dataclass(frozen=True, repr=False)
class SyncResult:
    """How much of a study W&B holds."""

    study: str
    mode: Mode | None = None
    """The mode is None if the client never got as far as choosing one."""
    logged_in: bool = False
    runs: int = 0
    """The runs that W&B holds, the fit among them."""
    written: int = 0
    """How many runs this command wrote to."""
    url: str | None = None
    no_workspace: str | None = None
    """Why the study's workspace could not be saved. `url` is then its group's page."""
    busy: bool = False
    """Another command is logging this study, and this one has left it alone."""
    problem: str | None = None
    """Why W&B may be behind the folder."""

    def __repr__(self) -> str:
        return f"<SyncResult: {printable(str(self))}>"

    def __str__(self) -> str:
        path, here = Path(self.study), Path.cwd()
        folder = path.relative_to(here) if path.is_relative_to(here) else path
        again = f"isoflop sync {shlex.quote(str(folder))}"
        runs = plural(self.runs, "run")
        if self.problem:
            return f"W&B is behind: {self.problem}. Nothing is lost. To catch up: {again}"
        if self.busy:
            return f"W&B: another command is logging {folder}."
        if self.mode == "disabled":
            return "W&B is disabled, so nothing was logged."
        if not self.runs:
            return "W&B: no run has begun, so there is nothing to log."
        if self.mode == "online":
            note = f" (the workspace was not saved: {self.no_workspace})" if self.no_workspace else ""
            return f"W&B: {runs} at {self.url}{note}"
        upload = f"WANDB_MODE=online {again}" if self.logged_in else f"wandb login && {again}"
        return f"W&B: {runs} offline in {folder / 'wandb'}. To upload: {upload}"
