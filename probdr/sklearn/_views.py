"""The estimators of two views, of which y is the second."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.metrics import r2_score
from sklearn.preprocessing import normalize
from sklearn.utils import Tags

from probdr._data.rows import read_coordinates
from probdr._models.linear import cca
from probdr._models.linear_latent import pcca
from probdr.sklearn._adapter import Iterative, field, result
from probdr.sklearn._input import read_view
from probdr.sklearn._streaming import Streaming


class Variates(NamedTuple):
    """The coordinates of both views. As an array it is the first's, which is what a Pipeline passes on."""

    x: Any
    y: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def ndim(self) -> int:
        return 2

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.x, dtype, copy=copy)


class _TwoViews(Streaming):
    correlations_ = field("correlations")

    def predict(self, X: Any) -> np.ndarray:
        """The expected second view of each row: (n, d_y), or (n,) if it was given as one column."""
        predicted = self._apply(self._predict, X)
        return predicted[:, 0] if self._is_flat else predicted

    def _predict(self, fit: Any, x: Any) -> Any:
        return fit.predict_y(x).mean

    def _read_y(self, y: Any) -> Any:
        view = read_view(self, y)
        self._is_flat = np.asarray(y).ndim == 1 if view.shape[1] == 1 else False
        return view

    def _most(self, shape: tuple[int, ...], y: Any) -> int:
        return min(*shape, y.shape[1])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags


class CCA(_TwoViews, model=cca.CCA):
    """`probdr.CCA`, in place of scikit-learn's. Its variates have unit variance, and `predict` regresses on them."""

    x_rotations_ = result("(d, k), for standardised X.", lambda fit: (fit.components * fit.scale).T)
    y_rotations_ = result("(d_y, k), for standardised y.", lambda fit: (fit.components_y * fit.scale_y).T)
    x_loadings_ = field("standardized_loadings")
    y_loadings_ = field("standardized_loadings_y")
    coef_ = result("(d_y, d), for centred X.", lambda fit: fit.loadings_y * fit.correlations @ fit.components)
    intercept_ = field("mean_y")

    @property
    def x_weights_(self) -> np.ndarray:
        """`x_rotations_`, with columns of unit length."""
        return normalize(self.x_rotations_, axis=0)

    @property
    def y_weights_(self) -> np.ndarray:
        """`y_rotations_`, with columns of unit length."""
        return normalize(self.y_rotations_, axis=0)

    def transform(self, X: Any, y: Any = None) -> Any:
        """The (n, k) variates of X, or the pair of both views' if `y` is given."""
        if y is None:
            return self._apply(lambda fit, x: fit.transform(x), X)
        return self._apply(lambda fit, x: Variates(fit.transform(x), fit.transform_y(read_view(self, y))), X)

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> Any:
        """The pair of both views' variates. A later step of a Pipeline sees those of X."""
        return self.fit(X, y, **options).transform(X, y)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The (n, d) rows of the first view that are expected at its (n, k) variates."""
        return self._run(lambda fit: fit.mean + read_coordinates(X, self.n_components_) @ fit.loadings.T, like=X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of `predict`."""
        predicted, actual = self.predict(X), self._run(lambda fit: fit._read(None, read_view(self, y)).y.values)
        return r2_score(actual, predicted, sample_weight=sample_weight)

    def _predict(self, fit: Any, x: Any) -> Any:
        return fit.mean_y + np.asarray(fit.transform(x)) * fit.correlations @ fit.loadings_y.T


class PCCA(_TwoViews, Iterative, model=pcca.PCCA):
    """`probdr.PCCA`, which takes NaN cells in either view."""

    _takes_gaps: ClassVar = True

    x_loadings_ = field("loadings")
    y_loadings_ = field("loadings_y")

    def transform(self, X: Any, y: Any = None) -> np.ndarray:
        """The (n, k) posterior means of z, given X, and `y` too if it is given. `fit_transform` uses X alone."""
        return self._apply(lambda fit, x: fit.transform(x, self._optional(y)), X)

    def score_samples(self, X: Any, y: Any = None) -> np.ndarray:
        """The (n,) log-densities of the rows of X, or of both views."""
        return self._apply(lambda fit, x: fit.log_prob(x, self._optional(y)), X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X, y).mean(dtype=float))

    def _optional(self, y: Any) -> Any:
        return None if y is None else read_view(self, y)
