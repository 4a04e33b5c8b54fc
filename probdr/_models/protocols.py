"""What the engines ask of models. An engine knows these, and never a concrete model."""

from typing import Any, Protocol, runtime_checkable

from jax import Array

from probdr._data.rows import Rows
from probdr._models.base import Fit
from probdr._models.symmetry import Parameters


class Chain(Protocol):
    """A Markov chain, as a pytree that holds its data."""

    def start(self, key: Array) -> Any:
        """A first state. Different keys give dispersed states."""

    def step(self, key: Array, state: Any) -> Any:
        """The next state."""

    def read(self, state: Any) -> Parameters:
        """The Fit's parameters in a state, and any statistics of the sampler."""


class Density(Protocol):
    """A posterior over an unconstrained vector, scaled to be roughly standard normal. Also a pytree."""

    @property
    def size(self) -> int:
        """The length of the vector."""

    def log_density(self, position: Array) -> Array:
        """Up to a constant, Jacobians included."""

    def read(self, position: Array) -> Parameters:
        """The Fit's parameters at a position."""


class HasGibbs(Protocol):
    """A model that lists "gibbs" among its engines."""

    def _gibbs(self, rows: Rows, reference: Any) -> Chain: ...


class HasDensity(Protocol):
    """A model that lists "nuts" or "svi" among its engines."""

    def _density(self, rows: Rows, reference: Any) -> Density: ...


@runtime_checkable
class Generative(Protocol):
    """A model with a prior and a likelihood."""

    def _from_sites(self, sites: dict[str, Any]) -> Fit:
        """The Fit, perhaps stacked, that these values of the sites of `generative` describe."""

    def _simulate(self, key: Array, shape: Any, truth: Any) -> tuple[Fit, Array, list[Array]]:
        """A true Fit (from the prior, unless given), and the coordinates and views that it generates."""


@runtime_checkable
class Imputes(Protocol):
    """A Fit that predicts missing cells."""

    def _fill(self, rows: Rows) -> tuple[Array, Array]:
        """The (n, d) mean and deviation of each cell given the row's observed ones."""

    def _as_predictions(self, mean: Array, std: Array) -> Any:
        """Those as a `Prediction`, or as one for each of two views."""


class Scored(Protocol):
    """The Fit of a model that has a held-out score."""

    def _score(self, rows: Rows) -> Array:
        """(n,): higher is better, and more components do not raise it unless they help."""
