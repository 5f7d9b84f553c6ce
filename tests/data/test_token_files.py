"""Token files that are read in place. The formats are written here from their descriptions, without the product."""

import json
import os
import random
import re
import shutil
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import isoflop
from isoflop.data.batches import IGNORED, Batches, held_out
from isoflop.data.manifest import survey
from isoflop.data.overlap import measure_overlap, record_overlap
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare
from isoflop.data.sharing import share
from isoflop.data.store import chunk_path, read_header, read_tokens
from isoflop.data.token_files import corpus, listing
from isoflop.data.token_files.formats import read_layout
from isoflop.data.tokenizer import train_bpe
from isoflop.errors import UserError
from isoflop.study.folder import Study

END = 0
ALL = 10**6
"""Enough tokens to prepare all of a test's corpus, in a config that allows repeats."""


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_TOKENS", 512)
    monkeypatch.setattr(corpus, "CHUNK_BLOCKS", 16)
    monkeypatch.setattr(corpus, "PASSAGE_TOKENS", 256)
    monkeypatch.setattr(listing, "SAMPLE_TOKENS", 16)
    listing.say_once.cache_clear()


@pytest.fixture(scope="module")
def made_by(texts, tmp_path_factory):
    sample = [text.encode() for text in texts(300) + texts(300, "stuvwxyz")]
    tokenizer = Tokenizer.from_str(train_bpe(sample, 600).content)
    tokenizer.add_special_tokens(["<start>"])
    tokenizer.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return str(path)


@pytest.fixture(scope="module")
def tokenizer(made_by):
    return Tokenizer.from_file(made_by)


@pytest.fixture(scope="module")
def encode(tokenizer):
    return lambda documents, before=(END,): np.array(
        [token for each in tokenizer.encode_batch(documents) for token in (*before, *each.ids)]
    )


@pytest.fixture
def tokens(config, made_by):
    return lambda path=None, **keys: config(**{"tokens": path, "tokenizer": made_by, "max_epochs": 1000} | keys)


def write(path, ids, form="bare", dtype="<u2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    ids, header = np.asarray(ids).astype(dtype), b""
    ends = np.append(np.flatnonzero(ids == END)[1:], len(ids))
    if form == "npy":
        np.save(path, ids)
        return path
    if form == "llm.c":
        header = struct.pack("<3i", *{2: (20240520, 1), 4: (20240801, 7)}[ids.itemsize], len(ids)).ljust(1024, b"\0")
    if form == "megatron":
        lengths = np.diff(ends, prepend=0)
        index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, {2: 8, 4: 4}[ids.itemsize], len(ends), len(ends) + 1)
        parts = lengths.astype("<i4"), (ends - lengths) * ids.itemsize, np.arange(len(ends) + 1)
        path.with_suffix(".idx").write_bytes(index + b"".join(part.tobytes() for part in parts))
    if form == "datatrove":
        Path(f"{path}.index").write_bytes(ends.astype("<u8").tobytes())
        Path(f"{path}.metadata").write_text(f"some/tokenizer|{ids.itemsize}\n{len(ids)}\n1 kT")
    path.write_bytes(header + ids.tobytes())
    return path


def trained(manifest, cache, source=0):
    """All that a source's prepared chunks hold."""
    paths = sorted(chunk_path(manifest.sources[source], cache, 0).parent.glob("0*"))
    return np.concatenate([read_tokens(read_header(path), manifest.bytes_per_stored_token) for path in paths])


def scored(manifest, cache, name="local"):
    [targets] = held_out(manifest, cache, name, seq_len=ALL).targets
    return targets[targets != IGNORED]


def split(ids, end=END):
    parts = (part[part != end].tolist() for part in np.split(ids, np.flatnonzero(ids == end)))
    return [tuple(part) for part in parts if part]


def change(path, place, token):
    with path.open("r+b") as file:
        file.seek(2 * place)
        file.write(struct.pack("<H", token))


FORMS = [
    ("a.bin", "bare", "<u4"),
    ("a.bin", "bare", "<i8"),
    ("a.npy", "bare", "<u2"),
    ("a.npy", "npy", "<i4"),
    ("a.npy", "npy", ">u2"),
    ("a.bin", "llm.c", "<u2"),
    ("a.bin", "llm.c", "<u4"),
    ("a_text_document.bin", "megatron", "<u2"),
    ("a.b.bin", "megatron", "<i4"),
    ("a.ds", "datatrove", "<u2"),
    ("a.ds", "datatrove", "<u4"),
]


@pytest.mark.parametrize(("name", "form", "dtype"), FORMS)
def test_every_format_gives_the_same_study(name, form, dtype, texts, encode, tokens, prepared, tmp_path):
    ids, found = encode(texts(150)), []
    write(tmp_path / "plain/train.bin", ids)
    path = write(tmp_path / "other" / name, ids, form, dtype)
    (path.parent / "meta.pkl").write_text("not tokens")
    for place in ("plain", "other"):
        manifest = prepared(tokens(tmp_path / place), 6400, cache_dir=(cache := tmp_path / f"cache-{place}"))
        found.append((manifest, Batches(manifest, cache, seq_len=32, seed=0).read(0, 200).tolist()))
    assert found[0] == found[1]
    prefixes = [path.with_suffix(""), path.with_suffix(".idx")] * (form == "megatron")
    assert {survey(tokens(each), cache).id for each in (path, path.parent / "*", *prefixes)} == {manifest.id}
    os.truncate(path, path.stat().st_size - (1 if form == "bare" else 8))
    with pytest.raises(UserError, match=rf"{name} is truncated"):
        survey(tokens(path), cache)


@pytest.mark.parametrize("seed", range(6))
def test_each_document_is_trained_on_once_or_held_out(
    seed, texts, encode, tokens, prepared, cache, tmp_path, monkeypatch
):
    rng = random.Random(seed)
    monkeypatch.setattr(corpus, "CHUNK_BLOCKS", rng.choice([3, 16, 256]))
    documents = [" ".join(text.split()[: rng.randint(3, 40)]) for text in texts(rng.randint(400, 900), tag=f"s{seed}")]
    cuts = [0, *sorted(rng.sample(range(1, len(documents)), rng.randint(0, 30))), len(documents)]
    for number in range(len(cuts) - 1):
        write(tmp_path / f"shards/{number}.bin", encode(documents[cuts[number] : cuts[number + 1]]))
    manifest = prepared(tokens(tmp_path / "shards", held_out_bytes=20_000), ALL)
    held = split(scored(manifest, cache))
    assert len(held) > 5
    assert sorted(split(trained(manifest, cache)) + held) == sorted(split(encode(documents)))


@pytest.mark.parametrize("seed", range(3))
def test_every_prefix_has_the_mix_of_shards_that_are_sorted_by_domain(
    seed, texts, encode, tokens, prepared, tokenizer, cache, tmp_path, monkeypatch
):
    monkeypatch.setattr(corpus, "CHUNK_BLOCKS", 48)
    first, second = encode(texts(2100, tag=f"a{seed}")), encode(texts(900, "stuvwxyz"))
    for number, shard in enumerate(np.array_split(np.concatenate([first, second]), [1, 8, 13][seed])):
        write(tmp_path / f"shards/{number}.bin", shard)
    manifest = prepared(tokens(tmp_path / "shards"), 200_000)
    stream = Batches(manifest, cache, seq_len=32, seed=seed).read(0, 6000)
    is_second = np.isin(stream, np.setdiff1d(second, first)).mean(axis=1) > 0.4
    for count in (400, 700, 1500, 6000):
        assert is_second[:count].mean() == pytest.approx(len(second) / (len(first) + len(second)), abs=0.07)


def test_batches_do_not_depend_on_what_was_prepared_or_where_the_files_are(
    texts, encode, tokens, prepared, cache, tmp_path
):
    for number in range(3):
        write(tmp_path / f"here/{number}.bin", encode(texts(150, tag=f"f{number}")))
    manifest = prepared(tokens(tmp_path / "here"), 3200)
    early = Batches(manifest, cache, seq_len=32, seed=1).read(0, 100)
    for number in range(3):
        write(tmp_path / f"there/{9 - number}.npy", np.fromfile(tmp_path / f"here/{number}.bin", "<u2"), "npy", "<i4")
    shutil.rmtree(tmp_path / "here")
    with pytest.raises(UserError, match=r"cannot be read.*If they have moved"):
        Batches(manifest, cache, seq_len=32, seed=1).read(0, 1)
    streams = []
    for folder in (cache, tmp_path / "new cache"):
        prepare(manifest, tokens(tmp_path / "there"), folder, ALL, seq_len=32)
        streams.append(Batches(manifest, folder, seq_len=32, seed=1).read(0, 3000))
    assert (streams[0] == streams[1]).all() and (streams[0][:100] == early).all()
    assert (Batches(manifest, cache, seq_len=32, seed=1).read(1234, 500) == streams[0][1234:1734]).all()
    repeated = Batches(manifest, cache, seq_len=32, seed=1, unique_tokens=320 * 32).read(0, 960)
    assert set(Counter(map(bytes, repeated)).values()) == {3}


def test_copies_of_held_out_text_are_cut_out_as_they_are_from_text(
    texts, encode, tokens, tokenizer, jsonl, prepared, cache, tmp_path
):
    clean, secret = texts(300), texts(30, "stuvwxyz")
    disguises = [
        str,
        str.upper,
        lambda text: text.replace(" ", ",\n"),
        lambda text: f"{clean.pop()} {text} {clean.pop()}",
    ]
    copies = [disguise(text) for text in secret for disguise in disguises]
    path = write(tmp_path / "train.bin", encode(clean + copies))
    for held in ({"files": jsonl("val.jsonl", secret)}, {"tokens": write(tmp_path / "val.bin", encode(secret))}):
        manifest = prepared(tokens(path, held_out={"val": held}, held_out_bytes=ALL), ALL)
        left = tokenizer.decode(trained(manifest, cache).tolist())
        assert not re.search("[s-z]", left, re.IGNORECASE) and all(text in left for text in clean)
        assert left.count("<d") >= 290  # the text on each side of a copy stays
        assert measure_overlap(manifest, cache, ALL, 32).shares() == {"val": 0}
        assert sorted(split(scored(manifest, cache, "val"))) == sorted(split(encode(secret)))
        assert held_out(manifest, cache, "val", seq_len=32).bytes == sum(map(len, secret))


def test_text_without_letters_is_held_out_by_position_and_the_audit_reports_its_copies(
    texts, encode, tokens, prepared, cache, tmp_path
):
    documents = [re.sub(r"\w", "", text) for text in texts(300, "!#$%&()*+")]
    once, twice = (
        prepared(tokens(write(tmp_path / f"{copies}.bin", encode(documents * copies))), ALL) for copies in (1, 2)
    )
    assert not set(split(scored(once, cache))) & set(split(trained(once, cache)))
    assert measure_overlap(once, cache, ALL, 32).shares()["local"] == 0
    assert measure_overlap(twice, cache, ALL, 32).shares()["local"] > 0.5


def test_validation_shards_are_never_trained_on(texts, encode, tokens, prepared, cache, tmp_path, capsys):
    train = write(tmp_path / "test/web/web_train_1.bin", encode(texts(300)))
    val = write(tmp_path / "test/web/web_val_0.bin", encode(texts(100, "stuvwxyz")))
    alone = survey(tokens(train), cache).id
    assert survey(tokens(train.parent), cache).id == survey(tokens(train.parent / "*.bin"), cache).id == alone
    assert capsys.readouterr().err.count("Not training on the validation files") == 1
    assert survey(tokens([train, val]), cache).id != alone
    last = val.rename(val.with_name("web_2.bin"))
    manifest = prepared(tokens(train.parent, held_out={"val": {"tokens": last}}), ALL)
    assert sorted(split(trained(manifest, cache))) == sorted(split(encode(texts(300))))
    with pytest.raises(UserError, match="none is left to train on"):
        survey(tokens(train, held_out={"val": {"tokens": train.parent}}), cache)


def test_a_mix_with_text_holds_out_from_both_and_packs_as_the_files_do(
    texts, encode, tokens, tokenizer, jsonl, prepared, cache, tmp_path
):
    start, shared = tokenizer.token_to_id("<start>"), texts(300)
    sources = {
        "shards": {"tokens": write(tmp_path / "a.bin", encode(shared, before=[start])), "weight": 3},
        "text": {"files": jsonl("a.jsonl", shared + texts(300, "stuvwxyz"))},
    }
    manifest = prepared(tokens(sources=sources, held_out_bytes=20_000), ALL)
    held = set(split(scored(manifest, cache), start))
    assert manifest.end_token == start and len(held) > 10
    for source in range(2):
        documents = set(split(trained(manifest, cache, source), start))
        assert len(documents) > 250 and not held & documents
    assert END not in Batches(manifest, cache, seq_len=32, seed=0).read(0, 500)


def test_files_without_end_tokens_are_scored_without_them(texts, encode, tokens, prepared, cache, tmp_path):
    ids = encode(texts(800), before=())
    manifest = prepared(tokens(write(tmp_path / "a.bin", ids)), ALL)
    assert END not in scored(manifest, cache)[:-1] and 0.9 * len(ids) < len(trained(manifest, cache)) < len(ids)
    assert measure_overlap(manifest, cache, ALL, 32).shares() == {"local": 0}


def test_a_multirun_shares_held_out_text_between_tokenizers(texts, encode, tokens, config, jsonl, cache, tmp_path):
    documents = texts(300)
    (other := tmp_path / "other.json").write_text(train_bpe([text.encode() for text in documents], 400).content)
    ids = [token for each in Tokenizer.from_file(str(other)).encode_batch(documents) for token in (*each.ids, END)]
    configs = share(
        [
            config(files=jsonl("a.jsonl", documents)),
            tokens(write(tmp_path / "a.bin", encode(documents))),
            tokens(write(tmp_path / "b.bin", ids), tokenizer=str(other)),
        ]
    )
    manifests = make_manifests(configs, cache)
    assert [manifest.vocab_size for manifest in manifests] == [601, 601, 400]
    for each, manifest in zip(configs, manifests, strict=True):
        prepare(manifest, replace(each, max_epochs=1000), cache, ALL, seq_len=32)
        assert manifest.held_out == manifests[0].held_out and manifest.lossless
        assert list(measure_overlap(manifest, cache, ALL, 32).shares().values()) == [0, 0, 0]


@pytest.mark.parametrize("vocab_size", [5, 257, 50_257, 128_256, 262_144])
def test_the_width_of_bare_ids_is_told_for_any_vocabulary(vocab_size, tmp_path):
    rng = np.random.default_rng(vocab_size)
    for ids in (rng.integers(0, vocab_size, 3001), (vocab_size ** rng.random(3001)).astype(int)):
        for dtype in ("<u2", "<u4", "<u8")[vocab_size > 2**16 :]:
            assert (read_layout(write(tmp_path / "a.bin", ids, dtype=dtype), None).read(0, ALL) == ids).all()


def test_epochs_count_distinct_text(texts, encode, tokens, prepared, tmp_path):
    ids = encode(texts(30))
    for name in "ab":
        write(tmp_path / f"shards/{name}.bin", np.tile(ids, 3))
    with pytest.raises(UserError, match=r"once its repeats, 67% of it.*data.max_epochs"):
        prepared(tokens(tmp_path / "shards", max_epochs=1), 2 * len(ids))


def test_a_change_is_refused_before_it_is_trained_on(texts, encode, tokens, prepared, cache, tmp_path):
    config = tokens(path := write(tmp_path / "a.bin", ids := encode(texts(400))))
    manifest = prepared(config, ALL)
    record_overlap(tmp_path, manifest, cache, ALL, 32)
    change(path, 100, 7)  # between the fingerprint's samples
    assert survey(config, cache).id == manifest.id
    with pytest.raises(UserError, match=r"a.bin has changed since it was first read"):
        Batches(manifest, cache, seq_len=32, seed=0).read(0, 2000)
    prepare(manifest, config, tmp_path / "new cache", ALL, seq_len=32)
    with pytest.raises(UserError, match="changed since this study first read them"):
        record_overlap(tmp_path, manifest, tmp_path / "new cache", ALL, 32)
    change(path, 100, 601)
    with pytest.raises(UserError, match=r"a.bin holds the id 601"):
        prepare(manifest, config, tmp_path / "third cache", ALL, seq_len=32)
    write(path, ids[::-1])
    with pytest.raises(UserError, match="not the ones that this study was made from"):
        prepare(manifest, config, cache, ALL, seq_len=32)


def test_damage_to_the_cache_is_repaired(texts, encode, tokens, prepared, cache, snapshot, tmp_path):
    manifest = prepared(config := tokens(write(tmp_path / "a.bin", encode(texts(200)))), ALL)
    before = snapshot(folder := chunk_path(manifest.sources[0], cache, 0).parent)
    for path in folder.iterdir():
        os.truncate(path, path.stat().st_size - 24)
    prepare(manifest, config, cache, ALL, seq_len=32)
    assert snapshot(folder) == before


def test_a_large_corpus_is_neither_read_nor_copied_nor_kept_open(
    texts, encode, tokens, prepared, cache, tmp_path, monkeypatch
):
    for number, text in enumerate(texts(300)):
        os.truncate(write(tmp_path / f"shards/{number}.bin", encode([text])), 400_000_000)
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: read.append(call[1]) or pread(*call))
    opened = len(list(Path("/dev/fd").iterdir()))
    manifest = prepared(tokens(tmp_path / "shards", max_epochs=1), 100_000)
    (batches := Batches(manifest, cache, seq_len=32, seed=0)).read(0, 3000)
    assert manifest.sources[0].tokens == pytest.approx(6e10, rel=0.001) and batches
    assert sum(read) < 10**7 and len(list(Path("/dev/fd").iterdir())) <= opened
    assert sum(path.stat().st_size for path in (cache / "tokens").rglob("*")) < 100_000


def test_mistakes_name_their_cause_and_remedy(texts, encode, tokens, made_by, jsonl, cache, tmp_path, capsys):
    ids = encode(texts(200))[:10_000]
    narrow, wide = write(tmp_path / "narrow.bin", ids), write(tmp_path / "wide.bin", ids, dtype="<u4")
    for name in ("a", "b"):
        write(tmp_path / f"no-idx/{name}.bin", ids, "megatron")
        write(tmp_path / f"no-bin/{name}.bin", ids, "megatron")
    (tmp_path / "no-idx/b.idx").unlink()
    (tmp_path / "no-bin/b.bin").unlink()
    os.truncate(write(tmp_path / "cut.bin", ids, "megatron").with_suffix(".idx"), 100)
    (other := tmp_path / "other.json").write_text(
        train_bpe([each.encode() for each in texts(300, "abcdxyz")], 700).content
    )
    beyond = write(tmp_path / "beyond.bin", [*ids, 700])
    for config, message in [
        (tokens(narrow, dtype="uint32"), "look like uint16.*Set data.dtype=uint16"),
        (tokens(wide, dtype="uint16"), "look like uint32.*Set data.dtype=uint32"),
        (tokens(write(tmp_path / "c.bin", ids, "llm.c"), dtype="uint32"), "holds uint16, says its header"),
        (tokens(beyond), "beyond.bin holds the id 700, but the vocabulary has 601.*data.vocab_size"),
        (tokens(write(tmp_path / "garbled.bin", [2**31, *ids], dtype="<u4")), "holds the id 2,147,483,648"),
        (tokens(write(tmp_path / "signed.npy", [-100, *ids], "npy", "<i4")), "holds the id -100"),
        (tokens(write(tmp_path / "real.npy", ids, "npy", "<f4")), "holds float32"),
        (tokens(narrow, tokenizer="bpe"), "need the tokenizer that made them"),
        (tokens(narrow, tokenizer=str(other)), "other.json did not make.*data.check_tokenizer=false"),
        (tokens(sources={"a": {"tokens": narrow, "tokenizer": str(other)}}), "trains with one tokenizer"),
        (tokens(tmp_path / "no-idx"), "b.idx is missing.*set data.dtype"),
        (tokens(write(tmp_path / "x_text_document.bin", ids)), "x_text_document.idx is missing"),
        (tokens(tmp_path / "no-bin"), "b.bin is missing"),
        (tokens(tmp_path / "cut.bin"), "cut.idx is truncated"),
        (tokens(jsonl("text/a.jsonl", texts(9))), "Give text to data.files"),
        (tokens(tmp_path / "text"), "no token files at"),
        (tokens(tmp_path / "nowhere"), "no token files at"),
        (tokens(write(tmp_path / "empty.bin", [])), "are empty"),
        (tokens(write(tmp_path / "ends.bin", [END] * 999)), "nothing but end tokens"),
        (tokens(files=narrow), "data.tokens"),
    ]:
        with pytest.raises(UserError, match=message):
            make_manifests([config], cache)
    noise = write(tmp_path / "noise.bin", np.random.default_rng(0).integers(0, 600, 20_000))
    allowed = [tokens(beyond, vocab_size=701), tokens(tmp_path / "no-idx", dtype="uint16"), tokens(noise)]
    make_manifests([*allowed, tokens(narrow, tokenizer=str(other), check_tokenizer=False)], cache)
    assert "noise.bin look random" in capsys.readouterr().err


def test_a_study_trains_moves_and_exports(cli, tiny, texts, encode, made_by, cache, tmp_path):
    write(tmp_path / "shards/a.ds", encode(texts(1500)), "datatrove")
    keys = [*tiny, "sweep.sizes=[{width:8}]", "sweep.budgets=[1e9]", f"cache_dir={cache}", f"dir={tmp_path / 'study'}"]
    assert "need the tokenizer that made them" in cli("plan", *keys, f"data.tokens={tmp_path / 'shards'}").err
    assert "Give one, or mix them" in cli("plan", *keys, "data.tokens=a", "data.files=b").err
    keys.append(f"data.tokenizer={made_by}")
    assert cli("run", *keys, f"data.tokens={tmp_path / 'shards'}").code == 0
    [row] = Study.open(tmp_path / "study").rows()
    assert row["loss"] < np.log(601) and row["bits_per_byte"]
    assert "shards" not in (tmp_path / "study/study.json").read_text()
    planned = isoflop.plan([*keys, f"data.tokens={(tmp_path / 'shards').rename(tmp_path / 'moved')}"])
    assert planned.missing == [] and planned.token_bytes == 0
    isoflop.export(tmp_path / "study", tmp_path / "model")
    assert json.loads((tmp_path / "model/config.json").read_text())["eos_token_id"] == END
