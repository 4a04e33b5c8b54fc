"""The estimator of kernel PCA."""

import functools
from typing import Any, ClassVar

import numpy as np
from jax import Array
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from probdr._core.arguments import as_choice, as_positive
from probdr._core.kernel import epsilon
from probdr._core.limits import require_memory
from probdr._data.rows import read_rows
from probdr._models.manifold import kernel_pca
from probdr.sklearn._adapter import Adapter, field, on_host, result
from probdr.sklearn._input import densified

_MODELS_OWN = ("linear", "rbf")


class KernelPCA(
    Adapter,
    model=kernel_pca.KernelPCA,
    kernel=None,
    gamma=None,
    degree=3,
    coef0=1,
    kernel_params=None,
    remove_zero_eig=False,
    fit_inverse_transform=False,
    alpha=1.0,
):
    """`probdr.KernelPCA`, in place of scikit-learn's, and with its defaults.

    Args:
        n_components: `None` keeps every component whose eigenvalue is not zero.
        kernel: Any of scikit-learn's names, "precomputed", or a JAX function of two rows. `None` is "linear", or "rbf"
            if `gamma` or `length_scale` is given.
        gamma, degree, coef0: The named kernels' parameters. `gamma=None` is 1/d.
        length_scale: Another way to give the `gamma` of "rbf", which is 1/2ℓ². "median" is the median distance.
        kernel_params: Keywords for a kernel that is a function.
        remove_zero_eig: Whether to drop the components whose eigenvalue is zero.
        fit_inverse_transform: Whether to learn `inverse_transform`, by kernel ridge regression of the rows on their
            coordinates with the penalty `alpha`.
    """

    _usual_size: ClassVar = None
    _takes_sparse: ClassVar = True
    _without_effect: ClassVar = {
        "eigen_solver": "auto",
        "tol": 0,
        "max_iter": None,
        "iterated_power": "auto",
        "copy_X": True,
        "n_jobs": None,
    }
    kernel: Any
    gamma: Any
    degree: Any
    coef0: Any
    length_scale: Any
    n_landmarks: Any
    kernel_params: Any
    remove_zero_eig: bool
    fit_inverse_transform: bool
    alpha: float

    eigenvalues_ = field("eigenvalues")
    length_scale_ = field("length_scale")
    eigenvectors_ = result(
        "The (n, k) eigenvectors of the centred kernel matrix, with zeros for an eigenvalue of zero.",
        lambda fit: fit.coordinates / np.sqrt(np.where(fit.eigenvalues > 0, fit.eigenvalues, 1)),
    )

    @available_if(lambda self: self.fit_inverse_transform)
    def inverse_transform(self, X: Any) -> np.ndarray:
        """Approximate (n, d) rows at (n, k) coordinates."""
        check_is_fitted(self, "dual_coef_")
        return self._regression.predict(np.asarray(X))

    @property
    def _kernel(self) -> Any:
        if self.kernel is None:
            return "linear" if self.gamma is None and self.length_scale is None else "rbf"
        if callable(self.kernel):
            return functools.partial(self.kernel, **self.kernel_params) if self.kernel_params else self.kernel
        return as_choice("kernel", self.kernel, (*kernel_metrics(), "precomputed"))

    @property
    def _is_tabulated(self) -> bool:
        """Whether the model is given the kernel matrix, as it has no formula for this kernel."""
        return isinstance(self._kernel, str) and self._kernel not in _MODELS_OWN

    def _as_input(self, x: Any, *, training: bool) -> Any:
        x = densified(x)
        if training:
            self.gamma_ = as_positive("gamma", self.gamma) or 1 / x.shape[1]
        if not (self._is_tabulated or training):
            return x
        is_screened_here = training and self._is_tabulated  # Otherwise the model gets the rows, and screens them.
        rows = np.array(read_rows(x, gaps=False, training=is_screened_here).values)
        if training:
            self.X_fit_ = rows
        if not self._is_tabulated:
            return x
        require_memory(len(rows) * len(self.X_fit_), f"The {self._kernel} kernel's matrix", "Use a JAX function")
        table = pairwise_kernels(rows, self.X_fit_, self._kernel, filter_params=True, **self._kernel_keywords)
        if training and not np.allclose(table, table.T, atol=epsilon() ** 0.5 * np.abs(table).max()):
            raise ValueError("A precomputed kernel matrix must be symmetric.")
        return np.c_[table, np.arange(len(table), dtype=table.dtype) * training]

    @property
    def _kernel_keywords(self) -> dict[str, Any]:
        return {"gamma": self.gamma_, "degree": self.degree, "coef0": self.coef0}

    def _most(self, shape: tuple[int, ...], y: Any) -> int:
        most = min(shape) if self._kernel == "linear" else shape[0]
        return min(most, self.n_landmarks - 1) if isinstance(self.n_landmarks, int) else most

    def _resolved(self, x: Any, y: Any) -> dict[str, Any]:
        if self._kernel != "rbf":
            return {"kernel": _look_up if self._is_tabulated else self._kernel}
        if self.length_scale is None:
            return {"kernel": "rbf", "length_scale": (2 * self.gamma_) ** -0.5}
        if self.gamma is not None:
            raise ValueError("gamma and length_scale set the same thing. Give only one of them.")
        return {"kernel": "rbf", "length_scale": None if self.length_scale == "median" else self.length_scale}

    def _learn(self, x: Any, y: Any, weights: Any) -> None:
        if self.fit_inverse_transform and self._kernel == "precomputed":
            raise ValueError("fit_inverse_transform needs the rows, which a precomputed kernel does not give.")
        super()._learn(x, y, weights)
        if self.length_scale is not None:
            self.gamma_ = 1 / (2 * float(self.fit_.length_scale) ** 2)
        if self.n_components is None or self.remove_zero_eig:
            self.fit_ = on_host(_first(self.fit_, max(1, int(np.count_nonzero(self.fit_.eigenvalues)))))
        if self.fit_inverse_transform:
            self.X_transformed_fit_ = self.fit_.coordinates
            ridge = KernelRidge(self.alpha, kernel=self._kernel, **self._kernel_keywords)
            self._regression = ridge.fit(self.X_transformed_fit_, self.X_fit_)
            self.dual_coef_ = ridge.dual_coef_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _look_up(a: Array, b: Array) -> Array:
    """The kernel of two rows of a kernel matrix, each followed by its row number.

    A new row has no number, so its kernel with itself is arbitrary. Its coordinates do not depend on that.
    """
    return a[b[-1].astype(int)]


def _first(fit: Any, k: int) -> Any:
    """The KernelPCAFit of the first k components."""
    kept = {name: getattr(fit, name)[..., :k] for name in ("coordinates", "eigenvalues", "_projection", "_offset")}
    return fit.replace(model=fit.model.replace(n_components=k), **kept)
