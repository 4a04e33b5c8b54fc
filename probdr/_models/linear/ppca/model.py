"""PPCA's settings and its Fit."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.arguments import Key, as_count, as_key, as_positive, as_shape, as_switch
from probdr._core.kernel import epsilon, kernel
from probdr._core.pytree import is_traced, static
from probdr._core.status import Info, Status, nan_unless
from probdr._data.moments import Moments, read_rows_or_moments
from probdr._data.names import column_order
from probdr._data.rows import Rows, read_coordinates, read_new_rows, require_rows
from probdr._models.base import Fit, Model
from probdr._models.embedding import Embedding
from probdr._models.linear.ppca import solver
from probdr._models.linear.ppca.coordinates import Whitened
from probdr._models.linear.ppca.factors import Factors
from probdr._models.linear.ppca.gibbs import Sweep
from probdr._models.linear.ppca.priors import Priors
from probdr._models.linear.ppca.problem import Problem, pose
from probdr._models.linear.spectrum import decompose
from probdr._models.linear.units import tabulate
from probdr._models.symmetry import Rotation


class PPCA(Model):
    """Probabilistic PCA: x = mean + scale · (W z + σ e), for standard normal z and e (Tipping and Bishop, 1999).

    NaN cells are missing values, taken to be missing at random.

    Args:
        n_components: k, the length of z.
        standardize: Take `scale` to be each column's standard deviation rather than 1.
        prior_scale: The deviation of a normal prior on each loading. `None` learns a scale for each direction
            from the data, and is 1 when simulating. Priors shape the posterior only, never `fit`.
        noise_prior_scale: The scale of the half-normal prior on σ. `None` is the columns' root mean square
            deviation, and 1 when simulating. Both scales are in the units of `x / scale`.
        max_iter: The most EM steps, for a table with gaps.
        tol: EM stops when a step would gain fewer nats than this: 1e-6 in float32 and 1e-8 in float64.

    >>> import probdr
    >>> x = [[1.0, 2.1], [2.0, 3.9], [3.0, 6.1], [4.0, 7.9], [5.0, None]]
    >>> fit = probdr.PPCA(1).fit(x)
    >>> round(float(fit.impute(x)[4, 1]), 1)
    9.9
    >>> fit.embed(x).cov.shape
    (5, 1, 1)
    """

    _: KW_ONLY
    standardize: bool = static(default=False)
    prior_scale: float | Array | None = None
    noise_prior_scale: float | Array | None = None
    max_iter: int = static(default=1000)
    tol: float | Array | None = None

    _engines: ClassVar = ("gibbs", "nuts", "svi", "bootstrap")
    _symmetry: ClassVar = Rotation("loadings", "scale")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_switch, "standardize")
        self._coerce(as_count, "max_iter")
        self._coerce(as_positive, "prior_scale", "noise_prior_scale", "tol")

    def fit(self, x: Any, *, key: Key | None = None, weights: Any = None, init: "PPCAFit | None" = None) -> "PPCAFit":
        """Maximise the likelihood of the observed cells of (n, d) rows, or of their `Moments`.

        Args:
            x: The rows. Under `jit` or `vmap`, wrap a table that has gaps in `Masked`.
            key: Unused, as the fit is deterministic.
            weights: (n,) counts: a weight of 2 equals a repeated row.
            init: An earlier fit for EM to start from. Complete rows need no start.
        """
        return self._solve(self._read(x, weights), init)._checked_if_concrete()

    def generative(self, x: Any = None, *, shape: Any = None, marginalize: bool = True) -> dict[str, Array]:
        """The NumPyro model. It returns its sites as a dict, so that a larger model can use them.

        The sites are "mean", "loadings", "noise_variance", "x" (zero in its gaps), "scale" if standardising,
        and "z" unless marginalising.

        Args:
            x: The (n, d) rows to condition on. The mean's prior is centred on their column means.
            shape: (n, d), to simulate rows instead.
            marginalize: Integrate z out, which makes sampling far faster.

        >>> import jax, numpyro, probdr
        >>> prior = numpyro.infer.Predictive(probdr.PPCA(2).generative, num_samples=3)
        >>> prior(jax.random.key(0), shape=(10, 4))["x"].shape
        (3, 10, 4)
        """
        from probdr._models.linear.ppca.generative import scale_site, sites

        self._require_single()
        if x is None:
            rows, shape = None, self._read_shape(shape)
            centre, scale = jnp.zeros(shape[1]), jnp.ones(shape[1])
            priors = Priors.for_simulation(self.prior_scale, self.noise_prior_scale)
        else:
            rows = require_rows(self._read(x), "generative")
            if shape is not None and tuple(shape) != rows.shape:
                raise ValueError(f"shape is {shape} but x has shape {rows.shape}. Give only one of them.")
            shape, (centre, scale, unit) = rows.shape, tabulate(rows, self.standardize).units
            priors = Priors.for_data(self.prior_scale, self.noise_prior_scale, unit, shape[1])
        if self.standardize:
            scale = scale_site(scale, simulating=rows is None)
        return sites(shape, self.n_components, priors, centre, scale, rows, marginalize)

    def _read(self, x: Any, weights: Any = None) -> Rows | Moments:
        self._require_single()
        return read_rows_or_moments(x, weights, self.n_components, gaps=True)

    def _read_shape(self, shape: Any) -> tuple[int, ...]:
        n, d = as_shape(shape, "n_rows", "n_columns")
        if self.n_components > d:
            raise ValueError(f"n_components is {self.n_components}, but shape has only {d} columns.")
        return n, d

    def _solve(self, data: Rows | Moments, init: Any = None) -> "PPCAFit":
        k, start = self.n_components, self._read_init(init, data)
        if isinstance(data, Rows) and data.observed is not None:
            tol = (1e-6 if epsilon() > 1e-10 else 1e-8) if self.tol is None else self.tol
            info, factors = solver.with_gaps(data, start, k, self.standardize, self.max_iter, tol)
        else:
            info, factors = solver.closed_form(decompose(data, k, self.standardize, small_remainder=True))
        return PPCAFit(self, info, data.columns, *factors)

    def _read_init(self, init: Any, data: Rows | Moments) -> Factors | None:
        if init is None:
            return None
        if not isinstance(init, PPCAFit):
            raise TypeError(f"init must be an earlier PPCAFit, not {type(init).__name__}.")
        mean, scale, loadings, noise_variance = init._factors
        if not is_traced(init) and np.asarray(init.info.status) >= Status.NUMERICAL_FAILURE:
            raise ValueError("init is a fit that failed, so it has no parameters to start from.")
        if loadings.shape != (data.width, self.n_components):
            raise ValueError(f"init has loadings of shape {loadings.shape}, not {data.width, self.n_components}.")
        order = column_order(data.columns, data.width, init.columns, data.width)
        index = slice(None) if order is None else jnp.asarray(order)
        return Factors(mean[index], scale[index], loadings[index], noise_variance)

    def _gibbs(self, rows: Rows, reference: "PPCAFit") -> Sweep:
        return Sweep(self._pose(rows, reference))

    def _density(self, rows: Rows, reference: "PPCAFit") -> Whitened:
        return Whitened(self._pose(rows, reference))

    def _pose(self, rows: Rows, reference: "PPCAFit") -> Problem:
        # With many gaps, the maximum can be a spike at zero noise that holds no mass, and traps a chain.
        is_sound = rows.observed is None or reference.info.status == Status.CONVERGED
        best = reference._factors if is_sound else None
        return pose(rows, best, self.n_components, self.standardize, self.prior_scale, self.noise_prior_scale)

    def _from_sites(self, sites: dict[str, Any]) -> "PPCAFit":
        needed = [name for name in Factors._fields if name != "scale" or self.standardize]
        if missing := [name for name in needed if name not in sites]:
            raise ValueError(f"samples lacks the sites {missing}, which PPCA.generative records.")
        if not self.standardize and np.any(np.asarray(sites.get("scale", 1)) != 1):
            raise ValueError("samples has a scale for each column, so its model must have standardize=True.")
        values = {name: jnp.asarray(sites[name], float) for name in needed}
        values.setdefault("scale", jnp.ones_like(values["mean"]))
        return PPCAFit(self, Info(jnp.int32(Status.CONVERGED), jnp.int32(0), jnp.array(jnp.nan)), None, **values)

    def _simulate(self, key: Array, shape: Any, truth: Any) -> tuple["PPCAFit", Array, Array]:
        n, d = self._read_shape(shape)
        prior_key, rows_key = jax.random.split(key)
        if truth is None:
            truth = self._from_sites(_draw_from_prior(self, prior_key, d))
        if not isinstance(truth, PPCAFit) or truth._factors.loadings.shape != (d, self.n_components):
            raise ValueError(f"truth must be a PPCAFit with loadings of shape {d, self.n_components}.")
        return truth, *_simulate(truth._factors, rows_key, n)


class PPCAFit(Fit):
    """The result of `PPCA.fit`. Its `info.objective` is the negative log-likelihood of the observed cells.

    Attributes:
        mean: (d,).
        scale: (d,) standard deviations if standardising, and otherwise ones.
        loadings: (d, k), the W that generates `(x - mean) / scale`. Its columns are orthogonal.
        noise_variance: σ², also in the units of `x / scale`, with divisor n.
    """

    model: PPCA
    mean: Array
    scale: Array
    loadings: Array
    noise_variance: Array

    _axes: ClassVar = {
        "mean": ("column",),
        "scale": ("column",),
        "loadings": ("column", "component"),
        "noise_variance": (),
    }

    @property
    def explained_variance_ratio(self) -> Array:
        """(k,): the variance along each column of `loadings`, noise included, as a share of the model's total."""
        signal, noise = jnp.sum(self.loadings**2, axis=-2), self.noise_variance[..., None]
        return (signal + noise) / (signal.sum(axis=-1, keepdims=True) + self.loadings.shape[-2] * noise)

    def transform(self, x: Any) -> Array:
        """The (n, k) posterior means of z, for (n, d) rows that may have gaps."""
        return _transform(self._factors, self._read(x))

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
        return _log_prob(self._factors, self._read(x))

    def sample(self, key: Key, n: int) -> Array:
        """(n, d) new rows, noise included."""
        return _simulate(self._factors, as_key(key), as_count("n", n))[1]

    def inverse_transform(self, z: Any) -> Array:
        """The (n, d) expected rows, in the data's units, at (n, k) coordinates."""
        return _decode(self._factors, read_coordinates(z, self.model.n_components))

    @property
    def _factors(self) -> Factors:
        self._require_single()
        return Factors(**self._parameters)

    def _read(self, x: Any) -> Rows:
        return read_new_rows(x, self.columns, len(self._factors.mean), gaps=True)

    def _locate(self, rows: Rows) -> tuple[Array, Array]:
        return _locate(self._factors, rows)

    def _fill(self, rows: Rows) -> tuple[Array, Array]:
        return _fill(self._factors, rows)

    def _degeneracy(self) -> str:
        return (
            f"{self.model.n_components} components fit every observed cell of x exactly, so the noise variance was "
            "floored, and fit.embed is overconfident. There are too many components or gaps for this table, or its "
            "units differ enough to need standardize=True."
        )


@kernel()
def _transform(factors: Factors, rows: Rows) -> Array:
    return _locate(factors, rows)[0]


@kernel()
def _locate(factors: Factors, rows: Rows) -> tuple[Array, Array]:
    latent = factors.condition(rows.values, rows.observed)
    return nan_unless(rows.finite, (latent.mean, latent.covariance))


@kernel()
def _fill(factors: Factors, rows: Rows) -> tuple[Array, Array]:
    observed = True if rows.observed is None else rows.observed
    mean, deviation = factors.predict(factors.condition(rows.values, rows.observed))
    return nan_unless(rows.finite, (jnp.where(observed, rows.values, mean), jnp.where(observed, 0, deviation)))


@kernel()
def _log_prob(factors: Factors, rows: Rows) -> Array:
    return nan_unless(rows.finite, factors.log_density(rows.values, rows.observed))


@kernel()
def _decode(factors: Factors, z: Array) -> Array:
    return factors.decode(z)


@kernel("n")
def _simulate(factors: Factors, key: Array, n: int) -> tuple[Array, Array]:
    return factors.simulate(key, n)


@kernel("d")
def _draw_from_prior(model: PPCA, key: Array, d: int) -> dict[str, Array]:
    from numpyro.handlers import seed

    return seed(model.generative, key)(shape=(1, d))
