import jax
import numpy as np
import pytest
from scipy.optimize import isotonic_regression
from support import assert_close

from probdr._linalg.isotonic import isotonic

M = 20_000


@pytest.mark.parametrize("trend", [np.zeros(M), np.linspace(0, 9, M), np.linspace(3, 0, M), np.geomspace(1e-3, 99, M)])
@pytest.mark.parametrize("noise", [0, 1e-3, 1])
def test_it_equals_scipys(rng, trend, noise):
    values, weights = 1 + trend + noise * rng.normal(size=M), rng.uniform(0.1, 3, M)
    assert_close(jax.jit(isotonic)(values, weights), isotonic_regression(values, weights=weights).x, 1e-4)
