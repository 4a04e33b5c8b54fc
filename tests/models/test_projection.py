import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.random_projection import johnson_lindenstrauss_min_dim
from support import assert_close, assert_identical

import probdr
from probdr import RandomProjection
from probdr._core.stages import equations


@pytest.fixture(params=["gaussian", "sparse", "hadamard"])
def kind(request):
    return request.param


def test_min_components_is_the_bound_rounded_up():
    for n, eps in [(100, 0.5), (10**6, 0.1)]:
        assert RandomProjection.min_components(n, eps) == johnson_lindenstrauss_min_dim(n, eps=eps) + 1
    with pytest.raises(ValueError, match="eps must lie"):
        RandomProjection.min_components(100, 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["one-hot", "smooth"])
def test_all_distances_are_kept(kind, rows):
    x = np.eye(2000)[:100] if rows == "one-hot" else scipy.linalg.hadamard(2048)[:100]
    model = RandomProjection(RandomProjection.min_components(100, 0.5), kind=kind)
    ratios = np.array([pdist(model.fit(x, key=key).transform(x)) / pdist(x) for key in range(10)]) ** 2
    assert np.sum(np.abs(ratios - 1).max(axis=1) < 0.5) >= 9
    assert_allclose(ratios.mean(), 1, atol=0.01)


@pytest.mark.parametrize(("n", "d", "k"), [(7, 1, 1), (7, 130, 130), (900, 5000, 120)])
def test_dense_and_sparse_rows_meet_the_same_matrix(rng, kind, n, d, k):
    x = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.6 / d**0.5)
    fit = RandomProjection(k, kind=kind).fit(scipy.sparse.csr_array(x), key=3)
    assert_identical(fit, RandomProjection(k, kind=kind).fit(x, key=3))
    for hold in (np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.lil_array):
        assert_close(fit.transform(hold(x)), x @ np.asarray(fit.components).T, 1e-5)


def test_the_hadamard_kind_has_orthogonal_rows():
    matrix = RandomProjection(20, kind="hadamard").fit(np.ones((1, 256)), key=0).components
    assert_allclose(matrix @ matrix.T, 256 / 20 * np.eye(20), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sparse", "hadamard"])
def test_a_huge_sparse_table_is_never_made_dense(rng, kind):
    n, d = 20_000, 10**6
    x = scipy.sparse.coo_array((np.ones(n, "i1"), (np.arange(n), rng.integers(d, size=n))), (n, d))
    fit = RandomProjection(400, kind=kind).fit(x, key=0)
    assert sum(leaf.size for leaf in jax.tree.leaves(fit)) < 21 * d
    assert_allclose(np.linalg.norm(fit.transform(x), axis=1), 1, rtol=1e-5)
    program = jax.make_jaxpr(fit.transform)(jax.ShapeDtypeStruct((2, d), "f4")).jaxpr
    assert max(out.aval.size for step in equations(program) for out in step.outvars) < 21 * d


def test_repeated_entries_add_up_and_an_empty_table_is_zero(kind):
    fit = RandomProjection(2, kind=kind).fit(np.ones((2, 3)), key=0)
    twice = scipy.sparse.coo_array(([1.0, 2.0], ([1, 1], [2, 2])), (2, 3))
    assert_close(fit.transform(twice), fit.transform([[0, 0, 0], [0, 0, 3]]), 1e-6)
    assert_array_equal(fit.transform(scipy.sparse.csr_array((4, 3))), np.zeros((4, 2)))


def test_keys_can_be_mapped_over_and_the_map_saved(rng, kind, tmp_path):
    x, model = rng.normal(size=(5, 40)), RandomProjection(9, kind=kind)
    z = jax.vmap(lambda key: model.fit(x, key=key).transform(x))(np.arange(2))
    probdr.save(tmp_path / "fit", model.fit(x, key=1))
    assert_close(z[1], probdr.load(tmp_path / "fit").transform(x), 1e-6)
    assert not np.allclose(z[0], z[1])


def test_bad_calls_are_refused():
    x = scipy.sparse.csr_array([[0, 1.0, 0], [np.nan, 0, 0]])
    with pytest.raises(TypeError, match="needs a key"):
        RandomProjection(2).fit(np.eye(3))
    with pytest.raises(ValueError, match="nan in row 1, column 0"):
        RandomProjection(2).fit(x, key=0)
    with pytest.raises(ValueError, match="Expected 4 columns but got 3"):
        RandomProjection(2).fit(np.eye(4), key=0).transform(x[:1])
    with pytest.raises(ValueError, match='kind="sparse"'):
        RandomProjection(10**5).fit(scipy.sparse.csr_array((2, 10**6)), key=0)
    with pytest.raises(ValueError, match="no engine"):
        probdr.infer(RandomProjection(2), np.eye(3), key=0)


def test_a_repeated_boolean_entry_stays_true():
    x = scipy.sparse.coo_array(([True, True], ([0, 0], [1, 1])), shape=(2, 4))
    fit = RandomProjection(2).fit(x, key=0)
    assert_close(fit.transform(x), fit.transform(x.toarray()), 1e-6)


def test_a_key_gives_one_map_in_either_precision(rng, kind):
    x, model = rng.normal(size=(60, 6)), RandomProjection(3, kind=kind)
    single = np.asarray(model.fit(x, key=0).components)
    with jax.enable_x64(True):
        assert_close(np.asarray(model.fit(x, key=0).components), single, 1e-6)
    if kind == "gaussian":  # As released.
        assert_close(single.T * 3**0.5, jax.random.normal(jax.random.key(0), (6, 3)), 1e-6)
