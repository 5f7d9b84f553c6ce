"""What the step, the optimizer and the evaluator ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from isoflop.planning.shapes import Shape

Routing = tuple[Tensor, Tensor]
"""The balancing loss summed over sequences, and each expert's token count as [layer, expert]."""


class LanguageModel(nn.Module, ABC):
    def __init__(self, shape: Shape, bf16: bool) -> None:
        """With `bf16`, products are in bf16 and all else in fp32."""
        super().__init__()
        self.shape, self.bf16 = shape, bf16

    def autocast(self, inputs: Tensor) -> torch.autocast:
        # The cache of cast weights would outlive a CUDA graph's capture.
        return torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def seed_step(self, number: int) -> None:
        """Make the random draws of the next step, if the model has any, depend only on its seed and this number."""

    @abstractmethod
    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Routing | None]:
        """Return the summed loss of ids [sequence, position], and how they were routed if there are experts."""

    @abstractmethod
    def compile_regions(self, backend: str = "inductor") -> None:
        """Compile the model in place, block by block, so that a deep one compiles no slower."""

    @abstractmethod
    def plain_weights(self) -> dict[str, Tensor]:
        """Copy the weights to the host, under the names that transformers or the user's module gives them."""

    @abstractmethod
    def hidden_matrices(self) -> dict[str, tuple[int, ...]]:
        """Name the blocks' weight matrices, each with the rows of the matrices that it stacks along dimension -2.

        Leading dimensions count experts. The embedding, the output head, norms and biases are not among them.
        """

    @abstractmethod
    def decayed(self) -> set[str]:
        """Name the weights that weight decay applies to: those that take part in matrix products."""


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """List a module's weights and persistent buffers, detached. A tied weight stands once."""
    saved = module.state_dict()
    return {
        name: each.detach() for name, each in (*module.named_parameters(), *module.named_buffers()) if name in saved
    }


def compile_each(regions: Iterable[nn.Module], backend: str, fullgraph: bool) -> None:
    # A worker meets many shapes, and keeps each one's code for later rounds. The default limit is eight.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    torch._dynamo.config.optimize_ddp = False  # gradients already become ready block by block
    for region in regions:
        region.compile(backend=backend, fullgraph=fullgraph, dynamic=False)


class Routed(NamedTuple):
    weights: Tensor
    chosen: Tensor
    balance: Tensor
    """The balancing loss, summed over sequences."""
    load: Tensor
    """The number of tokens that each expert got."""


def route(logits: Tensor, top_k: int) -> Routed:
    """Choose each token's experts from a router's logits [sequence, position, expert]."""
    probs, experts = logits.float().softmax(-1), logits.shape[-1]
    weights, chosen = probs.topk(top_k)
    counts = (chosen[..., None] == torch.arange(experts, device=logits.device)).sum((1, 2))
    # The Switch loss, taken within each sequence so that it does not depend on the micro-batch. Even load gives 1.
    balance = (counts * probs.mean(1)).sum() * (experts / (logits.shape[1] * top_k))
    return Routed(weights, chosen, balance, counts.sum(0))
