"""Real studies, whose results come from a made-up law and not from training."""

import functools
import math
import random
from collections import Counter

import pytest

from isoflop.errors import UserError
from isoflop.fitting.fit import fit_document
from isoflop.planning.runs import MIN_STEPS
from isoflop.planning.tokens import token_limit
from isoflop.sweep.plan import plan


def law(ratio=28.0, noise=0.0, repeats=0.0):
    """Least at `ratio` tokens a parameter, times the square of the epochs if `repeats`."""

    def loss(run):
        tokens = run.tokens * min(1, (run.unique_tokens or run.tokens) / run.tokens) ** repeats
        return 1 + 40 / run.params**0.4 + 40 * (ratio / tokens) ** 0.4 + random.Random(run.id).gauss(0, noise)

    return loss


@pytest.fixture
def search(open_search):
    return functools.partial(open_search, "sweep.adaptive=true")


def test_a_study_finds_the_law_and_says_why(search, train):
    begun, said = search(), []
    runs = train(begun, law(ratio=60), say=said.append)
    found = fit_document(begun.study.path)["isoflop"]
    assert found["a"] == pytest.approx(0.5, abs=0.02)
    for minimum in found["budgets"]:
        assert minimum["params"] == pytest.approx(math.sqrt(minimum["budget"] / 6 / 60), rel=0.05)
    assert len(runs) < len(plan(["sweep.adaptive=false", f"cache_dir={begun.config.cache_dir}"]).runs)
    assert any(reason.startswith("At 1.6e11 the smaller budgets put the best size near") for reason in said)
    assert all(round_.reasons for round_ in begun.study.rounds())


def test_restarts_change_no_decision(search, train):
    loss, whole = law(noise=0.03), search(name="whole")
    train(whole, loss)
    while train(search(), loss, most=4):
        pass
    assert search().study.rounds() == whole.study.rounds()


@pytest.mark.parametrize("noise", [0, 0.02, 0.05])
def test_a_larger_budget_trains_only_itself(search, train, noise):
    loss = law(ratio=12, noise=noise)
    first = train(search("sweep.budgets=[2e10,4e10]"), loss)
    extended = search()
    assert {run.budget for run in plan(extended.config).missing} == {8e10, 1.6e11}
    added = train(extended, loss)
    assert {run.budget for run in added} == {8e10, 1.6e11}
    assert {*first, *added} == set(train(search(name="at-once"), loss))


def test_the_plan_is_what_a_good_guess_trains_and_follows_the_losses(search, train):
    good, surprised = search(), search(name="surprised")
    assert set(plan(good.config).runs) == set(train(good, law()))
    runs = train(surprised, law(ratio=5), most=9)
    assert set(runs) < set(plan(surprised.config).runs)
    runs += train(surprised, law(ratio=5))
    finished = plan(surprised.config)
    assert set(finished.runs) == set(runs)
    assert not finished.missing


def test_a_cap_leaves_something_to_fit(search, train):
    begun = search()
    train(begun, law(), most=8)
    assert fit_document(begun.study.path)["isoflop"]["a"] == pytest.approx(0.5, abs=0.05)


def test_diverged_runs_are_stepped_around(search, train):
    begun, loss = search(), law()
    flank = max((run for run in plan(begun.config).runs if run.budget == 8e10), key=lambda run: run.params)
    train(begun, lambda run: None if run == flank else loss(run))
    assert [minimum["bracketed"] for minimum in fit_document(begun.study.path)["isoflop"]["budgets"]] == [True] * 4
    assert len(train(search(name="hopeless"), lambda run: None)) <= 20


def test_the_search_stops_at_the_corpus_and_at_too_few_steps(search, train):
    begun = search("sweep.budgets=[1e12]")
    limit = token_limit(begun.config, begun.study.manifest)
    assert limit / 1.7 < max(run.tokens for run in train(begun, law(ratio=1e5))) <= limit
    runs = train(search("sweep.budgets=[2e10]", name="warming"), law(ratio=1e-3))
    assert 0.2 < max(run.hyper.warmup_steps / run.steps for run in runs) <= 0.4
    runs = train(search("sweep.budgets=[2e10]", "recipe.warmup_tokens=1", name="starved"), law(ratio=1e-3))
    assert MIN_STEPS <= min(run.steps for run in runs) < 3 * MIN_STEPS
    with pytest.raises(UserError, match=r"Lower sweep\.budgets"):
        plan(search("sweep.budgets=[1e12,1e15]").config)


def test_only_listed_sizes_are_chosen_and_then_seeds(search, train):
    sizes = "sweep.sizes=[{width:12},{width:20},{width:28}]"
    begun = search(sizes, "sweep.seeds=[1,5]", "sweep.budgets=[4e10]")
    runs = train(begun, lambda run: law()(run) + 0.1 * (run.seed == 5))
    assert {run.shape.width for run in runs} == {12, 20, 28}
    assert {run.seed for run in runs[:6]} == {1, 5}
    assert {run.seed for run in runs[6:10]} == {0, 2}
    assert max(Counter(run.id for round_ in search().study.rounds() for run in round_.runs).values()) == 1


def test_each_amount_of_unique_data_gets_its_own_sizes(search, train):
    loss = law(repeats=0.6)
    runs = train(search("sweep.unique_tokens=[100000,5000000]", "sweep.seeds=[0,1]"), loss)
    best = {}
    for unique in (100_000, 5_000_000):
        top = sorted((run for run in runs if (run.budget, run.unique_tokens) == (1.6e11, unique)), key=loss)
        best[unique] = top[0].params
        assert min(run.params for run in top) < best[unique] < max(run.params for run in top)
        assert {(run.params, seed) for run in top for seed in (0, 1)} <= {(run.params, run.seed) for run in top}
    assert best[100_000] != best[5_000_000]


def test_the_same_hours_buy_larger_budgets(tmp_path):
    request = ["experiment=h100_1h", "sweep.gpu=h100", "sweep.hours=2", "sweep.max_hours=2", f"cache_dir={tmp_path}"]
    fixed, adaptive = (plan([*request, f"sweep.adaptive={choice}"]) for choice in (False, True))
    assert max(adaptive.config.sweep.budgets) > 1.3 * max(fixed.config.sweep.budgets)
    assert 0.65 * 7200 < adaptive.device_seconds < 7200
