"""A mergeable summary of rows, which stands in for them in a fit."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.kernel import kernel
from probdr._core.limits import require_memory
from probdr._core.pytree import Struct, brief, static
from probdr._data.groups import Groups, group, group_in_blocks, group_quickly, merge_groups
from probdr._data.labels import Labels, in_order
from probdr._data.names import Names, column_order
from probdr._data.rows import Rows, read_labelled_rows, read_paired_rows, read_rows
from probdr._linalg.norms import safe_sqrt
from probdr._linalg.roots import compress


class Moments(Struct):
    """The count, mean and scatter of complete rows. A linear model fits from it as it would from the rows.

    The scatter is held as a triangular root and merged by QR, so float32 keeps small directions and a large
    mean costs no accuracy.

    Attributes:
        count: The number of rows, or the sum of their weights.
        origin, offset: (d,) each; their sum is the mean. A second view's columns follow those of x.
        root: (d, d), whose product `root.T @ root` is the scatter about the mean.
        columns, columns_y: The column names, or `None`.
        width_y: The number of columns in a second view, or 0.
        classes, by_class: With labels, the classes, and the same sums within each.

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
    columns_y: Names | None = None
    width_y: int = static(default=0)
    classes: Names | None = None
    by_class: Groups | None = None

    @classmethod
    def from_data(cls, x: Any, y: Any = None, *, weights: Any = None) -> "Moments":
        """Summarise (n, d) rows, with (n,) labels or an (n, d_y) second view. A weight of 2 equals a repeated row."""
        if y is None:
            return summarize(read_rows(x, gaps=False, weights=weights))
        shape = y.shape if hasattr(y, "shape") else np.array(y, object).shape
        if isinstance(y, Labels) or (len(shape) < 2 and not getattr(getattr(y, "dtype", None), "names", None)):
            return summarize(read_labelled_rows(x, y, weights))
        return summarize(read_paired_rows(x, y, weights, gaps=False))

    def merge(self, other: "Moments") -> "Moments":
        """The summary of both sets of rows. Columns are matched by name where both have names."""
        if not isinstance(other, Moments):
            raise TypeError(f"merge takes Moments, not {type(other).__name__}. Use Moments.from_data first.")
        if self._contents != other._contents:
            raise ValueError(f"Cannot merge Moments of {self._contents} with Moments of {other._contents}.")
        if self.classes and not self._are_text & other._are_text:
            raise ValueError(f"Cannot merge the classes {self.classes} with {other.classes}: give them one type.")
        d = self.width
        order = column_order(self.columns, d, other.columns, other.width) or range(d)
        order_y = column_order(self.columns_y, self.width_y, other.columns_y, other.width_y) or range(self.width_y)
        index = np.array([*order, *(d + j for j in order_y)])
        classes = self.classes if self.classes == other.classes else Names(in_order([*self._labels, *other._labels]))
        merged = merge_groups(self._arranged(classes, np.sort(index)), other._arranged(classes, index))
        return _assemble(
            merged, self.columns or other.columns, self.columns_y or other.columns_y, self.width_y, classes
        )

    @property
    def mean(self) -> Array:
        """(d,)."""
        return self.origin + self.offset

    @property
    @kernel()
    def covariance(self) -> Array:
        """(d, d), with divisor `count` − 1."""
        return self.root.mT @ self.root / (self.count - 1)[..., None, None]

    @property
    def width(self) -> int:
        """The number of columns in x."""
        if self.root.ndim != 2:
            raise ValueError("These Moments are stacked. Map over them with jax.vmap.")
        return self.root.shape[1] - self.width_y

    @property
    def _contents(self) -> str:
        return "two views" if self.width_y else "x alone" if self.by_class is None else "labelled rows"

    @property
    def _labels(self) -> list[Any]:
        return list(self.classes or [])

    @property
    def _are_text(self) -> set[bool]:
        return {isinstance(label, str) for label in self._labels}

    def _of_x(self) -> "Moments":
        if self._contents == "x alone":
            return self
        d = self.width
        return Moments(self.count, self.origin[:d], self.offset[:d], self.root[:, :d], self.columns)

    def _arranged(self, classes: Names | None, index: np.ndarray) -> Groups:
        """The sums for these classes, of which some may be empty, with the columns in this order."""
        places = {label: place for place, label in enumerate(self._labels)}
        return _arrange(self, np.array([places.get(label, -1) for label in classes] if classes else [0]), index)

    def __repr__(self) -> str:
        extra = f", width_y={self.width_y}" * bool(self.width_y) + f", classes={self.classes}" * bool(self.classes)
        return f"Moments(count={brief(self.count)}, root={brief(self.root)}, columns={self.columns}{extra})"


def summarize(rows: Rows, *, quickly: bool = False) -> Moments:
    """The moments of checked rows, a block at a time where they are on the host. See `group_quickly`."""
    d = rows.width + rows.width_y
    require_memory(d * d, f"The moments of {d} columns", "Fit the rows themselves")
    groups = (group_quickly if quickly else group_in_blocks if rows.on_host else group)(rows)
    return _assemble(groups, rows.columns, rows.columns_y, rows.width_y, rows.classes)


def _assemble(
    groups: Groups, columns: Names | None, columns_y: Names | None, width_y: int, classes: Names | None
) -> Moments:
    moments = _total(groups, classes is not None)
    return moments.replace(columns=columns, columns_y=columns_y, width_y=width_y, classes=classes)


@kernel("labelled")
def _total(groups: Groups, labelled: bool) -> Moments:
    def square(root: Array) -> Array:
        return jnp.pad(root, ((0, root.shape[1] - len(root)), (0, 0)))

    if not labelled:
        return Moments(groups.count[0], groups.origin[0], groups.offset[0], square(groups.root))
    middle, steps = groups.overall()
    root = compress(jnp.vstack([groups.root, safe_sqrt(groups.count)[:, None] * steps]))
    return Moments(*middle, square(root), by_class=groups.replace(root=square(groups.root)))


@kernel()
def _arrange(moments: Moments, places: Any, index: Any) -> Groups:
    groups = moments.by_class or Groups(moments.count[None], moments.origin[None], moments.offset[None], moments.root)
    count = jnp.where(places < 0, 0, groups.count[places])
    return Groups(count, groups.origin[places][:, index], groups.offset[places][:, index], groups.root[:, index])


def sums_by_class(data: Rows | Moments) -> Groups:
    """Of labelled rows, or of their `Moments`."""
    return group(data) if isinstance(data, Rows) else cast(Groups, data.by_class)
