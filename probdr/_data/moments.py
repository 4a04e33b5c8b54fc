"""A mergeable summary of rows, which stands in for them in a fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.kernel import float_dtype, kernel
from probdr._core.limits import require_memory
from probdr._core.pytree import Struct, brief, is_traced
from probdr._core.status import nan_unless
from probdr._data.centring import Centre, centre, pool, row_weights
from probdr._data.names import Names, column_order
from probdr._data.rows import LEAST_COUNT, Rows, check_trainable, read_rows
from probdr._data.tables import Floats, is_inspectable
from probdr._linalg.norms import safe_sqrt
from probdr._linalg.roots import compress, gram, root_of_gram


class Moments(Struct):
    """The count, mean and scatter of complete rows. PCA and PPCA fit from it as they would from the rows.

    The scatter is held as a triangular root and merged by QR, so float32 keeps small directions and a large
    mean costs no accuracy.

    Attributes:
        count: The number of rows, or the sum of their weights.
        origin, offset: (d,) each; their sum is the mean.
        root: (d, d), whose product `root.T @ root` is the scatter about the mean.
        columns: The column names, or `None`.

    >>> import probdr
    >>> first = probdr.Moments.from_data([[0.0, 1.0], [2.0, 1.0]])
    >>> both = first.merge(probdr.Moments.from_data([[4.0, 4.0], [6.0, 2.0]]))
    >>> float(both.count), both.mean.tolist()
    (4.0, [3.0, 2.0])
    """

    count: Array
    origin: Array
    offset: Array
    root: Array
    columns: Names | None = None

    @classmethod
    def from_data(cls, x: Any, *, weights: Any = None) -> "Moments":
        """Summarise (n, d) rows. A weight of 2 equals a repeated row."""
        return summarize(read_rows(x, gaps=False, weights=weights))

    def merge(self, other: "Moments") -> "Moments":
        """The summary of both sets of rows. Columns are matched by name where both have names."""
        if not isinstance(other, Moments):
            raise TypeError(f"merge takes Moments, not {type(other).__name__}. Use Moments.from_data first.")
        order = column_order(self.columns, self.width, other.columns, other.width)
        if order is not None:
            index = jnp.asarray(order)
            other = Moments(other.count, other.origin[index], other.offset[index], other.root[:, index])
        return _merge(self, other).replace(columns=self.columns or other.columns)

    @property
    def mean(self) -> Array:
        """(d,)."""
        return self._centre.mean

    @property
    @kernel()
    def covariance(self) -> Array:
        """(d, d), with divisor `count` − 1."""
        return self.root.mT @ self.root / (self.count - 1)[..., None, None]

    @property
    def _centre(self) -> Centre:
        return Centre(self.count, self.origin, self.offset)

    @property
    def width(self) -> int:
        """d."""
        if self.root.ndim != 2:
            raise ValueError("These Moments are stacked. Map over them with jax.vmap.")
        return self.root.shape[1]

    def __repr__(self) -> str:
        return f"Moments(count={brief(self.count)}, root={brief(self.root)}, columns={self.columns})"


def summarize(rows: Rows) -> Moments:
    """The moments of checked rows, a block at a time where they are on the host."""
    d = rows.shape[1]
    require_memory(d * d, f"The moments of {d} columns", "Fit the rows themselves")
    blocks = rows.blocks() if is_inspectable(rows.values) else iter([rows])
    total = _of_block(next(blocks))
    for block in blocks:
        total = _merge(jax.block_until_ready(total), _of_block(block))
    return total.replace(columns=rows.columns)


def summarize_quickly(rows: Rows) -> Moments:
    """As `summarize`, through Gram matrices: several times faster, but small directions drown in rounding."""
    d = rows.shape[1]
    zeros: Floats = np.zeros((d, d), float_dtype())
    middle, scatter = Centre(zeros[0, 0], zeros[0], zeros[0]), zeros
    for block in rows.blocks():
        middle, scatter = _add_scatter(middle, jax.block_until_ready(scatter), block)
    return Moments(*middle, _root(middle, scatter), rows.columns)


def read_rows_or_moments(x: Any, weights: Any, k: int, *, gaps: bool) -> Rows | Moments:
    """Check the training data of a model that takes `Moments` and is asked for `k` components."""
    data: Rows | Moments
    if isinstance(x, Moments):
        if weights is not None:
            raise ValueError("Moments have no rows to weight. Pass weights to Moments.from_data instead.")
        data, d = x, x.width
        n = max(k, 2) if is_traced(x.count) else float(x.count)
        if n < LEAST_COUNT:
            raise ValueError("These Moments hold fewer than the two rows that a fit needs.")
    else:
        data = read_rows(x, gaps=gaps, weights=weights)
        check_trainable(data)
        n, d = data.shape
    for size, noun in [(d, "columns"), (n, "rows")]:
        if k > size:
            raise ValueError(f"n_components is {k}, but x has only {size:g} {noun}. Ask for fewer components.")
    return data


@kernel()
def _of_block(rows: Rows) -> Moments:
    middle, centred = centre(rows)
    root = compress(safe_sqrt(row_weights(rows))[:, None] * centred)
    return Moments(*middle, jnp.pad(root, ((0, root.shape[1] - len(root)), (0, 0))))


@kernel()
def _merge(a: Moments, b: Moments) -> Moments:
    middle, between = pool(a._centre, b._centre)
    return Moments(*middle, compress(jnp.vstack([a.root, b.root, between[None]])))


@kernel()
def _add_scatter(middle: Centre, scatter: Array, rows: Rows) -> tuple[Centre, Array]:
    own, centred = centre(rows)
    middle, between = pool(middle, own)
    return middle, scatter + gram(safe_sqrt(row_weights(rows))[:, None] * centred) + jnp.outer(between, between)


@kernel()
def _root(middle: Centre, scatter: Array) -> Array:
    """NaN if a column's squares underflowed, which would pass it off as constant."""
    variances, limits = jnp.diagonal(scatter) / middle.weight, jnp.finfo(scatter.dtype)
    constant = (variances == 0) & (middle.offset == 0)
    return nan_unless(jnp.all(constant | (variances * limits.eps > limits.tiny)), root_of_gram(scatter))
