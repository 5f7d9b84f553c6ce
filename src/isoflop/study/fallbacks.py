"""The parts of the fast path that failed on a device. All jobs of the command that found them go without."""

from pathlib import Path
from typing import Literal

from isoflop.config.fields import record
from isoflop.files import digest, write_if_absent
from isoflop.planning.speed import EAGER_SLOWDOWN
from isoflop.study.storage import save, to_json, try_load

Part = Literal["compile", "cuda_graph"]
"""Each part is named as the key of `train` that turns it off."""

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


def save_fallback(study: Path, fallback: Fallback) -> None:
    """Record a fallback, unless an earlier cause is recorded for the same part and device."""
    file = study / "fallbacks" / f"{fallback.part}-{digest(fallback.device)}.json"
    if not write_if_absent(file, to_json(fallback)) and try_load(file, Fallback) is None:
        save(file, fallback)


def fallbacks_of(study: Path) -> list[Fallback]:
    """Read a study's fallbacks. A damaged one is left out, since the self-check finds it again."""
    return [fallback for file in sorted(study.glob("fallbacks/*.json")) if (fallback := try_load(file, Fallback))]


def note_suspect(file: Path, fallback: Fallback) -> None:
    """Note the part that is about to be tried, so that the launcher can blame it if the worker dies or hangs."""
    save(file, fallback)


def record_crash_fallback(study: Path, file: Path) -> bool:
    """Save the fallback that a dead worker noted in `file`, and say whether there was one."""
    if suspect := try_load(file, Fallback):
        save_fallback(study, suspect)
        file.unlink()
    return suspect is not None
