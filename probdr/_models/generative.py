"""What the models that have a prior and a likelihood share."""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.arguments import as_key
from probdr._core.kernel import kernel
from probdr._core.pytree import is_traced
from probdr._core.status import Info, Status
from probdr._models.base import IterativeModel


class GenerativeModel(IterativeModel):
    """A model with a NumPyro program, `generative`, and an iterative fit."""

    @abc.abstractmethod
    def _from_sites(self, sites: dict[str, Any]) -> Any:
        """The Fit, perhaps stacked, that these values of the sites of `generative` describe."""

    def _read_sites(self, sites: dict[str, Any], *needed: str) -> tuple[Info, dict[str, Array]]:
        if missing := [name for name in needed if name not in sites]:
            raise ValueError(f"samples lacks the sites {missing}, which {type(self).__name__}.generative records.")
        info = Info(jnp.int32(Status.CONVERGED), jnp.int32(0), jnp.array(jnp.nan))
        return info, {name: jnp.asarray(sites[name], float) for name in needed}

    def _require_key(self, key: Any) -> Array:
        if key is None:
            raise TypeError(f"{type(self).__name__} starts at random, so fit needs a key, such as fit(x, key=0).")
        return as_key(key)

    def _require_fit(self, argument: str, fit: Any, **shapes: tuple[int, ...]) -> None:
        """Refuse anything but one sound Fit of this kind of model, whose fields have these shapes."""
        name = f"{type(self).__name__}Fit"
        if type(fit).__name__ != name:
            raise TypeError(f"{argument} must be an earlier {name}, not {type(fit).__name__}.")
        fit._require_single()
        if not is_traced(fit) and np.any(fit.info.failed):
            raise ValueError(f"{argument} is a fit that failed, so it has no parameters.")
        if (given := [getattr(fit, field).shape for field in shapes]) != list(shapes.values()):
            raise ValueError(
                f"{argument} must have {next(iter(shapes))} of shape {_and(shapes.values())}, not {_and(given)}."
            )

    @kernel("shape")
    def _draw_from_prior(self, key: Array, shape: tuple[int, ...]) -> dict[str, Array]:
        from numpyro.handlers import seed

        return seed(self.generative, key)(shape=shape)  # type: ignore[attr-defined]


def _and(shapes: Any) -> str:
    return " and ".join(map(str, shapes))
