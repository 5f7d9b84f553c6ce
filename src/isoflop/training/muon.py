"""Muon: Nesterov momentum whose update is orthogonalised, matrix by matrix.

The iteration and its coefficients are Keller Jordan's, as in `torch.optim.Muon`. Updates are scaled as by its
`adjust_lr_fn="match_rms_adamw"`, so that one learning rate and one weight decay serve Muon and AdamW together.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

NEWTON_SCHULZ_STEPS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)
LEAST_NORM = 1e-7
UPDATE_RMS = 0.2
"""This is about the RMS of an AdamW update. That of an orthogonal matrix is 1 / sqrt(its longer side)."""
MOST_BATCHED = 2**25
"""A batch holds about this many elements at most, so that its working copies stay small beside a large model."""


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in [matrix, row, column] near to 1. Wide matrices cost least."""
    a, b, c = COEFFICIENTS
    x: Tensor = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(LEAST_NORM)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@dataclass(frozen=True, eq=False)
class _Part:
    """Matrices of one shape within a weight, seen as [matrix, shorter side, longer side]."""

    weight: Tensor
    index: int
    """Its place among the stacks of `_split`."""
    values: Tensor
    """A view of those matrices in the weight."""
    momentum: Tensor
    """A view of the same places in its momentum."""


def _split(tensor: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """View a fused tensor as stacks of wide matrices. Parts of equal height make one stack."""
    if len(set(rows)) == 1:
        stacks = [tensor.view(-1, rows[0], tensor.shape[-1])]
    else:
        stacks = list(tensor.view(-1, *tensor.shape[-2:]).split(list(rows), 1))
    return [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]


def _batches(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    by_shape: dict[torch.Size, list[_Part]] = {}
    for part in parts:
        by_shape.setdefault(part.values.shape[1:], []).append(part)
    for alike in by_shape.values():
        count = max(1, MOST_BATCHED // max(part.values.numel() for part in alike))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


class Muon:
    """Steps matrices with no read on the host, and with all state in tensors that stay in place."""

    def __init__(
        self, rows: Mapping[Tensor, Sequence[int]], lr: Tensor, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        """`rows` gives the heights of the matrices that each weight stacks. The iteration runs in `dtype`."""
        self._lr, self._beta, self._weight_decay, self._dtype = lr, momentum, weight_decay, dtype
        self._rows = rows
        self.momenta = {weight: torch.zeros_like(weight) for weight in rows}
        parts = [
            _Part(weight, index, values, _split(self.momenta[weight], heights)[index])
            for weight, heights in rows.items()
            for index, values in enumerate(_split(weight.detach(), heights))
        ]
        self._batches = list(_batches(parts))

    @torch.no_grad()
    def step(self) -> None:
        """Update each weight that has a gradient. As in torch.optim, the others do not even decay."""
        if not (gradients := {weight: weight.grad for weight in self._rows if weight.grad is not None}):
            return
        weights = list(gradients)
        torch._foreach_lerp_([self.momenta[weight] for weight in weights], list(gradients.values()), 1 - self._beta)
        torch._foreach_mul_(weights, 1 - self._lr * self._weight_decay)
        stacks = {weight: _split(gradient, self._rows[weight]) for weight, gradient in gradients.items()}
        for batch in self._batches:
            if parts := [part for part in batch if part.weight in stacks]:
                self._update(parts, torch.cat([stacks[part.weight][part.index] for part in parts]))

    def _update(self, parts: Sequence[_Part], gradients: Tensor) -> None:
        update = gradients.lerp_(torch.cat([part.momentum for part in parts]), self._beta).to(self._dtype)
        update = orthogonalize(update).float().mul_(self._lr)
        pieces = update.split_with_sizes([part.values.shape[0] for part in parts])
        torch._foreach_sub_([part.values for part in parts], pieces, alpha=UPDATE_RMS * math.sqrt(update.shape[-1]))
