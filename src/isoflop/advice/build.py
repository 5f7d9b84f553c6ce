"""From a parameter count to a run that can be trained: a shape in the study's family, and its recipe."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from isoflop.advice.question import Question, solve
from isoflop.advice.tradeoffs import Choice, choice
from isoflop.config.fields import from_plain
from isoflop.config.model import ModelConfig
from isoflop.config.recipe import RecipeConfig
from isoflop.config.sweep import MAX_BUDGET
from isoflop.counts import format_count, format_flops
from isoflop.errors import UserError
from isoflop.files import write_if_absent
from isoflop.laws.allocation import smallest_size
from isoflop.laws.law import Law
from isoflop.laws.published import for_repeats
from isoflop.planning.hyper import resolve
from isoflop.planning.ladder import neighbours
from isoflop.planning.runs import MIN_STEPS
from isoflop.planning.shapes import Shape, transformers_config
from isoflop.study.provenance import Provenance

GROUPS = ("data", "model", "recipe")


@dataclass(frozen=True)
class Model:
    name: str
    params: int
    params_total: int
    params_non_embedding: int
    layers: int
    width: int
    heads: int
    seq_len: int
    tokens: int
    flops: float
    loss: float | None
    """The law's loss for this run, or None for a target, to which the loss does not carry over."""
    lr: float
    batch_size: int
    """The batch size in tokens."""
    steps: int
    warmup_steps: int
    model_config: Mapping[str, Any]
    """The model's config.json for transformers."""
    experiment: Mapping[str, Any] | None
    """The config for `isoflop run`, or None if that cannot train the model."""


class Counts(Protocol):
    @property
    def params(self) -> int: ...
    @property
    def params_total(self) -> int: ...
    @property
    def params_non_embedding(self) -> int: ...


def counted(shape: Counts, counting: str) -> int:
    """The shape's N, counted as a law does."""
    return {"total": shape.params_total, "non-embedding": shape.params_non_embedding}.get(counting, shape.params)


def study_shapes(study: Provenance, params: float) -> list[Shape]:
    """The study's shapes on either side of a size. Ours stand in for a factory's, since advice runs no user's code."""
    model = from_plain(ModelConfig, study.model)
    return neighbours(
        replace(model, architecture="llama", factory=None) if model.factory else model, study.data.vocab_size, params
    )


def study_config(study: Provenance) -> dict[str, Any]:
    """The sections of a config that give the study's data, family and recipe."""
    sections = {"data": study.data.config, "model": study.model, "recipe": study.recipe, "train": study.train}
    return {key: section for key, section in sections.items() if section}


def buildable(law: Law, question: Question, run: Choice) -> tuple[Model | None, list[str]]:
    """The run in the study's own family that comes nearest to the advice, and what to warn of."""
    assert law.study
    unique = question.unique_tokens
    form = (for_repeats(law) if unique and run.tokens > unique else law).form
    # The shape differs a little from N. The tokens make up for it, to keep whichever the user asked for.
    keeps_loss = bool(question.loss or (question.serve_tokens and not question.params))
    least = max(run.params / 2, smallest_size(form, run.loss, unique) if keeps_loss else 0)
    most = min(run.params * 2, question.max_params or math.inf)
    if law.study.model.get("factory"):
        return None, ["No shape is named, since that would run the study's model.factory. `isoflop plan` does."]
    sizes = {
        shape: n for shape in study_shapes(law.study, run.params) if least < (n := counted(shape, law.counting)) <= most
    }
    if not sizes:
        return None, [f"No shape in the study's model family is near {format_count(run.params)} parameters."]
    shape = min(sizes, key=lambda shape: abs(math.log(sizes[shape] / run.params)))
    tokens = run.params * run.tokens / sizes[shape]
    if keeps_loss:
        tokens = float(solve(form, Question(loss=run.loss, params=sizes[shape], unique_tokens=unique))[1])
    corpus = law.study.data.corpus_tokens
    model = model_of(law.study.name, study_config(law.study), shape, tokens, unique, corpus)
    if isinstance(model, str):
        return None, [model]
    return replace(model, loss=choice(law, sizes[shape], model.tokens, unique).loss), []


def model_of(
    name: str, config: Mapping[str, Any], shape: Shape, tokens: float, unique: float | None, corpus: float | None
) -> Model | str:
    """The run of `shape` on about `tokens` under `config`, or why there is none. `corpus` is its data's size."""
    budget = float(f"{6 * shape.params * tokens:.6g}")
    if not budget <= MAX_BUDGET:
        return f"A run of over {format_flops(MAX_BUDGET)} FLOPs cannot be planned."
    hyper, steps = resolve(from_plain(RecipeConfig, config["recipe"]), shape, budget)
    if steps < MIN_STEPS:
        return f"The recipe gives this run {steps} steps, and it takes {MIN_STEPS} to train one."
    trained, corpus = steps * hyper.batch_size, corpus or math.inf
    experiment = {**config, "sweep": {"budgets": [budget], "sizes": [{"width": shape.width, "layers": shape.layers}]}}
    if unique and unique < min(trained, corpus):
        experiment["sweep"]["unique_tokens"] = [int(unique)]
    if "data" in config and trained > corpus:
        # The corpus's size is an estimate, so leave a margin. The advice has warned of the repeats.
        experiment["data"] = config["data"] | {"max_epochs": math.ceil(1.25 * trained / corpus)}
    return Model(
        name=re.sub(r"[^\w.-]+", "_", f"{name}-{format_flops(budget)}-{shape.label}", flags=re.ASCII),
        params=shape.params,
        params_total=shape.params_total,
        params_non_embedding=shape.params_non_embedding,
        layers=shape.layers,
        width=shape.width,
        heads=shape.heads,
        seq_len=shape.seq_len,
        tokens=trained,
        flops=6.0 * shape.params * trained,
        loss=None,
        lr=hyper.lr,
        batch_size=hyper.batch_size,
        steps=steps,
        warmup_steps=hyper.warmup_steps,
        model_config=transformers_config(shape),
        experiment=experiment,
    )


def experiment_files(name: str, config: Mapping[str, Any]) -> dict[str, str]:
    """A Hydra config folder, by relative path. Groups get files of their own, so that data=other still replaces one."""
    import yaml

    def dumped(value: Any) -> str:
        return yaml.safe_dump(value, sort_keys=False, allow_unicode=True).replace("${", r"\${")

    groups = [group for group in GROUPS if group in config]
    rest = {key: value for key, value in config.items() if key not in groups}
    experiment = {"defaults": [{f"override /{group}": name} for group in groups], **rest}
    files = {f"{group}/{name}.yaml": dumped(config[group]) for group in groups}
    return files | {f"experiment/{name}.yaml": f"# @package _global_\n{dumped(experiment)}"}


def export(model: Model, folder: str | os.PathLike[str]) -> Path:
    """Write the experiment `model.name` for `isoflop run --config-dir FOLDER`, and return transformers' config.json.

    A file that is already there with other contents is never replaced.
    """
    root, config = Path(folder).expanduser(), f"{model.name}/config.json"
    files = experiment_files(model.name, model.experiment) if model.experiment else {}
    files[config] = json.dumps(model.model_config, indent=2) + "\n"
    try:
        for name, text in files.items():
            if (root / name).exists() and (root / name).read_bytes() != text.encode():
                raise UserError(f"{root / name} exists and differs. Delete it, or --export to another folder.")
        for name, text in files.items():
            write_if_absent(root / name, text)
    except OSError as error:
        raise UserError(f"Cannot write to {root}: {error.strerror}. --export to another folder.") from None
    return root / config
