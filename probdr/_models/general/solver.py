"""The point fit: the posterior mode of the sample sites, with each row's z integrated out.

Laplace's approximation alone would not do for that: on binary items, its maximum has loadings several times too large.

The search starts from the parameters that best explain the table given a first guess at z, which `start.py` makes
without the model. Starting with z free as well ends in a poor mode for some tables of large counts.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.blocks import map_blocks, sum_blocks
from probdr._core.kernel import kernel
from probdr._core.pytree import Struct
from probdr._core.status import Info, Status, flag, nan_if_failed
from probdr._data.rows import Rows
from probdr._data.training import LEAST_COUNT
from probdr._linalg import small
from probdr._linalg.lbfgs import Point, equilibrate, minimize_nats
from probdr._models.framework.symmetry import Parameters
from probdr._models.general.conditional import N_OWN_NODES, Modes, evidence_to_maximize, find_modes, has_grid, n_nodes
from probdr._models.general.gauge import Triangle
from probdr._models.general.program import Likelihood, Program
from probdr._models.general.start import first_coordinates, first_position, typical_noise

_ROUGH_TOLERANCE = 0.1
_ROUGH_STEPS = 200


class Objective(Struct):
    """Minus the log-posterior of a position. `rows` are bare, and a row of no weight has no observed cell."""

    program: Program
    rows: Rows
    weights: Array

    @classmethod
    def of(cls, program: Program, rows: Rows) -> "Objective":
        if rows.weights is None:
            return cls(program, Rows(rows.values, rows.observed), jnp.ones(rows.shape[0]))
        return cls(program, Rows(rows.values, rows.mask & (rows.weights > 0)[:, None]), rows.weights)

    def evaluate(self, position: Array, found: tuple[Array, Array]) -> Point:
        """`found` holds each row's last mode, to start from, and a typical point of its posterior."""
        likelihood, (n, k) = self._likelihood(position), found[0].shape
        width = (n_nodes(k) if has_grid(k) else N_OWN_NODES + 4 * k) * (self.program.d + k)

        def search(block: tuple[Rows, Array]) -> tuple[Array, Array]:
            modes = find_modes(likelihood, *block)
            return modes.z, jnp.moveaxis(modes.roots, -1, 0)

        def loss(position: Array, block: tuple[Rows, Array, Array, Array, Array], real: Array) -> Array:
            rows, weights, z, roots, numbers = block
            modes = Modes(z, jnp.moveaxis(roots, 0, -1))
            return -(weights * real) @ evidence_to_maximize(self._likelihood(position), rows, modes, numbers)

        z, roots = map_blocks(search, (self.rows, found[0]), width)
        of_rows = sum_blocks(
            lambda *block: jax.value_and_grad(loss)(position, *block),
            (self.rows, self.weights, z, roots, jnp.arange(n)),
            width,
        )
        typical = z + small.colour(jnp.moveaxis(roots, 0, -1), typical_noise(n, k).T).T
        return self._with_prior(position, *of_rows, found=(z, typical))

    def given_z(self, position: Array, z: Array) -> Point:
        """The objective with the rows at these (n, k) coordinates. It also finds the likelihood's own gradient."""

        def loss(position: Array, block: tuple[Rows, Array, Array], real: Array) -> Array:
            rows, weights, z = block
            return -(weights * real) @ jax.vmap(self._likelihood(position).log_joint)(z, rows)

        blocks = self.rows, self.weights, z
        of_rows = sum_blocks(lambda *block: jax.value_and_grad(loss)(position, *block), blocks, 4 * self.program.d)
        return self._with_prior(position, *of_rows, found=of_rows[1])

    def rescale(self, position: Array, z: Array, scales: Array) -> Array:
        """Better estimates of the position's standard deviations, given z and each other."""
        return equilibrate(lambda own: self.given_z(own, z).gradient, position, scales)

    def _with_prior(self, position: Array, value: Array, gradient: Array, found: Any) -> Point:
        log_prior, slope = jax.value_and_grad(lambda own: self.program.at(own)[1])(position)
        return Point(position, value - log_prior, gradient - slope, found)

    def _likelihood(self, position: Array) -> Likelihood:
        return self.program.at(position)[0].likelihood


@kernel()
def solve(program: Program, rows: Rows, init: Parameters | None, key: Array, tol: Any) -> tuple[Info, Parameters]:
    """The values of the sample sites at the mode, from an earlier fit's if there are any, and otherwise from `key`."""
    objective, model = Objective.of(program, rows), program.model
    if init is None:
        start, z, scales = _first_fit(objective, key)
    else:
        start, z = program.position(init), jnp.zeros((rows.shape[0], model.n_components))
        scales = jnp.ones_like(start)

    # Random nodes make the objective vary a little as the sites turn, which would draw the search on a long detour.
    triangle = None if has_grid(model.n_components) else Triangle.of(program, start, scales)

    def held(position: Array) -> Array:
        return position if triangle is None else triangle.without_turn(position)

    def evaluate(position: Array, found: tuple[Array, Array]) -> Point:
        own, pull_back = jax.vjp(held, position)
        point = objective.evaluate(own, found)
        return point._replace(position=position, gradient=pull_back(point.gradient)[0])

    def rescale(point: Point, scales: Array) -> Array:
        return objective.rescale(held(point.position), point.found[1], scales)

    best, _, n_iter, status = minimize_nats(evaluate, rescale, start, (z, z), scales, max_iter=model.max_iter, tol=tol)
    weights = objective.weights
    is_valid = (weights >= 0).all() & (weights.sum() >= LEAST_COUNT) & (weights @ objective.rows.mask > 0).all()
    is_valid &= jnp.isfinite(rows.values).all() & jnp.isfinite(objective.given_z(start, 0 * z).value)
    sites = model._symmetry.standard(program.at(held(best.position))[0].sites)
    return nan_if_failed(Info(flag(Status.INVALID_INPUT, ~is_valid, status), n_iter, best.value), sites)


def _first_fit(objective: Objective, key: Array) -> tuple[Array, Array, Array]:
    """A position that fits the table given a guess at z, that guess, and the position's scales.

    Only what reaches the likelihood moves. A prior's own scale would collapse onto loadings that are still small.
    """
    position_key, z_key = jax.random.split(key)
    start = first_position(objective.program, position_key)
    z = first_coordinates(objective.rows, objective.program.model.n_components, z_key)

    def evaluate(position: Array, _: Any) -> Point:
        point = objective.given_z(position, z)
        return point._replace(gradient=jnp.where(point.found == 0, 0, point.gradient))

    def rescale(point: Point, scales: Array) -> Array:
        return objective.rescale(point.position, z, scales)

    limits: dict[str, Any] = {"max_iter": _ROUGH_STEPS, "tol": _ROUGH_TOLERANCE}
    best, scales, *_ = minimize_nats(evaluate, rescale, start, start, jnp.ones_like(start), **limits)
    return best.position, z, scales
