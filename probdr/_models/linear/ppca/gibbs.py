"""The Gibbs sweep. Two moves that leave the likelihood unchanged make its draws nearly independent."""

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.pytree import Struct
from probdr._linalg.lowrank import condition
from probdr._models.linear.ppca.coordinates import Whitened
from probdr._models.linear.ppca.factors import Factors, noise_floor
from probdr._models.linear.ppca.problem import Problem
from probdr._models.symmetry import Parameters
from probdr._models.variates import bartlett_factor, inverse_gaussian_step


class Sweep(Struct):
    problem: Problem

    def start(self, key: Array) -> Factors:
        coordinates = Whitened(self.problem)
        return coordinates.factors(2 * jax.random.normal(key, (coordinates.size,)))

    def step(self, key: Array, factors: Factors) -> Factors:
        problem, keys = self.problem, jax.random.split(key, 6)
        z = problem.condition(factors).draw(self._noise(keys[0], keys[1]))
        z = self._shift(keys[2], z, factors)
        z, prior_root = problem.priors.loadings.rescale(keys[3], z, factors.loadings, problem.n)
        mean, loadings = self._regress(keys[4], z, prior_root, factors.noise_variance)

        errors = problem.rows - z @ loadings.T - problem.ones[:, None] * mean[None]
        misfit = jnp.sum(errors**2, where=problem.observed)
        precision = 1 / jnp.asarray(problem.priors.noise_scale) ** 2
        noise = inverse_gaussian_step(keys[5], factors.noise_variance, 1 - problem.n_cells, precision, misfit)
        return Factors.unscaled(mean, loadings, jnp.maximum(noise, noise_floor(len(mean))))

    def read(self, factors: Factors) -> Parameters:
        return self.problem.parameters(factors)

    def _noise(self, key: Array, hidden_key: Array) -> Array:
        """Standard normal noise for z. Rows that are zero count only through zᵀz, so k stand for them all."""
        m, k = len(self.problem.rows), len(self.problem.guess.lengths)
        if m == self.problem.n:
            return jax.random.normal(key, (m, k))
        hidden = bartlett_factor(hidden_key, self.problem.n - (m - k), k)
        return jnp.vstack([jax.random.normal(key, (m - k, k)), hidden])

    def _shift(self, key: Array, z: Array, factors: Factors) -> Array:
        """Draw the δ of z + δ and mean − Wδ. The mean is drawn afresh next, so only z is moved."""
        ones, n, scale = self.problem.ones, self.problem.n, self.problem.priors.mean_scale
        centre = ones @ z / n
        target = (factors.mean + factors.loadings @ centre) / scale
        shift = condition(factors.loadings / (scale * n**0.5), target[None])
        return z + ones[:, None] * (shift.draw(jax.random.normal(key, shift.mean.shape)) / n**0.5 - centre[None])

    def _regress(self, key: Array, z: Array, prior_root: Array, noise_variance: Array) -> tuple[Array, Array]:
        """Draw each column's mean and loadings, by a Bayesian regression on z."""
        problem, deviation = self.problem, jnp.sqrt(noise_variance)
        design = jnp.column_stack([problem.ones * problem.priors.mean_scale, z @ prior_root])
        observed = None if problem.observed is None else problem.observed.T
        regression = condition(design / deviation, problem.rows.T / deviation, observed)
        coefficients = regression.draw(jax.random.normal(key, regression.mean.shape))
        return coefficients[:, 0] * problem.priors.mean_scale, coefficients[:, 1:] @ prior_root.T
