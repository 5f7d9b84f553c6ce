"""Makes a bytes, BPE or pretrained tokenizer, and encodes documents with it."""

import functools
import hashlib
import json
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from isoflop.config.data import BPE_VOCAB_SIZE, BYTES_VOCAB_SIZE, DataConfig
from isoflop.data import format1
from isoflop.data.readers.documents import batch_by_bytes
from isoflop.data.sources.downloads import hub_errors
from isoflop.errors import UserError
from isoflop.files import digest, write_atomic

END = "<|endoftext|>"
END_TOKENS = (END, "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "<EOS_TOKEN>", "</s>", "[SEP]")
CHAT_MARKER = re.compile(r"im_end|turn|\|(eot|eom|end\||user|assistant)", re.IGNORECASE)
"""A chat model names the end of a turn as its `eos_token`."""
OWN_KINDS = ("bytes", "bpe")
GPT2_VOCAB_SIZE = 50257
BATCH_BYTES = 2_000_000
"""The library keeps about a hundred bytes for each token of a batch."""
NEGLIGIBLE_LOSS = 0.001
"""The share of the text that may come back changed, as it does where a tokenizer composes accents."""
PROBE = b"Capitals,  two spaces\n\n\tand {code: <b>\\}\n    caf\xc3\xa9 \xe4\xb8\x89."


@dataclass(frozen=True)
class Vocabulary:
    content: str
    """The text of the tokenizer.json."""
    end_token: int
    size: int


def content_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _byte_level(model: models.BPE, use_regex: bool) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _vocabulary(tokenizer: Tokenizer, end: str, size: int | None) -> Vocabulary:
    vocab = tokenizer.get_vocab()
    own = max(vocab.values()) + 1
    if size is not None and size < own:
        raise UserError(f"data.vocab_size is {size}, but this tokenizer has {own} tokens. Set data.vocab_size=null.")
    return Vocabulary(tokenizer.to_str(), vocab[end], size or own)


def bytes_vocabulary() -> Vocabulary:
    """A token's id is its byte. ByteLevel spells a printable byte as itself, and the others from chr(256) up."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    vocab = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = _byte_level(models.BPE(vocab, []), use_regex=False)
    tokenizer.add_special_tokens([END])
    return _vocabulary(tokenizer, END, None)


def train_bpe(sample: list[bytes], size: int) -> Vocabulary:
    """Train a byte-level BPE. A sample with too few distinct words leaves the last ids unused."""
    tokenizer = _byte_level(models.BPE(), use_regex=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False, max_token_length=128
    )
    tokenizer.train_from_iterator((document.decode() for document in sample), trainer)
    return _vocabulary(tokenizer, END, size)


def _ends(named: str | None, format: int) -> tuple[str, ...]:
    """List the tokens that may end a document, best first."""
    if format == 1:
        return named or END, *format1.END_TOKENS
    return (named, *END_TOKENS) if named and not CHAT_MARKER.search(named) else END_TOKENS


def _read(path: Path, size: int | None, format: int) -> Vocabulary:
    file = path / "tokenizer.json" if path.is_dir() else path
    settings = file.with_name("tokenizer_config.json")
    try:
        named = json.loads(settings.read_bytes()).get("eos_token") if settings.exists() else None
        ends = _ends(named["content"] if isinstance(named, dict) else named, format)
        return _parse(file.read_text(encoding="utf-8-sig"), ends, size)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises nothing more exact
        raise UserError(
            f"{file} is not a tokenizer ({error}). Set data.tokenizer to bytes, bpe, a Hub name, "
            "or the folder that a tokenizer's save_pretrained wrote."
        ) from None


@functools.lru_cache(maxsize=2)  # a large tokenizer takes seconds, and each source of token files asks for it
def _parse(content: str, ends: tuple[str, ...], size: int | None) -> Vocabulary:
    tokenizer = Tokenizer.from_str(content)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    end = next((end for end in ends if tokenizer.token_to_id(end) is not None), END)
    if tokenizer.token_to_id(end) is None:
        tokenizer.add_special_tokens([end])
    return _vocabulary(tokenizer, end, size)


def _downloaded(name: str, cache_dir: Path) -> Path:
    return cache_dir / "tokenizers" / f"model-{digest(name)}"


def _download(name: str, folder: Path) -> None:
    """Download a model's own tokenizer files. AutoTokenizer rebuilds parts of one, and can then give other ids."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

    with hub_errors(f"the tokenizer {name}"), tempfile.TemporaryDirectory() as scratch:
        try:
            hf_hub_download(name, "tokenizer.json", local_dir=scratch)
        except EntryNotFoundError:  # an older model has only the files that it is converted from
            from transformers import AutoTokenizer

            AutoTokenizer.from_pretrained(name, cache_dir=scratch, trust_remote_code=False).save_pretrained(scratch)
        else:
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(name, "tokenizer_config.json", local_dir=scratch)
        for file in (Path(scratch, "tokenizer_config.json"), Path(scratch, "tokenizer.json")):
            if file.exists():
                write_atomic(folder / file.name, file.read_bytes())


def pretrained(config: DataConfig, cache_dir: Path, format: int = 2) -> Vocabulary:
    """Load a tokenizer from a file or the Hub, downloading it if the cache lacks it."""
    folder = config.tokenizer_file or _downloaded(config.tokenizer, cache_dir)
    if not config.tokenizer_file and not (folder / "tokenizer.json").exists():
        _download(config.tokenizer, folder)
    return _read(folder, config.vocab_size, format)


def offline_vocab_size(config: DataConfig, cache_dir: Path) -> int | None:
    """Return the vocabulary's size, or None if only a download can tell."""
    if config.tokenizer in OWN_KINDS:
        return BYTES_VOCAB_SIZE if config.tokenizer == "bytes" else config.vocab_size or BPE_VOCAB_SIZE
    if config.tokenizer_file or (_downloaded(config.tokenizer, cache_dir) / "tokenizer.json").exists():
        return pretrained(config, cache_dir).size
    return config.vocab_size or (GPT2_VOCAB_SIZE if config.tokenizer in ("gpt2", "openai-community/gpt2") else None)


class Encoder:
    def __init__(self, kind: str, content: str, end_token: int) -> None:
        self.end_token = end_token
        self.tokenizer = None if kind == "bytes" else Tokenizer.from_str(content)
        if self.tokenizer:
            self.tokenizer.encode_special_tokens = True  # a document that spells the end token does not end there

    def encode(self, documents: list[bytes], width: int = 4) -> NDArray[np.uint16 | np.uint32]:
        """Encode documents, with the end token before each and after the last."""
        dtype = f"<u{width}"
        if self.tokenizer is None:
            tokens = np.frombuffer(b"\xff".join([b"", *documents, b""]), dtype=np.uint8).astype(dtype)
            tokens[tokens == 0xFF] = self.end_token  # no UTF-8 text holds this byte
            return tokens
        parts = [np.array([self.end_token], dtype=dtype)]
        for batch in batch_by_bytes(documents, BATCH_BYTES):
            encodings = self.tokenizer.encode_batch_fast([text.decode() for text in batch], add_special_tokens=False)
            ids = chain.from_iterable(chain(encoding.ids, (self.end_token,)) for encoding in encodings)
            parts.append(np.fromiter(ids, dtype=dtype, count=sum(map(len, encodings)) + len(batch)))
        return np.concatenate(parts)

    def is_lossless(self, documents: Sequence[bytes] = (PROBE,)) -> bool:
        """Check that the tokens decode to the text. If not, their loss is on an easier text than the bytes count."""
        if self.tokenizer is None:
            return True
        is_byte_level = "ByteLevel" in str(self.tokenizer.pre_tokenizer)
        decoder = self.tokenizer.decoder or (decoders.ByteLevel() if is_byte_level else decoders.Fuse())
        texts, lost = [document.decode() for document in documents], 0
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            back = decoder.decode([self.tokenizer.id_to_token(token) or "" for token in encoding.ids])
            if back != text:
                had, has = (Counter(re.findall(r"\S+|\s+", each.strip())) for each in (text, back))
                lost += sum(len(word) * count for word, count in (had - has).items())
        return lost <= NEGLIGIBLE_LOSS * sum(map(len, texts))
