"""What the adaptive planner finds and spends, beside the full grid.

    ISOFLOP_TABLES=FOLDER python scripts/bench/adaptive.py [tables] [laws] [--seeds 200]

`tables` replays published isoFLOP grids: the planner may ask for any run that the table has, and sees only those. With
noise, every run that it asks for, a further seed included, is the table's loss plus a fresh draw. `laws` does the same
for made-up laws on the ladders of the shipped experiments, and counts the steps that trunks share once.
"""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from isoflop.config.compose import compose
from isoflop.errors import UserError
from isoflop.fitting.curves import all_series, approach_2
from isoflop.fitting.diagnostics import seed_noise
from isoflop.fitting.fit import fit_all
from isoflop.fitting.result import IsoFlop
from isoflop.fitting.screen import select_runs
from isoflop.fitting.sources import read_runs
from isoflop.planning.grid import grid, trainable
from isoflop.planning.ladder import ladder
from isoflop.planning.runs import Run, make_run
from isoflop.search.placement import Curve, place

PORIAN = ("porian_rw_tuned", "porian_owt2_tuned", "porian_rw_cosine")
GUESS = 20.0
NOISE = 0.02
# An experiment, its vocabulary, and the noise of its losses.
SETTINGS = (("demo", 257, 0.02), ("h100_1h", 8192, 0.003), ("h100_8h", 8192, 0.003), ("h100_1h", 8192, 0.02))

Loss = Callable[[float, float], float]


def replay(candidates: Mapping[float, Sequence[float]], loss: Loss, guess: float = GUESS) -> pd.DataFrame:
    """The runs that the planner asks for, in order."""
    curves, rows = {budget: Curve(budget, sizes) for budget, sizes in candidates.items()}, []
    while placements := place(curves.values(), guess):
        number = rows[-1][0] + 1 if rows else 1
        for placed in placements:
            runs = [(size, loss(placed.budget, size)) for size in placed.sizes]
            curves[placed.budget] = curves[placed.budget].after(runs)
            rows += [(number, placed.budget, *run) for run in runs]
    return pd.DataFrame(rows, columns=["round", "budget", "params", "loss"])


def approach_2_of(runs: pd.DataFrame, verify: bool = False) -> IsoFlop | None:
    """Approach 2 as `isoflop fit` gives it, without the time that the other approaches take."""
    table = runs[["budget", "params", "loss"]].assign(tokens=runs.budget / 6 / runs.params)
    kept, _ = select_runs(read_runs(table))
    part = approach_2(all_series(kept, seed_noise(kept))[0])
    if isinstance(part, str):
        return None
    if verify and fit_all(table).isoflop.intervals != part.intervals:
        raise UserError("This script no longer fits as `isoflop fit` does.")
    return part


def score(runs: pd.DataFrame, exponent: float, top_size: float, verify: bool = False) -> dict[str, float]:
    """A study with no exponent counts as not covered, and as infinitely far off."""
    if (part := approach_2_of(runs, verify)) is None or not part.intervals:
        return {"covered": 0, "half-width": np.inf, "a off": np.inf, "top off": np.inf}
    (low, high), top = part.intervals["a"], part.budgets[-1]
    return {
        "covered": float(low <= exponent <= high),
        "half-width": (high - low) / 2,
        "a off": abs(part.a - exponent),
        "top off": abs(top.params / top_size - 1),
    }


def replay_table(table: pd.DataFrame, noise: float, seeds: int) -> pd.DataFrame:
    """One row for each seed. The truth is what `isoflop fit` finds on the whole table without noise."""
    truth = fit_all(table).isoflop
    losses = table.groupby(["budget", "params"]).loss.mean().to_dict()
    candidates = {budget: sorted(set(runs.params)) for budget, runs in table.groupby("budget")}
    rows = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        runs = replay(candidates, lambda budget, size, rng=rng: losses[budget, size] + noise * rng.normal())
        cost = {"compute": runs.budget.sum() / table.budget.sum(), "rounds": runs["round"].max()}
        rows.append(score(runs, truth.a, truth.budgets[-1].params, verify=not seed) | cost)
    return pd.DataFrame(rows)


def made_up_law(rng: np.random.Generator, budget: float) -> tuple[Loss, Callable[[float], float], float]:
    """Loss, best size and exponent of E + A/N^α + B/D^β, whose best at `budget` is 7 to 60 tokens a parameter."""
    alpha, beta = rng.uniform(0.25, 0.55, 2)
    best = np.sqrt(budget / 6 / np.exp(rng.uniform(np.log(7), np.log(60))))
    excess = rng.uniform(1.5, 3) / (alpha + beta)

    def loss(flops: float, size: float) -> float:
        return 1.7 + excess * (beta * (best / size) ** alpha + alpha * (budget / best * size / flops) ** beta)

    exponent = beta / (alpha + beta)
    return loss, lambda flops: best * (flops / budget) ** exponent, exponent


def trained_flops(rounds: Sequence[Sequence[Run]]) -> float:
    """A run takes up its trunk if that has not gone past its own branch point; else it starts afresh."""
    reached: dict[str, int] = {}
    total = 0.0
    for run in (run for round_ in rounds for run in sorted(round_, key=lambda run: run.steps)):
        trunk = reached.get(run.job, 0)
        total += run.flops * (1 - trunk * (trunk <= run.branch_step) / run.steps)
        reached[run.job] = max(trunk, run.branch_step)
    return total


def replay_laws(experiment: str, vocab_size: int, noise: float, seeds: int) -> Iterator[dict[str, Any]]:
    config = compose([f"experiment={experiment}"])
    budgets, fixed = config.sweep.budgets, grid(config, "", vocab_size)
    shapes = {shape.params: shape for shape in ladder(config.model, vocab_size)}
    candidates = {budget: [n for n in shapes if trainable(config, shapes[n], budget)] for budget in budgets}
    guess = float(np.sqrt(np.prod(config.sweep.tokens_per_param)))

    def flops(runs: pd.DataFrame) -> float:
        seeded = runs.assign(seed=runs.groupby(["budget", "params"]).cumcount()).groupby("round")
        return trained_flops(
            [
                [make_run("", config.recipe, shapes[run.params], run.budget, run.seed) for run in round_.itertuples()]
                for _, round_ in seeded
            ]
        )

    whole = pd.DataFrame([(1, run.budget, run.params) for run in fixed], columns=["round", "budget", "params"])
    ahead = place([Curve(*each) for each in candidates.items()], guess, ahead=True)
    planned = pd.DataFrame([(1, at.budget, size) for at in ahead for size in at.sizes], columns=whole.columns)
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        clean, best, exponent = made_up_law(rng, min(budgets))

        def loss(budget: float, size: float, clean: Loss = clean, rng: np.random.Generator = rng) -> float:
            return clean(budget, size) + noise * rng.normal()

        on_grid = whole.assign(loss=list(map(loss, whole.budget, whole.params)))
        for name, runs, plan in (("grid", on_grid, whole), ("adaptive", replay(candidates, loss, guess), planned)):
            spent = flops(runs)
            cost = {"compute": spent / flops(whole), "of plan": spent / flops(plan), "rounds": runs["round"].max()}
            yield {"sizes": name} | score(runs, exponent, best(max(budgets))) | cost


def summarise(rows: pd.DataFrame) -> pd.Series:
    """Means for coverage and cost, medians for the errors."""
    return pd.Series(
        {name: rows[name].median() if "off" in name or "width" in name else rows[name].mean() for name in rows}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["tables", "laws"])
    parser.add_argument("--seeds", type=int, default=200)
    arguments, lines = parser.parse_args(), {}
    if "tables" in arguments.parts:
        if "ISOFLOP_TABLES" not in os.environ:
            parser.error("set ISOFLOP_TABLES to the folder of public tables")
        for name, noise in [(name, 0.0) for name in (*PORIAN, "llama3")] + [(name, NOISE) for name in PORIAN]:
            table = pd.read_csv(Path(os.environ["ISOFLOP_TABLES"]) / f"{name}_isoflop.csv")
            lines[name, noise, "adaptive"] = summarise(replay_table(table, noise, arguments.seeds if noise else 1))
    for experiment, vocab_size, noise in SETTINGS * ("laws" in arguments.parts):
        rows = pd.DataFrame(replay_laws(experiment, vocab_size, noise, arguments.seeds))
        for name, own in rows.groupby("sizes"):
            lines[experiment, noise, name] = summarise(own.drop(columns="sizes"))
    print(pd.DataFrame(lines).T.rename_axis(["", "noise", "sizes"]).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
