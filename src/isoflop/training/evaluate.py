"""Measures loss on held-out text: along a run's curve, and at its end."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from isoflop.data.batches import IGNORED, HeldOut
from isoflop.training.distributed import rank_slice
from isoflop.training.step import Stepper, plain_eager

CURVE_DIVISOR = 16
"""The validation curve is measured on one part in this many of the first held-out set."""
CURVE_SPACING = 8
"""The curve starts once training has seen this many times its tokens, which keeps its cost to a few percent."""
MIN_BATCH_TOKENS = 2048


class Evaluator:
    def __init__(self, stepper: Stepper, sets: Mapping[str, HeldOut]) -> None:
        self._stepper, self._sets = stepper, sets
        seq_len = stepper.decoder.shape.seq_len
        self._curve_set = next(iter(self._sets.values()))
        self._curve_windows = math.ceil(len(self._curve_set.windows) / CURVE_DIVISOR)
        self._sequences = max(stepper.path.micro_batch // 2, MIN_BATCH_TOKENS // seq_len, 1)

    def next_curve_step(self, step: int) -> int:
        """Return the first step after `step` with a point on the validation curve: a power of two."""
        earliest = CURVE_SPACING * self._curve_windows // self._stepper.sequences
        return 1 << max(step, earliest).bit_length()

    def curve_loss(self) -> float:
        nats, tokens = self._total(self._curve_set, self._curve_windows)
        return nats / tokens

    def final_losses(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return nats per token and bits per byte on each whole set. A lossy tokenizer gets no bits per byte."""
        totals = {name: self._total(held, len(held.windows)) for name, held in self._sets.items()}
        return (
            {name: nats / tokens for name, (nats, tokens) in totals.items()},
            {name: totals[name][0] / math.log(2) / held.bytes for name, held in self._sets.items() if held.bytes},
        )

    @torch.no_grad()
    def _total(self, held: HeldOut, windows: int) -> tuple[float, int]:
        accelerator = self._stepper.accelerator
        share = rank_slice(windows, accelerator.process_index, accelerator.num_processes)
        inputs, targets = (
            torch.from_numpy(part[share].astype(np.int64)).to(accelerator.device)
            for part in (held.windows[:, :-1], held.targets)
        )
        total = torch.zeros((), dtype=torch.float64, device=accelerator.device)
        # Compiling a second set of graphs would take longer than all of a job's evaluations.
        self._stepper.decoder.eval()
        with plain_eager():
            for start in range(0, len(inputs), self._sequences):
                piece = slice(start, start + self._sequences)
                total += self._stepper.decoder(inputs[piece], targets[piece])[0]
        self._stepper.decoder.train()
        return accelerator.reduce(total, "sum").item(), int((held.targets[:windows] != IGNORED).sum())
