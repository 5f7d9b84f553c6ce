"""Before a compiled or replayed step trains, it must give the loss and gradients of plain eager PyTorch.

How far bf16 may stray is measured and not assumed: the eager step is taken in fp32 and in bf16, and the fast one may be
a few times as far from the first as the second is.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from torch import Tensor

from isoflop.planning.footprint import micro_batch_limit
from isoflop.planning.runs import Run
from isoflop.study.fallbacks import Fallback, Part, note_suspect
from isoflop.training.cuda_graph import WARMUP_CALLS
from isoflop.training.device import describe, is_out_of_memory, release_memory
from isoflop.training.metrics import PhaseTimer
from isoflop.training.step import StepPath, Stepper, new_stepper

LR = 1e-3
ROUNDING_FACTOR = 4
GRADIENT_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}
"""Each weight's gradient may be off by this share of its norm, or by ROUNDING_FACTOR times the eager step's error."""
NEGLIGIBLE = 1e-6
LOSS_TOLERANCE = 2e-3
UPDATE_TOLERANCE = 0.05


class FastPathError(RuntimeError):
    def __init__(self, fallback: Fallback) -> None:
        super().__init__(fallback.summary)
        self.fallback = fallback


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradients: dict[str, Tensor]
    """The gradients are as they were before clipping."""
    update: float
    """The norm of the change in the output layer. It shows that a graph reads each step's own learning rate."""


@dataclass(frozen=True)
class Reference:
    """The eager step, and how far another may be from it."""

    start: Mapping[str, Tensor]
    batch: NDArray[np.integer]
    result: StepResult
    allowed: dict[str, float]

    def difference(self, stepper: Stepper) -> str | None:
        """Take the same step with `stepper`, and say what is wrong with it, if anything."""
        ours, eager = _step_from(stepper, self.start, self.batch), self.result
        for name, expected in eager.gradients.items():
            if _exceeds(error := _norm(ours.gradients[name] - expected), self.allowed[name]):
                size = _norm(expected) or 1.0
                return (
                    f"the gradient of {name} is {error / size:.1%} away from eager PyTorch's, "
                    f"where rounding explains {self.allowed[name] / size:.1%}"
                )
        if _exceeds(abs(ours.loss - eager.loss), LOSS_TOLERANCE * eager.loss):
            return f"the loss is {ours.loss:.4f}, and {eager.loss:.4f} in eager PyTorch"
        # Only a graph changes how the optimizer runs, and a user's own may magnify the rounding of its gradients.
        if stepper.path.cuda_graph and _exceeds(abs(ours.update - eager.update), UPDATE_TOLERANCE * eager.update):
            return f"the weights move by {ours.update:.3g}, and by {eager.update:.3g} in eager PyTorch"
        return None


def checked_stepper(
    accelerator: Accelerator, run: Run, path: StepPath, timer: PhaseTimer, suspect_file: Path
) -> Stepper:
    """Return a compiled and captured stepper at step 0 of `run`. Raises FastPathError with the part that failed."""
    if not (path.compiled or path.cuda_graph):
        return new_stepper(accelerator, run, path)
    reference = eager_reference(accelerator, run, path.micro_batch)
    release_memory(accelerator)
    device = describe(accelerator.device, run.hyper.precision).name

    @contextmanager
    def trying(part: Part) -> Iterator[None]:
        suspect = Fallback(part=part, device=device, shape=run.shape.label, cause="its worker crashed or hung")
        note_suspect(suspect_file, suspect)
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                suspect_file.unlink(missing_ok=True)
                raise
            raise FastPathError(dataclasses.replace(suspect, cause=_first_line(error))) from error
        suspect_file.unlink(missing_ok=True)

    # A graph's first calls run as they are, so they test the compiled code alone.
    with trying("compile" if path.compiled else "cuda_graph"):
        stepper = new_stepper(accelerator, run, path)
        timer.lap("setup")
        difference = reference.difference(stepper)
        timer.lap("compile")
        if difference:
            raise ArithmeticError(difference)
    if path.cuda_graph:
        with trying("cuda_graph"):
            # Captured on other tokens, weights and rates than it is then replayed on.
            stepper.enqueue(stepper.stage(_batches(run, WARMUP_CALLS - 1, seed=1)), [LR / 10] * (WARMUP_CALLS - 1))
            if difference := reference.difference(stepper):
                raise ArithmeticError(difference)
    stepper.restore(reference.start)
    return stepper


def eager_reference(accelerator: Accelerator, run: Run, micro_batch: int) -> Reference:
    """Take the eager step in micro-batches of half the size, since fp32 needs about twice the memory."""
    fits = micro_batch_limit(run, describe(accelerator.device, run.hyper.precision).memory_bytes)
    stepper = new_stepper(accelerator, run, StepPath(max(1, min(micro_batch, fits) // 2)))
    start, batch = stepper.snapshot(), _batches(run, 1, seed=0)
    exact = rounded = _step_from(stepper, start, batch)
    if stepper.decoder.bf16:
        stepper.decoder.bf16 = False
        exact = _step_from(stepper, start, batch)
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    negligible = NEGLIGIBLE * math.hypot(*map(_norm, exact.gradients.values()))
    allowed = {
        name: max(
            ROUNDING_FACTOR * _norm(rounded.gradients[name] - gradient),
            GRADIENT_TOLERANCE[run.hyper.precision] * _norm(gradient),
            negligible,
        )
        for name, gradient in exact.gradients.items()
    }
    return Reference(start, batch, exact, allowed)


def _batches(run: Run, steps: int, seed: int) -> NDArray[np.integer]:
    """Draw tokens with Zipf's frequencies, as in text, which give a gradient that stands clear of rounding."""
    size = (steps, run.sequences, run.shape.seq_len + 1)
    return ((run.shape.vocab_size + 1) ** np.random.default_rng(seed).random(size)).astype(np.int64) - 1


def _step_from(stepper: Stepper, start: Mapping[str, Tensor], batch: NDArray[np.integer]) -> StepResult:
    stepper.restore(start)
    generator = torch.Generator().manual_seed(0)
    for weight in stepper.decoder.parameters():
        if weight.ndim == 1:  # gains start equal, which would hide a kernel that misplaces them
            weight.detach().add_((torch.rand(weight.shape, generator=generator) / 2 - 0.25).to(weight.device))
    loss, grad_norm = stepper.enqueue(stepper.stage(batch), [LR])[0].tolist()[:2]
    unclip = max(1.0, grad_norm / stepper.hyper.grad_clip)
    name = min(stepper.decoder.decayed() - stepper.decoder.hidden_matrices().keys() or stepper.decoder.decayed())
    update = _norm(stepper.decoder.get_parameter(name).detach().cpu() - start[f"model.{name}"])
    return StepResult(loss, {name: value.mul_(unclip) for name, value in stepper.gradients().items()}, update)


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))


def _exceeds(error: float, allowed: float) -> bool:
    """NaN exceeds any limit, unless the eager step has no finite one either: that run diverges on every path."""
    return math.isfinite(allowed) and not error <= allowed


def _first_line(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # the compiler wraps what its backend raised
    return (str(cause).strip().partition("\n")[0] or type(cause).__name__)[:200].rstrip(".")
