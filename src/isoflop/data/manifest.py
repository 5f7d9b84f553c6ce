"""What a study's data is: the manifest that pins it, and the offline survey that `plan` uses."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from isoflop.config.data import DataConfig, Source
from isoflop.config.fields import from_plain, record
from isoflop.data import tokenizer
from isoflop.data.sources import local
from isoflop.files import digest, try_read

FORMAT = 2
"""Raise FORMAT with any change to which tokens a config gives, or their order. A study keeps the one it began with."""
BYTES_PER_TOKEN = 3.5
"""A survey assumes this for any tokenizer but bytes."""


@record
class SourceSurvey:
    name: str
    weight: float
    """The source's share of the tokens. The weights sum to one."""
    tokens: int | None
    """About how many tokens the source has, with repeated text counted once, or None if that is unknown."""


@record
class SourceRecord(SourceSurvey):
    bytes_per_token: float
    store: str
    """The name of the source's token store, which studies with the same text, tokenizer and held-out sets share."""
    distinct_share: float = 1.0
    """How much of that store is left if every repeat counts once."""


@record
class HeldOutRecord:
    id: str
    """A hash of the set's text, whatever the tokenizer."""
    documents: int
    bytes: int


@record
class Survey:
    id: str
    """The id that the manifest will have."""
    name: str
    vocab_size: int
    vocab_size_known: bool
    """False for a Hub tokenizer that has not been downloaded yet: `vocab_size` is then a guess."""
    tokens_known: bool = True
    """False until the tokenizer has been measured on this text: token counts may then be out by a factor of two."""
    sources: tuple[SourceSurvey, ...]
    settings: dict[str, Any]

    @property
    def bytes_per_stored_token(self) -> int:
        return token_width(self.vocab_size)


@record
class Manifest:
    id: str
    """A hash of `settings`."""
    name: str
    vocab_size: int
    end_token: int
    tokenizer: str
    """`bytes`, `bpe`, a Hub name, or `file`."""
    tokenizer_id: str
    """A hash of the tokenizer.json."""
    bytes_per_token: float
    sources: tuple[SourceRecord, ...]
    held_out: dict[str, HeldOutRecord]
    """The first held-out set gives a run's `loss`."""
    revisions: dict[str, str]
    """The commit of each Hub data set, by its name and configured revision."""
    settings: dict[str, Any]
    lossless: bool | None = None
    """Whether the tokens give back the held-out text. Format 1 did not record it."""

    @property
    def bytes_per_stored_token(self) -> int:
        return token_width(self.vocab_size)


def token_width(vocab_size: int) -> int:
    return 2 if vocab_size <= 2**16 else 4


class Inventory:
    """Describes a config's sources without the network, listing and hashing each one's files once."""

    def __init__(self, cache_dir: Path, format: int = FORMAT) -> None:
        self.cache_dir, self.format = cache_dir, format
        self.listed: dict[Source, list[local.File]] = {}

    def files(self, source: Source) -> list[local.File]:
        place = Source(files=source.files, python=source.python)
        if place not in self.listed:
            self.listed[place] = local.list_files(place, self.cache_dir, self.format)
        return self.listed[place]

    def _describe(self, source: Source) -> dict[str, Any]:
        if not source.hub:
            return local.describe(source, self.files(source), self.format)
        return {key: getattr(source, key) for key in ("hub", "subset", "split", "revision", "text_column")}

    def _mix(self, sources: dict[str, Source]) -> dict[str, Any]:
        return {name: self._describe(source) | {"weight": source.weight} for name, source in sources.items()}

    def _tokenizer(self, config: DataConfig) -> dict[str, Any]:
        if config.tokenizer_file:
            found = tokenizer.pretrained(config, self.cache_dir, self.format)
            contents = tokenizer.content_id(found.content.encode())
            return {"kind": "file", "vocab_size": found.size, "contents": contents, "end_token": found.end_token}
        if config.tokenizer not in tokenizer.OWN_KINDS:
            return {"kind": config.tokenizer, "vocab_size": config.vocab_size}
        own = {"kind": config.tokenizer, "vocab_size": tokenizer.offline_vocab_size(config, self.cache_dir)}
        return own | ({"sources": self._mix(config.tokenizer_mix())} if config.tokenizer == "bpe" else {})

    def settings(self, config: DataConfig) -> dict[str, Any]:
        """Collect all that decides the tokens and their order, and nothing else: no path, plan or max_epochs."""
        sets = config.held_out_sets()
        return {
            "format": self.format,
            "sources": self._mix(config.mix()),
            "tokenizer": self._tokenizer(config),
            "held_out": {
                name: {"sources": self._mix(held.sources), "bytes": held.bytes, "max_share": held.max_share}
                for name, held in sets.items()
            },
            "loss_on": next(iter(sets)),
        }


def _held_out_bytes(config: DataConfig, source: Source, text_bytes: int) -> float:
    """Estimate how much of a training source the held-out sets take, as whole documents and not as excerpts."""
    return sum(
        min(5 * (held.bytes or 0) * drawn.weight, (held.max_share or 1) * text_bytes)
        for held in config.held_out_sets().values()
        for drawn in held.sources.values()
        if replace(drawn, weight=source.weight) == source
    )


def manifest_path(settings: dict[str, Any], cache_dir: Path) -> Path:
    return cache_dir / "manifests" / f"{digest(settings)}.json"


def cached_manifest(settings: dict[str, Any], cache_dir: Path) -> Manifest | None:
    return try_read(manifest_path(settings, cache_dir), lambda content: from_plain(Manifest, json.loads(content)))


def _estimate_tokens(config: DataConfig, name: str, source: Source, inventory: Inventory) -> int | None:
    size = source.size_bytes if source.hub else local.estimate_distinct_bytes(source, inventory.files(source))
    if size == 0:
        raise local.empty_corpus(name, source)
    per_token = 1 if config.tokenizer == "bytes" else BYTES_PER_TOKEN
    return size and max(1, round((size - _held_out_bytes(config, source, size)) / per_token))


def survey_of(manifest: Manifest) -> Survey:
    return Survey(
        id=manifest.id,
        name=manifest.name,
        vocab_size=manifest.vocab_size,
        vocab_size_known=True,
        sources=tuple(
            SourceSurvey(name=each.name, weight=each.weight, tokens=each.tokens) for each in manifest.sources
        ),
        settings=manifest.settings,
    )


def survey(config: DataConfig, cache_dir: Path, pinned: Manifest | None = None) -> Survey:
    """Describe the data as far as can be done with no network and without writing anything.

    If the config describes the data that is `pinned`, in whatever format, it is that data.
    """
    inventory = Inventory(cache_dir := Path(cache_dir), pinned.settings["format"] if pinned else FORMAT)
    settings, mix = inventory.settings(config), config.mix()
    if manifest := pinned if pinned and pinned.settings == settings else cached_manifest(settings, cache_dir):
        return replace(survey_of(manifest), name=config.name)
    vocab_size = tokenizer.offline_vocab_size(config, cache_dir)
    return Survey(
        id=digest(settings),
        name=config.name,
        vocab_size=vocab_size or tokenizer.GPT2_VOCAB_SIZE,
        vocab_size_known=vocab_size is not None,
        tokens_known=config.tokenizer == "bytes",
        sources=tuple(
            SourceSurvey(name=name, weight=source.weight, tokens=_estimate_tokens(config, name, source, inventory))
            for name, source in mix.items()
        ),
        settings=settings,
    )
