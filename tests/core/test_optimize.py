import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from probdr import Status
from probdr._core.optimize import Optimizer, as_optimizer, minimize


def valley(point):
    """Rosenbrock's, whose minimum is at (1, 1)."""
    return (1 - point[0]) ** 2 + 10 * (point[1] - point[0] ** 2) ** 2


def descend(transformation, max_iter=2000):
    return minimize(valley, jnp.array([-1.0, 1.0]), as_optimizer(transformation, (2,)), max_iter=max_iter, tol=1e-6)


@pytest.mark.parametrize(
    "transformation", [None, optax.adam(0.05), optax.polyak_sgd(0.1)], ids=["lbfgs", "adam", "polyak"]
)
def test_it_finds_the_minimum(transformation):
    point, info = descend(transformation)
    assert info.status == Status.CONVERGED
    assert np.abs(point - 1).max() < 0.01
    assert abs(info.objective - valley(point)) < 1e-7


def test_steps_too_small_to_matter_are_not_convergence():
    assert descend(optax.sgd(1e-12))[1].status == Status.MAX_ITER


def test_steps_that_blow_up_are_a_failure():
    assert descend(optax.sgd(10.0))[1].status == Status.NUMERICAL_FAILURE


def test_optimizers_are_equal_only_if_they_run_one_program():
    rate = 0.1
    changing = optax.sgd(lambda step: rate / (1 + step))
    before = Optimizer(changing, (2,))
    rate = 0.2
    assert Optimizer(changing, (2,)) != before
    assert len({Optimizer(optax.adam(rate), (2,)) for rate in (0.1, 0.1, 0.1001)}) == 2


def test_a_learning_rate_may_be_traced():
    statuses = jax.vmap(lambda rate: descend(optax.adam(rate))[1].status)(jnp.array([0.05, 1e-6]))
    assert statuses.tolist() == [Status.CONVERGED, Status.MAX_ITER]


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match=r"such as optax\.adam"):
        descend(optax.adam)
