"""One study's runs in W&B, brought up to date pass by pass."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, Self
from urllib.parse import quote

import wandb

from isoflop.files import digest
from isoflop.planning.runs import Run
from isoflop.study import table
from isoflop.study.claims import hold
from isoflop.study.folder import Study
from isoflop.study.records import Result, Status
from isoflop.tracking import content, fit_run
from isoflop.tracking.client import Destination, Rejected, check_uploads, folders, group, open_run
from isoflop.tracking.ledger import Ledger
from isoflop.tracking.report import Report, describe

THREADS = {"online": 8, "offline": 1}
"""Opening and closing a run each wait for the server."""


class Mirror:
    """A run is open in W&B while it trains. Once it is closed, the ledger has a digest of what it was sent."""

    _ledger: Ledger

    def __init__(self, study: Study, destination: Destination, tell: Callable[[Report], None]) -> None:
        self._study, self._destination, self._tell = study, destination, tell
        self._folder, self._prefix = study.path / "wandb", f"{study.identity.uid}-"
        self._place = digest([destination.server, destination.entity, destination.project])
        self._stack, self._claimed = ExitStack(), False
        self._open: dict[str, wandb.Run] = {}
        self._written: set[str] = set()
        self._url: str | None = None
        self._problem: str | None = None
        self._no_workspace: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, ThreadPoolExecutor(THREADS[self._destination.mode]) as pool:
            for run_id in list(self._open):  # errors are dropped: the next pass resumes these runs in any case
                pool.submit(self._close, run_id, "running", None)

    def update(self, last: bool) -> bool:
        """One pass, and whether it went well. The `last` closes every run, and logs the fit now that it is whole."""
        try:
            if self._claim():
                self._run_all([*self._training(last), *([self._log_fit] if last else [])])
                self._lay_out()
            self._problem = None
        except Exception as error:  # the client raises all kinds, and none of them may end a watch
            self._problem = describe(error)
        self._report()
        return self._problem is None

    def _claim(self) -> bool:
        """One claim for each mode, so that a job that logs offline never gives way to a watch on the login node."""
        mode = self._destination.mode
        if not self._claimed and self._stack.enter_context(hold(self._folder / f"{mode}.claim")):
            self._ledger = Ledger(self._folder / "logged" / (self._place if mode == "online" else mode))
            self._url, self._claimed = self._ledger.entries.get("workspace") or self._ledger.entries.get("group"), True
        return self._claimed

    def _report(self) -> None:
        known = {*self._ledger.entries, *self._open} if self._claimed else set()
        report = Report(
            study=str(self._study.path),
            mode=self._destination.mode,
            logged_in=self._destination.logged_in,
            runs=sum(name.startswith(self._prefix) for name in known),
            written=len(self._written),
            url=self._url,
            no_workspace=self._no_workspace,
            busy=not self._claimed,
            problem=self._problem,
        )
        self._tell(report)

    def _run_all(self, work: list[Callable[[], None]]) -> None:
        """A failure cancels what has not begun: when the server is down, each would wait out its own time limit.

        One run that the server rejects holds up no other.
        """
        pool = ThreadPoolExecutor(THREADS[self._destination.mode])
        rejected = None
        try:
            for future in as_completed([pool.submit(task) for task in work]):
                try:
                    future.result()
                except Rejected as error:
                    rejected = error
                self._report()
        finally:
            pool.shutdown(cancel_futures=True)
        if rejected:
            raise rejected

    def _version(self, *contents: Any) -> str:
        return digest([self._place, *contents])

    def _training(self, last: bool) -> Iterator[Callable[[], None]]:
        wanted = set()
        for run, status, result in self._study.states():
            wanted.add(run_id := self._prefix + run.id)
            if status == "queued" and run_id not in self._open and not (last and self._has_begun(run)):
                continue
            reached = asdict(result) if result else max((point.step for point in self._study.curve(run)), default=0)
            version = self._version(run.role, run.budget, status, reached)
            if self._ledger.entries.get(run_id) != version:
                yield partial(self._log_run, run, status, result, version, stay=status == "running" and not last)
        for run_id in self._open.keys() - wanted:
            yield partial(self._close, run_id, "queued", None)

    def _has_begun(self, run: Run) -> bool:
        progress = self._study.progress(run.job)
        return progress is not None and progress.run == run.id

    def _log_run(self, run: Run, status: Status, result: Result | None, version: str, stay: bool) -> None:
        run_id, config = self._prefix + run.id, content.config(self._study, run)
        if run_id not in self._open:
            opened = self._begin(run_id, run.name, "train" if run.role == "sweep" else run.role, config)
            for section in dict.fromkeys(metric.partition("/")[0] for metric in content.CURVES):
                opened.define_metric(f"{section}/*", step_metric="tokens")
        logged = self._open[run_id]
        first = logged.step
        for point in self._study.curve(run):
            if point.step >= first:
                logged.log(content.history(run, point), step=point.step, commit=True)
        summary = content.summary(table.row(self._study.manifest, run, status, result), config)
        logged.summary.update(summary | ({"diverged": result.reason} if result and result.reason else {}))
        if stay:
            self._check(run_id)
        else:
            self._close(run_id, status, version)

    def _log_fit(self) -> None:
        run_id, fit = self._prefix + "fit", fit_run.version(self._study)
        if fit and self._ledger.entries.get(run_id) != (version := self._version(fit)):
            logged = self._begin(run_id, f"fit {self._study.identity.name}", "fit", content.study_config(self._study))
            fit_run.log(logged, self._study)
            self._close(run_id, "done", version)

    def _begin(self, run_id: str, name: str, job_type: str, config: dict[str, Any]) -> wandb.Run:
        self._ledger.forget(run_id)
        run = self._open[run_id] = open_run(self._study, self._destination, run_id, name, job_type, config)
        self._written.add(run_id)
        if self._destination.mode == "online" and not self._url:
            self._ledger.write("entity", run.entity)
            self._ledger.write("group", f"{run.project_url}/groups/{quote(group(self._study), safe='')}")
        return run

    def _close(self, run_id: str, status: Status, version: str | None) -> None:
        run = self._open.pop(run_id)
        if status in ("running", "queued"):
            run.mark_preempting()  # W&B's state for a run that is to be resumed
        run.finish(exit_code=0 if status == "done" else 1)
        self._check(run_id)
        if version:
            self._ledger.write(run_id, version)
        for folder in folders(self._study, "offline", run_id) if self._destination.mode == "online" else ():
            (folder / f"run-{run_id}.wandb.synced").touch()  # so that `wandb sync` passes over the offline copy

    def _check(self, run_id: str) -> None:
        if self._destination.mode == "online":
            check_uploads(self._study, run_id)

    def _lay_out(self) -> None:
        """Save the study's workspace, once there is a project to save it in. Failing that, the group has a page."""
        entries = self._ledger.entries
        if "group" in entries and "workspace" not in entries and not self._no_workspace:
            from isoflop.tracking.workspace import save

            try:
                self._url = save(self._study, entries["entity"], self._destination.project)
                self._ledger.write("workspace", self._url)
            except Exception as error:
                self._url, self._no_workspace = entries["group"], describe(error)
