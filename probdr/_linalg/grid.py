"""The sum of 1 / (1 + ρ²) over all pairs of points in a line or a plane, and its gradient, in nearly linear time.

Each point is spread over a grid by cubic B-splines, the grid is convolved with the kernel by FFT, and the same
splines read it back (Essmann and others, 1995).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.kernel import epsilon

_SIZES = (48, 128, 192, 256, 384, 512, 1024)
_MAX_SPACING = 0.6


def cauchy_sum(z: Array) -> tuple[Array, Array]:
    """The sum over ordered pairs of different rows of (n, k), and its (n, k) gradient."""
    n, k = z.shape
    extent = jnp.maximum(jnp.ptp(z, axis=0).max(), epsilon() ** 2)
    choice = jnp.minimum(jnp.sum(extent > _MAX_SPACING * (np.array(_SIZES) - 4)), len(_SIZES) - 1)
    size = jnp.array(_SIZES)[choice]
    spacing = extent / (size - 4)
    cells, fractions = jnp.divmod((z - z.min(axis=0, keepdims=True)).T / spacing, 1)
    nodes = jnp.zeros((1, n), int)
    for own in cells.astype(int):
        nodes = (size * nodes[:, None] + (own[None] + jnp.arange(4)[:, None])[None]).reshape(-1, n)

    shares, pull_back = jax.vjp(_shares, fractions)
    branches = [functools.partial(_potentials, size, k) for size in _SIZES]
    potentials = lax.switch(choice, branches, nodes, shares, spacing)
    return n * (n - 1.0) + jnp.sum(shares * potentials), 2 * pull_back(potentials)[0].T / spacing


def _shares(fractions: Array) -> Array:
    """(4ᵏ, n): each point's share in the nodes around it, from its (k, n) place within its cell."""

    def spline(t: Array) -> Array:
        s = 1 - t
        return jnp.stack([s**3, 4 - 3 * t**2 * (1 + s), 4 - 3 * s**2 * (1 + t), t**3]) / 6

    return functools.reduce(lambda a, b: (a[:, None] * b[None]).reshape(-1, a.shape[1]), map(spline, fractions))


def _potentials(size: int, k: int, nodes: Array, shares: Array, spacing: Array) -> Array:
    """At `nodes`. The kernel is taken less 1, which keeps its digits while the points are still close together."""
    padded, steps = (2 * size,) * k, jnp.arange(2 * size)
    squared = sum(jnp.ix_(*[(spacing * jnp.minimum(steps, 2 * size - steps)) ** 2] * k))
    blur = ((2 + np.cos(np.pi * np.arange(2 * size) / size)) / 3) ** 2
    spectrum = jnp.fft.rfftn(-squared / (1 + squared)).real
    for own in np.ix_(*[blur] * k):
        spectrum /= own[..., : size + 1]
    charges = jnp.zeros(size**k).at[nodes].add(shares).reshape((size,) * k)
    return jnp.fft.irfftn(jnp.fft.rfftn(charges, padded) * spectrum, padded)[(slice(size),) * k].ravel()[nodes]
