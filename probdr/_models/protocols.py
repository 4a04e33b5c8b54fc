"""What the engines ask of models. An engine knows these, and never a concrete model."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol, runtime_checkable

from jax import Array

from probdr._data.observations import Observations
from probdr._models.base import Fit
from probdr._models.embedding import Embedding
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


class Approximation(Protocol):
    """A family of distributions, and the means to fit it to a posterior. Also a pytree."""

    def start(self, key: Array) -> Any:
        """A first state."""

    def step(self, key: Array, state: Any, rate: Array) -> Any:
        """A step up the ELBO. `rate` falls from 1 to 0 over a run."""

    def drift(self, key: Array, state: Any, n_checks: Array) -> Array:
        """How far the optimum still is, in the approximation's own deviations, for about the work of so many steps."""

    def draw(self, key: Array, state: Any) -> Parameters:
        """One draw of the Fit's parameters."""


@runtime_checkable
class HasApproximation(Protocol):
    """A model for which "svi" has a better family than independent normals."""

    def _approximation(self, rows: Any, reference: Any) -> Approximation: ...


class HasGibbs(Protocol):
    """A model that lists "gibbs" among its engines."""

    def _gibbs(self, rows: Any, reference: Any) -> Chain: ...


class HasDensity(Protocol):
    """A model that lists "nuts" or "svi" among its engines. For "laplace", the standard normal must be Laplace's."""

    def _density(self, rows: Any, reference: Any) -> Density: ...


@runtime_checkable
class Generative(Protocol):
    """A model with a prior and a likelihood."""

    def _from_sites(self, sites: dict[str, Any]) -> Fit:
        """The Fit, perhaps stacked, that these values of the sites of `generative` describe."""

    def _simulate(self, key: Array, shape: Any, truth: Any) -> tuple[Fit, Array, list[Any]]:
        """A true Fit (from the prior, unless given), and the coordinates and views that it generates."""


@runtime_checkable
class Maps(Protocol):
    """A model whose parameters are its training points' coordinates."""

    def _refit(self, points: Any, kept: Any, reference: Any) -> tuple[Array, Parameters]:
        """The status of a fit of the rows numbered `kept`, and the parameters once it has placed every row."""


class SimulatesMaps(Protocol):
    """One that is also `Generative`."""

    def _simulate_new(self, key: Array, truth: Any) -> tuple[Array, list[Any]]:
        """As many new points as `truth` has, and their distances to those."""


@runtime_checkable
class Imputes(Protocol):
    """A Fit that predicts missing cells."""

    def _fill(self, rows: Any) -> tuple[Array, Array]:
        """The (n, d) mean and deviation of each cell given the row's observed ones."""

    def _as_predictions(self, mean: Array, std: Array) -> Any:
        """Those as a `Prediction`, or as one for each of two views."""

    def _with_names(self, predictions: Any) -> Any:
        """Those with their columns' names, which no kernel sees."""


@runtime_checkable
class SamplesRows(Protocol):
    """A Fit that has its own way to place rows under many draws."""

    def _embed_under(self, draws: Parameters, rows: Any, kind: str) -> Embedding:
        """The coordinates under (chain, draw, ...) draws of the parameters."""


@runtime_checkable
class Recommends(Protocol):
    """A Fit that predicts the cells named by users' and items' ids. Its `_fill` takes those cells."""

    def _find_cells(self, users: Any, items: Any) -> Any: ...

    def _recommend(self, user: Any, n: int, expected: Callable[[Any], Array]) -> list[Any]:
        """The unrated items for which `expected(items)` is highest."""


@runtime_checkable
class Pointwise(Protocol):
    """A Fit under whose parameters the training data falls into independent parts, each with a likelihood."""

    _observed_axes: ClassVar[tuple[str, ...]]
    """What one part is called, and then the axes along which it is placed, unless it is a row."""

    def _observations(self, data: Any) -> Observations: ...

    def _log_likelihood(self, seen: Observations) -> Array:
        """(m,)."""


class Scored(Protocol):
    """The Fit of a model that has a held-out score."""

    def _score(self, rows: Any) -> Array:
        """(n,): higher is better, and more components do not raise it unless they help."""
