"""Checks isoflop against token files that datatrove and Megatron write, and how well it tells tokenizers apart.

    pip install datatrove megatron-core
    python scripts/bench/token_formats.py

Each library writes the standard library's source, in GPT-2's tokens and with a vocabulary too large for two bytes.
The tokenizers are downloaded from the Hub.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from isoflop.config.data import DataConfig
from isoflop.data.batches import Batches
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare
from isoflop.data.sources import installed
from isoflop.data.token_files.checks import changed_share
from isoflop.data.token_files.formats import read_layout
from isoflop.data.tokenizer import pretrained

WRITTEN_WITH = {"openai-community/gpt2": "<|endoftext|>", "FacebookAI/xlm-roberta-base": "</s>"}
OTHERS = "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base", "google-bert/bert-base-uncased"


def write_all(folder: Path, texts: list[str], file: Path, end: str) -> Iterator[str]:
    """Write the texts with each writer into a folder of its own, and yield that folder's name."""
    import torch
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer, DocumentTokenizerMerger, MegatronDocumentTokenizer
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    documents = [Document(text, str(number)) for number, text in enumerate(texts)]
    options = {"tokenizer_name_or_path": str(file), "eos_token": end}
    DocumentTokenizer(str(folder / "datatrove"), max_tokens_per_file=50_000, **options).run(documents)
    yield "datatrove"
    DocumentTokenizerMerger(str(folder / "datatrove"), str(folder / "merged"), "all", max_tokens_per_file=80_000).run()
    yield "merged"
    DocumentTokenizer(str(folder / "no-index"), save_index=False, shuffle_documents=False, **options).run(documents)
    yield "no-index"
    MegatronDocumentTokenizer(str(folder / "datatrove-megatron"), **options).run(documents)
    yield "datatrove-megatron"
    tokenizer, prefix = Tokenizer.from_file(str(file)), folder / "megatron/code_text_document"
    prefix.parent.mkdir()
    builder = IndexedDatasetBuilder(f"{prefix}.bin", DType.optimal_dtype(tokenizer.get_vocab_size()))
    for encoding in tokenizer.encode_batch(texts, add_special_tokens=False):
        builder.add_document(torch.tensor([*encoding.ids, tokenizer.token_to_id(end)]), [len(encoding) + 1])
    builder.finalize(f"{prefix}.idx")
    yield "megatron"


def documents_in(ids: np.ndarray, end: int) -> list[list[int]]:
    return [part[:-1].tolist() for part in np.split(ids, np.flatnonzero(ids == end) + 1)[:-1]]


def check_formats(folder: Path, texts: list[str], name: str, end: str) -> None:
    vocabulary, cache = pretrained(DataConfig(tokenizer=name), folder / "cache"), folder / "cache"
    (file := folder / "tokenizer.json").write_text(vocabulary.content)
    encodings = Tokenizer.from_file(str(file)).encode_batch(texts, add_special_tokens=False)
    for writer in write_all(folder, texts, file, end):
        layouts = [read_layout(path, None) for path in (folder / writer).iterdir() if path.suffix in (".bin", ".ds")]
        read = [each for one in layouts for each in documents_in(one.read(0, one.tokens), vocabulary.end_token)]
        assert sorted(read) == sorted(encoding.ids for encoding in encodings), writer
        config = DataConfig(tokens=(str(folder / writer),), tokenizer=name)
        [manifest] = make_manifests([config], cache)
        prepare(manifest, config, cache, 100_000, seq_len=100)
        Batches(manifest, cache, seq_len=100, seed=0).read(0, 1000)
        print(f"{name}, {writer}: {len(layouts)} files of {np.dtype(layouts[0].dtype)} give every document back")


def check_tokenizers(cache: Path, texts: list[str]) -> None:
    names = [*WRITTEN_WITH, *OTHERS]
    tokenizers = [Tokenizer.from_str(pretrained(DataConfig(tokenizer=name), cache).content) for name in names]
    print("The share of ids that change, by the tokenizer that made them (rows) and the one that reads them:")
    for name, maker in zip(names, tokenizers, strict=True):
        samples = [np.array(each.ids[-600:-88]) for each in maker.encode_batch(texts) if len(each) > 600]
        largest = max(map(np.max, samples))
        shares = (
            f"{changed_share(one, samples):7.1%}" if largest < one.get_vocab_size() else " beyond" for one in tokenizers
        )
        print(f"{name:40}", *shares)


def main() -> None:
    texts = [installed.read_source(path).decode() for path in sorted(installed.source_files("stdlib"))[::12]]
    texts = [text for text in texts if text.strip() and "</s>" not in text]
    for name, end in WRITTEN_WITH.items():
        with tempfile.TemporaryDirectory() as folder:
            check_formats(Path(folder), texts, name, end)
    with tempfile.TemporaryDirectory() as folder:
        check_tokenizers(Path(folder), texts)


if __name__ == "__main__":
    main()
