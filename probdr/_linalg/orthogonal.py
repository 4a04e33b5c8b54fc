"""Orthogonal matrices: the one that best matches two frames, and a basis."""

import jax.numpy as jnp
from jax import Array


def procrustes(source: Array, target: Array) -> Array:
    """The orthogonal R that minimises ‖source·R − target‖ (Schönemann, 1966)."""
    u, _, vt = jnp.linalg.svd(source.T @ target)
    return u @ vt


def orthonormalize(a: Array) -> Array:
    """An orthonormal basis of A's columns. Of standard normal noise, it gives uniformly random directions."""
    return jnp.linalg.qr(a)[0]
