import json
import re

import pytest
from hypothesis import given, strategies as st

from isoflop import cost

LLAMA = "--params 405B --tokens 15.6T --gpu h100 --gpus 16384 --mfu 0.4 --price 2.50"


def test_llama_3_405b(cli):
    page = cli("cost", *LLAMA.split()).out
    for fact in ("67.7 days", "$66.5M", "27.9 GWh", "6.48 TB"):
        assert fact in page
    for assumption in ("40% MFU", "989", "0% of the time lost", "$2.50", "700 W", "1.5", "16 bytes", "attention"):
        assert assumption in page.partition("Assuming")[2]
    found = json.loads(cli("cost", *LLAMA.split(), "--json").out)
    assert [found[name] for name in ("flops", "days", "gpu_hours", "dollars")] == pytest.approx(
        [3.7908e25, 67.6926, 2.66178e7, 6.65445e7], rel=1e-5
    )
    assert cost(model="llama3-405b", gpus=16384, mfu="40%").days == found["days"]


@given(st.floats(1e15, 1e27), st.integers(1, 10**5), st.floats(0.01, 1), st.floats(0, 0.9))
def test_days_and_dollars_lead_back_to_the_flops(flops, gpus, mfu, lost):
    hardware = {"gpu": "a100", "gpus": gpus, "mfu": mfu, "lost": lost, "price": 1.7}
    there = cost(flops=flops, **hardware)
    assert cost(days=there.days, **hardware).flops == pytest.approx(flops, rel=1e-12)
    assert cost(dollars=there.dollars, **hardware).flops == pytest.approx(flops, rel=1e-12)


def test_time_lost_to_restarts_is_paid_for():
    whole, half = cost(flops=1e22, price=2), cost(flops=1e22, price=2, lost=0.5)
    assert (half.days, half.dollars) == pytest.approx((2 * whole.days, 2 * whole.dollars))


def test_a_budget_and_one_count_give_the_other():
    assert cost(params="1B", flops=6e20).tokens == pytest.approx(1e11)
    assert cost(tokens="100B", days=1, rate=6e20 / 86400).params == pytest.approx(1e9)


def test_a_deadline_gives_the_fewest_gpus_that_meet_it():
    found = cost(flops=1e22, deadline=10)
    assert found.days <= 10 < cost(flops=1e22, gpus=found.gpus - 1).days


def test_what_is_not_known_is_left_out():
    found = cost(flops=1e22, rate=1e14)
    assert (found.dollars, found.kilowatt_hours, found.training_bytes) == (None, None, None)
    assert cost(flops=3.6e17, rate=1e14, watts=500, power_overhead=1.2).kilowatt_hours == pytest.approx(0.6)


def test_experts_that_do_not_fit_are_warned_of():
    sparse = cost("3B", "1T", params_total="48B", gpus=8)
    assert (sparse.flops, sparse.training_bytes, sparse.min_gpus) == (1.8e22, 768e9, 10)
    assert "does not fit" in sparse.warnings[0]
    assert not cost("3B", "1T", gpus=8).warnings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Say what to cost"),
        ("--params 7B", "Say what to cost"),
        ("--params 7B --tokens 1T --flops 1e22", "contradict"),
        ("--model gpt3 --tokens 1T", "contradict"),
        ("--flops 1e22 --days 3", "contradict.*--deadline"),
        ("--flops 1e22 --deadline 3 --gpus 8", "contradict"),
        ("--flops 1e22 --mfu 0.4 --rate 1e14", "contradict"),
        ("--flops 1e22 --gpu a100 --rate 4e14", "above the a100's"),
        ("--flops 1e22 --rate 400", "--rate must be at least"),
        ("--flops 1e22 --gpu tpu", "Unknown GPU 'tpu'"),
        ("--flops 1e22 --mfu 40", "0.4 or 40%"),
        *((f"--flops 1e22 --mfu {bad}", "--mfu") for bad in ("0", "-0.1", "nan", "inf")),
        *((f"--flops 1e22 --gpus {bad}", "--gpus") for bad in ("0", "-8", "1.5", "nan")),
        ("--flops 1e22 --lost 1", "never ends"),
        ("--flops 1e22 --price -1", "--price"),
        ("--params 1e200 --tokens 1e200", "at most 1e30"),
        ("--params 7B --tokens 1T --params-total 1B", "--params-total"),
        ("--params 7B --flops 100", "too few"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, message):
    result = cli("cost", *arguments.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert re.search(message, result.err)


def test_a_misspelt_keyword_is_not_ignored():
    with pytest.raises(TypeError, match="gups"):
        cost(flops=1e22, gups=8)
