"""The point fit: the posterior mode of the sample sites, with each row's z integrated out by Laplace's approximation.

A search from one random start goes in three stages, each of which frees more of the position:

1. With z held at zero, the parameters that then reach the likelihood, such as means and noise. Otherwise a component
   would stand in for the mean. A small random step then leaves the saddle at which z explains nothing.
2. All that reach the likelihood. A prior's own scale stays put, as it would collapse onto loadings that are still small.
3. Everything.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.blocks import map_blocks, sum_blocks
from probdr._core.control import converge
from probdr._core.kernel import kernel
from probdr._core.pytree import Struct
from probdr._core.status import Info, Status, flag, nan_if_failed
from probdr._data.rows import Rows
from probdr._data.training import LEAST_COUNT
from probdr._linalg import small
from probdr._linalg.lbfgs import Point, equilibrate, minimize_nats
from probdr._models.framework.symmetry import Parameters
from probdr._models.general.conditional import Modes, find_modes, laplace
from probdr._models.general.program import Likelihood, Program

_FIRST_JITTER = 0.01
_ROUGH_TOLERANCE = 0.1
_LAST_STAGE = 2


class _Scaled(Likelihood):
    """The likelihood at `gain` × z. With a gain of zero, z has no effect."""

    gain: Array

    def cells(self, z: Array) -> object:
        return super().cells(self.gain * z)


class Objective(Struct):
    """Minus the log-posterior of a position. `rows` are bare, and a row of no weight has no observed cell."""

    program: Program
    rows: Rows
    weights: Array
    gain: Array

    @classmethod
    def of(cls, program: Program, rows: Rows) -> "Objective":
        if rows.weights is None:
            return cls(program, Rows(rows.values, rows.observed), jnp.ones(rows.shape[0]), jnp.ones(()))
        return cls(program, Rows(rows.values, rows.mask & (rows.weights > 0)[:, None]), rows.weights, jnp.ones(()))

    def evaluate(self, position: Array, found: tuple[Array, Array]) -> Point:
        """`found` holds each row's last mode, to start from, and a typical point of its posterior."""
        likelihood, (n, k) = self._likelihood(position), found[0].shape
        width = 4 * (k + 1) * (self.program.d + k)

        def search(block: tuple[Rows, Array]) -> tuple[Array, Array]:
            modes = find_modes(likelihood, *block)
            return modes.z, jnp.moveaxis(modes.roots, -1, 0)

        def loss(position: Array, block: tuple[Rows, Array, Array, Array], real: Array) -> Array:
            rows, weights, z, roots = block
            _, log_evidence = laplace(self._likelihood(position), rows, Modes(z, jnp.moveaxis(roots, 0, -1)))
            return -(weights * real) @ log_evidence

        z, roots = map_blocks(search, (self.rows, found[0]), width)
        of_rows = sum_blocks(
            lambda *block: jax.value_and_grad(loss)(position, *block), (self.rows, self.weights, z, roots), width
        )
        of_prior = jax.value_and_grad(lambda position: self.program.at(position)[1])(position)
        typical = z + small.colour(jnp.moveaxis(roots, 0, -1), typical_noise(n, k).T).T
        return Point(position, of_rows[0] - of_prior[0], of_rows[1] - of_prior[1], (z, typical))

    def given_z(self, position: Array, z: Array) -> tuple[Array, Array]:
        """Minus the log-likelihood at these (n, k) coordinates, and its gradient in the position."""

        def loss(position: Array, block: tuple[Rows, Array, Array], real: Array) -> Array:
            rows, weights, z = block
            return -(weights * real) @ jax.vmap(self._likelihood(position).log_joint)(z, rows)

        blocks = self.rows, self.weights, z
        return sum_blocks(lambda *block: jax.value_and_grad(loss)(position, *block), blocks, 4 * self.program.d)

    def rescale(self, position: Array, z: Array, scales: Array) -> Array:
        """Better estimates of the position's standard deviations, given z and each other."""

        def gradient(position: Array) -> Array:
            return self.given_z(position, z)[1] - jax.grad(lambda own: self.program.at(own)[1])(position)

        return equilibrate(gradient, position, scales)

    def _likelihood(self, position: Array) -> Likelihood:
        own = self.program.at(position)[0].likelihood
        return _Scaled(own.model, own.parameters, own.d, self.gain)


def typical_noise(n: int, k: int) -> Array:
    """Fixed (n, k) standard normal numbers, the same in either precision."""
    return jax.random.normal(jax.random.key(0), (n, k), jnp.float32).astype(float)


def first_position(program: Program, key: Array) -> Array:
    """The centre of the prior, moved a little, so that no product of two parameters is exactly zero."""
    centre = program.position(None)
    return centre + _FIRST_JITTER * jax.random.normal(key, centre.shape, jnp.float32)


class _Progress(NamedTuple):
    stage: Array
    position: Array
    modes: Array
    scales: Array
    info: Info


@kernel()
def solve(
    program: Program, rows: Rows, init: Parameters | None, key: Array, tol: float | Array
) -> tuple[Info, Parameters]:
    """The values of the sample sites at the mode, from an earlier fit's if there are any, and otherwise from `key`."""
    objective, (n, k) = Objective.of(program, rows), (rows.shape[0], program.model.n_components)
    start_key, step_key = jax.random.split(key)
    start, noise = first_position(program, start_key) if init is None else program.position(init), typical_noise(n, k)

    def run_stage(now: _Progress) -> _Progress:
        own, position, is_free = objective, now.position, jnp.ones(len(start), bool)
        if init is None:
            own = objective.replace(gain=jnp.minimum(now.stage, 1).astype(float))
            is_free = (own.given_z(position, noise)[1] != 0) | (now.stage == _LAST_STAGE)
        is_last = (now.stage > 0) & is_free.all()

        def evaluate(position: Array, found: tuple[Array, Array]) -> Point:
            point = own.evaluate(position, found)
            return point._replace(gradient=jnp.where(is_free, point.gradient, 0))

        def rescale(point: Point, scales: Array) -> Array:
            return objective.rescale(point.position, point.found[1], scales)

        n_left, own_tol = program.model.max_iter - now.info.n_iter, jnp.where(is_last, tol, _ROUGH_TOLERANCE)
        best, scales, n_iter, status = minimize_nats(
            evaluate, rescale, position, (now.modes, noise), now.scales, max_iter=jnp.maximum(n_left, 1), tol=own_tol
        )
        is_last |= (status == int(Status.NUMERICAL_FAILURE)) | (n_iter >= n_left)
        position = best.position
        if init is None:
            step = scales * jax.random.normal(step_key, start.shape, jnp.float32) * ((now.stage == 0) & ~is_last)
            position += _harmless_share(objective, position, step, noise) * step
        info = Info(status, now.info.n_iter + n_iter, best.value)
        return _Progress(jnp.where(is_last, _LAST_STAGE, now.stage) + 1, position, best.found[0], scales, info)

    info = Info(jnp.int32(0), jnp.int32(0), jnp.zeros(()))
    first = _Progress(
        jnp.int32(0 if init is None else _LAST_STAGE), start, jnp.zeros((n, k)), jnp.ones_like(start), info
    )
    last = lax.while_loop(lambda now: now.stage <= _LAST_STAGE, run_stage, first)

    sites = program.model._symmetry.standard(program.at(last.position)[0].sites)
    counts = objective.weights @ objective.rows.mask
    is_valid = (objective.weights >= 0).all() & (objective.weights.sum() >= LEAST_COUNT) & (counts > 0).all()
    is_valid &= jnp.isfinite(rows.values).all() & (last.info.n_iter > 1 - (program.model.max_iter == 1))
    return nan_if_failed(last.info.replace(status=flag(Status.INVALID_INPUT, ~is_valid, last.info.status)), sites)


def _harmless_share(objective: Objective, position: Array, step: Array, z: Array) -> Array:
    """The largest of 1, ½, ¼, … for which that share of the step costs the likelihood little."""
    allowed = len(position) + objective.weights.sum() * objective.program.d / 4

    def halve(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        share, before = state
        value = objective.given_z(position + share * step, z)[0]
        is_first, is_harmless = share == 0, value <= before + allowed
        following = jnp.where(is_first, 1, jnp.where(is_harmless, share, share / 2))
        return (following, jnp.where(is_first, value, before)), (is_first | ~is_harmless).astype(float)

    return converge(halve, (jnp.zeros(()), jnp.zeros(())), max_iter=30, tol=0)[0][0]
