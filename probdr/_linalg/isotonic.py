"""Isotonic regression, by splitting every block at once rather than pooling one pair at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.control import iterate
from probdr._core.kernel import epsilon
from probdr._linalg.norms import one_if_zero


def isotonic(values: Array, weights: Array) -> Array:
    """The sequence that never falls and is closest to `values` in weighted squares.

    Where a block's running sum of residuals is lowest, the values before lie below its mean and those after above,
    so the answer has a step there (Maxwell and Muckstadt, 1985). A block with no such place is level.
    """
    m, fixed = len(values), lax.stop_gradient((values, weights))

    def level(blocks: Array, fit: Array, values: Array, weights: Array) -> tuple[Array, Array]:
        # Adding the mean residual to an earlier fit keeps the long sums accurate.
        excess, sizes = (jax.ops.segment_sum(term, blocks, m)[blocks] for term in (weights * (values - fit), weights))
        return fit + excess / one_if_zero(sizes), sizes

    def split(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        blocks, (values, weights) = state[0], fixed
        fit, sizes = level(*state, values, weights)
        residuals = weights * (values - fit)
        before = jnp.cumsum(residuals) - residuals
        depths = before - before[blocks]
        cuts = (depths == jax.ops.segment_min(depths, blocks, m)[blocks]) & (depths < -epsilon() * sizes * jnp.abs(fit))
        return (lax.cummax(jnp.where(cuts, jnp.arange(m), blocks)), fit), cuts.any().astype(fit.dtype)

    (blocks, fit), *_ = iterate(split, (0 * jnp.arange(m), jnp.zeros(m)), max_iter=m, tol=0.0)
    return level(blocks, fit, values, weights)[0]
