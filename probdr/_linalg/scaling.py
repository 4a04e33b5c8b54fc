"""Classical scaling: coordinates from the top eigenpairs of the doubly centred squared distances."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import eigh_tridiagonal

from probdr._core.kernel import epsilon, precise
from probdr._core.status import Status, flag
from probdr._linalg import lapack
from probdr._linalg.eigen import with_positive_peaks
from probdr._linalg.norms import one_if_zero, safe_sqrt
from probdr._linalg.subspace import Eigenpairs, Ritz, block_size, perturb, search

_MAX_SPECTRUM = 2000
_N_CHECKS = 1000


class Scaling(NamedTuple):
    """A map of n points. One at squared distances s from them lies at `s @ projection + offset` (Gower, 1968)."""

    coordinates: Array
    eigenvalues: Array
    projection: Array
    offset: Array
    remainder: Array
    n_iter: Array
    status: Array


def classical_scaling(squared: Array, k: int) -> Scaling:
    """Of (n, n) squared distances. An eigenvalue that is not clearly positive is zero, and so is its column."""
    products = _inner_products(squared)
    values, vectors, n_iter, status = _top(products, k)
    values = jnp.where(_is_null(values), 0, values)
    vectors, lengths = with_positive_peaks(vectors - vectors.mean(axis=0, keepdims=True)), safe_sqrt(values)[None]
    projection = vectors * (lengths > 0) / (-2 * one_if_zero(lengths))
    offset, remainder = -squared.mean(axis=0) @ projection, jnp.trace(products) - values.sum()
    z = vectors * lengths
    status = flag(Status.DEGENERATE, lost_an_axis(z, lambda first, second: squared[first, second]), status)
    return Scaling(z, values, projection, offset, remainder, n_iter, status)


def lost_an_axis(z: Array, squared: Callable[[np.ndarray, np.ndarray], Array]) -> Array:
    """Whether rounding zeroed a column of a classical map, by the `squared` distances of a fixed sample of pairs.

    Where the eigenvalue is truly not positive, no pair is closer in the map than it should be.
    """
    first, second = np.random.default_rng(0).integers(len(z), size=(2, _N_CHECKS))
    shrunk = 2 * jnp.sum((z[first] - z[second]) ** 2, axis=1) < squared(first, second)
    return ~z[:, -1].any() & (shrunk.mean() > 0.05)


def negative_share(squared: Array) -> Array:
    """The negative eigenvalues' share of all of their sizes.

    The whole spectrum takes cubic time, so past 2,000 points it is that of a fixed random choice of so many.
    """
    if len(squared) > _MAX_SPECTRUM:
        chosen = np.sort(np.random.default_rng(0).choice(len(squared), _MAX_SPECTRUM, replace=False))
        squared = squared[chosen][:, chosen]
    products = _inner_products(squared)
    if len(products) <= _MAX_SPECTRUM // 4:
        values = lapack.eigh(products)[0]
    else:  # `eigh` finds the vectors too. This compiles for longer, but runs three times as fast.
        values = eigh_tridiagonal(*lapack.tridiagonalize(products), eigvals_only=True)
    sizes = jnp.abs(values)
    return jnp.sum(sizes, where=values < -16 * epsilon() * sizes.max()) / one_if_zero(sizes.sum())


def _inner_products(squared: Array) -> Array:
    means = squared.mean(axis=1)
    return (means[:, None] + means[None] - means.mean() - squared) / 2


def _is_null(values: Array) -> Array:
    return values <= 16 * epsilon() * lax.stop_gradient(values[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _top(matrix: Array, k: int) -> Eigenpairs:
    """The most positive eigenpairs of a symmetric matrix, which may have negative ones of any size."""

    def project(basis: Array, size: int) -> Ritz:
        image = matrix @ basis
        values, mix = lapack.eigh((basis.T @ image + image.T @ basis) / 2)
        rounding, mix = 16 * epsilon() * jnp.abs(values).max(), mix[:, ::-1][:, :size]
        return Ritz(values[::-1][:size], mix, image @ mix, rounding)

    if len(matrix) > 30 * block_size(k):
        return search(project, len(matrix), k)
    values, vectors = lapack.eigh(matrix)
    return Eigenpairs.exact(values[::-1][:k], vectors[:, ::-1][:, :k])


@_top.defjvp
@precise
def _top_jvp(k: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Eigenpairs, Eigenpairs]:
    pairs = _top(primals[0], k)
    return pairs, perturb(pairs, lambda w: primals[0] @ w, tangents[0] @ pairs.vectors, _is_null(pairs.values))
