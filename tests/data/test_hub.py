import gzip
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st

from isoflop.config.fields import from_plain
from isoflop.data.manifest import Manifest, survey
from isoflop.data.prepare import prepare
from isoflop.data.sources import hub as streaming
from isoflop.data.sources.interleave import assign_cursors, interleave
from isoflop.data.store import chunk_path
from isoflop.data.text_cache import read_bytes

SETUP = """
import json
from isoflop.config.data import DataConfig
from isoflop.config.fields import to_plain
from isoflop.data import pipeline, shards
from isoflop.data.readers import tabular
from isoflop.data.sources import downloads, hub
from isoflop.data.prepare import prepare
from isoflop.data.pipeline import make_manifests
from isoflop.errors import UserError
tabular.ROWS_AT_A_TIME = 4
pipeline.MEASURED_BYTES = 10_000
def config(**source):
    source = {"hub": "test/corpus", **source}
    return DataConfig(sources={"web": source}, tokenizer="bytes", held_out_bytes=1000, max_epochs=99)
"""


@pytest.mark.parametrize("kind", ["parquet", "json.gz"])
def test_a_stream_is_mixed_whole_and_the_same_however_it_is_extended(kind, hub, texts, stored, snapshot, tmp_path):
    documents = texts(600) + texts(600, letters="XYZ")
    if kind == "parquet":
        pq.write_table(pa.table({"text": documents}), hub.folder / "train.parquet", row_group_size=10)
    for index in range(0 if kind == "parquet" else 6):
        lines = "\n".join(json.dumps({"text": text}) for text in documents[200 * index :][:200])
        (hub.folder / f"train-{index}.json.gz").write_bytes(gzip.compress(lines.encode()))
    hub.run(f"""{SETUP}
for cache, steps in (("{tmp_path}/a", [30_000, 130_000, 10**6]), ("{tmp_path}/b", [10**6])):
    [manifest] = make_manifests([config()], cache)
    for tokens in steps:
        prepare(manifest, config(), cache, tokens, seq_len=32)""")
    assert snapshot(tmp_path / "a" / "tokens") == snapshot(tmp_path / "b" / "tokens")
    [store] = (tmp_path / "a" / "tokens").iterdir()
    first, trained = stored(store / "000000.bin"), stored(store)
    assert sum("X" in text for text in first) / len(first) == pytest.approx(0.5, abs=0.15)
    assert len(set(trained)) == len(trained) and set(trained) < set(documents) and len(trained) >= 1194


def test_only_what_the_plan_needs_is_downloaded_and_the_rest_is_offline(hub, config, cache, monkeypatch):
    rng = random.Random(0)
    table = pa.table({"text": [rng.randbytes(500).hex() for _ in range(12_000)]})
    pq.write_table(table, hub.folder / "train.parquet", row_group_size=10, write_statistics=False)
    printed = hub.run(f"""{SETUP}
hub.CURSORS = 4
[manifest] = make_manifests([config()], "{cache}")
prepare(manifest, config(), "{cache}", 300_000, seq_len=32, download_only=True)
print(json.dumps(to_plain(manifest)))""")
    assert hub.server.sent < 0.25 * (hub.folder / "train.parquet").stat().st_size
    assert not (cache / "tokens").exists()
    manifest, data = (
        from_plain(Manifest, json.loads(printed)),
        config(sources={"web": {"hub": "test/corpus"}}, held_out_bytes=1000),
    )
    assert manifest.revisions == {"test/corpus@main": hub.commit} and manifest.id == survey(data, cache).id
    monkeypatch.delattr(streaming, "stream_documents")
    monkeypatch.delattr(streaming, "resolve_revision")
    prepare(manifest, data, cache, 300_000, seq_len=32)
    assert chunk_path(manifest.sources[0], cache, 7).exists()


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_what_the_hub_lacks_is_named(kind, hub, texts, cache):
    table = pa.table({"body": texts(9), "url": texts(9)})
    if kind == "parquet":
        pq.write_table(table, hub.folder / "train.parquet")
    else:
        (hub.folder / "train.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    printed = hub.run(f"""{SETUP}
for source in (dict(), dict(split="dev"), dict(hub="test/absent")):
    try:
        make_manifests([config(**source)], "{cache}")
    except UserError as error:
        print(error)""")
    column, split, name = printed.splitlines()
    assert "no column 'text'. Its columns are 'body', 'url'" in column
    assert "no split 'dev'. It has train" in split
    assert "Could not load the data set test/absent" in name


def interleaved(sizes, can_split):
    """Of files whose documents each spell their file and place, and take one byte."""

    def read(piece):
        size = sizes[piece.file]
        own = range(size * piece.part // piece.parts, size * (piece.part + 1) // piece.parts)
        for first in range(0, len(own), 7):
            yield [b"%d %d" % (piece.file, place) for place in own[first:][:7]], min(1, (first + 7) / len(own))

    with ThreadPoolExecutor(1) as pool:
        return [tuple(map(int, text.split())) for text in interleave(assign_cursors(sizes, 32, can_split), read, pool)]


@given(st.lists(st.integers(0, 200), min_size=1, max_size=60).filter(any), st.booleans())
def test_cursors_hold_every_document_once(sizes, can_split):
    expected = [(file, place) for file, size in enumerate(sizes) for place in range(size)]
    assert sorted(interleaved(sizes, can_split)) == expected


@pytest.mark.parametrize("can_split", [False, True])
@pytest.mark.parametrize(
    ("code", "prose"),
    [
        ([2000], [18_000]),
        ([20] * 100, [2000] * 9),
        ([20] * 100, [300] * 60),
        ([2000], [90] * 200),
        ([200] * 10, [200] * 90),
    ],
)
def test_every_stretch_of_the_stream_has_the_mix_of_the_whole(code, prose, can_split):
    is_code = [file < len(code) for file, _ in interleaved(code + prose, can_split)]
    shares = [sum(is_code[first:][:2000]) / 2000 for first in range(0, 20_000, 2000)]
    assert shares == pytest.approx([0.1] * 10, abs=0.035)


def write_rows(path, documents):
    """With metadata whose type and fields change from row to row."""
    if path.suffix == ".parquet":
        return pq.write_table(pa.table({"text": documents}), path, row_group_size=50, write_statistics=False)
    odd = [1, "one", {"a": [1]}, {"a": {"b": None}}, [[], {}], 2**70]
    rows = (
        {"meta": odd[index % 6], f"{path.name}{index % 2}": 0, "text": text} for index, text in enumerate(documents)
    )
    lines = "\n".join(map(json.dumps, [{"meta": "no text"}, *rows])).encode()
    return path.write_bytes(gzip.compress(lines) if path.suffix == ".gz" else lines)


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz"])
def test_files_of_unequal_size_give_every_shard_the_same_mix(kind, hub, texts, stored, cache):
    write_rows(hub.folder / f"train-code.{kind}", texts(300, letters="STUVWXYZ"))
    write_rows(hub.folder / f"train-prose.{kind}", texts(2700))
    hub.run(f"""{SETUP}
shards.SHARD_BYTES = 100_000
[manifest] = make_manifests([config()], "{cache}")
prepare(manifest, config(), "{cache}", 10**6, seq_len=32)""")
    *chunks, _ = map(stored, sorted(cache.glob("tokens/*/*.bin")))
    shares = [
        sum(text.isupper() for text in (text.partition(" ")[2] for text in chunk)) / len(chunk) for chunk in chunks
    ]
    assert len(shares) > 5 and shares == pytest.approx([0.1] * len(shares), abs=0.03)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_an_outage_is_waited_out_and_no_byte_is_fetched_twice(kind, hub, cache):
    rng = random.Random(0)
    write_rows(path := hub.folder / f"train.{kind}", [rng.randbytes(500).hex() for _ in range(1500)])
    since = []

    def is_down():
        """For longer than the one retry of a request."""
        since.extend([time.monotonic()] * (hub.server.sent > 900_000 and not since))
        return bool(since) and time.monotonic() < since[0] + 1.5

    hub.server.is_down = is_down
    hub.run(f"""{SETUP}
downloads.RETRY_SECONDS = 0.1
[manifest] = make_manifests([config()], "{cache}")
for tokens in (300_000, 600_000, 2_000_000):
    prepare(manifest, config(), "{cache}", tokens, seq_len=32)""")
    assert since and 0.95 < hub.server.sent / path.stat().st_size < 1.1


def test_a_failed_look_ahead_is_a_failure_and_the_next_command_goes_on_from_there(hub, cache, tmp_path):
    rng = random.Random(0)
    write_rows(path := hub.folder / "train.jsonl", [rng.randbytes(500).hex() for _ in range(5000)])
    command = f"""{SETUP}
from isoflop.cli import main
downloads.OUTAGE_SECONDS = 0
try:
    main(["prepare", "data=local", "+data.sources.web.hub=test/corpus", "data.held_out_bytes=1000", "cache_dir={cache}",
          "sweep.budgets=[1e10]", "sweep.adaptive=true", "dir={tmp_path}/study"])
except SystemExit as end:
    print("exit", end.code or 0)"""
    hub.server.is_down = lambda: any(cache.glob("tokens/*/*.bin"))
    assert hub.run(command) == "exit 2\n"
    hub.server.is_down = lambda: False
    assert "are ready" in hub.run(command)
    assert (
        hub.server.sent < 1.05 * sum(map(len, map(read_bytes, cache.glob("downloads/*/*/*.zst")))) < path.stat().st_size
    )


def test_subsets_are_listed_and_each_is_read_as_its_card_says(hub, texts, stored, cache):
    (hub.folder / "a.txt").write_text("\n".join(texts(100)))
    (hub.folder / "b.txt").write_text("\n\n".join(f"{text}\nend" for text in texts(100)))
    card = "- {config_name: a, data_files: a.txt}\n- {config_name: b, data_files: b.txt, sample_by: paragraph}"
    (hub.folder / "README.md").write_text(f"---\nconfigs:\n{card}\n---\n")
    printed = hub.run(f"""{SETUP}
for subset in (None, "c", "a", "b"):
    try:
        [manifest] = make_manifests([config(subset=subset)], "{cache}")
        prepare(manifest, config(subset=subset), "{cache}", 1000, seq_len=32)
        print(manifest.sources[0].store)
    except UserError as error:
        print(error)""")
    none, wrong, *stores = printed.splitlines()
    assert "needs a subset. It has 'a', 'b'" in none and "has no subset 'c'. It has 'a', 'b'" in wrong
    assert "network" not in printed
    for store, end in zip(stores, ("", "\nend"), strict=True):
        trained = stored(cache / "tokens" / store)
        assert len(trained) > 90 and set(trained) < {text + end for text in texts(100)}


def test_a_stream_of_unknown_size_cannot_pass_its_copies_off_as_fresh_text(hub, texts, cache):
    for copy in range(5):
        write_rows(hub.folder / f"train-{copy}.jsonl", texts(500))
    printed = hub.run(f"""{SETUP}
data = DataConfig(sources=config().sources, tokenizer="bytes", held_out_bytes=1000)
[manifest] = make_manifests([data], "{cache}")
for tokens in (90_000, 130_000):
    try:
        print(prepare(manifest, data, "{cache}", tokens, seq_len=32))
    except UserError as error:
        print(error)""")
    enough, too_many = printed.splitlines()
    assert enough == "None" and "once its repeats, 80% of it, are left out" in too_many
