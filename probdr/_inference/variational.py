"""Stochastic variational inference."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.arguments import Key, as_count, as_key
from probdr._core.kernel import kernel
from probdr._core.status import ConvergenceWarning, warn
from probdr._inference.diagnostics import Diagnostics
from probdr._inference.posterior import Posterior, assemble
from probdr._inference.prepare import prepare
from probdr._inference.progress import progress_bar
from probdr._models.base import Model
from probdr._models.protocols import Density, HasDensity
from probdr._models.symmetry import Parameters

_CHUNK = 100
_N_PARTICLES = 4
_N_CHECKS = 250
_LEARNING_RATE = 0.1
_MAX_DRIFT = 0.3

Guide = tuple[Array, Array]
"""The means and log-deviations of independent normals."""


def svi(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    key: Key,
    n_draws: int = 1000,
    n_steps: int = 1000,
    progress: bool = True,
) -> Posterior:
    """Approximate the posterior of `model.generative` by maximising the ELBO (Kucukelbir and others, 2017).

    The approximation is independent normals, in the coordinates that `nuts` uses. Its regions can be too wide or
    too narrow where rows are few; check them with `calibrate`.

    Args:
        model, x, y, key, progress: As for `gibbs`.
        n_draws: The draws to take from the approximation, as one chain.
        n_steps: The steps of Adam, whose rate falls to zero over them.
    """
    n_draws, n_steps = as_count("n_draws", n_draws), as_count("n_steps", n_steps)
    rows, reference = prepare("svi", model, x, y, key, n_draws)
    density = cast(HasDensity, model)._density(rows, reference)
    train_key, draw_key = jax.random.split(as_key(key))
    state = _start(density)
    with progress_bar(n_steps, "svi", progress) as bar:
        for done in range(0, n_steps, _CHUNK):
            stop = min(done + _CHUNK, n_steps)
            state = jax.block_until_ready(_train(density, state, train_key, done, stop, n_steps))
            bar.update(stop - done)
    draws, drift = _finish(density, state[0], draw_key, n_draws)
    if not drift <= _MAX_DRIFT:
        warn(
            f"SVI stopped short of its optimum: its drift is {drift:.2g}, and should be at most {_MAX_DRIFT}. "
            "Raise n_steps, or use gibbs or nuts.",
            ConvergenceWarning,
        )
    return assemble(draws, reference, "svi", Diagnostics(drift=float(drift)), chains=False)


def _adam() -> Any:
    import optax

    return optax.scale_by_adam(b2=0.99)


def _elbo_gradient(density: Density, guide: Guide, key: Array) -> Guide:
    """From opposite pairs of particles, which cancel the noise that is linear in them."""
    noise = jax.random.normal(key, (_N_PARTICLES // 2, density.size))

    def elbo(guide: Guide) -> Array:
        means, log_deviations = guide
        positions = means[None] + jnp.exp(log_deviations)[None] * jnp.vstack([noise, -noise])
        return jax.vmap(density.log_density)(positions).mean() + log_deviations.sum()

    return jax.grad(elbo)(guide)


@kernel()
def _start(density: Density) -> tuple[Guide, Any]:
    guide = jnp.zeros(density.size), jnp.zeros(density.size) - 0.5
    return guide, _adam().init(guide)


@kernel()
def _train(density: Density, state: tuple[Guide, Any], key: Array, first: int, stop: int, n_steps: int) -> Any:
    def step(i: Array, state: tuple[Guide, Any]) -> tuple[Guide, Any]:
        guide, moments = state
        direction, moments = _adam().update(_elbo_gradient(density, guide, jax.random.fold_in(key, i)), moments)
        rate = _LEARNING_RATE * jnp.cos(jnp.pi / 2 * i / n_steps) ** 2
        return jax.tree.map(lambda value, change: value + rate * change, guide, direction), moments

    return lax.fori_loop(first, stop, step, state)


@kernel("n_draws")
def _finish(density: Density, guide: Guide, key: Array, n_draws: int) -> tuple[Parameters, Array]:
    """Draws, and how far a mean (in deviations) or a log-deviation would still move if the posterior were normal."""
    draw_key, check_key = jax.random.split(key)
    means, deviations = guide[0], jnp.exp(guide[1])

    def add(i: Array, total: Guide) -> Guide:
        return jax.tree.map(jnp.add, total, _elbo_gradient(density, guide, jax.random.fold_in(check_key, i)))

    of_means, of_log_deviations = lax.fori_loop(0, _N_CHECKS, add, jax.tree.map(jnp.zeros_like, guide))
    drift = jnp.abs(
        jnp.stack([of_means * deviations / _N_CHECKS, jnp.log(jnp.maximum(1 - of_log_deviations / _N_CHECKS, 0)) / 2])
    ).max()
    positions = means[None] + deviations[None] * jax.random.normal(draw_key, (n_draws, density.size))
    return jax.tree.map(lambda values: values[None], jax.vmap(density.read)(positions)), drift
