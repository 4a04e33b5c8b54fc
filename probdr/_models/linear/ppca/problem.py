"""The posterior of one table, in working units: what the Gibbs sweep and the gradient samplers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.kernel import kernel
from probdr._core.pytree import Struct, static
from probdr._data.rows import Rows
from probdr._linalg.eigen import principal_axes
from probdr._linalg.lowrank import evidence
from probdr._linalg.roots import compress
from probdr._models.linear.ppca.factors import Factors, noise_floor
from probdr._models.linear.ppca.priors import Priors
from probdr._models.linear.ppca.solver import from_zero_filled
from probdr._models.linear.units import Units, tabulate
from probdr._models.symmetry import Parameters


class Guess(NamedTuple):
    """A point well inside the posterior, with loadings `axes * lengths`, none of them zero."""

    mean: Array
    axes: Array
    lengths: Array
    noise_variance: Array


class Problem(Struct):
    """Data and priors.

    Rotating the n rows of a complete table among themselves changes nothing in the model but the vector of
    ones that multiplies the mean. One such rotation leaves d + 1 rows and zeros, so a sampler's cost does
    not grow with n.

    Attributes:
        rows: (m, d).
        ones: (m,), the multiple of the mean in each row.
        observed: (m, d), or `None`.
        n: The rows of the table. If it is above m, all but the first d + 1 are zero, and k of those are held.
    """

    rows: Array
    ones: Array
    observed: Array | None
    units: Units
    priors: Priors
    guess: Guess
    n: int = static()

    @property
    def n_cells(self) -> Array:
        return (
            jnp.asarray(float(self.n * self.rows.shape[1])) if self.observed is None else self.observed.sum(dtype=float)
        )

    def in_noise_units(self, factors: Factors) -> tuple[Array, Array, Array | None]:
        """The design, targets and mask of the low-rank Gaussian."""
        deviation = jnp.sqrt(factors.noise_variance)
        targets = (self.rows - self.ones[:, None] * factors.mean[None]) / deviation
        return factors.loadings / deviation, targets, self.observed

    def log_density(self, factors: Factors) -> Array:
        """The log-posterior of the mean, the loadings and log σ², up to a constant."""
        distance, log_normalizer = evidence(*self.in_noise_units(factors))
        log_noise = jnp.log(factors.noise_variance)
        log_likelihood = -0.5 * (distance.sum() + self.n * log_normalizer.mean() + self.n_cells * log_noise)
        log_mean_prior = -0.5 * jnp.sum((factors.mean / self.priors.mean_scale) ** 2)
        log_noise_prior = 0.5 * (log_noise - factors.noise_variance / self.priors.noise_scale**2)
        return log_likelihood + log_mean_prior + log_noise_prior + self.priors.loadings.log_density(factors.loadings)

    def parameters(self, factors: Factors) -> Parameters:
        return factors.from_working(self.units)._asdict()


@kernel("k", "standardize")
def pose(
    data: Rows,
    best: Factors | None,
    k: int,
    standardize: bool,
    scale: float | Array | None,
    noise_scale: float | Array | None,
) -> Problem:
    """Set up the posterior, from a model's settings and the likelihood's maximum if that is a sound start."""
    table = tabulate(data, standardize)
    (n, d), units = data.shape, table.units
    priors = jax.tree.map(lambda size: size / units.unit, Priors.for_data(scale, noise_scale, units.unit, d))
    rows, ones = table.rows, jnp.ones(n)
    if table.observed is None and n > d + 1 + k:
        rows, ones = jnp.pad(compress(rows), ((1, k), (0, 0))), jnp.zeros(1 + d + k).at[0].set(n**0.5)
    start = from_zero_filled(table, k) if best is None else best.to_working(units)
    return Problem(rows, ones, table.observed, units, priors, _guess(start, n), n)


def _guess(best: Factors, n: int) -> Guess:
    d, k = best.loadings.shape
    axes, lengths = principal_axes(best.loadings)
    variances = lengths**2 + best.noise_variance
    # With no direction to spare, the maximum has no noise at all, which is the very edge of the posterior.
    noise = best.noise_variance if k < min(d, n - 1) else variances[min(k, n - 1) - 1] / 2
    noise = jnp.maximum(noise, noise_floor(d))
    return Guess(best.mean, axes, jnp.sqrt(jnp.maximum(variances - noise, noise * (d / n) ** 0.5)), noise)
