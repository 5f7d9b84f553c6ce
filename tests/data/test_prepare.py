import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from isoflop.data.batches import Batches, held_out
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare
from isoflop.data.sharing import share
from isoflop.data.store import DamagedStore, chunk_path, held_out_path, restore_tokenizer, tokenizer_path
from isoflop.errors import UserError

EVERYTHING = 10**7


@pytest.fixture
def data(config, jsonl, texts):
    return config(files=jsonl("a.jsonl", texts(2000)), max_epochs=1000)


def test_every_document_is_either_trained_on_once_or_held_out(data, texts, prepared, stored, cache):
    manifest = prepared(data, EVERYTHING)
    trained, scored = (
        stored(cache / "tokens" / manifest.sources[0].store),
        stored(held_out_path(manifest, cache, "local")),
    )
    removed = set(texts(2000)) - set(trained)
    assert len(trained) + len(removed) == 2000
    assert len(removed) == len(scored) > 10
    assert all(any(excerpt in document for document in removed) for excerpt in scored)
    assert manifest.sources[0].tokens == pytest.approx(sum(len(text) + 1 for text in trained), rel=0.01)


def test_held_out_documents_are_removed_from_every_source(config, jsonl, texts, prepared, stored, cache, tmp_path):
    """Also from where they are repeated, spaced differently, or so large a part of a source that it cuts them."""
    secret = texts(5, letters="XYZ", tag="S") + texts(1, letters="XYZ", words=4000, tag="L")
    sources = {
        "large": {"files": jsonl("a.jsonl", texts(5000) + secret * 3)},
        "small": {"files": jsonl("b.jsonl", texts(100) + [text + "\n" for text in secret])},
    }
    data = config(sources=sources, held_out={"s": {"files": jsonl("s.jsonl", secret), "bytes": 1e6}}, max_epochs=1000)
    manifest = prepared(data, EVERYTHING)
    assert manifest.held_out["s"].bytes == sum(map(len, secret))
    for source, count in zip(manifest.sources, (5000, 100), strict=True):
        assert sorted(stored(cache / "tokens" / source.store)) == sorted(texts(count))


def test_a_held_out_set_is_a_small_part_of_many_documents(config, jsonl, texts, cache):
    documents = texts(400, words=200)
    files = jsonl("a.jsonl", documents)
    small, large = make_manifests([config(files=files), config(files=files, held_out_bytes=8e6)], cache)
    assert small.held_out["local"].documents >= 12 and 3900 < small.held_out["local"].bytes <= 4000
    assert 0.02 < large.held_out["local"].bytes / sum(map(len, documents)) <= 0.05


def test_one_text_file_is_a_corpus(config, texts, prepared, tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(texts(1000)))
    assert prepared(config(files=tmp_path / "book.txt"), 180_000).held_out["local"].bytes > 1000


def test_a_corpus_of_one_document_is_refused(config, jsonl, cache):
    with pytest.raises(UserError, match="Nothing of the corpus local is left"):
        make_manifests([config(files=jsonl("a.jsonl", ["the same"] * 99))], cache)


def test_preparing_more_changes_nothing_and_equals_preparing_it_at_once(data, prepared, snapshot, cache, tmp_path):
    manifest = prepared(data, 50_000)
    early, batch = snapshot(cache / "tokens"), Batches(manifest, cache, seq_len=32, seed=0).read(0, 1562)
    assert len(early) == 2
    assert prepared(data, 300_000) == prepared(data, 300_000, cache_dir=tmp_path / "other") == manifest
    assert early.items() < snapshot(cache / "tokens").items()
    assert snapshot(cache / "tokens") == snapshot(tmp_path / "other" / "tokens")
    assert np.array_equal(batch, Batches(manifest, cache, seq_len=32, seed=0).read(0, 1562))


def test_a_plan_may_use_the_last_token_and_no_more(config, data, prepared, cache):
    manifest = prepared(data, EVERYTHING)
    has = sum(((path.stat().st_size - 24) // 2 - 1) // 32 * 32 for path in (cache / "tokens").rglob("*.bin"))
    for epochs in (1, 2):
        prepare(manifest, config(files=data.files, max_epochs=epochs), cache, epochs * has, seq_len=32)
        for tokens in (epochs * has + 1, 1e15):
            with pytest.raises(UserError, match=r"tokens of local, which has .*data\.max_epochs"):
                prepare(manifest, config(files=data.files, max_epochs=epochs), cache, tokens, seq_len=32)
    with pytest.raises(UserError, match="fewer unique tokens"):
        prepare(manifest, data, cache, EVERYTHING, seq_len=32, unique_tokens=has + 32)


def test_too_little_disk_is_refused_before_tokenizing(data, cache, monkeypatch):
    [manifest] = make_manifests([data], cache)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1e12, free=100_000))
    with pytest.raises(UserError, match="set cache_dir to a larger disk"):
        prepare(manifest, data, cache, 200_000, seq_len=32)
    assert not (cache / "tokens").exists()


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "token": lambda path: flip(path, -99),
    "length": lambda path: flip(path, 16),
    "last": lambda path: flip(path, 20),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "empty": lambda path: path.write_bytes(b""),
    "gone": Path.unlink,
    "misplaced": lambda path: shutil.copy(next(path.parents[2].glob("tokens/*/000000.bin")), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_is_named_and_then_rebuilt(damage, data, prepared, snapshot, cache):
    manifest = prepared(data, 150_000)
    before = snapshot(cache)
    DAMAGE[damage](chunk_path(manifest.sources[0], cache, 1))
    DAMAGE[damage](held_out_path(manifest, cache, "local"))
    with pytest.raises(DamagedStore, match=r"000001\.bin"):
        Batches(manifest, cache, seq_len=32, seed=0).read(0, 4000)
    with pytest.raises(DamagedStore):
        held_out(manifest, cache, "local", seq_len=32)
    prepare(manifest, data, cache, 150_000, seq_len=32)
    assert snapshot(cache) == before


def test_a_cache_that_is_damaged_throughout_gives_the_same_tokens(config, data, prepared, snapshot, cache):
    data = config(files=data.files, tokenizer="bpe", vocab_size=400)
    manifest, before = prepared(data, 50_000), snapshot(cache / "tokens")
    for again in (lambda: prepare(manifest, data, cache, 50_000, seq_len=32), lambda: prepared(data, 50_000)):
        for name, content in snapshot(cache).items():
            (cache / name).write_bytes(content[: len(content) // 2])
        again()
        assert snapshot(cache / "tokens") == before


def test_a_moved_study_rebuilds_identical_stores(config, data, prepared, snapshot, cache, tmp_path):
    manifest = prepared(config(files=data.files, tokenizer="bpe", vocab_size=400), 50_000)
    moved, elsewhere = shutil.move(data.files[0], tmp_path / "moved.jsonl"), tmp_path / "elsewhere"
    with pytest.raises(UserError, match="not the tokenizer"):
        restore_tokenizer(manifest, elsewhere, moved)
    restore_tokenizer(manifest, elsewhere, tokenizer_path(manifest, cache))
    prepare(manifest, config(files=moved, tokenizer="bpe", vocab_size=400), elsewhere, 50_000, seq_len=32)
    for folder in ("tokens", "held_out"):
        assert snapshot(elsewhere / folder) == snapshot(cache / folder)


def test_the_corpus_is_needed_only_for_new_tokens_and_must_be_the_same(data, prepared, jsonl, texts, cache):
    manifest = prepared(data, 50_000)
    jsonl("a.jsonl", texts(2001))
    shutil.rmtree(cache / "text")
    prepare(manifest, data, cache, 50_000, seq_len=32)
    with pytest.raises(UserError, match="not the one that this study was made from"):
        prepare(manifest, data, cache, 350_000, seq_len=32)


def test_concurrent_preparers_leave_what_one_would(config, data, prepared, snapshot, cache, tmp_path):
    data = config(files=data.files, tokenizer="bpe", vocab_size=400)
    with ThreadPoolExecutor(4) as pool:
        manifests = list(pool.map(lambda tokens: prepared(data, tokens), [120_000, 30_000, 120_000, 70_000]))
    assert manifests == [prepared(data, 120_000, cache_dir=tmp_path / "alone")] * 4
    assert snapshot(cache / "tokens") == snapshot(tmp_path / "alone" / "tokens")
    assert not list(cache.rglob("*.partial"))


def test_a_multirun_shares_one_tokenizer_and_all_held_out_sets(config, jsonl, texts, prepared, stored, cache):
    a, b = texts(800), texts(800, letters="XYZ")
    files = jsonl("a.jsonl", a), jsonl("b.jsonl", b + a)
    learnt = [config(files=files[0], tokenizer="bpe", vocab_size=500), config(files=files[1])]
    first, second = make_manifests(share(learnt), cache)
    assert first.tokenizer_id == second.tokenizer_id and first.id != second.id
    assert list(first.held_out.items()) == list(second.held_out.items())
    assert list(first.held_out) == ["local", "local-2"]
    assert '"XY"' in tokenizer_path(first, cache).read_text()

    for data in share([config(files=path, max_epochs=1000) for path in files]):
        manifest = prepared(data, EVERYTHING)
        trained = "".join(stored(cache / "tokens" / manifest.sources[0].store))
        for name in ("local", "local-2"):
            assert not any(excerpt in trained for excerpt in stored(held_out_path(manifest, cache, name)))


def test_a_multirun_over_tokenizers_keeps_them_and_scores_the_same_text(config, data, cache):
    configs = [config(files=data.files), config(files=data.files, tokenizer="bpe", vocab_size=400)]
    manifests = make_manifests(share(configs), cache)
    assert manifests == make_manifests(configs, cache)
    assert [manifest.vocab_size for manifest in manifests] == [257, 400]
    assert manifests[0].held_out == manifests[1].held_out
