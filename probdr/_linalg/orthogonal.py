"""Orthogonal matrices: the one that best matches two frames, and a random one."""

import jax
import jax.numpy as jnp
from jax import Array


def procrustes(source: Array, target: Array) -> Array:
    """The orthogonal R that minimises ‖source·R − target‖ (Schönemann, 1966)."""
    u, _, vt = jnp.linalg.svd(source.T @ target)
    return u @ vt


def random_axes(key: Array, k: int) -> Array:
    """k orthonormal directions, uniformly at random up to their signs."""
    return jnp.linalg.qr(jax.random.normal(key, (k, k)))[0]
