"""The stored entries of a SciPy sparse table."""

import math
from typing import Any, NamedTuple

import numpy as np

from probdr._data.tables import read_column, read_floats


class Entries(NamedTuple):
    """Checked entries, on the host. Repeats of a cell add up."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    def in_chunks(self, size: int, capacity: int) -> tuple[tuple[Any, Any, Any], int]:
        """Rows, columns and values as (chunk, size) arrays filled out with zeros, and the chunks in use.

        They have room for `capacity` entries, and are a power of two in number, so that like tables share a program.
        """
        n_chunks = max(1, math.ceil(len(self.values) / size))
        spare = (size << (max(1, math.ceil(capacity / size)) - 1).bit_length()) - len(self.values)
        rows, columns, values = (np.pad(part, (0, spare)).reshape(-1, size) for part in self[:3])
        return (rows, columns, values), n_chunks


def is_sparse(x: Any) -> bool:
    return hasattr(type(x), "tocoo")


def stored_entries(x: Any, *, canonical: bool = False, training: bool = False) -> Entries:
    """The entries of a 2-D SciPy sparse table of any format. `canonical` sorts them, adds repeats and drops zeros."""
    if x.ndim != 2 or 0 in x.shape or max(x.shape) >= 2**31:
        raise ValueError(f"x must be 2-D, with from 1 to 2**31 - 1 rows and columns, but has shape {x.shape}.")
    table = (x.tocsr() if x.dtype == bool else x).tocoo()  # Repeats of True stay True.
    values = read_column(table.data, "x") if training else read_floats(table.data, "x")[0]
    if canonical:
        table = type(table)((values, (table.row, table.col)), shape=x.shape).tocsr()
        table.eliminate_zeros()
        table = table.tocoo()
        values = table.data
    return Entries(table.row.astype(np.int32, copy=False), table.col.astype(np.int32, copy=False), values, x.shape)


def read_entries(x: Any) -> Entries:
    """Check a sparse table of features."""
    rows, columns, values, _ = entries = stored_entries(x)
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        place = f"row {rows[bad[0]]}, column {columns[bad[0]]}"
        raise ValueError(f"x is {values[bad[0]]} in {place}. Make it finite in {values.dtype}.")
    return entries
