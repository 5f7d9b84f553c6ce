"""Lists a source's token files, and pins each by its length and samples of its ids."""

import functools
import json
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from isoflop.config.data import Source
from isoflop.data.sources import local
from isoflop.data.token_files.formats import SUFFIXES, Layout, read_layout
from isoflop.errors import UserError
from isoflop.files import digest, nearest_existing, try_read, write_atomic
from isoflop.text import listing

SAMPLES = 16
SAMPLE_TOKENS = 2048
READERS = 8
"""A network disk answers this many small reads in about the time of one."""
VALIDATION_NAME = re.compile(r"(?<![a-z])(val|valid|validation|test|eval|held.?out)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class TokenFile:
    layout: Layout
    stamp: str | None
    """Changes whenever the file does. It is None while the file is too new for its times to show that."""
    fingerprint: str
    """A hash of the number of ids and of samples of them, whatever the format, path and times."""
    largest: int
    """The largest id in those samples."""


@functools.cache
def say_once(message: str) -> None:
    print(message, file=sys.stderr)


def _without_validation(paths: list[Path], root: Path) -> list[Path]:
    """Leave out the validation files of a folder that also has others, since a lab must be able to trust them later."""
    named = {path for path in paths if VALIDATION_NAME.search(str(path.relative_to(root)))}
    if len(named) in (0, len(paths)):
        return paths
    names = listing(sorted(str(path.relative_to(root)) for path in named), 3)
    say_once(f"Not training on the validation files in {root}: {names}. See docs/data.md#token-files.")
    return [path for path in paths if path not in named]


def _expand(pattern: Path, cache_dir: Path) -> list[Path]:
    if pattern.suffix == ".idx" or Path(f"{pattern}.idx").is_file():  # Megatron names a pair by what they share
        pattern = Path(str(pattern).removesuffix(".idx") + ".bin")
    if pattern.is_file():
        return [pattern]
    matches = local.matches(pattern, cache_dir)
    found = [path for match in matches for path in (local.walk(match, cache_dir) if match.is_dir() else [match])]
    for path in found:
        data = {".idx": path.with_suffix(".bin"), ".index": path.with_suffix("")}.get(path.suffix)
        if data and data.suffix in SUFFIXES and not data.exists():
            raise UserError(f"{data} is missing, though {path.name} is there. Copy it too, or remove {path.name}.")
    paths = [path for path in found if path.suffix in SUFFIXES] or [path for path in matches if not path.is_dir()]
    if not paths:
        raise UserError(
            f"There are no token files at {pattern}. Give data.tokens a file, or a folder or glob of "
            f"{', '.join(SUFFIXES)} files. Text goes in data.files."
        )
    return _without_validation(paths, nearest_existing(pattern))


def _open(path: Path, dtype: str | None, beside_index: bool, known: dict[str, Any]) -> TokenFile:
    if not path.is_file():
        raise UserError(f"{path} is a broken link, a pipe or a device. Token files must be ordinary files.")
    times = local.stamp_of(path)
    layout = read_layout(path, dtype, beside_index)
    if (stamp := f"{path} {layout.dtype} {times}") in known:
        return TokenFile(layout, stamp, *known[stamp])
    last = max(0, layout.tokens - SAMPLE_TOKENS)
    starts = sorted({last * place // (SAMPLES - 1) for place in range(SAMPLES)})
    ids = np.concatenate([layout.read(start, start + SAMPLE_TOKENS) for start in starts]).astype("<i8")
    worst = ids.min() if (ids < 0).any() else ids.max(initial=0)
    fingerprint = xxhash.xxh3_128_hexdigest(ids.data, seed=layout.tokens)
    return TokenFile(layout, stamp if local.is_settled(times) else None, fingerprint, int(worst))


def _known_path(source: Source, cache_dir: Path) -> Path:
    return cache_dir / "hashes" / f"tokens-{digest(source.tokens)}.json"


def list_files(source: Source, cache_dir: Path) -> list[TokenFile]:
    """List a source's files in an order that depends on their contents alone. Identical files count once."""
    known = try_read(_known_path(source, cache_dir), json.loads) or {}
    try:
        paths = [path for pattern in source.tokens for path in _expand(Path(pattern).absolute(), cache_dir)]
        indexed = {path.parent for path in paths if path.with_suffix(".idx").exists()}
        with ThreadPoolExecutor(READERS) as pool:
            opened = list(pool.map(lambda path: _open(path, source.dtype, path.parent in indexed, known), paths))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    if not (files := {file.fingerprint: file for file in opened if file.layout.tokens}):
        raise UserError(f"The token files at {listing(source.tokens)} are empty. Name some that hold tokens.")
    return [files[key] for key in sorted(files)]


def remember(source: Source, files: Sequence[TokenFile], cache_dir: Path) -> None:
    """Save the fingerprints, so that later commands need not sample the files again."""
    known = json.dumps({file.stamp: [file.fingerprint, file.largest] for file in files if file.stamp})
    if try_read(path := _known_path(source, cache_dir), bytes.decode) != known:
        write_atomic(path, known, durable=False)


def describe(files: Sequence[TokenFile]) -> dict[str, Any]:
    return {
        "files": len(files),
        "tokens": sum(file.layout.tokens for file in files),
        "contents": digest([file.fingerprint for file in files]),
    }
