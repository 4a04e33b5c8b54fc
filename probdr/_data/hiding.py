"""Checked training data with some of its values hidden, in a form that a model reads again."""

from typing import Any

import numpy as np

from probdr._data.distances import Distances
from probdr._data.masked import Masked
from probdr._data.ratings import Ratings
from probdr._data.rows import Rows
from probdr._data.schema import with_values
from probdr._data.views import ViewRows, as_tables


def with_gaps(rows: Rows) -> np.ndarray:
    """The cells of dense rows on the host, with NaN in the gaps, and a second view's after the first's."""
    rows = rows.joined()
    return np.where(True if rows.observed is None else rows.observed, rows.values, np.nan)


def hide_cells(x: Any, rows: Rows, is_hidden: np.ndarray) -> list[Any]:
    """Each view of the dense `rows` that were read from x, without these cells. Every level stays declared."""
    cells = np.where(is_hidden, np.nan, with_gaps(rows))
    if isinstance(rows, ViewRows):
        return [as_tables(cells, rows.context, rows.schemas)]
    if rows.schema is not None:
        return [with_values(x, cells, rows.schema)]
    views = zip(np.hsplit(cells, [rows.width]), [rows.columns, rows.columns_y], strict=True)
    return [
        Masked._assemble(values=np.nan_to_num(own), observed=~np.isnan(own), columns=names)
        for own, names in views
        if own.size
    ]


def known_entries(data: Ratings | Distances) -> np.ndarray:
    """Which of the ratings, or of the pairs in `pdist`'s order, have a value."""
    if isinstance(data, Ratings):
        return np.asarray(data._weights) > 0
    return _weights_of(data)[np.triu_indices(data.shape[0], 1)] > 0


def hide_entries(data: Ratings | Distances, is_hidden: np.ndarray) -> Ratings | Distances:
    """Without these of the ratings, or of the pairs in `pdist`'s order."""
    if isinstance(data, Ratings):
        return data._keeping(~is_hidden)
    is_kept = np.zeros(data.shape, bool)
    is_kept[np.triu_indices(len(is_kept), 1)] = ~is_hidden
    is_kept |= is_kept.T
    return data.replace(values=np.asarray(data.values) * is_kept, weights=_weights_of(data) * is_kept)


def _weights_of(data: Distances) -> np.ndarray:
    return np.ones(data.shape, data.values.dtype) if data.weights is None else np.asarray(data.weights)
