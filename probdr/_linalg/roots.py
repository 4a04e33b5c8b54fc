"""Scatter matrices AᵀA, and square roots of them."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.kernel import precise

_PANEL_WIDTH = 128
_MAX_PANELS = 4


def gram(a: Array) -> Array:
    """AᵀA. A wide product is built from panels of its lower triangle, which saves up to 3/8 of the work."""
    d = a.shape[1]
    n_panels = min(d // _PANEL_WIDTH, _MAX_PANELS)
    if n_panels < 2:
        return a.T @ a
    edges = [d * i // n_panels for i in range(n_panels + 1)]
    panels = [jnp.pad(a[:, lo:].T @ a[:, lo:hi], ((lo, 0), (0, 0))) for lo, hi in itertools.pairwise(edges)]
    lower = jnp.concatenate(panels, axis=1)
    return jnp.tril(lower) + jnp.tril(lower, -1).T


@jax.custom_jvp
def compress(a: Array) -> Array:
    """A matrix R of at most d rows with RᵀR = AᵀA, found without squaring the condition number.

    R is triangular but its tangent is not: use it only through RᵀR. In return the derivative is finite
    when A is rank-deficient, which the derivative of the QR factorisation is not.
    """
    return jnp.linalg.qr(a, mode="r")


@compress.defjvp
@precise
def _compress_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    q, r = _basis_and_root(*primals)
    return r, q.T @ tangents[0]


@jax.custom_jvp
def _basis_and_root(a: Array) -> tuple[Array, Array]:
    """A = QR, where Q moves only out of its own span. Second derivatives of `compress` need this."""
    q, r = jnp.linalg.qr(a)
    return q, r


@_basis_and_root.defjvp
@precise
def _basis_and_root_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    q, r = _basis_and_root(*primals)
    dr = q.T @ tangents[0]
    return (q, r), ((tangents[0] - q @ dr) @ jnp.linalg.pinv(r), dr)
