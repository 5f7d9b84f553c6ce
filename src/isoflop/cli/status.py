import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from isoflop.errors import UserError
from isoflop.text import paragraphs

WATCH_SECONDS = 2


def command(
    study: Annotated[Path, Argument(help="The study's folder.", show_default=False)],
    watch: Annotated[bool, Option("--watch", help="Follow it until it stops running.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show what is done, running, queued and failed, the time left, and the minima so far.

    Example: isoflop status studies/demo --watch
    """
    from isoflop.dispatch.status import is_active, status
    from isoflop.reporting.status import status_text
    from isoflop.slurm.queue import queue_lines
    from isoflop.study.folder import Study

    if watch and as_json:
        raise UserError("--json prints one document, so it cannot go with --watch.")
    if watch:
        from isoflop.reporting.terminal import ProgressDisplay

        for line in queue_lines(status(study).slurm):
            print(line, file=sys.stderr)
        with ProgressDisplay([opened := Study.open(study)]) as display:
            while is_active(opened):
                display.tick()
                time.sleep(WATCH_SECONDS)
    now = status(study)
    if as_json:
        print(json.dumps(asdict(now), indent=1))
        return
    problems = (str(problem).splitlines() for problem in (*now.fallbacks, *now.failed))
    queue = [*queue_lines(now.slurm), *filter(None, [now.slurm_problem])]
    print(paragraphs(status_text(now).splitlines(), *problems, queue))
    if not now.active and (log := Path(now.path, "logs", "run.log")).exists():
        print(f"\nThe output of the work done in the background is in {log}.")
    if not now.active and now.counts["queued"] + now.counts["failed"]:
        print("\nIt is not running. Type its command again to go on.")
