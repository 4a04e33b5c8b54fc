"""Whether an engine's draws can be trusted."""

from typing import Any

import numpy as np

from probdr._core.pytree import Struct
from probdr._core.status import ConvergenceWarning, warn
from probdr._models.framework.fit import Fit
from probdr._models.framework.model import Model
from probdr._models.framework.symmetry import Parameters

_MAX_R_HAT = 1.05
MIN_ESS = 100
_MIN_DRAWS = 4
_BLOCK = 256


class Diagnostics(Struct):
    """What an engine reports about its run. A field that does not apply to the engine is `None`.

    Attributes:
        r_hat: MCMC: the largest split R-hat of any aligned parameter. In a topic model or a matrix factorisation,
            only the 500 entries of each parameter that are largest in the reference count.
        ess: MCMC: the smallest effective sample size.
        thin: Gibbs: the sweeps between the draws that were kept.
        n_divergent: NUTS: the divergent transitions after warm-up.
        drift: SVI: how far the approximation still was from its optimum, in its own standard deviations.
        n_redrawn: Bootstrap: the resamples that could not be fitted, and were replaced.
        n_unconverged: Bootstrap: the fits that stopped at their iteration limit.
    """

    r_hat: float | None = None
    ess: float | None = None
    thin: int | None = None
    n_divergent: int | None = None
    drift: float | None = None
    n_redrawn: int | None = None
    n_unconverged: int | None = None


class Transitions(Struct):
    """NUTS's (chain, draw) statistics, under ArviZ's names. A draw is `diverging` if any step since the last was."""

    diverging: Any
    lp: Any
    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The R-hat and effective size of each entry of (chain, draw, ...) draws. A constant entry has NaN."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    flat = draws.reshape(*draws.shape[:2], -1)
    r_hat, ess = np.full((2, flat.shape[2]), np.nan)
    varying = np.flatnonzero((np.ptp(flat, axis=(0, 1)) > 0) & (flat.shape[1] >= _MIN_DRAWS))
    for start in range(0, len(varying), _BLOCK):
        entries = varying[start : start + _BLOCK]
        block = flat[:, :, entries].astype(np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat[entries], ess[entries] = split_gelman_rubin(block), effective_sample_size(block)
    # Antithetic or very short chains can give an estimate that is negative or absurdly large.
    ceiling = flat[..., 0].size * max(1, np.log10(flat[..., 0].size))
    ess = np.where(ess < 0, ceiling, np.minimum(ess, ceiling))
    return r_hat.reshape(draws.shape[2:]), ess.reshape(draws.shape[2:])


def diagnose_chains(draws: Parameters, reference: Fit, info: Diagnostics) -> Diagnostics:
    """Add the worst R-hat and effective size of aligned draws."""

    def watched(name: str) -> np.ndarray:
        values = np.asarray(draws[name])
        if (n_monitored := reference.model._capabilities.n_monitored) is None:
            return values
        largest = np.argsort(-np.abs(np.ravel(reference._parameters[name])))[:n_monitored]
        return values.reshape(*values.shape[:2], -1)[:, :, largest]

    r_hats, sizes = zip(*(mixing(watched(name)) for name in draws), strict=True)
    r_hat = float(np.fmax.reduce(np.concatenate(r_hats, axis=None)))
    ess = float(np.fmin.reduce(np.concatenate(sizes, axis=None)))
    return info.replace(r_hat=r_hat, ess=ess)


def mixed_well(info: Any) -> bool:
    return info.r_hat <= _MAX_R_HAT and info.ess >= MIN_ESS


def warn_unless_mixed(info: Diagnostics, model: Model) -> None:
    if not mixed_well(info):
        warn(
            f"The chains mixed poorly: R-hat is {info.r_hat:.3f} (it should be at most {_MAX_R_HAT}) and the effective "
            f"sample size is {info.ess:.0f} (at least {MIN_ESS}). Raise n_warmup and n_draws, or thin. If that does "
            f"not help, ask for fewer components{model._capabilities.mixing_advice}.",
            ConvergenceWarning,
        )
