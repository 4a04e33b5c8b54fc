"""The posterior of two views, in working units: what the Gibbs sweep and the gradient samplers share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.kernel import kernel
from probdr._core.pytree import Struct, static
from probdr._data.rows import Rows
from probdr._linalg.dense import Gaps, Pattern, inverse_root
from probdr._linalg.orthogonal import complete_basis
from probdr._models.linear.latent.priors import Priors
from probdr._models.linear.latent.problem import fold_table
from probdr._models.linear.pcca.form import balance
from probdr._models.linear.pcca.priors import NoisePrior
from probdr._models.linear.pcca.views import Views, root_of
from probdr._models.linear.units import Units, tabulate
from probdr._models.symmetry import Parameters


class Guess(NamedTuple):
    """A point well inside the posterior.

    Attributes:
        root: (D, D), a root of the covariance of the rows.
        bases: For each view, the square matrix that generates it from uncorrelated variates, the canonical first.
        correlations: (k,), away from 0 and 1.
    """

    mean: Array
    root: Array
    bases: tuple[Array, ...]
    correlations: Array


class Problem(Struct):
    """Data and priors. `rows`, `ones` and `n` are those of the one-view problem, for both views side by side."""

    rows: Array
    ones: Array
    observed: Array | None
    units: Units
    priors: Priors
    guess: Guess
    n: int = static()

    @property
    def width(self) -> int:
        return len(self.guess.bases[0])

    def noise_prior(self, view: slice) -> NoisePrior:
        return NoisePrior(jnp.asarray(self.priors.noise_scale)[view])

    def log_density(self, views: Views) -> Array:
        """The log-posterior, up to a constant."""
        residuals = self.rows - self.ones[:, None] * views.mean[None]
        if self.observed is None:
            whole = Pattern.of(views.covariance, jnp.ones(len(views.mean), bool))
            log_likelihood = -0.5 * (jnp.sum((residuals @ whole.root.T) ** 2) + self.n * whole.log_normalizer)
        else:
            log_likelihood = Gaps(self.observed, self.width).map(Pattern.log_density, views.covariance, residuals).sum()
        log_prior = sum(self.noise_prior(view).log_density(views.noise[view, view]) for view in views.parts)
        log_prior += self.priors.loadings.log_density(views.loadings)
        return log_likelihood + log_prior - 0.5 * jnp.sum((views.mean / self.priors.mean_scale) ** 2)

    def parameters(self, views: Views) -> Parameters:
        return views.from_working(self.units).fields


@kernel()
def pose(
    data: Rows, best: Views, is_sound: Array, scale: float | Array | None, noise_scale: float | Array | None
) -> Problem:
    """Set up the posterior, from a model's settings and the likelihood's maximum."""
    table = tabulate(data, standardize=True)
    (n, d), units = table.rows.shape, table.units
    priors = jax.tree.map(lambda size: size / units.spread, Priors.for_data(scale, noise_scale, units.spread, d))
    rows, ones = fold_table(table, best.loadings.shape[1])
    guess = _guess(best.to_working(units), n, jnp.where(is_sound & (n > 2 * d), 0, d / (n + d)))
    return Problem(rows, ones, table.observed, units, priors, guess, n)


def _guess(best: Views, n: int, share: Array) -> Guess:
    """With few rows the maximum lies at the posterior's edge, so move that `share` of the way to independence."""
    d = len(best.mean)
    noise = (1 - share) * best.noise + share * jnp.eye(d)
    views, correlations = balance(best.replace(loadings=jnp.sqrt(1 - share) * best.loadings, noise=noise))
    covariance, bases = views.covariance, []
    for view in views.parts:
        root = inverse_root(covariance[view, view])
        bases.append(covariance[view, view] @ root.T @ complete_basis(root @ views.loadings[view]))
    least = min((d / n) ** 0.5 / 2, 0.5)
    return Guess(views.mean, root_of(covariance), tuple(bases), jnp.maximum(correlations, least))
