"""Small changes of a matrix of k columns that is defined only up to a rotation, X → XR."""

import jax.numpy as jnp
from jax import Array

from probdr._core.kernel import epsilon


def without_turn(change: Array, basis: Array) -> Array:
    """An (m, k) change in X, less its parts that turn a column toward an earlier one. What is left fixes the rotation.

    `basis` holds the columns of X made orthonormal, longest first. No column may move along any that come before those,
    as a map may not along the vector of ones.
    """
    return change - basis @ jnp.triu(basis.T @ change, 1 + change.shape[1] - basis.shape[1])


def keeping_axes(x: Array, change: Array) -> Array:
    """The rotation, to first order, that makes the orthogonal columns of X orthogonal again after a change.

    Columns of equal length, such as two of zero, are not turned into each other.
    """
    squares, overlaps = jnp.sum(x**2, axis=0), x.T @ change
    gaps = squares[None] - squares[:, None]
    is_tied = jnp.abs(gaps) <= 16 * epsilon() * squares.max()
    return jnp.eye(len(gaps)) + jnp.where(is_tied, 0, (overlaps + overlaps.T) / jnp.where(is_tied, 1, gaps))
