"""Well-known training runs, by name."""

import re
from dataclasses import dataclass

from isoflop.errors import UserError


@dataclass(frozen=True)
class KnownModel:
    name: str
    params: float
    tokens: float


MODELS = (
    KnownModel("GPT-3", 175e9, 300e9),
    KnownModel("Gopher", 280e9, 300e9),
    KnownModel("Chinchilla", 70e9, 1.4e12),
    KnownModel("LLaMA 65B", 65e9, 1.4e12),
    KnownModel("Llama 2 70B", 70e9, 2e12),
    KnownModel("Llama 3 8B", 8e9, 15e12),
    KnownModel("Llama 3 70B", 70e9, 15e12),
    KnownModel("Llama 3 405B", 405e9, 15.6e12),
)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def model_named(name: str) -> KnownModel:
    """Find a run by name, ignoring case, spaces and hyphens: llama3-405b is Llama 3 405B."""
    for model in MODELS:
        if _key(model.name) == _key(name):
            return model
    known = ", ".join(model.name.lower().replace(" ", "-") for model in MODELS)
    raise UserError(f"Unknown model {name!r}. The known ones are {known}. For another, give --params and --tokens.")
