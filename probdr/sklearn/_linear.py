"""The linear estimators of one table."""

import numbers
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.kernel import epsilon, kernel
from probdr._core.status import Status
from probdr._data.moments import Moments
from probdr._data.rows import Rows
from probdr._linalg.dense import inverse_root
from probdr._linalg.eigen import is_null, with_positive_peaks
from probdr._linalg.orthogonal import orthonormalize
from probdr._models.linear import ica, pca, projection
from probdr._models.linear_latent import factor_analysis, ppca
from probdr.sklearn._adapter import Adapter, Invertible, Iterative, Scored, Weighted, field, on_host, result
from probdr.sklearn._streaming import Streaming


class _Gaussian(Streaming, Invertible, Scored):
    """An estimator whose rows are normal, with a covariance of low rank plus noise."""

    mean_ = field("mean")
    explained_variance_ratio_ = field("explained_variance_ratio")

    def get_covariance(self) -> np.ndarray:
        """The model's (d, d) covariance, in the data's units."""
        return self._run(lambda fit: _covariance(self._as_density(fit)))

    def get_precision(self) -> np.ndarray:
        """The inverse of `get_covariance()`."""
        return self._run(lambda fit: _precision(self._as_density(fit)))


class PCA(_Gaussian, model=pca.PCA):
    """`probdr.PCA`, in place of scikit-learn's `PCA` and `IncrementalPCA`.

    `n_components=None` keeps every component. A number between 0 and 1 keeps the fewest that explain over that share
    of the variance.
    """

    _usual_size: ClassVar = None
    whiten: bool
    standardize: bool
    _n_rows: float

    components_ = field("components")
    explained_variance_ = field("explained_variance")
    scale_ = field("scale")
    noise_variance_ = result("The mean variance of the directions that are left out.", lambda fit: _discarded(fit))

    @property
    def n_samples_(self) -> int:
        """The number of rows, or the sum of their weights."""
        return round(self._run(lambda _: self._n_rows))

    n_samples_seen_ = n_samples_

    @property
    def singular_values_(self) -> np.ndarray:
        """(k,), of the centred table."""
        return np.sqrt(self.explained_variance_ * (self._n_rows - 1))

    @property
    def _share(self) -> float | None:
        is_share = isinstance(self.n_components, numbers.Real) and 0 < float(self.n_components) < 1
        return float(self.n_components) if is_share else None

    def _build(self, most: int, x: Any = None, y: Any = None) -> Any:
        if self._share is None:
            return super()._build(most)
        return pca.PCA(max(most, 1), whiten=self.whiten, standardize=self.standardize)

    def _solve_condensed(self, model: Any, data: Rows | Moments) -> tuple[Any, Rows | Moments]:
        fit, source = model._solve_condensed(data)
        self._n_rows = float(source.count if isinstance(source, Moments) else _count(source))
        fit = on_host(fit)
        if self._share is not None and not fit.info.failed:
            fit = _first(fit, 1 + int(np.sum(np.cumsum(fit.explained_variance_ratio)[:-1] <= self._share)))
        null = is_null(fit.explained_variance)
        return fit.replace(components=_completed(fit.components, null)) if null.any() else fit, source

    def _as_density(self, fit: Any) -> Any:
        """The PPCA of the same covariance. With nothing left out, any part of the least variance can be its noise."""
        variances = np.maximum(fit.explained_variance, least := (32 * epsilon()) ** 2 * fit.explained_variance[0])
        noise = variances[-1] if len(variances) == len(fit.mean) else max(_discarded(fit), least)
        loadings = fit.components.T * np.sqrt(np.maximum(variances - noise, 0))
        return ppca.PPCAFit(ppca.PPCA(len(variances)), fit.info, fit.columns, fit.mean, fit.scale, loadings, noise)


class PPCA(_Gaussian, Iterative, model=ppca.PPCA):
    """`probdr.PPCA`, which takes NaN cells."""

    _takes_gaps: ClassVar = True

    components_ = result("(k, d), the transpose of `fit_.loadings`.", lambda fit: fit.loadings.T)
    noise_variance_ = field("noise_variance")
    scale_ = field("scale")

    def _solve_condensed(self, model: Any, data: Rows | Moments) -> tuple[Any, Rows | Moments]:
        return model._solve_condensed(data)


class FactorAnalysis(_Gaussian, Iterative, model=factor_analysis.FactorAnalysis):
    """`probdr.FactorAnalysis`, in place of scikit-learn's. It takes NaN cells."""

    _takes_gaps: ClassVar = True

    components_ = PPCA.components_
    noise_variance_ = field("noise_variance")
    loglike_ = result("A list of one: the log-likelihood at the end.", lambda fit: [-float(fit.info.objective)])


class ICA(Weighted, Iterative, Invertible, model=ica.ICA):
    """`probdr.ICA`, in place of scikit-learn's `FastICA`. `n_components=None` is the rank of the table."""

    _usual_size: ClassVar = None

    components_ = field("components")
    mixing_ = field("loadings")
    mean_ = field("mean")
    explained_variance_ratio_ = field("explained_variance_ratio")

    def _learn(self, x: Any, y: Any, weights: Any) -> None:
        model = self._build(min(x.shape))
        fit = model._solve(rows := model._read(x, None, weights))
        if self.n_components is None and fit.info.status == int(Status.INVALID_INPUT) and fit.info.n_iter > 0:
            fit = model.replace(n_components=fit.info.n_iter)._solve(rows)  # That count is the rank.
        self.fit_ = on_host(fit.check())


class RandomProjection(Adapter, model=projection.RandomProjection):
    """`probdr.RandomProjection`, in place of scikit-learn's random projections.

    `n_components=None`, or "auto", is `min_components` of the rows at an `eps` of 0.1, and at most d.
    """

    _usual_size: ClassVar = None
    _takes_sparse: ClassVar = True
    _is_random: ClassVar = True

    components_ = field("components")

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        return {"n_components": self._most(x.shape, y)} if self.n_components == "auto" else {}

    def _most(self, shape: tuple[int, ...], y: Any) -> int:
        return min(shape[1], projection.RandomProjection.min_components(shape[0]))


def _count(rows: Rows) -> float:
    return rows.shape[0] if rows.weights is None else np.sum(rows.weights, dtype=float)


def _discarded(fit: Any) -> Any:
    k, d = fit.components.shape
    return fit.info.objective / (d - k) if k < d else 0 * fit.info.objective


def _first(fit: Any, k: int) -> Any:
    """The PCAFit of the first k components."""
    kept = {name: getattr(fit, name)[:k] for name, axes in fit._axes.items() if axes[0] == "component"}
    status = np.int32(Status.CONVERGED) if fit.info.converged and fit.explained_variance[k - 1] else fit.info.status
    info = fit.info.replace(status=status, objective=fit.info.objective + fit.explained_variance[k:].sum())
    return fit.replace(model=fit.model.replace(n_components=k), info=info, **kept)


@kernel()
def _completed(components: Array, null: Array) -> Array:
    """Rounding picks the directions that have no variance. These depend on the other components alone."""
    generic = jax.random.normal(jax.random.key(0), components.shape, jnp.float32)
    basis = with_positive_peaks(orthonormalize(jnp.where(null[:, None], generic, components).T)).T
    return jnp.where(null[:, None], basis, components)


@kernel()
def _covariance(fit: Any) -> Array:
    factors = fit._gaussian
    loadings = factors.scale[:, None] * factors.loadings
    return loadings @ loadings.T + jnp.diag(factors.deviations**2)


@kernel()
def _precision(fit: Any) -> Array:
    root = inverse_root(_covariance(fit))
    return root.T @ root
