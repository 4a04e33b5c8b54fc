"""Checked rows: for fitting, with their weights, and for a fit to work on."""

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.kernel import float_dtype
from probdr._core.pytree import Struct
from probdr._core.status import DataWarning, warn
from probdr._data.masked import Masked
from probdr._data.names import Names, column_order, name_columns
from probdr._data.tables import Floats, is_inspectable, read_floats, refuse_cells

LEAST_COUNT = 1.999
"""A fit needs two rows' worth of weight, give or take rounding."""

_BLOCK_ENTRIES = 2**21


class Rows(Struct):
    """(n, d) values, with `observed` only where there may be gaps, and `weights` only where given."""

    values: Floats
    observed: Floats | None = None
    weights: Floats | None = None
    columns: Names | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def width(self) -> int:
        return self.shape[1]

    @property
    def finite(self) -> Array:
        """(n,): which rows are valid. Only rows that the host could not check can fail this."""
        return jnp.isfinite(self.values).all(axis=1)

    def blocks(self) -> Iterator["Rows"]:
        """Complete rows in blocks of one shape, so that a large table never goes to the device whole.

        The last block overlaps the one before it, and gives the repeated rows no weight.
        """
        n, d = self.shape
        size = math.ceil(n / math.ceil(n / max(_BLOCK_ENTRIES // d, 4 * d)))
        for first_new in range(0, n, size):
            start = min(first_new, n - size)
            weights = (np.arange(start, start + size) >= first_new).astype(float_dtype())
            if self.weights is not None:
                weights = weights * self.weights[start : start + size]
            yield Rows(self.values[start : start + size], weights=weights)


def read_rows(x: Any, *, gaps: bool, weights: Any = None, training: bool = True, argument: str = "x") -> Rows:
    """Check a table. `gaps` says whether the caller can handle missing cells."""
    if isinstance(x, Struct) and not isinstance(x, Masked):
        raise TypeError(f"{argument} must hold the rows themselves here, not {type(x).__name__}.")
    if isinstance(x, Masked):
        rows = Rows(x.values.astype(float_dtype(), copy=False), x.observed, columns=x.columns)
    else:
        values, columns = read_floats(x, argument, training=training)
        rows = Rows(values, columns=columns)
    _check_shape(rows.shape, argument)
    rows = _find_gaps(rows, gaps, argument)
    return rows if weights is None else rows.replace(weights=_read_weights(weights, rows.shape[0]))


def read_new_rows(x: Any, columns: Names | None, width: int, *, gaps: bool, argument: str = "x") -> Rows:
    """Check a table against the columns of a fit, and put its own in that order."""
    rows = read_rows(x, gaps=gaps, training=False, argument=argument)
    order = column_order(columns, width, rows.columns, rows.shape[1])
    if order is None:
        return rows
    return Rows(rows.values[:, order], None if rows.observed is None else rows.observed[:, order], None, columns)


def read_coordinates(z: Any, k: int) -> Floats:
    """Check (n, k) coordinates."""
    values, columns = read_floats(z, "z")
    _check_shape(values.shape, "z")
    if values.shape[1] != k:
        raise ValueError(f"z must have one column for each of the {k} components, not {values.shape[1]}.")
    if is_inspectable(values):
        refuse_cells(~np.isfinite(np.asarray(values)), columns, "z is not finite", "Drop the row")
    return values


def require_rows(data: Any, job: str) -> Rows:
    """Refuse a summary where the rows themselves are needed."""
    if not isinstance(data, Rows):
        raise TypeError(f"{job} needs the rows themselves, not {type(data).__name__}.")
    return data


def check_trainable(rows: Rows) -> None:
    """Refuse rows that cannot give every column a mean, and the table a variance."""
    if rows.shape[0] < 2:
        raise ValueError("x has only one row; a fit needs at least two.")
    if not (is_inspectable(rows.weights) and is_inspectable(rows.observed)):
        return
    weights = np.ones(rows.shape[0]) if rows.weights is None else np.asarray(rows.weights)
    if weights.sum() < LEAST_COUNT:
        raise ValueError(
            f"weights count repeats of a row, so they must add up to at least 2, not {weights.sum():.4g}. "
            "Scale relative weights to add up to the number of rows."
        )
    if rows.observed is not None:
        observed = np.asarray(rows.observed) & (weights > 0)[:, None]
        if (empty := np.flatnonzero(~observed.any(axis=0))).size:
            raise ValueError(f"x has no observed cell in {name_columns(rows.columns, empty)}. Drop it.")
        if weights[observed.any(axis=1)].sum() < LEAST_COUNT:
            raise ValueError("x has only one row that is not empty; a fit needs at least two.")
        if (lone := np.flatnonzero(np.count_nonzero(observed, axis=0) == 1)).size:
            culprits = name_columns(rows.columns, lone)
            warn(f"x has only one observed cell in {culprits}, which says nothing of a spread. Drop it.", DataWarning)


def _check_shape(shape: tuple[int, ...], argument: str) -> None:
    if shape[:1] == (0,):
        raise ValueError(f"{argument} has no rows.")
    if len(shape) != 2:
        hint = "Map over a stack of tables with jax.vmap" if len(shape) > 2 else f"One row is {argument}[None, :]"
        raise ValueError(f"{argument} must be 2-D, (n_rows, n_columns), but has shape {shape}. {hint}.")
    if shape[1] == 0:
        raise ValueError(f"{argument} has no columns.")


def _find_gaps(rows: Rows, allowed: bool, argument: str) -> Rows:
    if not (is_inspectable(rows.values) and is_inspectable(rows.observed)):
        if allowed or rows.observed is None:
            return rows
        return rows.replace(values=jnp.where(rows.observed, rows.values, jnp.nan), observed=None)
    values = np.asarray(rows.values)
    observed = np.isfinite(values) if rows.observed is None else np.isfinite(values) & np.asarray(rows.observed)
    if observed.all():
        return rows.replace(observed=None)
    refuse_cells(np.isinf(values), rows.columns, f"{argument} is infinite", "Make it finite, or drop the row")
    if not allowed:
        remedy = "Only PPCA takes missing cells: use it, or fill them in"
        refuse_cells(~observed, rows.columns, f"{argument} is missing (NaN)", remedy)
    return rows.replace(values=np.where(observed, values, 0), observed=observed)


def _read_weights(weights: Any, n: int) -> Floats:
    values, _ = read_floats(weights, "weights")
    if values.shape != (n,):
        raise ValueError(f"weights must have one entry for each row, shape ({n},), not {values.shape}.")
    if is_inspectable(values):
        host = np.asarray(values)
        if (bad := np.flatnonzero(~np.isfinite(host) | (host < 0))).size:
            raise ValueError(f"weights must be finite and not negative, but row {bad[0]} has {host[bad[0]]}.")
    return values
