"""How well a map's neighbourhoods agree with the data's, by UMAP's cross-entropy."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.arguments import Key, as_amount, as_choice, as_count, as_key
from probdr._core.blocks import map_blocks
from probdr._core.kernel import kernel
from probdr._core.pytree import Struct
from probdr._core.status import nan_unless
from probdr._data.indexes import check_indexes, row_names, with_row_names
from probdr._data.neighbors import METRICS, Graph, graph_of, read_under_metric
from probdr._data.points import unit_of
from probdr._linalg.distances import squared_lengths, sum_over_rows
from probdr._linalg.norms import one_if_zero, safe_sqrt
from probdr.losses._stress import read_map

SOFTENING = 1e-3
"""Added to each squared distance in the map, so that the loss is smooth where points meet."""
_NEGATIVE_RATE = 5
_N_NEGATIVES = 8
_LOG_WIDTHS = math.log(1e-3), math.log(1e2)
"""The range of a row's σ, over the mean distance of its neighbours."""
_HALVINGS = 24
_N_CURVE_POINTS, _N_CURVE_STEPS = 300, 20


class Memberships(Struct):
    """UMAP's fuzzy graph. Row i holds j to the degree pᵢⱼ, and their link has the strength wᵢⱼ = pᵢⱼ + pⱼᵢ − pᵢⱼpⱼᵢ.

    Attributes:
        neighbors: (n, m) row numbers, nearest first.
        weights: (n, m), the strengths of those links. One that is listed from both ends has half at each.
        degrees: (n,), the sum of the strengths of each row's links.
    """

    neighbors: Array
    weights: Array
    degrees: Array


def memberships(x: Any, n_neighbors: int = 15, *, metric: str = "euclidean") -> Memberships:
    """What `umap` compares a map with: pᵢⱼ = exp(−(δᵢⱼ − δᵢ) / σᵢ), for each of row i's nearest others.

    δᵢ is the least of their distances that is not zero, and σᵢ makes the row's pᵢⱼ add up to log₂ `n_neighbors`.

    Args:
        x: (n, d) rows, their `Neighbors`, or `Distances`.
        n_neighbors: The size of each neighbourhood, counting the row itself.
        metric: "euclidean" or "cosine".
    """
    size, metric = as_count("n_neighbors", n_neighbors, 2), as_choice("metric", metric, METRICS)
    points = read_under_metric(x, metric)
    require_neighborhood(size, points.shape[0])
    unit = unit_of(points)
    return with_row_names(memberships_among(graph_of(points, unit, size - 1), unit, metric), row_names(x))


def umap(z: Any, graph: Memberships, *, min_dist: float | Array = 0.1, key: Key | None = None) -> Array:
    """The mean over the rows i of −Σⱼ wᵢⱼ log qᵢⱼ − 5dᵢ/2n Σⱼ log(1 − qᵢⱼ), where dᵢ = Σⱼ wᵢⱼ.

    That is what UMAP's five negative samples for each link minimise (Damrich and Hamprecht, 2021). For a distance ρ in
    the map, q = 1 / (1 + a (ρ² + 0.001)ᵇ), where a and b make q fall from near 1 at `min_dist`.

    Args:
        z: The (n, k) coordinates, in the order of the points that gave `graph`.
        graph: From `memberships`.
        min_dist: From 0 to 1: about how close the map may put neighbours.
        key: With a key, the second sum is estimated without bias from 8 random rows for each, in linear time.
            Without one it visits every pair.
    """
    if not isinstance(graph, Memberships):
        raise TypeError(f"graph must come from probdr.losses.memberships(x), and not be a {type(graph).__name__}.")
    values, min_dist = read_map(z, len(graph.degrees)), as_min_dist("min_dist", min_dist)
    check_indexes(graph, z, "z")
    return _umap(values, graph, min_dist, None if key is None else as_key(key))


def as_min_dist(name: str, value: Any) -> float | Array:
    return as_amount(name, value, 1)


def require_neighborhood(size: int, n: int, subject: str = "x") -> None:
    if size > n:
        raise ValueError(f"n_neighbors is {size}, but {subject} has only {n} rows, which allow at most {n}.")


def degrees_of_membership(squared: Array, metric: str) -> Array:
    """The pᵢⱼ of (n, m) neighbours at these squared Euclidean distances. Bisection finds each row's σ."""
    distances = squared if metric == "cosine" else safe_sqrt(squared)
    distances /= one_if_zero(distances.mean(axis=1, keepdims=True))
    least = jnp.min(distances, axis=1, keepdims=True, where=distances > 0, initial=squared.shape[1])
    gaps, (low, high) = jnp.maximum(distances - least, 0), _LOG_WIDTHS

    def excess(log_widths: Array, gaps: Array) -> Array:
        return jnp.exp(-gaps * jnp.exp(-log_widths)[:, None]).sum(axis=1) - math.log2(gaps.shape[1] + 1)

    def halve(i: Array, log_widths: Array) -> Array:
        return log_widths - jnp.sign(excess(log_widths, fixed)) * (high - low) / 4 * 0.5**i

    fixed = lax.stop_gradient(gaps)
    log_widths = lax.fori_loop(0, _HALVINGS, halve, jnp.full(len(gaps), (low + high) / 2))
    # A Newton step of no length carries σ's derivative, unless it is at the end of its range.
    error, slopes = jax.jvp(lambda own: excess(own, gaps), (log_widths,), (jnp.ones_like(log_widths),))
    step = (error - lax.stop_gradient(error)) / jnp.maximum(lax.stop_gradient(slopes), 1e-3)
    return jnp.exp(-gaps * jnp.exp(jnp.where(jnp.abs(error) < 1e-3, step, 0) - log_widths)[:, None])


@kernel("metric")
def memberships_among(graph: Graph, unit: Array, metric: str) -> Memberships:
    """Of checked points' neighbours."""
    (n, m), found = graph.found.shape, graph.found
    held = nan_unless(jnp.isfinite(unit), degrees_of_membership(graph.squared, metric))

    def weights_of(rows: Array) -> Array:
        is_returned = found[found[rows]] == rows[:, None, None]
        returned = jnp.sum(held[found[rows]], axis=2, where=is_returned)
        return (held[rows] + returned - held[rows] * returned) / (1 + is_returned.any(axis=2))

    weights = map_blocks(weights_of, jnp.arange(n), m * m)
    return Memberships(found, weights, weights.sum(axis=1).at[found].add(weights))


class Curve(NamedTuple):
    """The map's similarity q = 1 / (1 + aρ²ᵇ)."""

    log_a: Array
    b: Array

    @classmethod
    def of(cls, min_dist: Any) -> "Curve":
        """By Gauss–Newton, the nearest on 0 < ρ ≤ 3 to 1 within `min_dist`, and to exp(min_dist − ρ) beyond it."""
        distances = jnp.linspace(0, 3, _N_CURVE_POINTS)[1:]
        logs, target = jnp.log(distances**2), jnp.exp(jnp.minimum(min_dist - distances, 0))

        def step(_: int, curve: Curve) -> Curve:
            q = jax.nn.sigmoid(-curve.log_a - curve.b * logs)
            u, v, error = q * (1 - q), q * (1 - q) * logs, q - target
            uu, uv, vv, ue, ve = (jnp.sum(a * b) for a, b in [(u, u), (u, v), (v, v), (u, error), (v, error)])
            determinant = uu * vv - uv**2
            return cls(curve.log_a + (vv * ue - uv * ve) / determinant, curve.b + (uu * ve - uv * ue) / determinant)

        return lax.fori_loop(0, _N_CURVE_STEPS, step, cls(jnp.zeros(()), jnp.ones(())))

    def pull(self, squared: Array) -> Array:
        """−log q."""
        return jnp.log1p(jnp.exp(self._log_odds(squared)))

    def push(self, squared: Array) -> Array:
        """−log(1 − q)."""
        return jnp.log1p(jnp.exp(-self._log_odds(squared)))

    def _log_odds(self, squared: Array) -> Array:
        return self.log_a + self.b * jnp.log(squared + SOFTENING)


def cross_entropy(z: Array, graph: Memberships, curve: Curve, key: Array | None) -> Array:
    """`umap`, of checked arguments."""
    pull = 2 * jnp.sum(graph.weights * curve.pull(squared_lengths(z, graph.neighbors)))
    return (pull + repulsion(z, graph, curve, key)) / len(z)


def repulsion(z: Array, graph: Memberships, curve: Curve, key: Array | None) -> Array:
    """The second term of `umap`, summed over the rows."""
    if key is None:
        return _NEGATIVE_RATE / 2 * sum_over_rows(_mean_push, z, (graph.degrees, curve))
    return _NEGATIVE_RATE / 2 * jnp.sum(graph.degrees * _sampled_push(z, curve, key))


def _mean_push(squared: Array, rows: Array, extras: tuple[Array, Curve]) -> Array:
    (degrees, curve), is_other = extras, rows[:, None] != jnp.arange(squared.shape[1])[None]
    return degrees[rows] * jnp.mean(is_other * curve.push(squared), axis=1)


def _sampled_push(z: Array, curve: Curve, key: Array) -> Array:
    """(n,): each row's mean push from random others. Rows take overlapping runs of one sample, so little is drawn."""
    n = len(z)
    sample = jax.random.randint(key, (n + _N_NEGATIVES - 1,), 0, n, jnp.int32)

    def runs(values: Array) -> Array:
        return jnp.stack([values[start : start + n] for start in range(_N_NEGATIVES)])

    squared = sum(((column[None] - runs(column[sample])) ** 2 for column in z.T), jnp.zeros(()))
    return jnp.mean((runs(sample) != jnp.arange(n)[None]) * curve.push(squared), axis=0)


@kernel()
def _umap(z: Array, graph: Memberships, min_dist: Any, key: Array | None) -> Array:
    return cross_entropy(z, graph, Curve.of(min_dist), key)
