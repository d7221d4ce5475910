import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.stats import false_discovery_control, rankdata

from raypipe.stats.ranks import q_values, ranks

VALUES = st.floats(-1e6, 1e6, width=32) | st.sampled_from([np.nan, 0.0, -0.0, 1.0])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=VALUES))
def test_ranks_are_scipys_with_ties_gaps_and_both_zeros(values):
    for rows in (values, values.T):
        np.testing.assert_array_equal(ranks(rows), rankdata(rows, axis=1, nan_policy="omit") - 1)


def test_q_values_are_scipys_and_pass_over_what_was_not_tested():
    p_values = np.random.default_rng(0).random(50).round(1) ** 3

    found = q_values([np.nan, *p_values])

    np.testing.assert_allclose(found, [np.nan, *false_discovery_control(p_values)])
