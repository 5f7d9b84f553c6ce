"""Builds the model of a shape: to train it, or as plain transformers would."""

import torch
from transformers import PreTrainedModel

from isoflop.planning.runs import Run
from isoflop.planning.shapes import Shape, transformers_config
from isoflop.training import hf_config
from isoflop.training.decoder import Decoder
from isoflop.training.language_model import LanguageModel, saved_tensors
from isoflop.training.wrapped import WrappedModel, build_module


def new_model(run: Run) -> LanguageModel:
    """Build a run's model with its initial weights, on the CPU."""
    shape, std, bf16 = run.shape, run.hyper.init_std, run.hyper.precision == "bf16"
    if shape.built:
        return WrappedModel(shape, std, run.seed, bf16)
    return Decoder(shape, initial_weights(shape, std, run.seed), bf16)


def empty_model(shape: Shape) -> torch.nn.Module:
    """Build the model on the meta device: names and sizes, with no memory behind them."""
    with torch.device("meta"):
        return build_module(shape)


def initial_weights(shape: Shape, std: float, seed: int) -> dict[str, torch.Tensor]:
    """Draw the fused decoder's weights on the CPU, in name order, so that no device or library version changes them."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.ones(weight.shape)
        if weight.ndim == 1
        else torch.empty(weight.shape).normal_(0, std, generator=generator)
        for name, weight in sorted(empty_model(shape).named_parameters())
    }


def load_model(shape: Shape, weights: dict[str, torch.Tensor], **options: str) -> PreTrainedModel:
    """Build the plain transformers model with these weights, in which a tied one stands once."""
    model = hf_config.build(hf_config.text_config(transformers_config(shape)), **options)
    if not shape.counts_all_flops:  # transformers' cache fails for a hybrid that is too shallow to have attention
        hf_config.set_present(model.config, False, "use_cache")
    for name, tensor in saved_tensors(model).items():
        tensor.copy_(weights[name])
    return model
