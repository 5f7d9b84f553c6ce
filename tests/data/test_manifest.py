import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from isoflop.config.data import DataConfig
from isoflop.config.fields import from_plain, to_plain
from isoflop.data.manifest import Manifest, survey
from isoflop.data.pipeline import make_manifests
from isoflop.data.sources import local
from isoflop.data.sources.installed import without_near_duplicates
from isoflop.errors import UserError
from isoflop.files import package_data


def shipped_config(name):
    return from_plain(DataConfig, yaml.safe_load((package_data("conf") / "data" / f"{name}.yaml").read_text()))


def test_a_survey_writes_nothing_and_foretells_the_manifest(config, jsonl, texts, cache, tmp_path):
    data = config(files=jsonl("a.jsonl", texts(2000)))
    surveyed = survey(data, cache)
    assert not cache.exists()
    [manifest] = make_manifests([data], cache)
    assert (surveyed.id, surveyed.settings, surveyed.vocab_size) == (manifest.id, manifest.settings, 257)
    assert surveyed.sources[0].tokens == pytest.approx(manifest.sources[0].tokens, rel=0.05)
    assert survey(data, cache).sources[0].tokens == manifest.sources[0].tokens
    stored = json.dumps(to_plain(manifest))
    assert from_plain(Manifest, json.loads(stored)) == manifest
    assert str(tmp_path) not in stored and "<d" not in stored


def test_a_large_corpus_is_estimated_from_its_start(config, jsonl, texts, cache, monkeypatch):
    monkeypatch.setattr(local, "SAMPLE_BYTES", 1)
    monkeypatch.setattr(local, "WHOLE_BYTES", 1)
    documents = texts(15_000)
    [source] = survey(config(files=jsonl("a.jsonl", documents)), cache).sources
    assert source.tokens == pytest.approx(sum(map(len, documents)), rel=0.03)


def test_the_id_follows_contents_not_paths(config, jsonl, texts, cache, tmp_path):
    a, b = jsonl("one/a.jsonl", texts(50)), jsonl("one/b.jsonl", texts(50, tag="e"))
    shutil.copy(a, shutil.copytree(tmp_path / "one", tmp_path / "two") / "copy.jsonl")
    for name in ("README.md", ".hidden", "dataset_info.json"):
        (tmp_path / "two" / name).write_text("not part of the corpus")
    same = [{"files": [b, a]}, {"files": tmp_path / "two"}, {"files": f"{tmp_path}/one/*.jsonl", "max_epochs": 3}]
    others = [{"files": a}, {"files": [a, b], "tokenizer": "bpe"}, {"files": [a, b], "held_out_bytes": 99}]
    assert len({survey(config(**keys), cache).id for keys in same}) == 1
    assert len({survey(config(**keys), cache).id for keys in same + others}) == 4


@pytest.mark.parametrize("pattern", [".", "**/*.jsonl", "**/*"])
def test_studies_inside_the_corpus_and_brackets_above_it(pattern, config, jsonl, texts, cache, tmp_path, monkeypatch):
    expected = survey(config(files=jsonl("run [1]/web/a.jsonl", texts(50))), cache).id
    monkeypatch.chdir(tmp_path / "run [1]")
    shutil.copytree(Path(__file__).parents[1] / "study/stored/format-1", "studies/both/one")
    for name in ("compare.json", "compare.png"):
        jsonl(f"run [1]/studies/both/one-vs-two/{name}", ["not part of the corpus"])
    jsonl("run [1]/studies/both/one/logs/a.jsonl", texts(5))
    assert survey(config(files=pattern).resolved(), cache).id == expected


def test_a_readme_beside_tables_without_a_suffix_is_left_out(config, jsonl, texts, cache, tmp_path):
    part = jsonl("out/part-00000", texts(50))
    (tmp_path / "out" / "README.md").write_text("not part of the corpus")
    assert survey(config(files=tmp_path / "out"), cache).id == survey(config(files=part), cache).id


def test_an_edit_of_the_same_size_is_seen_through_remembered_hashes(config, jsonl, texts, cache, monkeypatch):
    monkeypatch.setattr(local, "is_settled", lambda stamp: True)
    path = Path(jsonl("a.jsonl", texts(200)))
    [manifest] = make_manifests([config(files=path)], cache)
    path.write_text(path.read_text().replace("<d7>", "<x7>"))
    assert survey(config(files=path), cache).id != manifest.id


@pytest.mark.parametrize("call", [survey, lambda data, cache: make_manifests([data], cache)])
def test_a_bad_corpus_leaves_no_trace(call, config, cache, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "blank.txt").write_text(" \n")
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{')
    cases = {"nowhere": "no corpus at", "*.parquet": "no corpus at", "folder": "is empty", "blank.txt": "is empty"}
    for name, message in (cases | {"broken.jsonl": "line 2"}).items():
        with pytest.raises(UserError, match=message):
            call(config(files=tmp_path / name), cache)
    with pytest.raises(UserError, match=r"data\.files="):
        call(config(), cache)
    assert not cache.exists()


def test_files_replace_a_lone_source_and_are_refused_beside_a_mix(config):
    data = config(name="stdlib", sources={"stdlib": {"python": "stdlib"}}, files="a.txt")
    assert (data.name, [source.files for source in data.mix().values()]) == (
        "local",
        [(str(Path("a.txt").absolute()),)],
    )
    with pytest.raises(ValueError, match="cannot stand beside the mix of a, b"):
        config(sources={"a": {"hub": "x/a"}, "b": {"hub": "x/b"}}, files="a.txt")


@pytest.mark.parametrize(
    "keys",
    [
        {"sources": {"a": {}}},
        {"sources": {"a": {"files": "a", "hub": "x/a"}}},
        {"sources": {"a": {"files": "a", "split": "test"}}},
        {"sources": {"a": {"files": "a", "weight": 0}}},
        {"sources": {"a": {"hub": "https://name:secret@localhost/a"}}},
        {"held_out": {"a": {"source": "absent"}}},
        {"held_out": {"../a": {}}},
        {"vocab_size": 4096},
        {"max_epochs": 0.5},
    ],
)
def test_a_senseless_config_is_refused(config, keys):
    with pytest.raises(ValueError):
        config(**keys)


def test_a_resolved_config_means_the_same_elsewhere(config, jsonl, texts, cache, tmp_path, monkeypatch):
    jsonl("a.jsonl", texts(50)), jsonl("b.jsonl", texts(5))
    monkeypatch.chdir(tmp_path)
    data = config(sources={"a": {"files": "a.jsonl"}}, held_out={"b": {"files": "b*.jsonl"}})
    expected, resolved = survey(data, cache), from_plain(DataConfig, to_plain(data.resolved()))
    monkeypatch.chdir("/")
    assert survey(resolved, cache) == expected


@pytest.mark.parametrize(
    ("name", "least"), [("stdlib", 8e6), ("fineweb_edu", 1e11), ("c4", 1e11), ("tinystories", 4e8)]
)
def test_shipped_corpora(name, least, cache):
    assert survey(shipped_config(name), cache).sources[0].tokens > least


def test_a_survey_and_a_worker_import_nothing_heavy(cache):
    code = f"""
import sys, isoflop.data.batches
from isoflop.config.data import DataConfig, Source
from isoflop.data.manifest import survey
sources = {{"a": Source(python="stdlib"), "b": Source(hub="x/b")}}
assert not survey(DataConfig(sources=sources, tokenizer="x/y"), {str(cache)!r}).vocab_size_known
print({{"torch", "transformers", "datasets", "huggingface_hub", "pandas"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_family_of_near_duplicates_keeps_one_member(texts):
    body, other = ("\n".join(texts(50, words=8, tag=tag)) for tag in "de")
    files = [text.encode() for text in (f"class Llama:\n{body}", f"class Mistral:\n{body[300:]}", other)]
    assert list(without_near_duplicates(files)) == [files[0], b"", files[2]]
