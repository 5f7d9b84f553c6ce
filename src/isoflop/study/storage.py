"""Small records as JSON files."""

import json
from pathlib import Path
from typing import TypeVar

from isoflop.config.fields import from_plain, to_plain
from isoflop.errors import UserError
from isoflop.files import try_read, write_atomic

T = TypeVar("T")


def to_json(value: object) -> str:
    return json.dumps(to_plain(value))


def save(file: Path, value: object, durable: bool = True) -> None:
    write_atomic(file, to_json(value), durable)


def load(file: Path, cls: type[T], remedy: str = "") -> T:
    """Read a record that is needed. If it is damaged, the error ends with `remedy`."""
    try:
        return from_plain(cls, json.loads(file.read_bytes()))
    except ValueError:
        raise UserError(f"{file} is damaged. {remedy}".rstrip()) from None


def try_load(file: Path, cls: type[T]) -> T | None:
    """Read a record that work can go on without, or return None if it is missing or damaged."""
    return try_read(file, lambda content: from_plain(cls, json.loads(content)))
