"""Maximum likelihood: in closed form for complete rows, and by accelerated EM for rows with gaps."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.control import iterate, without_derivative
from probdr._core.kernel import epsilon, kernel
from probdr._core.status import Info, Status, flag, nan_if_failed
from probdr._data.rows import Rows
from probdr._linalg.eigen import principal_axes
from probdr._linalg.norms import safe_sqrt
from probdr._models.linear.ppca.em import em_step
from probdr._models.linear.ppca.factors import Factors, noise_floor
from probdr._models.linear.spectrum import Spectrum, spectrum_of
from probdr._models.linear.units import Table, tabulate


@kernel()
def closed_form(spectrum: Spectrum) -> tuple[Info, Factors]:
    """Tipping and Bishop (1999): σ² is the mean discarded eigenvalue, and W = V (Λ − σ²)^½."""
    (d, k), n = spectrum.axes.shape, spectrum.n_rows
    kept, discarded = spectrum.values / n, spectrum.remainder / n
    noise = jnp.maximum(discarded / (d - k) if k < d else 0, noise_floor(d))
    factors = Factors.unscaled(jnp.zeros(d), spectrum.axes * safe_sqrt(kept - noise)[None], noise)

    variances = jnp.maximum(kept, noise)
    log_determinant = jnp.log(variances).sum() + (d - k) * jnp.log(noise)
    distance = jnp.sum(kept / variances) + (discarded / noise if k < d else 0)
    log_units = jnp.log(spectrum.units.scale * spectrum.units.unit).sum()
    objective = n * (0.5 * (d * math.log(2 * math.pi) + log_determinant + distance) + log_units)
    info = Info(_flag_floor(factors, spectrum.status), spectrum.n_iter, objective)
    return nan_if_failed(info, factors.from_working(spectrum.units))


@kernel("k", "standardize")
def with_gaps(
    rows: Rows, init: Factors | None, k: int, standardize: bool, max_iter: int, tol: float | Array
) -> tuple[Info, Factors]:
    """Maximise the likelihood of the observed cells."""
    rows, init = without_derivative((rows, init), "A fit has a derivative only on complete rows, in a bare array.")
    table = tabulate(rows, standardize)
    d = table.rows.shape[1]
    start = from_zero_filled(table, k) if init is None else _revived(init.to_working(table.units))
    factors, objective, n_iter, status = _climb(table, start, max_iter, tol)

    axes, lengths = principal_axes(factors.loadings)
    noise = factors.noise_variance
    if k == d:  # The loadings can take over all of the noise, at no cost in likelihood.
        lengths, noise = safe_sqrt(lengths**2 + noise - noise_floor(d)), jnp.array(noise_floor(d))
    factors = Factors.unscaled(factors.mean, axes * lengths[None], noise)

    counts = table.weights @ table.mask
    objective += counts @ jnp.log(table.units.scale * table.units.unit)
    info = Info(_flag_floor(factors, jnp.maximum(status, table.status)), n_iter, objective)
    return nan_if_failed(info, factors.from_working(table.units))


def _flag_floor(factors: Factors, status: Array) -> Array:
    return flag(Status.DEGENERATE, factors.noise_variance <= noise_floor(len(factors.mean)), status)


def from_zero_filled(table: Table, k: int) -> Factors:
    """The closed form with each gap at its column's mean, corrected for the variance that this loses."""
    spectrum, d = spectrum_of(table, k, small_remainder=True), table.rows.shape[1]
    n_effective = jnp.mean(table.weights @ table.mask)
    kept = spectrum.values / n_effective
    noise = spectrum.remainder / n_effective / (d - k) if k < d else kept[-1] / 2
    noise = jnp.maximum(noise, noise_floor(d))
    return Factors.unscaled(jnp.zeros(d), spectrum.axes * _lengths(kept - noise, noise)[None], noise)


def _revived(init: Factors) -> Factors:
    axes, lengths = principal_axes(init.loadings)
    noise = jnp.maximum(init.noise_variance, noise_floor(len(axes)))
    return Factors.unscaled(init.mean, axes * _lengths(lengths**2, noise)[None], noise)


def _lengths(variances: Array, noise: Array) -> Array:
    # A loading of zero is a saddle point that EM would never leave.
    return jnp.sqrt(jnp.maximum(variances, 1e-3 * noise))


class _Climb(NamedTuple):
    trial: Factors
    best: Factors
    objective: Array
    image: Factors  # The EM step from `best`.
    run: Array  # The steps taken since momentum was last dropped.


def _climb(table: Table, start: Factors, max_iter: int, tol: float | Array) -> tuple[Factors, Array, Array, Array]:
    """EM with Nesterov's momentum, which restarts when it overshoots (O'Donoghue and Candès, 2015).

    A trial that lowers the likelihood is dropped for the plain EM step, so the likelihood never falls.
    """
    rounding = 4 * epsilon() * jnp.sum(table.weights @ table.mask)

    def step(state: _Climb) -> tuple[_Climb, Array]:
        objective, image, gain = em_step(table, state.trial)
        slack = rounding + 4 * epsilon() * jnp.abs(objective)
        accepted = (state.run <= 1) | (objective <= state.objective + slack)
        onward = jnp.vdot(image.loadings - state.trial.loadings, image.loadings - state.image.loadings) >= 0
        run = jnp.where(onward, state.run, 0)
        advanced = _Climb(_extrapolate(state.image, image, run / (run + 3)), state.trial, objective, image, run + 1)
        restarted = state._replace(trial=state.image, run=jnp.ones(()))
        state = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), advanced, restarted)
        return state, jnp.where(accepted, gain, jnp.inf)

    # The first pass only scores the start.
    first = _Climb(start, start, jnp.array(jnp.inf), start, jnp.zeros(()))
    state, n_passes, status = iterate(step, first, max_iter=max_iter + 1, tol=tol)
    return state.best, state.objective, n_passes - 1, status


def _extrapolate(old: Factors, new: Factors, momentum: Array) -> Factors:
    ahead = jax.tree.map(lambda a, b: b + momentum * (b - a), old, new)
    noise = new.noise_variance * (new.noise_variance / old.noise_variance) ** momentum
    return ahead._replace(noise_variance=jnp.maximum(noise, noise_floor(len(new.mean))))
