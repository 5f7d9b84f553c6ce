"""Reads any transformers config, scales it, and counts the parameters of the model that it builds."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

_WIDTHS = re.compile(r".*intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|n_inner|d_ff|word_embed_proj_dim")
"""These config keys grow with `hidden_size`."""
_MULTIPLE = 8


def text_config(content: Mapping[str, Any]) -> PreTrainedConfig:
    """Build the language model's config, with the defaults of its `model_type`. Raises ValueError."""
    options = dict(content)
    if (model_type := options.pop("model_type", None) or "llama") not in CONFIG_MAPPING:
        raise ValueError(
            f'transformers has no model_type {model_type!r}. If its blocks are like Llama\'s, write "llama"'
        )
    try:
        config: PreTrainedConfig = AutoConfig.for_model(model_type, **options).get_text_config()
    except Exception as error:  # each family has checks, and errors, of its own
        raise ValueError(" ".join(str(error).split())) from None
    return config


def scaled(config: PreTrainedConfig, width: int, layers: int, heads: int, kv_heads: int) -> PreTrainedConfig:
    """Resize a config. Heads keep their size, and each MLP keeps its ratio to the width."""
    new = copy.deepcopy(config)
    for key, value in config.to_dict().items():
        if _WIDTHS.fullmatch(key) and isinstance(value, int) and value and width != config.hidden_size:
            setattr(new, key, _MULTIPLE * max(1, round(value * width / config.hidden_size / _MULTIPLE)))
        elif "layer" in key and isinstance(value, list) and len(value) == config.num_hidden_layers:
            setattr(new, key, [value[layer % len(value)] for layer in range(layers)])
    new.hidden_size, new.num_hidden_layers, new.num_attention_heads = width, layers, heads
    if getattr(config, "num_key_value_heads", None):
        new.num_key_value_heads = kv_heads
    return new


def counts(config: PreTrainedConfig, active_share: float) -> tuple[int, int]:
    """Count all parameters, and those of the blocks' matrices that are active for a token. Raises ValueError."""
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"transformers cannot build a language model of it: {str(error).splitlines()[0]}") from None
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.add(id(model.get_output_embeddings().weight))
    blocks = sum(
        weight.numel() * (active_share if ".experts." in name else 1)
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and id(weight) not in tables
    )
    return model.num_parameters(), round(blocks)


def attention_flops(config: PreTrainedConfig, context: int) -> int:
    """Count attention's FLOPs for one token as PaLM does, but only as far back as each layer looks."""
    window = min(context, getattr(config, "sliding_window", None) or context)
    spans = {"sliding_attention": window, "linear_attention": 0, "mamba": 0, "conv": 0}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(12 * config.num_attention_heads * head_dim * sum(spans.get(kind, context) for kind in kinds))
