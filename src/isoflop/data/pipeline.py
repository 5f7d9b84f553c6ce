"""Takes a data config to its corpora, held-out text and tokenizer, and pins them in a manifest."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from isoflop.config.data import TRAINING_SHARE, DataConfig, Source
from isoflop.config.fields import to_plain
from isoflop.data import format1, holdout, tokenizer
from isoflop.data.decontamination import LeakFilter
from isoflop.data.holdout import HeldOutText
from isoflop.data.manifest import (
    IN_PLACE,
    HeldOutRecord,
    Inventory,
    Manifest,
    SourceRecord,
    cached_manifest,
    manifest_path,
    token_width,
)
from isoflop.data.progress import progress
from isoflop.data.readers.documents import batch_by_bytes
from isoflop.data.shards import Corpus, HubCorpus, LocalCorpus
from isoflop.data.sources import hub, local
from isoflop.data.store import has_tokenizer, tokenizer_file
from isoflop.data.text_cache import SEPARATOR, cache_errors, read_texts, write_texts
from isoflop.data.token_files.checks import check_tokenizer
from isoflop.data.token_files.corpus import Document, TokenCorpus
from isoflop.data.token_files.formats import Ids
from isoflop.data.tokenizer import Encoder, Vocabulary, content_id
from isoflop.errors import UserError
from isoflop.files import digest, write_atomic

TOKENIZER_SAMPLE_BYTES = 16_000_000
MEASURED_BYTES = 2_000_000

AnyHeldOutText = HeldOutText | format1.HeldOutText
AnyCorpus = Corpus | TokenCorpus


def _held_out_record(text: AnyHeldOutText) -> HeldOutRecord:
    content = xxhash.xxh3_64_hexdigest(SEPARATOR.join(text.texts()))
    return HeldOutRecord(id=content, documents=len(text.excerpts), bytes=sum(map(len, text.excerpts)))


class Pipeline:
    """Makes a config's corpora, held-out text, leak filter and tokenizer, each on first use.

    `settings` say what the sources must hold. With `pinned`, what they give must also match that manifest.
    """

    def __init__(
        self, config: DataConfig, cache_dir: Path, settings: dict[str, Any], pinned: Manifest | None = None
    ) -> None:
        self.config, self.cache_dir, self.settings, self.pinned = config, cache_dir, settings, pinned
        self.format: int = settings["format"]
        self.revisions = dict(pinned.revisions) if pinned else {}
        self.inventory = Inventory(cache_dir, self.format)
        self._corpora: dict[str, Corpus] = {}
        self.token_corpora: dict[str, TokenCorpus] = {}

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """Close the corpora's streams after the block, and report a cache that cannot be written."""
        try:
            with cache_errors(self.cache_dir):
                yield self
        finally:
            for corpus in self._corpora.values():
                corpus.close()

    def corpora(self, sources: Mapping[str, Source], described: Mapping[str, Any]) -> list[tuple[AnyCorpus, float]]:
        """Open each source's corpus, and pair it with its weight."""
        if set(sources) != set(described):
            raise _config_mismatch("sources")
        return [
            (self._corpus(name, sources[name], dict(described[name])), described[name]["weight"]) for name in sources
        ]

    def _token_corpus(self, name: str, source: Source, description: dict[str, Any]) -> TokenCorpus:
        if (id := digest([self.format, description])) in self.token_corpora:
            return self.token_corpora[id]
        where, maker = local.location(source), self.config.maker_of(source)
        if self.inventory.describe(self.config, source) != description:
            raise UserError(
                f"The token files of {name} ({where}) are not the ones that this study was made from. "
                "Bring back the same files, or start a new study."
            )
        if self.pinned and maker is self.config and has_tokenizer(self.pinned, self.cache_dir):
            content = tokenizer_file(self.pinned.tokenizer_id, self.cache_dir).read_text(encoding="utf-8")
            vocabulary = Vocabulary(content, self.pinned.end_token, self.pinned.vocab_size)  # needs no network
        else:
            vocabulary = tokenizer.pretrained(maker, self.cache_dir, self.format)
        corpus = TokenCorpus(name, id, self.inventory.token_files(self.config, source), vocabulary)
        if self.config.check_tokenizer and not self.pinned:
            check_tokenizer(corpus.tokenizer, maker.tokenizer, corpus.samples, where)
        return self.token_corpora.setdefault(id, corpus)

    def _corpus(self, name: str, source: Source, description: dict[str, Any]) -> AnyCorpus:
        del description["weight"]
        if "tokens" in description:
            return self._token_corpus(name, source, description)
        if "hub" in description:
            source = Source(**description, size_bytes=source.size_bytes)
            if (key := hub.revision_key(source)) not in self.revisions:
                self.revisions[key] = hub.resolve_revision(source, self.cache_dir)
            description |= {"revision": None, "commit": self.revisions[key]}
        kind = HubCorpus if "hub" in description else LocalCorpus
        corpus = kind(name, source, description, self.cache_dir, self.format)
        return self._corpora.setdefault(corpus.id, corpus)

    @cached_property
    def training(self) -> dict[str, AnyCorpus]:
        mix = self.config.mix()
        corpora = self.corpora(mix, self.settings["sources"])
        return {name: corpus for name, (corpus, _) in zip(mix, corpora, strict=True)}

    def _held_out_text(self, name: str) -> AnyHeldOutText:
        folder = self.cache_dir / "held_out"
        expected = self.pinned.held_out[name] if self.pinned else None
        held = self.settings["held_out"][name]
        # The text alone does not say where in the token files it lies, and drawing it again is quick.
        has_tokens = any("tokens" in source for source in held["sources"].values())
        if expected and not has_tokens and (texts := read_texts(folder / expected.id / "text.zst")):
            return (format1.HeldOutText if self.format == 1 else HeldOutText).from_texts(texts)
        if name not in (sets := self.config.held_out_sets()):
            raise _config_mismatch("held-out sets")
        drawn = holdout.draw(self.corpora(sets[name].sources, held["sources"]), held["bytes"], held["max_share"])
        text = format1.HeldOutText.from_documents(drawn.excerpts, drawn.documents) if self.format == 1 else drawn
        if expected and has_tokens and _held_out_record(text) != expected:
            raise UserError(
                f"The held-out set {name} came out differently from when this study was made, so its token files have "
                "changed. Restore them, or start a new study with another dir and cache_dir."
            )
        if expected and _held_out_record(text) != expected:
            raise UserError(
                f"The held-out set {name} came out differently from when this study was made, so its source is now "
                "read in another order. Use the cache_dir or the version of `datasets` that the study was made with."
            )
        write_texts(folder / _held_out_record(text).id / "text.zst", text.texts())
        return text

    @cached_property
    def held_out(self) -> dict[str, AnyHeldOutText]:
        return {name: self._held_out_text(name) for name in self.settings["held_out"]}

    @cached_property
    def held_out_documents(self) -> list[bytes]:
        return [each for text in self.held_out.values() if isinstance(text, HeldOutText) for each in text.documents]

    @cached_property
    def decontaminate(self) -> Callable[[list[bytes]], list[bytes]]:
        old = [text for text in self.held_out.values() if isinstance(text, format1.HeldOutText)]
        return partial(format1.decontaminate, old) if old else LeakFilter(self.held_out_documents)

    @property
    def drawn_documents(self) -> list[Document]:
        """The held-out documents that were drawn from token files."""
        sets = (text for text in self.held_out.values() if isinstance(text, HeldOutText))
        return [document for text in sets for document, _ in text.origins.values()]

    def held_out_ids(self, name: str, encoder: Encoder, tokenizer_id: str, whole: bool = False) -> Ids:
        """Encode a set's excerpts, or its `whole` documents. Those from this tokenizer's token files keep their ids."""
        text = self.held_out[name]
        if not isinstance(text, HeldOutText):
            return encoder.encode(text.excerpts)
        own = {
            index: document.corpus.packed(document.ids if whole else excerpt)
            for index, (document, excerpt) in text.origins.items()
            if (document.corpus.tokenizer_id, document.corpus.end_token) == (tokenizer_id, encoder.end_token)
        }
        rest = [each for index, each in enumerate(text.documents if whole else text.excerpts) if index not in own]
        ids = np.concatenate([*own.values(), encoder.encode(rest)], dtype=np.uint32, casting="unsafe")
        return ids if ids[0] == encoder.end_token else np.insert(ids, 0, encoder.end_token)

    def sample(self, corpus: Corpus, size: float) -> list[bytes]:
        """Return about the first `size` bytes that would be trained on."""
        documents: list[bytes] = []
        for batch in (batch for shard in corpus.shards() for batch in batch_by_bytes(shard.documents)):
            for document in self.decontaminate(batch):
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
            found = tokenizer.pretrained(self.config, self.cache_dir, self.format)
            # Text is packed as the token files beside it are.
            ends = (corpus.end_token for corpus in self.training.values() if isinstance(corpus, TokenCorpus))
            return replace(found, end_token=next(ends, found.end_token))
        corpora = self.corpora(self.config.tokenizer_mix(), settings["sources"])
        texts = [(corpus, weight) for corpus, weight in corpora if isinstance(corpus, Corpus)]
        sample = [text for corpus, weight in texts for text in self.sample(corpus, weight * TOKENIZER_SAMPLE_BYTES)]
        with progress(f"Training a BPE of {settings['vocab_size']} tokens", None):
            return tokenizer.train_bpe(sample, settings["vocab_size"])


def _config_mismatch(part: str) -> UserError:
    return UserError(f"This data config has other {part} than the study. Use the config that the study was made with.")


def _trainable_bytes(pipeline: Pipeline, corpus: Corpus) -> float | None:
    """Estimate a corpus's distinct text, less what the held-out sets take from its first shards."""
    if not (size := corpus.text_bytes()):
        return None
    total, most, share = 0, sum(map(len, pipeline.held_out_documents)), corpus.distinct_share
    for shard in corpus.shards():
        whole = sum(map(len, shard.documents))
        total += (removed := whole - sum(map(len, pipeline.decontaminate(shard.documents))))
        if removed <= whole * share * TRAINING_SHARE / 2 or total >= most:
            break
    return size * share - (total if share == 1 else min(total, most))  # copies of what is removed count once


def _source_record(pipeline: Pipeline, name: str, encoder: Encoder, encoding: object) -> SourceRecord:
    corpus = pipeline.training[name]
    held_out = sorted(_held_out_record(text).id for text in pipeline.held_out.values())
    store = digest([pipeline.format, corpus.id, encoding, held_out])
    size: float | None
    if isinstance(corpus, TokenCorpus):
        own = {file.fingerprint for file in corpus.files}
        drawn = sum(len(each.ids) + 1 for each in pipeline.drawn_documents if each.fingerprint in own)
        per_token = corpus.bytes_per_token
        size = (corpus.tokens * corpus.distinct_share - drawn) * per_token
        store = IN_PLACE + digest([store, corpus.vocabulary.size])  # its ids are checked against that size
    else:
        sample = pipeline.sample(corpus, MEASURED_BYTES)
        per_token = sum(map(len, sample)) / len(encoder.encode(sample))
        size = _trainable_bytes(pipeline, corpus)
    return SourceRecord(
        name=name,
        weight=pipeline.settings["sources"][name]["weight"],
        tokens=None if size is None else max(1, round(size / per_token)),
        bytes_per_token=per_token,
        store=store,
        distinct_share=corpus.distinct_share,
    )


def _build_manifest(pipeline: Pipeline, vocabularies: dict[str, Vocabulary]) -> Manifest:
    settings, kind = pipeline.settings, pipeline.settings["tokenizer"]["kind"]
    for corpus in pipeline.training.values():
        if isinstance(corpus, Corpus):
            corpus.text_bytes()  # finds a broken line in any source before the slow work starts
    key = digest([settings["tokenizer"], settings["held_out"], list(pipeline.token_corpora)])
    if key not in vocabularies:
        vocabularies[key] = pipeline.vocabulary()
    vocabulary = vocabularies[key]
    tokenizer_id = content_id(vocabulary.content.encode())
    encoder = Encoder(kind, vocabulary.content, vocabulary.end_token)
    encoding = [tokenizer_id, vocabulary.end_token, token_width(vocabulary.size)]
    sources = tuple(_source_record(pipeline, name, encoder, encoding) for name in pipeline.training)
    write_atomic(tokenizer_file(tokenizer_id, pipeline.cache_dir), vocabulary.content)
    samples: Iterator[list[bytes]]
    samples = (next(batch_by_bytes(text.excerpts, MEASURED_BYTES)) for text in pipeline.held_out.values())
    if pipeline.drawn_documents:  # decoded text cannot show what its tokenizer had already lost
        samples = chain(samples, [[tokenizer.PROBE]])
    return Manifest(
        id=digest(settings),
        name=pipeline.config.name,
        vocab_size=vocabulary.size,
        end_token=vocabulary.end_token,
        tokenizer=kind,
        tokenizer_id=tokenizer_id,
        bytes_per_token=sum(source.weight * source.bytes_per_token for source in sources),
        sources=sources,
        held_out={name: _held_out_record(text) for name, text in pipeline.held_out.items()},
        revisions=pipeline.revisions,
        settings=settings,
        lossless=kind in tokenizer.OWN_KINDS or all(map(encoder.is_lossless, samples)),
    )


def make_manifests(configs: Sequence[DataConfig], cache_dir: Path) -> list[Manifest]:
    """Pin each config's data: read or download its first shards, draw its held-out sets, and make its tokenizer."""
    cache_dir = Path(cache_dir)
    inventory, manifests = Inventory(cache_dir), []
    vocabularies: dict[str, Vocabulary] = {}
    for config, settings in [(config, inventory.settings(config)) for config in configs]:
        with Pipeline(config, cache_dir, settings).opened() as pipeline:
            pipeline.inventory = inventory
            manifest = cached_manifest(settings, cache_dir)
            if manifest is None or not has_tokenizer(manifest, cache_dir):
                manifest = _build_manifest(pipeline, vocabularies)
                write_atomic(manifest_path(settings, cache_dir), json.dumps(to_plain(manifest)))
        manifests.append(replace(manifest, name=config.name))
    inventory.remember()
    return manifests
