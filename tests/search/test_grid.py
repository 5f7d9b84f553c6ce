"""How a fixed grid grows where a minimum falls on its edge. The losses are made up."""

import math

import pytest

from isoflop.planning.ladder import ladder
from isoflop.planning.runs import MIN_STEPS
from isoflop.planning.tokens import token_limit


def least_at(ratio):
    return lambda run: 2 + 0.01 * math.log(run.tokens / run.params / ratio) ** 2


@pytest.mark.parametrize(("ratio", "side"), [(1e-3, 1), (1e6, -1)])
def test_an_edge_gets_the_next_size_of_the_ladder_four_times_at_most(open_search, train, ratio, side):
    room = [
        "sweep.budgets=[1e17]",
        "data.max_epochs=1e6",
        "sweep.min_sizes=3",
        "recipe.warmup_tokens=1",
        "recipe.batch_size=64",
    ]
    train(search := open_search(*room), least_at(ratio))
    rungs = list(ladder(search.config.model, search.study.manifest.vocab_size))
    first, *later = ([rungs.index(run.shape) for run in round_.runs] for round_ in search.rounds())
    edge = max(first) if side > 0 else min(first)
    assert later == [[edge + side * step] for step in (1, 2, 3, 4)]


def test_no_size_is_added_that_has_too_few_steps_or_is_mostly_warmup(open_search, train):
    runs = train(open_search("sweep.budgets=[2e10]"), least_at(1e-3))
    assert all(run.steps >= MIN_STEPS and run.hyper.warmup_steps <= 0.4 * run.steps for run in runs)


def test_no_size_is_added_that_reads_more_than_the_corpus_has(open_search, train):
    runs = train(search := open_search("sweep.budgets=[1e12]"), least_at(1e6))
    assert max(run.tokens for run in runs) <= token_limit(search.config, search.study.manifest)


def test_only_the_amount_of_unique_data_whose_minimum_is_on_the_edge_gets_more_sizes(open_search, train):
    search = open_search("sweep.budgets=[8e10]", "sweep.unique_tokens=[100000,5000000]")
    train(search, lambda run: least_at(250 if run.unique_tokens == 100_000 else 20)(run))
    assert {run.unique_tokens for round_ in search.rounds()[1:] for run in round_.runs} == {100_000}
