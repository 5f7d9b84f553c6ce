"""Reading `--target`: the config of the run that a forecast is meant for."""

import json
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from isoflop.advice.build import experiment_files, study_config
from isoflop.config.compose import compose
from isoflop.config.schema import Config
from isoflop.data.tokenizer import GPT2_VOCAB_SIZE
from isoflop.errors import UserError, one_line
from isoflop.files import write_atomic
from isoflop.planning.ladder import family
from isoflop.study.folder import Study
from isoflop.study.provenance import Provenance

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MOST_CONTEXT = 8192
"""A longer max_position_embeddings is nearly always reached by a short stage after pretraining."""
_BASE = "the-study"
_BUDGET = "sweep.budgets=[1e20]"  # the schema wants one, and the advice has its own
_OWN_MODEL = ("like", "factory", "config", "heads_per_kv", "tie_embeddings")
_HF_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@dataclass(frozen=True)
class TargetConfig:
    config: Config
    model_type: str
    heads_per_kv: float = 1
    tied: bool = False
    reference: "PreTrainedConfig | None" = None
    """The model itself, where the target is a transformers config. `config.model` then gives only its sizes."""
    notes: tuple[str, ...] = ()


def read_target_config(study: Provenance | None, target: str | os.PathLike[str] | Sequence[str]) -> TargetConfig:
    """Read `--target`, which is at most one file, study or experiment name, and any Hydra overrides.

    An experiment means what it means to `isoflop run`. Anything else changes only the keys that it names.
    """
    parts = [os.fspath(target)] if isinstance(target, str | os.PathLike) else list(map(str, target))
    overrides = [part for part in parts if "=" in part and not os.path.exists(part)]  # noqa: PTH110 (long names)
    places = [Path(part).expanduser() for part in parts if part not in overrides]
    if len(places) > 1:
        raise UserError("--target takes one config, and any number of overrides such as model.seq_len=8192.")
    base = study_config(study) if study else {}
    if not places:
        return _own(_compose(base, overrides))
    path = places[0] / "config.json" if (places[0] / "config.json").is_file() else places[0]
    if Study.exists(path):
        return _own(_compose(study_config(Study.open(path).provenance()), overrides))
    if not path.exists() and str(path) == path.name and path.suffix not in (".json", ".yaml", ".yml"):
        return _own(compose([f"experiment={path}", _BUDGET, *overrides]))
    content = _read(path)
    if "model_type" in content or "hidden_size" in content:
        return _from_transformers(study, content, path, overrides)
    if path.resolve().parent.name == "experiment" and path.suffix == ".yaml":
        return _own(compose([f"experiment={path.stem}", _BUDGET, *overrides], path.resolve().parents[1]))
    return _own(_compose(base, overrides, content))


def _own(config: Config) -> TargetConfig:
    if config.model.factory:
        raise UserError("Advice never runs a model.factory, so it cannot size one. Give --target a config.json.")
    model = config.model
    shape = next(family(model, GPT2_VOCAB_SIZE)) if model.like else model
    return TargetConfig(config, model.architecture, shape.heads_per_kv, shape.tie_embeddings)


def _read(path: Path) -> dict[str, Any]:
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except OSError as error:
        raise UserError(
            f"Cannot read --target {path}: {error.strerror}. Give a transformers config.json, a YAML config, "
            "a study, an experiment's name, or overrides such as model.seq_len=8192."
        ) from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--target {path} is not JSON or YAML: {one_line(error)}") from None
    if not isinstance(content, dict) or not content:
        raise UserError(f"--target {path} holds no config. It needs keys, such as model: {{seq_len: 8192}}.")
    return content


def _compose(base: Mapping[str, Any], overrides: Sequence[str], changes: Mapping[str, Any] | None = None) -> Config:
    """Merge configs through Hydra, so that groups, interpolation and messages work as they do everywhere else."""
    changes = dict(changes or {})
    groups = changes.pop("defaults", None) or []
    if not isinstance(groups, list):
        raise UserError("The `defaults` of --target must be a list, as in `- override /data: c4`.")
    experiment = {"defaults": [_BASE, *(group for group in groups if group != "_self_")], **changes}
    files = experiment_files(_BASE, base)
    files["experiment/the-target.yaml"] = f"# @package _global_\n{yaml.safe_dump(experiment, sort_keys=False)}"
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            write_atomic(Path(folder, name), text, durable=False)
        return compose(["experiment=the-target", _BUDGET, *overrides], folder)


def _from_transformers(
    study: Provenance | None, content: Mapping[str, Any], path: Path, overrides: Sequence[str]
) -> TargetConfig:
    """The family of models with this one's proportions."""
    from isoflop.training.hf_config import text_config  # with torch, which nothing else here waits for

    try:
        reference = text_config(content)
    except ValueError as error:
        raise UserError(f"Cannot read --target {path}: {error}.") from None

    def size(*keys: str, default: int | None = None) -> int:
        value = next(filter(None, (getattr(reference, key, None) for key in keys)), default)
        if not isinstance(value, int) or not 0 <= value <= 10**8:
            raise UserError(f"--target {path} needs a whole number for {keys[0]}, as a transformer's config has.")
        return value

    width, layers, heads, vocab_size = map(size, _HF_SIZES)
    mlp_width = size("intermediate_size", "ffn_dim", "n_inner", default=4 * width)
    experts = size("num_experts", "num_local_experts", "n_routed_experts", default=0)
    top_k = size("num_experts_per_tok") if experts else 0
    model = {
        "architecture": "qwen3_moe" if experts else "qwen3" if reference.model_type == "qwen3" else "llama",
        "seq_len": min(size("max_position_embeddings", default=_MOST_CONTEXT), _MOST_CONTEXT),
        # The least step in width that gives whole heads.
        **dict.fromkeys(("head_dim", "min_width", "width_multiple"), math.lcm(width // math.gcd(width, heads), 2)),
        "min_heads": 1,
        "aspect_ratio": width / layers,
        "mlp_ratio": (top_k * size("moe_intermediate_size", default=mlp_width) or mlp_width) / width,
        "experts": experts,
        "top_k": top_k,
    }
    has_tokenizer = path.with_name("tokenizer.json").is_file()
    data = {"vocab_size": vocab_size, "tokenizer": str(path.parent.resolve()) if has_tokenizer else "bpe"}
    if study and vocab_size == study.data.vocab_size and not has_tokenizer:
        data = {}
    for line in overrides:
        if re.match(r"\+*(scale=|model(=|\.(?!seq_len=|aspect_ratio=)))", line):
            raise UserError(f"--target {line} has no effect beside {path.name}. Change that file instead.")
    base = study_config(study) if study else {}
    base["model"] = {key: value for key, value in base.get("model", {}).items() if key not in _OWN_MODEL}
    config = _compose(base, overrides, {"model": model, "data": data})
    notes = [f"{path.name} names no data or schedule, so check those yourself."]
    if study and data and config.data.tokenizer == "bpe":
        notes.append(f"With no tokenizer.json beside {path.name}, a BPE of its vocabulary size stands in for its own.")
    if config.model.seq_len == model["seq_len"]:
        notes.append(
            f"The target's context is taken as {config.model.seq_len:,}: its max_position_embeddings, up to "
            f"{_MOST_CONTEXT:,}. If it trains on other sequences, add --target model.seq_len=N."
        )
    return replace(
        _own(config),
        model_type=reference.model_type,
        heads_per_kv=heads / size("num_key_value_heads", default=heads),
        tied=bool(getattr(reference, "tie_word_embeddings", False)),
        reference=reference,
        notes=tuple(notes),
    )
