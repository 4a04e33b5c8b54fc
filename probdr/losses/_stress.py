"""How well a map's distances ρ agree with given ones, δ, each pair with a weight w."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from probdr._core.arguments import as_choice
from probdr._core.blocks import sum_blocks
from probdr._core.control import redo_if
from probdr._core.devices import gathered
from probdr._core.kernel import kernel, precise
from probdr._core.limits import require_memory
from probdr._data.points import Points, check_order, count_points, distances_within, read_points, unit_of
from probdr._data.rows import read_rows
from probdr._linalg.distances import all_pairs, pair_distances, squared_distances
from probdr._linalg.isotonic import isotonic
from probdr._linalg.norms import one_if_zero, safe_sqrt

KINDS = "metric", "sammon", "ordinal"
SCALABLE = (
    "Use ClassicalMDS on rows of features, Isomap with n_landmarks, or TSNE; or fit a sample and transform the rest"
)

_SAMMON_FLOOR = 1e-3


def stress(z: Any, x: Any, *, kind: str = "metric") -> Array:
    """The stress that `probdr.MDS` minimises.

    "metric" is √(Σw(ρ − δ)² / Σwδ²). "sammon" is Σw(ρ − δ)²/δ over Σwδ (Sammon, 1969). "ordinal" is Stress-1,
    √(Σw(ρ − ρ̂)² / Σwρ²), where ρ̂ is the closest to ρ that never falls as δ rises (Kruskal, 1964). It is NaN if no
    pair is known, and so is Stress-1 if all of z coincides.

    Args:
        z: The (n, k) coordinates.
        x: `Distances`, or (n, d) rows whose Euclidean distances are δ.
        kind: Which stress.
    """
    kind, n = as_choice("kind", kind, KINDS), count_points(x)
    require_memory(n * n, f"The stress of {n:,} points", "Take it over minibatches of them")
    mapped, points = read_map(z, n), read_points(x, weighted=True)
    check_order(x, z)
    return _stress(mapped, points, kind)


def read_map(z: Any, n: int) -> Array:
    """Check the coordinates of n points."""
    values = read_rows(gathered(z), gaps=False, training=False, argument="z").values
    if len(values) != n:
        raise ValueError(f"z must have a row for each of the {n} points, not {len(values)} rows.")
    return values


@kernel("kind")
def _stress(z: Array, points: Points, kind: str) -> Array:
    unit = unit_of(points)
    loss = criterion(distances_within(points, unit), points.weights, kind).loss(z / unit)
    defined = jnp.isfinite(z).all() & jnp.isfinite(unit) & (points.weights is None or points.weights.any())
    defined &= kind != "ordinal" or jnp.ptp(z, axis=0).any()
    return jnp.where(defined, loss if kind == "sammon" else safe_sqrt(loss), jnp.nan)


def criterion(targets: Array, weights: Array | None, kind: str) -> "Metric | Ordinal":
    """For (n, n) symmetric distances and weights, with zero on the diagonal of both."""
    if kind == "ordinal":
        return Ordinal.of(targets, weights)
    if kind == "sammon":
        weights = sammon_weights(targets, 1 - jnp.eye(len(targets)) if weights is None else weights)
    return Metric(targets, weights, one_if_zero(jnp.sum(_weigh(weights, targets**2))))


def sammon_weights(targets: Array, weights: Array) -> Array:
    """1/δ, with a floor under δ, as points that nearly coincide would be too stiff to move. The extent is about 1."""
    return weights / jnp.maximum(targets, _SAMMON_FLOOR)


class Metric(NamedTuple):
    """Σw(ρ − δ)² as a share of `total`."""

    targets: Array
    weights: Array | None
    total: Array

    def loss(self, z: Array) -> Array:
        return misfit(z - lax.stop_gradient(z.mean(axis=0, keepdims=True)), self.targets, self.weights) / self.total


class Ordinal(NamedTuple):
    """The square of Stress-1. The pairs are in order of δ, and the unknown ones last."""

    first: Array
    second: Array
    targets: Array
    weights: Array

    @classmethod
    def of(cls, targets: Array, weights: Array | None) -> "Ordinal":
        first, second = all_pairs(len(targets))
        weights = jnp.ones(len(first)) if weights is None else weights[first, second]
        targets = lax.stop_gradient(jnp.where(weights > 0, targets[first, second], targets.max()))
        order = jnp.lexsort((weights == 0, targets))
        return cls(first[order], second[order], targets[order], weights[order])

    def regress(self, z: Array) -> tuple[Array, Array, Array]:
        """ρ, ρ̂ and w, with tied pairs put in order of ρ: the primary treatment, which leaves them free."""
        lengths, known = pair_distances(z, self.first, self.second), self.weights > 0
        keys = lax.stop_gradient(jnp.where(known, lengths, jnp.inf)), self.targets
        has_ties = jnp.any((self.targets[1:] == self.targets[:-1]) & known[1:])
        order = redo_if(has_ties, lambda: jnp.lexsort(keys), jnp.arange(len(lengths)))
        return lengths[order], isotonic(lengths[order], self.weights[order]), self.weights[order]

    def loss(self, z: Array) -> Array:
        lengths, disparities, weights = self.regress(z)
        return weights @ (lengths - disparities) ** 2 / one_if_zero(weights @ lengths**2)


def _weigh(weights: Array | None, terms: Array) -> Array:
    return terms if weights is None else weights * terms


def _misfit(z: Array, targets: Array, weights: Array | None) -> Array:
    def of_block(rows: Array, real: Array) -> Array:
        residuals = safe_sqrt(squared_distances(z[rows], z)) - targets[rows]
        return jnp.sum(_weigh(None if weights is None else weights[rows], residuals**2), axis=1) @ real

    return sum_blocks(jax.checkpoint(of_block), jnp.arange(len(z)), len(z))


misfit = jax.custom_jvp(_misfit)
"""Σw(ρ − δ)² over the whole table, for centred z."""


@precise
def _misfit_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """By symmetry, each row's own distances give its gradient, in the pass that gives the value."""
    z, targets, weights = primals
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents[1:])):
        zeros = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype) if isinstance(t, SymbolicZero) else t, tangents)
        return jax.jvp(_misfit, primals, zeros)

    def of_block(rows: Array, real: Array) -> tuple[Array, Array]:
        squared, own = squared_distances(z[rows], z), None if weights is None else weights[rows]
        inverses = jnp.where(squared > 0, lax.rsqrt(one_if_zero(squared)), 0)
        strains = 1 - targets[rows] * inverses  # So written, its derivative is also right for copies of a point.
        # The value comes from the strains too, so that XLA stores one table and takes each root once.
        squares = _weigh(own, jnp.where(squared > 0, strains * (strains * squared), targets[rows] ** 2))
        tensions = _weigh(own, strains) @ jnp.c_[z, jnp.ones(len(z))]
        slopes = (tensions[:, -1:] * z[rows] - tensions[:, :-1]) * real[:, None]
        return squares.sum(axis=1) @ real, jnp.zeros_like(z).at[rows].add(slopes)

    value, slopes = sum_blocks(of_block, jnp.arange(len(z)), len(z))
    return value, 4 * jnp.vdot(slopes, tangents[0])


misfit.defjvp(_misfit_jvp, symbolic_zeros=True)
