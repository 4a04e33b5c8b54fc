import itertools

import jax
import numpy as np
import pytest
from scipy import sparse
from support import assert_close

from probdr._linalg.orthogonal import best_permutation
from probdr._linalg.sparse import Pattern, sampled_product


def test_products_match_scipy_with_empty_rows_and_a_very_long_one(rng):
    rows, columns = np.minimum(rng.zipf(1.3, 150_000), 900) * 2, rng.integers(50, size=150_000)
    values, dense = rng.normal(size=len(rows)), rng.normal(size=(50, 11))
    product = jax.jit(lambda *entries: Pattern.of(*entries, 1900).times(values, dense))(rows, columns)
    assert_close(product, sparse.coo_array((values, (rows, columns)), (1900, 50)) @ dense, 1e-5)


@pytest.mark.parametrize("k", [3, 35])
def test_a_sampled_product_has_the_entries_of_the_whole(rng, k):
    left, right, (rows, columns) = rng.normal(size=(9, k)), rng.normal(size=(7, k)), rng.integers(7, size=(2, 30))
    assert_close(jax.jit(sampled_product)(left, right, rows, columns), (left @ right.T)[rows, columns], 1e-5)


def test_the_best_permutation_beats_every_other(rng):
    scores = rng.normal(size=(20, 5, 5))
    best = np.max([scores[:, range(5), order].sum(axis=1) for order in itertools.permutations(range(5))], axis=0)
    assert_close(np.sum(jax.vmap(best_permutation)(scores) * scores, axis=(1, 2)), best, 1e-5)
