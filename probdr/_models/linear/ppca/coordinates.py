"""Coordinates in which the posterior is close to standard normal, for NUTS and SVI."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.pytree import Struct
from probdr._models.linear.ppca.factors import Factors, noise_floor
from probdr._models.linear.ppca.problem import Problem
from probdr._models.symmetry import Parameters


class Whitened(Struct):
    """The loadings are W = V L + B, with V the fitted axes, L lower triangular and B orthogonal to V.

    A triangular L takes out the rotation, along which a sampler would otherwise wander. Every block is then
    divided by its large-sample standard error.
    """

    problem: Problem

    @property
    def size(self) -> int:
        d, k = self.problem.guess.axes.shape
        return 1 + d + d * k

    def log_density(self, position: Array) -> Array:
        factors, log_jacobian = self._unfold(position)
        return self.problem.log_density(factors) + log_jacobian

    def read(self, position: Array) -> Parameters:
        return self.problem.parameters(self.factors(position))

    def factors(self, position: Array) -> Factors:
        """The parameters at a position, in working units."""
        return self._unfold(position)[0]

    def _unfold(self, position: Array) -> tuple[Factors, Array]:
        mean, axes, lengths, noise = self.problem.guess
        d, k = axes.shape
        # Along the axes every row informs, gaps or not. Across them, a column has only its own cells.
        n, n_across = self.problem.n, self.problem.n_cells / d
        noise_step, mean_step, steps = position[0], position[1 : 1 + d], position[1 + d :].reshape(d, k)
        spreads = jnp.sqrt(lengths**2 + noise)
        along, across = spreads / n**0.5, jnp.sqrt(noise / n_across)

        mean += across * mean_step + axes @ ((along - across) * (mean_step @ axes))

        weakness = spreads / lengths
        within = axes.T @ steps
        log_stretch = jnp.diagonal(within) * jnp.minimum(weakness**2 / (2 * n) ** 0.5, 0.5)
        lower = jnp.diag(lengths * jnp.exp(log_stretch)) + jnp.tril(along[:, None] * within * weakness[None], -1)
        loadings = axes @ lower + across * (steps - axes @ within) * weakness[None]

        # The upper triangle of `within` moves nothing, and so is given a density of its own.
        log_jacobian = log_stretch @ np.arange(k, 0, -1.0) - 0.5 * jnp.sum(jnp.triu(within, 1) ** 2)

        log_growth = noise_step * jnp.sqrt(2 / jnp.maximum(self.problem.n_cells - (n + d - k) * k, 4))
        above_floor = noise * jnp.exp(log_growth)
        noise = above_floor + noise_floor(d)
        return Factors.unscaled(mean, loadings, noise), log_jacobian + jnp.log(above_floor / noise)
