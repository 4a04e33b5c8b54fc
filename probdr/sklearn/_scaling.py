"""The estimators of multidimensional scaling."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.metrics import pairwise_distances
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from probdr._core.arguments import as_choice, as_count, as_switch
from probdr._core.limits import require_memory
from probdr._data.distances import Distances
from probdr._data.rows import read_rows
from probdr._models.manifold import classical, mds
from probdr.sklearn._adapter import Iterative, field, on_host
from probdr.sklearn._maps import Map


class _Scaling(Map):
    """An estimator that keeps its training table, so that it can give their distances when they are asked for."""

    @property
    def dissimilarity_matrix_(self) -> np.ndarray:
        """The (n, n) distances that were mapped."""
        check_is_fitted(self)
        metric, keywords = self._metric
        if metric == "precomputed":
            return self._rows
        require_memory(len(self._rows) ** 2, "dissimilarity_matrix_", "Compute only the distances that you need")
        return pairwise_distances(self._rows, metric=metric, **keywords)

    def _as_input(self, x: Any, *, training: bool) -> Any:
        points = super()._as_input(x, training=training)
        if training and points is x:
            self._rows = np.array(read_rows(x, gaps=False, training=False).values)  # The model screens them.
        elif training and self._metric[0] == "precomputed":
            self._rows = np.asarray(points.values)
        return points


class ClassicalMDS(_Scaling, model=classical.ClassicalMDS):
    """`probdr.ClassicalMDS`, in place of scikit-learn's. `metric` is any of scikit-learn's."""

    eigenvalues_ = field("eigenvalues")


class MDS(
    _Scaling,
    Iterative,
    model=mds.MDS,
    metric_mds=True,
    dissimilarity=None,
    init="classical_mds",
    n_init=1,
    eps=None,
    normalized_stress="auto",
):
    """`probdr.MDS`, in place of scikit-learn's. Among "precomputed" distances, NaN is an unknown pair.

    Args:
        metric: Any of scikit-learn's. As in its older versions, `True` or `False` here stands for `metric_mds`.
        metric_mds: `False` is `kind="ordinal"`, except that, as in scikit-learn, a precomputed distance of zero
            between two training points is then unknown.
        dissimilarity: scikit-learn's older name for `metric`.
        init: The first start: "classical_mds" or "random".
        n_init: The number of starts, of which the one that ends with the least stress is kept. All after the first
            are random.
        eps: scikit-learn's name for `tol`.
        normalized_stress: Whether `stress_` is Kruskal's Stress-1. "auto" means for every kind but "metric".
    """

    _without_effect: ClassVar = {"n_jobs": None, "verbose": 0}
    kind: str
    tol: Any
    metric_mds: bool
    dissimilarity: Any
    init: str
    n_init: int
    eps: Any
    normalized_stress: Any

    def fit(self, X: Any, y: Any = None, init: Any = None) -> Self:
        """Fit rows or distances. `init` is an (n, k) map to start from, in place of all other starts."""
        return self._fit(X, None, None, init=init)

    def fit_transform(self, X: Any, y: Any = None, init: Any = None) -> np.ndarray:
        """`embedding_`, once X is fitted."""
        return self.fit(X, init=init).embedding_

    @property
    def stress_(self) -> float:
        """The sum of the squared errors, or the normalised stress, by `normalized_stress`."""
        check_is_fitted(self)
        kind, stress = self.fit_.model.kind, float(self.fit_.stress)
        if not (kind != "metric" if self.normalized_stress == "auto" else self.normalized_stress):
            return float(self.fit_.noise_variance * self._n_pairs)
        # Metric stress is relative to the given distances, and Stress-1 to the map's. At a minimum, this relates them.
        return stress / (1 - stress**2) ** 0.5 if kind == "metric" else stress

    @property
    def _metric(self) -> tuple[Any, dict[str, Any]]:
        is_unset = isinstance(self.metric, bool) or self.metric == "euclidean"
        if self.dissimilarity is None:
            return ("euclidean", {}) if isinstance(self.metric, bool) else super()._metric
        if not is_unset and self.metric != self.dissimilarity:
            raise ValueError("dissimilarity and metric set the same thing. Give only one of them.")
        return self.dissimilarity, dict(self.metric_params or {})

    @property
    def _is_nonmetric(self) -> bool:
        return self.metric is False or not as_switch("metric_mds", self.metric_mds)

    def _as_input(self, x: Any, *, training: bool) -> Any:
        points = super()._as_input(x, training=training)
        if not (training and self._is_nonmetric and self._metric[0] == "precomputed"):
            return points
        is_unknown = (self._rows == 0) & ~np.eye(len(self._rows), dtype=bool)
        return Distances(np.where(is_unknown, np.nan, self._rows)) if is_unknown.any() else points

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        if self._is_nonmetric and self.kind == "sammon":
            raise ValueError('metric_mds=False asks for kind="ordinal", not "sammon". Give only one of them.')
        if self.eps is not None and self.tol is not None:
            raise ValueError("eps and tol set the same thing. Give only one of them.")
        if self.normalized_stress != "auto":
            as_switch("normalized_stress", self.normalized_stress)
        return {
            "kind": "ordinal" if self._is_nonmetric else self.kind,
            "tol": self.tol if self.eps is None else self.eps,
        }

    def _learn(self, x: Any, y: Any, weights: Any, init: Any = None) -> None:
        model, rng = self._build(min(x.shape)), check_random_state(self.random_state)
        points, n = model._read(x), x.shape[0]
        first = as_choice("init", self.init, ("classical_mds", "random"))
        starts = [first] + ["random"] * (as_count("n_init", self.n_init) - 1) if init is None else [np.asarray(init)]

        def solve(start: Any) -> Any:
            is_classical = isinstance(start, str) and start == "classical_mds"
            return model._solve(points, None if is_classical else self._start(start, (n, model.n_components), rng))

        self.fit_ = on_host(min(map(solve, starts), key=lambda fit: np.nan_to_num(fit.stress, nan=np.inf)).check())
        n_unknown = np.isnan(x.values).sum() // 2 if isinstance(x, Distances) else 0
        self._n_pairs = n * (n - 1) // 2 - int(n_unknown)
