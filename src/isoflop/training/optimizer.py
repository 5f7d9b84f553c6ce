"""What the step asks of an optimizer, and the built-in ones: AdamW, alone or with Muon for the blocks' matrices."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor

from isoflop.config.recipe import BUILT_IN_OPTIMIZERS
from isoflop.planning.hyper import Hyper
from isoflop.training.language_model import LanguageModel
from isoflop.training.muon import Muon
from isoflop.training.user_optimizer import UserOptimizer


class Optimizer(Protocol):
    def set_rate(self, rate: float) -> None:
        """Take the next step's learning rate as a number on the host."""

    def step(self) -> None:
        """Update the weights that have a gradient."""

    def state(self) -> dict[str, Tensor]:
        """Name the tensors that a checkpoint must copy."""

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        """Go back to a copy of `state`, among whatever else a checkpoint holds."""


def build_optimizer(model: LanguageModel, hyper: Hyper, lr: Tensor, capturable: bool) -> Optimizer:
    """Build the optimizer that `hyper` names. Each step's rate must be put in `lr` and given to `set_rate`."""
    if hyper.optimizer in BUILT_IN_OPTIMIZERS:
        return BuiltInOptimizer(model, hyper, lr, capturable)
    return UserOptimizer(model, hyper)


class BuiltInOptimizer:
    """Reads its rate from the tensor `lr`, and keeps all its state in tensors made here.

    Checkpoints are copied into those tensors, and a CUDA graph keeps their addresses, so none may wait for a step.
    """

    def __init__(self, model: LanguageModel, hyper: Hyper, lr: Tensor, capturable: bool) -> None:
        self._names = {weight: name for name, weight in model.named_parameters()}
        hidden = model.hidden_matrices() if hyper.optimizer == "muon" else {}
        rows: dict[Tensor, tuple[int, ...]] = {model.get_parameter(name): parts for name, parts in hidden.items()}
        dtype = torch.bfloat16 if lr.is_cuda and hyper.precision == "bf16" else torch.float32
        self._muon = Muon(rows, lr, hyper.momentum, hyper.weight_decay, dtype)
        weights = [weight for weight in self._names if weight not in rows]
        decayed = set(map(model.get_parameter, model.decayed()))
        groups = [
            {"params": [weight for weight in weights if weight in decayed], "weight_decay": hyper.weight_decay},
            {"params": [weight for weight in weights if weight not in decayed], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, lr, (hyper.beta1, hyper.beta2), fused=True, capturable=capturable)
        for weight in weights:
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def set_rate(self, rate: float) -> None:
        """A replayed step would not see a number on the host, so it is not used."""

    def step(self) -> None:
        self._adamw.step()
        self._muon.step()

    def state(self) -> dict[str, Tensor]:
        states = self._adamw.state | {weight: {"momentum": each} for weight, each in self._muon.momenta.items()}
        return {f"{key}.{name}": each for weight, name in self._names.items() for key, each in states[weight].items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(snapshot[name])
