import re
import shlex

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from isoflop.errors import UserError
from isoflop.fitting.fit import fit_document
from isoflop.fitting.pooling import find_series
from isoflop.fitting.sources import read_runs


def marked_by(table):
    origin = read_runs(table)
    pooled = find_series(origin, origin.runs())
    return pooled and (pooled.label.column or "the order")


def scaled(table, factor, **columns):
    return table.assign(loss=table.loss * factor, **columns)


def grid(table, best):
    return pd.concat(scaled(table, 1 + 0.01 * step**2, lr=best * 2.0**step) for step in (-1, 0, 1))


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(lambda a, b, apart: (a, scaled(b, 0.93)), id="the same runs"),
        pytest.param(lambda a, b, apart: (a, scaled(b, 1.008)), id="a small gap"),
        pytest.param(lambda a, b, apart: (a, scaled(b[:4], 1.3)), id="a few runs that look diverged"),
        pytest.param(lambda a, b, apart: (a, scaled(apart, 1.03)), id="other sizes"),
        pytest.param(lambda a, b, apart: (a.assign(lr=3e-3), scaled(b[:15], 0.93, lr=2e-3)), id="other rates"),
        pytest.param(lambda a, b, apart: (grid(a, 3e-3), grid(scaled(b, 0.98), 2e-2)), id="other grids"),
        pytest.param(lambda a, b, apart: (a.assign(seed=0), scaled(b, 1.05, seed=1)), id="other seeds"),
        pytest.param(lambda a, b, apart: (a, scaled(b, (b.params / 5e8) ** 0.01)), id="crossing"),
        pytest.param(lambda a, b, apart: (a, scaled(b, np.where(b.index % 9, 1.02, 3))), id="some diverged"),
        pytest.param(lambda a, b, apart: (a[2::5], scaled(b[2::5], 1.2)), id="two ladders"),
    ],
)
@pytest.mark.parametrize("values", [("web", "code"), (0, 1), (False, True), ("", "new")])
def test_series_are_found_whatever_their_column_holds(sweep, pair, values):
    parts = pair(sweep(noise=0.002), sweep(noise=0.002, seed=1), sweep(noise=0.002, seed=1, centre=1.3))
    assert marked_by(pd.concat(part.assign(x7=value) for part, value in zip(parts, values, strict=True))) == "x7"


def test_the_refusal_names_the_column_and_each_remedy_works(sweep, said):
    web, code = sweep(noise=0.002), scaled(sweep(noise=0.002, seed=1), 0.93)
    table = pd.concat([web.assign(mix="web"), code.assign(mix="code")])
    with pytest.raises(UserError, match=r"(?s)'mix' marks 2 series.*--where mix=code.*compare TABLE --by mix"):
        fit_document(table)
    alone = fit_document(code)["parametric"]
    assert fit_document(table, where={"mix": "code"})["parametric"] == alone
    assert fit_document(table, columns={"tuned": "mix"})["parametric"] == alone
    assert fit_document(table, columns={"seed": "mix"})["run_count"] == 40
    assert said(fit_document(table, keep_all=True), "'mix' marks 2 series")


@pytest.mark.parametrize(
    ("name", "pattern"), [("{0}_n{1}", "adamw_*"), ("gpt-{0}-{1}", "*-adamw-*"), ("{1}/{0}", "*/adamw")]
)
def test_a_word_in_the_runs_names_marks_series(sweep, name, pattern):
    table = pd.concat(
        scaled(sweep(noise=0.002, seed=seed), 1 - 0.02 * seed, name=[name.format(word, at) for at in range(20)])
        for seed, word in enumerate(["adamw", "nadamw"])
    )
    with pytest.raises(UserError, match=re.escape(f"--where 'name={pattern}'")):
        fit_document(table)
    assert {run["row"] for run in fit_document(table, where={"name": pattern})["runs"]} == set(range(1, 21))


def test_tables_stacked_with_no_label(sweep):
    with pytest.raises(UserError, match="no column tells them apart"):
        fit_document(pd.concat([sweep(noise=0.002), scaled(sweep(noise=0.002, seed=1), 1.05)]))


def test_series_in_a_long_table(sweep):
    long = sweep(np.logspace(18, 21, 200), 50, noise=0.01)
    table = pd.concat([long.assign(mix="a"), scaled(long, 1.02, mix="b")]).sample(frac=1, random_state=0)
    assert marked_by(table) == "mix"


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([0, 0.002, 0.01]), st.integers(1, 4), st.booleans(), st.booleans())
def test_seeds_grids_and_labels_that_mean_nothing_are_one_series(sweep, seed, noise, seeds, tuned, by_loss):
    rng = np.random.default_rng(seed)
    table = pd.concat(
        scaled(sweep(noise=noise, seed=seed + at), 1 + rng.normal(0, noise / 3), seed=at, node="abcd"[at])
        for at in range(seeds)
    )
    if tuned:
        table = grid(table, 3e-3).assign(min_lr=lambda table: table.lr / 10, tag=lambda table: "lr" + table.lr.map(str))
    table = table.assign(
        host=rng.choice(["ann", "bob", "cy"], len(table), p=[0.7, 0.2, 0.1]),
        gpu=np.where(table.params > 3e8, "h100", "a100"),
        layers=np.round(np.log2(table.params) / 2),
        long=table.tokens > 20 * table.params,
    )
    assert marked_by(table.sort_values("loss").drop(columns=["seed", "node"]) if by_loss else table) is None


SEVERAL = {"kempner_isoflop": "corpus", "optimizers": "optimizer", "tiny_bytes": "schedule", "clark_moe": "router"}


def test_of_the_public_tables_only_those_with_several_series_are_refused(tables):
    assert {path.stem: column for path in tables.glob("*.csv") if (column := marked_by(path))} == SEVERAL


def test_gadres_three_corpora_stacked(tables):
    parts = [pd.read_csv(tables / f"gadre_{name}.csv") for name in ("c4", "redpajama", "refinedweb")]
    with pytest.raises(UserError, match=re.escape("'run' marks 3 series ('c4_*', 'rpj-*', 'rw_*')")):
        fit_document(pd.concat(parts))
    assert fit_document(pd.concat(parts), where={"run": "rpj-*"})["digest"] == fit_document(parts[1])["digest"]
    assert marked_by(pd.concat(parts).drop(columns="run")) == "the order"


def test_kempners_sweep_leads_to_the_right_flags(cli, tables):
    flags = []
    while (done := cli("fit", tables / "as-published/kempner_sweep.csv", *flags)).code and len(flags) < 6:
        flags += shlex.split(re.search(r"--(column|where) \S+[^.\s]", done.err)[0])
    assert flags == ["--column", "loss=val_loss", "--where", "data=fineweb-100b"]
    assert "budget = 'iso_flop'" in done.err and "90 runs" in done.out
