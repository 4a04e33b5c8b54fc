"""The estimators that map their training points, and place new ones among them."""

from typing import Any

import numpy as np
from sklearn.utils import Tags

from probdr._core.arguments import as_choice
from probdr._data.distances import Distances
from probdr._models.manifold import classical, isomap, lle, mds, mvu, tsne
from probdr.sklearn._adapter import Adapter, Iterative, field, result


class _Map(Adapter):
    """`metric="precomputed"` takes (n, n) distances in `fit`, and (m, n) in `transform`."""

    metric: str

    embedding_ = field("coordinates")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options, metric="euclidean")

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """`embedding_`, once X is fitted."""
        return self.fit(X).embedding_

    def _as_input(self, x: Any) -> Any:
        if as_choice("metric", self.metric, ("euclidean", "precomputed")) == "euclidean":
            return x
        return Distances(x)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.metric == "precomputed"
        return tags


class ClassicalMDS(_Map, model=classical.ClassicalMDS):
    """`probdr.ClassicalMDS`, in place of scikit-learn's. `metric="precomputed"` takes distances."""

    eigenvalues_ = field("eigenvalues")


class MDS(_Map, Iterative, model=mds.MDS):
    """`probdr.MDS`, in place of scikit-learn's. `metric="precomputed"` takes distances, with NaN where unknown."""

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
    """`probdr.Isomap`, in place of scikit-learn's. `metric="precomputed"` takes distances."""

    dist_matrix_ = result("The lengths of the paths to each landmark.", lambda fit: fit.unit * fit.paths)


class LLE(_Map, model=lle.LLE, n_neighbors=5):
    """`probdr.LLE`, in place of scikit-learn's `LocallyLinearEmbedding`. `metric="precomputed"` takes distances.

    Its coordinates have unit variance, where scikit-learn's have unit length.
    """

    reconstruction_error_ = result("`fit_.info.objective`.", lambda fit: fit.info.objective)


class MVU(_Map, Iterative, model=mvu.MVU):
    """`probdr.MVU`. `metric="precomputed"` takes distances."""

    eigenvalues_ = field("eigenvalues")


class TSNE(_Map, Iterative, model=tsne.TSNE, perplexity=None):
    """`probdr.TSNE`, in place of scikit-learn's. `metric="precomputed"` takes distances.

    `perplexity=None` is 30, or a third of the other rows if that is less.
    """

    perplexity: Any

    kl_divergence_ = field("kl_divergence")

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        return {"perplexity": float(np.clip((x.shape[0] - 1) / 3, 1, 30))} if self.perplexity is None else {}
