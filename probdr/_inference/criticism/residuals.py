"""The statistics of a table's residuals under one draw."""

import math
from typing import NamedTuple

import numpy as np

from probdr._inference.criticism.checks import (
    FEWEST_CELLS,
    safe_log,
)
from probdr._linalg.host import orthonormal_columns
from probdr._models.framework.comparison import CONTINUOUS, Residuals, TableComparison

_MOST_PAIRED, _MOST_BENT_COMPONENTS = 300, 4
_CLIP = 3
"""In deviations. Correlations are of residuals drawn in to this, so that a few wild rows cannot make one."""


class Statistics(NamedTuple):
    """Of one table under one draw, for its n rows and m residuals. Once stacked, each has a first axis of draws.

    Attributes:
        variances: (m,), the log mean squared residuals.
        surprises: (n,), each row's distance, as if it were χ² and had been made standard normal.
        noise_levels: (n,), the log mean squared residual of each row's continuous cells.
        correlations: Between each pair of the paired residuals.
        curvatures: (m,), the multiple correlation with the squares and products of z, beyond that with z.
        autocorrelations: (m,), at lag one, beyond what the sorting of the rows explains.
    """

    variances: np.ndarray
    surprises: np.ndarray
    noise_levels: np.ndarray
    correlations: np.ndarray
    curvatures: np.ndarray
    autocorrelations: np.ndarray


class ResidualMeter:
    """Measures the `Residuals` of tables that have the gaps of this one."""

    def __init__(self, data: TableComparison) -> None:
        self.owners = data.owners
        self.seen = seen = ~np.isnan(data.values)[:, data.owners]
        self.is_continuous, m = np.isin(data.kinds[data.owners], CONTINUOUS), seen.shape[1]
        self.paired = np.linspace(0, m - 1, min(m, _MOST_PAIRED)).round().astype(int)
        self.in_columns, self.in_rows = seen.sum(axis=0), (~np.isnan(data.values)).sum(axis=1)
        self.continuous_in_rows = seen[:, self.is_continuous].sum(axis=1)
        self.has_noise_level = self.continuous_in_rows >= 2
        self.neighbors = _if_enough((seen[1:] & seen[:-1]).sum(axis=0))
        self.pairs = _if_enough((own := seen[:, self.paired].astype(np.float32)).T @ own)
        np.fill_diagonal(self.pairs, np.nan)
        trends = _sorting_scores(data.values) * seen
        self.trends = trends / _positive(np.sqrt(np.sum(trends**2, axis=0))) if trends.any() else None

    def __call__(self, residuals: Residuals) -> Statistics:
        cells, counts = residuals.cells, np.maximum(self.in_columns, 1).astype(np.float32)
        variances = safe_log(np.einsum("ij,ij->j", cells, cells) / _if_enough(self.in_columns))
        cells = _standardized(cells, self.seen, counts)
        squares = np.einsum("ij,ij,j->i", cells, cells, self.is_continuous.astype(cells.dtype))
        noise_levels = safe_log(squares[self.has_noise_level] / self.continuous_in_rows[self.has_noise_level])
        cells = _drawn_in(cells, counts)
        paired = cells[:, self.paired]
        level = cells if self.trends is None else cells - self.trends * np.einsum("ij,ij->j", self.trends, cells)
        return Statistics(
            variances,
            _standard_chi_squared(residuals.distance, np.maximum(self.in_rows, 1)),
            noise_levels,
            np.nan_to_num(paired.T @ paired / self.pairs),
            np.sqrt(np.sum((_quadratic_basis(residuals.z).T @ cells) ** 2, axis=0) / _if_enough(self.in_columns)),
            np.einsum("ij,ij->j", level[1:], level[:-1]) / self.neighbors,
        )

    def correlate(self, values: np.ndarray) -> np.ndarray:
        """The correlations of a table's own cells, in the columns that the paired residuals belong to."""
        seen, counts = self.seen[:, self.paired], np.maximum(self.in_columns[self.paired], 1).astype(values.dtype)
        cells = _drawn_in(_standardized(np.nan_to_num(values[:, self.owners[self.paired]]), seen, counts), counts)
        return np.nan_to_num(cells.T @ cells / self.pairs)


def _standardized(cells: np.ndarray, seen: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Centred, and in units of a robust deviation. The gaps stay zero."""
    cells = (cells - cells.sum(axis=0) / counts) * seen
    return cells / _positive(math.sqrt(math.pi / 2) * np.abs(cells).sum(axis=0) / counts)


def _drawn_in(cells: np.ndarray, counts: np.ndarray) -> np.ndarray:
    cells = np.clip(cells, -_CLIP, _CLIP)
    return cells / _positive(np.sqrt(np.einsum("ij,ij->j", cells, cells) / counts))


def _if_enough(counts: np.ndarray) -> np.ndarray:
    return np.where(counts < FEWEST_CELLS, np.nan, counts).astype(np.float32)


def _positive(scales: np.ndarray) -> np.ndarray:
    return np.where(scales > 0, scales, 1)


def _standard_chi_squared(distances: np.ndarray, freedom: np.ndarray) -> np.ndarray:
    """The cube root of a χ² is nearly normal (Wilson and Hilferty, 1931)."""
    variance = 2 / (9 * freedom)
    return ((np.cbrt(distances / freedom) - 1 + variance) / np.sqrt(variance)).astype(np.float32)


def _quadratic_basis(z: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span what the squares and products of the first coordinates add to a plane."""
    z = z[:, :_MOST_BENT_COMPONENTS] - z[:, :_MOST_BENT_COMPONENTS].mean(axis=0)
    z, (first, second) = np.clip(z / _positive(z.std(axis=0)), -_CLIP, _CLIP), np.triu_indices(z.shape[1])
    features = np.column_stack([np.ones(len(z), z.dtype), z, z[:, first] * z[:, second]])
    return orthonormal_columns(features)[:, 1 + z.shape[1] :]


def _sorting_scores(values: np.ndarray) -> np.ndarray:
    """(n, 1): the normal scores of a column by which the rows are sorted, or zeros if there is none.

    Sorting makes neighbours alike whatever the model, as the residuals of every column are correlated with these.
    """
    from scipy import stats

    for column in filter(_is_sorted, values.T):
        ranks = stats.rankdata(column, nan_policy="omit")
        scores = stats.norm.ppf((ranks - 0.5) / np.sum(~np.isnan(ranks)))
        return np.nan_to_num(scores - np.nanmean(scores)).astype(np.float32)[:, None]
    return np.zeros((len(values), 1), np.float32)


def _is_sorted(column: np.ndarray) -> bool:
    """Whether it never turns back, and is not just constant but for a few cells at one end."""
    cells = column[~np.isnan(column)]
    steps, margin = np.diff(cells), len(cells) // 20
    is_monotone = np.all(steps >= 0) or np.all(steps <= 0)
    return bool(len(cells) >= 2 * FEWEST_CELLS and is_monotone and cells[margin] != cells[-1 - margin])
