"""The estimator of a table whose columns are of any kind."""

from typing import Any, ClassVar

from sklearn.utils.validation import check_is_fitted

from probdr._data.annotated import Table
from probdr._models.linear_latent import generalized
from probdr.sklearn._adapter import Invertible, Iterative, Scored, Weighted, field, result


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
