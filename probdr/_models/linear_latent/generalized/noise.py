"""A Metropolis move of one continuous column's noise variance, together with every row's z.

Given z, the residuals fix a small variance, and given that, z keeps the residuals small. Updating them in turn then
takes thousands of sweeps. Here each z slides along a line that changes the column's η. On that line its posterior is
nearly normal, and it keeps its quantile, so the move is judged almost as if z were integrated out.

Of two columns that measure one thing, the data fix the sum of the noises far better than each. So the column that is
most like this one gives up the noise that this one gains. An ordinal column does that by growing steeper.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.variates import chi_square, chi_square_noise, exponential, standard_normals
from probdr._linalg import small
from probdr._linalg.norms import one_if_zero
from probdr._models.linear_latent.families import Ordinal
from probdr._models.linear_latent.families.base import by_column
from probdr._models.linear_latent.generalized.layout import Batch, Layout, take, total
from probdr._models.linear_latent.generalized.predictor import Block, Free, Predictor, RowLikelihood

_HIGH_LEVERAGE, _MOST_MOVES = 0.65, 2.0
"""A column whose η follows its own cell by the first is moved in every sweep, while the mean count allows."""
_LONGEST_STEP, _SHORTEST_STEP = 4.0, 1.0
"""In deviations of the variance's posterior."""


class NoiseMove(NamedTuple):
    """A normal stand-in for each of the m outputs, which is fixed at the chain's start and only shapes the proposals.

    Attributes:
        curvatures: Of a typical observed cell's log-likelihood in η.
        counts: The observed cells.
    """

    loadings: Array
    curvatures: Array
    counts: Array

    @classmethod
    def at(cls, layout: Layout, batch: Batch, free: Free, z: Array) -> "NoiseMove | None":
        """`None` if no column is continuous."""
        if not layout.of_columns("is_continuous").any():
            return None
        curvatures = layout.by_output(Predictor.of_free(layout, free).given(batch).curvatures(z))[:, 0]
        counts = jnp.maximum(jnp.count_nonzero(curvatures, axis=1), 1).astype(z.dtype)
        return cls(free.loadings, curvatures.sum(axis=1) / counts, counts)

    def __call__(
        self, key: Array, layout: Layout, batch: Batch, log_prior: Callable[[Free], Array], free: Free, z: Array
    ) -> tuple[Free, Array]:
        """The next parameters and (k, n) coordinates, after moving some columns that are chosen at random."""
        needs = layout.of_outputs("is_continuous") * jnp.minimum(self._leverages / _HIGH_LEVERAGE, 1) ** 4
        choice_key, key = jax.random.split(key)
        is_due = jax.random.uniform(choice_key, needs.shape) < needs / jnp.maximum(needs.sum() / _MOST_MOVES, 1)
        places = jnp.where(is_due, jnp.cumsum(is_due) - 1, -1)

        def move(i: Array, state: tuple[Free, Array]) -> tuple[Free, Array]:
            (free, z), is_chosen = state, places == i
            n_weights = z.shape[1] * ("student_t" in layout.likelihoods)
            noise = standard_normals(jax.random.fold_in(key, i), (2,), (2,), chi_square_noise(n_weights))
            proposal, log_jacobian = self._propose(noise[0], layout, is_chosen, free)
            moved, gain = _slide(noise[2], layout, batch, is_chosen, self._line(free, is_chosen), (free, proposal), z)
            is_accepted = -exponential(noise[1]) < gain + log_jacobian + log_prior(proposal) - log_prior(free)
            return jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), (proposal, moved), state)

        return lax.fori_loop(0, is_due.sum(), move, (free, z))

    @property
    def _leverages(self) -> Array:
        w = self.loadings
        return self.curvatures * jnp.sum(w @ _covariance(w, self.curvatures) * w, axis=1)

    def _propose(self, noise: Array, layout: Layout, is_chosen: Array, free: Free) -> tuple[Free, Array]:
        """New parameters, and the log-Jacobian.

        With the variance at s² of its own deviations, the walk is in s² + s. That suits both a normal posterior of the
        variance and one that has piled up at zero.
        """
        deviation, direction = self._ridge(layout, is_chosen)
        pairs = [(family, own) for family, own in zip(layout.families, free.own, strict=True) if family.is_continuous]
        variance = sum(jnp.sum(is_chosen[family.outputs] * jnp.exp(own[0])) for family, own in pairs)
        old, size = jnp.sqrt(variance / deviation), (_LONGEST_STEP / _SHORTEST_STEP) ** jax.scipy.special.ndtr(noise[1])
        reached = jnp.abs(old**2 + old + _SHORTEST_STEP * size * noise[0])
        new = 2 * reached / (1 + jnp.sqrt(1 + 4 * reached))
        proposal, log_jacobian = _with_more_noise(layout, free, deviation * (new**2 - old**2) * direction, self)
        return proposal, log_jacobian + jnp.log((2 + 1 / old) / (2 + 1 / new))

    def _ridge(self, layout: Layout, is_chosen: Array) -> tuple[Array, Array]:
        """The deviation of the column's variance, and the (m,) change in all the variances that goes with a unit of it.

        Normal columns whose covariance has the inverse P have the information n Pᵢⱼ²/2 in their noise variances.
        """
        w, h, chosen = self.loadings, self.curvatures, is_chosen.astype(self.loadings.dtype)
        diagonal = one_if_zero(h * (1 - self._leverages))
        off_diagonal = h * (w @ (_covariance(w, h) @ ((h * chosen) @ w)))
        can_yield = layout.of_outputs("is_continuous") | (np.array(layout.likelihoods) == "ordinal")[layout.owners]
        likeness = can_yield * (1 - chosen) * off_diagonal**2 / (diagonal * (chosen @ diagonal))
        is_partner = (jnp.arange(len(h)) == jnp.argmax(likeness)) & (likeness > 0)
        information = chosen @ (self.counts * diagonal**2) * jnp.maximum(1 - likeness.max() ** 2, 0.01) / 2
        return lax.rsqrt(information), (chosen - is_partner * (off_diagonal / diagonal) ** 2)

    def _line(self, free: Free, is_chosen: Array) -> Array:
        """The (k,) step in z that adds 1 to the column's η at the least cost to the others, however steep they are."""
        now, first = (jnp.sum(own**2, axis=1) for own in (free.loadings, self.loadings))
        w = is_chosen.astype(now.dtype) @ free.loadings
        line = _covariance(free.loadings, self.curvatures * ~is_chosen * first / one_if_zero(now)) @ w
        return line / (w @ line)


def _covariance(loadings: Array, curvatures: Array) -> Array:
    """Of a typical row's z."""
    return small.inverse(small.inverse_root(jnp.eye(loadings.shape[1]) + loadings.T @ (curvatures[:, None] * loadings)))


def _with_more_noise(layout: Layout, free: Free, step: Array, move: NoiseMove) -> tuple[Free, Array]:
    """The parameters after a step in the variances, which is NaN if one is then negative; and the log-Jacobian."""
    own, log_jacobian, logs = [], jnp.zeros(()), jnp.zeros_like(step)
    for family, part in zip(layout.families, free.own, strict=True):
        if family.is_continuous:
            change = jnp.log1p(step[family.outputs] * jnp.exp(-part[0]))
            part, log_jacobian = part.at[0].add(change), log_jacobian - change.sum()
        elif isinstance(family, Ordinal):
            logs = logs.at[family.outputs].set(-(step * move.curvatures)[family.outputs] / 2)
            part += logs[family.outputs][None] * family.exists[2:]
        own.append(part)
    coefficients, loadings = (jnp.exp(logs)[:, None] * part for part in free[:2])
    log_jacobian += logs.sum() * (coefficients.shape[1] + loadings.shape[1])
    return Free(coefficients, loadings, tuple(own)), log_jacobian


def _slide(
    noise: Array, layout: Layout, batch: Batch, is_chosen: Array, line: Array, both: tuple[Free, Free], z: Array
) -> tuple[Array, Array]:
    """The coordinates under the second parameters, and the gain in the log-density of z and x, with the Jacobian."""
    old, new = (Predictor.of_free(layout, own).given(batch) for own in both)
    is_fixed = [not (family.is_continuous or isinstance(family, Ordinal)) for family in layout.families]
    new = new._replace(
        blocks=tuple(pair[not fixed] for fixed, *pair in zip(is_fixed, old.blocks, new.blocks, strict=True))
    )

    def chosen(likelihood: RowLikelihood, part: Callable[[Block], Any]) -> Array:
        """(n,): the chosen column's row of what `part` gives for each continuous block, with zero in its gaps."""
        blocks = (own for own in likelihood.blocks if own.family.is_continuous)
        rows = (total(own.cells, part(own) * by_column(take(is_chosen, own.family.outputs)))[0] for own in blocks)
        return sum(rows, start=jnp.zeros(z.shape[1]))

    is_seen, excess = chosen(old, lambda own: 1.0) > 0, chosen(old, lambda own: own.eta(z[:, None]) - own.cells.values)
    variances = [jnp.where(is_seen, chosen(own, lambda block: block.prepared[1]), 1) for own in (old, new)]
    if noise.size:  # Given a weight for each cell, Student's t is normal.
        freedom = chosen(old, lambda own: by_column(own.own.get("degrees_of_freedom", jnp.zeros(1))))
        inflation = (freedom + excess**2 / variances[0]) / chi_square(noise, freedom + 1)
        variances = [jnp.where(freedom > 0, inflation * own, own) for own in variances]

    origin = z - line[:, None] * excess[None]

    def on_the_line(likelihood: RowLikelihood, variance: Array) -> tuple[Array, Array, Callable[[Array], Array]]:
        """The mean and deviation of the normal that each excess nearly follows, and its true log-density."""
        others = _along(likelihood, is_chosen, origin, line)
        _, slope, bend = others.derivatives(jnp.zeros_like(excess)[None])
        pull, stiffness = line @ origin, line @ line - 1  # `others` takes the excess to be standard normal.
        spread = 1 / (1 / variance + bend[0, 0] + stiffness)
        constant = others.log_constant(only_fitted=True) - jnp.log(variance) / 2

        def log_density(at: Array) -> Array:
            return others.log_joint(at[None, None])[0] - at * (pull + at * (stiffness + 1 / variance) / 2) + constant

        return spread * (slope[0] - pull), jnp.sqrt(spread), log_density

    (mean, deviation, before), (new_mean, new_deviation, after) = map(on_the_line, (old, new), variances)
    ratio = jnp.where(is_seen, new_deviation / deviation, 1)
    moved = jnp.where(is_seen, new_mean + ratio * (excess - mean), 0)
    return origin + line[:, None] * moved[None], jnp.ones_like(ratio) @ (after(moved) - before(excess) + jnp.log(ratio))


def _along(likelihood: RowLikelihood, is_hidden: Array, origin: Array, line: Array) -> RowLikelihood:
    """The likelihood of all but one continuous column, as a function of the distance along a line from each origin."""

    def restrict(block: Block) -> Block:
        cells, fixed = block.cells, block.fixed + jnp.tensordot(block.loadings, origin[:, None], 1)
        if block.family.is_continuous:
            is_shown = by_column(~take(is_hidden, block.family.outputs))
            cells = cells._replace(observed=is_shown if cells.observed is None else cells.observed & is_shown)
        return block._replace(cells=cells, fixed=fixed, loadings=block.loadings @ line[:, None])

    return likelihood._replace(blocks=tuple(map(restrict, likelihood.blocks)))
