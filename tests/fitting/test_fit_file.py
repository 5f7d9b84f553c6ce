import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from isoflop.errors import UserError
from isoflop.fitting.fit import fit_all
from isoflop.fitting.fit_file import from_document, read_fit
from isoflop.fitting.load import load_law

STORED = Path(__file__).parents[1] / "study/stored"


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_released_file_opens_whole(name):
    stored = dict(leaves(json.loads((STORED / name / "fit.json").read_text())))
    now = dict(leaves(read_fit(STORED / name).document()))
    for path, value in stored.items():
        assert now[path] == (pytest.approx(value, rel=1e-9) if isinstance(value, float) else value), path


def test_a_released_file_gets_the_code_that_the_report_reads(sweep):
    document = fit_all(sweep(), alpha=0.2, beta=0.6).document()
    assert "approaches_disagree" in document.pop("warning_codes")
    assert from_document(document).warns("approaches_disagree")


@settings(max_examples=6, deadline=None)
@given(st.integers(1, 4), st.sampled_from([0.002, 0.02]), st.sampled_from([None, 3e9]), st.booleans())
def test_a_fit_reads_back_as_it_was(sweep, budgets, noise, unique, floor):
    runs = sweep([1e18, 1e19, 1e20, 1e21][:budgets], noise=noise)
    fit = fit_all(runs.assign(unique_tokens=unique) if unique else runs, floor=floor)
    again = from_document(json.loads(json.dumps(fit.document())))
    assert again.document() == fit.document() and str(again) == str(fit)
    assert (again.forecast and again.law) == (fit.forecast and fit.law)


def test_fitting_writes_only_where_it_is_told(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fit_all(sweep()).folder is None and not list(tmp_path.iterdir())
    assert fit_all(sweep(), out="saved").folder == read_fit(Path("saved")).folder == tmp_path / "saved"


def changed(**changes):
    return lambda document: json.dumps(document | changes)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (changed(format=99), "Upgrade isoflop"),
        (changed(forecast=None, warnings=["Too few runs."]), "Too few runs"),
        (lambda document: json.dumps(document).replace('"A": ', '"A": -'), "not a whole"),
        (changed(runs=[{"row": 1}]), "not a whole"),
        (lambda document: json.dumps(document)[:-20], "not a whole"),
        (lambda _: "params,tokens,loss", "isoflop fit TABLE"),
        (lambda _: "[]", "not a whole"),
    ],
)
def test_a_file_that_holds_no_law(tmp_path, damage, cause):
    (tmp_path / "fit.json").write_text(damage(json.loads((STORED / "format-1/fit.json").read_text())))
    with pytest.raises(UserError, match=cause):
        load_law(tmp_path)


def test_a_missing_law(tmp_path):
    with pytest.raises(UserError, match="isoflop fit"):
        load_law(tmp_path)
    with pytest.raises(UserError, match="hoffmann, besiroglu, muennighoff"):
        load_law("hofman")
