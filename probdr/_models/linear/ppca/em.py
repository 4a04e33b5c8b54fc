"""One step of parameter-expanded EM for rows with gaps (Liu, Rubin and Wu, 1998).

Each column is regressed on u = (z, 1) over the rows that observe it. The regression is solved for the change
in its coefficients, from residuals, so that small noise is not lost between large terms.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from probdr._core.blocks import sum_blocks
from probdr._core.kernel import epsilon
from probdr._linalg import small
from probdr._models.linear.ppca.factors import Factors, noise_floor
from probdr._models.linear.units import Table


class _Sums(NamedTuple):
    """Weighted sums over rows. Those with a last axis of d take in only the rows that observe that column."""

    deviance: Array  # Of −2 log-density, in units of the noise.
    outer: Array  # (k + 1, k + 1, d), of E[u] E[u]ᵀ.
    covariance: Array  # (k, k, d), of Cov[z].
    cross: Array  # (k + 1, d), of E[u] times the residual.
    misfit: Array  # Of the expected squared error, in units of the noise.
    moments: Array  # (k + 1, k + 1), of E[uuᵀ].


def em_step(table: Table, factors: Factors) -> tuple[Array, Factors, Array]:
    """The negative log-likelihood at `factors`, the next point, and the nats that the step is sure to gain."""
    d, k = factors.loadings.shape
    sums = _expect(table, factors)
    n_cells = jnp.sum(sums.outer[k, k])
    deviation = jnp.sqrt(factors.noise_variance)

    normal = sums.outer + jnp.pad(sums.covariance, ((0, 1), (0, 1), (0, 0)))
    normal += 16 * epsilon() * jnp.eye(k + 1)[:, :, None] * normal  # Damping keeps a singular system finite.
    pull = jnp.sum(sums.covariance * (factors.loadings.T / deviation)[None], axis=1)
    root = small.inverse_root(normal, least_pivot=epsilon() ** 2)
    slope = small.whiten(root, sums.cross - jnp.pad(pull, ((0, 1), (0, 0))))
    change, explained = deviation * small.colour(root, slope), jnp.sum(slope**2)
    loadings, mean = factors.loadings + change[:k].T, factors.mean + change[k]
    shrinkage = jnp.maximum((sums.misfit - explained) / n_cells, epsilon() ** 0.5)
    noise = jnp.maximum(shrinkage * factors.noise_variance, noise_floor(d))

    # The expansion: fit a mean and covariance to z too, and fold them into the mean and the loadings.
    n = sums.moments[k, k]
    centre = sums.moments[k, :k] / n
    spread = sums.moments[:k, :k] / n - jnp.outer(centre, centre)
    expanded = loadings @ small.cholesky(spread, least_pivot=epsilon()).T
    image = Factors.unscaled(mean + loadings @ centre, expanded, noise)

    # Gains come from the step's size. A difference of two likelihoods would be rounding error by the end.
    regression = explained / 2 - 4 * epsilon() ** 2 * n_cells * d / factors.noise_variance
    rest = n_cells / 4 * jnp.log(noise / factors.noise_variance) ** 2
    rest += n / 2 * jnp.sum(centre**2) + n / 4 * jnp.sum((spread - jnp.eye(k)) ** 2)
    gain = jnp.maximum(regression, 0) + jnp.maximum(rest - 16 * epsilon() ** 2 * n_cells, 0)
    return (sums.deviance + n_cells * jnp.log(factors.noise_variance)) / 2, image, gain


def _expect(table: Table, factors: Factors) -> _Sums:
    d, k = factors.loadings.shape

    def of_block(block: tuple[Array, Array, Array], real: Array) -> _Sums:
        rows, observed, weights = block
        weights = weights * real
        latent = factors.condition(rows, observed)
        u = jnp.vstack([latent.mean.T, jnp.ones(len(rows))])
        weighted = u * weights[None]
        covariance = small.inverse(latent.root) * weights[None, None]
        mask = observed.astype(rows.dtype)
        # Over a row's observed cells, Σ wᵀ Cov[z] w = σ² (k − tr Cov[z]).
        misfit = weights @ (jnp.sum(latent.residual**2, axis=1) + k) - small.diagonal(covariance).sum()
        return _Sums(
            deviance=weights @ (latent.distance + latent.log_normalizer),
            outer=(weighted[:, None] * u[None]) @ mask,
            covariance=covariance @ mask,
            cross=weighted @ latent.residual,
            misfit=misfit,
            moments=weighted @ u.T + jnp.pad(covariance.sum(axis=-1), (0, 1)),
        )

    return sum_blocks(of_block, (table.rows, table.observed, table.weights), d + (k + 1) ** 2)
