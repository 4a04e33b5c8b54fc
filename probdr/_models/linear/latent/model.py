"""The Model and Fit that PPCA and FactorAnalysis extend."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.arguments import Key, as_count, as_key, as_shape
from probdr._core.kernel import kernel
from probdr._core.status import nan_unless
from probdr._data.moments import Moments
from probdr._data.names import column_order
from probdr._data.observations import Observations
from probdr._data.padding import over_padded
from probdr._data.rows import Rows, read_coordinates, require_rows
from probdr._data.sharded import rowwise_kernel
from probdr._data.training import read_table
from probdr._models.base import Fit
from probdr._models.embedding import Embedding
from probdr._models.linear.latent.base import LatentModel
from probdr._models.linear.latent.coordinates import Whitened
from probdr._models.linear.latent.factors import Factors
from probdr._models.linear.latent.gibbs import Sweep
from probdr._models.linear.latent.priors import Priors
from probdr._models.linear.latent.problem import Problem
from probdr._models.linear.units import tabulate
from probdr._models.prediction import Prediction


class FactorModel(LatentModel):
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
        from probdr._models.linear.latent.generative import scale_site, sites

        self._require_single()
        standardize, settings = getattr(self, "standardize", False), (self.prior_scale, self.noise_prior_scale)
        if x is None:
            rows, shape = None, as_shape(shape, "n_rows", "n_columns")
            self._check_widths(shape[1])
            centre, own, priors = jnp.zeros(shape[1]), jnp.ones(shape[1]), Priors.for_simulation(*settings)
        else:
            rows = require_rows(read_table(x, None, self.n_components, gaps=True), "generative")
            if shape is not None and tuple(shape) != rows.shape:
                raise ValueError(f"shape is {shape} but x has shape {rows.shape}. Give only one of them.")
            shape, (centre, own, unit) = rows.shape, tabulate(rows, standardize or self._noise_per_column).units
            if self._noise_per_column:
                own, unit = jnp.ones_like(own), own * unit
            priors = Priors.for_data(*settings, unit, shape[1])
        if scale is not None and not (standardize and np.shape(scale) == own.shape):
            raise ValueError(f"scale is for a PPCA with standardize=True, and must have shape {own.shape}.")
        if standardize:
            own = scale_site(own if scale is None else jnp.asarray(scale, float), simulating=rows is None)
        return sites(shape, self.n_components, self._noise_per_column, priors, centre, own, rows, marginalize)

    def _read(self, x: Any, y: Any = None, weights: Any = None) -> Rows | Moments:
        self._require_single()
        return read_table(x, weights, self.n_components, gaps=True, scaled=self._scales_columns)

    def _read_init(self, init: Any, data: Rows | Moments) -> Factors | None:
        if init is None:
            return None
        self._check_fit("init", init, data.width)
        if (order := column_order(data.columns, data.width, init.columns, data.width)) is None:
            return init._factors
        return jax.tree.map(lambda part: part[jnp.asarray(order)] if part.ndim else part, init._factors)

    @abc.abstractmethod
    def _pose(self, rows: Rows, reference: Any) -> Problem:
        """The posterior, with a start near the `reference`."""

    def _gibbs(self, rows: Rows, reference: Any) -> Sweep:
        return Sweep(self._pose(rows, reference))

    def _density(self, rows: Rows, reference: Any) -> Whitened:
        return Whitened(self._pose(rows, reference))

    def _simulate(self, key: Array, shape: Any, truth: Any) -> tuple[Fit, Array, list[Array]]:
        (n, d), (prior_key, rows_key) = as_shape(shape, "n_rows", "n_columns"), jax.random.split(key)
        truth = self._true_fit(prior_key, truth, d)
        z, x = _simulate(truth, rows_key, n)
        return truth, z, [x]


class FactorFit(Fit):
    """The methods of a fitted `FactorModel`."""

    _takes_gaps: ClassVar = True
    _observed_axes: ClassVar = ("row",)

    def transform(self, x: Any) -> Array:
        """The (n, k) posterior means of z, for (n, d) rows that may have gaps."""
        return _transform(self, self._read(x))

    def embed(self, x: Any) -> Embedding:
        """The posterior of z for each row, taking the fitted parameters as known.

        With few rows these regions are far too small. `probdr.infer(model, x, key=key).embed(x)` has honest ones.
        """
        return Embedding(*self._locate(self._read(x)), "conditional")

    def impute(self, x: Any) -> Array:
        """The (n, d) rows with each gap filled by its expected value, in the training table's column order."""
        return self._fill(self._read(x))[0]

    def log_prob(self, x: Any) -> Array:
        """The (n,) log-densities of the rows' observed cells, in the data's units."""
        return self._score(self._read(x))

    def sample(self, key: Key, n: int) -> Array:
        """(n, d) new rows, noise included."""
        self._require_single()
        return _simulate(self, as_key(key), as_count("n", n))[1]

    def inverse_transform(self, z: Any) -> Array:
        """The (n, d) expected rows, in the data's units, at (n, k) coordinates."""
        self._require_single()
        return over_padded(lambda own: _decode(self, own), read_coordinates(z, self.model.n_components), self)

    @property
    @abc.abstractmethod
    def _factors(self) -> Factors:
        """The same distribution of rows, from a standard normal z."""

    def _correlate(self, z: Array) -> Array:
        """The fit's own coordinates, from those of `_factors` along the last axis."""
        return z

    @rowwise_kernel()
    def _locate(self, rows: Rows) -> tuple[Array, Array]:
        latent = self._factors.condition(rows.values, rows.observed)
        covariance = self._correlate(self._correlate(latent.covariance).mT)
        return nan_unless(rows.finite, (self._correlate(latent.mean), covariance))

    @rowwise_kernel()
    def _fill(self, rows: Rows) -> tuple[Array, Array]:
        factors = self._factors
        mean, deviation = factors.predict(factors.condition(rows.values, rows.observed))
        return nan_unless(rows.finite, (jnp.where(rows.mask, rows.values, mean), jnp.where(rows.mask, 0, deviation)))

    def _observations(self, data: Rows) -> Observations:
        return Observations.of_rows(data)

    def _log_likelihood(self, seen: Observations) -> Array:
        return self._factors.log_density(seen.values, seen.weights)

    def _as_predictions(self, mean: Array, std: Array) -> Prediction:
        return Prediction(mean, std)

    def _with_names(self, cells: Prediction) -> Prediction:
        return cells.replace(columns=self.columns)

    @rowwise_kernel()
    def _score(self, rows: Rows) -> Array:
        return nan_unless(rows.finite, self._factors.log_density(rows.values, rows.observed))


@rowwise_kernel()
def _transform(fit: FactorFit, rows: Rows) -> Array:
    return fit._locate(rows)[0]


@kernel()
def _decode(fit: Any, z: Array) -> Array:
    return fit._factors._replace(loadings=fit.loadings).decode(z)


@kernel("n")
def _simulate(fit: FactorFit, key: Array, n: int) -> tuple[Array, Array]:
    z, x = fit._factors.simulate(key, n)
    return fit._correlate(z), x
