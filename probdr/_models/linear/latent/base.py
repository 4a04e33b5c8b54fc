"""The settings and methods of a model whose rows are linear in a normal z."""

import abc
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.arguments import as_count, as_positive
from probdr._core.kernel import kernel
from probdr._core.pytree import is_traced, static
from probdr._core.status import Info, Status
from probdr._models.base import Model


class LatentModel(Model):
    """What PPCA, FactorAnalysis and PCCA have in common: priors, an iteration, and all four engines."""

    _: KW_ONLY
    prior_scale: float | Array | None = None
    noise_prior_scale: float | Array | None = None
    max_iter: int = static(default=1000)
    tol: float | Array | None = None

    _engines: ClassVar = ("gibbs", "nuts", "svi", "bootstrap")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_count, "max_iter")
        self._coerce(as_positive, "prior_scale", "noise_prior_scale", "tol")

    @abc.abstractmethod
    def _from_sites(self, sites: dict[str, Any]) -> Any:
        """The Fit, perhaps stacked, that these values of the sites of `generative` describe."""

    def _read_sites(self, sites: dict[str, Any], *needed: str) -> tuple[Info, dict[str, Array]]:
        if missing := [name for name in needed if name not in sites]:
            raise ValueError(f"samples lacks the sites {missing}, which {type(self).__name__}.generative records.")
        info = Info(jnp.int32(Status.CONVERGED), jnp.int32(0), jnp.array(jnp.nan))
        return info, {name: jnp.asarray(sites[name], float) for name in needed}

    def _check_fit(self, argument: str, fit: Any, *widths: int) -> None:
        """Refuse anything but one sound Fit of this kind of model, for views of these widths."""
        name, shapes = f"{type(self).__name__}Fit", [(d, self.n_components) for d in widths]
        if type(fit).__name__ != name:
            raise TypeError(f"{argument} must be an earlier {name}, not {type(fit).__name__}.")
        fit._require_single()
        if not is_traced(fit) and np.any(fit.info.failed):
            raise ValueError(f"{argument} is a fit that failed, so it has no parameters.")
        if (given := [getattr(fit, field).shape for field in ("loadings", "loadings_y")[: len(widths)]]) != shapes:
            raise ValueError(f"{argument} must have loadings of shape {_and(shapes)}, not {_and(given)}.")

    def _check_widths(self, *widths: int) -> None:
        if self.n_components > min(widths):
            raise ValueError(f"n_components is {self.n_components}, but shape has only {min(widths)} columns.")

    def _true_fit(self, key: Array, truth: Any, *widths: int) -> Any:
        """The Fit to simulate from: `truth`, or else a draw from the prior."""
        self._check_widths(*widths)
        if truth is None:
            return self._from_sites(_draw_from_prior(self, key, (1, *widths)))
        self._check_fit("truth", truth, *widths)
        return truth


def _and(shapes: list[Any]) -> str:
    return " and ".join(map(str, shapes))


@kernel("shape")
def _draw_from_prior(model: Any, key: Array, shape: tuple[int, ...]) -> dict[str, Array]:
    from numpyro.handlers import seed

    return seed(model.generative, key)(shape=shape)
