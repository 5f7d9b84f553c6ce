import hashlib
import json
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import numpy as np
import pytest

from isoflop.config.data import DataConfig
from isoflop.config.fields import from_plain
from isoflop.data import shards
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare

SHARD_BYTES = 40_000
COMMIT = "c0ffee" + "0" * 34


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    """So that a corpus of a few hundred kilobytes spans many shards and several passes."""
    monkeypatch.setattr(shards, "SHARD_BYTES", SHARD_BYTES)
    monkeypatch.setattr(shards, "SPILL_BYTES", 50_000)
    monkeypatch.setattr(shards, "MIN_SHARDS_PER_PASS", 2)


@pytest.fixture(scope="session")
def texts():
    """Documents that each start with a tag of their own and are spelled with the given letters."""

    def make(count, letters="abcdefgh", words=40, tag="d"):
        rng = random.Random(letters + tag)
        lexicon = ["".join(rng.choices(letters, k=rng.randint(2, 6))) for _ in range(400)]
        return [f"<{tag}{index}> " + " ".join(rng.choices(lexicon, k=words)) for index in range(count)]

    return make


@pytest.fixture
def jsonl(tmp_path):
    def write(name, documents, column="text"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({column: document}) + "\n" for document in documents))
        return str(path)

    return write


@pytest.fixture(scope="session")
def config():
    return lambda **keys: from_plain(DataConfig, {"tokenizer": "bytes", "held_out_bytes": 4000, **keys})


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def prepared(cache):
    """The manifest of a config, prepared for so many tokens."""

    def make(config, tokens, seq_len=32, cache_dir=cache, **options):
        [manifest] = make_manifests([config], cache_dir)
        prepare(manifest, config, cache_dir, tokens, seq_len=seq_len, **options)
        return manifest

    return make


@pytest.fixture(scope="session")
def stored():
    """The documents in a chunk file of the bytes tokenizer, or in a folder of them, read without the product."""

    def read(path):
        files = sorted(path.glob("*.bin")) if path.is_dir() else [path]
        tokens = np.concatenate([np.fromfile(file, dtype="<u2", offset=24) for file in files])
        return [part.decode() for part in np.minimum(tokens, 255).astype("u1").tobytes().split(b"\xff") if part]

    return read


@pytest.fixture(scope="session")
def snapshot():
    return lambda root: {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


class HubHandler(BaseHTTPRequestHandler):
    """As much of the Hub's API as streaming uses, for the data set test/corpus."""

    def do_GET(self):
        root, path = self.server.root, unquote(urlparse(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name and self.server.is_down():
            self.send(503, b"")
        elif "/datasets/test/corpus" not in path:
            self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif name and (root / name).is_file():
            self.send_file(root / name)
        elif path.endswith(f"/tree/{COMMIT}"):
            self.send(200, json.dumps([self.entry(file) for file in sorted(root.iterdir())]).encode())
        elif name or "/tree/" in path:
            self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self.send(200, json.dumps({"id": "test/corpus", "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        files = [file for file in self.server.root.iterdir() if file.name in asked]
        self.send(200, json.dumps([self.entry(file) for file in files]).encode())

    def entry(self, file):
        oid = hashlib.sha1(file.name.encode()).hexdigest()
        return {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": oid}

    def send_file(self, path):
        size, asked = path.stat().st_size, self.headers.get("Range")
        first, last = map(int, asked.removeprefix("bytes=").split("-")) if asked else (0, size - 1)
        with path.open("rb") as file:
            file.seek(first)
            self.send(206 if asked else 200, file.read(last + 1 - first), {"ETag": self.entry(path)["oid"]})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            with self.server.counting:  # each request has a thread
                self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def serve_hub(root: Path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.root, server.sent, server.is_down = root, 0, lambda: False
    server.counting = threading.Lock()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(root.parent / "hf"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # else `datasets` reports the download to another host
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
    return server, environment


@pytest.fixture
def hub(tmp_path):
    """A Hub on loopback that serves `folder`. Clients are processes: the libraries read its address on import."""
    (folder := tmp_path / "served").mkdir()
    server, environment = serve_hub(folder)

    def run(code):
        header = f"import isoflop.data.shards\nisoflop.data.shards.SHARD_BYTES = {SHARD_BYTES}\n"
        done = subprocess.run([sys.executable, "-c", header + code], env=environment, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    yield SimpleNamespace(folder=folder, run=run, server=server, commit=COMMIT)
    server.shutdown()
    server.server_close()
