"""Models that the fused decoder does not cover: those of transformers, and the user's own."""

import json
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import isoflop
from isoflop.config import user_code
from isoflop.config.compose import compose
from isoflop.config.model import ModelConfig
from isoflop.data.batches import held_out
from isoflop.errors import UserError
from isoflop.planning.ladder import family, ladder, nearest_shape, shape_of
from isoflop.planning.shapes import Shape, transformers_config
from isoflop.training.decoder import Decoder
from isoflop.training.model import load_model
from isoflop.training.wrapped import WrappedModel, build_module

TYPES = {
    "gemma3_text": ["+model.config.sliding_window=16", "model.heads_per_kv=2", "model.tie_embeddings=true"],
    "olmo2": [],
    "gpt_neox": [],
    "gpt2": ["model.tie_embeddings=true"],
    "mixtral": ["model.experts=4", "model.top_k=2"],
    "mamba2": ["+model.config.state_size=8", "+model.config.chunk_size=16"],
}
# The sizes in each model's published config.json, and the parameters that its makers state.
TARGETS = {
    1_235_814_400: {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "torch_dtype": "bfloat16",
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    999_885_952: {
        "model_type": "gemma3_text",
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "vocab_size": 262144,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
    },
    1_011_781_632: {
        "model_type": "gpt_neox",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 8,
        "rotary_pct": 0.25,
        "vocab_size": 50304,
        "tie_word_embeddings": False,
    },
}
FACTORY = """
import torch
import torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + F.dropout(self.out(mixed), 0.1, self.training)

class Model(nn.Module):
    def __init__(self, width, layers, heads, vocab_size, seq_len):
        super().__init__()
        self.table = nn.Parameter(torch.randn(vocab_size, width) / 8)
        self.positions = nn.Parameter(torch.zeros(seq_len, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, ids):
        self.steps += self.training
        x = self.table[ids] + self.positions
        for block in self.blocks:
            x = block(x)
        return (1 + self.steps.clone() * 1e-8) * x @ self.table.T
"""


@pytest.fixture
def factory(tmp_path, monkeypatch):
    """Writes a module in the working directory, with some of its text replaced, and returns the override."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(old="", new="", more=""):
        assert old in FACTORY
        name = f"model_{uuid.uuid4().hex[:8]}"
        Path(f"{name}.py").write_text(FACTORY.replace(old, new) + textwrap.dedent(more))
        return f"model.factory={name}:Model"

    return write


def trained_twice(bench, cpu, *overrides):
    """A study that was stopped and resumed, having checked it against one that was not."""
    overrides = [*overrides, "sweep.budgets=[2.5e8,3.5e8]", "sweep.sizes=[{width:8}]"]
    whole, broken = (bench(cpu, *overrides, name=name) for name in ("whole", "broken"))
    whole.train()
    assert [outcome.ending for outcome in broken.train(stop_at=4)] == ["stopped"]
    assert broken.checkpoints()
    broken.train()
    assert broken.losses() == whole.losses() and all(0 < loss < 5 for loss in whole.losses().values())
    assert all(abs(run.flops / run.budget - 1) < 0.01 for run in whole.study.runs())
    return broken


@pytest.mark.parametrize("architecture", TYPES)
def test_a_transformers_model_trains_resumes_and_exports(bench, cpu, tmp_path, architecture):
    done = trained_twice(bench, cpu, f"model.architecture={architecture}", *TYPES[architecture])
    exported = isoflop.export(done.study.path, tmp_path / "model")
    run, model = exported.run, AutoModelForCausalLM.from_pretrained(exported.path)
    assert model.config.model_type == architecture and model.num_parameters() == run.shape.params_total
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    matrices = {weight: name for name, weight in model.named_parameters() if weight.ndim > 1 and weight not in tables}
    matrices[model.get_output_embeddings().weight] = "head"
    assert run.params == sum(weight.numel() / (2 if ".experts." in name else 1) for weight, name in matrices.items())

    held = held_out(done.study.manifest, Path(done.config.cache_dir), "stdlib", seq_len=run.shape.seq_len)
    inputs, targets = (torch.from_numpy(part.astype(np.int64)) for part in (held.windows[:, :-1], held.targets))
    with torch.no_grad():
        loss = F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
    assert loss.item() == pytest.approx(done.study.result(run).loss, rel=1e-5)
    row = done.study.rows()[0]
    assert row["mfu_6nd"] and (row["mfu"] is None) == (architecture == "mamba2")
    assert (done.study.curve(run)[-1].balance_loss is not None) == (architecture == "mixtral")


def test_a_factory_trains_and_resumes_with_its_dropout_and_buffers(bench, cpu, factory, tmp_path):
    done = trained_twice(bench, cpu, factory())
    run = done.study.runs()[-1]
    assert run.params == 2 * 4 * 8**2 + 257 * 8 and run.shape.built.random
    assert run.shape.flops_per_token == 6 * run.params + 12 * 2 * 8 * 64
    safetensors.torch.load_model(module := build_module(run.shape), done.study.weights_file(run))
    assert module.steps == run.steps and sum(map(torch.numel, module.parameters())) == run.shape.params_total
    with pytest.raises(UserError, match="width=8, layers=2"):
        isoflop.export(done.study.path, tmp_path / "model")


def test_the_factory_in_the_docs_is_counted(factory):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    plan = isoflop.plan([factory(more=page.split("```python")[1].split("```")[0] + "Model = Lstm")])
    assert all(run.params == run.shape.width * (8 * run.shape.width * run.shape.layers + 257) for run in plan.runs)
    assert "FLOPs cannot be counted" in " ".join(plan.warnings)


def test_a_layer_that_is_used_twice_counts_twice(factory):
    once, twice = (compose([factory(*change)]).model for change in ((), ("x = block(x)", "x = block(block(x))")))
    assert shape_of(twice, 257, 32).params_non_embedding == 2 * shape_of(once, 257, 32).params_non_embedding


@pytest.mark.parametrize("architecture", ["olmo2", "gpt_neox", "mixtral"])
def test_flops_agree_with_pytorchs_counter(architecture):
    shape = shape_of(compose([f"model.architecture={architecture}", *TYPES[architecture]]).model, 257, 48, 3)
    weights = WrappedModel(shape, 0.1, 0, False).plain_weights()
    built = load_model(shape, weights, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        built(torch.randint(257, (2, shape.seq_len))).logits.sum().backward()
    assert counter.get_total_flops() == pytest.approx(shape.flops_per_token * 2 * shape.seq_len, rel=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("is_causal=True", "is_causal=False", "sees the future"),
        ("x = block(x)", "x = block(x - x.mean(1, keepdim=True))", "sees the future"),
        ("* x @ self.table.T", "* x", r"returns a tensor of shape \[2, 64, 8\]"),
        ("* x @ self.table.T", "* x @ self.table.T, None", "returns tuple"),
        ("(1 + self.steps.clone() * 1e-8) * x @ self.table.T", "(x @ self.table.T).softmax(-1)", "probabilities"),
        ("        self.table =", "        width, layers = 8, 2\n        self.table =", "must grow with the width"),
        ("layers, heads, vocab_size, seq_len)", "layers)", "unexpected keyword argument"),
        ("import torch\n", "import torchh\n", "Cannot import .*torchh"),
        ("class Model(", "class Other(", "no attribute 'Model'"),
    ],
)
def test_a_bad_factory_is_refused_with_the_cause(factory, old, new, cause):
    with pytest.raises(UserError, match=cause):
        isoflop.run([factory(old, new)])
    assert not Path("studies").exists()


def test_a_leak_behind_a_layer_that_starts_at_zero_is_found(factory):
    zeroed = "\nstart = Block.__init__\nBlock.__init__ = lambda b, *a: (start(b, *a), nn.init.zeros_(b.out.weight))[0]"
    with pytest.raises(UserError, match="sees the future"):
        isoflop.plan([factory("is_causal=True", "is_causal=False", zeroed)])


def test_widths_that_a_factory_refuses_are_skipped(factory):
    model = compose([factory("        self.table =", "        assert width % 16 == 0\n        self.table =")]).model
    assert [next(rungs).width for rungs in [ladder(model, 257)] * 3] == [16, 32, 48]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.architecture=gemma33"], "no model_type 'gemma33'"),
        (["model.architecture=vit"], "Cannot scale model.architecture=vit"),
        (["model.architecture=gpt2", "model.heads_per_kv=2"], "no grouped-query attention"),
        (["model.architecture=olmo2", "model.experts=4", "model.top_k=1"], "has no experts"),
        (["model.architecture=olmo2", "+model.config.sliding_windoe=4"], "sliding_windoe is not one of its settings"),
        (["model.like=absent/config.json"], "does not exist"),
        (["model.like=a.json", "model.heads_per_kv=2"], "heads_per_kv has no effect"),
        (["model.factory=absent:build"], "neither in .* nor on Python's path"),
        (["model.factory=my_model.py"], "module:function"),
    ],
)
def test_a_bad_family_is_refused_with_the_cause(overrides, cause):
    with pytest.raises(UserError, match=cause):
        isoflop.plan(overrides)


def test_the_fused_decoder_refuses_what_it_does_not_compute():
    with pytest.raises(ValueError, match="gemma3_text"):
        Decoder(Shape(architecture="gemma3_text", width=8, layers=1, heads=2, mlp_width=8, vocab_size=9, seq_len=4), {})
    assert not compose(["+model.config.rms_norm_eps=0.1"]).model.is_fused


def test_edited_code_never_joins_a_study_and_reading_one_never_runs_it(bench, cpu, factory, tmp_path):
    Path("parts.py").write_text("open('imported', 'w').close()\n")
    override = factory(more="import parts\n")
    done = bench(cpu, override, "sweep.budgets=[3e8]", "sweep.sizes=[{width:8}]")
    Path("parts.py").write_text("open('imported', 'w').close()  # edited\n")
    user_code._imported.clear()  # as in a new worker
    assert [(each.ending, "has changed" in each.message) for each in done.train()] == [("refused", True)]
    assert compose([override]).model.factory != done.config.model.factory
    Path("imported").unlink()

    stored = json.loads((Path(__file__).parents[1] / "study/stored/format-2/fit.json").read_text())
    stored["study"]["model"] |= {"architecture": "factory", "factory": compose([override]).model.factory}
    Path("fit.json").write_text(json.dumps(stored))
    code = f"""if True:
        import isoflop
        isoflop.status({str(done.study.path)!r}), isoflop.report({str(done.study.path)!r})
        print(isoflop.advise("fit.json", 1e11))
        isoflop.advise("fit.json", 1e11, target="model.seq_len=128")
    """
    read = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "No shape is named" in read.stdout and "never runs a model.factory" in read.stderr
    assert not Path("imported").exists()


@pytest.mark.parametrize("total", TARGETS, ids=lambda total: TARGETS[total]["model_type"])
def test_the_ladder_of_a_target_passes_through_it(total, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(target := TARGETS[total]))
    model, reference = compose(["scale=base", f"model.like={tmp_path}"]).model, AutoConfig.for_model(**target)
    rungs = []
    for shape in ladder(model, target["vocab_size"] - 27):  # a tokenizer that the model's table is padded beyond
        rungs.append(shape)
        if shape.width >= target["hidden_size"]:
            break
    with torch.device("meta"):
        assert rungs[-1].params_total == AutoModelForCausalLM.from_config(reference).num_parameters() == total
    assert len(rungs) >= 8
    for shape in rungs:
        config = AutoConfig.for_model(**transformers_config(shape))
        groups = (
            each.num_attention_heads / getattr(each, "num_key_value_heads", each.num_attention_heads)
            for each in (config, reference)
        )
        assert len(set(groups)) == 1 and config.tie_word_embeddings == reference.tie_word_embeddings
        assert config.intermediate_size / shape.width == reference.intermediate_size / reference.hidden_size
        assert shape.layers == max(2, round(shape.width * reference.num_hidden_layers / reference.hidden_size))
        assert set(getattr(config, "layer_types", ())) == set(getattr(reference, "layer_types", ()))
        assert config.rope_parameters == reference.rope_parameters


def test_compiled_attention_gets_no_mask_unless_a_window_needs_one(monkeypatch):
    """A dense mask would lose the fast kernel."""
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)  # as in a graph's capture
    shape = shape_of(compose(["model.architecture=gemma3_text", *TYPES["gemma3_text"]]).model, 50, 16)
    model, ids = WrappedModel(shape, 0.2, 0, False), torch.randint(50, (2, 64))
    expected = load_model(shape, model.plain_weights(), attn_implementation="eager")(ids).logits
    masked = []

    def backend(graph, _):
        calls = graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        masked.extend((call.kwargs["attn_mask"] is not None, bool(call.kwargs["is_causal"])) for call in calls)
        return graph

    model.compile_regions(backend)
    torch.testing.assert_close(model.logits(ids), expected, atol=1e-4, rtol=1e-4)
    assert masked == [(True, False), (False, True)]


@given(st.sampled_from([1, 2, 3, 4, 5, 7, 8]), st.sampled_from([4, 16, 64]), st.floats(1e4, 1e11))
def test_grouped_heads_divide_and_the_nearest_shape_is_the_nearest(group, multiple, params):
    model = ModelConfig(heads_per_kv=group, width_multiple=multiple, min_width=multiple)
    shapes = [shape for shape in family(model, 257) if shape.params < 1e12]
    assert all(shape.heads % group == 0 and shape.width % (2 * shape.heads) == 0 for shape in shapes)
    assert nearest_shape(model, 257, params) == min(shapes, key=lambda shape: abs(np.log(shape.params / params)))


@pytest.mark.parametrize("group", [2, 3, 4, 5, 6, 7, 8])
def test_any_grouping_of_heads_leaves_sizes_close_enough_for_an_isoflop_curve(group):
    model = compose(["scale=base", f"model.heads_per_kv={group}"]).model
    sizes = [shape.params for shape in ladder(model, 8192) if 5e6 < shape.params < 1e9]
    assert sizes[0] < 1e7 and max(np.divide(sizes[1:], sizes[:-1])) < 2.2
