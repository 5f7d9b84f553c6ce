"""The logging process, which `process.py` starts: `python -m isoflop.tracking.serve live|once STUDY...`."""

import json
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from isoflop.errors import one_line
from isoflop.study.folder import Study
from isoflop.tracking.process import EXIT_SECONDS, kill_descendants
from isoflop.tracking.result import SyncResult

NICENESS = 5
"""With a higher niceness, a busy machine would keep the command waiting for the last update."""


def exit_now(scratch: str) -> NoReturn:
    """Exit without the client's own shutdown, which waits for a server that is down."""
    kill_descendants(os.getpid())
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main(kind: str, *paths: str) -> None:
    if kind == "live":
        os.nice(NICENESS)
    scratch = os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(prefix="isoflop-")
    reports = os.dup(1)
    os.dup2(2, 1)  # what the client prints is not a report
    ending, abandoned = threading.Event(), threading.Event()

    def listen() -> None:
        """Follow the command's pipe, which closes however the command ends."""
        while os.read(0, 1):
            ending.set()
        abandoned.set()
        ending.set()
        time.sleep(EXIT_SECONDS)
        exit_now(scratch)

    def send(report: SyncResult | None) -> None:
        with suppress(BrokenPipeError):
            os.write(reports, json.dumps(report and asdict(report)).encode() + b"\n")

    threading.Thread(target=listen, daemon=True).start()
    # To make a table, the client would import pandas, which takes longer than all the rest of the last update.
    sys.modules["pandas"] = None  # type: ignore[assignment]
    try:
        from isoflop.tracking.client import choose_destination
        from isoflop.tracking.mirror import mirror_studies

        destination = choose_destination()
        # The client logs any config-defaults.yaml in the working folder, whose wandb/settings has now been read.
        os.environ["WANDB_BASE_URL"] = destination.server
        os.chdir(scratch)
        if kind == "once":
            ending.set()
        mirror_studies([Study.open(Path(path)) for path in paths], destination, send, ending, abandoned)
    except Exception as error:
        for path in paths:
            send(SyncResult(path, problem=one_line(error)))
    send(None)
    exit_now(scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
