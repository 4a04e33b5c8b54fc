"""The estimators that map their training points, and place new ones among them."""

from typing import Any, ClassVar

import numpy as np
from sklearn.metrics import pairwise_distances
from sklearn.utils import Tags

from probdr._core.arguments import as_positive
from probdr._core.limits import require_memory
from probdr._data.distances import Distances
from probdr._data.rows import read_rows
from probdr._models.manifold import classical, isomap, kernel_pca, lle, mds, mvu, tsne, umap
from probdr.sklearn._adapter import Adapter, Iterative, field, result


class _Map(Adapter):
    """An estimator of rows under any `metric`, or of "precomputed" distances: (n, n) to fit, and (m, n) to place."""

    metric: str

    embedding_ = field("coordinates")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options, metric="euclidean")

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """`embedding_`, once X is fitted."""
        return self.fit(X).embedding_

    def _as_input(self, x: Any, *, training: bool) -> Any:
        if isinstance(self.metric, bool):
            raise TypeError('metric names a distance, such as "euclidean". Non-metric MDS is kind="ordinal".')
        if self.metric in ("euclidean", "precomputed"):
            return x if self.metric == "euclidean" else Distances(x)
        rows = read_rows(x, gaps=False, training=training).values
        if training:
            self._rows = np.array(rows)
        require_memory(len(rows) * len(self._rows), f"The {self.metric} distances", 'Use metric="euclidean"')
        return Distances(pairwise_distances(rows, None if training else self._rows, metric=self.metric))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


class ClassicalMDS(_Map, model=classical.ClassicalMDS):
    """`probdr.ClassicalMDS`, in place of scikit-learn's. `metric` is any of scikit-learn's."""

    eigenvalues_ = field("eigenvalues")


class MDS(_Map, Iterative, model=mds.MDS):
    """`probdr.MDS`, in place of scikit-learn's. Under `metric="precomputed"`, NaN is an unknown pair."""

    @property
    def stress_(self) -> float:
        """As in scikit-learn, the sum of the squared errors if `kind="metric"`, and otherwise `fit_.stress`."""
        is_raw = self.n_components_ and self.fit_.model.kind == "metric"
        return float(self.fit_.noise_variance * self._n_pairs if is_raw else self.fit_.stress)

    def _learn(self, x: Any, y: Any, weights: Any) -> None:
        super()._learn(x, y, weights)
        n_unknown = np.isnan(x.values).sum() // 2 if isinstance(x, Distances) else 0
        self._n_pairs = x.shape[0] * (x.shape[0] - 1) // 2 - int(n_unknown)


class Isomap(_Map, model=isomap.Isomap, n_neighbors=5):
    """`probdr.Isomap`, in place of scikit-learn's. `metric` is any of scikit-learn's."""

    dist_matrix_ = result("The lengths of the paths to each landmark.", lambda fit: fit._unit * fit._paths)


class LLE(_Map, model=lle.LLE, n_neighbors=5):
    """`probdr.LLE`, in place of scikit-learn's `LocallyLinearEmbedding`. `metric` is any of scikit-learn's.

    Its coordinates have unit variance, where scikit-learn's have unit length.
    """

    reconstruction_error_ = result("`fit_.info.objective`.", lambda fit: fit.info.objective)


class MVU(_Map, Iterative, model=mvu.MVU):
    """`probdr.MVU`. `metric` is any of scikit-learn's."""

    eigenvalues_ = field("eigenvalues")


class TSNE(_Map, Iterative, model=tsne.TSNE, perplexity=None):
    """`probdr.TSNE`, in place of scikit-learn's. `metric` is any of scikit-learn's.

    `perplexity=None` is 30, or a third of the other rows if that is less.
    """

    perplexity: Any

    kl_divergence_ = field("kl_divergence")

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        return {"perplexity": float(np.clip((x.shape[0] - 1) / 3, 1, 30))} if self.perplexity is None else {}


class UMAP(_Map, model=umap.UMAP, n_neighbors=None):
    """`probdr.UMAP`, in place of umap-learn's. Any `metric` but "euclidean" and "cosine" holds a table of all pairs.

    `n_neighbors=None` is 15, or all the rows if they are fewer.
    """

    n_neighbors: Any
    _is_random: ClassVar = True

    def _as_input(self, x: Any, *, training: bool) -> Any:
        return x if self.metric == "cosine" else super()._as_input(x, training=training)

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        n_neighbors = min(15, x.shape[0]) if self.n_neighbors is None else self.n_neighbors
        return {"n_neighbors": n_neighbors, "metric": "cosine" if self.metric == "cosine" else "euclidean"}


class KernelPCA(Adapter, model=kernel_pca.KernelPCA, gamma=None):
    """`probdr.KernelPCA`, in place of scikit-learn's. `gamma` is another way to give the length scale: 1 / 2ℓ²."""

    gamma: Any
    length_scale: Any

    eigenvalues_ = field("eigenvalues")
    length_scale_ = field("length_scale")

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        if (gamma := as_positive("gamma", self.gamma)) is None:
            return {}
        if self.length_scale is not None:
            raise ValueError("gamma and length_scale set the same thing. Give only one of them.")
        return {"length_scale": (2 * gamma) ** -0.5}
