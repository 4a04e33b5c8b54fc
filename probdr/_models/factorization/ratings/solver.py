"""The fit: alternating least squares, from a heavy ridge down to the one that is wanted.

A heavy ridge leaves only the strongest components, so following it down avoids poor optima. With a tenth of the
ratings held out, the same path chooses the ridge.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.control import iterate, without_derivative
from probdr._core.kernel import epsilon, kernel
from probdr._core.status import Info, Status, flag, nan_if_failed
from probdr._data.ratings import Ratings
from probdr._linalg.norms import one_if_zero
from probdr._models.factorization.ratings.symmetry import GeneralLinear
from probdr._models.factorization.ratings.table import RatingTable
from probdr._models.framework.symmetry import Parameters

_HELD_OUT = 0.1
_STAGE_RATIO = 0.8
_N_STAGES = 48
_STAGE_SWEEPS = 5
_MOMENTUM = 0.8


class Ridges(NamedTuple):
    """The penalties on the factors and on the biases. `None` is to be chosen."""

    ridge: Any
    bias_ridge: Any


class _State(NamedTuple):
    """The coefficients, the items' last move, and what the sweep that made them found."""

    users: Array
    items: Array
    move: Array
    residuals: Array
    objective: Array
    noise_variance: Array
    bias_variance: Array
    user_variance: Array


@kernel("k", "biases", "max_iter")
def solve(
    ratings: Ratings, given: Ridges, start: Parameters | None, key: Array, tol: Any, k: int, biases: bool, max_iter: int
) -> tuple[Info, Parameters, Ridges]:
    """How the fit ended, its parameters, and its ridges."""
    ratings, given = without_derivative((ratings, given), "MatrixFactorization.fit has no derivative.")
    table = RatingTable.of(ratings, k, biases)
    ridges = given._replace(ridge=None if given.ridge is None else given.ridge / table.unit)
    if start is None:
        state, ridges = _follow_path(table, ridges, key)
    else:
        state = _blank(table, _nudge(key, table.coefficients(start, "item"), 1e-3))

    def step(state: _State) -> tuple[_State, Array]:
        new = _sweep(table, state, ridges)
        return new, jnp.sqrt(_mean(table, (new.residuals - state.residuals) ** 2))

    state, n_iter, status = iterate(step, state._replace(residuals=state.residuals + 1), max_iter=max_iter, tol=tol)
    fields = table.parameters(state.users, state.items, 0.0, state.noise_variance)
    items = table.coefficients(GeneralLinear().standard(fields), "item")
    users = table.regress(table.users, items).solve(jnp.diag(_penalties(table, ridges)))[0]
    is_valid = ratings._valid.all() & (table.weights.sum() > 0)
    for ridge in jax.tree.leaves(given):
        is_valid &= ridge >= 0
    info = Info(flag(Status.INVALID_INPUT, ~is_valid, status), n_iter, table.unit**2 * state.objective)
    info, fields = nan_if_failed(info, table.parameters(users, items, 0.0, state.noise_variance))
    return info, fields, Ridges(ridges.ridge * table.unit, jnp.zeros(()) + ridges.bias_ridge)


def _mean(table: RatingTable, values: Array) -> Array:
    return jnp.sum(table.weights * values) / one_if_zero(table.weights.sum())


def _penalties(table: RatingTable, ridges: Ridges) -> Array:
    return jnp.where(jnp.arange(table.width) < table.k, *ridges)


def _nudge(key: Array, items: Array, size: float | Array) -> Array:
    """A component that a ridge has shrunk to zero cannot grow again without a push."""
    return items + size * jax.random.normal(key, items.shape, jnp.float32)


def _blank(table: RatingTable, items: Array) -> _State:
    users, one = jnp.zeros((table.shape[0], table.width)), jnp.ones(())
    return _State(users, items, jnp.zeros_like(items), table.values, one * jnp.inf, one, one, one)


def _sweep(table: RatingTable, state: _State, ridges: Ridges) -> _State:
    """Solve for the users and then the items, from a point ahead of the last. A sweep that loses drops its momentum."""
    penalties, k = _penalties(table, ridges), table.k
    users, user_spreads = table.regress(table.users, state.items + _MOMENTUM * state.move).solve(jnp.diag(penalties))
    items, item_spreads = table.regress(table.items, users).solve(jnp.diag(penalties))
    sizes = jnp.sum(users**2, axis=0), jnp.sum(items**2, axis=0)
    stretch = jnp.where((jnp.arange(table.width) < k) & (sizes[0] * sizes[1] > 0), (sizes[0] / sizes[1]) ** 0.25, 1)
    users, items = users / stretch[None], items * stretch[None]

    residuals, n = table.residuals(users, items), table.weights.sum()
    both, spreads = jnp.vstack([users, items]), jnp.vstack([user_spreads, item_spreads])
    error = jnp.sum(table.weights * residuals**2)
    objective = error + jnp.sum(penalties[None] * both**2)
    learned = jnp.where(spreads < 0.5 / epsilon() ** 2, jnp.maximum(1 - penalties[None] * spreads, 0), 0)
    noise_variance = jnp.maximum(error / jnp.maximum(n - learned.sum(), 0.05 * n), epsilon() ** 2)
    bias_variance = jnp.sum(both[:, -1] ** 2) / jnp.maximum(learned[:, -1].sum(), 1e-3)
    user_variance = jnp.mean(users[:, :k] ** 2 + noise_variance * user_spreads[:, :k] * (learned[: len(users), :k] > 0))
    move = jnp.where(objective < state.objective, items - state.items, 0) * jnp.isfinite(state.objective)
    return _State(users, items, move, residuals, objective, noise_variance, bias_variance, user_variance)


class _Stage(NamedTuple):
    state: _State
    ridges: Ridges
    error: Array


def _follow_path(table: RatingTable, given: Ridges, key: Array) -> tuple[_State, Ridges]:
    """A start, and the ridges. That on the biases is the noise variance over theirs (MacKay, 1992)."""
    split_key, nudge_key = jax.random.split(key)
    held_out = (jax.random.uniform(split_key, table.values.shape, jnp.float32) < _HELD_OUT) & (given.ridge is None)
    training, test = table.replace(weights=table.weights * ~held_out), table.replace(weights=table.weights * held_out)
    # Pure noise has about the largest singular value of 1 times this sum, and a larger ridge leaves nothing of it.
    heaviest = 1.5 * sum(jnp.sqrt(table.weights.sum() / size) for size in table.shape)
    ratio, n_stages = (_STAGE_RATIO, _N_STAGES) if given.ridge is None else (_STAGE_RATIO**3, _N_STAGES // 6)

    def advance(carry: tuple[Array, _Stage, _Stage]) -> tuple[tuple[Array, _Stage, _Stage], Array]:
        i, (state, ridges, _), best = carry
        ridge = jnp.maximum(heaviest * ratio**i, 0 if given.ridge is None else given.ridge)
        bias_ridge = jnp.clip(state.noise_variance / (state.bias_variance + epsilon() ** 2), 1e-6, 1e4)
        ridges = Ridges(ridge, bias_ridge if given.bias_ridge is None else ridges.bias_ridge)
        push = jnp.minimum(0.03, 0.1 * jnp.sqrt(state.noise_variance))
        state = _blank(table, _nudge(jax.random.fold_in(nudge_key, i), state.items, push))
        state = lax.fori_loop(0, _STAGE_SWEEPS, lambda _, state: _sweep(training, state, ridges), state)
        stage = _Stage(state, ridges, _mean(test, state.residuals**2))
        is_best = (stage.error < best.error) | (given.ridge is not None) | (i == 0)
        best = jax.tree.map(lambda new, old: jnp.where(is_best, new, old), stage, best)
        is_past = (ridge < 0.7 * best.ridges.ridge) & (stage.error > 1.02 * best.error)
        return (i + 1, stage, best), jnp.where(is_past if given.ridge is None else ridge <= given.ridge, 0.0, 1.0)

    ridges = Ridges(heaviest, jnp.ones(()) * (1 if given.bias_ridge is None else given.bias_ridge))
    first = _Stage(_blank(table, jnp.zeros((table.shape[1], table.width))), ridges, jnp.zeros(()))
    (_, _, best), _, _ = iterate(advance, (jnp.int32(0), first, first), max_iter=n_stages, tol=0.5)
    # Where users have many ratings the error is flat in the ridge, but a new user with few still needs their prior's.
    least = jnp.minimum(0.5 * best.state.noise_variance / one_if_zero(best.state.user_variance), heaviest)
    ridge = jnp.maximum(best.ridges.ridge, least) if given.ridge is None else given.ridge
    return _blank(table, best.state.items), best.ridges._replace(ridge=ridge)
