"""One step of parameter-expanded EM for rows with gaps (Liu, Rubin and Wu, 1998).

Each column is regressed on u = (z, 1) over the rows that observe it. The regression is solved for the change
in its coefficients, from residuals, so that small noise is not lost between large terms.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from probdr._core.blocks import product_in_runs, sum_blocks
from probdr._core.kernel import epsilon
from probdr._linalg import small
from probdr._models.linear.units import WorkingTable
from probdr._models.linear_latent.factors import Factors, noise_floor


class _Sums(NamedTuple):
    """The E step's weighted sums over rows. Those with a last axis of d use only the rows that observe each column."""

    deviance: Array  # Of −2 log-density, in units of the noise.
    outer: Array  # (k + 1, k + 1, d), of E[u] E[u]ᵀ.
    covariance: Array  # (k, k, d), of Cov[z].
    cross: Array  # (k + 1, d), of E[u] times the residual.
    residual: Array  # (d,), of the squared residual, in units of the noise.
    leverage: Array  # (d,), of wᵀ Cov[z] w, likewise; or their total, where σ² is shared.
    moments: Array  # (k + 1, k + 1), of E[uuᵀ].


def em_step(table: WorkingTable, factors: Factors) -> tuple[Array, Factors, Array]:
    """Return the negative log-likelihood at `factors`, the next point, and an estimate of the step's gain in nats.

    The M step is docs/pca.md, eq. 8 and 9.
    """
    d, k = factors.loadings.shape
    sums = _expect(table, factors)
    counts, old_noise = sums.outer[k, k], factors.noise_variance

    normal = sums.outer + jnp.pad(sums.covariance, ((0, 1), (0, 1), (0, 0)))
    normal += 16 * epsilon() * jnp.eye(k + 1)[:, :, None] * normal  # Damping keeps a singular system finite.
    pull = jnp.sum(sums.covariance * factors.design.T[None], axis=1)
    root = small.inverse_root(normal, least_pivot=epsilon() ** 2)
    slope = small.whiten(root, sums.cross - jnp.pad(pull, ((0, 1), (0, 0))))
    change, explained = jnp.sqrt(old_noise).reshape(1, -1) * small.colour(root, slope), jnp.sum(slope**2, axis=0)
    loadings, mean = factors.loadings + change[:k].T, factors.mean + change[k]
    if factors.per_column:
        noise, rest = rescale_noise(old_noise, sums.residual - explained, sums.leverage, counts)
    else:
        shrinkage = (jnp.sum(sums.residual - explained) + sums.leverage) / counts.sum()
        noise = jnp.maximum(jnp.maximum(shrinkage, epsilon() ** 0.5) * old_noise, noise_floor(d))
        rest = counts.sum() / 4 * jnp.log(noise / old_noise) ** 2

    # Parameter expansion: fit a mean and covariance to z, and absorb them into the model (docs/pca.md, eq. 10).
    n = sums.moments[k, k]
    centre = sums.moments[k, :k] / n
    spread = sums.moments[:k, :k] / n - jnp.outer(centre, centre)
    expanded = loadings @ small.cholesky(spread, least_pivot=epsilon()).T
    image = Factors.unscaled(mean + loadings @ centre, expanded, noise)

    # The gain is estimated from the step's size. Near the maximum, a difference of likelihoods is rounding error.
    regression = jnp.sum(explained / 2 - 4 * epsilon() ** 2 * counts * d / old_noise)
    rest += n / 2 * jnp.sum(centre**2) + n / 4 * jnp.sum((spread - jnp.eye(k)) ** 2)
    gain = jnp.maximum(regression, 0) + jnp.maximum(rest - 16 * epsilon() ** 2 * counts.sum(), 0)
    return (sums.deviance + jnp.sum(counts * jnp.log(old_noise))) / 2, image, gain


def rescale_noise(noise: Array, residual: Array, leverage: Array, counts: Array) -> tuple[Array, Array]:
    """Update each column's noise variance (docs/factor-analysis.md, eq. 4), and estimate the gain in nats.

    EM divides the squared residuals by the count, and slows down as a variance nears zero. This step divides by the
    degrees of freedom (MacKay, 1992), so the variance falls geometrically, until it is too small to matter.
    """
    share = jnp.maximum(1 - leverage / counts, epsilon())
    ratio = jnp.clip(residual / counts / share, 0.01, 100)
    least = jnp.minimum(max(epsilon() ** 0.5, 1e-6) / share, 1)
    following = jnp.maximum(noise * jnp.maximum(ratio, least), noise_floor(len(noise)))
    rounding = 16 * epsilon() * (1 / share + (len(noise) / noise) ** 0.5 / counts**0.5)
    return following, jnp.sum(counts * share / 4 * jnp.maximum(jnp.abs(jnp.log(following / noise)) - rounding, 0) ** 2)


def _expect(table: WorkingTable, factors: Factors) -> _Sums:
    """The E step. A bias in a sum of equal terms would leave a gain that grows with n, and EM would never stop."""
    d, k = factors.loadings.shape

    def of_block(block: tuple[Array, Array, Array], real: Array) -> _Sums:
        rows, observed, weights = block
        weights = weights * real
        latent = factors.condition(rows, observed)
        u = jnp.vstack([latent.mean.T, jnp.ones(len(rows))])
        weighted = u * weights[None]
        covariance = small.inverse(latent.root) * weights[None, None]
        mask = observed.astype(rows.dtype)
        if factors.per_column:  # As sums of squares, so that a leverage near 1 keeps its distance from 1.
            terms = mask * sum((latent.root[j].T @ factors.design.T) ** 2 for j in range(k))
            leverage = product_in_runs(weights, terms)
        else:  # Over a row's observed cells, Σ wᵀ Cov[z] w = σ² (k − tr Cov[z]).
            leverage = k * weights.sum() - small.diagonal(covariance).sum()
        return _Sums(
            deviance=weights @ (latent.distance + latent.log_normalizer),
            outer=product_in_runs(weighted[:, None] * u[None], mask),
            covariance=product_in_runs(covariance, mask),
            cross=weighted @ latent.residual,
            residual=weights @ latent.residual**2,
            leverage=leverage,
            moments=product_in_runs(weighted, u.T) + jnp.pad(covariance.sum(axis=-1), (0, 1)),
        )

    return table.shards.total(sum_blocks(of_block, (table.rows, table.observed, table.weights), d + (k + 1) ** 2))
