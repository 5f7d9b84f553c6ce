from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import brentq, minimize_scalar

from isoflop.comparing.compare import compare
from isoflop.laws.form import Form

LAW = Form(1.82, 482, 2085, 0.348, 0.366)


def flops_per_second(params):
    """Larger models use a device better."""
    return 1e14 * (params / 1e9) ** 0.3


@pytest.fixture(scope="module")
def timed(simulate):
    """A table with no noise, whose steps take `slowdown` times as long as usual."""

    def make(law=LAW, slowdown=1.0, **columns):
        runs = simulate(1, np.random.default_rng(0), law, (1e18, 1e19, 1e20, 1e21), 5, noise=0)
        speed = flops_per_second(runs["params"]) / (6 * runs["params"]) / slowdown
        return runs.drop(columns=["seed", "job"]).assign(tokens_per_second=speed, **{"device": "H100"} | columns)

    return make


def best(law, flops):
    """The least loss, and the seconds that it takes."""
    found = minimize_scalar(lambda x: law.loss(np.exp(x), flops / 6 / np.exp(x)), bounds=(5, 35))
    return found.fun, flops / flops_per_second(np.exp(found.x))


@settings(max_examples=2)
@given(st.floats(0.5, 0.9), st.floats(1, 3))
def test_the_multiplier_agrees_with_a_root_finder_and_swapping_inverts_it(timed, gain, slowdown):
    better = replace(LAW, B=gain * LAW.B)
    loss, seconds = best(LAW, 1e21)
    matching = 10 ** brentq(lambda x: best(better, 10**x)[0] - loss, 18, 22)
    expected = slowdown * best(better, matching)[1] / seconds
    a, b = timed(), timed(better, slowdown)
    forward, backward = (compare(*pair).device_time.multiplier for pair in ((a, b), (b, a)))
    assert [forward.value, 1 / backward.value] == pytest.approx([expected] * 2, rel=0.03)
    assert forward.low < expected < forward.high


def test_a_slow_step_can_reverse_the_verdict_and_more_devices_are_charged_for(timed):
    found = compare(timed(compiled=True), timed(replace(LAW, B=0.9 * LAW.B), devices=2, compiled=False))
    document = found.document()["device_time"]
    assert (found.verdict, document["verdict"], document["device"], document["reason"]) == ("b", "a", "H100", None)
    assert document["intervals"]["multiplier"][0] < document["multiplier"] < 2
    assert "the device time of A (H100): A is better." in str(found)
    assert "only one of A and B trained with torch.compile" in str(found)


def test_noisy_speeds_widen_the_interval(timed):
    noisy = timed()
    noisy["tokens_per_second"] *= np.exp(np.random.default_rng(0).normal(0, 0.3, len(noisy)))
    steady, unsteady = (compare(timed(), b).device_time.multiplier for b in (timed(), noisy))
    assert unsteady.low < steady.low < 1 < steady.high < unsteady.high
    assert unsteady.high / unsteady.low > 1.5 * steady.high / steady.low


@pytest.mark.parametrize(
    ("columns", "flops", "reason"),
    [
        ({"device": "A100"}, None, "A ran on H100, and B on A100"),
        ({"device": None}, None, "B does not name the device"),
        ({"tokens_per_second": 0}, None, "B does not give tokens_per_second"),
        ({}, 1e24, "A's best size is"),
    ],
)
def test_it_says_why_there_is_none(timed, columns, flops, reason):
    found = compare(timed(), timed().assign(**columns), flops=flops)
    document = found.document()["device_time"]
    assert (document["multiplier"], document["verdict"]) == (None, None)
    assert reason in document["reason"] and document["reason"] in str(found)
