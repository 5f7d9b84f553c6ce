import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from isoflop.config.compose import compose
from isoflop.config.sweep import Size
from isoflop.errors import UserError
from isoflop.planning.ladder import ladder, listed_shape, shape_of
from isoflop.training.model import initial_weights, load_model


@pytest.mark.parametrize("model", ["qwen3", "llama", "moe", "qwen3 model.heads_per_kv=2 model.tie_embeddings=true"])
def test_flops_agree_with_pytorchs_counter(model):
    shape = shape_of(compose(f"model={model}".split()).model, 257, width=24, layers=3)
    options = {"attn_implementation": "eager"} | ({"experts_implementation": "eager"} if shape.experts else {})
    built = load_model(shape, initial_weights(shape, 0.1, 0), **options)
    tokens = torch.randint(257, (2, shape.seq_len))
    with FlopCounterMode(display=False) as counter:
        built(tokens).logits.sum().backward()
    assert built.num_parameters() == shape.params_total
    rotary_table = sum(counter.get_flop_counts().get(f"{type(built).__name__}.model.rotary_emb", {}).values())
    assert counter.get_total_flops() - rotary_table == shape.flops_per_token * tokens.numel()


@pytest.mark.parametrize("scale", ["tiny", "small", "base"])
def test_the_ladder_climbs_steadily(scale):
    model = compose([f"scale={scale}"]).model
    rungs = list(ladder(model, 8192))
    for below, above in itertools.pairwise(rungs):
        assert model.ladder_step <= above.params / below.params < 3
    for shape in rungs:
        assert shape.width % model.width_multiple == 0 == shape.head_dim % 2
        assert shape.heads * shape.head_dim == shape.width
        if shape.layers > model.min_layers:
            assert shape.width / shape.layers == pytest.approx(model.aspect_ratio, rel=0.2)


def test_listed_sizes():
    model = compose(["scale=base"]).model
    assert listed_shape(model, 8192, 20e6).params == pytest.approx(20e6, rel=0.1)
    assert listed_shape(model, 8192, Size(width=768, layers=3)).label == "3x768"
    with pytest.raises(UserError, match="attention heads"):
        listed_shape(model, 8192, Size(width=100))
    with pytest.raises(UserError, match="width:256"):
        listed_shape(model, 8192, 256)
