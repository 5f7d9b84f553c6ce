"""A faster forward pass for the architectures in `config.model.FUSED`, on which tests hold it equal to transformers.

Projections that share an input are one product, attention needs no mask, and nothing reads a value on the host,
so a block compiles as one graph with static shapes and a whole step can be replayed as a CUDA graph. Two steps are
rearranged for the compiler alone: eager, they take the plain form, which the self-check then holds the other to.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isoflop.config.model import FUSED
from isoflop.data.batches import IGNORED
from isoflop.planning.shapes import NORM_EPS, ROPE_THETA, Shape
from isoflop.training.language_model import LanguageModel, Routing, compile_each, route


def _weight_map(shape: Shape) -> dict[str, list[str]]:
    """Map each fused weight's name to the transformers weights that it stacks."""
    block = {
        "attention_norm": ["input_layernorm.weight"],
        "qkv": [f"self_attn.{part}_proj.weight" for part in "qkv"],
        "out": ["self_attn.o_proj.weight"],
        "mlp_norm": ["post_attention_layernorm.weight"],
        "gate_up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
        "down": ["mlp.down_proj.weight"],
    }
    if shape.qk_norm:
        block["qk_norm"] = ["self_attn.q_norm.weight", "self_attn.k_norm.weight"]
    if shape.experts:
        block |= {
            "router": ["mlp.gate.weight"],
            "gate_up": ["mlp.experts.gate_up_proj"],
            "down": ["mlp.experts.down_proj"],
        }
    weight_map = {
        "embedding": ["model.embed_tokens.weight"],
        "head.norm": ["model.norm.weight"],
    }
    if not shape.tie_embeddings:
        weight_map["head.out"] = ["lm_head.weight"]
    for layer in range(shape.layers):
        for name, parts in block.items():
            weight_map[f"blocks.{layer}.{name}"] = [f"model.layers.{layer}.{part}" for part in parts]
    return weight_map


def _norm(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight, NORM_EPS)


def _rope_tables(shape: Shape) -> tuple[Tensor, Tensor]:
    """Return the rotary cosines, and sines with the sign of their half, as [position, 1, 1, head_dim]."""
    frequencies = 1.0 / ROPE_THETA ** (torch.arange(0, shape.head_dim, 2).float() / shape.head_dim)
    angles = torch.outer(torch.arange(shape.seq_len).float(), frequencies)[:, None, None]
    return torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)


class Block(nn.Module):
    attention_norm: Tensor
    qkv: Tensor
    qk_norm: Tensor
    out: Tensor
    mlp_norm: Tensor
    router: Tensor
    gate_up: Tensor
    down: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.has_qk_norm, self.top_k, self.seq_len = shape.qk_norm, shape.top_k, shape.seq_len
        self.group, self.kv_heads = shape.heads_per_kv, shape.kv_heads

    def forward(
        self, x: Tensor, update: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
        """The residual stream is `x + update`. Each block leaves that sum to the next, whose norm fuses with it."""
        x = x + update
        x = x + self._attention(_norm(x, self.attention_norm), cos, sin)
        if self.top_k:
            mixed, balance, load = self._experts(_norm(x, self.mlp_norm).unflatten(0, (-1, self.seq_len)))
            return x, mixed.flatten(0, 1), (balance, load)
        gate, up = F.linear(_norm(x, self.mlp_norm), self.gate_up).chunk(2, -1)
        return x, F.linear(F.silu(gate) * up, self.down), None

    def _attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # In slots of one head for each key: `group` slots of queries, then the keys, then the values.
        slots = F.linear(x, self.qkv).view(-1, self.seq_len, self.group + 2, self.kv_heads, cos.shape[-1])
        qk, v = slots.split([self.group + 1, 1], 2)
        half = qk.shape[-1] // 2
        if self.has_qk_norm:
            qk, gain = _norm(qk), self.qk_norm.view(2, 1, -1)
            if self.group > 1:
                gain = torch.cat([gain[:1].expand(self.group, -1, -1), gain[1:]])
            if torch.compiler.is_compiling():
                # With the gain in the small tables, its gradient needs no fp32 copy of the queries and keys.
                cos, sin = cos * gain, sin * gain.roll(half, -1)
            else:
                qk = qk * gain
        qk = (qk * cos + qk.roll(half, -1) * sin).to(v.dtype)
        q, k, v = (part.flatten(2, 3).transpose(1, 2) for part in (*qk.split([self.group, 1], 2), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.group > 1)
        return F.linear(mixed.transpose(1, 2).reshape(x.shape), self.out)

    def _experts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the experts' output, the balancing loss summed over sequences, and each expert's token count."""
        logits = F.linear(x, self.router)
        (weights, chosen, balance, load), dtype = route(logits, self.top_k), logits.dtype
        order, ends = chosen.flatten().argsort(stable=True), load.cumsum(0).int()
        routed = x.flatten(0, 1).to(dtype).index_select(0, order // self.top_k)
        gate_up, down = self.gate_up.to(dtype), self.down.to(dtype)
        if dtype == torch.bfloat16:
            # A B200's kernel leaves garbage in the gradient of an expert with no token (pytorch#172439).
            gate_up, down = (weight.where(load[:, None, None] > 0, 0) for weight in (gate_up, down))
        gate, up = F.grouped_mm(routed, gate_up.mT, offs=ends).chunk(2, -1)
        routed = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
        outputs = routed.index_select(0, order.argsort()).view(*chosen.shape, -1)
        return (outputs * (weights / weights.sum(-1, keepdim=True))[..., None]).sum(2), balance, load


class LinearCrossEntropy(torch.autograd.Function):
    """The summed loss of a linear layer's logits. Compiled, one kernel over the logits gives it and its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(x, weight)
        dtype, logits, scored = logits.dtype, logits.float(), targets[:, None] != IGNORED
        is_target = torch.arange(logits.shape[1], device=x.device) == targets[:, None]
        log_sum = logits.logsumexp(1, keepdim=True)
        losses = log_sum - logits.where(is_target, 0).sum(1, keepdim=True)
        # The softmax, less one at the target. Coming after `losses`, it can be written over the logits.
        grad_logits = (-losses).expm1().where(is_target, (logits - log_sum).exp()).where(scored, 0).to(dtype)
        ctx.save_for_backward(grad_logits @ weight, grad_logits.mT @ x)
        return losses.where(scored, 0).sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_x, grad_weight = ctx.saved_tensors
        return grad_x.float() * grad_loss, grad_weight.float() * grad_loss, None


class Head(nn.Module):
    """The output layer with the loss, so that compiling it fuses the two."""

    norm: Tensor
    out: Tensor

    def forward(self, x: Tensor, update: Tensor, targets: Tensor) -> Tensor:
        x, targets = _norm(x + update, self.norm), targets.flatten()
        if torch.compiler.is_compiling():
            loss: Tensor = LinearCrossEntropy.apply(x, self.out, targets)  # type: ignore[no-untyped-call]
            return loss
        return F.cross_entropy(F.linear(x, self.out).float(), targets, ignore_index=IGNORED, reduction="sum")


class Decoder(LanguageModel):
    embedding: Tensor
    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, weights: Mapping[str, Tensor], bf16: bool = False) -> None:
        """`weights` is a transformers state dict."""
        super().__init__(shape, bf16)
        if shape.architecture not in FUSED or shape.built:
            raise ValueError(f"The fused decoder does not compute this {shape.architecture}.")
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = Head()
        self._qkv_rows = (shape.width, shape.kv_heads * shape.head_dim, shape.kv_heads * shape.head_dim)
        for name, parts in _weight_map(shape).items():
            owner, _, leaf = name.rpartition(".")
            self.get_submodule(owner).register_parameter(leaf, nn.Parameter(torch.cat([weights[p] for p in parts])))
        if shape.tie_embeddings:
            self.head.out = self.embedding
        for name, table in zip(("cos", "sin"), _rope_tables(shape), strict=True):
            self.register_buffer(name, table, persistent=False)

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Routing | None]:
        with self.autocast(inputs):
            x, routing = F.embedding(inputs.flatten(), self.embedding), []
            # Like a block's output in every way, so that the first block shares the compiled graph of the others.
            dtype = torch.bfloat16 if self.bf16 and not self.shape.experts else x.dtype
            update = torch.zeros_like(x, dtype=dtype, requires_grad=x.requires_grad)
            for block in self.blocks:
                x, update, routed = block(x, update, self.cos, self.sin)
                routing.append(routed)
            loss = self.head(x, update, targets)
        if not self.shape.experts:
            return loss, None
        balances, loads = zip(*routing, strict=True)
        return loss, (torch.stack(balances).mean(), torch.stack(loads))

    def compile_regions(self, backend: str = "inductor") -> None:
        compile_each((*self.blocks, self.head), backend, fullgraph=True)

    def hidden_matrices(self) -> dict[str, tuple[int, ...]]:
        stacked = {"qkv": self._qkv_rows, "gate_up": (self.shape.mlp_width,) * 2}
        return {
            f"blocks.{name}": stacked.get(name.rpartition(".")[2], (weight.shape[-2],))
            for name, weight in self.blocks.named_parameters()
            if weight.ndim > 1
        }

    def decayed(self) -> set[str]:
        return {*self.hidden_matrices(), "embedding" if self.shape.tie_embeddings else "head.out"}

    def plain_weights(self) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = {}
        for name, parts in _weight_map(self.shape).items():
            fused = self.get_parameter(name).detach()
            pieces = fused.split(list(self._qkv_rows)) if name.endswith(".qkv") else fused.chunk(len(parts))
            weights |= {part: piece.to("cpu", copy=True) for part, piece in zip(parts, pieces, strict=True)}
        return weights
