"""What the general route asks of the NumPyro distribution of a row's cells, where NumPyro's own answer will not do."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

_N_SIMULATED = 256
_STIRLING_FROM = 16


def support_of(cells: Any) -> Any:
    """A distribution's support, which a user's own class may have left out."""
    from numpyro.distributions import constraints

    return cells.support or constraints.real


def is_possible(cells: Any, values: Array) -> Array:
    """Which of the values are in the support. Those of a discrete distribution must also fit an integer."""
    support = support_of(cells)
    return support(values) & (values.astype(int) == values) if support.is_discrete else support(values)


def log_prob(cells: Any, values: Array) -> Array:
    """The log-likelihood of each of a row's values, which are floats even where the distribution takes integers."""
    from numpyro.distributions import Poisson

    if not support_of(cells).is_discrete:
        return cells.log_prob(values)
    impossible = jnp.where(is_possible(cells, values), 0, -jnp.inf)
    return impossible + (_poisson(cells.rate, values) if type(cells) is Poisson else cells.log_prob(values.astype(int)))


def _poisson(rate: Array, counts: Array) -> Array:
    """In the saddle-point form (Loader, 2000), whose terms stay small where the rate is near a large count.

    NumPyro's form loses a tenth of a nat in float32 at a count of 10⁵, and its higher derivatives overflow at the tiny
    rates of a rare column's zeros.
    """
    some = jnp.maximum(counts, 1)
    stirling = -jnp.log(2 * math.pi * some) / 2 - (1 - 1 / (30 * some**2)) / (12 * some)
    at_the_peak = jnp.where(counts < _STIRLING_FROM, counts * (jnp.log(some) - 1) - gammaln(counts + 1), stirling)
    return counts * jnp.log(jnp.where(counts > 0, rate / some, 1)) + (counts - rate) + at_the_peak


def moments(cells: Any) -> tuple[Array, Array]:
    """Each cell's mean and variance: of its code if it is a category, and by simulation if NumPyro has none."""
    from numpyro.distributions import CategoricalLogits, CategoricalProbs

    if isinstance(cells, CategoricalProbs | CategoricalLogits):
        codes = jnp.arange(cells.probs.shape[-1], dtype=float)
        mean = cells.probs @ codes
        return mean, jnp.sum(cells.probs * (codes[None] - mean[:, None]) ** 2, axis=1)
    try:
        mean, variance = cells.mean, cells.variance
    except NotImplementedError:
        draws = cells.sample(jax.random.key(0), (_N_SIMULATED,))
        mean, variance = draws.mean(axis=0), draws.var(axis=0)
    zeros = jnp.zeros(cells.batch_shape)
    return zeros + mean, zeros + variance
