"""Times `prepare` beside the tokenizer's own batch rate, and measures its peak memory, on corpora of several sizes.

    python scripts/bench/prepare.py --megabytes 100 1000

A corpus is JSON Lines made of the standard library's source. Each is prepared in a fresh process and an empty cache.
The baseline is the tokenizer's fastest batch call on text that is already in memory, with the ids thrown away.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from isoflop.config.data import DataConfig
from isoflop.data.batches import Batches
from isoflop.data.overlap import measure_overlap
from isoflop.data.pipeline import make_manifests
from isoflop.data.prepare import prepare
from isoflop.data.readers.documents import passages
from isoflop.data.sources import installed
from isoflop.data.store import tokenizer_path

SEQ_LEN = 1024
BATCH_SEQUENCES = 512
BASELINE_BYTES = 50e6


def documents(size: float):
    """With their words shuffled, or copies of held-out text would be cut out instead of tokenized."""
    pool = [
        text.decode() for path in installed.source_files("stdlib") for text in passages(installed.read_source(path))
    ]
    rng = random.Random(0)
    for text in itertools.cycle(text[:5000] for text in pool):
        if (size := size - len(text)) < 0:
            return
        words = re.findall(r"\s*\S+", text)
        rng.shuffle(words)
        yield "".join(words)


def timed(call, clock):
    began = clock()
    return call(), clock() - began


def baseline_rate(path: Path, clock) -> float:
    tokenizer, texts = Tokenizer.from_file(str(path)), list(documents(BASELINE_BYTES))
    batches = [texts[first : first + 1000] for first in range(0, len(texts), 1000)]
    tokens, seconds = timed(
        lambda: sum(sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False))) for batch in batches),
        clock,
    )
    return tokens / seconds


def measure(megabytes: float, tokenizer: str, cpu: bool) -> dict[str, float]:
    clock = time.process_time if cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        corpus, cache = Path(folder, "corpus.jsonl"), Path(folder, "cache")
        with corpus.open("w") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes * 1e6))
        # Two epochs are allowed so that asking for more than there is prepares all of it.
        config = DataConfig(files=(str(corpus),), tokenizer=tokenizer, max_epochs=2)
        [manifest], manifest_seconds = timed(lambda: make_manifests([config], cache), clock)
        wanted = 1.2 * manifest.sources[0].tokens
        _, seconds = timed(lambda: prepare(manifest, config, cache, wanted, seq_len=SEQ_LEN), clock)
        _, search = timed(lambda: measure_overlap(manifest, cache, int(wanted), SEQ_LEN), clock)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        tokens = sum(path.stat().st_size for path in cache.rglob("*.bin")) / manifest.bytes_per_stored_token
        _, again = timed(lambda: prepare(manifest, config, cache, wanted, seq_len=SEQ_LEN), clock)
        batches, step = Batches(manifest, cache, seq_len=SEQ_LEN, seed=0), BATCH_SEQUENCES
        read, reading = timed(
            lambda: sum(batches.read(i, step).size for i in range(0, int(tokens) // SEQ_LEN, step)), clock
        )
        baseline = baseline_rate(tokenizer_path(manifest, cache), clock)
    return {
        "text, MB": megabytes,
        "manifest, s": manifest_seconds,
        "prepare, s": seconds,
        "prepare, M tokens/s": tokens / seconds / 1e6,
        "tokenizer alone, M tokens/s": baseline / 1e6,
        "prepare over tokenizer alone": tokens / seconds / baseline,
        "the same, with the manifest": tokens / (seconds + manifest_seconds) / baseline,
        "measuring the overlap, s": search,
        "peak memory, MB": peak,
        "prepare again, s": again,
        "reading batches, M tokens/s": read / reading / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--tokenizer", default="bpe")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, on a machine that has other work")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = list(
            pool.map(partial(measure, tokenizer=arguments.tokenizer, cpu=arguments.cpu), arguments.megabytes)
        )
    for name in results[0]:
        print(f"{name:30}", *(f"{result[name]:10.2f}" for result in results))


if __name__ == "__main__":
    main()
