"""The package as a notebook meets it."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

import isoflop
from isoflop.cli import VERBS

ROOT = Path(__file__).parents[1]
HOSTILE = "<script>alert(1)</script>\x1b[2J"


def test_every_export_is_listed_typed_and_documented():
    imports = (node for node in ast.walk(ast.parse(inspect.getsource(isoflop))) if isinstance(node, ast.ImportFrom))
    typed = {alias.name: node.module for node in imports if node.module.startswith("isoflop.") for alias in node.names}
    assert typed == {name: getattr(isoflop, name).__module__ for name in dir(isoflop)}
    assert set(VERBS) < set(typed)
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in typed if f"`{name}" not in page or not getattr(isoflop, name).__doc__] == []
    assert not hasattr(isoflop, "fitt")


def test_importing_the_package_imports_nothing_else():
    code = "import sys, isoflop; dir(isoflop); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in modules if name.startswith(("isoflop.", "numpy"))] == []


@pytest.fixture(scope="module")
def runs():
    flops = np.repeat([1e18, 1e19, 1e20, 1e21], 5)
    params = np.sqrt(flops / 120) * np.tile(np.geomspace(1 / 3, 3, 5), 4)
    loss = isoflop.load_law("besiroglu").form.loss(params, flops / 6 / params)
    noise = np.random.default_rng(0).normal(1, 0.002, 20)
    return pd.DataFrame({"run": HOSTILE, "params": params, "tokens": flops / 6 / params, "loss": loss * noise})


@pytest.fixture(scope="module")
def law(runs, tmp_path_factory):
    runs.to_csv(file := tmp_path_factory.mktemp("api") / f"{HOSTILE.replace('/', '')}.csv", index=False)
    return isoflop.fit(file)


@pytest.mark.parametrize(
    ("make", "rows", "column"),
    [
        (lambda law, runs: law, 4, "params_high"),
        (lambda law, runs: law.fit, 4, "a_low"),
        (lambda law, runs: isoflop.load_law("hoffmann"), 4, "loss_low"),
        (lambda law, runs: isoflop.advise(law, 1e24), 1, "tokens_high"),
        (lambda law, runs: isoflop.predict(law, table=runs), 20, "inside"),
        (lambda law, runs: isoflop.predict(law, "7B", "2T"), 1, "wasted_flops"),
        (lambda law, runs: isoflop.cost("7B", "2T", price=2), 1, "dollars"),
        (lambda law, runs: isoflop.compare(runs, runs.assign(loss=runs["loss"] * 1.05)), 2, "loss_high"),
        (lambda law, runs: isoflop.read_table(runs), 20, "flops"),
        (lambda law, runs: isoflop.plan(), 20, "tokens"),
    ],
)
def test_a_result_has_a_short_repr_a_safe_html_one_and_a_frame(law, runs, make, rows, column):
    result = make(law, runs)
    assert type(result) is getattr(isoflop, type(result).__name__)
    assert repr(result).startswith(f"<{type(result).__name__}: ") and len(repr(result)) < 200
    assert repr(result).isprintable() and str(result).replace("\n", "").isprintable()
    assert "<table" in result._repr_html_() and "<script" not in result._repr_html_()
    assert len(result.to_frame()) == rows and result.to_frame()[column].notna().all()


def test_a_law_and_its_advice_give_the_same_frame(law):
    (best,), (advised,) = (
        frame.to_dict("records") for frame in (law.to_frame([1e24]), isoflop.advise(law, 1e24).to_frame())
    )
    assert best == pytest.approx({name: advised[name] for name in best})


def test_a_law_has_its_runs(law, runs):
    fitted = law.runs.sort_values("row")
    assert fitted["loss"].tolist() == pytest.approx(runs["loss"].tolist())
    assert fitted["predicted"].tolist() == pytest.approx(law.form.loss(runs["params"], runs["tokens"]).tolist())
    assert isoflop.load_law("hoffmann").runs.empty


def test_a_law_draws_its_runs_and_a_published_one_its_curve(law, runs):
    figure = law.plot("isoflop")
    dots = np.concatenate([each.get_offsets() for each in figure.axes[0].collections])
    assert sorted(dots[:, 1]) == pytest.approx(sorted(runs["loss"]))
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    published = isoflop.load_law("hoffmann")
    flops, loss = published.plot().axes[0].lines[0].get_data()
    assert loss == pytest.approx(published.form.loss(*published.form.optimum(flops)))
    with pytest.raises(isoflop.UserError, match="It has optimal_params, optimal_tokens, frontier"):
        published.plot("isoflop")


def test_report_takes_a_law(law, runs, tmp_path, monkeypatch):
    monkeypatch.setattr("isoflop.reporting.figures.gallery.drawings", dict)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert isoflop.report(law, out=tmp_path / "out") == tmp_path / "out/report.html"
    assert isoflop.load_law(tmp_path / "out") == law
    saved = isoflop.fit(runs, out=tmp_path / "saved")
    assert isoflop.report(saved).parent == tmp_path / "saved"
    other = isoflop.fit(runs[5:], out=tmp_path / "saved")
    page = isoflop.report(saved)
    assert "20 runs fitted" in page.read_text(encoding="utf-8") and isoflop.load_law(tmp_path / "saved") == other
    with pytest.raises(isoflop.UserError, match="another law"):
        isoflop.report(law.fit.parametric_law)
    (tmp_path / "out/study.json").touch()
    with pytest.raises(isoflop.UserError, match="is a study"):
        isoflop.report(law, out=tmp_path / "out")
    with pytest.raises(isoflop.UserError, match="published"):
        isoflop.report(isoflop.load_law("hoffmann"))


def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) == 2
    assert sum("<table" in data.get("text/html", "") for data in shown) >= 6
    assert all(len(data["text/plain"]) < 2000 for data in shown if data)
    assert (tmp_path / "studies/notebook/report.html").is_file()
