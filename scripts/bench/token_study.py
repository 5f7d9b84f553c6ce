"""Trains one study on text and one on token files of the same text, and compares their losses seed by seed.

    python scripts/bench/token_study.py FOLDER

The text is the standard library's source. Every twentieth file is the held-out text of both studies, and also stays in
both corpora, so that each must remove it. The token files are eight shards in the order of the files' paths.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import stats

import isoflop
from isoflop.data.overlap import read_overlap
from isoflop.data.sources import installed
from isoflop.data.tokenizer import Encoder, train_bpe
from isoflop.study.folder import Study

VOCAB_SIZE = 512
SHARDS = 8


def write_corpora(folder: Path) -> None:
    texts = [text for path in sorted(installed.source_files("stdlib")) if (text := installed.read_source(path)).strip()]
    (folder / "shards").mkdir(parents=True, exist_ok=True)
    for name, some in (("train", texts), ("val", texts[::20])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text.decode()}) + "\n" for text in some))
    vocabulary = train_bpe(texts, VOCAB_SIZE)
    (folder / "tokenizer.json").write_text(vocabulary.content)
    ids = Encoder("file", vocabulary.content, vocabulary.end_token).encode(texts, width=2)
    for number, shard in enumerate(np.array_split(ids, SHARDS)):
        shard.tofile(folder / "shards" / f"{number}.bin")


def train(folder: Path, name: str, corpus: str, seeds: int, more: list[str]) -> dict[float, list[float]]:
    """Return the bits per byte of each budget's seeds."""
    overrides = [
        *(corpus, f"data.tokenizer={folder / 'tokenizer.json'}", f"+data.held_out.val.files={folder / 'val.jsonl'}"),
        *("sweep.budgets=[4e10,1.6e11]", "sweep.sizes=[{width:24}]", f"sweep.seeds={list(range(seeds))}"),
        *(f"dir={folder / name}", f"cache_dir={folder / 'cache'}", "wandb.mode=disabled", *more),
    ]
    isoflop.run(overrides)
    losses: dict[float, list[float]] = {}
    for row in Study.open(folder / name).rows():
        losses.setdefault(row["budget"], []).append(row["bits_per_byte"])
    print(f"{name}: held-out overlap {read_overlap(folder / name).shares()['val']:.1%}")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    write_corpora(folder := arguments.folder.absolute())
    corpora = {"text": f"data.files={folder / 'train.jsonl'}", "tokens": f"data.tokens={folder / 'shards'}"}
    text, tokens = (train(folder, *each, arguments.seeds, arguments.overrides) for each in corpora.items())
    print("| budget | text | token files | difference, with its 95% interval |")
    for budget in sorted(text):
        low, high = stats.ttest_ind(tokens[budget], text[budget], equal_var=False).confidence_interval()
        sides = (f"{np.mean(side[budget]):.3f} ± {np.std(side[budget], ddof=1):.3f}" for side in (text, tokens))
        print(f"| {budget:.2g} | {' | '.join(sides)} | {(low + high) / 2:+.3f} [{low:+.3f}, {high:+.3f}] |")


if __name__ == "__main__":
    main()
