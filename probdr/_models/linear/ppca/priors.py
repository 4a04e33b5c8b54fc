"""Priors, each with the part of the Gibbs sweep that depends on it.

The likelihood cannot tell (z, W) from (zA, WA⁻ᵀ), so only the priors hold the scale of z. Plain Gibbs crawls
along that direction; each prior on the loadings therefore brings a move that draws A (Liu and Wu, 1999).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.pytree import Struct
from probdr._linalg import small
from probdr._linalg.orthogonal import orthonormalize
from probdr._models.variates import STEP_NOISE, bartlett_factor, bartlett_noise, inverse_gaussian_step, standard_normals

_LEARNED_WIDTH = 0.3


class FixedScale(Struct):
    """Independent normal loadings, with deviation `scale`."""

    scale: float | Array

    def log_density(self, loadings: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(loadings, scale=self.scale).sum(axis=(-2, -1))

    def sample(self, key: Array, d: int, k: int) -> Array:
        return self.scale * jax.random.normal(key, (d, k))

    def rescale_noise(self, k: int) -> tuple[int, ...]:
        return k + STEP_NOISE, k

    def rescale(self, noise: Array, z: Array, loadings: Array, n: int) -> tuple[Array, Array]:
        """Stretch z along random axes. Also return a root of the prior covariance of a row of loadings."""
        d, k = loadings.shape
        axes = orthonormalize(noise[:k])
        z, loadings = z @ axes, loadings @ axes / self.scale
        sizes = jnp.sum(z**2, axis=0), jnp.sum(loadings**2, axis=0)
        stretch = inverse_gaussian_step(noise[k:], jnp.ones(k), n - d, *sizes)
        return z * jnp.sqrt(stretch)[None], self.scale * jnp.eye(k)


class LearnedScale(Struct):
    """Normal rows of loadings, whose precision Λ is itself Wishart(k, I / scale²): a matrix Cauchy prior.

    One normal prior for all components inflates the weak ones and shrinks the strong ones when rows are few,
    and the regions then cover too little. This prior learns a size for each direction.
    """

    scale: float | Array

    def log_density(self, loadings: Array) -> Array:
        d, k = loadings.shape[-2:]
        log_gamma = jax.scipy.special.multigammaln
        constant = log_gamma((k + d) / 2, k) - log_gamma(k / 2, k) - d * k * jnp.log(jnp.pi**0.5 * self.scale)
        return constant - (k + d) / 2 * small.log_determinant(self._inverse_root(loadings))

    def sample(self, key: Array, d: int, k: int) -> Array:
        precision_noise, normal = standard_normals(key, bartlett_noise(k), (d, k))
        factor = bartlett_factor(precision_noise, k)
        return self.scale * normal @ small.inverse_root(factor.T @ factor)

    def rescale_noise(self, k: int) -> tuple[int, ...]:
        return 2, *bartlett_noise(k)

    def rescale(self, noise: Array, z: Array, loadings: Array, n: int) -> tuple[Array, Array]:
        """Draw Λ given W, then A given z and Λ. Return zA, and a root of the new Λ⁻¹."""
        d, k = loadings.shape
        factor = bartlett_factor(noise[0], k + d) @ self._inverse_root(loadings)  # scale² Λ = FᵀF
        stretch = (bartlett_factor(noise[1], n + k) @ small.inverse_root(z.T @ z + factor.T @ factor)).T
        factor = factor @ stretch
        return z @ stretch, self.scale * small.inverse_root(factor.T @ factor, least_pivot=1e-30).T

    def _inverse_root(self, loadings: Array) -> Array:
        """Of I + WᵀW / scale², with any leading axes of W moved last."""
        w = loadings / self.scale
        k = w.shape[-1]
        matrices = w.mT @ w + jnp.broadcast_to(jnp.eye(k), (*w.shape[:-2], k, k))
        return small.inverse_root(jnp.moveaxis(matrices, (-2, -1), (0, 1)), least_pivot=1.0)


class Priors(NamedTuple):
    """The loadings' prior, σ ~ half-normal(`noise_scale`), and mean ~ normal(centre, `mean_scale`)."""

    loadings: FixedScale | LearnedScale
    noise_scale: float | Array
    mean_scale: float | Array

    @classmethod
    def for_data(cls, scale: float | Array | None, noise_scale: float | Array | None, unit: Array, d: int) -> "Priors":
        """From a model's settings, for d columns whose root mean square deviation is `unit`."""
        loadings = LearnedScale(_LEARNED_WIDTH * unit) if scale is None else FixedScale(scale)
        return cls(loadings, unit if noise_scale is None else noise_scale, unit * d**0.5)

    @classmethod
    def for_simulation(cls, scale: float | Array | None, noise_scale: float | Array | None) -> "Priors":
        scale = 1.0 if scale is None else scale
        return cls(FixedScale(scale), 1.0 if noise_scale is None else noise_scale, scale)
