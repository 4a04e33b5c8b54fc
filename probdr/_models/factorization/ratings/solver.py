"""The fit: alternating least squares, from the end of the path of ridges or from an earlier fit."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from probdr._core.control import iterate
from probdr._core.implicit import at_optimum, held
from probdr._core.kernel import kernel
from probdr._core.status import Info, Status, flag, nan_if_failed
from probdr._data.ratings import Ratings
from probdr._models.factorization.ratings.derivative import Coefficients, around_coefficients
from probdr._models.factorization.ratings.path import follow_path
from probdr._models.factorization.ratings.sweeps import Ridges, Sweep, mean_over, nudge, sweep
from probdr._models.factorization.ratings.symmetry import GeneralLinear
from probdr._models.factorization.ratings.table import RatingTable
from probdr._models.framework.symmetry import Parameters


@kernel("k", "biases", "max_iter")
def solve(
    ratings: Ratings, given: Ridges, start: Parameters | None, key: Array, tol: Any, k: int, biases: bool, max_iter: int
) -> tuple[Info, Parameters, Ridges]:
    """How the fit ended, its parameters, and its ridges."""
    table = RatingTable.of(ratings, k, biases)
    ridges = given._replace(ridge=None if given.ridge is None else given.ridge / table.unit)
    if start is None:
        items, ridges = follow_path(table, ridges, key)
    else:
        items = nudge(key, table.coefficients(start, "item"), 1e-3)
    found = _search(*held((table, items, ridges, tol)), max_iter)
    best, info = at_optimum(around_coefficients, *found, (table, ridges.of_coefficients(table)))
    is_valid = ratings._valid.all() & (table.weights.sum() > 0)
    for ridge in jax.tree.leaves(given):
        is_valid &= ridge >= 0
    info = Info(flag(Status.INVALID_INPUT, ~is_valid, info.status), info.n_iter, table.unit**2 * info.objective)
    info, fields = nan_if_failed(info, table.parameters(best.users, best.items, 0.0, best.noise_variance))
    return info, fields, Ridges(ridges.ridge * table.unit, jnp.zeros(()) + ridges.bias_ridge)


def _search(table: RatingTable, items: Array, ridges: Ridges, tol: Any, max_iter: int) -> tuple[Coefficients, Info]:
    def step(state: Sweep) -> tuple[Sweep, Array]:
        new = sweep(table, state, ridges)
        return new, jnp.sqrt(mean_over(table, (new.residuals - state.residuals) ** 2))

    first = Sweep.at(table, items)._replace(residuals=table.values + 1)
    state, n_iter, status = iterate(step, first, max_iter=max_iter, tol=tol)
    fields = table.parameters(state.users, state.items, 0.0, state.noise_variance)
    items = table.coefficients(GeneralLinear().standard(fields), "item")
    users = table.regress(table.users, items).solve(jnp.diag(ridges.of_coefficients(table)))[0]
    return Coefficients(users, items, state.noise_variance), Info(status, n_iter, state.objective)
