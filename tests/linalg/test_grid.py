import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import assert_close

from probdr._linalg import grid


def assert_sums_the_pairs(z):
    odds = 1 / (1 + cdist(z, z, "sqeuclidean")) - np.eye(len(z))
    slopes = 4 * (odds**2 @ z - np.sum(odds**2, axis=1, keepdims=True) * z)
    total, found = jax.jit(grid.cauchy_sum)(z)
    assert_close(total, odds.sum(), 5e-3)
    assert np.linalg.norm(found - slopes) < 0.05 * np.linalg.norm(slopes)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("spread", [1e-6, 1, 10, 40])
def test_it_gives_the_sum_over_pairs_and_its_gradient(rng, k, spread):
    assert_sums_the_pairs(spread * rng.normal(size=(2000, k)))


@pytest.mark.parametrize("width", [14, 40, 60, 80, 100, 130, 165, 210, 260, 480])
def test_each_size_of_grid_holds_its_points(rng, width):
    assert_sums_the_pairs(rng.uniform(0, width, size=(2000, 2)))


def test_the_coarse_grid_of_many_points_gives_it_too(rng, monkeypatch):
    monkeypatch.setattr(grid, "_MANY_POINTS", 2000)
    assert_sums_the_pairs(rng.uniform(0, 150, size=(2001, 2)))
