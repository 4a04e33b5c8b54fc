"""The checks of a table's residuals."""

import math
from typing import Any, NamedTuple

import numpy as np

from probdr._data.indexes import list_labels
from probdr._inference.criticism.checks import (
    FEWEST_CELLS,
    Check,
    find_outliers,
    in_worst,
    judge,
    judge_noise_levels,
    naming,
    pick,
    safe_log,
    worst_first,
)
from probdr._inference.criticism.shapes import ShapeMeter, check_shapes
from probdr._linalg.host import orthonormal_columns, top_eigenpair
from probdr._models.framework.comparison import CONTINUOUS, Residuals, TableComparison

_LEAST_VARIANCE_RATIO, _LEAST_DISPERSION_RATIO = 1.5, 1.3
_LEAST_CORRELATION, _LEAST_CURVATURE = 0.2, 0.25
_LEAST_EIGENVALUE, _LEAST_EIGENVALUE_PER_COLUMN = 0.4, 0.01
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
        autocorrelations: (m,), at lag one.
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
        self.seen = seen = ~np.isnan(data.values)[:, data.owners]
        self.is_continuous, m = np.isin(data.kinds[data.owners], CONTINUOUS), seen.shape[1]
        self.paired = np.linspace(0, m - 1, min(m, _MOST_PAIRED)).round().astype(int)
        self.in_columns, self.in_rows = seen.sum(axis=0), (~np.isnan(data.values)).sum(axis=1)
        self.continuous_in_rows = seen[:, self.is_continuous].sum(axis=1)
        self.has_noise_level = self.continuous_in_rows >= 2
        self.neighbors = _if_enough((seen[1:] & seen[:-1]).sum(axis=0))
        self.pairs = _if_enough((own := seen[:, self.paired].astype(np.float32)).T @ own)
        np.fill_diagonal(self.pairs, np.nan)

    def __call__(self, residuals: Residuals) -> Statistics:
        cells, counts = residuals.cells, np.maximum(self.in_columns, 1).astype(np.float32)
        variances = safe_log(np.einsum("ij,ij->j", cells, cells) / _if_enough(self.in_columns))
        cells = (cells - cells.sum(axis=0) / counts) * self.seen
        cells /= _positive(math.sqrt(math.pi / 2) * np.abs(cells).sum(axis=0) / counts)  # A robust deviation.
        squares = np.einsum("ij,ij,j->i", cells, cells, self.is_continuous.astype(cells.dtype))
        noise_levels = safe_log(squares[self.has_noise_level] / self.continuous_in_rows[self.has_noise_level])
        cells = np.clip(cells, -_CLIP, _CLIP)
        cells /= _positive(np.sqrt(np.einsum("ij,ij->j", cells, cells) / counts))
        paired = cells[:, self.paired]
        return Statistics(
            variances,
            _standard_chi_squared(residuals.distance, np.maximum(self.in_rows, 1)),
            noise_levels,
            np.nan_to_num(paired.T @ paired / self.pairs),
            np.sqrt(np.sum((_quadratic_basis(residuals.z).T @ cells) ** 2, axis=0) / _if_enough(self.in_columns)),
            np.einsum("ij,ij->j", cells[1:], cells[:-1]) / self.neighbors,
        )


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


def check_table(data: TableComparison) -> list[Check]:
    """Every check that applies to these kinds of column."""
    meter, shape_meter = ResidualMeter(data), ShapeMeter(data.values) if data.has_shapes else None
    pairs, shapes, squares = [], [], np.zeros(1, np.float32)
    for replicate, *both in data.draws:
        pairs.append(tuple(map(meter, both)))
        shapes += [shape_meter(replicate)] if shape_meter else []
        squares = squares + np.hstack([both[0].cells, both[0].z]) ** 2
    ours, theirs = (Statistics(*map(np.stack, zip(*own, strict=True))) for own in zip(*pairs, strict=True))
    table = _Checker(data, meter, ours, theirs)
    checks = table.variances("dispersion", data.kinds == "count", _LEAST_DISPERSION_RATIO)
    if shape_meter:
        checks += check_shapes(shape_meter(data.values), shapes, data.kinds, data.columns, table.named_by(checks))
    checks += table.outliers(squares, table.named_by(checks))
    checks += table.variances("noise_by_column", np.isin(data.kinds, CONTINUOUS), _LEAST_VARIANCE_RATIO)
    return [*checks, *table.noise_by_row(), *table.correlation(), table.curvature(), *table.serial()]


class _Checker(NamedTuple):
    """Turns the stacked statistics of a table and of its replicates into checks."""

    data: TableComparison
    meter: ResidualMeter
    ours: Statistics
    theirs: Statistics

    @property
    def labels(self) -> list[Any]:
        """The column of each residual."""
        return [self.data.columns[j] for j in self.data.owners.tolist()]

    def columns_at(self, residuals: np.ndarray) -> list[Any]:
        return pick(self.data.columns, self.data.owners[residuals])

    def rows_at(self, places: np.ndarray) -> list[Any]:
        return pick(list_labels(self.data.rows, len(self.data.values)), places)

    def named_by(self, checks: list[Check]) -> np.ndarray:
        """(d,): the columns that these checks found at fault."""
        named = {label for own in checks for label in own.columns}
        return np.array([label in named for label in self.data.columns])

    def variances(self, name: str, applies: np.ndarray, least_ratio: float) -> list[Check]:
        if not applies.any():
            return []
        verdict = judge(self.ours.variances, self.theirs.variances, math.log(least_ratio))
        verdict = verdict.excusing(~applies[self.data.owners])
        columns, j = self.columns_at(verdict.culprits), verdict.worst
        ratio = math.exp(verdict.observed[j] - verdict.expected[j])
        fault = (
            f"The noise in {naming('column', columns)} is not of the size that the model gives it: "
            f"{in_worst(columns, self.labels[j])}its variance is {ratio:.2g} times that in replicates."
        )
        return [Check(name, self.labels, verdict.sizes, verdict.is_flagged, columns, [], fault)]

    def outliers(self, squares: np.ndarray, is_explained: np.ndarray) -> list[Check]:
        """The squares of z come after the residuals', so a row that is only far along a component counts too."""
        m, k = len(self.data.owners), squares.shape[1] - len(self.data.owners)
        wild, verdict = find_outliers(self.ours.surprises.mean(axis=0), self.theirs.surprises, squares)
        if wild.size:  # The tail of a skewed column leaks into the others through z.
            leading = np.argmax(squares[wild, :m], axis=1)
            verdict = verdict.excusing(np.full(m + k, is_explained[self.data.owners[leading]].all()))
        rows, columns = self.rows_at(wild), self.columns_at(verdict.culprits[verdict.culprits < m])
        labels = [*self.labels, *(f"component {j}" for j in range(k))]
        fault = (
            f"No replicate has a row as far from the model as {naming('row', rows)}, which make up "
            f"{verdict.observed[verdict.worst]:.0%} of the {'noise' if verdict.worst < m else 'variance'} in "
            f"{labels[verdict.worst]!r}."
        )
        return [Check("outliers", labels, verdict.sizes, verdict.is_flagged, columns, rows, fault)]

    def noise_by_row(self) -> list[Check]:
        if self.meter.has_noise_level.sum() < FEWEST_CELLS:
            return []
        noisiest, verdict = judge_noise_levels(self.ours.noise_levels, self.theirs.noise_levels)
        rows = self.rows_at(np.flatnonzero(self.meter.has_noise_level)[noisiest])
        fault = f"The size of the noise differs from row to row. It is largest in {naming('row', rows)}."
        return [Check("noise_by_row", ["all rows"], verdict.sizes, verdict.is_flagged, [], rows, fault)]

    def correlation(self) -> list[Check]:
        """Of each pair, and by the top eigenvalue, which a weak component that many columns share raises."""
        paired, ours, theirs = self.meter.paired, self.ours.correlations, self.theirs.correlations
        if len(paired) < 2:
            return []
        (first, second), expected = np.triu_indices(len(paired), 1), theirs.mean(axis=0)
        pairs = judge(ours[:, first, second], theirs[:, first, second], _LEAST_CORRELATION)
        value, vector = top_eigenpair(ours.mean(axis=0) - expected)
        by_chance = [[top_eigenpair(own - expected)[0]] for own in theirs]
        whole = judge(value, by_chance, _LEAST_EIGENVALUE + _LEAST_EIGENVALUE_PER_COLUMN * len(paired), side=1)
        sharing = worst_first(vector**2, whole.is_flagged & (vector**2 >= np.mean(vector**2)))
        columns = self.columns_at(paired[np.append(np.column_stack([first, second])[pairs.culprits], sharing)])
        labels, shown = self.labels, np.append(pairs.worst, np.argsort(-pairs.sizes)[:_MOST_PAIRED])
        shown = np.array(list(dict.fromkeys(shown.tolist())))
        names = [(labels[paired[first[i]]], labels[paired[second[i]]]) for i in shown]
        fault = (
            f"The residuals of {naming('column', columns)} are still correlated: those of {names[0][0]!r} and "
            f"{names[0][1]!r} by {pairs.observed[shown[0]]:.2f}, against {pairs.expected[shown[0]]:.2f} in replicates."
        )
        sizes, is_flagged = (
            np.append(pairs.sizes[shown], whole.sizes),
            np.append(pairs.is_flagged[shown], whole.is_flagged),
        )
        return [
            Check(
                "correlation", [*(f"{a} & {b}" for a, b in names), "all columns"], sizes, is_flagged, columns, [], fault
            )
        ]

    def curvature(self) -> Check:
        verdict = judge(self.ours.curvatures, self.theirs.curvatures, _LEAST_CURVATURE, side=1)
        columns, j = self.columns_at(verdict.culprits), verdict.worst
        fault = (
            f"The model is off by a curve in {naming('column', columns)}: the squares and products of z explain "
            f"{verdict.observed[j] ** 2:.0%} of the residuals of {self.labels[j]!r}."
        )
        return Check("curvature", self.labels, verdict.sizes, verdict.is_flagged, columns, [], fault)

    def serial(self) -> list[Check]:
        """Sorting by one of the table's own columns makes neighbours alike, whatever the model."""
        if any(map(_is_sorted, self.data.values.T)):
            return []
        verdict = judge(self.ours.autocorrelations, self.theirs.autocorrelations, _LEAST_CORRELATION)
        columns, j = self.columns_at(verdict.culprits), verdict.worst
        fault = (
            f"The rows are not independent. The residuals of {naming('column', columns)} follow those of the row "
            f"before: {in_worst(columns, self.labels[j])}the correlation is {verdict.observed[j]:.2f}."
        )
        return [Check("serial", self.labels, verdict.sizes, verdict.is_flagged, columns, [], fault)]


def _is_sorted(column: np.ndarray) -> bool:
    """Whether it never turns back, and is not just constant but for a few cells at one end."""
    cells = column[~np.isnan(column)]
    steps, margin = np.diff(cells), len(cells) // 20
    is_monotone = np.all(steps >= 0) or np.all(steps <= 0)
    return bool(len(cells) >= 2 * FEWEST_CELLS and is_monotone and cells[margin] != cells[-1 - margin])
