import numpy as np
import pandas as pd

from raypipe.cell_lines.ratings import on_scale_of, rate


def test_correlations_are_those_of_pandas_over_each_samples_own_features():
    rng = np.random.default_rng(0)
    tumours, samples = rng.normal(size=(12, 60)), rng.normal(size=(520, 60))
    samples[::2][rng.random((260, 60)) < 0.3] = np.nan
    both = pd.DataFrame(on_scale_of(tumours, np.vstack([samples, tumours])).T)
    expected = both.corr().to_numpy()[:520, 520:]

    found = rate(samples, tumours)

    np.testing.assert_allclose(found.correlation, np.sort(expected)[:, -5:].mean(axis=1))
    np.testing.assert_array_equal(found.nearest, expected.argmax(axis=1))
