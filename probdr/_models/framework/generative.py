"""What the models that have a prior and a likelihood share."""

import abc
import functools
from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jax import Array

from probdr._core.arguments import as_key
from probdr._core.kernel import kernel
from probdr._core.status import Info, Status
from probdr._models.framework.model import IterativeModel, own_method


class GenerativeModel(IterativeModel):
    """A model with a NumPyro program, `generative`, and an iterative fit."""

    @abc.abstractmethod
    def _from_sites(self, sites: dict[str, Any], reference: Any = None) -> Any:
        """The Fit, perhaps stacked, that these values of the sites of `generative` describe.

        `reference` is a Fit of the same data, if there is one, for a size that the sites do not show.
        """

    @abc.abstractmethod
    def _simulate(self, key: Array, shape: Any, truth: Any) -> tuple[Any, Array, list[Any]]:
        """A true Fit (from the prior, unless it is given), and the coordinates and the views that it generates."""

    def _simulate_new(self, key: Array, shape: Any, truth: Any) -> tuple[Array, list[Any]]:
        """The coordinates and the views of as many new rows from `truth`. A map overrides it."""
        return self._simulate(key, shape, truth)[1:]

    def _prior_predictive(self, *views: Any) -> Callable[[], Any]:
        """A NumPyro program with the priors of `generative(*views)`, in which the data's site can be sampled."""
        return functools.partial(cast(Any, self).generative, *views)

    def _read_sites(self, sites: dict[str, Any], *needed: str) -> tuple[Info, dict[str, Array]]:
        if missing := [name for name in needed if name not in sites]:
            raise ValueError(f"samples lacks the sites {missing}, which {type(self).__name__}.generative records.")
        info = Info(jnp.int32(Status.CONVERGED), jnp.int32(0), jnp.array(jnp.nan))
        return info, {name: jnp.asarray(sites[name], float) for name in needed}

    def _require_key(self, key: Any) -> Array:
        if key is None:
            raise TypeError(f"{type(self).__name__} starts at random, so fit needs a key, such as fit(x, key=0).")
        return as_key(key)

    @kernel("shape")
    def _draw_from_prior(self, key: Array, shape: tuple[int, ...]) -> dict[str, Array]:
        from numpyro.handlers import seed

        return seed(own_method(type(self), "generative"), key)(self, shape=shape)
