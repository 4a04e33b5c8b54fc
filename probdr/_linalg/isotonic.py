"""Isotonic regression, by splitting every block at once rather than pooling one pair at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.control import converge
from probdr._core.kernel import epsilon
from probdr._linalg.norms import one_if_zero


def isotonic(values: Array, weights: Array) -> Array:
    """The sequence that never falls and is closest to `values` in weighted squares.

    Where a block's running sum of residuals is lowest, the values before lie below its mean and those after above,
    so the answer has a step there (Maxwell and Muckstadt, 1985). A block with no such place is level.
    """
    m, fixed = len(values), lax.stop_gradient((values, weights))

    def block_means(blocks: Array, values: Array, weights: Array) -> Array:
        totals, sizes = (
            jax.ops.segment_sum(term, blocks, m, indices_are_sorted=True) for term in (weights * values, weights)
        )
        return (totals / one_if_zero(sizes))[blocks]

    def split(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (blocks, fit), (values, weights) = state, fixed
        change = block_means(blocks, values - fit, weights)  # Means of residuals keep the long sums accurate.
        residuals = weights * (values - fit - change)
        before = jnp.cumsum(residuals) - residuals
        depths = before - before[blocks]
        is_deep = (depths < -epsilon() * weights * jnp.abs(values)) & (weights > 0)
        cuts = is_deep & (depths == jax.ops.segment_min(depths, blocks, m, indices_are_sorted=True)[blocks])
        return (lax.cummax(jnp.where(cuts, jnp.arange(m), blocks)), fit + change), cuts.any().astype(fit.dtype)

    def refine(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Rounding in a long sum can misplace a cut. The fit then falls there, so a second pass takes it back."""
        blocks, fit = state
        kept = (blocks == jnp.arange(m)) & (fit > jnp.roll(fit, 1))
        blocks = lax.cummax(jnp.where(kept, blocks, 0))
        return converge(split, (blocks, fit[blocks]), max_iter=m, tol=0.0)[0]

    blocks, fit = lax.fori_loop(0, 2, refine, (0 * jnp.arange(m), jnp.zeros(m)))
    return fit + block_means(blocks, values - fit, weights)
