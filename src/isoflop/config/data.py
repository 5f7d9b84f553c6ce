"""The `data` section: what is trained on, how it is tokenized, and what is held out."""

from dataclasses import field, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from isoflop.config.fields import Amount, Count, record
from isoflop.errors import UserError

BYTES_VOCAB_SIZE = 257
"""The byte tokenizer has one token for each byte, and the end token."""
BPE_VOCAB_SIZE = 8192
TRAINING_SHARE = 0.05
"""The largest share of a training source that one held-out set takes by default."""

Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=100)]
Paths = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: [str(path) for path in _as_list(value)]),
]
Dtype = Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(str(Path(path).expanduser().absolute()) for path in paths)


def _tokenizer_file(tokenizer: str) -> Path | None:
    path = Path(tokenizer).expanduser()
    looks_local = tokenizer.startswith((".", "/", "~")) or path.suffix == ".json" or path.exists()
    return path.absolute() if looks_local and tokenizer not in ("bytes", "bpe") else None


@record
class Source:
    """One body of text. Exactly one of `files`, `tokens`, `hub` and `python` says where it is."""

    files: Paths = ()
    """Local files, folders or globs, in any format that `data.files` accepts."""
    tokens: Paths = ()
    """Token files, folders or globs, in any format that `data.tokens` accepts."""
    dtype: Dtype | None = None
    """The type of the ids in `tokens`. By default it is `data.dtype`."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """The tokenizer that made `tokens`. Only a held-out set's may differ from `data.tokenizer`, the default."""
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*(/[\w.-]+)?$")] | None = None
    """A data set on the Hugging Face Hub, as owner/name. It is streamed only as far as the plan needs."""
    python: Literal["stdlib", "site_packages"] | None = None
    """Use the source code of this Python's standard library or installed packages as the text."""
    subset: str | None = None
    """The name of the Hub data set's configuration."""
    split: str = "train"
    """The split of the Hub data set to read."""
    revision: str | None = None
    """The Hub data set's branch, tag or commit. A study keeps the commit that it first saw."""
    size_bytes: Count | None = None
    """The rough size of the Hub data set's text, so that `plan` can show epochs offline."""
    text_column: str | None = None
    """The column that holds this source's text. By default it is `data.text_column`."""
    weight: Amount = 1.0
    """This source's share of the training tokens, relative to the other sources."""

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if sum(map(bool, (self.files, self.tokens, self.hub, self.python))) != 1:
            raise ValueError("a source needs exactly one of files, tokens, hub and python")
        if not self.tokens and (self.dtype or self.tokenizer):
            raise ValueError("dtype and tokenizer are only for a source that has tokens")
        if not self.hub and (self.subset or self.revision or self.size_bytes or self.split != "train"):
            raise ValueError("subset, split, revision and size_bytes are only for a source that has hub")
        return self

    def resolved(self) -> Self:
        tokenizer = self.tokenizer and str(_tokenizer_file(self.tokenizer) or self.tokenizer)
        return replace(self, files=_absolute(self.files), tokens=_absolute(self.tokens), tokenizer=tokenizer)


@record
class HeldOutConfig:
    """Documents that every run is scored on and none is trained on. By default, a sample of the training mix."""

    files: Paths = ()
    """Draw the set from these files, folders or globs."""
    tokens: Paths = ()
    """Draw the set from these token files, folders or globs, which are then not trained on at all."""
    source: Name | None = None
    """Draw the set from the training source of this name."""
    sources: dict[Name, Source] = field(default_factory=dict)
    """Draw the set from these sources, by weight."""
    bytes: Count | None = None
    """The size of the set in bytes. By default it is `data.held_out_bytes`."""
    max_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The largest share of a source that the set may take: by default 5% of a training source, and all of another."""

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        if sum(map(bool, (self.files, self.tokens, self.source, self.sources))) > 1:
            raise ValueError("a held-out set takes only one of files, tokens, source and sources")
        return self


@record
class DataConfig:
    """The corpus, its tokenizer and its held-out sets."""

    name: Name = "local"
    """The name of the corpus and of its default held-out set."""
    files: Paths = ()
    """Your own corpus, as files, folders or globs. It replaces a config's only source, and is refused beside a mix."""
    tokens: Paths = ()
    """Token files, folders or globs, in place of `data.files`. They are read in place, and need `data.tokenizer`."""
    dtype: Dtype | None = None
    """The type of the ids in token files that do not state it. By default it is told from their empty high bytes."""
    check_tokenizer: bool = True
    """Refuse token files whose ids `data.tokenizer` does not give back after decoding them."""
    text_column: str = "text"
    """The column that holds the text in tabular and JSON data. A dot names a nested field, as in `doc.body`."""
    sources: dict[Name, Source] = field(default_factory=dict)
    """The sources of a training mix, by name."""
    tokenizer: Annotated[str, Field(min_length=1)] = "bpe"
    """The tokenizer: `bytes`, `bpe` (trained on this corpus), a Hub name, a saved folder or a `tokenizer.json`."""
    vocab_size: Annotated[Count, Field(ge=BYTES_VOCAB_SIZE, le=2**20)] | None = None
    """The vocabulary size of `bpe`, 8192 by default. A Hugging Face tokenizer's vocabulary is padded to this size."""
    tokenizer_sources: dict[Name, Source] = field(default_factory=dict)
    """The sources of the 16 MB sample on which the BPE is trained. By default they are the training mix."""
    held_out: dict[Name, HeldOutConfig] = field(default_factory=dict)
    """The held-out sets by name, of which the first gives `loss`. By default one is drawn from the training mix."""
    held_out_bytes: Annotated[Count, Field(le=10**9)] = 8_000_000
    """The size of each held-out set, in bytes of text."""
    max_epochs: Annotated[float, Field(ge=1)] = 1.0
    """How many times a run may read a source's distinct text. A plan that needs more is refused."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.files and self.tokens:
            raise ValueError(
                "data.files and data.tokens each name the whole corpus. Give one, or mix them with data=local "
                "+data.sources.text.files=... +data.sources.shards.tokens=..."
            )
        own = "files" if self.files else "tokens" if self.tokens else None
        if own and len(self.sources) > 1:
            raise ValueError(
                f"data.{own} cannot stand beside the mix of {', '.join(self.sources)}. Add data=local to train on "
                f"the files alone, or mix them in with +data.sources.mine.{own}=..."
            )
        if any(source.tokens for source in self.tokenizer_sources.values()):
            raise ValueError("a BPE is trained on text, so data.tokenizer_sources cannot have tokens")
        if own and self.sources:
            # Otherwise a study of the user's files would be labelled with the corpus that they replaced.
            object.__setattr__(self, "name", "local" if self.name in self.sources else self.name)
            object.__setattr__(self, "sources", {})
        if self.tokenizer == "bytes" and self.vocab_size not in (None, BYTES_VOCAB_SIZE):
            raise ValueError(f"bytes have a vocabulary of {BYTES_VOCAB_SIZE}; for another size add data.tokenizer=bpe")
        names = list(self.sources) or [self.name]
        for name, held in self.held_out.items():
            if held.source and held.source not in names:
                raise ValueError(f"held-out set {name} names the source {held.source}; there is {', '.join(names)}")
        return self

    @property
    def tokenizer_file(self) -> Path | None:
        """The tokenizer's absolute path, or None if it is given by name."""
        return _tokenizer_file(self.tokenizer)

    def maker_of(self, source: Source) -> "DataConfig":
        """A config with the tokenizer that made a source's token files."""
        is_own = source.tokenizer in (None, str(self.tokenizer_file or self.tokenizer))
        return self if is_own else DataConfig(tokenizer=str(source.tokenizer))

    def _with_defaults(self, source: Source) -> Source:
        if source.tokens:
            return replace(source, dtype=source.dtype or self.dtype, tokenizer=source.tokenizer or self.tokenizer)
        return replace(source, text_column=source.text_column or self.text_column)

    def _normalized(self, sources: dict[str, Source]) -> dict[str, Source]:
        """The sources sorted by name, with absolute paths, every default, and weights that sum to one."""
        total = sum(source.weight for source in sources.values())
        return {
            name: replace(self._with_defaults(source).resolved(), weight=float(f"{source.weight / total:.9g}"))
            for name, source in sorted(sources.items())
        }

    def mix(self) -> dict[str, Source]:
        """The training sources, with every default filled in."""
        if not self.files and not self.tokens and not self.sources:
            raise UserError("There is no corpus. Name yours with data.files=corpus/ or data.files=[a.jsonl,b.txt].")
        return self._normalized(self.sources or {self.name: Source(files=self.files, tokens=self.tokens)})

    def tokenizer_mix(self) -> dict[str, Source]:
        return self._normalized(self.tokenizer_sources) or self.mix()

    def held_out_sets(self) -> dict[str, HeldOutConfig]:
        """The held-out sets, each with its `sources`, `bytes` and `max_share` filled in."""
        mix, sets = self.mix(), {}
        trained = [replace(source, weight=1) for source in mix.values()]
        for name, held in (self.held_out or {self.name: HeldOutConfig()}).items():
            if held.files or held.tokens:
                sources = self._normalized({name: Source(files=held.files, tokens=held.tokens)})
            else:
                sources = self._normalized({held.source: mix[held.source]} if held.source else held.sources) or mix
            is_trained = any(replace(source, weight=1) in trained for source in sources.values())
            share = held.max_share or (TRAINING_SHARE if is_trained else 1.0)
            sets[name] = HeldOutConfig(sources=sources, bytes=held.bytes or self.held_out_bytes, max_share=share)
        return sets

    def resolved(self) -> Self:
        """The same data with absolute paths, so that it means the same from any working directory."""

        def each(sources: dict[str, Source]) -> dict[str, Source]:
            return {name: source.resolved() for name, source in sources.items()}

        return replace(
            self,
            files=_absolute(self.files),
            tokens=_absolute(self.tokens),
            sources=each(self.sources),
            tokenizer=str(self.tokenizer_file or self.tokenizer),
            tokenizer_sources=each(self.tokenizer_sources),
            held_out={
                name: replace(
                    held, files=_absolute(held.files), tokens=_absolute(held.tokens), sources=each(held.sources)
                )
                for name, held in self.held_out.items()
            },
        )
