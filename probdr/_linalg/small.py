"""Many small positive definite systems at once.

A stack of k × k matrices has shape (k, k, ...) and a stack of vectors (k, ...). With the stack's axes last,
each step is one long vector operation, which beats a LAPACK call for each matrix and cannot deadlock as
batched LAPACK does on some versions of JAX. With no further axes, these are routines for one matrix.
"""

import jax.numpy as jnp
from jax import Array, lax

_MAX_UNROLLED = 4


def _along(values: Array, axis: int, ndim: int) -> Array:
    return jnp.expand_dims(values, [other for other in range(ndim) if other != axis])


def diagonal(matrices: Array) -> Array:
    """The diagonals, (k, ...)."""
    return jnp.stack([matrices[j, j] for j in range(len(matrices))])


def inverse_root(matrices: Array, least_pivot: float | Array = 0.0) -> Array:
    """The inverse T of the Cholesky factor of A, so that A⁻¹ = TᵀT and T is lower triangular.

    `least_pivot` is a known lower bound on A's eigenvalues, which rounding is not allowed to cross.
    """
    k = len(matrices)
    row, column = (_along(jnp.arange(k), axis, matrices.ndim) for axis in (0, 1))

    def eliminate(j: Array, work: Array) -> Array:
        # Columns up to j hold the inverse of the unit triangular factor; the rest hold the Schur complement.
        pivot_row = lax.dynamic_index_in_dim(work, j, 0)
        pivot = jnp.maximum(lax.dynamic_index_in_dim(pivot_row, j, 1), least_pivot)
        multiples = lax.dynamic_index_in_dim(work, j, 1) / pivot
        return jnp.where(row > j, jnp.where(column == j, -multiples, work - multiples * pivot_row), work)

    work = lax.fori_loop(0, k - 1, eliminate, matrices, unroll=k <= _MAX_UNROLLED)
    unit_inverse = jnp.where(row > column, work, row == column)
    return unit_inverse * lax.rsqrt(jnp.maximum(diagonal(work), least_pivot))[:, None]


def whiten(roots: Array, vectors: Array) -> Array:
    """T v, whose squared length is vᵀA⁻¹v."""
    return jnp.sum(roots * vectors[None], axis=1)


def colour(roots: Array, vectors: Array) -> Array:
    """Tᵀv, which has covariance A⁻¹ when v is standard normal."""
    return jnp.sum(roots * vectors[:, None], axis=0)


def inverse(roots: Array) -> Array:
    """A⁻¹ = TᵀT."""
    return jnp.sum(roots[:, :, None] * roots[:, None], axis=0)


def log_determinant(roots: Array) -> Array:
    """log det A."""
    return -2 * jnp.sum(jnp.log(jnp.abs(diagonal(roots))), axis=0)


def cholesky(matrices: Array, least_pivot: float | Array = 0.0) -> Array:
    """The upper triangular R with A = RᵀR, which is T A."""
    return jnp.sum(inverse_root(matrices, least_pivot)[:, :, None] * matrices[None], axis=1)
