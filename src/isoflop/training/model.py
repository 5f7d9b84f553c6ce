"""Builds the transformers model of a shape, and draws its initial weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from isoflop.planning.shapes import Shape, transformers_config


def _build(shape: Shape, **options: str) -> PreTrainedModel:
    config = AutoConfig.for_model(**transformers_config(shape))
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config, **options)
    return model


def empty_model(shape: Shape) -> PreTrainedModel:
    """Build the model on the meta device: names and sizes, with no memory behind them."""
    with torch.device("meta"):
        return _build(shape)


def initial_weights(shape: Shape, std: float, seed: int) -> dict[str, torch.Tensor]:
    """Draw a transformers state dict on the CPU, in name order, so that no device or library version changes it."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.ones(weight.shape)
        if weight.ndim == 1
        else torch.empty(weight.shape).normal_(0, std, generator=generator)
        for name, weight in sorted(empty_model(shape).named_parameters())
    }


def load_model(shape: Shape, weights: dict[str, torch.Tensor], **options: str) -> PreTrainedModel:
    """Build the plain transformers model with these weights. `options` go to `from_config`."""
    model = _build(shape, **options)
    model.load_state_dict(weights)
    return model
