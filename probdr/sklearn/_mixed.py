"""The estimators of a table whose columns are of any kind."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from probdr._data.annotated import Table
from probdr._data.names import Names, column_labels, listing
from probdr._models.linear_latent import generalized, grouped
from probdr.sklearn._adapter import Invertible, Iterative, Scored, Weighted, field, on_host, result


class GeneralizedFactorAnalysis(
    Weighted, Iterative, Invertible, Scored, model=generalized.GeneralizedFactorAnalysis, levels=None
):
    """`probdr.GeneralizedFactorAnalysis`. It takes a DataFrame of numbers, booleans, text and categories, with gaps.

    `levels` is `probdr.Table`'s. Give it, or use categorical columns, if a fold's training rows may lack a level.
    """

    _takes_gaps: ClassVar = True
    _takes_sparse: ClassVar = True
    levels: Any

    components_ = result("(k, m), the transpose of `fit_.loadings`.", lambda fit: fit.loadings.T)
    mean_ = field("mean")
    noise_variance_ = field("noise_variance")
    explained_variance_ratio_ = field("explained_variance_ratio")

    @property
    def likelihoods_(self) -> dict[Any, str]:
        """`fit_.likelihoods`, in the order of the columns."""
        check_is_fitted(self)
        return self.fit_.likelihoods

    def _as_input(self, x: Any, *, training: bool) -> Any:
        # The settings may name columns by labels that are not text.
        if hasattr(x, "iloc") and hasattr(self, "_labels"):
            x = x.set_axis(self._labels, axis=1)
        return Table(x, levels=self.levels) if training else x


class GroupFactorAnalysis(Weighted, Iterative, Scored, model=grouped.GroupFactorAnalysis, views=None):
    """`probdr.GroupFactorAnalysis`, of one table whose columns are grouped into the views.

    `views` maps each view's name to its columns, by label in a DataFrame and otherwise by position, or it lists the
    view of each column in turn. `None` is one view, "x". `n_components=None` is a bound of 10.
    """

    _takes_gaps: ClassVar = True
    _usual_size: ClassVar = 10
    views: Any

    explained_variance_ratio_ = field("explained_variance_ratio")
    n_active_ = field("n_active")

    @property
    def components_(self) -> np.ndarray:
        """(k, m): the transposed loadings, in the order of the table's columns."""
        return self._run(lambda fit: fit._value("loadings").T)[:, np.argsort(self._owners, kind="stable")]

    @property
    def mean_(self) -> np.ndarray:
        """(m,), in that order too."""
        return self._run(lambda fit: fit._value("mean"))[np.argsort(self._owners, kind="stable")]

    @property
    def noise_variance_(self) -> np.ndarray:
        """(d,), in the order of the table's columns."""
        return self._run(lambda fit: fit._value("noise_variance"))[np.argsort(self._order)]

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The (n, d) expected rows at (n, k) coordinates."""
        views = self._run(lambda fit: fit.inverse_transform(X), like=X)
        return np.hstack(list(views.values()))[:, np.argsort(self._order)]

    @property
    def _order(self) -> np.ndarray:
        """The table's position of each of the Fit's columns."""
        return np.concatenate([self.views_[name] for name in self.fit_.views])

    @property
    def _owners(self) -> np.ndarray:
        """The same for each of its outputs."""
        return self._order[self.fit_._owners]

    def _learn(self, x: Any, y: Any, weights: Any) -> None:
        model = self._build(min(next(iter(x.values())).shape[0], self.n_features_in_))
        self.fit_ = on_host(model._fit(model._read(x, None, weights)))

    def _as_input(self, x: Any, *, training: bool) -> Any:
        if hasattr(x, "iloc"):  # The rows of one table are paired already, even if their names repeat.
            x = x.set_axis(getattr(self, "_labels", x.columns), axis=1).reset_index(drop=True)
        if training:
            labels = column_labels(x)
            self.views_ = _group_columns(self.views, Names(range(x.shape[1]) if labels is None else labels))
        return {name: _take_columns(x, places) for name, places in self.views_.items()}


def _group_columns(views: Any, columns: Names) -> dict[Any, list[int]]:
    """The positions of each view's columns. Every column must be in exactly one."""
    if views is None:
        return {"x": list(range(len(columns)))}
    if not isinstance(views, Mapping):
        if np.shape(views) != (len(columns),):
            raise ValueError(f"views must map names to columns, or name a view for each of the {len(columns)} columns.")
        names = list(views)
        return {name: [j for j, own in enumerate(names) if own == name] for name in dict.fromkeys(names)}
    named = {name: [own] if isinstance(own, str | int) else list(own) for name, own in views.items()}
    if unknown := [label for own in named.values() for label in own if label not in columns._places]:
        raise ValueError(f"views names {listing(unknown)}, but the columns of X are {listing(columns)}.")
    groups = {name: [columns._places[label] for label in own] for name, own in named.items()}
    counts = np.bincount([j for own in groups.values() for j in own], minlength=len(columns))
    for is_wrong, fault in [(counts == 0, "no view. Drop it first"), (counts > 1, "more than one view")]:
        if is_wrong.any():
            raise ValueError(f"views puts the column {columns[int(is_wrong.argmax())]!r} in {fault}.")
    return groups


def _take_columns(x: Any, places: list[int]) -> Any:
    if hasattr(x, "iloc"):
        return x.iloc[:, places]
    return x.select(places) if hasattr(x, "column_names") else x[:, places]
