import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import assert_close

from probdr._linalg.grid import cauchy_sum


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("spread", [1e-6, 1, 10, 40])
def test_it_gives_the_sum_over_pairs_and_its_gradient(rng, k, spread):
    z = spread * rng.normal(size=(2000, k))
    odds = 1 / (1 + cdist(z, z, "sqeuclidean")) - np.eye(2000)
    slopes = 4 * (odds**2 @ z - np.sum(odds**2, axis=1, keepdims=True) * z)
    total, found = jax.jit(cauchy_sum)(z)
    assert_close(total, odds.sum(), 5e-3)
    assert np.linalg.norm(found - slopes) < 0.05 * np.linalg.norm(slopes)
