import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_close, finite_difference, with_spectrum

from probdr._linalg import eigen
from probdr._linalg.orthogonal import procrustes
from probdr._linalg.roots import compress, gram, root_of_gram

top = jax.jit(eigen.top_eigenpairs, static_argnums=2)


@pytest.mark.parametrize("shape", [(40, 8), (8, 40)])
@pytest.mark.parametrize("singular", [[5, 4, 3, 2, 1], [1, 1e-2, 1e-4, 1e-5, 1e-6]], ids=["mild", "steep"])
def test_a_planted_spectrum_comes_back(rng, shape, singular):
    a, axes = with_spectrum(rng, *shape, singular)
    values, vectors, *_ = top(a, np.ones(len(a)), 3)
    assert_allclose(np.sqrt(values), singular[:3], rtol=1e-3)
    assert_allclose(np.abs(vectors.T @ axes[:, :3]), np.eye(3), atol=2e-3)


@pytest.mark.parametrize("singular", [np.linspace(2, 1, 80), 0.5 ** np.arange(80), [3, 2, 0, 0], [2, 2, 2, 2, 2, 1]])
def test_the_iterative_route_finds_a_planted_spectrum(rng, singular):
    a, _ = with_spectrum(rng, 150, 100, singular)
    values, vectors, _, status = jax.jit(eigen._iteratively, static_argnums=1)(jnp.asarray(a), 4)
    assert status == 0
    assert_close(values, np.square(singular)[:4], 1e-5)
    assert_close(a.T @ a @ vectors, np.asarray(vectors) * np.asarray(values), 1e-4)
    assert_close(vectors.T @ vectors, np.eye(4), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(12, 6), (6, 12)])
@pytest.mark.parametrize("singular", [[3, 2, 1, 1, 1], [3, 2]], ids=["tied", "null"])
def test_two_derivatives_survive_ties(x64, rng, shape, singular):
    a, direction, weights = with_spectrum(rng, *shape, singular)[0], *rng.normal(size=(2, *shape))

    def loss(a):
        values, vectors, *_ = eigen.top_eigenpairs(a, jnp.ones(len(a)), 2)
        return values @ jnp.array([1.0, 2.0]) + jnp.sum(weights @ eigen.with_positive_peaks(vectors))

    gradient = jax.jit(jax.grad(loss))
    assert_allclose(np.vdot(gradient(a), direction), finite_difference(jax.jit(loss), a, direction), rtol=1e-6)
    assert_close(jax.jvp(gradient, (a,), (direction,))[1], finite_difference(gradient, a, direction), 1e-6)


def test_roots_square_to_the_gram_matrix(rng):
    a = rng.normal(size=(400, 300)) * 10.0 ** rng.integers(-6, 6, size=300)
    singular = np.c_[a[:, :-2], a[:, 0], np.zeros(400)]
    for matrix in (a, singular):
        sizes = np.linalg.norm(matrix, axis=0).clip(1e-30)
        product = gram(jnp.asarray(matrix))
        for root in (np.asarray(compress(jnp.asarray(matrix))) / sizes, np.asarray(root_of_gram(product)) / sizes):
            assert_close(root.T @ root, (matrix / sizes).T @ (matrix / sizes), 2e-5)


def test_procrustes_undoes_a_reflection(rng):
    source, turn = rng.normal(size=(10, 3)), np.linalg.qr(rng.normal(size=(3, 3)))[0]
    for matrix in (turn, -turn):
        assert_close(procrustes(source, source @ matrix), matrix, 1e-5)
