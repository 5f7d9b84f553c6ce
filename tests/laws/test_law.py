from dataclasses import replace

import numpy as np
import pytest

from isoflop.fitting.load import load_law
from isoflop.laws.uncertainty import FormError

LAW = load_law("hoffmann")


@pytest.mark.parametrize("flops", [1e20, 1e24, 1e27])
def test_variants_give_the_same_interval_as_the_formula(flops):
    run = LAW.form.optimum(flops)
    from_variants = LAW.interval(lambda form: form.loss(*form.optimum(flops)), flops)
    assert np.log(from_variants / LAW.form.loss(*run)) == pytest.approx(
        np.log(LAW.loss_interval(*run) / LAW.form.loss(*run)), rel=0.05
    )


def test_noise_alone_gives_the_spread_of_the_draws():
    draws = tuple(LAW.form.shifted(np.exp(0.02 * sign), 1) for sign in (-1, 1))
    low, high = replace(LAW, draws=draws, error=FormError(0, 0, 0, 0)).loss_interval([1e9, 1e10], 1e11)
    assert np.log(high / low) == pytest.approx([2 * 1.96 * 0.02] * 2)


def test_an_unusual_ratio_widens_the_interval_and_is_named():
    usual, lopsided = (1e9, 2e10), (1e7, 2e12)
    assert np.ptp(np.log(LAW.loss_interval(*lopsided))) > 2 * np.ptp(np.log(LAW.loss_interval(*usual)))
    assert not LAW.caveats(*usual)
    assert "tokens per parameter" in LAW.caveats(*lopsided)[0]


def test_a_quantity_may_have_no_answer():
    low, high = LAW.interval(lambda form: 1 if form.E < LAW.form.E else np.inf, 1e24)
    assert (low, high) == (1, np.inf)
