"""Lists, hashes and reads the files of a source on this machine."""

import functools
import glob
import hashlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from isoflop.config.data import Source
from isoflop.data.readers.documents import file_format, read_documents, split_long, suffix_format
from isoflop.data.shingles import DistinctCounter
from isoflop.data.sources import installed
from isoflop.errors import UserError
from isoflop.files import digest, nearest_existing, try_read, write_atomic
from isoflop.text import listing

IGNORED_NAMES = {"__pycache__", "__MACOSX", "_SUCCESS", "Thumbs.db", "desktop.ini"}
DATASET_METADATA = {"README.md", "README", "LICENSE", "dataset_info.json", "dataset_dict.json", "state.json"}
OUTPUT_FOLDERS = ("study.json", "tokenizers"), ("compare.json", "compare.png")
SAMPLE_BYTES = 4_000_000
WHOLE_BYTES = 200_000_000
"""Up to this size a survey reads all of a corpus, since its repeats may be anywhere."""

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class File:
    path: Path
    stamp: Stamp
    content_hash: str

    @property
    def size(self) -> int:
        return self.stamp[0]


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_settled(stamp: Stamp) -> bool:
    """A file that was only just written can be written again without its times changing."""
    return time.time_ns() - stamp[2] > 2e9


def _hash(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.lru_cache(maxsize=2**17)
def _settled_hash(path: Path, stamp: Stamp) -> str:
    return _hash(path)


def _raise(error: OSError) -> None:
    raise error


def _is_metadata(path: Path) -> bool:
    """Recognise the files that the Hub and `datasets` keep beside a data set's tables."""
    return path.name in DATASET_METADATA or path.match("cache-*.arrow")


def _is_isoflop_output(folder: Path, cache_dir: Path) -> bool:
    """Recognise a study, a comparison or the cache, which change with every command and may lie inside the corpus."""
    is_output = any(all((folder / name).exists() for name in names) for names in OUTPUT_FOLDERS)
    return is_output or folder.resolve() == cache_dir.resolve()


def walk(root: Path, cache_dir: Path) -> list[Path]:
    files: list[Path] = []
    visited = set()
    for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(folder)) in visited or _is_isoflop_output(Path(folder), cache_dir):
            folders.clear()
            continue
        visited.add(real)
        folders[:] = [name for name in folders if not name.startswith(".") and name not in IGNORED_NAMES]
        files += [Path(folder, name) for name in names if not name.startswith(".") and name not in IGNORED_NAMES]
    return files


def _without_metadata(files: list[Path], format: int) -> list[Path]:
    others = [path for path in files if not _is_metadata(path)]
    has_tables = any(suffix_format(path)[0] != "text" for path in others)
    if format > 1 and not has_tables and 0 < len(others) < len(files):
        has_tables = file_format(max(others, key=os.path.getsize), "text")[0] != "text"
    return others if has_tables else files


def matches(pattern: Path, cache_dir: Path) -> list[Path]:
    """Expand a glob. The part of the path that exists is taken literally, whatever brackets it has."""
    if (root := nearest_existing(pattern)) == pattern:
        return [pattern]
    is_output = functools.cache(lambda folder: _is_isoflop_output(root / folder, cache_dir))
    found = map(Path, glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
    return [root / path for path in found if not any(map(is_output, path.parents[:-1]))]


def _expand(pattern: str, cache_dir: Path, format: int) -> list[Path]:
    if not (found := matches(Path(pattern).absolute(), cache_dir)):
        raise UserError(f"There is no corpus at {pattern}. Give data.files a file, a folder or a glob that matches.")
    paths = [
        path
        for match in found
        for path in (_without_metadata(walk(match, cache_dir), format) if match.is_dir() else [match])
    ]
    if not paths:
        raise UserError(f"The corpus at {pattern} is empty: the folder holds no files.")
    for path in paths:
        if not path.is_file():
            raise UserError(f"{path} is a broken link, a pipe or a device. A corpus must be ordinary files.")
    return paths


def _hashes_path(source: Source, cache_dir: Path) -> Path:
    return cache_dir / "hashes" / f"{digest([source.files, source.python])}.json"


def list_files(source: Source, cache_dir: Path, format: int) -> list[File]:
    """List a source's files in an order that depends on their contents alone. Identical files count once."""
    known = try_read(_hashes_path(source, cache_dir), json.loads) or {}
    files = {}
    try:
        paths = installed.source_files(source.python) if source.python else []
        for path in paths + [path for pattern in source.files for path in _expand(pattern, cache_dir, format)]:
            stamp = stamp_of(path)
            *known_stamp, content = known.get(str(path), [None])
            if tuple(known_stamp) != stamp:
                content = _settled_hash(path, stamp) if is_settled(stamp) else _hash(path)
            files[content, suffix_format(path)] = File(path, stamp, content)
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return [files[key] for key in sorted(files)]


def remember_hashes(source: Source, files: list[File], cache_dir: Path) -> None:
    """Save the files' hashes, so that later commands need not read a large corpus to know that it is the same."""
    known = json.dumps({str(file.path): [*file.stamp, file.content_hash] for file in files if is_settled(file.stamp)})
    path = _hashes_path(source, cache_dir)
    if try_read(path, bytes.decode) != known:
        write_atomic(path, known, durable=False)


def check_unchanged(files: list[File]) -> None:
    for file in files:
        if not file.path.exists() or stamp_of(file.path) != file.stamp:
            raise UserError(f"{file.path} changed while it was being read. Run again when it is finished.")


def describe(source: Source, files: list[File], format: int) -> dict[str, Any]:
    formats = [suffix_format(file.path) for file in files]
    description = {"files": len(files), "contents": digest([[file.content_hash for file in files], formats])}
    if source.python:
        return {"python": source.python, **description}
    may_have_tables = format > 1 or any(kind != "text" for kind, _ in formats)
    return description | ({"text_column": source.text_column} if may_have_tables else {})


def read_source(source: Source, files: list[File], by_suffix: bool = False) -> Iterator[tuple[list[bytes], int, float]]:
    """Yield blocks of documents, each with its first document's index in its file and the file bytes it covers."""
    if source.python:
        texts: Iterator[bytes] = (installed.read_source(file.path) for file in files)
        if source.python == "site_packages":
            texts = installed.without_near_duplicates(texts)
        for file, text in zip(files, texts, strict=True):
            yield split_long([text] if text.strip() else []), 0, file.size
        return
    for file in files:
        place, before = 0, 0.0
        form = suffix_format(file.path) if by_suffix else None
        for documents, done in read_documents(file.path, source.text_column or "text", form):
            yield documents, place, (done - before) * file.size
            place, before = place + len(documents), done


def estimate_distinct_bytes(source: Source, files: list[File]) -> int:
    """Measure the text with repeats counted once. A large corpus is scaled up from its start in each format."""
    if source.python:
        total = sum(file.size for file in files) * (installed.KEPT_SHARE if source.python == "site_packages" else 1)
        return round(total)
    total, counter = 0.0, DistinctCounter()
    enough = WHOLE_BYTES if sum(file.size for file in files) <= WHOLE_BYTES else SAMPLE_BYTES
    for kind in sorted({suffix_format(file.path) for file in files}):
        alike = [file for file in files if suffix_format(file.path) == kind]
        text, covered, stored = 0, 0.0, sum(file.size for file in alike)
        for documents, _, size in read_source(source, alike):
            counter.add(documents)
            text, covered = text + sum(map(len, documents)), covered + size
            if text >= enough and covered < stored:
                total += text * (stored / covered - 1)
                break
        total += text
    return round(total * counter.distinct_share())


def location(source: Source) -> str:
    return listing(source.files or source.tokens) or source.hub or f"this Python's {source.python}"


def empty_corpus(name: str, source: Source) -> UserError:
    return UserError(f"The corpus {name} is empty: there is no text in {location(source)}. Name one that has some.")
