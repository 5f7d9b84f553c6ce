"""Tells from a column's name which field it holds, and in which unit."""

import functools
import re
import shlex
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from isoflop.errors import UserError
from isoflop.laws.law import BITS_PER_BYTE, NATS
from isoflop.text import listing

COUNTS = ("params", "params_active", "params_total", "params_non_embedding", "tokens", "unique_tokens")
COMPUTE = ("flops", "budget")
LABELS = ("run", "job", "status", "role", "tuned")

_COUNT = "(?:n|num|number|numberof|no|nb)?"
_PARAMS = f"(?:model)?{_COUNT}(?:params?|parameters?)(?:count)?"
_TOKENS = f"{_COUNT}(?:tokens?|toks)(?:count)?"
_NO_EMBEDDING = "(?:non?|without|excl)emb(?:ed|edding|eddings)?"
_TRAINING = "(?:total|train|training|trained|pretraining|consumed|seen|input)*"


def _qualified(word: str) -> str:
    return f"{_COUNT}{word}(?:{_PARAMS}|n)|(?:{_PARAMS}|n){word}(?:precise)?"


# Names without case, spaces or punctuation, in tiers: a later tier is tried only where no column fits an earlier one.
STANDARD: dict[str, tuple[str, ...]] = {
    "params": (f"{_PARAMS}|modelsize|{_qualified('trainable')}",),
    "params_active": (_qualified("(?:act|active|activated|pertoken)"), _qualified("eff(?:ective)?")),
    "params_total": (_qualified("total"),),
    "params_non_embedding": (_qualified(_NO_EMBEDDING),),
    "tokens": (f"{_COUNT}{_TRAINING}{_TOKENS}(?:seen|trained|total|processed|consumed)?",),
    "unique_tokens": (f"{_COUNT}unique{_TOKENS}|{_TOKENS}unique",),
    "flops": (f"{_TRAINING}(?:flops?|flos|compute|computeflops?)(?:total)?",),
    "budget": ("(?:compute|flops?|isoflops?)?budget(?:flops?)?|target(?:flops?|compute)|isoflops?",),
    "bits_per_byte": ("bitsperbyte", "(?:final|best|min)?(?:val|valid|validation|eval|test)?(?:bpb|bitsperbyte)"),
    "run": ("run", "runid", "runname", "expname|experimentname", "name"),
    "job": ("job",),
    "status": ("status", "state", "(?:run|job|train|training|final)(?:status|state)"),
    "role": ("role",),
    "seed": ("seed", "randomseed"),
    "lr": ("lr", "learningrate", "(?:peak|max|base)(?:lr|learningrate)"),
    "batch_size": (
        "batchsize",
        "(?:global|total)batchsize|batchsizetokens|batchtokens",
        "(?:g|global)?(?:bsz?|batch)|batchsizeseqs",
    ),
    "experts": (f"{_COUNT}(?:local|routed)?experts",),
}
SHORT = {
    "params": "n|size",
    "params_active": "na|activ(?:e|ated)(?:size)?",
    "tokens": "d|data(?:set)?size|data",
    "flops": "c",
}
"""Short names mean other things as often: d is a width, and data a corpus."""
KNOWN = (*STANDARD, "loss", "perplexity", "tuned")
_MENTIONS = {"params": "param", "tokens": r"token(?!iz)|\btoks?\b"}
_ANOTHER_AMOUNT = re.compile(
    r"\b(?:per|ratio|rate|sec|s|batch|step|micro|warmup|cooldown|decay|val|valid|validation|eval|test|unique|seq|context"
    r"|vocab|wte|wpe|head|transformer|layers?|blocks?|attn|attention|mlp|ffn|norm|router|experts?|shared|scalars|opt"
    r"|optimal|frozen|lora)\b|emb"
)

_UNITS = {
    **dict.fromkeys(("k", "thousand", "thousands"), 1e3),
    **dict.fromkeys(("m", "mil", "million", "millions"), 1e6),
    **dict.fromkeys(("b", "bn", "billion", "billions"), 1e9),
    **dict.fromkeys(("t", "trillion", "trillions"), 1e12),
    **{
        f"{prefix}flop{plural}": scale
        for prefixes, scale in (("t tera", 1e12), ("p peta", 1e15), ("e exa", 1e18), ("z zetta", 1e21))
        for prefix in prefixes.split()
        for plural in ("", "s")
    },
    **dict.fromkeys(("pfdays", "pfday", "petaflopdays", "petaflopsdays", "pflopdays", "pflopsdays"), 8.64e19),
    **dict.fromkeys(("", "n", "d", "c", "count", "flop", "flops", "6nd", "tokens", "params", "parameters"), 1.0),
}
_NOT_THE_LOSS = {"aux", "z", "router", "balance", "balancing", "scale", "weight", "coef", "std", "fn", "type", "norm"}
_BITS = r"\bbp[ct]\b|\bbits? ?(?:per|byte|char|token)|(?:loss|nll|ce|entropy)(?: in)? bits\b"
KINDS_OF_LOSS = {"val", "valid", "validation", "eval", "test", "train", "training", "final", "smooth", "smoothed"}


@dataclass(frozen=True)
class Column:
    name: str
    scale: float = 1.0
    """A bare number in the column is multiplied by this: 1e6 for "params (M)"."""
    chosen: bool = False
    """True if the user named the column with --column."""


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", re.sub(r" #\d+$", "", name))
    return re.findall(r"[^\W_]+", spaced.lower())


def key(name: str) -> str:
    return "".join(words(name))


@functools.lru_cache(maxsize=4096)
def _without_unit(name: str) -> tuple[str, float]:
    """Split a name such as "params (M)", "tokens_in_billions" or "Compute [1e18]" into its key and scale."""
    if power := re.fullmatch(r"(.+?)[ _(\[]+[x×]?\s*(?:1e\+?|10\^)(\d\d?)(?: flops?)?[)\]]?", name, re.IGNORECASE):
        return key(power[1]), float(f"1e{power[2]}")
    parts = words(name)
    for cut in range(1, len(parts)):
        unit = "".join(parts[cut:]).removeprefix("in")
        if _UNITS.get(unit, 1) != 1 or (unit in _UNITS and name.endswith((")", "]"))):
            return "".join(parts[:cut]), _UNITS[unit]
    return "".join(parts), 1.0


def compute_field(found: Container[str]) -> str:
    return "flops" if "flops" in found else "budget"


def scale(field: str, name: str) -> float:
    return _without_unit(name)[1] if field in COUNTS + COMPUTE else 1.0


def _match(field: str, pattern: str, names: Sequence[str], last_part: bool = False) -> list[str]:
    stems = {name: re.split(r"[./](?=[A-Za-z])", name)[-1] if last_part else name for name in names}
    keys = {name: _without_unit(stem)[0] if field in COUNTS + COMPUTE else key(stem) for name, stem in stems.items()}
    return [name for name in names if re.fullmatch(pattern, keys[name])]


def match_standard(field: str, names: Sequence[str]) -> list[str]:
    """Find a field's usual names: whole ones first, then the last part of one such as model.n_params."""
    for tier, pattern in enumerate(STANDARD[field]):
        for last_part in (False, True) if tier == 0 and field not in LABELS else (False,):
            if found := _match(field, pattern, names, last_part):
                return found
    return []


def match_short(field: str, names: Sequence[str]) -> list[str]:
    return _match(field, SHORT[field], names) if field in SHORT else []


def match_mentions(field: str, names: Sequence[str]) -> list[str]:
    """Find names such as realized_tokens, but not those of a rate or a part, such as tokens_per_step or params_wte."""
    spaced = {name: " ".join(words(name)) for name in names}
    return [n for n in names if re.search(_MENTIONS[field], spaced[n]) and not _ANOTHER_AMOUNT.search(spaced[n])]


def loss_unit(name: str) -> str:
    spaced = " ".join(words(name))
    if re.search(r"\bbpb\b|bpb$", spaced):
        return BITS_PER_BYTE
    per = "byte" if re.search(r"(per|bits?|nats?) ?byte", spaced) else "token"
    per = "character" if re.search(r"\bbpc\b|(per|bits?|nats?) ?char", spaced) else per
    return f"{'bits' if re.search(_BITS, spaced) else 'nats'} per {per}"


def in_other_units(names: Iterable[str]) -> list[str]:
    """Find the losses whose names give only their unit, such as c4_bpb or bits_per_token."""
    return [name for name in names if loss_unit(name) != NATS and _is_measured(name)]


def _is_measured(name: str) -> bool:
    return not _NOT_THE_LOSS & set(words(name)) and not is_perplexity(name)


def losses(names: Iterable[str]) -> list[str]:
    return [
        name
        for name in names
        if (re.search("loss$|crossentropy", key(name)) or {"loss", "nll", "ce", "xent"} & set(words(name)))
        and _is_measured(name)
    ]


def is_perplexity(name: str) -> bool:
    return bool({"ppl", "perplexity"} & set(words(name)))


def header_score(cells: Iterable[str], named: Sequence[str]) -> int:
    """Count how many of the size, the data, the compute, the loss and the user's own columns these cells name."""
    names = [cell.strip() for cell in cells if re.search(r"[^\W\deE_]", cell)]
    wanted = {key(name.partition("*")[0]) for name in named}
    kinds = (COUNTS[:4], ("tokens",), COMPUTE)
    found = [any(match_standard(field, names) or match_short(field, names) for field in kind) for kind in kinds] + [
        bool(losses(names))
    ]
    return sum(found) + len(wanted & set(map(key, names)))


def find(name: str, names: Sequence[str], flag: str) -> str:
    """Find the column that the user means, in any case, and with or without W&B's prefixes."""
    bare = re.sub(r"^(config|summary|summary_metrics)\.", "", name)
    for found in ([n for n in names if n == name], *([n for n in names if key(n) == key(w)] for w in (name, bare))):
        if len(found) == 1:
            return found[0]
    raise UserError(f"{flag} names {name!r}, which is not one of the table's columns: {listed(names)}.")


def listed(names: Sequence[str], most: int = 40) -> str:
    return listing(map(repr, names), most)


def flag(option: str, name: str, value: str) -> str:
    """Spell `--option name=value` as it is typed in a shell."""
    return f"--{option} {shlex.quote(f'{name}={value}')}"
