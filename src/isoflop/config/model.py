"""The `model` section: a family of transformer shapes."""

from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from isoflop.config.fields import Amount, Count, record

Architecture = Literal["qwen3", "llama", "qwen3_moe"]


@record
class ModelConfig:
    """The model family: one transformer shape for each width."""

    name: str = "custom"
    """A label for the model family."""
    architecture: Architecture = "qwen3"
    """The architecture, named by its `model_type` in transformers."""
    seq_len: Count = 512
    """The context length in tokens."""
    min_width: Count = 128
    """The smallest width (hidden size) in the family."""
    width_multiple: Count = 64
    """Every width in the family is a multiple of this number."""
    head_dim: Count = 64
    """The dimension of an attention head, which must be even."""
    min_heads: Count = 1
    """The fewest attention heads. A model too narrow for this many heads of `head_dim` gets smaller heads."""
    aspect_ratio: Amount = 64
    """A model's width divided by its number of layers."""
    min_layers: Count = 2
    """The fewest layers that the aspect ratio may give a model."""
    mlp_ratio: Amount = 8 / 3
    """The gated MLP's inner width divided by the model's width. With experts, it counts the active ones together."""
    experts: NonNegativeInt = 0
    """The number of experts in every layer, or 0 for a dense model."""
    top_k: NonNegativeInt = 0
    """The number of experts that each token uses, or 0 for a dense model."""
    ladder_step: Amount = 1.3
    """The least ratio of parameters between neighbouring sizes of a sweep."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.architecture == "qwen3_moe" and not 1 <= self.top_k < self.experts:
            raise ValueError("a mixture of experts needs 1 <= model.top_k < model.experts")
        if self.architecture != "qwen3_moe" and (self.experts or self.top_k):
            raise ValueError(f"{self.architecture} has no experts; use model=moe")
        if self.head_dim % 2:
            raise ValueError("model.head_dim must be even, since rotary embeddings turn pairs of features")
        if self.ladder_step <= 1:
            raise ValueError("model.ladder_step must be above 1")
        return self
