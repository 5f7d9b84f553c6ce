import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.optimize import minimize_scalar

from isoflop.fitting.load import load_law
from isoflop.laws.form import Form

forms = st.builds(
    Form,
    E=st.floats(0, 3),
    A=st.floats(100, 2000),
    B=st.floats(100, 2000),
    alpha=st.floats(0.25, 0.5),
    beta=st.floats(0.25, 0.5),
    k=st.floats(0.3, 1.5),
    rd_star=st.none() | st.floats(1, 30),
    rn_star=st.none() | st.floats(1, 30),
    expansion=st.floats(1, 16),
    expert_gain=st.floats(0, 0.5),
)


@given(forms, st.floats(1e17, 1e25))
def test_the_optimum_is_a_minimisers(form, flops):
    params, tokens = form.optimum(flops)
    found = minimize_scalar(lambda x: np.log(form.loss(np.exp(x), flops / 6 / np.exp(x)) - form.E), bounds=(0, 45))
    assert params == pytest.approx(np.exp(found.x), rel=1e-3)
    assert 6 * params * tokens == pytest.approx(flops, rel=1e-12)
    assert sum(form.terms(params, tokens)) == pytest.approx(form.loss(params, tokens))
    assert form.loss(*form.optimum(10 * flops)) - form.E == pytest.approx(np.exp(found.fun) / 10**form.gamma, rel=1e-5)


@given(forms, st.floats(0.8, 1.2), st.floats(0.3, 3))
def test_a_shift_moves_the_loss_and_the_size_separately(form, loss_factor, params_factor):
    shifted = form.shifted(loss_factor, params_factor)
    assert shifted.optimum(1e22)[0] == pytest.approx(params_factor * form.optimum(1e22)[0])
    assert shifted.loss(*shifted.optimum(1e22)) == pytest.approx(loss_factor * form.loss(*form.optimum(1e22)))


def test_published_values():
    assert load_law("hoffmann").form.optimum(1e24) == pytest.approx((4.12967e10, 4.03583e12), rel=1e-5)
    assert load_law("Besiroglu").form.optimum(1e24)[0] == pytest.approx(9.58607e10, rel=1e-5)
    assert load_law("muennighoff").form.loss(6.34e9, 242e9, 25e9) == pytest.approx(2.2256440889984477)
