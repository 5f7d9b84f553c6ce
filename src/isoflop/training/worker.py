"""The program that `accelerate launch` starts: it takes one task after another from its inbox until told to end."""

import argparse
import gc
import logging
import time
from pathlib import Path

from isoflop.study.tasks import Inbox

POLL_SECONDS = 0.02


def serve(inbox: Inbox, launched: float) -> None:
    # These imports make a million objects that live for ever. Looking for garbage among them is a fifth of the launch.
    gc.disable()
    from accelerate import Accelerator
    from accelerate.utils import DistributedDataParallelKwargs

    from isoflop.training.distributed import broadcast, init_single_node
    from isoflop.training.job import do_task
    from isoflop.training.stopping import StopMonitor

    gc.freeze()
    gc.enable()
    init_single_node(inbox.path / "ranks")
    # Precision belongs to each job, and the model applies it: an Accelerator's is fixed for the life of a process.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False)
    accelerator = Accelerator(mixed_precision="no", kwargs_handlers=[ddp])
    monitor = StopMonitor(accelerator, inbox)
    since: float | None = launched  # the first task pays for the launch; no task pays for waiting
    while not monitor.ending():
        task = broadcast(inbox.take_task() if accelerator.is_main_process else None)
        if task is None:
            time.sleep(POLL_SECONDS)
            continue
        outcome = do_task(accelerator, task, monitor, since or time.time())
        since = None
        if accelerator.is_main_process and inbox.path.exists():
            inbox.answer(outcome)
        if outcome.ending in ("stopped", "disk_full"):
            break
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inbox", type=Path)
    parser.add_argument("--since", type=float, default=time.time(), help="when the launch began, in Unix time")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("isoflop").setLevel(logging.INFO)
    serve(Inbox(arguments.inbox), arguments.since)
