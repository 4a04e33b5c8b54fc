"""Limited-memory BFGS with a preconditioner (Nocedal and Wright, 2006, chapter 7)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.control import iterate, redo_if
from probdr._core.kernel import epsilon
from probdr._core.status import Status, flag
from probdr._linalg.norms import one_if_zero

_MEMORY = 30
_WINDOW = 6
_LONG_WINDOW, _LONG_TOLERANCES = 50, 2000
_RESCALE_EVERY, _FIRST_RESCALINGS = 8, 5
_FIRST_RADIUS = 0.5
_SUFFICIENT_DECREASE = 1e-4
_N_PROBES = 8


def two_loop(gradient: Array, steps: Array, changes: Array, precondition: Callable[[Array], Array]) -> Array:
    """The inverse Hessian times `gradient`, by the two-loop recursion (Nocedal, 1980).

    `steps` and `changes` are the past changes in position and in gradient, newest first and zero where there are none
    yet. `precondition` applies the first guess at the inverse Hessian.
    """
    scales = 1 / one_if_zero(jax.vmap(jnp.vdot)(steps, changes))

    def back(direction: Array, past: tuple[Array, ...]) -> tuple[Array, Array]:
        step, change, scale = past
        share = scale * jnp.vdot(step, direction)
        return direction - share * change, share

    def forth(direction: Array, past: tuple[Array, ...]) -> tuple[Array, None]:
        step, change, scale, share = past
        return direction + (share - scale * jnp.vdot(change, direction)) * step, None

    direction, shares = lax.scan(back, gradient, (steps, changes, scales))
    return lax.scan(forth, precondition(direction), (steps, changes, scales, shares), reverse=True)[0]


def equilibrate(gradient: Callable[[Array], Array], position: Array, scales: Array) -> Array:
    """Update the coordinates' `scales` so that each row of the scaled Hessian has a norm nearer to 1.

    This is one step of the method of Ruiz (2001), as in docs/objectives.md, eq. 9. The norms are estimated from
    products with a few fixed vectors of random signs (Dauphin and others, 2015). If the Hessian is diagonal, the new
    scales are the standard deviations of the normal distribution that has it as its precision.
    """
    probes = jax.random.rademacher(jax.random.key(0), (_N_PROBES, len(position))).astype(position.dtype)
    products = lax.map(lambda probe: scales * jax.jvp(gradient, (position,), (scales * probe,))[1], probes)
    lengths = jnp.abs(products).max(axis=0)
    lengths *= jnp.sqrt(jnp.mean((products / one_if_zero(lengths)[None]) ** 2, axis=0))
    return jnp.where(jnp.isfinite(lengths) & (lengths > 0), scales * lax.rsqrt(jnp.maximum(lengths, 1e-4)), scales)


class Point(NamedTuple):
    """A position, the objective and its gradient there, and in `found` the result of the evaluation's inner search."""

    position: Array
    value: Array
    gradient: Array
    found: Any


class _Search(NamedTuple):
    here: Point
    scales: Array
    steps: Array
    changes: Array
    direction: Array
    radius: Array  # The most that the next step may move any coordinate.
    gains: Array  # The decreases that the gradient predicted for the last few trial steps.
    falls: Array  # The decreases that were achieved, over a longer window.
    is_blocked: Array  # Whether a trial was not finite, since the last accepted step of full length.
    n_moves: Array


def minimize_nats(
    evaluate: Callable[[Array, Any], Point],
    rescale: Callable[[Point, Array], Array] | None,
    start: Array,
    found: Any,
    scales: Any = None,
    *,
    precondition: Callable[[Point, Array], Array] | None = None,
    max_iter: int | Array,
    tol: float | Array,
) -> tuple[Point, Array, Array, Array]:
    """Minimise a negative log-density by L-BFGS, where each evaluation needs an inner search.

    Optax's L-BFGS cannot pass the result of one inner search to the next. It also judges a step by the difference of
    two values, which in float32 is mostly rounding long before the gradient is. Here, if the gradient predicts a
    decrease of under one nat, the decrease is measured by the trapezoid rule on the two gradients
    (docs/objectives.md, eq. 8).

    The search ends when none of the last 6 trial steps had a predicted decrease of more than `tol` nats. On a rough
    objective the predictions stay large, so it also ends when the last 50 achieved under 2,000 times `tol` in all.

    Args:
        evaluate: Returns the `Point` at a position, given the `found` of the current point.
        rescale: Returns better scales for the coordinates, given the current point and scales.
        start: The first position.
        found: The start of the first inner search.
        scales: The first scales of the coordinates.
        precondition: In place of `rescale` and `scales`, multiplies a vector by an approximate inverse Hessian at a
            point.

    Returns:
        The last accepted point, the scales, the number of steps and the status.
    """

    def advance(state: _Search) -> tuple[_Search, Array]:
        here, reach = state.here, jnp.abs(state.direction).max()
        step, is_cut_short = state.direction * jnp.minimum(1, state.radius / one_if_zero(reach)), reach > state.radius
        there, length = evaluate(here.position + step, here.found), jnp.abs(step).max()
        gain, change, is_first = -here.gradient @ step, there.gradient - here.gradient, here.value == jnp.inf
        fall, noise = here.value - there.value, 1 + 8 * epsilon() * jnp.abs(here.value)
        fall = jnp.where((gain < noise) & (fall > -noise), gain - change @ step / 2, fall)
        is_finite = jnp.isfinite(there.value + there.gradient.sum())
        accepted = (fall >= _SUFFICIENT_DECREASE * gain) & is_finite
        here = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), there, here)

        is_convex = change @ step > epsilon() * gain
        # A short step that is rejected has crossed a kink. Storing its change of gradient lets later steps follow it.
        is_informative = is_convex & (accepted | (gain < noise)) & is_finite
        steps, changes = (
            jnp.where(is_informative, jnp.vstack([new, past[:-1]]), past)
            for new, past in [(step, state.steps), (change, state.changes)]
        )
        scales = state.scales
        if rescale is not None:
            is_due = accepted & ((state.n_moves % _RESCALE_EVERY == 0) | (state.n_moves < _FIRST_RESCALINGS))
            scales = jnp.where(is_due, redo_if(is_due, lambda: rescale(here, state.scales), scales), scales)

        def guess(vector: Array) -> Array:
            return scales**2 * vector if precondition is None else precondition(here, vector)

        size = one_if_zero(steps[0] @ changes[0]) / one_if_zero(changes[0] @ guess(changes[0]))
        direction = -two_loop(here.gradient, steps, changes, lambda vector: size * guess(vector))
        # Where the objective is concave, as it is about a saddle, the steps must grow to leave.
        growth = jnp.where(accepted & ~is_convex, 3 * length / one_if_zero(jnp.abs(direction).max()), 1)
        radius = jnp.where(accepted, jnp.maximum(state.radius, 2 * length), length / 4)
        # A step that was cut short and accepted could have gained more, so the whole step's prediction counts. Where
        # the objective is concave, even that is no bound.
        predicted = jnp.where(accepted, -state.here.gradient @ state.direction, gain)
        is_unbounded = is_first | (accepted & is_cut_short & ~is_convex)
        gains = jnp.append(state.gains[1:], jnp.where(is_unbounded, jnp.inf, predicted))
        direction *= jnp.maximum(growth, 1)
        falls = jnp.append(state.falls[1:], jnp.where(accepted, fall, 0))
        is_blocked = ~is_finite | (state.is_blocked & ~(accepted & ~is_cut_short))
        state = _Search(
            here, scales, steps, changes, direction, radius, gains, falls, is_blocked, state.n_moves + accepted
        )
        return state, jnp.where(is_first & ~accepted, jnp.nan, jnp.minimum(gains.max(), falls.sum() / _LONG_TOLERANCES))

    # With no direction, the first step only evaluates the start, so the objective is compiled once.
    zeros, memory, infinity = jnp.zeros_like(start), jnp.zeros((_MEMORY, len(start))), jnp.array(jnp.inf, start.dtype)
    first = _Search(
        here=Point(start, infinity, zeros, found),
        scales=scales,
        steps=memory,
        changes=memory,
        direction=zeros,
        radius=jnp.array(_FIRST_RADIUS, start.dtype),
        gains=jnp.full(_WINDOW, infinity),
        falls=jnp.full(_LONG_WINDOW, infinity),
        is_blocked=jnp.array(False),
        n_moves=jnp.int32(0),
    )
    last, n_iter, status = iterate(advance, first, max_iter=max_iter, tol=tol)
    # A search that has stopped against a region where the objective is not finite has not found a minimum.
    is_stuck = last.is_blocked & (-last.here.gradient @ last.direction > _LONG_TOLERANCES * tol)
    return last.here, last.scales, n_iter, flag(Status.MAX_ITER, is_stuck, status)
