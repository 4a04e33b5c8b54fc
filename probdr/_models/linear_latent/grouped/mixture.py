"""What the posterior of `GroupFactorAnalysis` says about samples: GeneralizedFactorAnalysis's answers, by view."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from probdr._core.pytree import is_traced, static
from probdr._data.rows import Rows
from probdr._data.views import column_spans
from probdr._models.framework.embedding import Embedding
from probdr._models.framework.joint import count_draws
from probdr._models.framework.prediction import Prediction
from probdr._models.framework.table_mixture import TableMixture, View
from probdr._models.linear_latent.generalized.mixture import MAX_DRAWS, MixedMixture, MixedPrediction
from probdr._models.linear_latent.grouped.fit import split


class GroupMixture(TableMixture):
    """The draws of a `GroupFactorAnalysis`."""

    @property
    def _joined(self) -> Any:
        """The mixture for the views side by side. In closed form too, it takes at most `MAX_DRAWS` of the draws."""
        fit = self.reference
        if not fit._is_gaussian:
            return MixedMixture(fit._joined, self.draws, self.method)
        step = math.ceil(count_draws(self.draws) / MAX_DRAWS)
        draws = {name: self.draws[name][:, ::step] for name in ("mean", "loadings", "noise_variance")}
        return TableMixture(fit._simplest, draws, self.method)

    def embed_rows(self, rows: Rows) -> Embedding:
        return self._joined.embed_rows(rows.bare)

    def impute(self, x: Any, y: Any) -> dict[Any, Prediction]:
        fit, predictions = self.reference, {}
        whole = self._joined.impute_rows(fit._read(x, y).bare)
        means, deviations = (fit._split(own, "column", 1) for own in (whole.mean, whole.std))
        for name, span in column_spans(fit._schemas).items():
            own = Prediction(means[name], deviations[name], fit._schemas[name].columns.names)
            parts = {"_whole": whole, "_own": fit._view(name), "_span": (span.start, span.stop)}
            predictions[name] = own if fit._is_gaussian else ViewPrediction(**vars(own), **parts)
        return predictions

    def views(self, x: Any, y: Any) -> list[View]:
        fit = self.reference
        tables, places = ({}, {}) if x is None else (fit._as_views(x), fit._read_views(x)[1].places)
        return [
            View(tables.get(name), fit._schemas[name].columns.names, np.r_[span], name, places.get(name, slice(None)))
            for name, span in column_spans(fit._schemas).items()
        ]

    def pack(self, results: dict[Any, Any], x: Any) -> Any:
        return results if isinstance(x, Mapping) else super().pack(results, x)

    @property
    def labels(self) -> list[Any]:
        return list(self.reference.columns)


class ViewPrediction(MixedPrediction):
    """The predictions of one view's columns."""

    _whole: Any = None
    """The `MixedPrediction` of all the views."""
    _own: Any = None
    """The view's own Fit, which names its columns and levels."""
    _span: tuple[int, int] = static(default=(0, 0))
    """Where its columns start and stop among all."""

    @property
    def _fit(self) -> Any:
        return self._own

    def interval(self, prob: float = 0.9) -> tuple[Array, Array]:
        """The central interval (low, high) of each cell, within its support.

        For a column with levels it follows from their probabilities, and otherwise from 1,200 simulated readings.
        """
        known = vars(self._whole).setdefault("_intervals", {})  # The other views are likely to be asked too.
        ends = known.get(prob) or self._whole.interval(prob)
        if not is_traced(ends):
            known[prob] = ends
        low, high = (split(own, {"own": slice(*self._span)}, 1)["own"] for own in ends)
        return low, high

    def probabilities(self, column: Any) -> Array:
        """The (n, levels) probabilities of a column's levels, in the order of `fit.levels`: 1 for an observed one."""
        return self._whole._chances_of(self._span[0] + self._own._schema.columns.position(column, "probabilities"))
