"""Time `isoflop report` from the shell, on a small study and on 2,000 runs, beside bare Matplotlib.

python scripts/bench/report.py
"""

import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isoflop.fitting.fit import fit_document

FIXTURES = Path(__file__).parents[2] / "tests/reporting/report/conftest.py"
BASELINE = """
import io, sys, numpy, matplotlib
from matplotlib.figure import Figure
matplotlib.rcParams["pdf.fonttype"] = 42
for _ in range(int(sys.argv[1])):
    figure = Figure((5.4, 4.2), dpi=200, layout="constrained")
    figure.add_subplot(xlabel="N", ylabel="Loss").scatter(*numpy.random.rand(2, int(sys.argv[2])))
    for suffix in ("png", "pdf"):
        figure.savefig(io.BytesIO(), format=suffix)
"""


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def measure(name: str, folder: Path, runs: int) -> None:
    first = seconds("-m", "isoflop", "report", folder)
    figures = len(list(folder.glob("figures/*.png")))
    bare, size = seconds("-c", BASELINE, figures, runs), (folder / "report.html").stat().st_size / 1e6
    print(f"{name:8}{runs:6}{figures:9}{first:8.1f} s{size:6.1f} MB{bare:14.1f} s", flush=True)


def main() -> None:
    finished_study = runpy.run_path(str(FIXTURES))["finished_study"]
    print("          runs  figures    report     page  bare figures")
    with tempfile.TemporaryDirectory() as scratch:
        for seeds in (2, 167):  # of 12 runs each
            overrides = ["sweep.tokens_per_param=[30,40]", f"sweep.seeds={list(range(seeds))}".replace(" ", "")]
            study = finished_study(Path(scratch) / f"study-{seeds}", overrides)
            fit_document(study.path)
            measure("study", study.path, len(study.runs()))
        study.write_table()
        fit = fit_document(study.path / "runs.csv", out=Path(scratch) / "table")
        measure("table", Path(scratch) / "table", fit["run_count"])


if __name__ == "__main__":
    main()
