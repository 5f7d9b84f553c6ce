"""A transformers model or the user's own module, trained through its own forward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from isoflop.config import user_code
from isoflop.data.batches import IGNORED
from isoflop.errors import UserError
from isoflop.planning.shapes import Shape, transformers_config
from isoflop.training import hf_config
from isoflop.training.language_model import LanguageModel, Routing, compile_each, route, saved_tensors
from isoflop.training.trace import pattern

_UNPADDED = "sdpa_unpadded"


def _unpadded_mask(*, attention_mask: Tensor | None = None, **options: Any) -> Tensor | None:
    """Give no mask where attention is plainly causal, so that it gets the fast kernel.

    transformers' own rule reads the padding on the host, and so gives a dense mask under a compiler or a CUDA graph.
    """
    window = options.get("local_size") or options["kv_length"]
    return (
        None if options.get("allow_is_causal_skip", True) and options["kv_length"] <= window else sdpa_mask(**options)
    )


AttentionInterface.register(_UNPADDED, sdpa_attention_forward)
AttentionMaskInterface.register(_UNPADDED, _unpadded_mask)


def build_module(shape: Shape, std: float | None = None) -> nn.Module:
    """Build a shape's model, which initialises itself. A transformers model draws its matrices with `std`."""
    if not shape.factory:
        config = hf_config.text_config(transformers_config(shape))
        if std:
            hf_config.set_present(config, std, "initializer_range", "init_std")
        return hf_config.build(config)
    module = user_code.load(shape.factory, "model.factory")(**shape.factory_keywords)
    if not isinstance(module, nn.Module):
        raise UserError(f"model.factory must return a torch.nn.Module, and it returned {type(module).__name__}.")
    return module


class _Loss(nn.Module):
    """The summed loss, as a module so that it compiles as a region."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum")


class WrappedModel(LanguageModel):
    def __init__(self, shape: Shape, std: float, seed: int, bf16: bool) -> None:
        super().__init__(shape, bf16)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self.module, self.loss, self._seed = build_module(shape, std).float().train(), _Loss(), seed
        self._options: dict[str, bool] = {}
        self._unpadded = False
        if isinstance(module := self.module, PreTrainedModel):
            self._options = {"use_cache": False}
            if shape.experts and hasattr(module.config, "output_router_logits"):
                self._options["output_router_logits"] = True
            if module.is_backend_compatible() and module.config._attn_implementation == "sdpa":
                module.config._attn_implementation, self._unpadded = _UNPADDED, True

    def _output(self, inputs: Tensor) -> Any:
        # With no mask at all, transformers would search the positions for packed sequences, on the host.
        mask = {"attention_mask": torch.ones_like(inputs, dtype=torch.bool)} if self._unpadded else {}
        return self.module(inputs, **mask, **self._options)

    def logits(self, inputs: Tensor) -> Any:
        return getattr(output := self._output(inputs), "logits", output)

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Routing | None]:
        with self.autocast(inputs):
            output = self._output(inputs.contiguous())
        loss = self.loss(getattr(output, "logits", output), targets)
        routers = getattr(output, "router_logits", None) if "output_router_logits" in self._options else None
        if not routers:
            return loss, None
        routed = [route(each.reshape(*inputs.shape, -1), self.shape.top_k) for each in routers if each is not None]
        return loss, (
            torch.stack([each.balance for each in routed]).mean(),
            torch.stack([each.load for each in routed]),
        )

    def seed_step(self, number: int) -> None:
        if self.shape.built and self.shape.built.random:
            torch.manual_seed(self._seed << 32 | number)

    def compile_regions(self, backend: str = "inductor") -> None:
        stacks = (each for each in self.module.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
        blocks = next((list(stack) for stack in stacks if len(stack) == self.shape.layers), [self.module])
        is_callable = all(type(block).forward is not nn.Module.forward for block in blocks)
        compile_each([*(blocks if is_callable else [self.module]), self.loss], backend, fullgraph=False)

    def plain_weights(self) -> dict[str, Tensor]:
        return {name: each.to("cpu", copy=True).contiguous() for name, each in saved_tensors(self.module).items()}

    def _named(self, patterns: tuple[str, ...]) -> dict[str, Tensor]:
        weights = self.module.named_parameters()
        return {f"module.{name}": each for name, each in weights if each.requires_grad and pattern(name) in patterns}

    def hidden_matrices(self) -> dict[str, tuple[int, ...]]:
        assert self.shape.built
        filters = {id(each.weight) for each in self.module.modules() if isinstance(each, nn.Conv1d)}
        return {
            name: self._parts(name, weight.shape[-2])
            for name, weight in self._named(self.shape.built.hidden).items()
            if id(weight) not in filters
        }

    def _parts(self, name: str, rows: int) -> tuple[int, ...]:
        """Split the fused projections whose layout transformers' names for them imply."""
        group = self.shape.heads_per_kv
        if "gate_up_proj" in name and rows == 2 * self.shape.mlp_width:
            return rows // 2, rows // 2
        if "qkv_proj" in name and rows % (group + 2) == 0:
            return rows // (group + 2) * group, rows // (group + 2), rows // (group + 2)
        return (rows,)

    def decayed(self) -> set[str]:
        assert self.shape.built
        return set(self._named((*self.shape.built.hidden, *self.shape.built.head)))
