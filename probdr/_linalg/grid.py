"""The sum of 1 / (1 + ρ²) over all pairs of points in a line or a plane, and its gradient, in nearly linear time.

Each point is spread over a grid by cubic B-splines, the grid is convolved with the kernel by FFT, and the same
splines read it back (Essmann and others, 1995).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.kernel import epsilon

_SIZES = (48, 128, 192, 256, 320, 400, 512, 640, 800, 1024)
_SPACING = 0.5


def cauchy_sum(z: Array) -> tuple[Array, Array]:
    """The sum over ordered pairs of different rows of (n, k), and its (n, k) gradient.

    The smallest grid that holds the points is used. The first and the last are stretched to fit them.
    """
    n, k = z.shape
    extent = jnp.maximum(jnp.ptp(z, axis=0).max(), epsilon() ** 2)
    choice = jnp.sum(extent > _SPACING * (np.array(_SIZES[:-1]) - 4))
    size = jnp.array(_SIZES)[choice]
    spacing = jnp.where((size == _SIZES[0]) | (size == _SIZES[-1]), extent / (size - 4), _SPACING)
    places = (z - z.min(axis=0, keepdims=True)).T / spacing
    cells, fractions = lax.optimization_barrier((places.astype(int), places - jnp.floor(places)))
    nodes = size ** np.arange(k)[::-1] @ cells
    nodes = nodes[None] + (_corners(k) @ size ** np.arange(k)[::-1])[:, None]

    shares, pull_back = jax.vjp(_shares, fractions)
    branches = [functools.partial(_potentials, size, k) for size in _SIZES]
    potentials = lax.switch(choice, branches, nodes, shares, spacing)
    return n * (n - 1.0) + jnp.sum(shares * potentials), 2 * pull_back(potentials)[0].T / spacing


def _corners(k: int) -> np.ndarray:
    """(4ᵏ, k): the steps from a point's first node to each of its nodes."""
    return np.indices((4,) * k).reshape(k, -1).T


def _shares(fractions: Array) -> Array:
    """(4ᵏ, n): each point's share in its nodes, from its (k, n) place within its cell."""

    def spline(t: Array) -> Array:
        s = 1 - t
        return jnp.stack([s**3, 4 - 3 * t**2 * (1 + s), 4 - 3 * s**2 * (1 + t), t**3]) / 6

    return functools.reduce(lambda a, b: (a[:, None] * b[None]).reshape(-1, a.shape[1]), map(spline, fractions))


def _potentials(size: int, k: int, nodes: Array, shares: Array, spacing: Array) -> Array:
    """What the other points put at each point's nodes."""
    is_stretched, padded = size in (_SIZES[0], _SIZES[-1]), (2 * size,) * k
    spectrum, own = _kernel(jnp, size, k, spacing) if is_stretched else _kernel(np, size, k, _SPACING)
    charges = jnp.zeros(size**k).at[nodes].add(shares).reshape((size,) * k)
    field = jnp.fft.irfftn(jnp.fft.rfftn(charges, padded) * spectrum, padded)[(slice(size),) * k]
    return field.ravel()[nodes] - own @ shares


def _kernel(xp: Any, size: int, k: int, spacing: Any) -> tuple[Any, Any]:
    """Its spectrum, sharpened against the splines' blur, and its (4ᵏ, 4ᵏ) values among one point's nodes.

    It is taken less 1, which keeps its digits while the points are still close together.
    """
    steps, axes = np.arange(2 * size), tuple(range(k))
    squared = sum(xp.ix_(*[(spacing * np.minimum(steps, 2 * size - steps)) ** 2] * k))
    spectrum = xp.fft.rfftn(-squared / (1 + squared)).real
    for blur in np.ix_(*[((2 + np.cos(np.pi * steps / size)) / 3) ** 2] * k):
        spectrum /= blur[..., : size + 1]
    gaps = np.abs(_corners(k).T[:, :, None] - _corners(k).T[:, None])
    return spectrum, xp.fft.irfftn(spectrum, (2 * size,) * k, axes)[tuple(gaps)]
