"""Write report.html and figures/ for a study, or for the folder of a fit."""

import hashlib
import json
import os
import re
from pathlib import Path

from isoflop.errors import UserError
from isoflop.files import write_atomic
from isoflop.laws.load import FIT_FILE
from isoflop.study.folder import Study

PAGE, FIGURES = "report.html", "figures"

# A stamp hashes what the report was made from, and names its figures.
_STAMP = re.compile(rb'<meta name="isoflop-inputs" content="(\w+)([\w ]*)">')
_REWRITTEN = ("study.json", "request.json", FIT_FILE)
_RECORDS = ("rounds/*.json", "runs/*/result.json", "jobs/*/progress.json", "failures/*.json", "spent/*.json")


def report(folder: str | os.PathLike[str]) -> Path:
    """Bring a folder's report up to date, and return the path of its page.

    A study whose fit.json is missing, or is of other runs than it has now, is fitted first. If nothing that the
    report reads has changed, nothing is done.
    """
    folder = Path(folder).expanduser()
    if folder.name == FIT_FILE and folder.is_file():
        folder = folder.parent
    if folder.is_file():
        raise UserError(
            f"{folder} is a file. For a table of runs: isoflop fit TABLE --out DIR, then isoflop report DIR."
        )
    study = None if (folder / FIT_FILE).is_file() and not Study.exists(folder) else Study.open(folder)
    try:
        records = _records_hash(folder, study)  # before they are read, so that a run that ends meanwhile is not missed
        if not _is_current(folder, records):
            _write(folder, study, records)
    except OSError as error:
        raise UserError(f"Cannot write the report in {folder}: {error.strerror} ({error.filename}).") from error
    return folder / PAGE


def reading(folder: Path) -> str | None:
    """How the table behind a folder's fit was read. None for a study, or a fit.json that does not say."""
    path = folder.expanduser()
    try:
        return str(json.loads((path / FIT_FILE if path.is_dir() else path).read_bytes())["reading"] or "") or None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(folder: Path, study: Study | None, records: str) -> None:
    # These take a second to import, which a report that is up to date need not wait for.
    from isoflop.reporting.evidence import of_fit, of_study
    from isoflop.reporting.figures.gallery import gallery
    from isoflop.reporting.page import page

    evidence = of_study(study) if study else of_fit(folder)
    inputs = _inputs_hash(folder, records)
    figures = gallery(evidence)
    images = {name: files["png"] for name, files in figures.items() if files}
    text = page(evidence, images, " ".join([inputs, *images]))
    for name, files in figures.items():
        for path in _figure_files(folder, name):
            if files:
                write_atomic(path, files[path.suffix[1:]], durable=False)
            else:
                path.unlink(missing_ok=True)
    write_atomic(folder / PAGE, text.encode(errors="replace"))


def _figure_files(folder: Path, name: str) -> list[Path]:
    return [folder / FIGURES / f"{name}.{suffix}" for suffix in ("png", "pdf")]


def _is_current(folder: Path, records: str) -> bool:
    stamp = _STAMP.search((folder / PAGE).read_bytes()) if (folder / PAGE).is_file() else None
    if not stamp or stamp[1].decode() != _inputs_hash(folder, records):
        return False
    return all(path.is_file() for name in stamp[2].decode().split() for path in _figure_files(folder, name))


def _records_hash(folder: Path, study: Study | None) -> str:
    """Of a study's records and of this package, by their sizes and times: there can be thousands."""
    package = Path(__file__).parents[1]
    found = [(package, path) for pattern in ("**/*.py", "reporting/templates/*") for path in package.glob(pattern)]
    found += [(folder, path) for pattern in _RECORDS for path in folder.glob(pattern)]
    stats = {str(path.relative_to(root)): path.stat() for root, path in found}
    state = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    at_work = sorted(job for job in study.live_claims() if not job.startswith("driver")) if study else []
    return hashlib.sha256(json.dumps([state, at_work]).encode()).hexdigest()


def _inputs_hash(folder: Path, records: str) -> str:
    """Every `isoflop run` writes these files again, so they count by their content."""
    contents = [(folder / name).read_bytes() for name in _REWRITTEN if (folder / name).is_file()]
    return hashlib.sha256(b"".join([records.encode(), *contents])).hexdigest()[:16]
