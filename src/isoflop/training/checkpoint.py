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
    branch: str
    """TRUNK, or the id of the run whose cooldown this state is in."""
    step: int
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def branch_at(run: Run, step: int) -> str:
    return TRUNK if step <= run.branch_step else run.id


class CheckpointManager:
    """Saves and loads one job's checkpoints. It writes in a thread, so that the device goes on training."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def _files(self) -> list[tuple[int, str, Path]]:
        """List each checkpoint's step, branch and file, the latest first."""
        parts = ((file.stem.split("-"), file) for file in self._folder.glob("[!.]*-[0-9]*-*.safetensors"))
        return sorted(((int(name[1]), name[0], file) for name, file in parts), reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._writing = self._writer.submit(self._write, checkpoint)

    def wait(self) -> None:
        """Block until the last save is on disk, and raise its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        metadata = torch.frombuffer(bytearray(json.dumps(checkpoint.metadata).encode()), dtype=torch.uint8)
        content = safetensors.torch.save(checkpoint.tensors | {"notes": metadata})
        name = f"{checkpoint.branch}-{checkpoint.step}-{zlib.crc32(content):08x}.safetensors"
        write_atomic(self._folder / name, content)
        for step, branch, file in self._files():
            if branch == checkpoint.branch and step < checkpoint.step:
                file.unlink(missing_ok=True)

    def load_latest(self, run: Run, beyond: int) -> Checkpoint | None:
        """Load the latest undamaged checkpoint that `run` passes through, if it is past step `beyond`."""
        for step, branch, file in self._files():
            if step <= beyond or branch != branch_at(run, step):
                continue
            try:
                content = file.read_bytes()
            except FileNotFoundError:  # pruned by another attempt at this job
                continue
            if file.stem.endswith(f"-{zlib.crc32(content):08x}"):
                tensors = safetensors.torch.load(content)
                metadata = json.loads(tensors.pop("notes").numpy().tobytes())
                return Checkpoint(branch, step, tensors, metadata)
            log.warning("%s is damaged, so its steps will be trained again", file)
            file.unlink(missing_ok=True)
        return None

    def discard(self, run: Run) -> None:
        """Delete the checkpoints of a finished run's cooldown."""
        self.wait()
        for _, branch, file in self._files():
            if branch == run.id:
                file.unlink(missing_ok=True)

    def remove_partial_files(self) -> None:
        for file in self._folder.glob(".*.partial"):
            file.unlink(missing_ok=True)
