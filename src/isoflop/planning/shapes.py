"""One transformer's dimensions, and what follows from them."""

from typing import Any

from isoflop.config.fields import record
from isoflop.config.model import Architecture

NORM_EPS = 1e-6
ROPE_THETA = 10_000.0


@record
class Shape:
    architecture: Architecture
    width: int
    layers: int
    heads: int
    mlp_width: int
    """The hidden width of the MLP, or of each expert."""
    vocab_size: int
    seq_len: int
    experts: int = 0
    top_k: int = 0

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def qk_norm(self) -> bool:
        return self.architecture != "llama"

    @property
    def label(self) -> str:
        """The shape as layers x width."""
        return f"{self.layers}x{self.width}"

    def _block_params(self, mlps: int) -> int:
        """Count four attention matrices, three for each gated MLP, and the router."""
        return self.width * (4 * self.width + 3 * self.mlp_width * mlps + self.experts)

    @property
    def params_head(self) -> int:
        return self.vocab_size * self.width

    @property
    def params_non_embedding(self) -> int:
        """Kaplan's count: the blocks' active matrices."""
        return self.layers * self._block_params(self.top_k or 1)

    @property
    def params(self) -> int:
        """N: the weights that a token meets in matrix products, so that 6ND is the true cost of those."""
        return self.params_non_embedding + self.params_head

    @property
    def params_total(self) -> int:
        """Hoffmann's count: everything, with the input embedding, the norms and the idle experts."""
        norms = 2 * self.width + 2 * self.head_dim * self.qk_norm
        return self.layers * (self._block_params(self.experts or 1) + norms) + self.width + 2 * self.params_head

    @property
    def flops_per_token(self) -> int:
        """6N, plus attention: two products of 2·width·context a layer, and twice that again going backward."""
        return 6 * self.params + 12 * self.layers * self.width * self.seq_len


def transformers_config(shape: Shape) -> dict[str, Any]:
    """The settings that `AutoConfig.for_model(**config)` takes, and a config.json holds."""
    config: dict[str, Any] = {
        "model_type": shape.architecture,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": shape.seq_len,
        "rms_norm_eps": NORM_EPS,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "tie_word_embeddings": False,
    }
    if shape.experts:
        config |= {
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.top_k,
            "moe_intermediate_size": shape.mlp_width,
            "norm_topk_prob": True,
        }
    return config
