"""Overlap is measured here as people do it: the share of the scored text's 64-byte windows that are trained on."""

import json
import random
import textwrap
import unicodedata

import pytest
from hypothesis import given, strategies as st

import isoflop
from isoflop.data import pipeline
from isoflop.data.decontamination import LeakFilter
from isoflop.data.manifest import survey
from isoflop.data.overlap import measure_overlap
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare
from isoflop.data.sharing import share
from isoflop.data.shingles import DistinctCounter
from isoflop.data.store import held_out_path, tokenizer_path
from isoflop.errors import UserError
from isoflop.planning.tokens import fresh_tokens

EVERYTHING = 10**7
PHRASE = "Once upon a time, there was a little girl named Lily. She loved to play."


def windows(documents):
    return [text[first : first + 64] for text in map(str.encode, documents) for first in range(len(text) - 63)]


def shuffled(documents):
    return random.Random(0).sample(documents, len(documents))


@pytest.fixture
def documents(texts):
    return [textwrap.fill(text, 70) for text in texts(250, letters="abcdeéfgh", words=100)]


@pytest.fixture
def overlap(prepared, stored, cache):
    """For each held-out set, and the training text."""

    def measure(data):
        manifest = prepared(data, EVERYTHING)
        trained = stored(cache / "tokens" / manifest.sources[0].store)
        seen = set(windows(trained))
        scored = [windows(stored(held_out_path(manifest, cache, name))) for name in manifest.held_out]
        return [sum(window in seen for window in each) / len(each) for each in scored], "".join(trained)

    return measure


COPIES = {
    "one text file": lambda texts: {"all.txt": "\n\n".join(shuffled(texts * 3))},
    "one document many times": lambda texts: {"all.txt": "\n\n".join(shuffled(texts + texts[:1] * 100))},
    "a folder beside its all.txt": lambda texts: {**dict(enumerate(texts)), "all.txt": "\n".join(texts)},
    "first lines": lambda texts: {index: f"Copy {index}\n{text}" for index, text in enumerate(texts * 3)},
}


@pytest.mark.parametrize("kind", COPIES)
def test_no_copy_of_held_out_text_is_trained_on(kind, documents, config, overlap, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    for name, text in COPIES[kind](documents).items():
        (folder / str(name)).write_text(text)
    [leaked], trained = overlap(config(files=folder, max_epochs=1000))
    assert leaked < 0.005
    assert sum(text[100:200] in trained for text in documents) > 0.85 * len(documents)


CLEANINGS = {
    "line ends": lambda text: text.replace("\n", "\r\n"),
    "wrapping": lambda text: textwrap.fill(text, 200),
    "trimming": lambda text: text.partition("\n")[2].rpartition("\n")[0],
    "case and accents": lambda text: unicodedata.normalize("NFD", text.replace("a", "A")).replace(" b", " “b"),
}


@pytest.mark.parametrize("cleaning", CLEANINGS)
def test_neither_corpus_of_a_multirun_trains_on_what_judges_both(cleaning, documents, config, jsonl, overlap):
    files = jsonl("raw.jsonl", documents), jsonl("cleaned.jsonl", map(CLEANINGS[cleaning], documents))
    kept = []
    for data in share([config(files=path, max_epochs=1000) for path in files]):
        leaked, trained = overlap(data)
        assert leaked == [0, 0]
        kept.append(len(trained) / len(documents))
    assert kept[0] == pytest.approx(0.93 * len(documents[0]), rel=0.1)


@given(st.integers(0, 99), st.integers(47, 200), st.integers(40, 60), st.sampled_from(["ab1", "яжΩ", "三山水é"]))
def test_any_shared_run_of_47_letters_is_cut_out_and_no_more(first, length, before, alphabet):
    rng = random.Random(0)
    held = "".join(rng.choices(alphabet, k=300))
    copied = "".join(letter.upper() + rng.choice(["", "", " ", "\r\n", "’"]) for letter in held[first:][:length])
    trained = ["x" * before + copied + "y" * 40, "z" * 99]
    assert LeakFilter([held.encode()])([text.encode() for text in trained]) == [b"x" * before + b"y" * 40, b"z" * 99]


def test_short_documents_are_matched_whole():
    assert LeakFilter([b"Yes, it is."])([b"yes it is\r\n", b"Yes, it is not."]) == [b"Yes, it is not."]


def test_a_common_phrase_stays_and_a_licence_goes_without_its_documents(texts):
    [licence] = texts(1, "XYZ", 99)
    held, trained = texts(50, tag="h"), [text.encode() for text in texts(500, tag="t")]
    for start, left in ((PHRASE.encode(), PHRASE.encode()), (licence.encode(), b"")):
        cleaned = LeakFilter(start + text.encode() for text in held)([start + text for text in trained])
        assert [text.replace(b"<", b"") for text in cleaned] == [left + text[1:] for text in trained]


@pytest.mark.parametrize("tokenizer", [{}, {"tokenizer": "bpe", "vocab_size": 400}])
def test_the_overlap_that_is_reported_is_the_real_one(tokenizer, texts, config, jsonl, prepared, cache, monkeypatch):
    secret = texts(100, tag="s")
    held = {"secret": {"files": jsonl("s.jsonl", secret), "bytes": 1e6}}
    data = config(files=jsonl("a.jsonl", texts(900) + secret[:50]), held_out=held, max_epochs=1000, **tokenizer)
    assert measure_overlap(prepared(data, EVERYTHING), cache, EVERYTHING, 32).shares() == {"secret": 0}
    monkeypatch.setattr(pipeline, "LeakFilter", lambda held: list)
    manifest, cache = prepared(data, EVERYTHING, cache_dir=cache / "leaky"), cache / "leaky"
    early, whole = (measure_overlap(manifest, cache, tokens, 32) for tokens in (99, EVERYTHING))
    expected = len(windows(secret[:50])) / sum(map(len, secret))
    assert 0 < early.shares()["secret"] < whole.shares()["secret"] == pytest.approx(expected, abs=0.02)
    assert measure_overlap(manifest, cache, EVERYTHING, 32, known=early) == whole


@given(st.integers(1, 6), st.sampled_from([5, 40, 400]))
def test_copies_count_once(texts, copies, words):
    counter, documents = DistinctCounter(), texts(4000 // words, words=words)
    for text in shuffled(documents * copies):
        counter.add([text.encode()])
    assert counter.distinct_share() == pytest.approx(1 / copies)


def test_copies_count_once_beyond_the_size_of_the_sketch():
    counter, rng = DistinctCounter(), random.Random(0)
    for text in [rng.randbytes(20_000).hex().encode() for _ in range(100)] * 2:
        counter.add([text])
    assert counter.distinct_share() == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize("name", ["five.jsonl", "five.txt"])
def test_epochs_count_distinct_text(name, texts, config, jsonl, cache, tmp_path):
    distinct = sum(len(text) + 1 for text in texts(1200))
    path = jsonl(name, copies := texts(1200) * 5)
    if name == "five.txt":
        (tmp_path / name).write_text("\n".join(copies))
    data = config(files=path)
    assert fresh_tokens(survey(data, cache)) == pytest.approx(distinct, rel=0.06)  # up to 5% is held out
    [manifest] = make_manifests([data], cache)
    assert fresh_tokens(manifest) == pytest.approx(distinct, rel=0.06)  # up to 5% is held out
    with pytest.raises(UserError, match=r"repeats, 80% of it, are left out \(data.max_epochs is 1\)"):
        prepare(manifest, data, cache, 1.2 * distinct, seq_len=32)
    prepare(manifest, config(files=path, max_epochs=1.3), cache, 1.2 * distinct, seq_len=32)
    plan = isoflop.plan([f"data.files={path}", "data.held_out_bytes=4000", "data.max_epochs=99", f"cache_dir={cache}"])
    assert plan.epochs["local"] == pytest.approx(max(run.tokens for run in plan.runs) / distinct, rel=0.06)


def test_the_whole_document_behind_an_excerpt_is_kept_out_of_training(texts, config, jsonl, prepared, stored, cache):
    documents = texts(400, words=200)
    manifest = prepared(config(files=jsonl("a.jsonl", documents), max_epochs=1000), EVERYTHING)
    excerpts = stored(held_out_path(manifest, cache, "local"))
    trained = "".join(stored(cache / "tokens" / manifest.sources[0].store))
    held = [text for text in documents if any(excerpt in text for excerpt in excerpts)]
    assert len(held) == len(excerpts) and max(map(len, excerpts)) < 500
    assert not any(text[:80] in trained or text[-80:] in trained for text in held)


def test_the_tokenizer_learns_nothing_from_held_out_text(texts, config, jsonl, cache):
    secret = texts(100, letters="XYZ", tag="s")
    held = {"secret": {"files": jsonl("s.jsonl", secret), "bytes": 1e6}}
    data = config(files=jsonl("a.jsonl", texts(100) + secret), held_out=held, tokenizer="bpe", vocab_size=400)
    [manifest] = make_manifests([data], cache)
    vocabulary = json.loads(tokenizer_path(manifest, cache).read_bytes())["model"]["vocab"]
    assert {token for token in vocabulary if set(token) & set("XYZ")} == set("XYZ")


@pytest.mark.parametrize(("rest", "kept"), [(39, []), (40, [b"x" * 40])])
def test_what_is_left_of_a_document_needs_40_letters(texts, rest, kept):
    held = texts(1)[0].encode().lstrip(b"<")
    assert LeakFilter([held])([b"x" * rest + held]) == kept


@pytest.mark.parametrize(("copies", "stays"), [(3, False), (4, True)])
def test_a_phrase_is_common_from_four_copies(texts, copies, stays):
    held = [(PHRASE + text).encode() for text in texts(copies, tag="h")]
    trained = ("x" * 50 + PHRASE + "y" * 50).encode()
    assert (LeakFilter(held)([trained]) == [trained]) == stays


def test_a_common_phrase_does_not_shelter_the_leak_that_follows_it(texts):
    held = [(PHRASE + text).encode() for text in texts(4, tag="h")]
    assert LeakFilter(held)([b"x" * 50 + held[0][:160].rstrip() + b"y" * 50]) == [b"x" * 50 + b"y" * 50]
