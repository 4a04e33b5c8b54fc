"""Cells that take one of a few levels, by a logistic link. Each is encoded as the position of its level."""

import abc
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.kernel import epsilon, float_dtype
from probdr._data.coding import is_level
from probdr._linalg import small
from probdr._linalg.norms import safe_sqrt
from probdr._models.framework.comparison import ColumnKind
from probdr._models.linear_latent.families.base import Cells, Family, Own, OwnTerms, by_column

_NEVER = -1e30
"""The logit of a level that pads a column out to the most that its block has."""


class Levelled(Family):
    """A likelihood that is given by the chance of each of at most L levels."""

    support: ClassVar = "its levels"
    kind: ClassVar[ColumnKind] = "ordered"
    has_levels: ClassVar = True
    link_unit: ClassVar = 2.0
    mean_scale: ClassVar = 2.5
    """Levels say little about the size of their logits, all of which can grow together. So with few rows, wider priors
    on the mean and the coefficients inflate the loadings too, and the regions come out too small."""

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """(d,): the levels of each column."""
        return np.array(list(map(len, self.codes)), np.int32)

    @property
    def exists(self) -> np.ndarray:
        """(L, d): which levels each column has."""
        return np.arange(self.sizes.max())[:, None] < self.sizes[None]

    @property
    def numbers(self) -> np.ndarray:
        """(L, d, 1, 1): the codes. The last of a column's is repeated as padding."""
        padded = [own + own[-1:] * (self.sizes.max() - len(own)) for own in self.codes]
        return by_column(np.array(padded, float_dtype()).T)

    @abc.abstractmethod
    def chances(self, own: Own, eta: Array) -> Array:
        """(L, d, node, row)."""

    def indicators(self, values: Array) -> Array:
        """(L, d, 1, n): which level each cell has."""
        return values[None] == by_column(np.arange(self.sizes.max(), dtype=float_dtype())[:, None])

    def encode(self, numbers: Array) -> tuple[Array, Array]:
        is_own = is_level(lax.stop_gradient(numbers)[None], self.numbers) & by_column(self.exists)
        positions = by_column(np.arange(1, len(is_own) + 1, dtype=float_dtype())[:, None])
        found = small.add_down(jnp.where(is_own, positions, 0))
        return jnp.maximum(found - 1, 0), found > 0

    def sample(self, key: Array, cells: Cells, own: Own, eta: Array) -> Array:
        chances = self.chances(own, eta)
        return self.quantile(chances, jax.random.uniform(key, (1, *chances.shape[1:]), minval=epsilon()))

    def quantile(self, chances: Array, prob: Any) -> Array:
        """The first level at which the chances add up to `prob`."""
        positions = jnp.sum(jnp.cumsum(chances, axis=0)[:-1] < prob, axis=0)
        return self._pick(positions)

    def expectations(self, cells: Cells, own: Own, eta: Array, origin: Any) -> Array:
        return self.chances(own, eta)

    def summarize(self, expectations: Array, origin: Any) -> tuple[Array, Array]:
        steps = self.numbers - self.numbers[:1]
        mean = jnp.sum(expectations * steps, axis=0)
        return self.numbers[0] + mean, safe_sqrt(jnp.sum(expectations * (steps - mean[None]) ** 2, axis=0))

    def tallies(self, cells: Cells) -> Array:
        offsets = jnp.broadcast_to(cells.offset, cells.values.shape)[None]
        return jnp.concatenate([self.indicators(cells.values), offsets])

    def _shares(self, means: Array, counts: Array) -> Array:
        """(L, d): of each level, as if each had half a cell more."""
        return (means[:-1] * counts[None] + 0.5 * self.exists) / (counts + 0.5 * self.sizes)[None]

    def _pick(self, positions: Array) -> Array:
        return jnp.sum(jnp.where(self.indicators(positions), self.numbers, 0), axis=0)


class Bernoulli(Levelled):
    """The later of two levels has probability σ(η)."""

    def prepare(self, cells: Cells, own: Own) -> Any:
        return cells.values

    def log_kernel(self, prepared: Any, eta: Array) -> Array:
        return jax.nn.log_sigmoid((2 * prepared - 1) * eta)

    def derivatives(self, prepared: Any, eta: Array) -> tuple[Array, Array]:
        sign = 2 * prepared - 1
        other = jax.nn.sigmoid(-sign * eta)
        return sign * other, other * (1 - other)

    def chances(self, own: Own, eta: Array) -> Array:
        return jax.nn.sigmoid(jnp.stack([-eta, eta]))

    def baseline(self, means: Array, counts: Array) -> tuple[Array, Array]:
        shares = self._shares(means, counts)
        return jnp.log(shares[1] / shares[0]) - means[-1], self.unconstrain({})


class Ordinal(Levelled):
    """P(y ≥ l) = σ(η − tₗ): the graded response model (Samejima, 1969).

    The chance of a level between the thresholds a and b is σ(η − a) σ(b − η) (1 − exp(a − b)). The free coordinates are
    the logarithms of the gaps between thresholds, which have a mean of zero while η has an intercept.
    """

    @property
    def n_free(self) -> int:
        return int(self.sizes.max()) - 2

    @property
    def _prior_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((self.n_free, 1)), np.full((self.n_free, 1), 1.5)

    def prepare(self, cells: Cells, own: Own) -> Any:
        """Each cell's two thresholds, and whether it has each. The first and the last level have one."""
        thresholds, is_own = by_column(own["thresholds"].T), self.indicators(cells.values)
        low, high = (small.add_down(jnp.where(part, thresholds, 0)) for part in (is_own[1:], is_own[:-1]))
        return low, high, cells.values > 0, cells.values < by_column(self.sizes - 1)

    def log_kernel(self, prepared: Any, eta: Array) -> Array:
        low, high, has_low, has_high = prepared
        return has_low * jax.nn.log_sigmoid(eta - low) + has_high * jax.nn.log_sigmoid(high - eta)

    def log_constant(self, prepared: Any) -> Any:
        low, high, has_low, has_high = prepared
        return (has_low & has_high) * jnp.log(-jnp.expm1(-jnp.maximum(high - low, epsilon())))

    def derivatives(self, prepared: Any, eta: Array) -> tuple[Array, Array]:
        up, down = self._pulls(prepared, eta)
        return up - down, up * (1 - up) + down * (1 - down)

    def chances(self, own: Own, eta: Array) -> Array:
        reached = jax.nn.sigmoid(eta[None] - by_column(own["thresholds"].T)) * by_column(self.exists[1:])
        ends = jnp.ones_like(reached[:1])
        return jnp.maximum(jnp.concatenate([ends, reached]) - jnp.concatenate([reached, 0 * ends]), 0)

    def constrain(self, free: Array) -> Own:
        return {"thresholds": jnp.sum(self._spacing * jnp.exp(free)[None], axis=1).T}

    def unconstrain(self, own: Own) -> Array:
        gaps = jnp.diff(own["thresholds"].T, axis=0)
        return jnp.log(jnp.where(self.exists[2:], jnp.maximum(gaps, epsilon()), 1))

    def middle(self, own: Own) -> Array:
        """(d,): the mean of each column's thresholds."""
        return jnp.sum(own["thresholds"].T * self.exists[1:], axis=0) / (self.sizes - 1)

    def baseline(self, means: Array, counts: Array) -> tuple[Array, Array]:
        below = jnp.where(self.exists[1:], jnp.cumsum(self._shares(means, counts), axis=0)[:-1], 0.5)
        own = {"thresholds": jax.scipy.special.logit(below).T}
        return -self.middle(own) - means[-1], self.unconstrain(own)

    def own_terms(self, cells: Cells, free: Array, eta: Array, design: Array, weights: Array) -> OwnTerms:
        """The likelihood is concave in the thresholds, so its curvature there is carried over by the chain rule."""
        up, down = self._pulls(self.prepare(cells, self.constrain(free)), eta)
        is_own, gaps = self.indicators(cells.values), jnp.exp(free)

        def by_threshold(from_above: Array, from_below: Array) -> Array:
            terms = jnp.where(is_own[1:], from_above[None], jnp.where(is_own[:-1], from_below[None], 0))
            return cells.masked(terms)[:, :, 0]

        slopes = by_threshold(-up, down) @ weights
        curvatures = by_threshold(up * (1 - up), down * (1 - down)) @ (design * weights[None]).T
        counts = cells.masked(is_own[1:-1].astype(weights.dtype))[:, :, 0] @ weights * self.exists[2:]
        moves, of_gaps = self._spacing * gaps[None], gaps / jnp.expm1(gaps)
        information = jnp.einsum("lad,ld,lbd->abd", moves, curvatures[:, :, 0], moves)
        information += jnp.eye(len(free))[:, :, None] * (counts * of_gaps * (of_gaps + gaps))[None]
        gradient = jnp.sum(moves * slopes[:, None], axis=0) + counts * of_gaps
        return OwnTerms(gradient, information, -jnp.einsum("lad,ldp->apd", moves, curvatures))

    @property
    def _spacing(self) -> np.ndarray:
        """(L − 1, L − 2, d): how each threshold moves with each gap."""
        is_past = np.tri(self.n_free + 1, self.n_free, -1)[:, :, None] * self.exists[1:, None]
        centred = is_past - is_past.sum(axis=0, keepdims=True) / (self.sizes - 1)
        return (centred * self.exists[1:, None]).astype(float_dtype())

    @staticmethod
    def _pulls(prepared: Any, eta: Array) -> tuple[Array, Array]:
        """The slopes with which a cell's lower threshold pushes η up, and its upper one pushes η down."""
        low, high, has_low, has_high = prepared
        return has_low * jax.nn.sigmoid(low - eta), has_high * jax.nn.sigmoid(eta - high)


class Categorical(Levelled):
    """The chances are the softmax of one η for each level, which has the axes (level, column, node, row)."""

    kind: ClassVar = "unordered"
    mean_scale: ClassVar = Levelled.mean_scale / 2**0.5
    coefficient_scale: ClassVar = Levelled.coefficient_scale / 2**0.5
    """So that the log odds of any two levels have a binary column's prior."""

    @classmethod
    def n_outputs(cls, n_levels: int) -> int:
        return n_levels

    @property
    def outputs(self) -> np.ndarray:
        return self.first_outputs[None] + np.arange(self.sizes.max())[:, None] * self.exists

    def prepare(self, cells: Cells, own: Own) -> Any:
        return self.indicators(cells.values)

    def log_kernel(self, prepared: Any, eta: Array) -> Array:
        logits = self._less_the_largest(eta)
        return small.add_down(jnp.where(prepared, logits, 0)) - jnp.log(small.add_down(jnp.exp(logits)))

    def derivatives(self, prepared: Any, eta: Array) -> tuple[Array, Array]:
        """The curvature is that in each level's η alone."""
        chances = self.chances({}, eta)
        return prepared - chances, chances * (1 - chances)

    def row_precision(self, loadings: Array, curvature: Array, eta: Array) -> Array:
        """The covariance of the loadings under the chances. A gap is where no level has any curvature."""
        chances = (self.chances({}, eta) * (small.add_down(curvature) > 0)[None])[:, :, 0]
        means = jnp.einsum("ldk,ldn->dkn", loadings, chances)
        second = small.weighted_outer(loadings.reshape(-1, loadings.shape[-1]).T, chances.reshape(-1, eta.shape[-1]))
        return second - small.add_down(means[:, :, None] * means[:, None])

    def chances(self, own: Own, eta: Array) -> Array:
        odds = jnp.exp(self._less_the_largest(eta))
        return odds / small.add_down(odds)[None]

    def summarize(self, expectations: Array, origin: Any) -> tuple[Array, Array]:
        """The likeliest level is imputed."""
        return self._pick(jnp.argmax(expectations, axis=0)), super().summarize(expectations, origin)[1]

    def baseline(self, means: Array, counts: Array) -> tuple[Array, Array]:
        logs = jnp.log(jnp.where(self.exists, self._shares(means, counts), 1))
        return logs - (logs.sum(axis=0) / self.sizes)[None], self.unconstrain({})

    def _less_the_largest(self, eta: Array) -> Array:
        logits = jnp.where(by_column(self.exists), eta, _NEVER)
        return logits - small.largest_down(lax.stop_gradient(logits))[None]
