import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import assert_close

from probdr._linalg.distances import link_gradient, nearest_neighbors, sum_over_rows


@pytest.mark.parametrize("gap", [100, 3e4])
@pytest.mark.parametrize("d", [2, 8])
def test_neighbours_are_exact_in_far_clusters_under_an_offset(rng, d, gap):
    points = (rng.normal(size=(1500, d)) + gap * (np.arange(1500) % 2)[:, None] + 1e4).astype("f4")
    queries = points[:700] + np.float32(0.25)
    squared, found = jax.jit(nearest_neighbors, static_argnums=2)(queries, points, 5)
    expected = cdist(queries, points, "sqeuclidean")
    assert_close(squared, np.sort(expected, axis=1)[:, :5], 1e-6)
    assert_close(np.take_along_axis(expected, np.asarray(found), axis=1), squared, 1e-6)


@pytest.mark.slow
def test_a_sum_has_both_derivatives_of_its_closed_form(rng, x64):
    def by_pairs(z, scale):
        return sum_over_rows(lambda squared, rows, scale: scale * squared.sum(axis=1), z, scale)

    def closed(z, scale):
        return 2 * scale * len(z) ** 2 * z.var(axis=0).sum()

    arguments = rng.normal(size=(6, 4)), 1.5
    for derivative in (jax.grad, jax.jacfwd, jax.hessian):
        assert_close(derivative(by_pairs, (0, 1))(*arguments), derivative(closed, (0, 1))(*arguments), 1e-10)


def test_the_gradient_over_links_is_that_of_their_sum(rng):
    z, neighbors, weights = rng.normal(size=(30, 3)).astype("f4"), rng.integers(30, size=(30, 5)), rng.random((30, 5))
    expected = jax.grad(lambda z: jnp.sum(weights * jnp.log1p(jnp.sum((z[:, None] - z[neighbors]) ** 2, axis=2))))(z)
    assert_close(jax.jit(link_gradient(jnp.log1p, neighbors, weights.astype("f4")))(z), expected, 1e-5)
