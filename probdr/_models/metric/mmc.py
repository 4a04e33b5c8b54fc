"""Xing and others' metric for clustering."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.arguments import Key, as_positive, as_switch
from probdr._core.control import converge
from probdr._core.kernel import kernel
from probdr._core.pytree import static
from probdr._core.status import Info
from probdr._data.rows import Rows
from probdr._linalg.eigen import principal_rotation
from probdr._linalg.norms import column_norms, one_if_zero, safe_sqrt
from probdr._models.framework.symmetry import Parameters
from probdr._models.metric.base import IterativeMetricModel, MetricFit
from probdr._models.metric.problem import FLOOR, Search, build_problem, leading_axes, widened
from probdr.losses._metric import separation

_MAX_ATTEMPTS = 3
_LOGIT_RANGE = 20.0
_N_BISECTIONS = 24


class MMC(IterativeMetricModel):
    """The M that maximises mean ρ over dissimilar pairs, with mean ρ² over similar ones at most 1.

    ρ is the distance under M, which is positive semidefinite (Xing and others, 2002). At full rank the problem is
    convex. Its optimum often has a low rank. `probdr.losses.mmc` is the loss.

    Args:
        n_components: k, the greatest rank of M. `None` is d, and below that the optimum is local.
        squared: Maximise the mean of ρ² instead. The optimum then has rank one.
        max_trace: A bound on the trace of M, in the data's units. Without it, no column's units matter.
        max_iter: The most steps of a search, of which there may be three.
        tol: Stop when the last few steps change the loss by less than this share: 1e-5, or 1e-6 in float64.

    >>> import probdr
    >>> x = [[0.0, 0.0], [0.1, 5.0], [1.0, 0.0], [0.9, 5.0]]
    >>> fit = probdr.MMC().fit(x, probdr.Pairs(similar=[(0, 1), (2, 3)], dissimilar=[(0, 2), (1, 3)]))
    >>> round(float(fit.distance(x[0], x[2])), 1)
    10.0
    """

    _: KW_ONLY
    squared: bool = static(default=False)
    max_trace: float | Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_switch, "squared")
        self._coerce(as_positive, "max_trace")

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        key: Key | None = None,
        weights: Any = None,
        init: MetricFit | None = None,
        optimizer: Any = None,
        progress: bool = True,
    ) -> "MMCFit":
        """Fit complete rows. With labels, a step takes time in proportion to n², and memory to n.

        Args:
            x, y, key, weights: As for `PullPush.fit`.
            init: An earlier fit of any metric learner, to start from.
            optimizer: An Optax transformation. By default, L-BFGS.
            progress: Show a progress bar for a long fit.
        """
        return self._fit(self._read(x, y, weights), init, optimizer=optimizer, progress=progress)

    def _n_floats(self, d: int, k: int) -> int:
        return super()._n_floats(d, k) + 4 * d * d

    def _solve(self, data: Rows, init: Any = None, key: Any = None, optimizer: Any = None) -> "MMCFit":
        max_trace = jnp.inf if self.max_trace is None else self.max_trace
        rows, search, max_trace = self._without_derivative(data, self._search(data, init, optimizer), max_trace)
        info, parameters = _solve(rows, search, self.squared, max_trace)
        return MMCFit(self, info, data.columns, **parameters)


class MMCFit(MetricFit):
    """The result of `MMC.fit`. Its `info.objective` is minus the mean of ρ, or of ρ², over the dissimilar pairs.

    Attributes:
        components: (k, d), the map L. Its training coordinates are uncorrelated, and in order of variance.
        mean, scale: (d,) means and standard deviations of the columns.
    """

    model: MMC


@kernel("squared")
def _solve(rows: Rows, search: Search, squared: bool, max_trace: float | Array) -> tuple[Info, Parameters]:
    """In one basis, both bounds are weighted sums of the squares of the map's rows, with weights that add up to 1."""
    problem = build_problem(rows, jnp.asarray(max_trace > 0))
    whiten, singular = problem.whitener()
    white = whiten(jnp.eye(rows.width), FLOOR**-0.5)
    in_data_units = jnp.nan_to_num(white / problem.units.spread[:, None] / jnp.sqrt(max_trace))
    turn = principal_rotation(in_data_units)
    cosines = 1 / jnp.hypot(1, tangents := column_norms(in_data_units @ turn))
    basis, bounds = white @ turn * cosines[None], jnp.stack([cosines, tangents * cosines]) ** 2
    values, axes, *_ = leading_axes(problem.dissimilar.root @ basis, search.k)
    start = axes * safe_sqrt(values)[None]
    if search.init is not None:
        start = widened(turn.T @ whiten.undo(problem.standard(search.init), FLOOR**-0.5) / cosines[:, None], start)
    best, info = _maximize(lambda own: separation(problem.mapped(basis @ own), squared), bounds, start, search)
    return problem.report(problem.principal(basis @ best), info.replace(status=jnp.maximum(info.status, singular)))


def _maximize(reach: Callable[[Array], Array], bounds: Array, start: Array, search: Search) -> tuple[Array, Info]:
    """The map within the bounds for which the convex function `reach` is greatest.

    A search can end where both bounds are met though only one should be. A better map then lies along the gradient.
    """

    def loss(position: Array) -> Array:
        return -jnp.log(one_if_zero(reach(_farthest_along(position, bounds))))

    def attempt(state: tuple[Array, Array, Info]) -> tuple[tuple[Array, Array, Info], Array]:
        position, _, earlier = state
        position, info = search.run(loss, position / one_if_zero(column_norms(position.ravel())))
        value, slope = jax.value_and_grad(reach)(best := _farthest_along(position, bounds))
        gain = jnp.vdot(slope, _farthest_along(slope, bounds) - best) / one_if_zero(value)
        return (slope, best, Info(info.status, earlier.n_iter + info.n_iter, -value)), gain * info.converged

    first = start, start, Info(jnp.int32(0), jnp.int32(0), jnp.zeros(()))
    return converge(attempt, first, max_iter=_MAX_ATTEMPTS, tol=search.tol)[0][1:]


def _farthest_along(position: Array, bounds: Array) -> Array:
    """The map within both of the (2, d) bounds that has the greatest inner product with `position`.

    An optimum that meets both bounds is the image of a whole region, so the loss has no crease there. The map is
    `position` over a blend of the bounds: one alone, or else the blend at which both are met.
    """
    squares = jnp.sum(position**2, axis=1)

    def blend(logit: Array) -> Array:
        return jax.nn.sigmoid(-logit) * bounds[0] + jax.nn.sigmoid(logit) * bounds[1]

    def imbalance(logit: Array) -> Array:
        return squares @ ((bounds[0] - bounds[1]) / blend(logit) ** 2)

    def halve(i: Array, logit: Array) -> Array:
        return lax.stop_gradient(logit + jnp.where(imbalance(logit) < 0, 0.5, -0.5) * _LOGIT_RANGE / 2.0**i)

    logit = lax.fori_loop(0, _N_BISECTIONS, halve, jnp.zeros(()))
    # A step of Newton's method gives the root its derivative.
    excess, slope = jax.value_and_grad(imbalance)(logit)
    meets_both = (jnp.abs(logit) < _LOGIT_RANGE - 0.01) & (slope > 0)
    logit -= jnp.where(meets_both, excess, 0) / jnp.where(meets_both, lax.stop_gradient(slope), 1)
    direction = position / blend(logit)[:, None]
    return direction * lax.rsqrt(one_if_zero(jnp.max(bounds @ jnp.sum(direction**2, axis=1))))
