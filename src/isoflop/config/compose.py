"""Composes Hydra overrides into validated configs, one for each study."""

import dataclasses
import difflib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_type_hints

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined, to_jsonable_python

from isoflop.config.fields import from_plain, to_plain
from isoflop.config.own_model import pinned
from isoflop.config.schema import Config
from isoflop.config.user_code import is_named, pin
from isoflop.errors import UserError
from isoflop.files import package_data

MAX_STUDIES = 64
GROUPS = ("experiment", "scale", "data", "model", "recipe", "launcher")
MULTIRUN_SHARED_KEYS = ("launcher", "wandb", "cache_dir")
"""The studies of a multirun run together, so these cannot differ between them."""
HYDRA_SETTINGS_REFUSAL = (
    "isoflop runs the study itself, so Hydra's own settings have no effect. Use dir=... for the folder, --multirun for "
    "several studies, and launcher=slurm for a cluster."
)


def compose(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> Config:
    """The config of one study, from overrides such as ["experiment=gpu_quick", "sweep.seeds=[0,1]"]."""
    for override in _parse(overrides):
        if override.is_sweep_override():
            key = override.key_or_group
            raise UserError(
                f"{override.input_line} lists several values. Write {key}=[a,b] for a list, "
                "or add --multirun for one study with each."
            )
    plain, chosen = _compose_plain(overrides, config_dir)
    given = {override.key_or_group for override in _parse(overrides)}
    if "experiment" in plain:
        raise UserError(f"Begin experiment/{chosen['experiment']}.yaml with the line `# @package _global_`.")
    try:
        config = from_plain(Config, plain)
    except ValidationError as error:
        raise UserError(_validation_message(error)) from None
    if "sweep.gpu" in given and config.sweep.gpu and config.train.device == "cpu":
        raise UserError("sweep.gpu has no effect, since this study trains on the CPU. Add experiment=h100_1h, say.")
    if "sweep.default_budgets" in given and config.sweep.budgets:
        raise UserError("sweep.default_budgets has no effect, since sweep.budgets is set. Give that instead.")
    parts = [chosen["experiment"], *(chosen[group] for group in ("scale", "data", "model", "recipe") if group in given)]
    model = pinned(config.model, given)
    parts += [model.label] * (not model.is_fused)
    optimizer = config.recipe.optimizer
    parts += [optimizer.partition("@")[0]] * ("recipe.optimizer" in given)
    optimizer = pin(optimizer, "recipe.optimizer") if is_named(optimizer) else optimizer
    own = config.sweep.default_budgets
    budgets: dict[str, Any] = {"default_budgets": ()} if config.sweep.budgets else {"budgets": own}
    name = config.name or _slug("-".join(map(str, parts)))
    return dataclasses.replace(
        config,
        name=name,
        model=model,
        recipe=dataclasses.replace(config.recipe, optimizer=optimizer),
        sweep=dataclasses.replace(config.sweep, **budgets),
        dir=_absolute(config.dir or f"studies/{_slug(name)}"),
        cache_dir=_absolute(config.cache_dir or default_cache_dir()),
        data=config.data.resolved(),
    )


def compose_many(overrides: Sequence[str], config_dir: str | Path | None = None) -> list[Config]:
    """One config for each combination of swept values, as in data=a,b. Each gets a folder inside `dir`."""
    parsed = _parse(overrides)
    swept = [override for override in parsed if override.is_sweep_override()]
    if not swept:
        return [compose(overrides, config_dir)]
    if not all(override.is_choice_sweep() or override.is_range_sweep() for override in swept):
        raise UserError("--multirun takes listed values, such as data=a,b.")
    fixed = [str(override.input_line) for override in parsed if override not in swept]
    values = [list(itertools.islice(override.sweep_string_iterator(), MAX_STUDIES + 1)) for override in swept]
    combinations = list(itertools.islice(itertools.product(*values), MAX_STUDIES + 1))
    if len(combinations) > MAX_STUDIES:
        raise UserError(f"--multirun makes at most {MAX_STUDIES} studies. Sweep fewer values.")
    labels = [_slug("-".join(combination)) for combination in combinations]
    if len(set(labels)) < len(labels):
        labels = [f"{label}-{number}" for number, label in enumerate(labels, 1)]
    keys = [override.get_key_element() for override in swept]
    configs = [
        compose([*fixed, *(f"{key}={value}" for key, value in zip(keys, combination, strict=True))], config_dir)
        for combination in combinations
    ]
    if key := next(
        (key for key in MULTIRUN_SHARED_KEYS if any(getattr(c, key) != getattr(configs[0], key) for c in configs)), None
    ):
        raise UserError(f"The studies of a --multirun run together, so they share one {key}. Give it one value.")
    if len({config.dir for config in configs}) == len(configs) and {"dir", "name"} & set(keys):
        return configs
    experiment = _compose_plain(fixed, config_dir)[1]["experiment"]
    group = _slug(f"{experiment}-by-{'-'.join(keys)}")
    given = {override.key_or_group for override in parsed}
    parent = Path(configs[0].dir if given & {"dir", "name"} else _absolute(f"studies/{group}"))
    return [
        dataclasses.replace(config, name=f"{parent.name}-{label}", dir=str(parent / label))
        for config, label in zip(configs, labels, strict=True)
    ]


def overridden(config: Config, overrides: Sequence[str]) -> Config:
    """A stored config with some values changed. Of the groups, only `launcher` can be chosen again."""
    groups = [line for line in overrides if line.lstrip("+").startswith("launcher=")]
    node = OmegaConf.create(to_plain(config) | {"launcher": to_plain(compose(groups).launcher)})
    try:
        for override in _parse([line for line in overrides if line not in groups]):
            OmegaConf.update(node, override.key_or_group, override.value(), merge=False)
        changed = from_plain(Config, OmegaConf.to_container(node))
    except ValidationError as error:
        raise UserError(_validation_message(error)) from None
    return dataclasses.replace(
        changed, dir=config.dir, cache_dir=_absolute(changed.cache_dir), data=changed.data.resolved()
    )


def default_cache_dir() -> Path:
    fallback = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "isoflop"
    return Path(os.environ.get("ISOFLOP_CACHE") or fallback).expanduser()


def _parse(overrides: Sequence[str]) -> list[Any]:
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read the override {error.override!r}. Write key=value, and put a value with "
            "accents, brackets or an = inside quotes that the shell keeps: \"key='the value'\"."
        ) from None
    for override in parsed:
        if re.match(r"hydra[./](?!searchpath)", override.key_or_group):
            raise UserError(f"{override.input_line}: {HYDRA_SETTINGS_REFUSAL}")
    return parsed


def _check_file(file: Path) -> None:
    """Refuses values in a user's config file that YAML or Hydra would silently misread or ignore."""
    for token in yaml.scan(file.read_bytes()):
        if isinstance(token, yaml.ScalarToken) and token.plain and token.start_mark:
            where = f"{file}, line {token.start_mark.line + 1}"
            if re.fullmatch(r"\d+(:[0-5]?\d)+", token.value):
                raise UserError(f"{where}: YAML reads {token.value} as a number in base 60. Put it in quotes.")
            if re.match(r"override /?hydra/", token.value) or (token.value, token.start_mark.column) == ("hydra", 0):
                raise UserError(f"{where}: {HYDRA_SETTINGS_REFUSAL}")


def _compose_plain(overrides: Sequence[str], config_dir: str | Path | None) -> tuple[Any, Mapping[str, Any]]:
    """The composed values, and the option chosen in each group."""
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    # The user's folder is the main one, so that their file wins over a shipped one of the same name.
    search = {"searchpath": [f"file://{package_data('conf')}"] if config_dir else []}
    root = {"defaults": ["_self_", "isoflop"], "hydra": search, **_defaults(Config)}
    ConfigStore.instance().store("isoflop_schema", root)
    # `+experiment=x` is how other Hydra programs take one, since theirs have no default.
    overrides = [re.sub(rf"^\+(?=({'|'.join(GROUPS)})=)", "", line) for line in overrides]
    try:
        with hydra.initialize_config_dir(_absolute(config_dir or package_data("conf")), version_base="1.3"):
            composed = hydra.compose("isoflop_schema", list(overrides), return_hydra_config=True)
        chosen = dict(composed.hydra.runtime.choices)
        for file in (Path(config_dir, group, f"{chosen.get(group)}.yaml") for group in GROUPS) if config_dir else ():
            if file.is_file():
                _check_file(file)
        wanted = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        return OmegaConf.to_container(wanted, resolve=True, throw_on_missing=True), chosen
    except MissingConfigException as error:
        options = f"Choose from: {', '.join(error.options)}" if error.options else "Check its name"
        raise UserError(f"There is no config {error.missing_cfg_file}. {options}, or add --config-dir.") from None
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} needs a value. Add {error.full_key}=... to the command.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError, ValueError) as error:
        if unknown := re.match(r"Could not override '([^']+)'", str(error)):
            raise UserError(_unknown_key_message(unknown[1])) from None
        cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
        raise UserError(f"Cannot compose the config: {' '.join(str(error).split())}{cause}") from None


def _defaults(cls: Any) -> dict[str, Any]:
    """The schema's defaults as Hydra's base node, so that every key can be overridden without a +."""
    hints = get_type_hints(cls)
    fields: Mapping[str, FieldInfo] = cls.__pydantic_fields__
    node: dict[str, Any] = {}
    for name, field in fields.items():
        if (default := field.get_default(call_default_factory=True)) is not PydanticUndefined:
            node[name] = to_jsonable_python(default)
        else:
            node[name] = _defaults(hints[name]) if dataclasses.is_dataclass(hints[name]) else "???"
    return node


def _keys(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in node.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")


def _unknown_key_message(key: str) -> str:
    known = ["experiment", *_keys(_defaults(Config))]
    near = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1, 0.75)
    hint = f"Did you mean {near[0]}?" if near else "`isoflop plan --cfg job` lists the keys."
    return f"Unknown config key {key}. {hint}"


def _validation_message(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "unexpected_keyword_argument":
        return _unknown_key_message(key)
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    shown = "" if problem["type"] in ("value_error", "missing") else f", not {problem['input']!r}"
    return f"Bad {key}: {message[0].lower()}{message[1:]}{shown}."


def _slug(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", unicodedata.normalize("NFC", text)).strip("_.")[-80:] or "study"


def _absolute(path: str | Path) -> str:
    try:
        return str(Path(path).expanduser().resolve())
    except UnicodeEncodeError:
        raise UserError(
            f"This locale cannot name the folder {path!a}. Set LC_ALL=C.UTF-8, or choose another."
        ) from None
