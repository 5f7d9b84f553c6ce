import json
import math
import socket
import time

import pytest

import isoflop
from isoflop.planning.hours import cap_hours
from isoflop.planning.rates import cache_rates
from isoflop.planning.runs import own_steps
from isoflop.planning.speed import Rates, Sample, run_seconds
from isoflop.search.request import Request
from isoflop.study.device_time import metered
from isoflop.study.records import PHASES, Execution, Result
from isoflop.sweep.begin import begin
from isoflop.sweep.local import in_order
from isoflop.sweep.loop import pending, tasks_for

H100 = ["experiment=h100_8h", "sweep.gpu=h100"]


def rates(tokens_per_second):
    samples = (
        Sample(params=params, tokens_per_second=speed, scored_per_second=1e5, setup_seconds=0.1, compile_seconds=2)
        for params, speed in ((1_000, tokens_per_second), (100_000, tokens_per_second / 100))
    )
    return Rates(device="test", peak_flops=1e11, launch_seconds=1, samples=tuple(samples))


def start(*overrides):
    return begin([Request(config=isoflop.compose(overrides))], announce=lambda _: None)[0]


def finish_with(search, loss):
    """Every round, with made-up losses."""
    execution = Execution(device="none", peak_flops=1)
    while runs := pending(search, print):
        for run in runs:
            result = Result(
                status="done",
                losses={"stdlib": loss(run)},
                own_steps=1,
                seconds=dict.fromkeys(PHASES, 1),
                execution=execution,
                finished="",
            )
            search.study.finish(run, result, [])


def test_plan_needs_no_network_and_writes_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("plan used the network"))
    shown = cli("plan", *H100, "sweep.price=2", "sweep.target=8e20", "sweep.budgets=[8e17]", "cache_dir=cache").out
    assert all(word in shown for word in ("steps", "epochs", "Memory", "Disk", "assumed", "$", "1K times"))
    plan = json.loads(cli("plan", *H100, "sweep.price=2", "cache_dir=cache", "--json").out)
    assert plan["dollars"] == 2 * plan["gpu_hours"] and plan["runs"][0]["model_config"]["model_type"] == "qwen3"
    assert list(tmp_path.iterdir()) == []


def test_a_heavy_output_head_is_warned_of():
    assert any("output head" in warning for warning in isoflop.plan([*H100, "data.vocab_size=50304"]).warnings)
    assert isoflop.plan(H100).warnings == []


def test_time_follows_the_measured_rates_and_counts_shared_steps_once():
    runs = isoflop.plan(["sweep.sizes=[{width:16}]"]).runs
    training = sum(own_steps(runs).values()) * runs[0].hyper.batch_size / (1e6 * 1_000 / runs[0].params)
    fixed = len(runs) * (0.1 + 1.25 * 2e5 / 1e5) + 2
    assert sum(run_seconds(runs, rates(1e6), held_out_tokens=2e5).values()) == pytest.approx(training + fixed)


@pytest.mark.parametrize("hours", [0.5, 3, 100])
def test_budgets_are_chosen_to_fill_the_hours(hours):
    plan = isoflop.plan([*H100, f"sweep.hours={hours}"])
    assert 0.55 * hours < plan.device_seconds / 3600 <= 0.85 * hours
    assert isoflop.plan([*H100, f"sweep.dollars={2.5 * hours}", "sweep.price=2.5"]).runs == plan.runs


def test_hours_need_a_device_and_must_be_enough(cli):
    assert "isoflop calibrate" in cli("plan", "experiment=h100_8h", "sweep.hours=2").err
    assert "the smallest study takes" in cli("plan", *H100, "sweep.hours=0.001").err


def test_budgets_chosen_from_hours_stand_when_the_device_is_timed_again(tmp_path):
    overrides = ["sweep.hours=0.1", f"dir={tmp_path / 'study'}", f"cache_dir={tmp_path / 'cache'}"]
    cache_rates(isoflop.compose(overrides), 257, [rates(1e6)], here=True)
    first = pending(start(*overrides), print)
    cache_rates(isoflop.compose(overrides), 257, [rates(4e5)], here=True)
    assert pending(start(*overrides), print) == first == isoflop.plan(overrides).runs
    assert isoflop.plan([*overrides, f"dir={tmp_path / 'other'}"]).runs != first


def test_calibrate_gives_plan_its_time(tiny, tmp_path, cli):
    overrides = [*tiny, "sweep.sizes=[{width:12}]", f"cache_dir={tmp_path}"]
    assert isoflop.plan(overrides).device_seconds is None
    assert "tokens/s" in cli("calibrate", *overrides).out
    plan = isoflop.plan(overrides)
    assert [sample.params for sample in plan.rates.samples] == [plan.runs[0].params] and plan.device_seconds > 0


def test_work_goes_budget_by_budget(tmp_path):
    search = start(f"dir={tmp_path}")
    budgets = [task.runs[0].budget for task in in_order(tasks_for(search, pending(search, print), None))]
    assert budgets == sorted(run.budget for run in search.study.runs())


@pytest.mark.parametrize("best_ratio", [3, 250])
def test_a_minimum_on_the_edge_gets_more_sizes_unless_they_were_listed(tmp_path, best_ratio):
    def loss(run):
        return 2 + 0.01 * math.log(run.tokens / run.params / best_ratio) ** 2

    search = start(f"dir={tmp_path / 'grid'}", "sweep.budgets=[8e10]", "recipe.warmup_tokens.scale=0.2")
    finish_with(search, loss)
    assert "is added" in search.study.rounds()[1].reasons[0]
    assert isoflop.status(search.study.path).budgets[0].bracketed
    listed = start(
        f"dir={tmp_path / 'listed'}", "sweep.budgets=[8e10]", "sweep.sizes=[{width:20},{width:24},{width:28}]"
    )
    finish_with(listed, loss)
    assert len(listed.study.rounds()) == 1


def test_an_adaptive_studys_status_counts_the_rounds_to_come(tmp_path):
    overrides = [f"dir={tmp_path}", "sweep.adaptive=true"]
    first, status = pending(start(*overrides), print), isoflop.status(tmp_path)
    assert status.counts["queued"] == len(first) < len((plan := isoflop.plan(overrides)).runs)
    assert status.flops_planned == pytest.approx(plan.flops)


def test_slurms_name_for_the_gpu_gives_an_estimate():
    on_slurm = ["experiment=h100_8h", "launcher=slurm"]
    assert isoflop.plan([*on_slurm, "launcher.gpu_type=h100"]).device_seconds == isoflop.plan(H100).device_seconds
    assert isoflop.plan([*on_slurm, "launcher.gpu_type=house-special"]).device_seconds is None


def test_more_hours_are_planned_within_what_is_left_of_them(tmp_path):
    overrides = [f"dir={tmp_path / 'study'}", f"cache_dir={tmp_path / 'cache'}", "sweep.min_sizes=3"]
    cache_rates(isoflop.compose(overrides), 257, [rates(1e6)], here=True)
    search = start(*overrides, "sweep.hours=0.05")
    finish_with(search, lambda run: 2 + 0.01 * math.log(run.tokens / run.params / 25) ** 2)
    with metered(search.study.path, devices=1, since=time.time() - 170):
        pass
    more = isoflop.plan([*overrides, "sweep.hours=0.1"])
    assert 0 < more.device_seconds < 360 - 170 and max(more.config.sweep.budgets) > max(search.config.sweep.budgets)


@pytest.mark.parametrize(
    ("overrides", "cap"),
    [
        ([], 8),
        (["sweep.hours=20"], 20),
        (["sweep.dollars=5", "sweep.price=2.5"], 2),
        (["sweep.hours=3", "sweep.max_hours=4"], 4),
    ],
)
def test_the_users_hours_replace_the_experiments_cap(overrides, cap):
    assert cap_hours(isoflop.compose([*H100, *overrides])) == cap
