"""The settings and methods of a model whose rows are linear in a normal z."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

from jax import Array

from probdr._core.arguments import as_positive
from probdr._data.rows import Rows
from probdr._models.generative import GenerativeModel
from probdr._models.linear.latent.scarcity import warn_if_overfitted, warn_of_unknown_spread


class LatentModel(GenerativeModel):
    """What PPCA, FactorAnalysis and PCCA have in common: priors, and all four engines."""

    _: KW_ONLY
    prior_scale: float | Array | None = None
    noise_prior_scale: float | Array | None = None

    _engines: ClassVar = ("gibbs", "nuts", "svi", "bootstrap")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_positive, "prior_scale", "noise_prior_scale")

    @property
    def _scales_columns(self) -> bool:
        """Whether each column's own spread sets its unit, and so its prior."""
        return True

    def _fit(self, data: Any, *arguments: Any, **options: Any) -> Any:
        if _has_visible_gaps(data):
            warn_if_overfitted(data, self.n_components)
        return super()._fit(data, *arguments, **options)

    def _check_posterior(self, data: Any) -> None:
        if self._scales_columns and _has_visible_gaps(data):
            warn_of_unknown_spread(data)

    def _check_fit(self, argument: str, fit: Any, *widths: int) -> None:
        """Refuse anything but one sound Fit of this kind of model, for views of these widths."""
        shapes = {name: (d, self.n_components) for name, d in zip(("loadings", "loadings_y"), widths, strict=False)}
        self._require_fit(argument, fit, **shapes)

    def _check_widths(self, *widths: int) -> None:
        if self.n_components > min(widths):
            raise ValueError(f"n_components is {self.n_components}, but shape has only {min(widths)} columns.")

    def _true_fit(self, key: Array, truth: Any, *widths: int) -> Any:
        """The Fit to simulate from: `truth`, or else a draw from the prior."""
        self._check_widths(*widths)
        if truth is None:
            return self._from_sites(self._draw_from_prior(key, (1, *widths)))
        self._check_fit("truth", truth, *widths)
        return truth


def _has_visible_gaps(data: Any) -> bool:
    return isinstance(data, Rows) and data.has_gaps and data.is_concrete
