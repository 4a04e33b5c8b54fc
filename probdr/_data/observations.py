"""Training data as a list of what the likelihood takes to be independent."""

from typing import Any

import numpy as np

from probdr._core.pytree import Struct
from probdr._data.ratings import Ratings
from probdr._data.rows import Rows


class Observations(Struct):
    """m rows, ratings or distances. Whatever is wholly missing is left out.

    Attributes:
        values: (m, d) rows, with a second view's columns after the first's, or (m,).
        weights: Of each value, and zero in a gap; or `None`.
        places: (m, 1) numbers of the rows, or (m, 2) positions of a user and an item, or of two points.
    """

    values: Any
    weights: Any
    places: Any

    @classmethod
    def of_rows(cls, rows: Rows) -> "Observations":
        rows = rows.joined()
        kept = np.flatnonzero(rows.is_seen).astype(np.int32)
        observed = None if rows.observed is None else np.asarray(rows.observed)[kept]
        return cls(np.asarray(rows.values)[kept], observed, kept[:, None])

    @classmethod
    def of_ratings(cls, ratings: Ratings) -> "Observations":
        kept = np.flatnonzero(ratings._weights)
        return cls(np.asarray(ratings.values)[kept], None, np.column_stack([ratings.rows, ratings.columns])[kept])

    @classmethod
    def of_pairs(cls, distances: Any, weights: Any) -> "Observations":
        """From (n, n) tables."""
        pairs = np.nonzero(np.triu(weights, 1))
        return cls(np.asarray(distances)[pairs], np.asarray(weights)[pairs], np.column_stack(pairs).astype(np.int32))
