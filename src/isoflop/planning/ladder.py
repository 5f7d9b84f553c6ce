"""The sizes of a model family. The ladder depends on no budget, so budgets share sizes and sizes share trunks."""

import functools
import math
from collections.abc import Iterator

from isoflop.config.model import ModelConfig
from isoflop.config.sweep import Size
from isoflop.errors import UserError
from isoflop.planning.shapes import Shape

MAX_PARAMS = 1e15
EXPERT_WIDTH_MULTIPLE = 8  # grouped matrix products need rows aligned to 16 bytes


def _heads(model: ModelConfig, width: int) -> int | None:
    """The number of attention heads, or None where the width does not divide into heads."""
    if width < model.min_heads * model.head_dim:
        return None if width % (2 * model.min_heads) else model.min_heads
    return None if width % model.head_dim else width // model.head_dim


def shape_of(model: ModelConfig, vocab_size: int, width: int, layers: int | None = None) -> Shape:
    heads = _heads(model, width)
    if heads is None:
        raise UserError(
            f"A width of {width} does not divide into attention heads. Use a multiple of model.head_dim "
            f"({model.head_dim}) or, below {model.min_heads * model.head_dim}, of {2 * model.min_heads}."
        )
    multiple = math.lcm(model.width_multiple, EXPERT_WIDTH_MULTIPLE) if model.experts else model.width_multiple
    return Shape(
        architecture=model.architecture,
        width=width,
        layers=layers or max(model.min_layers, round(width / model.aspect_ratio)),
        heads=heads,
        mlp_width=multiple * max(1, round(width * model.mlp_ratio / (model.top_k or 1) / multiple)),
        vocab_size=vocab_size,
        seq_len=model.seq_len,
        experts=model.experts,
        top_k=model.top_k,
    )


def _widths(model: ModelConfig) -> Iterator[int]:
    """Every usable width. The stride doubles as widths grow, which keeps large ones round."""
    stride = model.width_multiple
    width = stride * math.ceil(model.min_width / stride)
    while True:
        if _heads(model, width):
            yield width
        if width >= model.min_heads * model.head_dim:
            stride = math.lcm(stride, model.head_dim)
            stride *= 2 if width >= 32 * stride else 1
        width = stride * (width // stride + 1)


@functools.cache
def family(model: ModelConfig, vocab_size: int) -> tuple[Shape, ...]:
    """A shape for every usable width, from the smallest up."""
    shapes: list[Shape] = []
    for width in _widths(model):
        shapes.append(shape_of(model, vocab_size, width))
        if shapes[-1].params > MAX_PARAMS:
            break
    return tuple(shapes)


@functools.cache
def ladder(model: ModelConfig, vocab_size: int) -> tuple[Shape, ...]:
    """The family, thinned until neighbours are `ladder_step` apart."""
    smallest, *larger = family(model, vocab_size)
    rungs = [smallest]
    for shape in larger:
        if shape.params >= model.ladder_step * rungs[-1].params:
            rungs.append(shape)
    return tuple(rungs)


def nearest_shape(model: ModelConfig, vocab_size: int, params: float) -> Shape:
    return min(family(model, vocab_size), key=lambda shape: abs(math.log(shape.params / params)))


def listed_shape(model: ModelConfig, vocab_size: int, size: Size | float) -> Shape:
    """The shape for an entry of `sweep.sizes`."""
    if isinstance(size, Size):
        return shape_of(model, vocab_size, size.width, size.layers)
    remedy = "Give a parameter count such as 20M, or a shape such as {width:256,layers:4}."
    return shape_near(model, vocab_size, size, "sweep.sizes", remedy)


def shape_near(model: ModelConfig, vocab_size: int, params: float, key: str, remedy: str) -> Shape:
    """The shape nearest to the size that the config's `key` asks for, which must be within a factor of two."""
    shape = nearest_shape(model, vocab_size, params)
    if not 0.5 <= shape.params / params <= 2:
        raise UserError(
            f"{key} asks for {params:,.0f} parameters, but the nearest shape in the family has "
            f"{shape.params:,}. {remedy}"
        )
    return shape
