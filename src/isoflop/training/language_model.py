"""What the step, the optimizer and the evaluator ask of a model."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from isoflop.planning.shapes import Shape

Routing = tuple[Tensor, Tensor]
"""The balancing loss summed over sequences, and each expert's token count as [layer, expert]."""


class LanguageModel(nn.Module, ABC):
    def __init__(self, shape: Shape, bf16: bool) -> None:
        """With `bf16`, products are in bf16 and all else in fp32."""
        super().__init__()
        self.shape, self.bf16 = shape, bf16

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
