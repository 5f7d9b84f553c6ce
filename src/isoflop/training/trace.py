"""Runs a model on a few tokens, to check that it is a causal language model and to see what each weight does."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

Logits = Callable[[Tensor], Any]

_OPERANDS = {"mm": 0, "bmm": 0, "mv": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
"""The position of the first factor among the arguments of each matrix product."""
_LEAK = 1e-4
"""Logits that move by more than this share of their size have seen a change. Rounding moves them by about 1e-6."""


def pattern(name: str) -> str:
    """Name a weight without the numbers of its layer and expert, so that the name holds at any size."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@dataclass(frozen=True)
class Trace:
    uses: Mapping[str, float]
    """The products that each kind of weight takes part in for a token: 0 for a table, and a share for experts."""
    head: frozenset[str]
    """The kinds of weight in the last product, which gives the logits."""
    attention_flops: float
    """The training FLOPs for a token of the products that have no weight in them."""
    attention_layers: int
    activation_bytes: float
    """What the forward pass keeps for one sequence."""
    random: bool
    """Whether the forward pass draws random numbers, as dropout does."""


class _Products(TorchDispatchMode):
    """Counts multiply-adds, and credits them to the weights that one factor was computed from."""

    def __init__(self, module: nn.Module, ids: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tokens, self.seq_len, self.without_weights, self.attention_layers = ids.numel(), ids.shape[1], 0, 0
        self.by_weight: Counter[str] = Counter()
        self.last: frozenset[str] = frozenset()
        self.sizes = {name: weight.numel() for name, weight in module.named_parameters()}
        self.origins: Any = WeakIdKeyDictionary()
        for name, weight in module.named_parameters():
            self.origins[weight] = frozenset([name] if weight.ndim > 1 else [])
        for buffer in module.buffers():
            self.origins[buffer] = frozenset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        origins = [self.origins.get(each) for each in tree_leaves(args) if isinstance(each, Tensor)]
        if origins and None not in origins:  # a view, a cast or any other function of weights alone
            for each in tree_leaves(output):
                if isinstance(each, Tensor):
                    self.origins[each] = frozenset().union(*origins)
        elif name in _OPERANDS:
            left, right = args[_OPERANDS[name] :][:2]
            self._credit(self.origins.get(right, self.origins.get(left)), output.numel() * left.shape[-1])
        elif name == "convolution" or "rnn" in name or func.namespace != "aten":  # these use a weight once a token
            for weights in filter(None, origins):
                self._credit(weights, self.tokens * sum(map(self.sizes.__getitem__, weights)))
        elif name.startswith("_scaled_dot_product"):
            self.without_weights += (args[0].numel() + output[0].numel()) * args[1].shape[-2]
            self.attention_layers += 1
        elif name in ("_softmax", "_safe_softmax") and output.ndim > 2 and min(output.shape[-2:]) >= self.seq_len:
            self.attention_layers += 1
        return output

    def _credit(self, weights: frozenset[str] | None, products: int) -> None:
        if weights is None:
            self.without_weights += products
        elif weights:
            self.last, size = weights, sum(map(self.sizes.__getitem__, weights))
            self.by_weight.update({name: products * self.sizes[name] // size for name in weights})


def trace(module: nn.Module, logits: Logits, vocab_size: int, seq_len: int) -> Trace:
    """Trace a model on the CPU, spoiling its weights. Raises ValueError with the cause if it cannot be trained."""
    with torch.no_grad():
        for weight in module.parameters():  # a layer that starts at zero would hide what it sees
            weight.add_(torch.randn_like(weight), alpha=0.2 / weight.shape[-1] ** 0.5 if weight.ndim else 0)
    ids, kept = torch.randint(vocab_size, (2, seq_len)), {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    before = torch.get_rng_state()
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = logits(ids)
    random = not torch.equal(before, torch.get_rng_state())
    _check_output(output, (*ids.shape, vocab_size))
    output.sum().backward()
    with torch.no_grad():
        with _Products(module, ids) as products:
            logits(ids)
        for training in (False, True):
            module.train(training)
            _check_causal(logits, ids, vocab_size)
    sizes, credited = Counter[str](), Counter[str]()
    for name, weight in module.named_parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
        sizes[pattern(name)] += weight.numel()
        credited[pattern(name)] += products.by_weight[name]
    uses = {name: credited[name] / size / ids.numel() for name, size in sizes.items() if size}
    attention = 6 * products.without_weights / ids.numel()
    head = frozenset(map(pattern, products.last))
    return Trace(uses, head, attention, products.attention_layers, sum(kept.values()) / len(ids), random)


def _check_output(output: object, expected: tuple[int, ...]) -> None:
    if not isinstance(output, Tensor) or output.shape != expected or not output.is_floating_point():
        found = f"a tensor of shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"it returns {found}, and not logits [batch, position, vocabulary] of shape {list(expected)}")
    if not output.requires_grad or not output.isfinite().all():
        raise ValueError("its logits are not finite" if output.requires_grad else "its logits have no gradient")
    if (output >= 0).all() and torch.allclose(output.sum(-1), torch.ones(()), atol=1e-3):
        raise ValueError("it returns probabilities, and not logits")


def _check_causal(logits: Logits, ids: Tensor, vocab_size: int) -> None:
    def with_same_draws(batch: Tensor) -> Tensor:
        torch.manual_seed(0)
        result: Tensor = logits(batch)
        return result

    expected, length = with_same_draws(ids), ids.shape[1]
    for start in sorted({1, length // 2 + 1, length - 1} - {0, length}):
        changed = ids.clone()
        changed[:, start:] = (changed[:, start:] + 1) % vocab_size
        moved = (with_same_draws(changed) - expected)[:, :start].abs().max()
        if moved > _LEAK * expected.std():
            raise ValueError(
                f"it sees the future: its logits before position {start} change with the tokens from there on, so "
                "its loss would mean nothing. Make its attention causal, and normalise no layer across positions"
            )
