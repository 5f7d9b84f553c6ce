import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, strategies as st
from scipy.optimize import minimize

from isoflop import UserError, advise, fit, load_law, predict
from isoflop.advice.advice_text import advice_text
from isoflop.display import to_json
from isoflop.laws.form import Accuracy
from isoflop.laws.uncertainty import FormError

HOFFMANN, MUENNIGHOFF = load_law("hoffmann"), load_law("muennighoff")


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_json_has_the_fixed_fields(cli):
    advice = strict_json(cli("advise", "hoffmann", "--flops", "1e24", "--json").out)
    assert [advice[name] for name in ("params", "tokens", "flops", "loss")] == pytest.approx(
        [4.12967e10, 4.03583e12, 1e24, 1.9112], rel=1e-5
    )
    assert advice["ratio_rule"]["tokens"] == pytest.approx(20 * advice["ratio_rule"]["params"])
    assert sum(advice["terms"].values()) == pytest.approx(advice["loss"])
    assert advice["intervals"].keys() == {"params", "tokens", "loss", "perplexity"}
    assert "77 times the compute" in advice["warnings"][0]


def test_the_page_labels_each_rule_and_opens_with_the_distance(cli):
    page = cli("advise", "hoffmann", "--flops", "1e24").out
    assert page.startswith("Warning: This is 77 times")
    for label, size in (("this law's optimum", "41.3B"), (r"ratio rule \(20 to 1\)", "91.3B"), (r"Kaplan.*", "1.2T")):
        assert re.search(f"{label} +{size}", page)


def test_a_budget_in_dollars_costs_those_dollars():
    advice = advise("besiroglu", dollars="$1M", price="2.50", gpus=256, lost="10%")
    assert advice.flops == pytest.approx(1e6 / 2.5 * 3600 * 989e12 * 0.4 * 0.9)
    assert (advice.cost.dollars, advice.cost.days) == pytest.approx((1e6, 1e6 / 2.5 / 256 / 24))


def test_the_efficient_range_agrees_with_the_audit():
    smallest, largest = advise("besiroglu", 1e23).efficient_params
    audit = predict("besiroglu", [smallest, largest], [1e23 / 6 / smallest, 1e23 / 6 / largest])
    assert audit.wasted_flops == pytest.approx([5e21, 5e21])


def test_the_tokens_that_a_size_needs():
    by_hand = (410.7 / (2.0 - 1.69 - 406.4 / 7e9**0.34)) ** (1 / 0.28)
    assert advise("hoffmann", params="7B", loss=2).tokens == pytest.approx(by_hand, rel=1e-9)


def test_at_break_even_both_models_have_cost_the_same():
    advice = advise("hoffmann", loss=2, serve_tokens="10T")
    served, rival = advice.serving.break_even_tokens, advice.serving.training_optimal
    assert advice.flops + 2 * advice.params * served == pytest.approx(rival.params * (6 * rival.tokens + 2 * served))
    assert 0 < served < 1e13


def test_serving_says_when_training_passes_the_budget_and_offers_a_run_within_it():
    advice = advise("hoffmann", 1e22, serve_tokens=1e12)
    within = advice.serving.within_budget
    assert within.params * (6 * within.tokens + 2e12) == pytest.approx(1e22, rel=1e-12)
    assert any("1.14 times the budget" in warning for warning in advice.warnings)


def test_a_cap_binds_only_below_the_optimum():
    free, capped = advise("hoffmann", 1e24, max_params="70B"), advise("hoffmann", 1e24, max_params="8B")
    assert (free.params, free.cap.binds) == (advise("hoffmann", 1e24).params, False)
    assert (capped.params, capped.tokens, capped.cap.binds) == (8e9, 1e24 / 48e9, True)
    assert capped.cap.loss_given_up == pytest.approx(capped.loss - free.loss)


@pytest.mark.parametrize("cap", [2.5e9, 1e12])
def test_all_constraints_together_agree_with_a_constrained_minimiser(cap):
    advice = advise("muennighoff", loss=2.25, serve_tokens=1e12, unique_tokens=50e9, max_params=cap)
    found = minimize(
        lambda run: run[0] * (6 * run[1] + 20),
        [2.0, 10.0],
        method="SLSQP",
        bounds=[(0.1, cap / 1e9), (0.1, None)],
        constraints={"type": "eq", "fun": lambda run: MUENNIGHOFF.form.loss(run[0] * 1e9, run[1] * 1e11, 50e9) - 2.25},
        options={"ftol": 1e-13},
    )
    assert (advice.params / 1e9, advice.tokens / 1e11) == pytest.approx(found.x, rel=1e-4)
    assert advice.cap.binds == (cap < 1e12)


def test_a_law_without_repeats_borrows_them_and_says_so_only_when_data_runs_out():
    short, enough = advise("besiroglu", 1e22, unique_tokens="25B"), advise("besiroglu", 1e22, unique_tokens="1T")
    assert short.loss > enough.loss == advise("besiroglu", 1e22).loss
    assert short.loss == pytest.approx(predict("besiroglu", short.params, short.tokens, unique_tokens="25B").loss)
    assert ["borrowed" in " ".join(advice.warnings) for advice in (short, enough)] == [True, False]


def test_a_budget_that_the_data_cannot_use_says_so_first():
    advice = advise("muennighoff", 1e25, unique_tokens="1B")
    suggested = re.search(r"more compute than the data can use.*--loss (\d\.\d+)", advice.warnings[0])[1]
    assert not advice.reliable
    assert advise("muennighoff", loss=suggested, unique_tokens="1B").flops < 1e21


def test_experts_pay_compute_for_the_active_and_memory_for_all():
    dense, sparse = advise("hoffmann", 1e22), advise("hoffmann", 1e22, expansion=8)
    assert (sparse.params, sparse.cost.gpu_hours) == (dense.params, dense.cost.gpu_hours)
    assert sparse.cost.training_bytes == pytest.approx(16 * 8 * dense.params)
    assert any("were dense" in warning for warning in sparse.warnings)


def test_a_law_of_experts_uses_the_expansion():
    law = replace(HOFFMANN, form=replace(HOFFMANN.form, expansion=4, expert_gain=0.3))
    advice = advise(law, 1e22, expansion=16)
    assert advice.loss == pytest.approx(HOFFMANN.form.loss(advice.params * 16**0.3, advice.tokens))
    assert advice.loss < advise(law, 1e22).loss


def test_a_benchmark_score_comes_with_the_loss():
    law = replace(HOFFMANN, accuracy={"mmlu": Accuracy(chance=0.25, ceiling=0.95, midpoint=2.1, slope=8)})
    advice = advise(law, loss=2.1)
    score, low, high = advice.accuracy["mmlu"]
    assert low < score == pytest.approx(0.6)
    assert score < high
    assert re.search("mmlu +60%", advice_text(advice))


def test_a_law_that_is_too_uncertain_says_so_first_and_prints_two_digits():
    advice = advise(replace(HOFFMANN, error=FormError(params=1.0)), 1e24)
    page = advice_text(advice)
    assert not advice.reliable
    assert page.startswith("Warning: This law is too uncertain")
    assert re.search(r"parameters +41B ", page)
    assert not re.search(r"41\.3|1\.911", page)


def test_a_loss_that_the_law_may_never_reach_has_an_open_interval(cli):
    advice = strict_json(cli("advise", "hoffmann", "--loss", "1.75", "--json").out)
    assert advice["intervals"]["flops"][1] is None
    assert "without limit" in advice["warnings"][0]


def powers_of_ten(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


@given(
    law=st.sampled_from(["hoffmann", "muennighoff"]),
    goal=st.fixed_dictionaries({"flops": powers_of_ten(0, 60)})
    | st.fixed_dictionaries({"loss": st.floats(1.6, 4) | powers_of_ten(0, 6)})
    | st.just({}),
    rest=st.fixed_dictionaries(
        {}, optional=dict.fromkeys(("params", "serve_tokens", "unique_tokens", "max_params"), powers_of_ten(0, 30))
    ),
)
@pytest.mark.filterwarnings("error")
def test_any_question_gets_a_printable_answer_within_its_limits_or_a_message(law, goal, rest):
    try:
        advice = advise(law, **goal, **rest)
    except UserError:
        return
    assert not re.search(r"\b(nan|inf)\b", advice_text(advice))
    assert 1 <= strict_json(to_json(advice))["params"] <= rest.get("max_params", 1e40)
    assert advice.loss == pytest.approx(goal.get("loss", advice.loss), rel=1e-6)


@pytest.mark.parametrize(
    "question",
    [
        {"flops": 1e23},
        {"loss": 2.1},
        {"params": 7e9},
        {"params": 7e9, "loss": 2.3},
        {"loss": 2.1, "serve_tokens": 1e13},
        {"flops": 1e22, "unique_tokens": 3e10, "serve_tokens": 1e12},
    ],
)
def test_intervals_hold_the_answer(question):
    advice = advise("besiroglu", **question)
    assert {"tokens", "loss"} <= advice.intervals.keys()
    for name, (low, high) in advice.intervals.items():
        assert low < getattr(advice, name) < high


@pytest.mark.parametrize("table", ["chinchilla_240", "datablations_182", "steplaw_moe_grid"])
def test_fits_of_public_tables_give_advice_that_beats_other_sizes(tables, table):
    law = fit(tables / f"{table}.csv")
    advice = advise(law, 1e22, unique_tokens=1e11)
    sizes = [advice.params * 0.9, advice.params, advice.params * 1.1]
    smaller, same, larger = predict(law, sizes, [1e22 / 6 / size for size in sizes], unique_tokens=1e11).loss
    assert smaller > same < larger
    assert same == pytest.approx(advice.loss)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"hoffmann --flops {bad}", "--flops must be a positive, finite") for bad in ("0", "-1", "nan", "inf")),
        ("hoffmann --flops lots", "not a number"),
        ("hoffmann --flops 1e99", "at most 1e60"),
        ("hoffmann --flops 2", "less than one parameter"),
        ("hoffmann", "Ask for a budget"),
        ("kaplan --flops 1e20", "hoffmann, besiroglu, muennighoff"),
        ("hoffmann --loss 1.69", "at or below this law's floor of 1.69"),
        ("hoffmann --loss 2 --params 1B", "No number of tokens is enough.*more than 1.48B"),
        ("hoffmann --loss 2 --max-params 1B", "No number of tokens is enough"),
        ("muennighoff --loss 2 --unique-tokens 1B", "endless repeats only approach"),
        ("hoffmann --loss 2 --flops 1e22", "contradict"),
        ("hoffmann --days 2 --flops 1e22", "--flops and --days contradict"),
        ("hoffmann --params 8B --max-params 7B", "contradict"),
        ("hoffmann --dollars 1e6", "needs the --price"),
        ("hoffmann --flops 1e22 --ratio 0", "--ratio must be"),
        ("hoffmann --flops 1e22 --serve-tokens -1", "--serve-tokens must be"),
        ("hoffmann --flops 1e22 --expansion 0.5", "--expansion must be at least 1"),
        ("hoffmann --flops 1e22 --gpu h1000", "Unknown GPU"),
        ("hoffmann --flops 1e22 --export out", "study's law"),
        ("hoffmann --flops 1e22 --bytes-per-token 4", "--target"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, message):
    result = cli("advise", *arguments.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert re.search(message, result.err)


def test_a_published_law_loads_no_heavy_library():
    script = """
import contextlib, sys
from isoflop.cli import main
for line in ("advise hoffmann --loss 2 --serve-tokens 1T", "predict hoffmann --model all", "cost --flops 1e20"):
    with contextlib.suppress(SystemExit):
        main(line.split())
heavy = {"torch", "transformers", "datasets", "wandb", "scipy", "pandas", "isoflop.config", "hydra", "rich"}
sys.exit(", ".join(heavy & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
