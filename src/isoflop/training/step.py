"""One training step: forward, backward, clip and update. The same code serves the CPU, one GPU and many."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import Accelerator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from isoflop.planning.hyper import Hyper
from isoflop.planning.runs import Run
from isoflop.training.cuda_graph import CudaGraphed
from isoflop.training.distributed import rank_slice
from isoflop.training.language_model import LanguageModel, saved_tensors
from isoflop.training.model import new_model
from isoflop.training.optimizer import build_optimizer

STEP_METRICS = ("loss", "grad_norm", "balance_loss", "expert_load")


@dataclass(frozen=True)
class StepPath:
    """A path says how steps are executed. No choice here changes the batch."""

    micro_batch: int
    compiled: bool = False
    cuda_graph: bool = False


@contextlib.contextmanager
def plain_eager() -> Iterator[None]:
    """Turn off compiled code, and cuDNN attention, which builds a plan for every new batch shape."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.compiler.set_stance("force_eager"), sdpa_kernel(kernels):
        yield


class Stepper:
    """Holds a model and its optimizer, and takes steps on them."""

    def __init__(self, accelerator: Accelerator, decoder: LanguageModel, hyper: Hyper, path: StepPath) -> None:
        self.accelerator, self.hyper, self.path = accelerator, hyper, path
        self.decoder = decoder.to(accelerator.device)
        if path.compiled:
            decoder.compile_regions()
        self._model = accelerator.prepare_model(decoder)
        self._weights = list(decoder.parameters())
        self.sequences = hyper.batch_size // decoder.shape.seq_len
        self.share = rank_slice(self.sequences, accelerator.process_index, accelerator.num_processes)
        # The step reads its tokens and rate from these, so that a CUDA graph of it sees each step's own.
        size = (self.share.stop - self.share.start, decoder.shape.seq_len + 1)
        self._tokens = torch.zeros(size, dtype=torch.long, device=accelerator.device)
        self._lr = torch.zeros((), device=accelerator.device)
        self._optimizer = build_optimizer(decoder, hyper, self._lr, capturable=path.cuda_graph)
        self.take: Callable[[], Tensor] = CudaGraphed(self._step) if path.cuda_graph else self._step

    def _step(self) -> Tensor:
        """Take one update, with no read on the host. Returns STEP_METRICS, as far as the model has them."""
        # DDP averages the ranks' gradients, and the ranks' shares may be uneven: scale sums, not means.
        ranks, losses, balances, loads = self.accelerator.num_processes, [], [], []
        for weight in self._weights:
            weight.grad = None
        micro_batches = self._tokens.split(self.path.micro_batch)
        for micro_batch in micro_batches:
            with (
                contextlib.nullcontext() if micro_batch is micro_batches[-1] else self.accelerator.no_sync(self._model)
            ):
                loss, routing = self._model(micro_batch[:, :-1], micro_batch[:, 1:].contiguous())
                objective = loss * (ranks / self.hyper.batch_size)
                losses.append(objective.detach())
                if routing:
                    balance = routing[0] * (ranks / self.sequences)
                    objective = objective + self.hyper.balance_weight * balance
                    balances.append(balance.detach())
                    loads.append(routing[1])
                if ranks > 1 and self.decoder.shape.built:  # DDP waits for every weight, even one that went unused
                    objective = objective + 0 * sum(weight.flatten()[:1].sum() for weight in self._weights)
                self.accelerator.backward(objective)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self.hyper.grad_clip, foreach=True)
        self._optimizer.step()
        metrics = [torch.stack(losses).sum(), norm]
        if loads:
            load = torch.stack(loads).sum(0).float()
            metrics += [torch.stack(balances).sum(), load.max() / load.mean()]
        return torch.stack(metrics)

    def stage(self, batches: NDArray[np.integer]) -> Tensor:
        """Start copying this rank's share of [step, sequence, token] to the device."""
        return self._upload(torch.from_numpy(np.ascontiguousarray(batches[:, self.share], np.int64)))

    def enqueue(self, staged: Tensor, rates: Sequence[float], first_step: int = 0) -> Tensor:
        """Start a step for each staged batch, and return [step, metric] without waiting for a GPU."""
        metrics = []
        with contextlib.nullcontext() if self.path.compiled else plain_eager():
            steps = zip(staged, rates, self._upload(torch.tensor(rates)), strict=True)
            for step, (step_tokens, rate, lr) in enumerate(steps, first_step):
                self.decoder.seed_step(step * self.accelerator.num_processes + self.accelerator.process_index)
                self._tokens.copy_(step_tokens)
                self._lr.copy_(lr)
                self._optimizer.set_rate(rate)
                metrics.append(self.take().clone())
        mean: Tensor = self.accelerator.reduce(torch.stack(metrics), "mean")
        return mean

    def _upload(self, values: Tensor) -> Tensor:
        device = self.accelerator.device
        return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values

    def gradients(self) -> dict[str, Tensor]:
        """Copy the last step's clipped gradients to the host."""
        weights = self.decoder.named_parameters()
        return {name: weight.grad.to("cpu", copy=True) for name, weight in weights if weight.grad is not None}

    def _tensors(self) -> dict[str, Tensor]:
        return {f"model.{name}": tensor for name, tensor in saved_tensors(self.decoder).items()}

    def snapshot(self) -> dict[str, Tensor]:
        tensors = self._tensors() | self._optimizer.state()
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Load a snapshot in place, since a captured graph keeps the addresses that it saw."""
        for name, tensor in self._tensors().items():
            tensor.copy_(snapshot[name])
        self._optimizer.restore(snapshot)


def new_stepper(accelerator: Accelerator, run: Run, path: StepPath) -> Stepper:
    """Build the model and optimizer of `run`, at step 0."""
    return Stepper(accelerator, new_model(run), run.hyper, path)
