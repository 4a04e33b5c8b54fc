"""The `Spectrum` and the centred products of SciPy sparse rows, in memory proportional to the stored entries."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from probdr._core.kernel import float_dtype, kernel
from probdr._core.limits import require_memory
from probdr._core.pytree import is_traced
from probdr._data.names import column_order
from probdr._data.rows import Rows, read_weights
from probdr._data.screening import varies_by_rounding
from probdr._data.sparse import read_compressed_rows
from probdr._data.training import check_rows
from probdr._linalg import lapack
from probdr._linalg.centred_sparse import CentredSparse, gram_eigenpairs, is_searched, row_chunks
from probdr._linalg.eigen import survives_squaring, with_positive_peaks
from probdr._linalg.subspace import Eigenpairs, block_size
from probdr._models.linear.spectrum import Spectrum
from probdr._models.linear.units import Units


class _Columns(NamedTuple):
    """The means and standard deviations of a sparse table's columns. Each field is (d,).

    Attributes:
        origin: One entry of a column that is stored in every row of positive weight, and otherwise zero. It is
            subtracted from the entries themselves, which keeps a large mean out of the products.
        offset: The mean less the origin.
        deviation: The standard deviation, with divisor n − 1. It is zero if the column varies only by rounding.
    """

    origin: np.ndarray
    offset: np.ndarray
    deviation: np.ndarray


def decompose_sparse(x: Any, weights: Any, k: int, standardize: bool, *, small_remainder: bool) -> Spectrum:
    """As `decompose`, for a SciPy sparse table whose absent cells are zeros.

    The products are in the working precision, and are redone in float64 if rounding in them could hide a result.
    """
    table, weights = _read(x, weights, k)
    n_rows, columns = weights.sum(), _measure(table, weights)
    scale = np.where(columns.deviation > 0, columns.deviation, 1) if standardize else np.ones(table.shape[1])
    unit = np.sqrt(np.mean((columns.deviation / scale) ** 2)) or 1.0
    factors = (columns.deviation > 0) / (scale * unit)
    total = (n_rows - 1) * np.sum((columns.deviation * factors) ** 2)
    hidden = n_rows * np.sum((columns.offset * factors) ** 2)  # The scatter that centring takes out of the products.

    def search(dtype: Any) -> Eigenpairs:
        a = _centred(table, weights, columns, factors, dtype)
        pairs: Any = gram_eigenpairs(a, k)
        return pairs if table.shape[0] >= table.shape[1] else pairs._replace(vectors=a.times(pairs.vectors))

    def is_sound(values: Any) -> bool:
        remainder_holds = not small_remainder or survives_squaring(total - values.sum(), total + hidden)
        return bool(survives_squaring(values[-1], values[0] + hidden) and remainder_holds)

    is_double = float_dtype() == np.float64 or not is_searched(min(table.shape), table.nnz, k)
    pairs = search(np.float64 if is_double else np.float32)
    if not (is_double or is_sound(pairs.values)):
        pairs = search(np.float64)
    rounding = 64 * np.finfo(float).eps * (total + hidden)
    values = np.where(pairs.values > rounding, np.asarray(pairs.values, float), 0)
    remainder = total - values.sum() if total - values.sum() > k * rounding else 0.0
    with np.errstate(over="ignore"):
        units = Units._make([columns.origin + columns.offset, scale, unit])
        parts: Any = values, pairs.vectors, remainder, n_rows, units
        parts = jax.tree.map(lambda part: np.asarray(part, float_dtype()), parts)
    return _finish(Spectrum._make([*parts, pairs.n_iter, pairs.status]))


def centred_products(x: Any, fit: Any, matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """For sparse rows r = (x − `fit.mean`) / `fit.scale`: r times a (d, k) matrix, and each ‖r‖². Both are float64."""
    fit._require_single()
    if is_traced(fit):
        raise TypeError("Sparse rows are multiplied on the host, so the fit cannot be traced. Pass x.toarray().")
    table = read_compressed_rows(x)
    mean, scale, matrix = (np.asarray(own, float) for own in (fit.mean, fit.scale, matrix))
    column_order(None, len(mean), None, table.shape[1])
    matrix = np.ascontiguousarray(matrix)
    parts = [_products_of_chunk(table[rows], mean, scale, matrix) for rows in row_chunks(table)]
    return np.vstack([products for products, _ in parts]), np.concatenate([squares for _, squares in parts])


def _products_of_chunk(
    chunk: Any, mean: np.ndarray, scale: np.ndarray, matrix: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`centred_products` of some rows.

    Columns that are mostly stored are made dense and centred directly. Only they can have a mean that is large beside
    their spread, and expanding (x − mean)² would then cancel every digit.
    """
    is_dense = 2 * np.bincount(chunk.indices, minlength=len(mean)) > chunk.shape[0]
    dense = (chunk[:, np.flatnonzero(is_dense)].toarray() - mean[is_dense]) / scale[is_dense]
    factors = ~is_dense / scale
    entries, shift = chunk.data * factors[chunk.indices], mean * factors
    products = _with_entries(chunk, entries) @ matrix - shift @ matrix + dense @ matrix[is_dense]
    squares = _with_entries(chunk, entries * (entries - 2 * shift[chunk.indices])).sum(axis=1) + shift @ shift
    return products, squares + np.sum(dense**2, axis=1)


def _read(x: Any, weights: Any, k: int) -> tuple[Any, np.ndarray]:
    """The checked table in CSR form, and the weights of its rows in float64."""
    if is_traced(weights):
        raise TypeError("Sparse rows are fitted on the host, so their weights cannot be traced. Pass x.toarray().")
    table = read_compressed_rows(x)
    (n, d), side = table.shape, min(table.shape)
    weights = np.ones(n) if weights is None else np.asarray(read_weights(weights, n), float)
    check_rows(Rows(table, weights=weights), k)
    n_floats = d * k + side * (32 * block_size(k) if is_searched(side, table.nnz, k) else 6 * side)
    require_memory(n_floats, f"{k} components of {n} × {d} sparse rows", "Ask for fewer components")
    return table, weights


def _measure(table: Any, weights: np.ndarray) -> _Columns:
    """The weighted mean and standard deviation of each column, in float64."""
    d, n_rows, is_counted = table.shape[1], weights.sum(), weights > 0
    chunks, first = row_chunks(table), table[[int(weights.argmax())]].toarray()[0]
    n_stored = np.zeros(d)
    for rows in chunks:
        chunk = table[rows]
        n_stored += np.bincount(chunk.indices, is_counted[rows].repeat(np.diff(chunk.indptr)), minlength=d)
    is_full = n_stored == is_counted.sum()
    origin, sums, squares = np.where(is_full, first, 0).astype(float), np.zeros(d), np.zeros(d)
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in chunks:
            chunk = table[rows]
            steps = chunk.data - origin[chunk.indices]
            sums += weights[rows] @ _with_entries(chunk, steps)
            squares += weights[rows] @ _with_entries(chunk, steps**2)
        deviation = np.sqrt(np.maximum(squares - sums**2 / n_rows, 0) / (n_rows - 1))
    if not np.isfinite(deviation).all():
        raise ValueError(f"The variance of column {np.isfinite(deviation).argmin()} of x overflows. Rescale x.")
    is_constant = varies_by_rounding(origin, deviation) | (deviation**2 * n_rows <= 1e-13 * squares)
    return _Columns(origin, sums / n_rows, np.where(is_constant, 0, deviation))


def _centred(table: Any, weights: np.ndarray, columns: _Columns, factors: np.ndarray, dtype: Any) -> CentredSparse:
    """The centred table in working units, with rows times the roots of their weights. A wide one is transposed."""
    roots, is_wide, chunks = np.sqrt(weights), table.shape[0] < table.shape[1], []
    tall = table.T.tocsr() if is_wide else table
    for run in row_chunks(tall):
        chunk = tall[run]
        along = np.repeat(np.arange(run.start, run.stop), np.diff(chunk.indptr))
        i, j = (chunk.indices, along) if is_wide else (along, chunk.indices)
        entries = (chunk.data - columns.origin[j]) * factors[j] * roots[i]
        chunk.data = entries.astype(dtype)
        chunk.indices = tall.indices[tall.indptr[run.start] : tall.indptr[run.stop]]  # A view, where slicing copied.
        chunks.append(chunk)
    means = columns.offset * factors
    return CentredSparse(chunks, *((means, roots) if is_wide else (roots, means)))


def _with_entries(table: Any, entries: np.ndarray) -> Any:
    return type(table)((entries, table.indices, table.indptr), table.shape)


@kernel()
def _finish(spectrum: Spectrum) -> Spectrum:
    """Normalise and sign the axes, and check that the variances fit the working precision."""
    axes: Array = with_positive_peaks(lapack.qr(spectrum.axes)[0])
    return spectrum._replace(axes=axes, status=spectrum.units.status(spectrum.status))
