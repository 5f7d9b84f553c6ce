import json
import random
from pathlib import Path

import pytest

from isoflop import fit
from isoflop.config.compose import compose
from isoflop.data.pipeline import make_manifests
from isoflop.data.store import tokenizer_path
from isoflop.planning.grid import grid
from isoflop.study.folder import Study
from isoflop.study.records import Execution, Result, Round


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A folder with a corpus of made-up words, and the cache that every config of these tests uses."""
    folder, rng = tmp_path_factory.mktemp("advice"), random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(3, 8))) for _ in range(500)]
    lines = [json.dumps({"text": " ".join(rng.choices(words, k=100))}) for _ in range(1500)]
    (folder / "corpus.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(autouse=True)
def _own_cache(home, monkeypatch):
    monkeypatch.setenv("ISOFLOP_CACHE", str(home / "cache"))


@pytest.fixture(scope="session")
def study(home):
    """A fitted study of the demo's plan on that corpus. Its losses come from a formula, so nothing is trained."""
    config = compose([f"data.files={home}/corpus.jsonl", f"dir={home}/study", f"cache_dir={home}/cache", "name=words"])
    (manifest,) = make_manifests([config.data], Path(config.cache_dir))
    folder = Study.create(config, manifest, tokenizer_path(manifest, Path(config.cache_dir)))
    runs = grid(config, manifest.id, manifest.vocab_size)
    folder.save_request(config, "grid")
    folder.add_round(Round(plan="grid", reasons=(), runs=tuple(runs)), after=0)
    execution = Execution(device="cpu", peak_flops=1e11)
    rng = random.Random(0)
    for run in runs:
        loss = (1 + 20 / run.params**0.35 + 60 / run.tokens**0.35) * rng.gauss(1, 0.001)
        scores = {"losses": {"local": loss}, "bits_per_byte": {"local": loss / 0.693}}
        result = Result(status="done", **scores, own_steps=run.steps, seconds={}, execution=execution, finished="")
        folder.finish(run, result, ())
    folder.write_table()
    fit(folder.path)
    return folder.path
