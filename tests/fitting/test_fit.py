import json
import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from isoflop.config.compose import compose
from isoflop.data.pipeline import make_manifests
from isoflop.data.store import tokenizer_path
from isoflop.fitting.fit import fit, fit_document
from isoflop.fitting.load import load_law
from isoflop.planning.grid import grid
from isoflop.study.folder import Study
from isoflop.study.records import Execution, Result, Round
from isoflop.tables import wandb_project


@pytest.fixture
def table(sweep, tmp_path):
    sweep(noise=0.005).to_csv(tmp_path / "runs.csv", index=False)
    return tmp_path / "runs.csv"


def test_the_saved_law_is_the_fitted_one(table, tmp_path):
    law = fit(table, out=tmp_path / "out")
    assert load_law(tmp_path / "out") == load_law(tmp_path / "out/fit.json") == law
    approach_3, fitted = load_law(f"{tmp_path / 'out'}#parametric"), law.document["parametric"]
    assert (approach_3.form.k, approach_3.form.a) == (1, fitted["a"])


def test_the_order_of_rows_does_not_matter(sweep):
    table = sweep(noise=0.01)
    one, other = fit_document(table), fit_document(table.sample(frac=1, random_state=0))
    assert all(one[part] == other[part] for part in ("parametric", "isoflop", "envelope", "forecast"))


def test_another_process_prints_the_same_and_imports_nothing_heavy(cli, table):
    program = (
        "import atexit, sys; from isoflop.cli import main; "
        "atexit.register(lambda: print(*{'torch', 'wandb', 'scipy', 'matplotlib'} & set(sys.modules), end='')); main()"
    )
    printed = subprocess.run([sys.executable, "-c", program, "fit", table, "--json"], capture_output=True, text=True)
    assert printed.stdout == cli("fit", table, "--json").out
    assert json.loads(printed.stdout)["parametric"].keys() >= {"E", "A", "B", "alpha", "beta", "a", "objective"}


def test_the_summary_holds_the_answer_and_no_control_codes(cli, sweep, tmp_path):
    runs = sweep(noise=0.002).assign(run="\x1b[2J[red]x")
    runs.loc[7, "loss"] = 9
    runs.to_csv(tmp_path / "runs.csv", index=False)
    shown = cli("fit", tmp_path / "runs.csv", "--out", tmp_path).out
    document = json.loads((tmp_path / "fit.json").read_text())
    assert all(f"{document[name]['a']:.3f} [" in shown for name in ("envelope", "isoflop", "parametric", "forecast"))
    assert "Back-test" in shown
    assert "?[2J[red]x" in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--column", "params"], "KEY=VALUE"),
        (["--where", "a=1", "--where", "a=2"], "twice"),
        (["--accuracy", "loss=half"], "chance level"),
        (["--accuracy", "mmlu"], "mmlu"),
        (["--counting", "some"], "matmul"),
        (["--held-out", "wiki"], "loss_wiki"),
        (["--base", "nobody"], "no law"),
        (["--out", "{table}"], "Cannot write"),
    ],
)
def test_bad_options(cli, table, arguments, cause):
    ended = cli("fit", table, *(argument.format(table=table) for argument in arguments))
    assert (ended.code, ended.out) == (2, "")
    assert cause in ended.err


def test_a_long_table_is_fitted_whole(sweep):
    document = fit_document(sweep(sizes=2500, noise=0.01))
    assert document["run_count"] == 10_000 > len(document["runs"])
    assert document["parametric"]["a"] == pytest.approx(0.37 / 0.72, abs=0.005)


def test_a_projects_table_is_saved_beside_its_fit(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(wandb_project, "read_project", lambda address: sweep(noise=0.005).assign(state="finished"))
    law = fit("wandb://team/project", out=tmp_path)
    assert fit(tmp_path / "table.csv").form.a == pytest.approx(law.form.a, rel=1e-6)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """The demo's plan, and a function that gives its runs losses from a formula."""
    monkeypatch.setenv("ISOFLOP_CACHE", str(tmp_path / "cache"))
    rng = random.Random(0)
    documents = [{"text": "".join(rng.choices("abcdefgh ", k=2000))} for _ in range(2000)]
    pd.DataFrame(documents).to_json(tmp_path / "corpus.jsonl", orient="records", lines=True)
    config = compose([f"data.files={tmp_path}/corpus.jsonl", f"dir={tmp_path}/study", f"cache_dir={tmp_path}/cache"])
    (manifest,) = make_manifests([config.data], Path(config.cache_dir))
    folder = Study.create(config, manifest, tokenizer_path(manifest, Path(config.cache_dir)))
    runs = sorted(grid(config, manifest.id, manifest.vocab_size), key=lambda run: run.budget)
    folder.save_request(config, "grid")
    folder.add_round(Round(plan="grid", reasons=(), runs=tuple(runs)), after=0)
    execution = Execution(device="cpu", peak_flops=1e11)

    def finish(count):
        for run in runs[:count]:
            losses = dict.fromkeys(manifest.held_out, 1 + 61 / run.params**0.5 + 72 / run.tokens**0.38)
            scores = {"losses": losses, "bits_per_byte": losses}
            folder.finish(
                run,
                Result(status="done", **scores, own_steps=run.steps, seconds={}, execution=execution, finished=""),
                (),
            )

    return folder, finish, len(runs)


def test_a_study_as_its_runs_come_in(cli, study):
    folder, finish, planned = study
    assert "no finished sweep runs" in cli("fit", folder.path).err

    finish(5)
    partial = json.loads(cli("fit", folder.path, "--json").out)
    assert (partial["forecast"], len(partial["profiles"]), len(partial["excluded"])) == (None, 1, planned - 5)

    finish(planned)
    assert cli("fit", folder.path).code == 0
    law = load_law(folder.path)
    assert (law.form.alpha, law.form.beta, law.form.expansion) == pytest.approx((0.5, 0.38, 1), rel=1e-4)
    assert (law.counting, law.study.uid) == ("matmul", folder.identity.uid)

    (name,) = folder.manifest.held_out
    assert cli("fit", folder.path, "--held-out", name).code == 0
    assert load_law(folder.path) == law
    assert name in cli("fit", folder.path, "--held-out", "other").err
