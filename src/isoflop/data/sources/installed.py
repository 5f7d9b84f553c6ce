"""Corpora that come with Python: the standard library's source, and that of the installed packages."""

import os
import site
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

# The tests are missing from many distributions, and the codecs are tables that differ in little.
STDLIB_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}
# Upgrading isoflop must not change a study's corpus.
PACKAGES_SKIPPED = {"isoflop", "__pycache__"}
KEPT_SHARE = 0.75
"""About how much of a machine-learning environment's source is left without its near-duplicates."""


def source_files(which: str) -> list[Path]:
    suffixes: tuple[str, ...]
    if which == "stdlib":
        roots, skipped, suffixes = [sysconfig.get_path("stdlib")], STDLIB_SKIPPED, (".py",)
    else:
        roots = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
        skipped, suffixes = PACKAGES_SKIPPED, (".py", ".pyi", ".h", ".hpp", ".cuh")
    files: list[Path] = []
    for root in roots:
        for folder, folders, names in os.walk(root):
            folders[:] = [name for name in folders if name not in skipped]
            # _sysconfigdata records how and where this Python was built.
            wanted = (name for name in names if name.endswith(suffixes) and not name.startswith("_sysconfigdata"))
            files += [path for name in wanted if (path := Path(folder, name)).is_file()]
    return files


def read_source(path: Path) -> bytes:
    return path.read_text(encoding="utf-8-sig", errors="replace").encode()


def without_near_duplicates(texts: Iterable[bytes]) -> Iterator[bytes]:
    """Blank each text that has most of its long lines in earlier ones.

    Families such as transformers' models differ in little but names. Left in, they would be repeated data, and would
    leak held-out files into training.
    """
    seen = np.zeros(2**26, dtype=bool)
    for text in texts:
        lines = [line for line in map(bytes.strip, text.split(b"\n")) if len(line) >= 20]
        slots = np.fromiter(map(xxhash.xxh32_intdigest, lines), dtype=np.int64, count=len(lines)) % len(seen)
        is_new = 2 * np.count_nonzero(seen[slots]) <= len(slots)
        if is_new:
            seen[slots] = True
        yield text if is_new else b""
