"""The optimizer, and which weights it decays."""

import torch
from torch import Tensor

from isoflop.planning.hyper import Hyper
from isoflop.training.language_model import LanguageModel


def build_optimizer(model: LanguageModel, hyper: Hyper, lr: Tensor, capturable: bool) -> torch.optim.Optimizer:
    """Build an optimizer that reads its rate from the tensor `lr`, and keeps all its state in tensors made here.

    Checkpoints are copied into those tensors, and a CUDA graph keeps their addresses, so none may wait for a step.
    """
    weights = list(model.parameters())
    decayed = set(map(model.get_parameter, model.decayed()))
    groups = [
        {"params": [weight for weight in weights if weight in decayed], "weight_decay": hyper.weight_decay},
        {"params": [weight for weight in weights if weight not in decayed], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr, (hyper.beta1, hyper.beta2), fused=True, capturable=capturable)
    for weight in weights:
        optimizer.state[weight] = {
            "step": torch.zeros((), device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return optimizer
