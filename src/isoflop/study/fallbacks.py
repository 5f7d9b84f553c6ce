"""The parts of the fast path that failed on a device. All jobs of the command that found them go without."""

import json
from pathlib import Path
from typing import Literal

from isoflop.config.fields import from_plain, record, to_plain
from isoflop.files import digest, publish, read_if_sound, write_atomic
from isoflop.planning.speed import EAGER_SLOWDOWN

Part = Literal["compile", "cuda_graph"]
"""Named as the keys of `train` that turn them off."""

NAMES = {"compile": "torch.compile", "cuda_graph": "CUDA graphs"}
COSTS = {
    "compile": f"On a GPU, steps take an estimated {EAGER_SLOWDOWN:g} times as long.",
    "cuda_graph": "Models under about 20M parameters then wait for the host, and take up to an estimated 2 times "
    "as long.",
}


@record
class Fallback:
    part: Part
    device: str
    shape: str
    cause: str

    @property
    def summary(self) -> str:
        return f"without {NAMES[self.part]}, which failed the self-check at {self.shape}: {self.cause}"

    def __str__(self) -> str:
        return (
            f"Slower steps: {NAMES[self.part]} failed the self-check at {self.shape} on {self.device}: {self.cause}. "
            f"This command goes on with train.{self.part}=false, which changes no loss beyond rounding. "
            f"{COSTS[self.part]}"
        )


def _read(file: Path) -> Fallback | None:
    return read_if_sound(file, lambda content: from_plain(Fallback, json.loads(content)))


def save_fallback(study: Path, fallback: Fallback) -> None:
    """The first cause that is found for a part stands."""
    file, text = study / "fallbacks" / f"{fallback.part}-{digest(fallback.device)}.json", json.dumps(to_plain(fallback))
    if not publish(file, text) and _read(file) is None:
        write_atomic(file, text)


def fallbacks_of(study: Path) -> list[Fallback]:
    """Without any that is damaged: the self-check finds that one again."""
    return [fallback for file in sorted(study.glob("fallbacks/*.json")) if (fallback := _read(file))]


def note_suspect(file: Path, fallback: Fallback) -> None:
    """Before a part is tried: if it kills or hangs the worker, the launcher still learns which it was."""
    write_atomic(file, json.dumps(to_plain(fallback)))


def blame_suspect(study: Path, file: Path) -> bool:
    """After a worker's death: save the fallback that it noted in `file`, and say whether there was one."""
    if suspect := _read(file):
        save_fallback(study, suspect)
        file.unlink()
    return suspect is not None
