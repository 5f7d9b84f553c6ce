"""What one destination already holds. It only saves work: without it, runs are resumed or written again."""

from pathlib import Path

from isoflop.files import read_if_sound, write_atomic


class Ledger:
    """A file for each entry, so that a write costs the same in a study of any size."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        found = {file.name: read_if_sound(file, bytes.decode) for file in folder.glob("[!.]*")}
        self.entries = {name: value for name, value in found.items() if value and value.isprintable()}

    def write(self, name: str, value: str) -> None:
        write_atomic(self._folder / name, value, durable=False)
        self.entries[name] = value

    def forget(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        self.entries.pop(name, None)
