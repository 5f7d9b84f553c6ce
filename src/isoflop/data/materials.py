"""Everything that tokens are made from (corpora, held-out text, the tokenizer), and the manifest that pins it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from isoflop.config.data import TRAINING_SHARE, DataConfig, Source
from isoflop.config.fields import to_plain
from isoflop.data import format1, holdout, hub, local, tokenizer
from isoflop.data.corpus import Corpus, HubCorpus, LocalCorpus
from isoflop.data.holdout import HeldOutText
from isoflop.data.leaks import LeakFilter
from isoflop.data.manifest import (
    HeldOutRecord,
    Inventory,
    Manifest,
    SourceRecord,
    cached_manifest,
    manifest_path,
    token_width,
)
from isoflop.data.progress import progress
from isoflop.data.shingles import batches
from isoflop.data.store import DamagedStore
from isoflop.data.texts import SEPARATOR, read_texts, write_texts, writing_cache
from isoflop.data.tokenizer import Encoder, Vocabulary, content_id
from isoflop.errors import UserError
from isoflop.files import digest, write_atomic

TOKENIZER_SAMPLE_BYTES = 16_000_000
MEASURED_BYTES = 2_000_000

AnyHeldOutText = HeldOutText | format1.HeldOutText


def _record(text: AnyHeldOutText) -> HeldOutRecord:
    content = xxhash.xxh3_64_hexdigest(SEPARATOR.join(text.texts()))
    return HeldOutRecord(id=content, documents=len(text.excerpts), bytes=sum(map(len, text.excerpts)))


class Materials:
    """Reads nothing until it is asked. `settings` say what the config's sources must hold; `pinned`, what they gave."""

    def __init__(
        self, config: DataConfig, cache_dir: Path, settings: dict[str, Any], pinned: Manifest | None = None
    ) -> None:
        self.config, self.cache_dir, self.settings, self.pinned = config, cache_dir, settings, pinned
        self.format: int = settings["format"]
        self.revisions = dict(pinned.revisions) if pinned else {}
        self.opened: dict[str, Corpus] = {}

    def corpora(self, sources: Mapping[str, Source], described: Mapping[str, Any]) -> list[tuple[Corpus, float]]:
        """Each with its weight."""
        if set(sources) != set(described):
            raise _not_the_config("sources")
        return [
            (self._corpus(name, sources[name], dict(described[name])), described[name]["weight"]) for name in sources
        ]

    def _corpus(self, name: str, source: Source, description: dict[str, Any]) -> Corpus:
        del description["weight"]
        if "hub" in description:
            source = Source(**description, size_bytes=source.size_bytes)
            if (key := hub.revision_key(source)) not in self.revisions:
                self.revisions[key] = hub.resolve_revision(source, self.cache_dir)
            description |= {"revision": None, "commit": self.revisions[key]}
        kind = HubCorpus if "hub" in description else LocalCorpus
        corpus = kind(name, source, description, self.cache_dir, self.format)
        return self.opened.setdefault(corpus.id, corpus)

    @cached_property
    def training(self) -> dict[str, Corpus]:
        mix = self.config.mix()
        return {
            name: corpus for name, (corpus, _) in zip(mix, self.corpora(mix, self.settings["sources"]), strict=True)
        }

    def _held_out_text(self, name: str) -> AnyHeldOutText:
        def path(content: str) -> Path:
            return self.cache_dir / "held_out" / content / "text.zst"

        expected = self.pinned.held_out[name] if self.pinned else None
        if expected and (texts := read_texts(path(expected.id))):
            return (format1.HeldOutText if self.format == 1 else HeldOutText).from_texts(texts)
        if name not in (sets := self.config.held_out_sets()):
            raise _not_the_config("held-out sets")
        held = self.settings["held_out"][name]
        drawn = holdout.draw(self.corpora(sets[name].sources, held["sources"]), held["bytes"], held["max_share"])
        text = format1.HeldOutText.from_documents(drawn.excerpts, drawn.documents) if self.format == 1 else drawn
        if expected and _record(text) != expected:
            raise UserError(
                f"The held-out set {name} came out differently from when this study was made, so its source is now "
                "read in another order. Use the cache_dir or the version of `datasets` that the study was made with."
            )
        write_texts(path(_record(text).id), text.texts())
        return text

    @cached_property
    def held_out(self) -> dict[str, AnyHeldOutText]:
        return {name: self._held_out_text(name) for name in self.settings["held_out"]}

    @cached_property
    def held_out_documents(self) -> list[bytes]:
        return [each for text in self.held_out.values() if isinstance(text, HeldOutText) for each in text.documents]

    @cached_property
    def without_held_out(self) -> Callable[[list[bytes]], list[bytes]]:
        old = [text for text in self.held_out.values() if isinstance(text, format1.HeldOutText)]
        return partial(format1.without, old) if old else LeakFilter(self.held_out_documents)

    def sample(self, corpus: Corpus, size: float) -> list[bytes]:
        """The first `size` bytes or so that would be trained on."""
        documents: list[bytes] = []
        for batch in (batch for shard in corpus.shards() for batch in batches(shard.documents)):
            for document in self.without_held_out(batch):
                documents.append(document)
                if (size := size - len(document)) <= 0:
                    return documents
        if not documents:
            raise UserError(
                f"Nothing of the corpus {corpus.name} is left to train on once its held-out documents are removed. "
                "It needs more distinct documents, or a held-out set from other files."
            )
        return documents

    def vocabulary(self) -> Vocabulary:
        settings = self.settings["tokenizer"]
        if settings["kind"] == "bytes":
            return tokenizer.bytes_vocabulary()
        if settings["kind"] != "bpe":
            return tokenizer.pretrained(self.config, self.cache_dir, self.format)
        corpora = self.corpora(self.config.tokenizer_mix(), settings["sources"])
        sample = [text for corpus, weight in corpora for text in self.sample(corpus, weight * TOKENIZER_SAMPLE_BYTES)]
        with progress(f"Training a BPE of {settings['vocab_size']} tokens", None):
            return tokenizer.train_bpe(sample, settings["vocab_size"])


M = TypeVar("M", bound=Materials)


def _not_the_config(part: str) -> UserError:
    return UserError(f"This data config has other {part} than the study. Use the config that the study was made with.")


@contextmanager
def opened(materials: M) -> Iterator[M]:
    """Closes its streams afterwards, and names a cache that cannot be written."""
    try:
        with writing_cache(materials.cache_dir):
            yield materials
    finally:
        for corpus in materials.opened.values():
            corpus.close()


def _tokenizer_file(tokenizer_id: str, cache_dir: Path) -> Path:
    return Path(cache_dir, "tokenizers", tokenizer_id, "tokenizer.json")


def has_tokenizer(manifest: Manifest, cache_dir: Path) -> bool:
    path = _tokenizer_file(manifest.tokenizer_id, cache_dir)
    return path.exists() and content_id(path.read_bytes()) == manifest.tokenizer_id


def tokenizer_path(manifest: Manifest, cache_dir: Path) -> Path:
    """Its tokenizer.json, for `transformers.PreTrainedTokenizerFast(tokenizer_file=...)`."""
    path = _tokenizer_file(manifest.tokenizer_id, cache_dir)
    if not has_tokenizer(manifest, cache_dir):
        raise DamagedStore(path)
    return path


def keep_tokenizer(manifest: Manifest, cache_dir: Path, content: bytes, origin: str) -> None:
    if content_id(content) != manifest.tokenizer_id:
        raise UserError(f"{origin} is not the tokenizer that this study was made with. Bring back its tokenizer.json.")
    write_atomic(_tokenizer_file(manifest.tokenizer_id, cache_dir), content)


def restore_tokenizer(manifest: Manifest, cache_dir: Path, path: Path) -> None:
    """Puts a study's own copy of its tokenizer into a cache that lacks it."""
    if not has_tokenizer(manifest, cache_dir):
        keep_tokenizer(manifest, cache_dir, path.read_bytes() if path.exists() else b"", str(path))


def _trainable_bytes(materials: Materials, corpus: Corpus) -> float | None:
    """Its distinct text, less what the held-out sets take. They are drawn from the first shards."""
    if not (size := corpus.text_bytes()):
        return None
    total, most, share = 0, sum(map(len, materials.held_out_documents)), corpus.distinct_share
    for shard in corpus.shards():
        whole = sum(map(len, shard.documents))
        total += (removed := whole - sum(map(len, materials.without_held_out(shard.documents))))
        if removed <= whole * share * TRAINING_SHARE / 2 or total >= most:
            break
    return size * share - (total if share == 1 else min(total, most))  # copies of what is removed count once


def _is_lossless(materials: Materials, encoder: Encoder) -> bool:
    sets = materials.held_out.values()
    return all(encoder.is_lossless(next(batches(text.excerpts, MEASURED_BYTES))) for text in sets)


def _source_record(materials: Materials, name: str, encoder: Encoder, encoding: object) -> SourceRecord:
    corpus = materials.training[name]
    sample = materials.sample(corpus, MEASURED_BYTES)
    per_token = sum(map(len, sample)) / len(encoder.encode(sample))
    size = _trainable_bytes(materials, corpus)
    held_out = sorted(_record(text).id for text in materials.held_out.values())
    return SourceRecord(
        name=name,
        weight=materials.settings["sources"][name]["weight"],
        tokens=None if size is None else max(1, round(size / per_token)),
        bytes_per_token=per_token,
        store=digest([materials.format, corpus.id, encoding, held_out]),
        distinct_share=corpus.distinct_share,
    )


def _build(materials: Materials, vocabularies: dict[str, Vocabulary]) -> Manifest:
    settings, kind = materials.settings, materials.settings["tokenizer"]["kind"]
    for corpus in materials.training.values():
        corpus.text_bytes()  # finds a broken line in any source before the slow work starts
    recipe = digest([settings["tokenizer"], settings["held_out"]])
    if recipe not in vocabularies:
        vocabularies[recipe] = materials.vocabulary()
    vocabulary = vocabularies[recipe]
    tokenizer_id = content_id(vocabulary.content.encode())
    encoder = Encoder(kind, vocabulary.content, vocabulary.end_token)
    encoding = [tokenizer_id, vocabulary.end_token, token_width(vocabulary.size)]
    sources = tuple(_source_record(materials, name, encoder, encoding) for name in materials.training)
    write_atomic(_tokenizer_file(tokenizer_id, materials.cache_dir), vocabulary.content)
    return Manifest(
        id=digest(settings),
        name=materials.config.name,
        vocab_size=vocabulary.size,
        end_token=vocabulary.end_token,
        tokenizer=kind,
        tokenizer_id=tokenizer_id,
        bytes_per_token=sum(source.weight * source.bytes_per_token for source in sources),
        sources=sources,
        held_out={name: _record(text) for name, text in materials.held_out.items()},
        revisions=materials.revisions,
        settings=settings,
        lossless=kind in tokenizer.OWN_KINDS or _is_lossless(materials, encoder),
    )


def make_manifests(configs: Sequence[DataConfig], cache_dir: Path) -> list[Manifest]:
    """Pins each config's data: reads or downloads its first shards, draws its held-out sets, makes its tokenizer."""
    cache_dir = Path(cache_dir)
    inventory, manifests = Inventory(cache_dir), []
    vocabularies: dict[str, Vocabulary] = {}
    for config, settings in [(config, inventory.settings(config)) for config in configs]:
        with opened(Materials(config, cache_dir, settings)) as materials:
            manifest = cached_manifest(settings, cache_dir)
            if manifest is None or not has_tokenizer(manifest, cache_dir):
                manifest = _build(materials, vocabularies)
                write_atomic(manifest_path(settings, cache_dir), json.dumps(to_plain(manifest)))
        manifests.append(changed(manifest, name=config.name))
    for source, files in inventory.listed.items():
        local.remember_hashes(source, files, cache_dir)
    return manifests
