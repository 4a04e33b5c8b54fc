"""The Model and Fit that PPCA and FactorAnalysis extend."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.kernel import kernel
from probdr._data.moments import Moments
from probdr._data.rows import Rows, require_rows
from probdr._data.training import read_table
from probdr._models.framework.tables import TableFit
from probdr._models.linear.units import tabulate
from probdr._models.linear_latent.base import LinearLatentFit, LinearLatentModel
from probdr._models.linear_latent.coordinates import FactorDensity
from probdr._models.linear_latent.factors import Factors
from probdr._models.linear_latent.gibbs import FactorSweep
from probdr._models.linear_latent.priors import FactorPriors
from probdr._models.linear_latent.problem import FactorProblem


class FactorModel(LinearLatentModel):
    """A model of one table, whose noise is independent across columns."""

    _noise_per_column: ClassVar[bool]

    def generative(
        self, x: Any = None, *, shape: Any = None, marginalize: bool = True, scale: Any = None
    ) -> dict[str, Array]:
        """The NumPyro model. It returns its sites as a dict, so that a larger model can use them.

        The sites are "mean", "loadings", "noise_variance", "x" (zero in its gaps), "scale" for a PPCA that
        standardises, and "z" unless marginalising. z is standard normal.

        Args:
            x: The (n, d) rows to condition on. The mean's prior is centred on their column means.
            shape: (n, d), to simulate rows instead.
            marginalize: Integrate z out, which makes sampling far faster.
            scale: For a PPCA that standardises, the (d,) scale of its training rows, where `x` holds new ones.
                By default it is that of `x`.

        >>> import jax, numpyro, probdr
        >>> prior = numpyro.infer.Predictive(probdr.PPCA(2).generative, num_samples=3)
        >>> prior(jax.random.key(0), shape=(10, 4))["x"].shape
        (3, 10, 4)
        """
        from probdr._models.linear_latent.generative import scale_site, sites

        self._require_single()
        standardize, settings = self._scales_columns and not self._noise_per_column, self._prior_settings
        if x is None:
            rows, shape = None, self._read_shape(shape)
            centre, own, priors = jnp.zeros(shape[1]), jnp.ones(shape[1]), FactorPriors.for_simulation(*settings)
        else:
            rows = require_rows(read_table(x, None, self.n_components, gaps=True), "generative")
            if shape is not None and tuple(shape) != rows.shape:
                raise ValueError(f"shape is {shape} but x has shape {rows.shape}. Give only one of them.")
            shape, (centre, own, unit) = rows.shape, tabulate(rows, standardize or self._noise_per_column).units
            if self._noise_per_column:
                own, unit = jnp.ones_like(own), own * unit
            priors = FactorPriors.for_data(*settings, unit, shape[1])
        if scale is not None and not (standardize and np.shape(scale) == own.shape):
            raise ValueError(f"scale is for a PPCA with standardize=True, and must have shape {own.shape}.")
        if standardize:
            own = scale_site(own if scale is None else jnp.asarray(scale, float), simulating=rows is None)
        return sites(shape, self.n_components, self._noise_per_column, priors, centre, own, rows, marginalize)

    def _read(self, x: Any, y: Any = None, weights: Any = None) -> Rows | Moments:
        self._require_single()
        return read_table(x, weights, self.n_components, gaps=True, scaled=self._scales_columns)

    def _without_components(self, training: Rows, rows: Rows, key: Any) -> tuple[Any, Array]:
        """The noise takes on the variance that the one component explained."""
        fit = self._solve(training)
        squares = fit.loadings[:, 0] ** 2
        noise_variance = fit.noise_variance + (squares if self._noise_per_column else squares.mean())
        return fit, fit.replace(loadings=0 * fit.loadings, noise_variance=noise_variance)._score(rows)

    @abc.abstractmethod
    def _build_problem(self, rows: Rows, reference: Any) -> FactorProblem:
        """The posterior, with a start near the `reference`."""

    def _gibbs(self, rows: Rows, reference: Any) -> FactorSweep:
        return FactorSweep(self._build_problem(rows, reference))

    def _density(self, rows: Rows, reference: Any) -> FactorDensity:
        return FactorDensity(self._build_problem(rows, reference))


class FactorFit(LinearLatentFit, TableFit):
    """The methods of a fitted `FactorModel`."""

    @property
    @abc.abstractmethod
    def _gaussian(self) -> Factors:
        """The distribution of rows, from a standard normal z."""

    @kernel()
    def _decode(self, z: Array) -> Array:
        return self._gaussian._replace(loadings=self._parameters["loadings"]).decode(z)
