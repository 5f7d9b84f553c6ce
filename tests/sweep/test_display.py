"""How the results of plan, run, status and calibrate show themselves in a notebook."""

import pytest

import isoflop
from isoflop.planning.speed import Rates, Sample
from isoflop.sweep.conclude import conclude
from isoflop.sweep.loop import pending


@pytest.fixture
def results(open_search, finish_run):
    search = open_search("name='<b>'")
    finish_run(search.study, pending(search, print)[0], 2.5)
    sample = Sample(params=1000, tokens_per_second=1e6, scored_per_second=1e6, setup_seconds=1, compile_seconds=0)
    rates = Rates(device="<b>", peak_flops=6e10, samples=(sample,))
    return isoflop.plan(search.config), conclude(search, "stopped"), isoflop.status(search.study.path), rates


def test_reprs_are_one_short_line_and_html_is_escaped(results):
    for result in results:
        assert len(repr(result)) < 250 and "\n" not in repr(result) and "<b>" in repr(result)
        assert "<table" in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()


def test_frames_have_a_row_for_each_run_budget_or_size(results):
    plan, run, status, rates = (result.to_frame() for result in results)
    assert plan.run.tolist() == run.run.tolist() and plan.finished.sum() == 1
    assert run.loss.dropna().tolist() == status.loss.dropna().tolist() == [2.5]
    assert status.budget.tolist() == sorted(set(plan.budget))
    assert rates.mfu_6nd.tolist() == [0.1]
