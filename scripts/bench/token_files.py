"""Times the start of a study on large token files, with its peak memory, and reading batches beside isoflop's store.

    python scripts/bench/token_files.py --gigabytes 1 100

The shards are sparse, so they need little disk: only the blocks of the first chunks hold text, which is the standard
library's source with its words shuffled. A start is the whole `isoflop prepare` of the demo, with an empty cache.
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from prepare import BATCH_SEQUENCES, SEQ_LEN, documents, timed

from isoflop.config.data import DataConfig, Source
from isoflop.data import store
from isoflop.data.batches import Batches
from isoflop.data.manifest import IN_PLACE
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare
from isoflop.data.token_files import listing
from isoflop.data.token_files.corpus import BLOCK_TOKENS, TokenCorpus
from isoflop.data.tokenizer import Encoder, pretrained

TOKENIZER = "openai-community/gpt2"
TEXT_BYTES = 3e6
FILLED_CHUNKS = 8
READ_TOKENS = 50_000_000


def write_shards(folder: Path, gigabytes: float, count: int) -> None:
    """Fill the blocks that will be read, and leave the rest as holes. Their samples fix the order of the files."""
    vocabulary = pretrained(DataConfig(tokenizer=TOKENIZER), folder / "downloads")
    (folder / "tokenizer.json").write_text(vocabulary.content)
    ids = Encoder("file", vocabulary.content, vocabulary.end_token).encode(list(map(str.encode, documents(TEXT_BYTES))))
    rng, tokens = np.random.default_rng(0), int(gigabytes * 1e9 / 2 / count)

    def text(size: int) -> np.ndarray:
        """Join stretches of a few tokens, so that no two blocks share text."""
        return ids[(rng.integers(0, len(ids) - 4, (size // 4, 1)) + np.arange(4)).ravel()].astype("<u2")

    (folder / "shards").mkdir()
    for number in range(count):
        with (folder / "shards" / f"{number:05d}.bin").open("wb") as file:
            file.write(text(listing.SAMPLE_TOKENS))
            file.truncate(2 * tokens)
    files = listing.list_files(Source(tokens=(str(folder / "shards"),)), folder)
    corpus = TokenCorpus("shards", "", files, vocabulary)
    sampled = np.arange(listing.SAMPLES) * (tokens - listing.SAMPLE_TOKENS) // (listing.SAMPLES - 1)
    for file, start in itertools.chain(*map(corpus.places, range(min(FILLED_CHUNKS, corpus.shard_count())))):
        shard, block = np.memmap(files[file].layout.path, "<u2"), text(BLOCK_TOKENS)[: tokens - start]
        for first in sampled - start:
            same = slice(max(0, first), max(0, first + listing.SAMPLE_TOKENS))
            block[same] = shard[start : start + len(block)][same]
        shard[start : start + len(block)] = block


def start(folder: Path, cpu: bool) -> tuple[float, float]:
    """Return the seconds and peak megabytes of one `isoflop prepare`."""
    overrides = [f"data.tokens={folder / 'shards'}", f"data.tokenizer={folder}", f"cache_dir={folder / 'cache'}"]
    overrides += ["data.held_out_bytes=8M", "data.check_tokenizer=false", "sweep.budgets=[1e13]"]
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "isoflop", "prepare", *overrides], stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    seconds = usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - began
    return seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def rates(folder: Path, cpu: bool) -> dict[str, float]:
    clock, cache = time.process_time if cpu else time.perf_counter, folder / "cache"
    config = DataConfig(tokens=(str(folder / "shards"),), tokenizer=str(folder), check_tokenizer=False)
    [manifest] = make_manifests([config], cache)
    _, checking = timed(lambda: prepare(manifest, config, cache, READ_TOKENS, seq_len=SEQ_LEN), clock)
    [source] = manifest.sources
    copy = dataclasses.replace(source, store=source.store.removeprefix(IN_PLACE))
    for index, path in enumerate(sorted(store.chunk_path(source, cache, 0).parent.glob("*.spans"))):
        store.write_chunk(store.chunk_path(copy, cache, index), store.read_tokens(store.read_header(path), 2), False)
    found = {"checking, M tokens/s": READ_TOKENS / checking / 1e6}
    for name, each in (("in place", source), ("from the store", copy)):
        batches = Batches(dataclasses.replace(manifest, sources=(each,)), cache, seq_len=SEQ_LEN, seed=0)
        began, firsts = clock(), range(0, READ_TOKENS // SEQ_LEN - BATCH_SEQUENCES, BATCH_SEQUENCES)
        read = sum(batches.read(first, BATCH_SEQUENCES).size for first in firsts)
        found[f"reading {name}, M tokens/s"] = read / (clock() - began) / 1e6
    return found


def measure(gigabytes: float, shards: int, cpu: bool) -> dict[str, float]:
    # This process stays small, since a child's peak memory starts at its parent's.
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(write_shards, folder := Path(name), gigabytes, shards).result()
        (seconds, peak), (again, _) = start(folder, cpu), start(folder, cpu)
        return {
            "shards, GB": gigabytes,
            "first start, s": seconds,
            "its peak memory, MB": peak,
            "later start, s": again,
            "cache, MB": sum(path.stat().st_size for path in (folder / "cache").rglob("*.*")) / 1e6,
            **pool.submit(rates, folder, cpu).result(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 100])
    parser.add_argument("--shards", type=int, default=1000)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a machine that has other work")
    arguments = parser.parse_args()
    results = [measure(size, arguments.shards, arguments.cpu) for size in arguments.gigabytes]
    for name in results[0]:
        print(f"{name:36}", *(f"{result[name]:10.2f}" for result in results))


if __name__ == "__main__":
    main()
