"""How well a map's neighbourhoods agree with the data's, by t-SNE's divergence."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from probdr._core.blocks import map_blocks
from probdr._core.kernel import kernel
from probdr._core.pytree import Struct
from probdr._core.status import nan_unless
from probdr._data.indexes import check_indexes, row_names, with_row_names
from probdr._data.neighbors import graph_of, read_searchable
from probdr._data.points import unit_of
from probdr._linalg.distances import squared_lengths, sum_over_rows
from probdr._linalg.norms import one_if_zero
from probdr.losses._stress import read_map

_REACH = 3
_HALVINGS = 32


class Affinities(Struct):
    """The chances that each point picks its neighbours. A pair's affinity is Pᵢⱼ = (pⱼ|ᵢ + pᵢ|ⱼ) / 2n.

    Attributes:
        neighbors: (n, m) row numbers, nearest first.
        chances: (n, m), of which each row adds up to 1.
        entropy: −Σ P log P.
    """

    neighbors: Array
    chances: Array
    entropy: Array


def affinities(x: Any, perplexity: float = 30.0) -> Affinities:
    """What `tsne` compares a map with: Gaussian chances over each point's 3 × `perplexity` nearest others.

    Args:
        x: (n, d) rows, their `Neighbors`, or `Distances`.
        perplexity: The exponential of the entropy of each point's chances, which sets its Gaussian's width.
    """
    points, perplexity = read_searchable(x), as_perplexity("perplexity", perplexity)
    require_perplexity(perplexity, points.shape[0])
    graph = graph_of(points, unit := unit_of(points), count_neighbors(perplexity, points.shape[0] - 1))
    return with_row_names(affinities_among(graph.squared, graph.found, perplexity, unit), row_names(x))


def tsne(z: Any, p: Affinities) -> Array:
    """KL(P ‖ Q), where Qᵢⱼ ∝ 1 / (1 + ρᵢⱼ²) over all pairs (van der Maaten and Hinton, 2008).

    Args:
        z: The (n, k) coordinates, in the order of the points that gave `p`.
        p: From `affinities`.
    """
    if not isinstance(p, Affinities):
        raise TypeError(f"p must come from probdr.losses.affinities(x), and not be a {type(p).__name__}.")
    values = read_map(z, len(p.chances))
    check_indexes(p, z, "z")
    return _tsne(values, p)


def as_perplexity(name: str, value: Any) -> float:
    """It sets the number of neighbours, so it is static."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a plain number, as it fixes a shape, not {value!r}.")
    if not 1 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 1, not {value}.")
    return float(value)


def require_perplexity(perplexity: float, n: int, subject: str = "x") -> None:
    if perplexity > n - 1:
        raise ValueError(
            f"perplexity is {perplexity:g}, but {subject} has only {n} rows, which allow at most {n - 1}. Lower it, "
            "to about a third of that."
        )


def count_neighbors(perplexity: float, available: int) -> int:
    return min(int(_REACH * perplexity), available)


def chances_at(squared: Array, perplexity: float | Array) -> Array:
    """The chances of neighbours at (m, j) squared distances. Bisection finds each row's precision."""
    gaps = squared - squared[:, :1]
    gaps /= one_if_zero(gaps.mean(axis=1, keepdims=True))

    def excess(logs: Array, gaps: Array) -> Array:
        scaled = jnp.exp(logs)[:, None] * gaps
        odds = jnp.exp(-scaled)
        return jnp.log(odds.sum(axis=1) / perplexity) + jnp.sum(odds * scaled, axis=1) / odds.sum(axis=1)

    def halve(i: Array, logs: Array) -> Array:
        return logs + jnp.sign(excess(logs, fixed)) * 12 * 0.5**i

    fixed = lax.stop_gradient(gaps)
    logs = lax.fori_loop(0, _HALVINGS, halve, jnp.zeros(len(gaps)))
    # A Newton step of no length carries the precision's derivative.
    slopes, error = jax.grad(lambda logs: excess(logs, fixed).sum())(logs), excess(logs, gaps)
    logs -= (error - lax.stop_gradient(error)) / jnp.minimum(slopes, -1e-3)
    return jax.nn.softmax(-jnp.exp(logs)[:, None] * gaps)


@kernel()
def affinities_among(squared: Any, neighbors: Any, perplexity: float, unit: Array) -> Affinities:
    """Of checked points' neighbours."""
    (n, m), chances = squared.shape, nan_unless(jnp.isfinite(unit), chances_at(squared, perplexity))

    def entropies(rows: Array) -> Array:
        theirs = neighbors[rows]
        returned = jnp.sum(chances[theirs], axis=2, where=neighbors[theirs] == rows[:, None, None])
        return -jnp.sum(xlogy(chances[rows], one_if_zero((chances[rows] + returned) / (2 * n))), axis=1)

    return Affinities(neighbors, chances, map_blocks(entropies, jnp.arange(n), m * m).mean())


def attraction(z: Array, p: Affinities) -> Array:
    """Σ P log(1 + ρ²)."""
    return jnp.sum(p.chances * jnp.log1p(squared_lengths(z, p.neighbors))) / len(z)


def exact_cauchy_sum(z: Array) -> Array:
    """Σ 1 / (1 + ρ²) over ordered pairs of different rows."""
    return sum_over_rows(lambda squared, rows, _: jnp.sum(1 / (1 + squared), axis=1) - 1, z, ())


@kernel()
def _tsne(z: Array, p: Affinities) -> Array:
    return attraction(z, p) + jnp.log(exact_cauchy_sum(z)) - p.entropy
