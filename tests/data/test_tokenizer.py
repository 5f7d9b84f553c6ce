import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from hypothesis import given, strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from isoflop.data.batches import Batches, held_out
from isoflop.data.manifest import survey
from isoflop.data.store import tokenizer_path
from isoflop.data.tokenizer import END, Encoder, bytes_vocabulary, pretrained, train_bpe
from isoflop.errors import UserError

BYTES = bytes_vocabulary()
BPE = train_bpe([b"the cat sat on the mat"] * 9, 300)


@given(st.text(min_size=1))
def test_the_exported_bytes_tokenizer_gives_the_ids_that_were_trained_on(text):
    ids = Tokenizer.from_str(BYTES.content).encode(text).ids
    assert ids == list(text.encode())
    assert Encoder("bytes", BYTES.content, BYTES.end_token).encode([text.encode()]).tolist() == [256, *ids, 256]


@given(st.text().map(lambda text: f"the {text}{END}"))
def test_a_bpe_loses_nothing_and_no_text_spells_the_end_token(text):
    first, *ids, last = Encoder("bpe", BPE.content, BPE.end_token).encode([text.encode()]).tolist()
    assert first == last == BPE.end_token not in ids
    assert Tokenizer.from_str(BPE.content).decode(ids) == text


def test_a_bpe_is_not_trained_on_held_out_text(config, jsonl, texts, prepared, cache):
    secret = texts(300, letters="XYZ")
    held = {"secret": {"files": jsonl("s.jsonl", secret), "bytes": 1e6}}
    data = config(files=jsonl("a.jsonl", texts(300) + secret), held_out=held, tokenizer="bpe", vocab_size=600)
    manifest = prepared(data, 1000)
    vocab = Tokenizer.from_file(str(tokenizer_path(manifest, cache))).get_vocab()
    assert len(vocab) == manifest.vocab_size == 600 and manifest.bytes_per_token > 2
    assert [token for token in vocab if "X" in token] == ["X"]


def test_a_tokenizer_on_disk_with_more_than_two_bytes_a_token(config, jsonl, prepared, cache, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(70_000)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2)
    (folder := tmp_path / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "w5"}}))
    files = jsonl("a.jsonl", [f"w{index} w69998 w69999" for index in range(10, 500)])
    data = config(files=files, tokenizer=str(folder))
    manifest = prepared(data, 320)
    assert (manifest.vocab_size, manifest.end_token, manifest.tokenizer) == (70_000, 5, "file")
    assert (survey(data, cache).id, survey(data, cache).bytes_per_stored_token) == (manifest.id, 4)
    batch = Batches(manifest, cache, seq_len=32, seed=0).read(0, 10)
    assert np.all(batch[:, 1:][batch[:, :-1] == 69_999] == 5) and batch.max() == 69_999
    assert held_out(manifest, cache, "local", seq_len=32).targets.max() == 69_999
    for keys, message in (
        ({"vocab_size": 8192}, "has 70000 tokens"),
        ({"tokenizer": "./absent"}, "is not a tokenizer"),
    ):
        with pytest.raises(UserError, match=message):
            survey(config(**{"files": files, "tokenizer": str(folder), **keys}), cache)


CODE = [f"def Twice{index}(x):\n    return {{'value': x * {index}}}  # é" for index in range(300)]


@pytest.mark.parametrize(
    ("name", "end", "lossless"),
    [
        ("openai-community/gpt2", "<|endoftext|>", True),
        ("google-t5/t5-small", "</s>", False),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|endoftext|>", True),
    ],
)
def test_a_hub_model_gives_its_own_ids_and_ends_text_not_turns(name, end, lossless, config, jsonl, prepared, cache):
    try:
        own = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json", local_dir=cache / "own"))
    except LocalEntryNotFoundError:
        pytest.skip("the Hub cannot be reached")
    manifest = prepared(config(files=jsonl("a.jsonl", CODE), tokenizer=name), 320)
    assert (manifest.end_token, manifest.lossless) == (own.token_to_id(end), lossless)
    encoder = Encoder(name, tokenizer_path(manifest, cache).read_text(), manifest.end_token)
    for text in (CODE[123], "x =  2024\n    1,000"):
        assert encoder.encode([text.encode()]).tolist()[1:-1] == own.encode(text, add_special_tokens=False).ids
    assert encoder.is_lossless() == lossless == (held_out(manifest, cache, "local", seq_len=32).bytes is not None)


@pytest.mark.parametrize(
    ("normalizer", "lossless"),
    [
        (normalizers.NFC(), True),
        (normalizers.Lowercase(), False),
        (normalizers.Replace("\n", " "), False),
        (normalizers.Replace("    ", " "), False),
        (normalizers.Replace("é", "?"), False),
    ],
)
def test_a_tokenizer_is_lossless_if_it_gives_this_text_back(normalizer, lossless):
    tokenizer = Tokenizer.from_str(BPE.content)
    tokenizer.normalizer, tokenizer.decoder = normalizer, None
    assert Encoder("file", tokenizer.to_str(), 0).is_lossless([text.encode() for text in CODE]) == lossless


@pytest.mark.parametrize(
    ("marker", "end"),
    [("<|im_end|>", END), ("<|eot_id|>", "<|end_of_text|>"), ("<end_of_turn>", "<eos>"), ("<|end|>", END)],
)
def test_a_chat_marker_does_not_end_documents(marker, end, config, tmp_path):
    Tokenizer(models.BPE({"</s>": 0, marker: 1, end: 2}, [])).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": marker}))
    assert pretrained(config(tokenizer=str(tmp_path)), tmp_path).end_token == 2
