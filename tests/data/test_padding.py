import jax
import numpy as np
import pytest
from scipy import sparse
from support import assert_close, planted, planted_ratings, punch

import probdr
from probdr._data.padding import padded_size


def test_ten_sizes_hold_any_number_of_rows_up_to_ten_thousand_and_large_tables_gain_little():
    assert len({padded_size(n) for n in range(1, 10_001)}) == 10
    assert all(n <= padded_size(n) for n in range(1, 20_000))
    assert all(n <= padded_size(n) < 1.125 * n for n in range(10_241, 10**6, 997))


def test_a_thousand_numbers_of_rows_compile_ten_programs(rng, compilations):
    x = planted(rng, 10_000)
    fit = probdr.PCA(2).fit(x[:60])
    expected = (x - np.asarray(fit.mean)) @ np.asarray(fit.components).T
    compilations.clear()
    for n in range(1, 10_001, 10):
        z = fit.transform(x[:n])
        assert isinstance(z, jax.Array)
        assert_close(np.asarray(z)[-1:], expected[n - 1 : n], 1e-3 / np.abs(expected[n - 1]).max())
    assert len(compilations) <= 10


def test_device_and_traced_rows_are_not_padded(rng, programs_run):
    x = planted(rng).astype("f4")
    fit = probdr.PCA(2).fit(x)
    programs_run.clear()
    fit.transform(jax.device_put(x)), jax.jit(lambda: fit.transform(x))(), jax.vmap(fit.transform)(x[None])
    assert {leaf.shape[0] for leaves in programs_run for leaf in leaves if np.shape(leaf)[1:] == (6,)} == {2, 60}


def test_a_posteriors_methods_compile_nothing_for_new_rows(rng, compilations):
    x = punch(rng, planted(rng))
    post = probdr.infer(probdr.PPCA(2), planted(rng), key=0)
    whole = post.embed(x), post.impute(x)
    compilations.clear()
    parts = post.embed(x[:41]), post.impute(x[:41])
    assert compilations == []
    assert_close(parts, jax.tree.map(lambda leaf: np.asarray(leaf)[:41], whole), 1e-6)


@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_ratings_compile_nothing_for_new_pairs_of_any_shape(rng, compilations):
    fit = probdr.MatrixFactorization(2).fit(planted_ratings(rng)[0], key=0)
    users, items = np.arange(6)[:, None], np.arange(10)
    grid = np.asarray(fit.predict(users, items))
    compilations.clear()
    assert_close(fit.predict(users[:5], items[:7]), grid[:5, :7], 1e-6)
    assert_close(fit.predict(3, items), grid[3], 1e-6)
    assert compilations == []


def test_sparse_rows_and_distances_compile_nothing_for_a_new_number(rng, compilations):
    x = planted(rng)
    d = np.linalg.norm(x[:, None] - x, axis=2)
    for fit, first in [
        (probdr.RandomProjection(2).fit(x, key=0), lambda n: sparse.csr_array(x[:n])),
        (probdr.ClassicalMDS(2).fit(probdr.Distances(d)), lambda n: probdr.Distances(d[:n])),
    ]:
        whole = np.asarray(fit.transform(first(60)))
        compilations.clear()
        assert_close(fit.transform(first(33)), whole[:33], 1e-6)
        assert compilations == []
