"""Decides when a worker must stop: on a signal, a stop file, a spent time limit, or its launcher's death."""

import math
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object

from isoflop.study.claims import BEAT_SECONDS, holder
from isoflop.study.device_time import device_time_used
from isoflop.study.tasks import GRACE_SECONDS, STOP_SIGNALS, Cap, ExitReason, Inbox


class Stopped(Exception):
    """Training ended early, after saving its checkpoint."""

    def __init__(self, ending: ExitReason) -> None:
        self.ending: ExitReason = ending


class StopMonitor:
    def __init__(self, accelerator: Accelerator, inbox: Inbox) -> None:
        self._is_main, self._inbox = accelerator.is_main_process, inbox
        self._signalled = False
        self._cap_check = 0.0
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # the launcher starts us with them blocked
        if self._is_main:
            threading.Thread(target=self._end_if_abandoned, daemon=True).start()

    def _end_if_abandoned(self) -> None:
        """Kill this worker once its launcher is gone, since nothing else would end it if it hung."""
        while holder(self._inbox.driver_file):
            time.sleep(BEAT_SECONDS)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    def _note_signal(self, *_: Any) -> None:
        self._signalled = True

    def ending(self, stop_file: Path | None = None, cap: Cap | None = None) -> ExitReason | None:
        """Return the reason to stop now, if any. Every rank must call this, and all get the same answer."""
        local: ExitReason | None = "stopped" if self._signalled else None
        if self._is_main:
            if holder(self._inbox.driver_file) is None or (stop_file and stop_file.exists()):
                local = "stopped"
            elif cap and self._capped(cap):
                local = "capped"
        endings: list[ExitReason | None] = gather_object([local])
        return next(filter(None, endings), None)

    def _capped(self, cap: Cap) -> bool:
        if time.monotonic() < self._cap_check:
            return False
        spent, devices = device_time_used(map(Path, cap.studies))
        left = (cap.seconds - spent) / max(1, devices)
        # The ledger has a file for every worker: read it seldom until the end is near.
        self._cap_check = time.monotonic() + min(left / 4, 6 * BEAT_SECONDS) if left > 0 else -math.inf
        return left <= 0

    def heartbeat(self) -> None:
        if self._is_main and self._inbox.path.exists():
            self._inbox.alive_file.touch()
