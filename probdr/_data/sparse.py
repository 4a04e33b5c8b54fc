"""The stored entries of a SciPy sparse table."""

import math
from typing import Any, NamedTuple

import numpy as np

from probdr._data.tables import read_floats


class Entries(NamedTuple):
    """Checked entries, on the host. Repeats of a cell add up."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    def in_chunks(self, size: int) -> tuple[tuple[Any, Any, Any], int]:
        """Rows, columns and values as (chunk, size) arrays filled out with zeros, and the chunks in use.

        The chunks are a power of two in number, so that tables with similar counts share a compiled program.
        """
        n_chunks = max(1, math.ceil(len(self.values) / size))
        spare = (size << (n_chunks - 1).bit_length()) - len(self.values)
        rows, columns, values = (np.pad(part, (0, spare)).reshape(-1, size) for part in self[:3])
        return (rows, columns, values), n_chunks


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocoo")


def read_entries(x: Any) -> Entries:
    """Check a 2-D SciPy sparse array or matrix, of any format."""
    if x.ndim != 2 or 0 in x.shape or max(x.shape) >= 2**31:
        raise ValueError(f"x must be 2-D, with from 1 to 2**31 - 1 rows and columns, but has shape {x.shape}.")
    table = (x.tocsr() if x.dtype == bool else x).tocoo()  # Repeats of True stay True.
    values, _ = read_floats(table.data, "x")
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        row, column, value = table.row[bad[0]], table.col[bad[0]], table.data[bad[0]]
        raise ValueError(f"x is {value} in row {row}, column {column}. Make it finite in {values.dtype}.")
    return Entries(table.row.astype(np.int32, copy=False), table.col.astype(np.int32, copy=False), values, x.shape)
