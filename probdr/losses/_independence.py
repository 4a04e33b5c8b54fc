"""How far columns are from independent.

Up to a constant, the mutual information of standardised columns u is −½ log det corr(u) less the sum of their
negentropies. Each contrast estimates a negentropy, in nats, from the mean of some G(u), which is zero for a Gaussian.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from probdr._data.centring import centre, row_weights
from probdr._data.rows import Rows, read_rows
from probdr._data.sharded import reducing_kernel
from probdr._linalg import dense
from probdr._linalg.whitening import whitener

_GAUSSIAN_LOG_COSH, _GAUSSIAN_LOG_COSH_STD = 0.374567207491438, 0.079547891179841
_TILT = 1.5
"""Of the two densities. Much past this, the super-Gaussian one cannot have unit variance."""


class Contrast(NamedTuple):
    """An estimate of negentropy.

    Attributes:
        derivatives: G(u), G′(u) and G″(u), where G has mean zero for standard normal u.
        gaussian_std: The deviation of G for such u, less the part that is linear in u².
        is_orthogonal: Whether it compares white columns only.
    """

    derivatives: Callable[[Array], tuple[Array, Array, Array]]
    gaussian_std: float
    is_orthogonal: bool

    def negentropy(self, means: Array) -> Array:
        """Of each column, from its mean of G."""
        return (means / self.gaussian_std) ** 2 / 2 if self.is_orthogonal else _TILT * jnp.abs(means)


def _fourth_power(u: Array) -> tuple[Array, Array, Array]:
    return u**4 - 3, 4 * u**3, 12 * u**2


def _log_cosh(u: Array) -> tuple[Array, Array, Array]:
    slope = jnp.tanh(u)
    return jnp.abs(u) - jnp.log(1 + jnp.abs(slope)) - _GAUSSIAN_LOG_COSH, slope, 1 - slope**2


CONTRASTS = {
    "mutual_information": Contrast(_log_cosh, _GAUSSIAN_LOG_COSH_STD, is_orthogonal=False),
    "negentropy": Contrast(_log_cosh, _GAUSSIAN_LOG_COSH_STD, is_orthogonal=True),
    "kurtosis": Contrast(_fourth_power, math.sqrt(24), is_orthogonal=True),
}


def kurtosis(z: Any, *, weights: Any = None) -> Array:
    """−Σ (E u⁴ − 3)² / 48 − ½ log det corr(z), where u is the (n, k) z, standardised and symmetrically whitened.

    The second term is zero for uncorrelated columns, and keeps an encoder's so. A few outliers can dominate the
    first. `weights` are (n,) counts of the rows.
    """
    return dependence(read_rows(z, gaps=False, weights=weights, training=False, argument="z"), "kurtosis")


def negentropy(z: Any, *, weights: Any = None) -> Array:
    """As `kurtosis`, with Hyvärinen's (1998) robust first term: −Σ (E log cosh u − γ)² / 2σ².

    For a Gaussian, γ is that mean, and σ²/n is the variance of its estimate.
    """
    return dependence(read_rows(z, gaps=False, weights=weights, training=False, argument="z"), "negentropy")


def mutual_information(z: Any, *, weights: Any = None) -> Array:
    """−1.5 Σ |E log cosh u − γ| − ½ log det corr(z), where u is the (n, k) z, standardised.

    Up to constants, it is the mean negative log-likelihood of independent sources of unit variance, with densities
    proportional to cosh(u)^∓1.5 · exp(−b u²) (Lee, Girolami and Sejnowski, 1999). A source takes the super-Gaussian
    one if its mean log cosh is below γ, a Gaussian's. `weights` are (n,) counts of the rows.

    >>> import numpy as np, probdr
    >>> sources = np.random.default_rng(0).laplace(size=(1000, 2))
    >>> bool(probdr.losses.mutual_information(sources) < probdr.losses.mutual_information(sources @ [[1, 1], [1, -1]]))
    True
    """
    return dependence(read_rows(z, gaps=False, weights=weights, training=False, argument="z"), "mutual_information")


@reducing_kernel("name")
def dependence(rows: Rows, name: str) -> Array:
    """The loss of the contrast `name`."""
    contrast, (middle, centred) = CONTRASTS[name], centre(rows)
    shares = row_weights(rows) / middle.weight
    u = centred / rows.shards.column_norms(centred, shares)[None]
    correlation = rows.shards.total(u.T @ (shares[:, None] * u))
    root = dense.inverse_root(correlation)
    if contrast.is_orthogonal:
        u @= whitener(root @ correlation, 0.0, jnp.zeros(len(root)))(jnp.eye(len(root)))
        u /= rows.shards.column_norms(u, shares)[None]  # Any rounding left in a variance would pass for negentropy.
    means = rows.shards.total(shares @ contrast.derivatives(u)[0])
    return -contrast.negentropy(means).sum() - dense.log_determinant(root) / 2
