"""White signals, laid out for many quick passes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.blocks import split_rows
from probdr._core.kernel import epsilon
from probdr._linalg import dense
from probdr._linalg.eigen import top_eigenpairs, top_of_symmetric, with_positive_peaks
from probdr._linalg.norms import column_norms, one_if_zero
from probdr._linalg.whitening import whitener
from probdr._models.linear.units import Table

_SCRATCH = 4  # Copies of a block in one pass.


class Signals(NamedTuple):
    """Rows in blocks, which are white once they are multiplied by `root`. That saves a copy of them.

    Attributes:
        blocks: (blocks, k, rows).
        shares: (blocks, rows), of the total weight.
        n_rows: That weight.
        covariance: (k, k), of the blocks.
        root: (k, k), its inverse root.
    """

    blocks: Array
    shares: Array
    n_rows: Array
    covariance: Array
    root: Array

    @classmethod
    def of(cls, rows: Array, weights: Array, axes: Array) -> "Signals":
        """The (n, d) centred rows along (d, k) axes."""
        k, n_rows = axes.shape[1], weights.sum()
        (rows, weights), real = split_rows((rows, weights), _SCRATCH * k)
        shares = weights * real / one_if_zero(n_rows)

        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
            projected = axes.T @ block[0].T
            return total + (block[1][None] * projected) @ projected.T, projected

        covariance, blocks = lax.scan(add, epsilon() ** 2 * jnp.eye(k), (rows, shares))
        return cls(blocks, shares, n_rows, covariance, dense.inverse_root(covariance))

    @property
    def rows(self) -> Array:
        """(n, k) white rows, with any filler, whose shares are zero."""
        return self.blocks.mT.reshape(-1, len(self.root)) @ self.root.T

    def sample(self, n: int) -> "Signals":
        """n of the white rows. Any would do, so the choice is a constant."""
        block, row = np.unravel_index(np.random.default_rng(0).choice(self.shares.size, n, False), self.shares.shape)
        rows, weights = self.blocks[block, :, row], self.shares[block, row] * self.n_rows
        return Signals.of(rows - (weights @ rows)[None] / one_if_zero(weights.sum()), weights, self.root.T)


class Whitening(NamedTuple):
    """Maps from working units to white rows, (d, k), and back, (k, d). They hold only if `rank` is k."""

    forth: Array
    back: Array
    deviations: Array
    """(d,), of the columns."""
    rank: Array
    status: Array


def whiten(table: Table, k: int) -> tuple[Signals, Whitening]:
    """By the top principal components, and then once more, which recovers what the first pass lost to rounding."""
    shares = table.weights / one_if_zero(table.weights.sum())
    if k == table.rows.shape[1]:
        variances, axes, _, status = top_of_symmetric(table.rows.T @ (shares[:, None] * table.rows), k)
    else:
        variances, axes, _, status = top_eigenpairs(table.rows, shares, k)
    axes, deviations = with_positive_peaks(axes), jnp.sqrt(jnp.maximum(variances, epsilon() * variances[0]))[None]
    signals = Signals.of(table.rows, table.weights, axes / one_if_zero(deviations))
    forth = axes / one_if_zero(deviations) @ signals.root.T
    back = signals.root @ signals.covariance @ (axes * deviations).T
    spread = column_norms(back) if back.shape == (k, k) else column_norms(table.rows, shares)
    return signals, Whitening(forth, back, spread, whitener(back, 0.0, table.units.rounding).rank, status)
