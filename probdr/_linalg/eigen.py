"""The top k eigenpairs of AᵀA, by a route that suits the shape, with a derivative that survives ties."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.sparse.linalg import cg

from probdr._core.control import after, iterate, redo_if
from probdr._core.kernel import epsilon, precise
from probdr._core.status import Status
from probdr._linalg.norms import column_norms, one_if_zero
from probdr._linalg.roots import compress, gram

_LARGE = 2000
_MAX_ITER = 500


class Eigenpairs(NamedTuple):
    """Eigenvalues (k,) in decreasing order, orthonormal eigenvectors (d, k), and how the search ended."""

    values: Array
    vectors: Array
    n_iter: Array
    status: Array


def is_large(shape: tuple[int, ...], k: int) -> bool:
    """Whether iterating beats a dense eigenproblem on the shorter side."""
    short, long = sorted(shape)
    is_slender = long >= 20 * short and short <= 2 * _LARGE
    return short >= max(_LARGE, 10 * _block_size(k)) and not is_slender


def survives_squaring(smallest: Array, largest: Array) -> Array:
    """Whether an eigenvalue of a product AᵀA keeps half its digits; rounding errs by ε times the largest."""
    return smallest >= 4 * epsilon() ** 0.5 * largest


def correlation_extremes(root: Array) -> tuple[Array, Array]:
    """The smallest and largest eigenvalues of RᵀR, once its columns that are not zero have unit length."""
    sizes = column_norms(root)
    values = jnp.linalg.eigvalsh(gram(root / one_if_zero(sizes)[None]) + jnp.diag(sizes == 0))
    return values[0], values[-1]


def is_null(values: Array) -> Array:
    """Which eigenvalues are too small, beside the first, to be told from rounding in A."""
    return values <= (64 * epsilon()) ** 2 * values[0]


def peak_signs(vectors: Array) -> Array:
    """The (k,) signs of the columns' largest entries. Entries equal up to rounding go to the first."""
    sizes = jnp.abs(vectors)
    peaks = jnp.argmax(sizes >= (1 - epsilon() ** 0.5 / 8) * sizes.max(axis=0, keepdims=True), axis=0)
    return jnp.where(jnp.take_along_axis(vectors, peaks[None], axis=0)[0] < 0, -1, 1).astype(vectors.dtype)


def with_positive_peaks(vectors: Array) -> Array:
    """Sign each column so that its largest entry is positive."""
    return vectors * peak_signs(vectors)[None]


def singular_values(a: Array) -> Array:
    """All of them, in decreasing order."""
    return jnp.linalg.svd(a, compute_uv=False)


def product_svd(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The U, s and V of ABᵀ = U·diag(s)·Vᵀ, for A and B of k columns, without forming the product."""
    q_a, r_a = jnp.linalg.qr(a)
    q_b, r_b = jnp.linalg.qr(after(q_a, b))
    u, values, vt = jnp.linalg.svd(r_a @ after(q_b, r_b).T)
    return q_a @ u, values, q_b @ vt.T


def principal_axes(loadings: Array) -> tuple[Array, Array]:
    """The signed (d, k) axes U and decreasing lengths s for which U·diag(s) is a rotation of `loadings`."""
    axes, lengths, _ = jnp.linalg.svd(loadings, full_matrices=False)
    return with_positive_peaks(axes), lengths


def principal_rotation(a: Array) -> Array:
    """The (k, k) rotation that makes A's columns orthogonal, and puts them in order of length."""
    return jnp.linalg.svd(a, full_matrices=False)[2].T


def top_of_symmetric(matrix: Array, k: int) -> Eigenpairs:
    """The top eigenpairs of a positive semidefinite matrix. Differentiate `top_eigenpairs` instead."""
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return _exact(jnp.maximum(values[::-1][:k], 0), vectors[:, ::-1][:, :k])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def top_eigenpairs(rows: Array, weights: Array, k: int) -> Eigenpairs:
    """The top k eigenpairs of AᵀA for A = diag(√weights)·rows, about as accurate as an SVD of A.

    No matrix wider than A's shorter side is factorised, and no square one when both sides are large. The
    weights come separately because their root has no derivative at zero.
    """
    a = jnp.sqrt(weights)[:, None] * rows
    solve = _iteratively if is_large(a.shape, k) else _directly
    if a.shape[0] >= a.shape[1]:
        return solve(a, k)
    left = solve(a.T, k)
    vectors, singular, _ = jnp.linalg.svd(rows.T @ (jnp.sqrt(weights)[:, None] * left.vectors), full_matrices=False)
    return left._replace(values=singular**2, vectors=vectors)


def _exact(values: Array, vectors: Array) -> Eigenpairs:
    return Eigenpairs(values, vectors, jnp.int32(0), jnp.int32(Status.CONVERGED))


def _by_svd(a: Array, k: int) -> Eigenpairs:
    _, singular, vt = jnp.linalg.svd(compress(a), full_matrices=False)
    return _exact(singular[:k] ** 2, vt[:k].T)


def _directly(a: Array, k: int) -> Eigenpairs:
    quick = top_of_symmetric(gram(a), k)
    return redo_if(~survives_squaring(quick.values[-1], quick.values[0]), lambda: _by_svd(a, k), quick)


def _block_size(k: int) -> int:
    # Spare vectors widen the gap that sets the rate of convergence.
    return k + max(8, k // 2)


def _iteratively(a: Array, k: int) -> Eigenpairs:
    """Locally optimal block conjugate gradients (Knyazev, 2001), on an explicitly orthonormal basis."""
    size = _block_size(k)

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[tuple[Array, Array, Array, Array], Array]:
        _, vectors, residuals, last_move = state
        basis = jnp.linalg.qr(jnp.hstack([vectors, residuals, last_move]))[0]
        image = a @ basis
        values, mix, *_ = _directly(image, size)
        vectors = basis @ mix
        residuals = ((image @ mix).T @ a).T - vectors * values[None]
        residuals -= vectors @ (vectors.T @ residuals)
        allowed = epsilon() ** (2 / 3) * values + 16 * epsilon() * jnp.sqrt(values * values[0])
        errors = jnp.where(is_null(values), 0, column_norms(residuals) / one_if_zero(allowed))
        return (values, vectors, residuals, basis[:, size:] @ mix[size:]), errors[:k].max()

    # Any start that is not orthogonal to the answer gives the same answer, so it is a constant.
    vectors, residuals, last_move = jax.random.normal(jax.random.key(0), (3, a.shape[1], size), a.dtype)
    start = (jnp.zeros(size, a.dtype), vectors, residuals, last_move)
    (values, vectors, *_), n_iter, status = iterate(step, start, max_iter=_MAX_ITER, tol=1.0)
    return Eigenpairs(values[:k], vectors[:, :k], n_iter, status)


@top_eigenpairs.defjvp
@precise
def _top_eigenpairs_jvp(
    k: int, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Eigenpairs, Eigenpairs]:
    """First-order perturbation theory, where a linear solve stands in for the discarded eigenvectors."""
    (a, weights), (da, d_weights) = primals, tangents
    pairs = top_eigenpairs(a, weights, k)
    values, vectors = pairs.values, pairs.vectors
    scores = a @ vectors
    pushed = da.T @ (weights[:, None] * scores) + a.T @ (
        weights[:, None] * (da @ vectors) + d_weights[:, None] * scores
    )
    coupling = vectors.T @ pushed

    null = is_null(values)
    gaps = values[None] - values[:, None]
    tied = (jnp.abs(gaps) <= 16 * epsilon() * values[None]) | (null[None] & null[:, None])
    within = vectors @ jnp.where(tied, 0, coupling / jnp.where(tied, 1, gaps))

    def outside(w: Array) -> Array:
        return w - vectors @ (vectors.T @ w)

    def resolve(inverse_value: Array, push: Array) -> Array:
        @precise
        def operator(w: Array) -> Array:
            return w - inverse_value * outside((weights * (a @ outside(w))) @ a)

        def solve(operator: Callable[[Array], Array], target: Array) -> Array:
            return cg(operator, target, tol=4 * epsilon())[0]

        # `cg` alone cannot be transposed, as it takes its starting point from the right-hand side.
        return outside(jax.lax.custom_linear_solve(operator, inverse_value * outside(push), solve, symmetric=True))

    inverse_values = jnp.where(null, 0, 1 / jnp.where(null, 1, values))
    across = jax.vmap(resolve, in_axes=(0, 1), out_axes=1)(inverse_values, pushed)
    constant = np.zeros((), jax.dtypes.float0)
    return pairs, Eigenpairs(jnp.diagonal(coupling), within + across, constant, constant)  # type: ignore[arg-type]
