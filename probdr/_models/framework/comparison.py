"""What a posterior hands to `criticize` and `validate`, which know no concrete model."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

ColumnKind = Literal["real", "positive", "count", "ordered", "unordered"]
"""What a column's likelihood lets its cells be."""
CONTINUOUS = ("real", "positive")


class Residuals(NamedTuple):
    """How n rows depart from what one draw expects of them, at each row's likeliest z.

    They need follow no known distribution, as they are only ever compared with those of replicates.

    Attributes:
        cells: (n, m), about 1 in size if the model holds, and zero in the gaps. A column may own several of the m.
        distance: (n,), the row's surprise, which for a Gaussian is the squared Mahalanobis distance.
        z: (n, k).
    """

    cells: Any
    distance: Any
    z: Any


class TableComparison(NamedTuple):
    """A table beside its replicates.

    Attributes:
        values: (n, d), with NaN in the gaps.
        columns: The d names.
        kinds: (d,), each column's `ColumnKind`.
        owners: (m,), the column of each residual.
        rows: The n row names, or `None`.
        draws: For each draw, twice running: a replicate of the values, the table's `Residuals`, and the replicate's.
        has_shapes: Whether the distribution of each column on its own is something that the model could get right.
    """

    values: np.ndarray
    columns: Sequence[Any]
    kinds: np.ndarray
    owners: np.ndarray
    rows: Any
    draws: Iterator[tuple[Any, Residuals, Residuals]]
    has_shapes: bool = True


class EntryComparison(NamedTuple):
    """m ratings or distances beside their replicates.

    Attributes:
        values: (m,).
        places: (m, 2), the row and the column of each.
        rows, columns: Their names. `columns` is `None` where both places are among the rows, as a distance's are.
        draws: For each draw: a replicate of the values, their standardised residuals, and the replicate's.
    """

    values: np.ndarray
    places: np.ndarray
    rows: Sequence[Any]
    columns: Sequence[Any] | None
    draws: Iterator[tuple[Any, Any, Any]]


class HeldOut(NamedTuple):
    """For each hidden value: its prediction, whether its interval or set holds it, and its log predictive density."""

    mean: np.ndarray
    is_covered: np.ndarray
    log_score: np.ndarray
