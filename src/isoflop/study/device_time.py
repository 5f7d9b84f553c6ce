"""The device time that a study has used, across workers and restarts, whether or not it led to a result."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import PositiveInt

from isoflop.config.fields import record
from isoflop.planning.speed import LAUNCH_SECONDS
from isoflop.study.claims import BEAT_SECONDS, heartbeat
from isoflop.study.folder import Study
from isoflop.study.storage import save, try_load
from isoflop.study.tasks import Cap


@record
class _Entry:
    devices: PositiveInt
    since: float
    until: float
    running: bool


@contextmanager
def metered(study: Path, devices: int, since: float) -> Iterator[None]:
    """Charge the study for `devices` from the time `since` until the block ends. A kill loses one beat at most."""
    file = study / "spent" / f"{uuid.uuid4().hex[:12]}.json"

    def write(running: bool) -> None:
        save(file, _Entry(devices=devices, since=since, until=time.time(), running=running))

    write(running=True)
    running = True
    with heartbeat(lambda: write(running)):
        try:
            yield
        finally:
            running = False


def device_time_used(studies: Iterable[Path]) -> tuple[float, int]:
    """The device-seconds used up to now, and the number of devices that are adding to them.

    A damaged entry counts as nothing, until the next beat of its worker if that is alive.
    """
    seconds, devices, now = 0.0, 0, time.time()
    for study in studies:
        for file in study.glob("spent/*.json"):
            if entry := try_load(file, _Entry):
                live = entry.running and now - entry.until < 2 * BEAT_SECONDS
                seconds += entry.devices * ((now if live else entry.until) - entry.since)
                devices += entry.devices * live
    return seconds, devices


def spent_seconds(study: Study | None) -> float:
    return device_time_used([study.path])[0] if study else 0.0


def is_spent(cap: Cap | None) -> bool:
    """Whether work that has begun has too little time left to be worth starting another worker."""
    if cap is None:
        return False
    spent, _ = device_time_used(map(Path, cap.studies))
    return spent > 0 and spent + LAUNCH_SECONDS > cap.seconds
