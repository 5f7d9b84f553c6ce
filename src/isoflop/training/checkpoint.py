"""A job's checkpoints. Each is one safetensors file, which cannot run code, with its checksum in its name."""

import json
import logging
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from isoflop.files import write_atomic
from isoflop.planning.runs import Run

TRUNK = "trunk"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    line: str
    """TRUNK, or the id of the one run that has left the trunk for it."""
    step: int
    tensors: dict[str, Tensor]
    notes: dict[str, Any]


def line_of(run: Run, step: int) -> str:
    return TRUNK if step <= run.branch_step else run.id


class Checkpoints:
    """Writes in a thread, so that the device goes on training meanwhile."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def _files(self) -> list[tuple[int, str, Path]]:
        """Step, line and file, the furthest first."""
        parts = ((file.stem.split("-"), file) for file in self._folder.glob("[!.]*-[0-9]*-*.safetensors"))
        return sorted(((int(name[1]), name[0], file) for name, file in parts), reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._writing = self._writer.submit(self._write, checkpoint)

    def wait(self) -> None:
        """Until the last save is whole. Raises what it raised."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        notes = torch.frombuffer(bytearray(json.dumps(checkpoint.notes).encode()), dtype=torch.uint8)
        content = safetensors.torch.save(checkpoint.tensors | {"notes": notes})
        write_atomic(
            self._folder / f"{checkpoint.line}-{checkpoint.step}-{zlib.crc32(content):08x}.safetensors", content
        )
        for step, line, file in self._files():
            if line == checkpoint.line and step < checkpoint.step:
                file.unlink(missing_ok=True)

    def furthest(self, run: Run, beyond: int) -> Checkpoint | None:
        """The whole checkpoint that takes `run` furthest, if that is past step `beyond`."""
        for step, line, file in self._files():
            if step <= beyond or line != line_of(run, step):
                continue
            try:
                content = file.read_bytes()
            except FileNotFoundError:  # pruned by another attempt at this job
                continue
            if file.stem.endswith(f"-{zlib.crc32(content):08x}"):
                tensors = safetensors.torch.load(content)
                notes = json.loads(tensors.pop("notes").numpy().tobytes())
                return Checkpoint(line, step, tensors, notes)
            log.warning("%s is damaged, so its steps will be trained again", file)
            file.unlink(missing_ok=True)
        return None

    def discard(self, run: Run) -> None:
        """Once a run is finished, its cooldown's checkpoints are of no use."""
        self.wait()
        for _, line, file in self._files():
            if line == run.id:
                file.unlink(missing_ok=True)

    def sweep_up(self) -> None:
        """Remove what a save that was killed left behind."""
        for file in self._folder.glob(".*.partial"):
            file.unlink(missing_ok=True)
