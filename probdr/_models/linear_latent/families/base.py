"""What a likelihood supplies.

An array of cells has the axes (column, node, row), where a node is one of several values of a row's z. The rows come
last, so that each operation is a long vector one however few the columns are.
"""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._linalg import small
from probdr._linalg.norms import safe_sqrt
from probdr._models.framework.comparison import ColumnKind

Own = dict[str, Array]
"""A block's own parameters under the Fit's names, with the columns on the first axis."""


class Cells(NamedTuple):
    """A block's (d, 1, n) cells, as its family has encoded them. The last two may be shared by the columns, or 0."""

    values: Array
    observed: Array | None
    offset: Any
    error_variance: Any

    def masked(self, terms: Array) -> Array:
        """With zero in the gaps."""
        return terms if self.observed is None else jnp.where(jnp.broadcast_to(self.observed, terms.shape), terms, 0)


class OwnTerms(NamedTuple):
    """In a block's r free parameters: the (r, d) gradient, the (r, r, d) information, and the (r, P, d) information
    that they share with the coefficients of η."""

    gradient: Array
    information: Array
    cross: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Family(abc.ABC):
    """One likelihood, for a block of d columns.

    Its own parameters, such as a dispersion, have r free coordinates for each column, held as (r, d). Its
    log-likelihood is `log_kernel`, which depends on η, plus `log_constant`, which is computed once for all values of z.

    Attributes:
        columns: (d,), their positions in the table.
        first_outputs: (d,), the first row of the loadings that belongs to each.
        codes: For each, the numbers that stand for its levels, if it has any.
    """

    columns: np.ndarray
    first_outputs: np.ndarray
    codes: tuple[tuple[float, ...], ...]

    support: ClassVar[str]
    """In words, for a message."""
    kind: ClassVar[ColumnKind]
    is_continuous: ClassVar[bool] = False
    """Whether η has the column's units, so that the solvers work on standardised cells."""
    takes_errors: ClassVar[bool] = False
    has_levels: ClassVar[bool] = False
    is_log_concave: ClassVar[bool] = True
    link_unit: ClassVar[float] = 1.0
    """The size on the scale of η that the priors treat as they do one standard deviation of a normal column."""
    mean_scale: ClassVar[float] = 5.0
    coefficient_scale: ClassVar[float] = 2.5
    """The deviations of the priors of a discrete column's mean, and of a standardised coefficient."""
    own_priors: ClassVar[tuple[tuple[float, float], ...]] = ()
    """The mean and deviation of the normal prior of each free coordinate."""

    @classmethod
    def n_outputs(cls, n_levels: int) -> int:
        """The linear predictors that one column has."""
        return 1

    @property
    def outputs(self) -> np.ndarray:
        """The rows of the loadings that give η, whose axes come before (node, row)."""
        return self.first_outputs

    @property
    def n_free(self) -> int:
        return len(self.own_priors)

    @property
    def no_free(self) -> Array:
        """Zeros in the shape of the free coordinates."""
        return jnp.zeros((self.n_free, len(self.columns)))

    @property
    def own_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its own parameters, by name."""
        return {name: own.shape for name, own in jax.eval_shape(lambda: self.constrain(self.no_free)).items()}

    def is_possible(self, numbers: Any) -> Any:
        """Which cells are in the support, on the host or in a kernel."""
        return numbers.__array_namespace__().isfinite(numbers)

    def encode(self, numbers: Array) -> tuple[Array, Array]:
        """The cells as the other methods take them, and which are in the support. Any other gets a harmless value."""
        return jnp.where(self.is_possible(numbers), numbers, 1), self.is_possible(numbers)

    def log_jacobian(self, values: Array) -> Any:
        """Of `encode`."""
        return 0.0

    @abc.abstractmethod
    def prepare(self, cells: Cells, own: Own) -> Any:
        """Whatever the next three methods need that does not depend on η."""

    @abc.abstractmethod
    def log_kernel(self, prepared: Any, eta: Array) -> Array:
        """The part of each cell's log-likelihood that depends on η, in a form that stays small near its peak."""

    def log_constant(self, prepared: Any) -> Any:
        """The rest."""
        return 0.0

    @abc.abstractmethod
    def derivatives(self, prepared: Any, eta: Array) -> tuple[Array, Array]:
        """The slope in η, and minus the second derivative; or if that can be negative, a positive stand-in."""

    @abc.abstractmethod
    def sample(self, key: Array, cells: Cells, own: Own, eta: Array) -> Array:
        """New cells, as the user's numbers."""

    def moments(self, cells: Cells, own: Own, eta: Array) -> tuple[Array, Array]:
        """The mean and variance of a cell, in the user's numbers."""
        raise NotImplementedError

    def expectations(self, cells: Cells, own: Own, eta: Array, origin: Any) -> Array:
        """On a new first axis, the statistics whose averages over η describe a cell. `origin` is near its mean."""
        mean, variance = self.moments(cells, own, eta)
        return jnp.stack([mean - origin, (mean - origin) ** 2 + variance])

    def summarize(self, expectations: Array, origin: Any) -> tuple[Array, Array]:
        """The value to impute, and the deviation of the cell."""
        return origin + expectations[0], safe_sqrt(expectations[1] - expectations[0] ** 2)

    def constrain(self, free: Array) -> Own:
        return {}

    def unconstrain(self, own: Own) -> Array:
        return self.no_free

    def from_standard(self, noise: Array) -> Array:
        """The draw from the prior of the free coordinates that (r, d) standard normal noise gives."""
        mean, deviation = self._prior_moments
        return mean + deviation * noise

    def log_prior(self, free: Array) -> Array:
        """Of each free coordinate."""
        return jax.scipy.stats.norm.logpdf(free, *self._prior_moments)

    @property
    def _prior_moments(self) -> tuple[np.ndarray, np.ndarray]:
        mean, deviation = np.reshape(self.own_priors, (-1, 2)).T[:, :, None]
        return mean, deviation

    @abc.abstractmethod
    def tallies(self, cells: Cells) -> Array:
        """On a new first axis, the statistics of each cell whose column means `baseline` takes."""

    @abc.abstractmethod
    def baseline(self, means: Array, counts: Array) -> tuple[Array, Array]:
        """The intercepts and the free coordinates that roughly fit the columns with no factors. `counts` is (d,)."""

    def residuals(self, cells: Cells, own: Own, eta: Array) -> Array:
        """A rough guess at how far each cell's η is from this one."""
        return 3 * self.derivatives(self.prepare(cells, own), eta)[0]

    def row_precision(self, loadings: Array, curvature: Array, eta: Array) -> Array:
        """The (k, k, n) curvature in each row's z, from that in each cell's η."""
        return small.weighted_outer(loadings.T, curvature[:, 0])

    def own_terms(self, cells: Cells, free: Array, eta: Array, design: Array, weights: Array) -> OwnTerms:
        """For a (P, n) design and (n,) weights. By default the information is the scores' outer product."""

        def log_likelihood(free: Array) -> Array:
            prepared = self.prepare(cells, self.constrain(free))
            return cells.masked(self.log_kernel(prepared, eta) + self.log_constant(prepared))[:, 0]

        directions = jnp.broadcast_to(jnp.eye(len(free))[:, :, None], (len(free), *free.shape))
        scores = jnp.stack([jax.jvp(log_likelihood, (free,), (own,))[1] for own in directions])
        cross = jnp.zeros((len(free), len(design), free.shape[1]))
        return OwnTerms(scores @ weights, (scores[:, None] * scores[None]) @ weights, cross)


def by_column(values: Any) -> Any:
    """(..., d) values, ready to broadcast against cells."""
    return values[..., None, None]
