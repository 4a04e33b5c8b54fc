import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from support import assert_close

from probdr import DataWarning, Embedding


@pytest.fixture
def points(rng):
    factors = rng.normal(size=(500, 3, 6)) * np.array([1e3, 1, 1e-3])[:, None]
    return Embedding(jnp.zeros((500, 3)), jnp.asarray(factors @ factors.mT), "conditional")


def test_regions_are_the_gaussians_ellipsoids(points, rng):
    z, cov = rng.normal(size=(500, 3)) * points.std, np.asarray(points.cov, float)
    distances, radius = np.einsum("ni,nij,nj->n", z, np.linalg.inv(cov), z), stats.chi2.ppf(0.7, 3)
    assert_array_equal(points.contains(z, 0.7), distances <= radius)
    assert_allclose(points.volume(0.7), 4 / 3 * np.pi * np.sqrt(radius**3 * np.linalg.det(cov)), rtol=1e-3)
    assert_close(points.interval(0.8), stats.norm.interval(0.8, scale=np.sqrt(np.einsum("nii->ni", cov))), 1e-6)


def test_samples_fall_in_their_regions_as_often_as_claimed(points):
    assert_allclose(jax.vmap(points.contains)(points.sample(0, 100)).mean(), 0.9, atol=0.005)


def test_a_flat_region_holds_only_points_in_its_plane():
    flat = Embedding(jnp.zeros((4, 2)), jnp.array(2 * [[[1.0, 0], [0, 0]]] + 2 * [[[1.0, 1], [1, 1]]]), "bootstrap")
    assert flat.contains([[1, 0], [1, 0.01], [1, 1], [1, 0.9]]).tolist() == [True, False, True, False]
    assert flat.contains(flat.sample(0, 1)[0], 0.9999).all()


def test_bad_arguments_are_refused(points):
    with pytest.raises(ValueError, match="between 0 and 1"):
        points.interval(90)
    with pytest.raises(ValueError, match="one point for each row"):
        points.contains(np.zeros(3))
    with pytest.raises(TypeError, match="key must be"):
        points.sample(None, 1)


def test_a_volume_that_underflows_warns_and_has_a_logarithm():
    points = Embedding(jnp.zeros((2, 32)), jnp.stack([0.012**2 * jnp.eye(32), 1e-6 * jnp.eye(32)]), "conditional")
    ball = 16 * np.log(np.pi * stats.chi2.ppf(0.9, 32)) - special.gammaln(17)
    assert_close(points.log_volume(), ball + 32 * np.log([0.012, 1e-3]), 1e-5)
    with pytest.warns(DataWarning, match="underflows.*log_volume"):
        points.volume()
