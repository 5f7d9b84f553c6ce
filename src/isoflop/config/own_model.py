"""Pins the model that a config names outside itself, so that a study records what it was and not where."""

import dataclasses
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from isoflop.config import user_code
from isoflop.config.model import ModelConfig
from isoflop.errors import UserError, one_line

_FIXED_BY_BOTH = ("architecture", "mlp_ratio", "heads_per_kv", "tie_embeddings", "experts", "top_k")
_FIXED = {"like": (*_FIXED_BY_BOTH, "head_dim", "aspect_ratio"), "factory": (*_FIXED_BY_BOTH, "config")}
_BOOKKEEPING = ("_name_or_path", "architectures", "transformers_version", "torch_dtype", "dtype", "use_cache")


def pinned(model: ModelConfig, given: Collection[str]) -> ModelConfig:
    """Replace `like` by its file's contents, and add its source's hash to `factory`. `given` are the typed keys."""
    if not (way := "like" if model.like else "factory" if model.factory else None):
        return model
    defaults = {key: getattr(ModelConfig(), key) for key in _FIXED[way]}
    # A shipped `scale` sets the proportions too, so those are refused only when typed.
    changed = [key for key in _FIXED[way] if key not in ("head_dim", "aspect_ratio", "architecture")]
    unused = [key for key in changed if getattr(model, key) != defaults[key]]
    if unused := unused or [key for key in _FIXED[way] if f"model.{key}" in given]:
        remedy = "Change its setting in model.config" if model.like else "Set it in your function"
        raise UserError(f"model.{unused[0]} has no effect beside model.{way}. {remedy}, or leave it out.")
    if model.factory:
        return dataclasses.replace(model, architecture="factory", factory=user_code.pin(model.factory, "model.factory"))
    content = model.like if isinstance(model.like, dict) else _read(str(model.like))
    if not isinstance(model_type := content.get("model_type"), str):
        raise UserError("model.like has no `model_type`, so it is not a config.json of transformers.")
    kept = {key: value for key, value in content.items() if key not in _BOOKKEEPING}
    return dataclasses.replace(model, architecture=model_type, like=kept)


def _read(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if not path.exists():
        if path.suffix == ".json" or name.startswith(("/", ".", "~")):
            raise UserError(f"model.like={name} does not exist.")
        path = _download(name)
    try:
        content = json.loads((path / "config.json" if path.is_dir() else path).read_bytes(), parse_constant=_tagged)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read model.like={name} as a config.json: {one_line(error)}.") from None
    return content if isinstance(content, dict) else {}


def _tagged(constant: str) -> dict[str, str]:
    """Write Infinity and NaN as transformers now does, since strict JSON has neither."""
    return {"__float__": constant}


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the client raises its own errors, and those of its HTTP library
        raise UserError(
            f"model.like={name} is no file or folder here, and the Hub did not give its config.json: "
            f"{one_line(error)}. If it is gated, run `hf auth login`, or download that file and give its path."
        ) from None
