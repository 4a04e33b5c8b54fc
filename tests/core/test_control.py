import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probdr import Status
from probdr._core.blocks import map_blocks, product_in_runs, sum_blocks
from probdr._core.control import iterate, redo_if
from probdr._core.programs import is_staging


def test_the_loop_reports_how_each_problem_ended():
    def halve(start):
        return iterate(lambda x: (x / 2, x / 2), start, max_iter=5, tol=1.0)

    state, n_iter, status = jax.vmap(halve)(jnp.array([8.0, 1024.0, jnp.nan]))
    assert state[:2].tolist() == [1, 32]
    assert n_iter.tolist() == [3, 5, 1]
    assert status.tolist() == [Status.CONVERGED, Status.MAX_ITER, Status.NUMERICAL_FAILURE]


def test_a_batch_takes_the_careful_route_only_if_a_member_needs_it():
    route = jax.vmap(lambda needed: redo_if(needed, lambda: jnp.array(1), jnp.array(0)))
    assert route(jnp.array([False, False])).tolist() == [0, 0]
    assert route(jnp.array([False, True])).tolist() == [1, 1]


@pytest.mark.parametrize("width", [1, 50_000, 10**7])
def test_blocks_cover_each_row_once(width):
    rows = jnp.arange(101)
    assert sum_blocks(lambda block, real: jnp.sum(block * real), rows, width) == 5050
    np.testing.assert_array_equal(map_blocks(jnp.square, rows, width), np.arange(101) ** 2)


def test_staging_is_seen_only_under_jit():
    assert not is_staging()
    assert jax.jit(is_staging)()


@pytest.mark.parametrize("shape", [(), (0, 0), (1, 1), (3, 3)])
def test_a_product_of_many_equal_terms_keeps_its_digits(rng, shape):
    left, mask = rng.random((*shape, 1), "f4").repeat(50_001, axis=-1), rng.random((50_001, 5)) < 0.99
    np.testing.assert_allclose(jax.jit(product_in_runs)(left, mask.astype("f4")), left.astype("f8") @ mask, rtol=1e-5)
