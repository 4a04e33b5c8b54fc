"""The estimators that learn from labels."""

from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from probdr._data.labels import Labels, decode
from probdr._models.linear import features, fisher
from probdr._models.metric import mmc, neighbors, pull_push
from probdr.sklearn._adapter import Adapter, Iterative, Weighted, field, result
from probdr.sklearn._input import read_labels
from probdr.sklearn._streaming import Streaming


class _Labelled(Adapter):
    _usual_size: ClassVar[int | None] = None

    def _read_y(self, y: Any) -> Any:
        return read_labels(self, y)

    def _most(self, shape: tuple[int, ...], y: Any) -> int:
        return shape[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


class FisherDiscriminant(ClassifierMixin, _Labelled, Streaming, model=fisher.FisherDiscriminant):
    """`probdr.FisherDiscriminant`, in place of scikit-learn's `LinearDiscriminantAnalysis`.

    `n_components=None` is one less than the number of classes. `shrinkage="auto"` has no `partial_fit`.
    """

    shrinkage: Any

    classes_ = result("The classes, sorted.", lambda fit: decode(fit.classes, np.arange(len(fit.classes))))
    priors_ = field("priors")
    means_ = field("class_means")
    xbar_ = field("mean")
    scalings_ = result("(d, k), the transpose of `fit_.components`.", lambda fit: fit.components.T)
    explained_variance_ratio_ = field("explained_variance_ratio")
    coef_ = result("The slopes of `decision_function`.", lambda fit: _contrast(fit.coefficients.T).T)
    intercept_ = result(
        "The value of `decision_function` at zero.",
        lambda fit: _contrast(_scores(fit, np.zeros((1, len(fit.mean)))))[0],
    )

    @available_if(lambda self: self._can_stream())
    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch of labelled rows. A class may first appear in any batch, so `classes` is optional."""
        return self._add(X, Labels(self._read_y(y), None if classes is None else np.unique(classes)), sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The (n,) most probable classes."""
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The (n, c) probabilities of `classes_`."""
        return self._apply(lambda fit, x: fit.predict_proba(x), X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of `predict_proba`, which stay finite where that underflows."""
        chances = self.predict_proba(X)
        logs = self._apply(lambda fit, x: log_softmax(_scores(fit, fit._read(x).values), axis=1), X)
        return np.log(chances, out=logs, where=chances > np.finfo(chances.dtype).tiny)

    def decision_function(self, X: Any) -> np.ndarray:
        """(n, c) log-probabilities up to a term for each row; or, of two classes, the (n,) log-odds of the second."""
        scores = self._apply(lambda fit, x: _contrast(_scores(fit, fit._read(x).values)), X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _can_stream(self) -> bool:
        return not isinstance(self.shrinkage, str)

    def _most(self, shape: tuple[int, ...], y: Any) -> int:
        return min(shape[1], Labels(y).n_classes - 1) if self.n_components is None else shape[1]

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        return {"shrinkage": 0.0} if self.shrinkage is None else {}


class FeatureSelection(SelectorMixin, Streaming, model=features.FeatureSelection, supervised=True):
    """`probdr.FeatureSelection`, as a selector like `SelectKBest`: `transform` keeps the columns in their order.

    It ranks the columns by the labels `y`. With no `y`, or with `supervised=False`, it keeps those that best
    reconstruct the rest.
    """

    supervised: bool

    indices_ = field("indices")

    @property
    def scores_(self) -> np.ndarray:
        """(d,): `fit_.scores` of the columns that are kept, and NaN for the others."""
        scores = np.full(self.n_features_in_, np.nan)
        scores[self.indices_] = self.fit_.scores
        return scores

    def transform(self, X: Any) -> Any:
        """The columns that are kept, in their order in X."""
        if hasattr(X, "iloc"):
            self._apply(lambda fit, x: None, X)  # Refuses columns that are out of order.
        return SelectorMixin.transform(self, X)

    def _get_support_mask(self) -> np.ndarray:
        return np.isin(np.arange(self.n_features_in_), self.indices_)

    def _read_y(self, y: Any) -> Any:
        return read_labels(self, y) if self.supervised and y is not None else None


class _Metric(_Labelled):
    components_ = field("components")
    mean_ = field("mean")

    def get_mahalanobis_matrix(self) -> np.ndarray:
        """The (d, d) metric."""
        return self._run(lambda fit: fit.metric)


class PullPush(_Metric, Weighted, model=pull_push.PullPush):
    """`probdr.PullPush`, from labels."""


class MMC(_Metric, Weighted, Iterative, model=mmc.MMC):
    """`probdr.MMC`, from labels."""


class NCA(_Metric, Iterative, model=neighbors.NCA):
    """`probdr.NCA`, in place of scikit-learn's `NeighborhoodComponentsAnalysis`."""


class LMNN(_Metric, Iterative, model=neighbors.LMNN, n_neighbors=None):
    """`probdr.LMNN`. `n_neighbors=None` is 3, or as many as the smallest class allows."""

    n_neighbors: Any

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        if self.n_neighbors is not None:
            return {}
        return {"n_neighbors": int(np.clip(np.bincount(Labels(y).codes).min() - 1, 1, 3))}


def _scores(fit: Any, rows: np.ndarray) -> np.ndarray:
    """(n, c) log-probabilities, up to a term for each row."""
    with np.errstate(divide="ignore"):
        at_mean = np.log(fit.priors) - np.sum((fit.class_means - fit.mean) * fit.coefficients, axis=1) / 2
    return (rows - fit.mean) @ fit.coefficients.T + at_mean


def _contrast(by_class: np.ndarray) -> np.ndarray:
    """Of two classes' columns, scikit-learn keeps only the difference."""
    return np.diff(by_class, axis=1) if by_class.shape[1] == 2 else by_class
