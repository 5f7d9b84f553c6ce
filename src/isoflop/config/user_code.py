"""A user's own function, named as module:function and pinned to its source as module:function@hash.

The pinned name is part of a run's id, so runs of edited code never mix with earlier ones. Pinning only reads files.
Only `load` imports anything, and only the commands that plan or train call it.
"""

import ast
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from importlib.util import decode_source, resolve_name
from pathlib import Path
from typing import Any

from isoflop.errors import UserError, one_line
from isoflop.files import digest

PATTERN = r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(@[0-9a-f]{12})?"
_LIBRARIES = ("torch", "transformers")
"""These count by name alone. Every run uses them, and records their versions."""


def is_named(value: str) -> bool:
    return bool(re.fullmatch(PATTERN, value))


def pin(name: str, key: str) -> str:
    """Add the hash of its source to a function's name, or check the one that it has. Errors call it `key`."""
    bare, _, expected = name.partition("@")
    pinned = f"{bare}@{digest(_sources(bare.partition(':')[0], key))}"
    if expected and pinned != name:
        raise UserError(
            f"The source of {key}={bare} has changed since this study began, so its runs would not be comparable. "
            "Restore the source, or start a study in a new dir."
        )
    return pinned


def load(name: str, key: str) -> Callable[..., Any]:
    """Import a pinned function, from the working directory or else from Python's path."""
    bare, _, source = name.partition("@")
    module, _, function = bare.partition(":")
    if module not in _imported:
        _imported[module] = pin(name, key).partition("@")[2]
    elif source and source != _imported[module]:
        raise UserError(f"{module} has been edited since this process imported it. Restart Python.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        found: Callable[..., Any] = getattr(importlib.import_module(module), function)
    except Exception as error:  # the user's code may raise anything
        del _imported[module]
        raise UserError(
            f"Cannot import {key}={module}:{function}. {type(error).__name__}: {one_line(error)}."
        ) from None
    return found


_imported: dict[str, str] = {}
"""The hash of each module when it was imported. Python would go on using that version after an edit."""


def _sources(module: str, key: str) -> dict[str, str]:
    """Read a module, and all that it imports from its own package or from the working directory."""
    if not (first := _find(module, [str(Path.cwd()), *sys.path])):
        raise UserError(
            f"{key} names the module {module}, which is neither in {Path.cwd()} nor on Python's path. "
            "Type the command in the folder that holds it, or add that folder to PYTHONPATH."
        )
    package, root = module.partition(".")[0], first.parents[module.count(".") + (first.stem == "__init__")]
    own = [str(root)] if root.name not in ("site-packages", "dist-packages") else []
    sources, waiting = {}, [module] * (package not in _LIBRARIES)
    while waiting:
        name = waiting.pop()
        folders = [str(root)] if name.partition(".")[0] == package else [str(Path.cwd()), *own]
        if name and name not in sources and (file := _find(name, folders)):
            try:
                sources[name] = decode_source(file.read_bytes())
                parent = name if file.stem == "__init__" else name.rpartition(".")[0]
                waiting += [name.rpartition(".")[0], *_imports(ast.parse(sources[name], file), parent)]
            except (OSError, SyntaxError, ValueError, ImportError) as error:
                raise UserError(f"Cannot read {file}, which {key} uses: {one_line(error)}.") from None
    return sources


def _find(module: str, folders: list[str]) -> Path | None:
    """Find a module's source file as `import` would, but without running its packages."""
    spec = None
    for part in module.split("."):
        if not (spec := PathFinder.find_spec(part, folders)):
            return None
        folders = list(getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations) or ())
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
