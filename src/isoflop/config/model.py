"""The `model` section: a family of transformer shapes."""

from dataclasses import field
from typing import Any, Self

from pydantic import NonNegativeInt, model_validator

from isoflop.config import user_code
from isoflop.config.fields import Amount, Count, record

FUSED = ("qwen3", "llama", "qwen3_moe")
"""The architectures that have a faster forward pass of our own."""


@record
class ModelConfig:
    """The model family: one transformer shape for each width."""

    name: str = "custom"
    """A label for the model family."""
    architecture: str = "qwen3"
    """Any causal language model of transformers, named by its `model_type`, such as `olmo2` or `mamba2`."""
    like: str | dict[str, Any] | None = field(default=None, hash=False)
    """A `config.json`, its folder or a Hub name. The family is that model, scaled down with all its proportions."""
    factory: str | None = None
    """Your own model, as `module:function`. It is called with `width, layers, heads, vocab_size, seq_len`."""
    config: dict[str, Any] = field(default_factory=dict, hash=False)
    """More settings for the transformers config, as in `+model.config.sliding_window=128`."""
    seq_len: Count = 512
    """The context length in tokens."""
    min_width: Count = 128
    """The smallest width (hidden size) in the family."""
    width_multiple: Count = 64
    """Widths are multiples of this, or of a smaller number that suits groups of 3, 5 or 7 heads."""
    head_dim: Count = 64
    """The dimension of an attention head, which must be even."""
    min_heads: Count = 1
    """The fewest attention heads. A model too narrow for this many heads of `head_dim` gets smaller heads."""
    heads_per_kv: Count = 1
    """The query heads that share a key and value head. Above 1, a head may be up to twice or half `head_dim`."""
    tie_embeddings: bool = False
    """Whether one matrix serves as both the input embedding and the output head."""
    aspect_ratio: Amount = 64
    """A model's width divided by its number of layers."""
    min_layers: Count = 2
    """The fewest layers that the aspect ratio may give a model."""
    mlp_ratio: Amount = 8 / 3
    """The MLP's inner width divided by the model's width. With experts, it counts the active ones together."""
    experts: NonNegativeInt = 0
    """The number of experts in every layer, or 0 for a dense model."""
    top_k: NonNegativeInt = 0
    """The number of experts that each token uses, or 0 for a dense model."""
    ladder_step: Amount = 1.3
    """The least ratio of parameters between neighbouring sizes of a sweep."""

    @property
    def is_fused(self) -> bool:
        return self.architecture in FUSED and not (self.like or self.factory or self.config)

    @property
    def label(self) -> str:
        if self.factory:
            return self.factory.partition("@")[0]
        return f"like {self.architecture}" if self.like else self.architecture

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.factory is not None and not user_code.is_named(self.factory):
            raise ValueError("model.factory names a function as module:function, such as my_model:build")
        if self.factory and self.like:
            raise ValueError("model.factory and model.like each name the model, so give one")
        if self.architecture in ("qwen3", "llama") and (self.experts or self.top_k):
            raise ValueError(f"{self.architecture} has no experts; use model=moe")
        is_sparse = self.experts or self.top_k or (self.architecture == "qwen3_moe" and not self.like)
        if is_sparse and not 1 <= self.top_k < self.experts:
            raise ValueError("a mixture of experts needs 1 <= model.top_k < model.experts")
        if self.head_dim % 2:
            raise ValueError("model.head_dim must be even, since rotary embeddings turn pairs of features")
        if self.ladder_step <= 1:
            raise ValueError("model.ladder_step must be above 1")
        return self
