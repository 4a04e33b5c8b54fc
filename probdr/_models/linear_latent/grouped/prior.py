"""The prior on the loadings: automatic relevance determination for each view (Klami and others, 2015).

View v has d_v rows of working loadings. Those of factor k are independent normals with a variance t_vk, whose root is
standard half-normal. The data bring t_vk near zero where the view has no use for the factor.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.pytree import Struct, static
from probdr._core.variates import inverse_gaussian_step
from probdr._models.linear_latent.generalized.layout import Layout

_LEAST_VARIANCE = 1e-12


class ViewPrior(Struct):
    """For the loadings of the joined views, of which each has so many outputs."""

    layout: Layout
    sizes: tuple[int, ...] = static()

    @property
    def counts(self) -> Array:
        """(views, 1): d_v."""
        return jnp.array(self.sizes, float)[:, None]

    @property
    def members(self) -> Array:
        """(views, m): ones where the view has the output."""
        return (jnp.arange(len(self.sizes))[:, None] == self._owners[None]).astype(float)

    @property
    def unit(self) -> Array:
        """(m, 1): the size of a loading that the prior takes for 1."""
        return jnp.asarray(self.layout.of_outputs("link_unit")[:, None], float)

    @property
    def _owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes), dtype=np.int32), self.sizes)

    def by_output(self, values: Array) -> Array:
        """(m, k), from each view's (views, k) values."""
        return values[self._owners]

    def deviations(self, variances: Array) -> Array:
        """(m, k): of each loading."""
        return self.unit * self.by_output(jnp.sqrt(variances))

    def squares(self, loadings: Array) -> Array:
        """(views, k): each view's sums of squared loadings, a_vk."""
        return self.members @ (loadings / self.unit) ** 2

    def grams(self, loadings: Array) -> Array:
        """(views, k, k): each view's WᵀW, whose diagonal is `squares`."""
        return jnp.stack([own.T @ own for own in jnp.split(loadings / self.unit, np.cumsum(self.sizes)[:-1])])

    def log_density(self, squares: Array, variances: Array) -> Array:
        """Of the loadings and of log t together, but for the powers of 2π."""
        k, terms = squares.shape[1], (self.counts - 1) * jnp.log(variances) + squares / variances + variances
        return -terms.sum() / 2 - k * jnp.log(self.unit).sum()

    def likeliest_variances(self, squares: Array) -> Array:
        """Where `log_density` peaks: the root of t² + (d − 1) t = a."""
        spare, squares = self.counts - 1, jnp.maximum(squares, _LEAST_VARIANCE)
        return 2 * squares / (spare + jnp.sqrt(spare**2 + 4 * squares))

    def draw_variances(self, noise: Array, squares: Array, variances: Array) -> Array:
        """A step of t given the loadings, which is generalised inverse Gaussian."""
        drawn = inverse_gaussian_step(noise, variances, 1 - self.counts, jnp.ones(()), squares)
        return jnp.maximum(drawn, _LEAST_VARIANCE)
