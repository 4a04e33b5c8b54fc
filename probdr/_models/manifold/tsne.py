"""t-distributed stochastic neighbour embedding."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.arguments import Key
from probdr._core.control import converge
from probdr._core.kernel import float_dtype, kernel
from probdr._core.pauses import counted
from probdr._core.pytree import static
from probdr._core.status import Info, Status, nan_if_failed
from probdr._data.points import Points, features, neighbors_of, unit_of
from probdr._data.rows import Rows
from probdr._linalg.distances import squared_differences
from probdr._linalg.eigen import top_eigenpairs, with_positive_peaks
from probdr._linalg.grid import cauchy_sum
from probdr._linalg.newton import lowest_minimum
from probdr._linalg.norms import one_if_zero
from probdr._linalg.scaling import classical_scaling
from probdr._models.framework.model import IterativeModel
from probdr._models.framework.symmetry import RigidMotion
from probdr._models.manifold.base import pinned, upright
from probdr._models.manifold.neighborhoods import HostModel, NeighborFit, edges_to, find_neighbors, first_copies
from probdr.losses._tsne import (
    Affinities,
    affinities_among,
    as_perplexity,
    attraction,
    chances_at,
    count_neighbors,
    exact_cauchy_sum,
    require_perplexity,
)

_MAX_EXACT = 1500
_EXAGGERATION = 12.0
_EARLY_STEPS = 250
_WINDOW = 50
_MOMENTUM = 0.8
_MAX_STEP = 5.0
_FIRST_SPREAD = 1e-4
_PLACING_PERPLEXITY = 5.0


class TSNE(IterativeModel, HostModel):
    """The map that minimises `probdr.losses.tsne`, and so keeps neighbours together (van der Maaten and Hinton, 2008).

    Its sizes and its gaps between clusters mean little. Past 1,500 points, the repulsion is interpolated on a grid.

    Args:
        n_components: The number of dimensions of the map, k. Above 2, every step visits every pair of points.
        perplexity: About how many neighbours each point has.
        max_iter: The most steps, the first 250 of which exaggerate the attraction.
        tol: It stops once 50 steps lower the divergence by less than this share, 0.005 by default.

    >>> import numpy as np, probdr
    >>> x = np.random.default_rng(0).normal(size=(60, 6)) + np.repeat([0, 10], 30)[:, None]
    >>> z = probdr.TSNE(2, perplexity=10).fit(x).coordinates
    >>> bool(np.all(z[:30, 0] * z[30:, 0] < 0))  # Each cluster has its own side.
    True
    """

    _: KW_ONLY
    perplexity: float = static(default=30.0)
    max_iter: int = static(default=3000)

    _symmetry: ClassVar = RigidMotion(scales=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._coerce(as_perplexity, "perplexity")

    def fit(self, x: Any, *, key: Key | None = None, init: Any = None, progress: bool = True) -> "TSNEFit":
        """Fit (n, d) rows, or complete `Distances`.

        Args:
            x: The points.
            key: Unused, as the fit starts from classical scaling.
            init: The Fit of an earlier map of the same points. A TSNEFit goes on with no exaggeration.
            progress: Show a progress bar for a long fit.
        """
        return self._fit(self._read(x), init, progress=progress)

    def _cost(self, n: int) -> tuple[int, str] | None:
        return (n * n, "Use n_components=2, whose repulsion is interpolated") if self.n_components > 2 else None

    def _require_rows(self, n: int, subject: str) -> None:
        super()._require_rows(n, subject)
        require_perplexity(self.perplexity, n, subject)

    def _solve(self, data: Points, init: Any = None, key: Any = None) -> "TSNEFit":
        n, unit, init = data.shape[0], unit_of(data), self._read_init(init, data)
        squared, found = find_neighbors(data, unit, count_neighbors(self.perplexity, n - 1))
        p = affinities_among(squared.astype(float_dtype()), found.astype("int32"), self.perplexity, unit)
        start = _classical(data, unit, self.n_components) if init is None else init.coordinates
        n_early = 0 if isinstance(init, TSNEFit) else min(_EARLY_STEPS, self.max_iter // 3)
        info, z = _descend(
            p, start, first_copies(edges_to(squared, found)), n_early, self.max_iter, float(self.tol or 5e-3)
        )
        return TSNEFit(self, info, data.columns, z, unit, features(data), info.objective)


class TSNEFit(NeighborFit):
    """The result of `TSNE.fit`.

    Attributes:
        coordinates: (n, k), centred and on their principal axes.
        kl_divergence: The loss, which is also `info.objective`.
    """

    model: TSNE
    kl_divergence: Array

    def _place(self, points: Points) -> Array:
        """At a low perplexity, as a point with neighbours in two clusters would otherwise land between them."""
        perplexity = min(self.model.perplexity, _PLACING_PERPLEXITY)
        n = count_neighbors(perplexity, len(self.coordinates))
        squared, found = neighbors_of(points, self._points, self._unit, n)
        z = jax.vmap(_place, (None, 0, 0))(self.coordinates, found, chances_at(squared, perplexity))
        return pinned(z, squared[:, 0], self.coordinates[found[:, 0]])

    def _shown(self) -> dict[str, Any]:
        return super()._shown() | {"kl_divergence": self.kl_divergence}


def _place(anchors: Array, found: Array, chances: Array) -> Array:
    """Minimise the divergence of one point's own chances, from the neighbour that suits the others best."""
    near = anchors[found]
    origin = lax.stop_gradient(near[jnp.argmin(jnp.log1p(squared_differences(near, near)) @ chances)])

    def loss(z: Array) -> Array:
        pull, push = (squared_differences(z[None], others - origin[None])[0] for others in (near, anchors))
        return chances @ jnp.log1p(pull) + jnp.log(jnp.sum(1 / (1 + push)))

    return origin + lowest_minimum(loss, jnp.zeros((1, len(origin))))


@kernel("k")
def _classical(points: Points, unit: Array, k: int) -> Array:
    values = points.values / unit
    if not isinstance(points, Rows):
        found = classical_scaling(values**2, k)
        z, is_lost = found.coordinates, (found.status == Status.DEGENERATE) & (found.eigenvalues == 0)
        # No gradient would move the points off an axis that rounding erased.
        return jnp.where(is_lost[None], 1e-3 * z.std() * jax.random.normal(jax.random.key(0), z.shape, jnp.float32), z)
    centred = values - values.mean(axis=0, keepdims=True)
    return with_positive_peaks(centred @ top_eigenpairs(centred, jnp.ones(len(values)), k).vectors)


class _Descent(NamedTuple):
    z: Array
    velocity: Array
    gains: Array
    normalizer: Array


@kernel()
def _descend(p: Affinities, start: Array, copies: Any, n_early: int, max_iter: int, tol: float) -> tuple[Info, Array]:
    """Gradient descent with momentum and a gain for each coordinate, at the rate n of Belkina and others (2019).

    `copies` numbers the first row that equals each. Equal rows move as one, by the mean of their gradients.
    """
    n, k = start.shape
    repel = cauchy_sum if n > _MAX_EXACT and k <= 2 else jax.value_and_grad(exact_cauchy_sum)

    def together(values: Array) -> Array:
        if copies is None:
            return values
        return jax.ops.segment_sum(values, copies, n)[copies] / jnp.bincount(copies, length=n)[copies, None]

    def step(i: Array, now: _Descent) -> _Descent:
        z = now.z + now.velocity
        z -= z.mean(axis=0, keepdims=True)
        normalizer, push = repel(z)
        slope = together(jax.grad(attraction)(z, p) + push / normalizer / jnp.where(i < n_early, _EXAGGERATION, 1))
        gains = jnp.where(slope * now.velocity < 0, now.gains + 0.2, 0.8 * now.gains + 0.01)
        velocity = _MOMENTUM * now.velocity - n / 4 * gains * slope
        velocity /= jnp.maximum(jnp.sqrt(jnp.sum(velocity**2, axis=1, keepdims=True)) / _MAX_STEP, 1)
        return _Descent(z, velocity, gains, normalizer)

    def run(state: tuple[_Descent, Array, Array]) -> tuple[tuple[_Descent, Array, Array], Array]:
        now, done, before = state
        stop = jnp.minimum(jnp.where(done < n_early, n_early, done + _WINDOW), max_iter)
        # The map starts small, and exaggeration can shrink it further, past what the precision holds.
        spread = one_if_zero(now.z.std())
        size = jnp.where((done < n_early) | (spread < _FIRST_SPREAD), _FIRST_SPREAD / spread, 1)
        with counted():
            now = lax.fori_loop(done, stop, step, now._replace(z=size * now.z))
        divergence = attraction(now.z, p) + jnp.log(now.normalizer) - p.entropy
        error = jnp.abs(before - divergence) / jnp.maximum(divergence, 0.1)
        return (now, stop, divergence), jnp.where((done > n_early) & (stop == done + _WINDOW), error, jnp.inf)

    start = together(start) / jnp.where(n_early > 0, one_if_zero(jnp.abs(start).max()), 1)
    first = _Descent(start, jnp.zeros_like(start), jnp.ones_like(start), jnp.ones(())), jnp.int32(0), jnp.zeros(())
    n_runs = (n_early > 0) + -(-(max_iter - n_early) // _WINDOW)
    (last, n_iter, divergence), _, status = converge(run, first, max_iter=n_runs, tol=tol)
    return nan_if_failed(Info(status, n_iter, divergence), upright(last.z)[0])
