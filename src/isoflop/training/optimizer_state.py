"""Any torch optimizer's state as named tensors and back, exactly, and with no pickle."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

LAYOUT = "optimizer.layout"
"""This tensor holds the JSON of all that is not a tensor, and says where the others belong."""


def pack(optimizer: torch.optim.Optimizer, device: torch.device) -> dict[str, Tensor]:
    """Take its `state_dict`, and those attributes that are numbers or tensors, which that leaves out.

    `device` is the weights'. A TypeError names a value that cannot be stored.
    """
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := f"optimizer.{len(tensors)}"] = value.detach().contiguous()
            # A product's rounding depends on its operands' strides.
            return {"tensor": [name, torch.empty_like(value, device="meta").stride(), value.device == device]}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(encode, value))}
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(f"a checkpoint cannot hold the {type(value).__name__} in its state")

    saved = dict(optimizer.state_dict())
    if "param_groups" in saved:
        saved["param_groups"] = [
            {key: value for key, value in group.items() if not _is_setting(value)} for group in saved["param_groups"]
        ]
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, int | float | Tensor) and not isinstance(value, torch.nn.Parameter)
    }
    layout = json.dumps(encode([saved, attributes]))
    return tensors | {LAYOUT: torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)}


def unpack(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Load a copy of what `pack` gave into an optimizer that has just been built."""

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "tensor":
            name, stride, on_device = content
            stored, where = tensors[name], device if on_device else "cpu"
            return torch.empty_strided(stored.shape, stride, dtype=stored.dtype, device=where).copy_(stored)
        if kind == "dict":
            return {decode(key): decode(item) for key, item in content}
        return (list if kind == "list" else tuple)(map(decode, content))

    saved, attributes = decode(json.loads(tensors[LAYOUT].numpy().tobytes()))
    if "param_groups" in saved:
        built = optimizer.state_dict()["param_groups"]
        saved["param_groups"] = [new | old for new, old in zip(built, saved["param_groups"], strict=True)]
    if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
        # torch's own would cast every tensor of the state to its weight's dtype.
        optimizer.load_state_dict(saved | {"state": {}})
        weights = dict(enumerate(weight for group in optimizer.param_groups for weight in group["params"]))
        optimizer.state.update({weights.get(key, key): state for key, state in saved["state"].items()})
    else:
        optimizer.load_state_dict(saved)
    vars(optimizer).update(attributes)


def _is_setting(value: Any) -> bool:
    """Tell a group's fixed objects, which building the optimizer gives again, from values that a step may change."""
    return callable(value) or isinstance(value, torch.dtype | torch.device)
