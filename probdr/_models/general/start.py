"""First guesses at the parameters and at z, which need nothing of the model but its prior."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from probdr._data.rows import Rows
from probdr._linalg.orthogonal import orthonormalize
from probdr._models.general.program import Program

_JITTER = 0.05
_N_POWERS = 10
_NOISE_SHARE = 0.02


def typical_noise(n: int, k: int) -> Array:
    """Fixed (n, k) standard normal numbers, the same in either precision."""
    return _normal(jax.random.key(0), (n, k))


def first_position(program: Program, key: Array) -> Array:
    """The centre of the prior, moved a little, so that no product of two parameters is exactly zero."""
    centre = program.position(None)
    return centre + _JITTER * _normal(key, centre.shape)


def first_coordinates(rows: Rows, k: int, key: Array) -> Array:
    """(n, k) whitened principal components of the columns' normal scores, by subspace iteration.

    Ranks make them the same under any increasing link. A little noise keeps them from fitting a table exactly.
    """
    (n, d), (axes_key, noise_key) = rows.shape, jax.random.split(key)
    scores = jax.vmap(_normal_scores, 1, 1)(jnp.asarray(rows.values), rows.mask)
    axes = lax.fori_loop(
        0, _N_POWERS, lambda _, own: orthonormalize(scores.T @ (scores @ own)), _normal(axes_key, (d, k))
    )
    components = n**0.5 * orthonormalize(scores @ axes)
    return (1 - _NOISE_SHARE) ** 0.5 * components + _NOISE_SHARE**0.5 * _normal(noise_key, (n, k))


def _normal_scores(column: Array, observed: Array) -> Array:
    """The normal quantile of each cell's mid-rank, centred, and zero in a gap."""
    ordered, count = jnp.sort(jnp.where(observed, column, jnp.inf)), jnp.maximum(observed.sum(), 1)
    twice_rank = jnp.searchsorted(ordered, column, side="left") + jnp.searchsorted(ordered, column, side="right")
    scores = jnp.where(observed, ndtri(twice_rank / (2.0 * count)), 0).astype(column.dtype)
    return jnp.where(observed, scores - scores.sum() / count, 0)


def _normal(key: Array, shape: tuple[int, ...]) -> Array:
    return jax.random.normal(key, shape, jnp.float32).astype(float)
