"""The time of `isoflop fit` beside the fit in Hoffmann et al., and how it grows with the table.

    python scripts/bench/fit.py speed TABLE    a CSV of params, tokens and loss
    python scripts/bench/fit.py growth
    python scripts/bench/fit.py coverage       how often the intervals hold the truth, on simulated sweeps

The baseline is the paper's recipe, L-BFGS-B from a grid of 4,500 starts, given its exact gradient.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

# With more threads the baseline spends most of its time waking them, which would flatter us tenfold.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from isoflop.fitting.fit import fit_document
from isoflop.fitting.parametric import point_fit
from isoflop.fitting.sources import read_runs
from isoflop.laws.published import PUBLISHED

TRUTH = PUBLISHED["besiroglu"].form


def papers_fit(table: pd.DataFrame) -> float:
    x, y, target = np.log(table[["params", "tokens", "loss"]].to_numpy(float).T)

    def objective(constants: np.ndarray) -> tuple[float, np.ndarray]:
        a, b, e, alpha, beta = constants
        terms = np.stack([a - alpha * x, b - beta * y, np.full(len(x), e)])
        predicted = np.logaddexp.reduce(terms)
        pull = np.clip(predicted - target, -1e-3, 1e-3)
        shares = np.exp(terms - predicted) * pull
        return pull @ (predicted - target - pull / 2), np.array([*shares.sum(axis=1), -shares[0] @ x, -shares[1] @ y])

    scales, floors, exponents = np.arange(0, 30, 5), np.arange(-1, 1.5, 0.5), np.arange(0, 2.5, 0.5)
    starts = itertools.product(scales, scales, floors, exponents, exponents)
    return min(minimize(objective, start, jac=True, method="L-BFGS-B").fun for start in starts)


def whole_process(*arguments: object) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "isoflop", "fit", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def speed(path: str) -> None:
    began = time.perf_counter()
    papers_objective = papers_fit(pd.read_csv(path))
    baseline = time.perf_counter() - began
    runs = read_runs(path).runs()
    with tempfile.TemporaryDirectory() as folder:
        timings = {
            "isoflop fit, whole process": np.median([whole_process(path, "--out", folder)[0] for _ in range(5)]),
            "the same in Python": np.median(timeit.repeat(lambda: fit_document(path), number=1, repeat=5)),
            "the point fit": np.median(timeit.repeat(lambda: point_fit(runs), number=1, repeat=25)),
        }
    ours = fit_document(path, keep_all=True)["parametric"]["objective"]
    print(f"{len(runs)} runs. The paper's fit: {baseline:.1f} s, objective {papers_objective:.10g}; ours {ours:.10g}")
    for name, seconds in timings.items():
        print(f"{name:28} {seconds:8.4f} s   1/{baseline / seconds:,.0f}")


def sweep(budgets: np.ndarray, sizes: int, noise: float, seed: int) -> pd.DataFrame:
    flops = np.repeat(budgets, sizes)
    params = TRUTH.optimum(flops)[0] * np.tile(np.geomspace(1 / 3, 3, sizes), len(budgets))
    luck = np.exp(np.random.default_rng(seed).normal(scale=noise, size=len(flops)))
    tokens = flops / 6 / params
    return pd.DataFrame({"params": params, "tokens": tokens, "loss": TRUTH.loss(params, tokens) * luck})


def growth() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for rows in (100, 1_000, 10_000, 100_000, 1_000_000):
            sweep(np.logspace(18, 21, 10), rows // 10, 0.01, 0).to_csv(Path(folder) / "runs.csv", index=False)
            seconds, megabytes = whole_process(Path(folder) / "runs.csv", "--out", folder)
            print(f"{rows:>9,} rows {seconds:6.2f} s {megabytes:6.0f} MB")


def coverage(repeats: int = 100) -> None:
    designs = {
        "20 runs over 8x": (np.geomspace(1e18, 8e18, 4), 5),
        "20 runs over 1000x": (np.logspace(18, 21, 4), 5),
        "400 runs over 1000x": (np.logspace(18, 21, 20), 20),
    }
    shares = {}
    for name, (budgets, sizes) in designs.items():
        fits = (fit_document(sweep(budgets, sizes, 0.01, seed)) for seed in range(repeats))
        shares[name] = pd.DataFrame(map(held, fits), dtype=float).mean()
    print(pd.DataFrame(shares).round(2).to_string())


def held(document: dict) -> dict[str, bool]:
    def holds(part: dict, name: str, truth: float) -> bool:
        return part["intervals"][name][0] <= truth <= part["intervals"][name][1]

    found = {f"{name} a": holds(part, "a", TRUTH.a) for name in ("envelope", "isoflop") if (part := document[name])}
    for name in ("a", "E", "alpha", "beta") if document["parametric"] else ():
        found[f"parametric {name}"] = holds(document["parametric"], name, getattr(TRUTH, name))
    if document["forecast"]:
        far = document["forecast"]["optima"][2]
        found["loss at 100x"] = holds(far, "loss", TRUTH.loss(far["params"], far["tokens"]))
        found["best size at 100x"] = holds(far, "params", TRUTH.optimum(far["flops"])[0])
    return found | {"all four given": all(document[name] for name in ("envelope", "isoflop", "parametric", "forecast"))}


if __name__ == "__main__":
    {"speed": speed, "growth": growth, "coverage": coverage}[sys.argv[1]](*sys.argv[2:])
