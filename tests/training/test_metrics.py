import numpy as np
import pytest
from hypothesis import given, strategies as st

from isoflop.training import metrics


@pytest.fixture(scope="module")
def run(one_run):
    return one_run()


@given(st.integers(0, 399), st.sampled_from([np.nan, 1e4]), st.lists(st.integers(1, 400), max_size=8))
def test_a_divergence_is_found_at_the_same_step_whatever_the_chunks(run, step, loss, ends):
    steps = metrics.empty_history(400)
    steps[:, [metrics.LOSS, metrics.GRAD_NORM]] = 2.0
    steps[step, metrics.LOSS] = loss
    ends = sorted({*ends, 400})
    found = (metrics.divergence(steps[:end], run, checked) for checked, end in zip([0, *ends], ends, strict=False))
    at = step + 1 if np.isnan(loss) else 50 * (step // 50 + 1)
    assert next(filter(None, found)).endswith(f"step {at}")
