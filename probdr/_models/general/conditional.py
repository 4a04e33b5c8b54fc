"""The posterior of each row's z under any likelihood, given the parameters.

Newton's method finds the mode, and the curvature there gives Laplace's normal approximation. Weights on the nodes of a
quadrature rule for that normal then correct it (Naylor and Smith, 1982). For a normal likelihood with a linear mean,
the weights are the rule's own and every result is exact.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.control import converge
from probdr._core.kernel import epsilon
from probdr._data.rows import Rows
from probdr._linalg import small
from probdr._linalg.norms import one_if_zero
from probdr._models.general.program import Likelihood

_MAX_ITER = 60
_LEAST_CURVATURE = 0.5
"""Half of the prior's. A flatter mode would let Laplace's approximation claim any amount of mass."""
_NODES_PER_AXIS = {1: 21, 2: 7, 3: 5}
_LEAST_RANDOM_NODES = 128
N_OWN_NODES = 32


class RowModel(Protocol):
    """What the search for a mode needs of a `Likelihood`."""

    def log_joint(self, z: Array, row: Rows) -> Array:
        """log p(x | z) − ‖z‖²/2, for one row."""

    def fixed(self) -> Self:
        """The same, with no derivative."""


class Modes(NamedTuple):
    """Each row's (n, k) mode, and the (k, k, n) inverse root of its curvature, as `small.inverse_root` gives it."""

    z: Array
    roots: Array


class _Newton(NamedTuple):
    """The state of the search, with the rows on the last axis."""

    z: Array
    value: Array
    roots: Array
    step: Array
    decrement: Array  # Twice the nats that the step promises.


def finest_mode_tolerance() -> float:
    """For `search_modes`. A start that meets it is kept, so anything looser leaves noise in a fit's gradient.

    It is a step of 0.002 posterior deviations in float32, and follows the precision.
    """
    return (15_600 * epsilon()) ** 2


def find_modes(likelihood: RowModel, rows: Rows, starts: Array) -> Modes:
    """From (n, k) starts. It has no derivative."""
    likelihood, (rows, starts) = likelihood.fixed(), lax.stop_gradient((rows, starts))

    def derivatives(z: Array) -> tuple[Array, Array, Array]:
        value, gradient, curvature = _derivatives(likelihood, rows, z.T)
        return value, gradient.T, curvature

    return search_modes(derivatives, starts.T, finest_mode_tolerance())


def search_modes(
    derivatives: Callable[[Array], tuple[Array, Array, Array]], starts: Array, tol: Any, *, is_concave: bool = False
) -> Modes:
    """Newton's method within a trust region, from (k, n) starts. No row affects another.

    Args:
        derivatives: Each row's (n,) log-joint, (k, n) gradient and (k, k, n) curvature, at (k, n) coordinates.
        tol: A row stops when its step promises half so many nats.
        is_concave: Whether the likelihood is known to be, so that no curvature needs mending.
    """
    k, n = starts.shape

    def measure(z: Array) -> _Newton:
        value, gradient, curvature = derivatives(z)
        roots = small.inverse_root(curvature, 1.0) if is_concave else _positive_roots(curvature)
        whitened = small.whiten(roots, gradient)
        return _Newton(z, value, roots, small.colour(roots, whitened), jnp.sum(whitened**2, axis=0))

    def advance(state: tuple[_Newton, Array]) -> tuple[tuple[_Newton, Array], Array]:
        here, radius = state
        reach = jnp.sqrt(jnp.sum(here.step**2, axis=0))
        length = jnp.minimum(reach, radius)
        there = measure(here.z + here.step * (length / one_if_zero(reach))[None])
        # Near the mode the values differ by rounding alone, but the gradients still tell.
        is_closer = (there.decrement < jnp.minimum(here.decrement, 1)) & (there.value > here.value - 1)
        is_closer &= here.decrement < 1
        accepted = ((there.value > here.value) | is_closer) & jnp.isfinite(there.decrement) & (radius > 0)
        is_done = jnp.where(accepted, there.decrement < tol, (here.decrement < 1e-3) | (length < 8 * epsilon()))
        radius = jnp.where(is_done, 0, jnp.where(accepted, jnp.maximum(radius, 2 * length), length / 4))
        here = jax.tree.map(lambda new, old: jnp.where(jnp.broadcast_to(accepted, new.shape), new, old), there, here)
        return (here, radius), radius.max()

    # With no step, the first pass only measures the starts, so the likelihood is compiled once.
    identity, ones = jnp.broadcast_to(jnp.eye(k)[:, :, None], (k, k, n)), jnp.ones(n)
    first = _Newton(starts, -jnp.inf * ones, identity, jnp.zeros((k, n)), ones)
    (last, _), *_ = converge(advance, (first, ones), max_iter=_MAX_ITER, tol=0)
    return Modes(last.z.T, last.roots)


def best_starts(likelihood: Likelihood, rows: Rows, guesses: Array | None) -> Array:
    """For each row, the better of its (n, k) guess and zero; or with no guesses, the best of the prior's nodes."""
    n, k = rows.shape[0], likelihood.model.n_components
    others = jnp.broadcast_to(quadrature(k)[0], (n, n_nodes(k), k)) if guesses is None else guesses[:, None]
    candidates = jnp.concatenate([jnp.zeros((n, 1, k)), others], axis=1)
    values = _at_points(likelihood.fixed(), lax.stop_gradient(rows), candidates)
    best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values), axis=1)
    return jnp.take_along_axis(candidates, best[:, None, None], axis=1)[:, 0]


def differentiable(likelihood: RowModel, rows: Rows, modes: Modes, order: int = 1) -> Modes:
    """The modes and their curvatures again, with derivatives in the parameters and the rows.

    One more Newton step from a mode hardly moves it, and has the derivative that the implicit function theorem gives.
    Each further step makes one more `order` of derivative right.
    """
    z = modes.z
    for _ in range(order):
        whitened = small.whiten(modes.roots, jax.vmap(jax.grad(likelihood.log_joint))(z, rows).T)
        is_near = lax.stop_gradient(jnp.sum(whitened**2, axis=0) < 1)  # At a kink, the search stops with a slope.
        z += jnp.where(is_near[:, None], small.colour(modes.roots, whitened).T, 0)
    return Modes(z, small.inverse_root(_derivatives(likelihood, rows, z)[2], _LEAST_CURVATURE))


class Conditional(NamedTuple):
    """The corrected posterior of each row's z, as weighted points.

    Attributes:
        modes: Of Laplace's approximation.
        weights: (n, q), which add up to 1.
        log_evidence: (n,), the log-likelihood of each row with z integrated out.
    """

    modes: Modes
    weights: Array
    log_evidence: Array

    @property
    def points(self) -> Array:
        """(n, q, k)."""
        return _place_nodes(self.modes)

    @property
    def standard_moments(self) -> tuple[Array, Array]:
        """The (n, k) mean and (n, k, k) covariance of z, in the units in which Laplace's normal is standard.

        Past three dimensions the nodes are random, and the noise in a weighted covariance can exceed the correction
        that it makes. So that is shrunk, by the effective number of nodes. A trace of it stays in any case, as a floor.
        """
        k = self.modes.z.shape[1]
        nodes = jnp.asarray(quadrature(k)[0], float)
        mean = self.weights @ nodes
        steps = nodes[None] - mean[:, None]
        covariance = jnp.einsum("nq,nqi,nqj->nij", self.weights, steps, steps)
        n_effective = 1 / jnp.sum(self.weights**2, axis=1)[:, None, None]
        shrinkage = 1e-3 if has_grid(k) else 4 * k / (4 * k + n_effective)
        return mean, covariance + shrinkage * (jnp.eye(k)[None] - covariance)

    @property
    def moments(self) -> tuple[Array, Array]:
        """The (n, k) mean and (n, k, k) covariance of z."""
        (mean, covariance), roots = self.standard_moments, jnp.moveaxis(self.modes.roots, -1, 0)
        return self.modes.z + jnp.einsum("nij,ni->nj", roots, mean), roots.mT @ covariance @ roots


def condition(likelihood: Likelihood, rows: Rows, guesses: Array | None = None) -> Conditional:
    """The posterior of a block of rows, from (n, k) guesses at their modes if there are any."""
    found = find_modes(likelihood, rows, best_starts(likelihood, rows, guesses))
    return _on_shared_nodes(likelihood, rows, differentiable(likelihood, rows, found))


def evidence_to_maximize(likelihood: Likelihood, rows: Rows, found: Modes, row_numbers: Array, order: int) -> Array:
    """The (n,) log-likelihoods for a fit. Past three dimensions, each row has a few random nodes of its own.

    If the rows shared them, their errors would add up, and an optimiser would turn the loadings to exploit that. This
    is simulated maximum likelihood (Train, 2009, chapter 10).
    """
    modes = differentiable(likelihood, rows, found, order)
    if has_grid(k := found.z.shape[1]):
        return _on_shared_nodes(likelihood, rows, modes).log_evidence
    return on_nodes(likelihood, rows, modes, own_nodes(row_numbers, k))[1].log_evidence


def on_nodes(likelihood: Likelihood, rows: Rows, modes: Modes, nodes: Array) -> tuple[Array, Conditional]:
    """The points that each row's own (n, q, k) standard normal nodes give, and the weights on those."""
    points = modes.z[:, None] + jnp.einsum("nqi,ijn->nqj", nodes, modes.roots)
    return points, _weigh(likelihood, rows, modes, points, jnp.sum(nodes**2, axis=2) / 2 - math.log(nodes.shape[1]))


def random_nodes(key: Array, n: int, k: int) -> Array:
    """(n, q, k) opposite pairs of standard normal points."""
    half = jax.random.normal(key, (n, N_OWN_NODES // 2, k))
    return jnp.concatenate([half, -half], axis=1)


def own_nodes(row_numbers: Array, k: int) -> Array:
    """(n, q, k) opposite pairs of standard normal points, which are fixed for each row."""
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), row_numbers)
    half = jax.vmap(lambda key: jax.random.normal(key, (N_OWN_NODES // 2, k), jnp.float32))(keys).astype(float)
    return jnp.concatenate([half, -half], axis=1)


def has_grid(k: int) -> bool:
    """Whether `quadrature(k)` is a product of Gauss–Hermite rules."""
    return k in _NODES_PER_AXIS


def _on_shared_nodes(likelihood: Likelihood, rows: Rows, modes: Modes) -> Conditional:
    """The posterior of each row, by adaptive quadrature about its mode."""
    nodes, log_weights = quadrature(modes.z.shape[1])
    return _weigh(likelihood, rows, modes, _place_nodes(modes), (log_weights + np.sum(nodes**2, axis=1) / 2)[None])


def _weigh(likelihood: Likelihood, rows: Rows, modes: Modes, points: Array, log_weights: Any) -> Conditional:
    """From (n, q, k) points, and the logarithm of each one's weight over the standard normal's density at its node."""
    log_ratios = _at_points(likelihood, rows, points) + log_weights
    is_valid = ~jnp.isnan(log_ratios).all(axis=1, keepdims=True)
    log_ratios = jnp.where(jnp.isnan(log_ratios) & is_valid, -jnp.inf, log_ratios)  # A far node may overflow.
    log_evidence = jax.nn.logsumexp(log_ratios, axis=1) - small.log_determinant(modes.roots) / 2
    return Conditional(modes, jax.nn.softmax(log_ratios, axis=1), log_evidence)


@functools.cache
def quadrature(k: int) -> tuple[np.ndarray, np.ndarray]:
    """The (q, k) nodes and (q,) log-weights of a rule for the standard normal, which has its mean and covariance.

    It is the product of Gauss–Hermite rules up to three dimensions, and then opposite pairs of fixed random points.
    """
    if has_grid(k):
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_PER_AXIS[k])
        grid = np.array(list(itertools.product(range(len(nodes)), repeat=k)))
        return nodes[grid], np.log(weights[grid] / weights.sum()).sum(axis=1)
    return balanced_nodes(n_nodes(k), k), np.full(n_nodes(k), -math.log(n_nodes(k)))


@functools.cache
def balanced_nodes(n: int, k: int) -> np.ndarray:
    """(n, k) fixed random points, with the standard normal's mean and covariance. Each half is minus the other."""
    half = np.random.default_rng(0).normal(size=(n // 2, k))
    for j in range(k):  # Gram–Schmidt, which makes the covariance exactly the identity.
        half[:, j] -= half[:, :j] @ (half[:, j] @ half[:, :j]) / len(half)
        half[:, j] /= np.sqrt(np.mean(half[:, j] ** 2))
    return np.vstack([half, -half])


def n_nodes(k: int) -> int:
    """The size of `quadrature(k)`."""
    return _NODES_PER_AXIS[k] ** k if has_grid(k) else max(_LEAST_RANDOM_NODES, 4 * k)


def _place_nodes(modes: Modes) -> Array:
    nodes = jnp.asarray(quadrature(modes.z.shape[1])[0], float)
    return modes.z[:, None] + jnp.einsum("qi,ijn->nqj", nodes, modes.roots)


def _at_points(likelihood: Likelihood, rows: Rows, points: Array) -> Array:
    """The (n, q) log-joint of each row at its own (n, q, k) points."""
    return jax.vmap(jax.vmap(likelihood.log_joint, (0, None)))(points, rows)


def _derivatives(likelihood: RowModel, rows: Rows, z: Array) -> tuple[Array, Array, Array]:
    """Each row's (n,) log-joint, its (n, k) gradient, and its (k, k, n) curvature, which is minus the Hessian."""

    def gradient(z: Array, row: Rows) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(likelihood.log_joint)(z, row)
        return slope, (value, slope)

    hessian, (value, slope) = jax.vmap(jax.jacfwd(gradient, has_aux=True))(z, rows)
    return value, slope, -jnp.moveaxis(hessian + hessian.mT, 0, -1) / 2


def _positive_roots(curvature: Array) -> Array:
    """Inverse roots of the curvatures, each with a multiple of the identity added if it needs one (Levenberg, 1944)."""
    identity, sizes = jnp.eye(len(curvature))[:, :, None], jnp.abs(curvature).sum(axis=0).max(axis=0)

    def attempt(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        roots = small.inverse_root(curvature + state[1][None, None] * identity)
        is_flat = ~jnp.all(small.diagonal(roots) ** 2 * _LEAST_CURVATURE <= 1, axis=0) & jnp.isfinite(sizes)
        shifts = jnp.where(is_flat, jnp.maximum(3 * state[1], _LEAST_CURVATURE + sizes / 1000), state[1])
        return (roots, shifts), is_flat.any().astype(float)

    return converge(attempt, (curvature, jnp.zeros_like(sizes)), max_iter=10, tol=0)[0][0]
