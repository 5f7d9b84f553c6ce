"""How the GPU experiments come to fill their hours. Losses and speeds are made up, and nothing is trained."""

import dataclasses
import random
import time
from collections import Counter

import pytest
from hypothesis import given, strategies as st

import isoflop
from isoflop.errors import UserError
from isoflop.launch.devices import devices_for
from isoflop.laws.gpus import GPUS
from isoflop.planning.rates import cache_rates
from isoflop.planning.runs import own_steps
from isoflop.planning.speed import Rates, Sample
from isoflop.planning.tokens import token_limit
from isoflop.search.request import Request, sweep_requests
from isoflop.study.device_time import device_time_used, metered
from isoflop.study.records import PHASES, Execution, Result
from isoflop.study.tasks import Task
from isoflop.sweep import begin as beginning
from isoflop.sweep.loop import pending

HOUR = ["experiment=h100_1h"]


@pytest.fixture
def offline(tmp_path):
    return [*HOUR, "data=stdlib", "data.max_epochs=1e4", "data.held_out_bytes=8000", f"dir={tmp_path / 'study'}"]


def start(*overrides):
    return beginning.begin([Request(config=isoflop.compose(overrides))], announce=lambda _: None)[0]


def train(search, flops_per_second, noise=0.002):
    """On a card whose speed grows with width. `flops_per_second` takes the number of runs that have finished."""
    study, said = search.study, []
    while runs := pending(search, said.append):
        for run in sorted(runs, key=lambda run: run.budget):
            finished = [each for each in study.runs() if study.is_finished(each)]
            steps = own_steps([*finished, run])[run.id]
            speed = flops_per_second(len(finished)) * (run.shape.width / 512) ** 0.6 / (6 * run.params)
            seconds = dict.fromkeys(PHASES, 0.2) | {"train": steps * run.hyper.batch_size / speed}
            loss = 2 + 400 / run.params**0.35 + 400 * (20 / run.tokens) ** 0.35 + random.Random(run.id).gauss(0, noise)
            execution = Execution(device="a card", peak_flops=1e15)
            result = Result(
                status="done",
                losses={"stdlib": loss},
                tokens_per_second=speed,
                own_steps=steps,
                seconds=seconds,
                execution=execution,
                finished=f"{len(finished):03}",
            )
            with metered(study.path, devices=1, since=time.time() - sum(seconds.values())):
                study.finish(run, result, [])
    return device_time_used([study.path])[0] / 3600, said


@pytest.mark.parametrize(
    "speed",
    [lambda _: 6e13, lambda _: 2e14, lambda _: 5e14, lambda done: 2e14 if done < 5 else 1e14],
    ids=["slower", "as assumed", "faster", "slowing"],
)
def test_a_study_ends_near_its_hour_with_whole_curves_whatever_was_assumed(offline, speed):
    overrides = [*offline, "launcher=slurm", "sweep.gpu=h100"]
    hours, _ = train(search := start(*overrides), speed)
    sizes = Counter(run.budget for run in search.study.runs())
    assert 0.7 < hours <= 1 and len(sizes) >= 3 and min(sizes.values()) >= 3
    again = isoflop.plan(overrides)
    assert set(again.config.sweep.budgets) == set(sizes) and not again.missing
    assert not pending(start(*overrides), print)
    assert set(start(*overrides, "sweep.seeds=[0,1]").config.sweep.budgets) == set(sizes)


def test_a_study_that_began_with_the_experiments_budgets_keeps_them(offline):
    """As one of 0.1.0 did, whose requests had the name of this one."""
    overrides = [*offline, "launcher=slurm", "sweep.gpu=h100"]
    listed = start(*overrides, "sweep.budgets=[4e15,8e15,1.6e16,3.2e16,6.4e16]")
    assert train(listed, lambda _: 4e14)[0] < 0.4
    assert not pending(start(*overrides), print)
    assert start(*overrides, "sweep.seeds=[0,1]").config.sweep.budgets == listed.config.sweep.budgets


def test_run_times_the_card_that_it_finds_once(offline, monkeypatch, tmp_path):
    def time_device(config, data):
        timed.append(card)
        samples = tuple(
            Sample(
                params=n, tokens_per_second=speed * 1e7 / n, scored_per_second=1e7, setup_seconds=1, compile_seconds=9
            )
            for n in (10**5, 10**7)
        )
        cache_rates(config, 257, [Rates(device=card, peak_flops=1e15, samples=samples)], here=True, slowed=slowed)
        return []

    monkeypatch.setattr(beginning, "time_device", time_device)
    monkeypatch.setattr(beginning, "card_name", lambda _: card)
    monkeypatch.setattr(beginning, "local_devices", lambda _: ["0"])
    timed, tops = [], []
    cases = [("fast", 2e6, True), ("fast", 4e6, False), ("fast", 4e6, False), ("slow", 4e5, False)]
    for number, (card, speed, slowed) in enumerate(cases):  # noqa: B007
        search = start(*offline, "sweep.gpu=b200", f"dir={tmp_path / str(number)}", f"cache_dir={tmp_path / 'cache'}")
        tops.append(max(search.config.sweep.budgets) / speed)
    assert timed == ["fast", "fast", "slow"] and max(tops) < 1.3 * min(tops)


@pytest.mark.parametrize("gpu", [*GPUS, "1.5e14", "150T"])
@pytest.mark.parametrize("hours", [1, 8])
def test_the_plan_fills_the_hours_on_any_card(gpu, hours):
    precision = "fp32" if gpu == "t4" else "bf16"
    plan = isoflop.plan([f"experiment=h100_{hours}h", f"sweep.gpu={gpu}", f"recipe.precision={precision}"])
    assert 0.7 < plan.device_seconds / 3600 / hours <= 0.85
    assert all(run.hyper.warmup_steps <= 0.4 * run.steps for run in plan.runs)


def test_listed_budgets_stand_and_a_cap_changes_none():
    named = [*HOUR, "sweep.gpu=h100"]
    assert isoflop.plan([*named, "sweep.budgets=[1e16]"]).config.sweep.budgets == (1e16,)
    for cap in ("10m", "5h"):
        assert isoflop.plan([*named, f"sweep.max_hours={cap}"]).runs == isoflop.plan(named).runs


@pytest.mark.parametrize(("spent", "cap"), [(3600, "20h"), (0, "5m")])
def test_a_study_that_a_cap_cut_short_goes_on_to_its_budgets(offline, spent, cap):
    overrides = [*offline, "launcher=slurm", "sweep.gpu=h100"]
    first = start(*overrides, f"sweep.max_hours={cap}")
    with metered(first.study.path, devices=1, since=time.time() - spent):
        pass
    train(first, lambda _: 2.4e14)
    budgets = {run.budget for run in first.study.runs()}
    assert len(budgets) == 5 and max(budgets) >= 0.8 * max(first.config.sweep.budgets)


def test_a_card_far_slower_than_assumed_still_gets_three_budgets(offline):
    hours, _ = train(search := start(*offline, "launcher=slurm"), lambda _: 2.5e13)
    assert hours < 1 and len({run.budget for run in search.study.runs()}) == 3


def test_a_study_that_joins_a_multirun_takes_the_budgets_of_the_others(offline):
    def begun(values):
        overrides = [*offline, "launcher=slurm", "sweep.gpu=h100", f"recipe.weight_decay={values}"]
        requests = sweep_requests(overrides, multirun=True)
        return beginning.begin(requests, announce=lambda _: None)

    for search in (two := begun("0.1,0.05")):
        pending(search, print)
    assert {search.config.sweep.budgets for search in begun("0.1,0.05,0.2")} == {two[0].config.sweep.budgets}


def test_steps_that_may_not_compile_are_assumed_slower():
    listed = [*HOUR, "sweep.gpu=h100", "sweep.budgets=[1e17]"]
    assert isoflop.plan([*listed, "train.compile=false"]).device_seconds > 2 * isoflop.plan(listed).device_seconds


def test_a_rate_is_the_speed_of_every_size():
    plan = isoflop.plan(["experiment=h100_8h", "sweep.gpu=1e14"])
    assert plan.device_seconds == pytest.approx(plan.flops / 1e14, rel=0.03)


@pytest.mark.parametrize(("gpu", "remedy"), [("t4", "recipe.precision=fp32"), ("4080", "sweep.gpu=1.5e14")])
def test_a_card_that_cannot_be_planned_for_gets_a_remedy(gpu, remedy):
    with pytest.raises(UserError, match=remedy):
        isoflop.plan([*HOUR, f"sweep.gpu={gpu}"])


def test_a_small_corpus_limits_the_budgets_and_says_so(offline):
    assert "corpus leaves no room" in isoflop.plan([*offline, "data.max_epochs=20", "sweep.gpu=h100"]).warnings[-1]
    with pytest.raises(UserError, match="too small for a study"):
        isoflop.plan([*offline, "data.max_epochs=1"])


@given(st.floats(15, 20), st.floats(0.2, 4), st.booleans())
def test_no_run_is_planned_that_is_mostly_warmup(power, warmup, adaptive):
    config = isoflop.plan([*HOUR, f"sweep.budgets=[{10**power}]", f"sweep.adaptive={adaptive}"]).config
    rule = dataclasses.replace(config.recipe.warmup_tokens, scale=warmup)
    plan = isoflop.plan(dataclasses.replace(config, recipe=dataclasses.replace(config.recipe, warmup_tokens=rule)))
    assert all(run.hyper.warmup_steps <= 0.4 * run.steps for run in plan.runs)


def test_a_listed_run_that_is_mostly_warmup_is_warned_of():
    plan = isoflop.plan([*HOUR, "sweep.budgets=[4e15]", "sweep.sizes=[5M,9M,21M]"])
    assert len(plan.runs) == 3 and "390 of the 604 steps" in plan.warnings[0]


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        (["sweep.sizes=[5M]"], "4x256, fits in 80 GB with no accumulation"),
        (["sweep.sizes=[141M]", "sweep.gpu=h100"], "14x896, fits in 80 GB with 4 accumulation steps"),
        (["sweep.sizes=[141M]", "sweep.gpu=l4"], "fits in 24 GB with 16 accumulation steps"),
        (["sweep.sizes=[141M]", "sweep.gpu=l4", "train.micro_batch=512"], "24 GB with 16 accumulation steps"),
        (["sweep.sizes=[2B]", "sweep.gpu=l4", "sweep.budgets=[1e20]"], "does not fit in 24 GB"),
    ],
)
def test_memory_is_given_as_it_will_be_used(cli, overrides, line):
    assert line in cli("plan", *HOUR, "sweep.budgets=[1e17]", *overrides).out


def test_several_gpus_go_only_to_large_models_by_default():
    def counts(*overrides):
        plan = isoflop.plan(["launcher.gpus_per_job=2", *overrides])
        tasks = (Task(study="", cache_dir="", runs=(run,), train=plan.config.train) for run in plan.runs)
        return {(task.runs[0].params > 1e8, devices_for(task, plan.config.launcher)) for task in tasks}, plan.warnings

    assert counts("experiment=h100_8h") == ({(False, 1), (True, 2)}, [])
    assert "each job gets one" in counts(*HOUR)[1][-1]
    assert counts(*HOUR, "launcher.large_params=0")[0] == counts("experiment=demo")[0] == {(False, 2)}


def test_budgets_follow_the_tokens_that_the_corpus_turns_out_to_have(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=8)) for _ in range(30)]
    for number in range(300):
        (tmp_path / f"{number}.txt").write_text(" ".join(rng.choices(words, k=400)))
    overrides = [*HOUR, "data=local", f"data.files='{tmp_path}/*.txt'", "data.vocab_size=512", "data.max_epochs=3000"]
    overrides += ["launcher=slurm", "sweep.gpu=h100", f"dir={tmp_path / 'study'}"]
    guessed, search = isoflop.plan(overrides), start(*overrides)
    limit = token_limit(search.config, search.study.manifest)
    assert max(run.tokens for run in isoflop.plan(overrides).runs) < limit < max(run.tokens for run in guessed.runs)
    assert search.config.sweep.budgets == isoflop.plan(overrides).config.sweep.budgets
