import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from probdr import Status
from probdr._linalg.lbfgs import Point, equilibrate, minimize_nats


def minimize(loss, start, tol=1e-5):
    def evaluate(position, count):
        return Point(position, *jax.value_and_grad(loss)(position), count + 1)

    def rescale(point, scales):
        return equilibrate(jax.grad(loss), point.position, scales)

    return jax.jit(
        lambda start: minimize_nats(evaluate, rescale, start, 0, jnp.ones_like(start), max_iter=500, tol=tol)
    )(start)


def test_it_finds_a_minimum_in_any_units_that_the_values_are_too_coarse_to_show(rng):
    units, mixing = np.geomspace(1e-2, 1e2, 8), rng.normal(size=(12, 8))
    best, scales, _, status = minimize(lambda x: 1e6 + jnp.sum((mixing @ (x / units - 1)) ** 2), jnp.zeros(8))
    assert status == Status.CONVERGED
    assert_allclose(best.position, units, rtol=3e-3)
    assert np.ptp(np.log10(scales / units)) < 1


def test_a_search_that_ends_at_the_edge_of_the_finite_values_has_not_converged():
    assert minimize(lambda x: jnp.where(x[0] < 3, -x[0], jnp.nan), jnp.zeros(1))[3] == Status.MAX_ITER
    assert minimize(lambda x: jnp.log(x[0] - 1), jnp.zeros(1))[3] == Status.NUMERICAL_FAILURE


def test_it_stops_soon_after_the_gradient_is_only_rounding_error(rng):
    """Trials are then rejected at random, which shrinks the radius until every step is cut short."""

    def evaluate(position, count):
        rounding = 1e-5 * jax.random.normal(jax.random.fold_in(jax.random.key(0), position.view("u4").sum()), (8,))
        return Point(position, 1e6 + position @ position / 2, position + rounding, count)

    def search(start):
        return minimize_nats(evaluate, None, start, 0, jnp.ones(8), max_iter=500, tol=1e-5)

    best, _, n_iter, status = jax.jit(jax.vmap(search))(rng.normal(size=(100, 8)))
    assert (status == int(Status.CONVERGED)).all()
    assert np.abs(best.position).max() < 1e-4
    assert n_iter.max() < 20


def test_it_goes_on_while_its_steps_grow_away_from_a_saddle():
    def loss(x):
        return 10 * ((x[0] / 100) ** 2 - 1) ** 2 + x[1] ** 2 + x[2] ** 2

    assert minimize(loss, jnp.array([-0.0012212, 0.20191, -0.038835]), tol=1e-3)[0].value < 1e-2
