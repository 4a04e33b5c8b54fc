import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_close, dense_log_density, finite_difference

from probdr._linalg import small
from probdr._linalg.lowrank import condition, evidence


@pytest.mark.parametrize("k", [1, 3, 18])
def test_small_systems_agree_with_lapack(rng, k):
    factors = rng.normal(size=(7, k, 3 * k))
    matrices, vectors = factors @ factors.mT, rng.normal(size=(7, k))

    @jax.jit
    def solve(matrices, vectors):
        roots = small.inverse_root(matrices)
        solution = small.colour(roots, small.whiten(roots, vectors))
        return solution.T, small.inverse(roots).T, small.log_determinant(roots), small.cholesky(matrices).T

    inverses = np.linalg.inv(matrices)
    solution = (inverses @ vectors[..., None])[..., 0]
    expected = solution, inverses, np.linalg.slogdet(matrices)[1], np.linalg.cholesky(matrices)
    assert_close(solve(matrices.T, vectors.T), expected, 1e-5)
    units = np.outer(*[10 ** rng.uniform(-4, 4, k)] * 2)
    inverse, log_determinant = jax.jit(small.invert)((matrices * units).T)
    assert_close([inverse.T * units[None], log_determinant - np.log(units.diagonal()).sum()], expected[1:3], 1e-5)


@pytest.mark.parametrize("strength", [1.0, 1e3], ids=["noisy", "nearly noiseless"])
@pytest.mark.parametrize("gaps", [False, True])
def test_conditioning_agrees_with_the_dense_gaussian(rng, strength, gaps):
    design = strength * rng.normal(size=(5, 3))
    targets = rng.normal(size=(32, 3)) @ design.T + rng.normal(size=(32, 5))
    observed = (np.arange(32)[:, None] >> np.arange(5)) % 2 == 1 if gaps else np.ones((32, 5), bool)
    latent = jax.jit(condition)(design, targets, observed if gaps else None)

    covariances = np.stack([np.linalg.inv(np.eye(3) + design[o].T @ design[o]) for o in observed])
    assert_close(latent.covariance, covariances, 1e-4)
    assert_close(latent.mean, np.einsum("nij,nj->ni", covariances, (targets * observed) @ design), 1e-4)
    expected = dense_log_density(np.where(observed, targets, np.nan), np.zeros(5), design @ design.T + np.eye(5))
    assert_allclose(-0.5 * (latent.distance + latent.log_normalizer), expected, atol=3e-3)


@pytest.mark.parametrize("gaps", [False, True])
def test_the_evidence_has_two_derivatives(x64, rng, gaps):
    (point, direction), weights = rng.normal(size=(2, 5, 10)), rng.normal(size=(2, 8))
    observed = rng.random((8, 5)) < 0.6 if gaps else None

    def loss(point):
        distance, log_normalizer = evidence(point[:, :2], point[:, 2:].T, observed)
        return weights[0] @ distance + weights[1] @ log_normalizer

    gradient = jax.jit(jax.grad(loss))
    assert_allclose(np.vdot(gradient(point), direction), finite_difference(jax.jit(loss), point, direction), rtol=1e-6)
    assert_close(jax.jvp(gradient, (point,), (direction,))[1], finite_difference(gradient, point, direction), 1e-6)


@pytest.mark.parametrize("strength", [1.0, 1e3], ids=["noisy", "nearly noiseless"])
def test_each_cell_may_have_its_own_precision(rng, strength):
    design, precision = strength * rng.normal(size=(5, 3)), rng.lognormal(size=(32, 5))
    targets = rng.normal(size=(32, 3)) @ design.T + rng.normal(size=(32, 5)) / precision**0.5
    precision *= (np.arange(32)[:, None] >> np.arange(5)) % 2
    gappy = np.where(precision > 0, targets, np.nan)
    latent = jax.jit(condition)(design, gappy, precision)

    covariances = np.stack([np.linalg.inv(np.eye(3) + design.T * w @ design) for w in precision])
    assert_close(latent.covariance, covariances, 1e-4)
    assert_close(latent.mean, np.einsum("nij,nj->ni", covariances, (precision * targets) @ design), 1e-4)
    noises = [np.diag(1 / np.where(w > 0, w, 1)) for w in precision]
    expected = [
        dense_log_density(t[None], np.zeros(5), design @ design.T + own)[0]
        for t, own in zip(gappy, noises, strict=True)
    ]
    assert_allclose(-0.5 * (latent.distance + latent.log_normalizer), expected, atol=3e-3)


def test_the_evidence_has_a_derivative_in_the_precisions(x64, rng):
    (point, direction), weights, observed = (
        rng.normal(size=(2, 5, 18)),
        rng.normal(size=(2, 8)),
        rng.random((8, 5)) < 0.6,
    )

    def loss(point):
        distance, log_normalizer = evidence(point[:, :2], point[:, 2:10].T, observed * jax.numpy.exp(point[:, 10:].T))
        return weights[0] @ distance + weights[1] @ log_normalizer

    assert_allclose(
        np.vdot(jax.jit(jax.grad(loss))(point), direction),
        finite_difference(jax.jit(loss), point, direction),
        rtol=1e-6,
    )
