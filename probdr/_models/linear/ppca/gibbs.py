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
from probdr._models.variates import STEP_NOISE, bartlett_factor, bartlett_noise, inverse_gaussian_step, standard_normals


class Sweep(Struct):
    """A `Chain` whose state is the parameters, in working units."""

    problem: Problem

    def start(self, key: Array) -> Factors:
        coordinates = Whitened(self.problem)
        return coordinates.factors(2 * jax.random.normal(key, (coordinates.size,)))

    def step(self, key: Array, factors: Factors) -> Factors:
        problem, prior = self.problem, self.problem.priors.loadings
        m, (d, k) = len(problem.rows), factors.loadings.shape
        shapes = (m, k), bartlett_noise(k), (1, k), prior.rescale_noise(k), (d, k + 1), (STEP_NOISE,)
        for_z, for_zero_rows, for_shift, for_rescale, for_columns, for_variance = standard_normals(key, *shapes)

        if m < problem.n:  # Rows that are zero count only through zᵀz, so the last k can stand for them all.
            for_z = jnp.vstack([for_z[:-k], bartlett_factor(for_zero_rows, problem.n - (m - k))])
        z = condition(*problem.in_noise_units(factors)).draw(for_z)
        z = self._shift(for_shift, z, factors)
        z, prior_root = prior.rescale(for_rescale, z, factors.loadings, problem.n)
        mean, loadings, misfit = self._regress(for_columns, z, prior_root, factors.noise_variance)
        precision = 1 / jnp.asarray(problem.priors.noise_scale) ** 2
        variance = inverse_gaussian_step(for_variance, factors.noise_variance, 1 - problem.n_cells, precision, misfit)
        return Factors.unscaled(mean, loadings, jnp.maximum(variance, noise_floor(d)))

    def read(self, factors: Factors) -> Parameters:
        return self.problem.parameters(factors)

    def _shift(self, noise: Array, z: Array, factors: Factors) -> Array:
        """Draw the δ of z + δ and mean − Wδ. The mean is drawn afresh next, so only z is moved."""
        ones, n, scale = self.problem.ones, self.problem.n, self.problem.priors.mean_scale
        centre = ones @ z / n
        target = (factors.mean + factors.loadings @ centre) / scale
        shift = condition(factors.loadings / (scale * n**0.5), target[None]).draw(noise) / n**0.5
        return z + ones[:, None] * (shift - centre[None])

    def _regress(self, noise: Array, z: Array, prior_root: Array, variance: Array) -> tuple[Array, Array, Array]:
        """Draw each column's mean and loadings by a Bayesian regression on z. Also return the squared error."""
        problem, deviation = self.problem, jnp.sqrt(variance)
        design = jnp.column_stack([problem.ones * problem.priors.mean_scale, z @ prior_root])
        observed = None if problem.observed is None else problem.observed.T
        coefficients = condition(design / deviation, problem.rows.T / deviation, observed).draw(noise)
        misfit = jnp.sum((problem.rows - design @ coefficients.T) ** 2, where=problem.observed)
        return coefficients[:, 0] * problem.priors.mean_scale, coefficients[:, 1:] @ prior_root.T, misfit
