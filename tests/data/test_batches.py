import hashlib
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from isoflop.data.batches import Batches, held_out
from isoflop.data.prepare import prepare
from isoflop.data.store import held_out_path


def rows(batch):
    return [row.tobytes() for row in batch]


def capitals(batch):
    """The share of letters that are X, Y or Z."""
    upper, lower = np.isin(batch, list(b"XYZ")).sum(), np.isin(batch, list(b"abcdefgh")).sum()
    return upper / (upper + lower)


@pytest.fixture
def data(config, jsonl, texts):
    return config(files=jsonl("a.jsonl", texts(1000)), max_epochs=100)


@pytest.fixture
def mix(config, jsonl, texts):
    """The documents of one source are twenty times as long as the other's."""
    long = {"files": jsonl("b.jsonl", texts(100, letters="XYZ", words=800)), "weight": 3}
    return config(sources={"short": {"files": jsonl("a.jsonl", texts(1000))}, "long": long}, max_epochs=100)


def test_any_stretch_can_be_read_alone(mix, prepared, cache):
    manifest = prepared(mix, 32 * 40_000)
    whole = Batches(manifest, cache, seq_len=32, seed=1).read(0, 40_000)

    @settings(suppress_health_check=[HealthCheck.nested_given])
    @given(st.integers(0, 37_000), st.integers(0, 3000))
    def check(first, count):
        assert np.array_equal(Batches(manifest, cache, seq_len=32, seed=1).read(first, count), whole[first:][:count])

    check()


def test_an_epoch_is_every_window_once_and_each_has_its_own_order(data, prepared, cache):
    manifest = prepared(data, 10**6)
    chunks = [np.fromfile(path, "<u2", offset=24).astype(np.int64) for path in (cache / "tokens").rglob("*.bin")]
    windows = sorted(chunk[start : start + 33].tobytes() for chunk in chunks for start in range(0, len(chunk) - 32, 32))
    epochs = [
        rows(Batches(manifest, cache, seq_len=32, seed=seed).read(epoch * len(windows), len(windows)))
        for seed in (0, 1)
        for epoch in range(3)
    ]
    assert all(sorted(epoch) == windows for epoch in epochs)
    assert len({tuple(epoch[:20]) for epoch in epochs}) == 6


def test_unique_tokens_are_repeated_and_nothing_more_is_prepared(data, prepared, cache):
    manifest = prepared(data, 10**6, unique_tokens=48_000)
    assert len(list((cache / "tokens").rglob("*.bin"))) == 2
    first, second, third = map(
        rows, np.split(Batches(manifest, cache, seq_len=32, seed=0, unique_tokens=48_000).read(0, 4500), 3)
    )
    assert first == rows(Batches(manifest, cache, seq_len=32, seed=0).read(0, 1500))
    assert len(set(first)) == 1500 and set(first) == set(second) == set(third)
    assert first != second != third


def test_a_mix_repeats_its_unique_tokens_evenly(mix, prepared, cache):
    manifest = prepared(mix, 10**6, unique_tokens=32_000)
    counts = Counter(rows(Batches(manifest, cache, seq_len=32, seed=0, unique_tokens=32_000).read(0, 4000)))
    assert Counter(counts.values()) == {4: 1000}


def test_weights_count_tokens_in_every_batch_and_in_the_held_out_set(mix, prepared, cache):
    manifest = prepared(mix, 100_000)
    batches = Batches(manifest, cache, seq_len=32, seed=0)
    assert {np.isin(batches.read(first, 8), list(b"XYZ")).any(axis=1).sum() for first in range(0, 3000, 7)} == {6}
    assert capitals(held_out(manifest, cache, "local", seq_len=32).targets) == pytest.approx(0.75, abs=0.03)


def test_on_a_corpus_sorted_by_topic_a_short_run_sees_the_mix_of_a_long_one(config, jsonl, texts, prepared, cache):
    files = [
        jsonl("a.jsonl", texts(4000, words=10) + texts(1000, "XYZ", 10)),
        jsonl("b.jsonl", texts(3000, "XYZ", 10, "e")),
    ]
    data = config(files=files)
    manifest = prepared(data, 16_000)
    short = Batches(manifest, cache, seq_len=32, seed=0).read(0, 500)
    prepare(manifest, data, cache, 400_000, seq_len=32)
    assert capitals(Batches(manifest, cache, seq_len=32, seed=0).read(0, 12_500)) == pytest.approx(0.5, abs=0.02)
    assert capitals(short) == pytest.approx(0.5, abs=0.06)


def test_copies_of_a_document_are_spread_out(config, jsonl, texts, prepared, stored, cache):
    manifest = prepared(config(files=jsonl("a.jsonl", texts(400) * 10)), 1000)
    first = stored(cache / "tokens" / manifest.sources[0].store)
    assert len(set(first)) > 0.7 * len(first)


@pytest.mark.parametrize("seq_len", [1, 7, 64, 100_000])
def test_each_held_out_token_is_scored_exactly_once(seq_len, config, jsonl, texts, prepared, stored, cache):
    manifest = prepared(config(files=jsonl("a.jsonl", texts(500, letters="aé三", words=80))), 1000)
    excerpts = [text.encode() for text in stored(held_out_path(manifest, cache, "local"))]
    tokens = [256, *(token for text in excerpts for token in (*text, 256))]
    held = held_out(manifest, cache, "local", seq_len=seq_len)
    scored = held.targets != -100
    pairs = zip(held.windows[:, :-1][scored], held.targets[scored], strict=True)
    assert Counter(pairs) == Counter(itertools.pairwise(tokens))
    assert held.bytes == sum(map(len, excerpts)) and held.windows.min() >= 0


def test_later_epochs_take_the_chunks_in_another_order(data, prepared, cache):
    manifest = prepared(data, 10**6)
    windows = sum((path.stat().st_size // 2 - 13) // 32 for path in (cache / "tokens").rglob("*.bin"))
    batches = Batches(manifest, cache, seq_len=32, seed=0)
    first_quarter = set(rows(batches.read(0, windows // 4)))
    assert not all(rows(batches.read(epoch * windows, 1))[0] in first_quarter for epoch in range(1, 6))


def test_the_start_of_a_held_out_set_has_the_mix_of_the_whole(mix, prepared, cache):
    """The validation curve is measured on that start alone."""
    targets = held_out(prepared(mix, 1000), cache, "local", seq_len=8).targets
    assert capitals(targets[: len(targets) // 4]) == pytest.approx(capitals(targets), abs=0.1)


def test_the_order_of_the_stream_is_that_of_the_released_format(mix, prepared, cache):
    """A stored study resumes by position, so any change to this digest needs a new `manifest.FORMAT`."""
    stream = Batches(prepared(mix, 10**6), cache, seq_len=32, seed=1).read(0, 30_000)
    assert hashlib.sha256(stream.astype("<u2").tobytes()).hexdigest()[:16] == "aa4bdde8b9785190"
