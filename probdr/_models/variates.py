"""Random variates that Gibbs sweeps need and JAX lacks."""

import jax
import jax.numpy as jnp
from jax import Array


def bartlett_factor(key: Array, n: int, k: int) -> Array:
    """An upper triangular (k, k) R for which RᵀR is distributed as EᵀE, for n ≥ k standard normal rows E."""
    diagonal_key, upper_key = jax.random.split(key)
    diagonal = jnp.sqrt(jax.random.chisquare(diagonal_key, n - jnp.arange(k, dtype=float)))
    return jnp.diag(diagonal) + jnp.triu(jax.random.normal(upper_key, (k, k)), 1)


def inverse_gaussian_step(key: Array, current: Array, power: float | Array, a: Array, b: Array) -> Array:
    """A Metropolis step, for each entry, on the generalised inverse Gaussian t^(power/2 − 1) exp(−(at + b/t)/2).

    That density is log-concave in log t. The proposal is a logistic at its mode, and about nine in ten are
    accepted. The logistic's tails are the heavier, so a chain that starts far out does not stick.
    """
    root = jnp.hypot(power, 2 * jnp.sqrt(a) * jnp.sqrt(b))
    mode = jnp.where(power > 0, (power + root) / (2 * a), 2 * b / (root - power))
    width = 0.6 * jnp.sqrt(2 / root)

    def log_weight(x: Array) -> Array:
        log_target = -(a * mode * (jnp.expm1(x) - x) + b / mode * (jnp.expm1(-x) + x)) / 2
        return log_target - jax.scipy.stats.logistic.logpdf(x / width)

    proposal_key, accept_key = jax.random.split(key)
    proposal = width * jax.random.logistic(proposal_key, current.shape)
    log_ratio = log_weight(proposal) - log_weight(jnp.log(current / mode))
    accepted = -jax.random.exponential(accept_key, current.shape) < log_ratio
    return jnp.where(accepted, mode * jnp.exp(proposal), current)
