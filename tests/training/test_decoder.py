import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from isoflop.config.compose import compose
from isoflop.planning.ladder import shape_of
from isoflop.training.decoder import Decoder
from isoflop.training.model import initial_weights, load_model

GROUPED = "model.heads_per_kv=2 model.min_heads=4 model.tie_embeddings=true"
MODELS = ["qwen3", "llama", "moe", f"qwen3 {GROUPED}", f"llama {GROUPED}"]


def build(model, width=16, layers=3, bf16=False):
    torch.manual_seed(0)
    shape = shape_of(compose([*f"model={model}".split(), "model.seq_len=16"]).model, 50, width, layers)
    weights = {
        name: w + 0.3 * torch.randn_like(w) * (w.ndim == 1) for name, w in initial_weights(shape, 0.2, 0).items()
    }
    tokens = torch.randint(50, (3, shape.seq_len + 1))
    return Decoder(shape, weights, bf16), weights, tokens[:, :-1], tokens[:, 1:].contiguous()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("model", [*MODELS, "moe model.heads_per_kv=2 model.tie_embeddings=true"])
def test_loss_and_gradients_equal_those_of_transformers(model, compiled):
    """A compiled head takes its gradient by a formula of its own."""
    decoder, weights, inputs, targets = build(model)
    targets[0, 5:] = -100
    if compiled and "moe" in model:  # grouped products compile only in bf16
        decoder.head.compile(backend="aot_eager", fullgraph=True)
    elif compiled:
        decoder.compile_regions("aot_eager")
    reference = load_model(decoder.shape, weights, attn_implementation="eager")
    expected = F.cross_entropy(reference(inputs).logits.flatten(0, 1), targets.flatten(), reduction="sum")
    loss, _ = decoder(inputs, targets)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(decoder.plain_weights(), weights)
    (loss / 3).backward()
    (expected / 3).backward()
    for weight in decoder.parameters():
        weight.data = weight.grad
    gradients = {name: weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(decoder.plain_weights(), gradients, rtol=1e-3, atol=1e-4)


def test_an_expert_with_no_token_gets_no_gradient_whatever_the_kernel_leaves_there(monkeypatch):
    def with_garbage(x, weight, offs):
        idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        weight.register_hook(lambda gradient: gradient.masked_fill(idle[:, None, None], torch.nan))
        return grouped_mm(x, weight, offs=offs)

    grouped_mm = F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", with_garbage)
    decoder, _, inputs, targets = build("moe", bf16=True)
    loss, (_, load) = decoder(torch.zeros_like(inputs), targets)
    loss.backward()
    assert (load == 0).any()
    for block, tokens in zip(decoder.blocks, load, strict=True):
        for weight in (block.gate_up, block.down):
            assert (weight.grad.flatten(1).norm(dim=1) > 0).tolist() == (tokens > 0).tolist()
            assert weight.grad.isfinite().all()


def test_balancing_loss_is_that_of_transformers_within_each_sequence():
    decoder, weights, inputs, targets = build("moe")
    shape, reference = decoder.shape, load_model(decoder.shape, weights)
    each = [
        load_balancing_loss_func((layer,), shape.experts, shape.top_k) / shape.top_k
        for sequence in inputs
        for layer in reference(sequence[None], output_router_logits=True).router_logits
    ]
    balance, load = decoder(inputs, targets)[1]
    torch.testing.assert_close(balance, sum(each) / shape.layers)
    assert load.sum(1).tolist() == [inputs.numel() * shape.top_k] * shape.layers


@pytest.mark.parametrize("model", MODELS)
def test_a_model_cannot_see_the_future(model):
    decoder, _, inputs, targets = build(model)
    targets[:, 8:] = -100
    later, earlier = inputs.clone(), inputs.clone()
    later[:, 8:] = (later[:, 8:] + 1) % 50
    earlier[:, 7] = (earlier[:, 7] + 1) % 50
    loss = decoder(inputs, targets)[0].item()
    assert decoder(later, targets)[0].item() == pytest.approx(loss, rel=1e-6)
    assert decoder(earlier, targets)[0].item() != pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_bf16_stays_near_fp32(model):
    exact, _, inputs, targets = build(model)
    loss, rounded = exact(inputs, targets)[0], build(model, bf16=True)[0](inputs, targets)[0]
    assert rounded.dtype == torch.float32
    assert rounded.item() != loss.item() == pytest.approx(rounded.item(), rel=0.01)


@pytest.mark.parametrize(("model", "widths"), [("qwen3", range(16, 96, 8)), ("moe", [16])])
def test_each_shape_compiles_to_one_graph_for_all_blocks_and_one_for_the_head(model, widths):
    """Ten shapes, since the compiler's default is to give up at the ninth."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager" if len(widths) == 1 else "eager")
    for count, width in enumerate(widths, 1):
        decoder, _, inputs, targets = build(model, width, layers=2, bf16=model == "moe")
        expected = decoder(inputs, targets)[0]
        decoder.compile_regions(counter)
        for _ in range(2):
            loss = decoder(inputs, targets)[0]
            loss.backward()
        torch.testing.assert_close(loss, expected)
        assert counter.frame_count == 2 * count
