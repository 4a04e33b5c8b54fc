"""The linear Gaussian model itself: x = mean + scale · (W z + σ e), with z and e standard normal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.kernel import epsilon
from probdr._linalg.lowrank import Conditional, condition, evidence
from probdr._linalg.norms import safe_sqrt
from probdr._models.linear.units import Units


class Factors(NamedTuple):
    """The parameters: (d,), (d,), (d, k) and a scalar. In working units, the scale is all ones."""

    mean: Array
    scale: Array
    loadings: Array
    noise_variance: Array

    @classmethod
    def unscaled(cls, mean: Array, loadings: Array, noise_variance: Array) -> "Factors":
        return cls(mean, jnp.ones_like(mean), loadings, noise_variance)

    @property
    def deviations(self) -> Array:
        """The (d,) standard deviations of the noise, in the rows' units."""
        return self.scale * jnp.sqrt(self.noise_variance)

    def condition(self, rows: Array, observed: Array | None) -> Conditional:
        """z given each row. The residuals are in units of the noise."""
        return condition(*self._in_noise_units(rows), observed)

    def log_density(self, rows: Array, observed: Array | None) -> Array:
        """The (n,) log-densities of the rows' observed cells."""
        distance, log_normalizer = evidence(*self._in_noise_units(rows), observed)
        logs = jnp.log(self.deviations)
        return -0.5 * (distance + log_normalizer) - (logs.sum() if observed is None else observed @ logs)

    def _in_noise_units(self, rows: Array) -> tuple[Array, Array]:
        return self.loadings / jnp.sqrt(self.noise_variance), (rows - self.mean[None]) / self.deviations[None]

    def decode(self, z: Array) -> Array:
        """The expected rows at (n, k) coordinates."""
        return self.mean[None] + self.scale[None] * (z @ self.loadings.T)

    def predict(self, latent: Conditional) -> tuple[Array, Array]:
        """The (n, d) mean and deviation of a fresh reading of each cell."""
        signal = jnp.maximum(latent.weigh(self.loadings, self.loadings), 0)
        return self.decode(latent.mean), self.scale[None] * safe_sqrt(signal + self.noise_variance)

    def simulate(self, key: Array, n: int) -> tuple[Array, Array]:
        """(n, k) coordinates, and the (n, d) rows that they generate."""
        d, k = self.loadings.shape
        normal = jax.random.normal(key, (n, k + d))
        return normal[:, :k], self.decode(normal[:, :k]) + self.deviations[None] * normal[:, k:]

    def to_working(self, units: Units) -> "Factors":
        """Exact where the scales are in proportion. Otherwise the noise is averaged, which serves as a start."""
        conversion = self.scale / units.scale / units.unit
        mean = (self.mean - units.mean) / (units.scale * units.unit)
        noise_variance = jnp.mean((jnp.sqrt(self.noise_variance) * conversion) ** 2)
        return Factors.unscaled(mean, conversion[:, None] * self.loadings, noise_variance)

    def from_working(self, units: Units) -> "Factors":
        mean = units.mean + units.scale * units.unit * self.mean
        return Factors(mean, units.scale, units.unit * self.loadings, units.unit**2 * self.noise_variance)


def noise_floor(d: int) -> float:
    """The least noise variance in working units. Below it, residuals would be mostly rounding error."""
    return (32 * epsilon()) ** 2 * d
