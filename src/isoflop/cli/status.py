import json
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from isoflop.errors import UserError

WATCH_SECONDS = 2


def command(
    study: Annotated[Path, Argument(help="The study's folder.", show_default=False)],
    watch: Annotated[bool, Option("--watch", help="Follow it until nothing is at work on it.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Show what is done, running, queued and failed, the time left, and the minima so far.

    Example: isoflop status studies/demo --watch
    """
    from isoflop.dispatch.status import is_active, queue_lines, status
    from isoflop.reporting.terminal import Display, plain_console, render
    from isoflop.study.folder import Study

    if watch and as_json:
        raise UserError("--json prints one document, so it cannot go with --watch.")
    if watch:
        opened = Study.open(study)
        if lines := list(queue_lines(status(study))):
            print(*lines, sep="\n", file=sys.stderr)
        with Display([opened]) as display:
            while is_active(opened):
                display.tick()
                time.sleep(WATCH_SECONDS)
    now = status(study)
    if as_json:
        json.dump(asdict(now), sys.stdout, indent=1)
        print()
        return
    plain_console().print(render(now), soft_wrap=True)
    if lines := list(queue_lines(now)):
        print("", *lines, sep="\n")
    if not now.active and (log := Path(now.path, "logs", "run.log")).exists():
        print(f"\nThe output of the work done in the background is in {log}.")
    if not now.active and now.counts["queued"] + now.counts["failed"]:
        print("\nNothing is at work on it. Type its command again to go on.")
