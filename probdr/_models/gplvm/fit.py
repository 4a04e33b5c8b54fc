"""What `GPLVM` learned."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

from probdr._core.blocks import map_blocks
from probdr._core.kernel import kernel
from probdr._core.pytree import is_traced
from probdr._core.status import DataWarning, nan_unless, warn
from probdr._data.hiding import with_gaps
from probdr._data.names import naming
from probdr._data.padding import over_padded
from probdr._data.rows import Rows, read_coordinates
from probdr._data.sharded import rowwise_kernel
from probdr._models.framework.comparison import Residuals
from probdr._models.framework.embedding import Embedding
from probdr._models.framework.prediction import Prediction
from probdr._models.framework.symmetry import Parameters
from probdr._models.framework.tables import TableFit
from probdr._models.gplvm.decoder import Decoder
from probdr._models.gplvm.placement import Placement, Placer

_FAR = 8
"""In deviations of a cell under the prior of the function."""


class GPLVMFit(TableFit):
    """The result of `GPLVM.fit`. Its `info.objective` is minus the evidence lower bound, estimated from draws.

    Its methods take each row as a new one, and allow for the uncertainty of the function. So `transform` of a training
    row is near its `coordinates`, and not equal to them.

    Attributes:
        mean: (d,).
        scale: (d,) standard deviations if standardising, and otherwise ones.
        coordinates, coordinate_variances: (n, k) each, the variational normal of each training row's z.
        relevance: (k,), falling: the inverse squared length scale of each axis. Near zero, the axis is unused, and its
            coordinates keep the prior. Multiply coordinates by its root to see distances as the model does.
        signal_variance, noise_variance: s² and σ², in the units of `x / scale`.
        inducing_points: (m, k).
    """

    mean: Array
    scale: Array
    coordinates: Array
    coordinate_variances: Array | None
    relevance: Array
    signal_variance: Array
    noise_variance: Array
    inducing_points: Array
    _weights: Array
    _covariances: Array | None
    """As in `Weights`. A draw, which is of one function and one set of coordinates, has neither these nor variances."""

    _axes: ClassVar = {
        "mean": ("column",),
        "scale": ("column",),
        "coordinates": ("point", "component"),
        "relevance": ("component",),
        "signal_variance": (),
        "noise_variance": (),
        "inducing_points": ("inducing_point", "component"),
        "_weights": ("inducing_point", "column"),
    }
    _unlisted: ClassVar = ("mean", "scale", "inducing_points")

    def transform(self, x: Any) -> Array:
        """The (n, k) likeliest z of (n, d) rows that may have gaps. Each is the best of searches from four starts."""
        return self._modes(self._read(x))

    def embed(self, x: Any) -> Embedding:
        """The `transform` of each row, with the second moment of its posterior about that.

        The regions say where a row lies on this map. They leave out that the map itself could be bent another way.
        """
        return super().embed(x)

    def log_prob(self, x: Any) -> Array:
        """The (n,) log-densities of the rows' observed cells, in the data's units, by importance sampling."""
        self._require_usable(x)
        return self._score(super()._read_x(x))  # A far row has a low density, and needs no warning.

    def decode(self, z: Any) -> Prediction:
        """The row at each of (n, k) points, with the noise and the function's uncertainty, which grows off the data."""
        self._require_single()
        mean, std = over_padded(self._predict, read_coordinates(z, self.model.n_components), self)
        return Prediction(mean, std, self.columns)

    @property
    def _decoder(self) -> Decoder:
        return Decoder.of(self._parameters, self._covariances)

    @property
    def _placer(self) -> Placer:
        return Placer(self._decoder, self.coordinates)

    def _with(self, parameters: Parameters) -> Self:
        return self.replace(**parameters, coordinate_variances=None, _covariances=None) if parameters else self

    def _reordered(self, axis: str, order: np.ndarray) -> Self:
        """Only its points are ever reordered, as a fit finds the columns' weights anew."""
        variances = None if self.coordinate_variances is None else self.coordinate_variances[order]
        return self.replace(coordinates=self.coordinates[order], coordinate_variances=variances)

    def _read_x(self, x: Any) -> Rows:
        rows = super()._read_x(x)
        if not is_traced(self) and rows.is_concrete:
            mean, scale, *variances = jax.device_get((self.mean, self.scale, self.signal_variance, self.noise_variance))
            is_far = np.abs(with_gaps(rows) - mean) > _FAR * scale * np.sqrt(sum(variances))
            if far := np.flatnonzero(is_far.any(axis=1)).tolist():
                warn(
                    f"x has a cell far beyond the training data in {naming('row', far)}. No point "
                    "of the map explains it, so that row's place and predictions mean nothing. Check its units.",
                    DataWarning,
                )
        return rows

    @rowwise_kernel()
    def _modes(self, rows: Rows) -> Array:
        return self._placer.modes(rows)

    @rowwise_kernel()
    def _place(self, rows: Rows) -> tuple[Array, ...]:
        """One program for `embed`, `impute` and `log_prob`, as the search is most of the work and of the compiling."""

        def summarize(own: Placement, _: Rows) -> tuple[Array, ...]:
            return own.mode, own.covariance, own.log_evidence, *own.predictive

        mode, covariance, evidence, *cells = self._placer.each(summarize, rows)
        mean, deviation = self._decoder.to_data(*cells)
        filled = jnp.where(rows.mask, rows.values, mean), jnp.where(rows.mask, 0, deviation)
        return mode, covariance, evidence, *nan_unless(jnp.isfinite(evidence), filled)

    def _locate(self, rows: Rows) -> tuple[Array, Array]:
        return self._place(rows.bare)[:2]  # type: ignore[return-value]

    def _score(self, rows: Rows) -> Array:
        return self._place(rows.bare)[2]

    def _fill(self, rows: Rows) -> tuple[Array, Array]:
        return self._place(rows.bare)[3:]  # type: ignore[return-value]

    @kernel()
    def _predict(self, z: Array) -> tuple[Array, Array]:
        decoder = self._decoder
        width = decoder.inducing.size + decoder.covariances[..., 0].size
        return decoder.to_data(*map_blocks(decoder.moments, z, width))

    def _decode(self, z: Array) -> Array:
        return self._predict(z)[0]

    @kernel("n")
    def _simulate(self, key: Array, n: int) -> tuple[Array, Array]:
        z_key, cells_key = jax.random.split(key)
        z = jax.random.normal(z_key, (n, self.model.n_components))
        return z, self._sample_at(cells_key, z)

    def _sample_at(self, key: Array, z: Array) -> Array:
        mean, deviation = self._predict(z)
        return mean + deviation * jax.random.normal(key, mean.shape)

    @property
    def _column_kinds(self) -> np.ndarray:
        return np.full(self._width, "real")

    @property
    def _owners(self) -> np.ndarray:
        return np.arange(self._width)

    def _draw_coordinates(self, key: Array, rows: Rows) -> Array:
        """By sampling–importance resampling (Rubin, 1987)."""

        def resample(own: Placement, row: Rows) -> Array:
            return own.points[jax.random.categorical(jax.random.fold_in(key, row.y), jnp.log(own.weights))]

        return self._placer.each(resample, rows.replace(y=jnp.arange(rows.shape[0])))

    def _complete(self, key: Array, rows: Rows) -> Array:
        z_key, cells_key = jax.random.split(key)
        z = self._draw_coordinates(z_key, rows)
        return nan_unless(rows.finite, jnp.where(rows.mask, rows.values, self._sample_at(cells_key, z)))

    @rowwise_kernel()
    def _score_hidden(self, rows: Rows) -> Array:
        decoder = self._decoder

        def score(own: Placement, row: Rows) -> Array:
            terms = norm.logpdf(row.y[None], *decoder.to_data(own.means, own.variances))
            return jax.nn.logsumexp(terms + jnp.log(own.weights)[:, None], axis=0)

        return self._placer.each(score, rows)

    def _score_gaps(self, key: Array, rows: Rows) -> Array:
        return self._score_hidden(rows)

    def _residuals(self, rows: Rows) -> Residuals:
        """Pearson's, at the mode that is nearest the best start. Replicates are treated alike, so one start serves."""
        z = self._placer.modes(rows, n_starts=1)
        mean, deviation = self._predict(z)
        cells = jnp.where(rows.mask, (rows.values - mean) / deviation, 0)
        return Residuals(cells, jnp.sum(cells**2, axis=1) + jnp.sum(z**2, axis=1), z)
