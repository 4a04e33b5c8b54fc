"""The top eigenpairs of a symmetric operator that is known by its products: the search, and their derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg

from probdr._core.control import converge
from probdr._core.kernel import epsilon, precise
from probdr._core.pauses import pausable
from probdr._core.status import Status
from probdr._linalg import lapack
from probdr._linalg.norms import column_norms, one_if_zero

_MAX_ITER = 500


class Eigenpairs(NamedTuple):
    """Eigenvalues (k,) in decreasing order, orthonormal eigenvectors (d, k), and how the search ended."""

    values: Array
    vectors: Array
    n_iter: Array
    status: Array

    @classmethod
    def exact(cls, values: Array, vectors: Array) -> "Eigenpairs":
        return cls(values, vectors, jnp.int32(0), jnp.int32(Status.CONVERGED))


class Ritz(NamedTuple):
    """The top eigenpairs within a basis, the operator's image of those vectors, and the rounding in each image."""

    values: Array
    mix: Array
    image: Array
    rounding: Array


def block_size(k: int) -> int:
    # Spare vectors widen the gap that sets the rate of convergence.
    return k + max(8, k // 2)


def search(project: Callable[[Array, int], Ritz], d: int, k: int) -> Eigenpairs:
    """Locally optimal block conjugate gradients (Knyazev, 2001), on an explicitly orthonormal basis."""
    size = block_size(k)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[tuple[Array, Array, Array, Array], Array]:
        _, vectors, residuals, last_move = state
        basis = lapack.qr(jnp.hstack([vectors, residuals, last_move]))[0]
        values, mix, image, rounding = project(basis, size)
        vectors = basis @ mix
        residuals = image - vectors * values[None]
        residuals -= vectors @ (vectors.T @ residuals)
        errors = column_norms(residuals) / one_if_zero(epsilon() ** (2 / 3) * jnp.abs(values) + rounding)
        return (values, vectors, residuals, basis[:, size:] @ mix[size:]), errors[:k].max()

    # Any start that is not orthogonal to the answer gives the same answer, so it is a constant.
    vectors, residuals, last_move = jax.random.normal(jax.random.key(0), (3, d, size))
    start = (jnp.zeros(size), vectors, residuals, last_move)
    with pausable(d * d * size):
        (values, vectors, *_), n_iter, status = converge(step, start, max_iter=_MAX_ITER, tol=1.0)
    return Eigenpairs(values[:k], vectors[:, :k], n_iter, status)


def perturb(
    pairs: Eigenpairs, apply: Callable[[Array], Array], pushed: Array, null: Array, shift: Any = 0
) -> Eigenpairs:
    """First-order perturbation theory, where a linear solve stands in for the discarded eigenvectors.

    `apply` is the operator on one vector, and `pushed` its change on the eigenvectors. The solve needs eigenvalues
    that are positive, or `null`, once `shift` is added to them.
    """
    values, vectors = pairs.values, pairs.vectors
    coupling = vectors.T @ pushed
    gaps = values[None] - values[:, None]
    tied = (jnp.abs(gaps) <= 16 * epsilon() * jnp.abs(values)[None]) | (null[None] & null[:, None])
    within = vectors @ jnp.where(tied, 0, coupling / jnp.where(tied, 1, gaps))

    def outside(w: Array) -> Array:
        return w - vectors @ (vectors.T @ w)

    def resolve(inverse_value: Array, push: Array) -> Array:
        @precise
        def operator(w: Array) -> Array:
            return w - inverse_value * outside(apply(outside(w)) + shift * w)

        def solve(operator: Callable[[Array], Array], target: Array) -> Array:
            return cg(operator, target, tol=4 * epsilon())[0]

        # `cg` alone cannot be transposed, as it takes its starting point from the right-hand side.
        return outside(jax.lax.custom_linear_solve(operator, inverse_value * outside(push), solve, symmetric=True))

    inverse_values = jnp.where(null, 0, 1 / jnp.where(null, 1, values + shift))
    across = jax.vmap(resolve, in_axes=(0, 1), out_axes=1)(inverse_values, pushed)
    constant = np.zeros((), jax.dtypes.float0)
    return Eigenpairs(jnp.diagonal(coupling), within + across, constant, constant)  # type: ignore[arg-type]
