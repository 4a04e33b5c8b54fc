"""PCA and PPCA of SciPy sparse rows, against NumPy's float64 results for the same table made dense."""

import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from support import assert_close, assert_parallel, dense_gaussian, dense_log_density

import probdr
from probdr import PCA, PPCA
from probdr._linalg import centred_sparse

K = 3
TALL, WIDE = (200, 120), (120, 200)
both_shapes = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])


@pytest.fixture(params=[False, True], ids=["direct", "lobpcg"])
def searched(request, monkeypatch):
    """Send a small table down each route, in several chunks."""
    monkeypatch.setattr(centred_sparse, "_CHUNK_ENTRIES", 1)
    if request.param:
        monkeypatch.setattr(centred_sparse, "_SMALL_SIDE", 0)
    return request.param


def counts(rng, shape=TALL):
    """Mostly zeros, with four groups of rows that each favour their own columns."""
    rows, columns = (np.arange(size) % 4 for size in shape)
    return rng.poisson(0.05 + (rows[:, None] == columns) * np.array([3, 2, 1.2, 0.6])[columns]).astype(float)


def spectrum(x, standardize=False):
    """The mean, scale, decreasing variances and principal axes of dense rows."""
    scale = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0, ddof=1), 1) if standardize else np.ones(x.shape[1])
    _, singular, axes = np.linalg.svd((x - x.mean(axis=0)) / scale, full_matrices=False)
    return x.mean(axis=0), scale, singular**2 / (len(x) - 1), axes


def assert_is_pca_of(fit, x, tol=1e-4):
    mean, scale, variances, axes = spectrum(x, fit.model.standardize)
    assert fit.info.status == 0
    assert_allclose(fit.mean, mean, rtol=1e-6, atol=1e-12)
    assert_allclose(fit.scale, scale, rtol=1e-6)
    assert_allclose(fit.explained_variance, variances[:K], rtol=tol)
    assert_allclose(fit.explained_variance_ratio, variances[:K] / variances.sum(), rtol=tol)
    assert_allclose(fit.info.objective, variances[K:].sum(), rtol=tol)
    assert_parallel(fit.components, axes[:K], 10 * tol)


@both_shapes
@pytest.mark.parametrize("standardize", [False, True])
def test_pca_is_the_svd_of_the_centred_table(rng, double, searched, shape, standardize):
    x = counts(rng, shape)
    fit = PCA(K, standardize=standardize).fit(sparse.csr_array(x))
    assert (fit.info.n_iter > 0) == searched
    assert_is_pca_of(fit, x, 1e-9 if double else 1e-4)


@pytest.mark.parametrize("kind", ["csr_array", "csc_array", "coo_array", "csr_matrix", "lil_matrix", "dok_array"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_any_format_and_dtype_will_do(rng, kind, dtype):
    x = counts(rng).astype(dtype)
    table = getattr(sparse, kind)(x)
    fit = PCA(K).fit(table)
    assert_is_pca_of(fit, x.astype(float))
    assert_close(fit.transform(table), (x - x.mean(axis=0)) @ np.asarray(fit.components).T, 1e-5)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_repeated_entries_add_up_and_the_callers_table_is_unchanged(rng, kind):
    x = counts(rng)
    once = sparse.csc_array(x) if kind == "csc" else sparse.csr_array(x)
    parts = np.c_[once.data + 1, -np.ones(once.nnz)].ravel(), once.indices.repeat(2), 2 * once.indptr
    table = type(once)(parts, x.shape).asformat(kind)

    def stored():
        return [own.copy() for own in (table.data, *(table.coords if kind == "coo" else (table.indices, table.indptr)))]

    before, fit = stored(), PCA(K).fit(table)
    assert_is_pca_of(fit, x)
    assert_close(fit.transform(table), (x - x.mean(axis=0)) @ np.asarray(fit.components).T, 1e-5)
    assert len(before[0]) == 2 * once.nnz
    for old, new in zip(before, stored(), strict=True):
        assert_array_equal(new, old, strict=True)


@both_shapes
def test_a_weight_is_a_number_of_repeats(rng, searched, shape):
    x, weights = counts(rng, shape), rng.integers(0, 4, shape[0])
    x[:, 0] += 5
    fit = PCA(K, standardize=True).fit(sparse.csr_array(x), weights=weights)
    assert_is_pca_of(fit, x.repeat(weights, axis=0))


def test_whitened_coordinates_are_white(rng):
    table = sparse.csr_array(counts(rng))
    z = PCA(K, whiten=True, standardize=True).fit(table).transform(table)
    assert isinstance(z, jax.Array)
    assert_allclose(z.mean(axis=0), 0, atol=1e-5)
    assert_allclose(np.cov(z.T), np.eye(K), atol=1e-5)


@both_shapes
@pytest.mark.parametrize("standardize", [False, True])
def test_large_means_and_constant_or_empty_columns_do_no_harm(rng, searched, shape, standardize):
    x = counts(rng, shape)
    x[:, 0] += 1e7
    x[:, 1], x[:, 2], x[:, 3] = 0, 0.1, 2.0**40
    assert_is_pca_of(PCA(K, standardize=standardize).fit(sparse.csr_array(x)), x)


def test_a_large_mean_does_no_harm_where_only_a_row_of_no_weight_lacks_it(rng, searched):
    x, weights = counts(rng), np.arange(TALL[0]) > 0
    x[:, 0] = (x[:, 0] + 1e7) * weights
    assert_is_pca_of(PCA(K).fit(sparse.csr_array(x), weights=weights), x[1:])


def test_every_copy_of_a_repeated_eigenvalue_is_found(searched):
    x = np.eye(120)[np.arange(240) % 120] * np.r_[[3] * 4, np.linspace(2, 1, 116)]
    fit = PCA(K).fit(sparse.csr_array(x))
    variances, components = spectrum(x)[2], np.asarray(fit.components, float)
    assert_allclose(variances[:K], variances[0])
    assert_allclose(fit.explained_variance, variances[:K], rtol=1e-5)
    assert_close(components @ components.T, np.eye(K), 1e-5)
    assert_close(components @ np.cov(x.T), variances[0] * components, 1e-4)


@both_shapes
@pytest.mark.parametrize("rank", [0, 2])
def test_components_past_the_rank_are_null(rng, searched, shape, rank):
    x = counts(rng, shape)[: rank + 1][np.arange(shape[0]) % (rank + 1)] * (rank > 0)
    table = sparse.csr_array(x)
    with pytest.warns(probdr.DataWarning, match=f"rank {rank}"):
        fit = PCA(K, whiten=True).fit(table)
    assert_allclose(fit.explained_variance, np.r_[spectrum(x)[2][:rank], np.zeros(K - rank)], rtol=1e-5)
    assert_close(fit.components @ fit.components.T, np.eye(K), 1e-5)
    assert_array_equal(fit.transform(table)[:, rank:], 0)
    with pytest.warns(probdr.DataWarning, match="floored"):
        PPCA(K).fit(table)


@both_shapes
@pytest.mark.parametrize("size", [1, 1e3], ids=["mild", "steep"])
def test_ppca_is_the_closed_form(rng, searched, shape, size):
    x, (n, d) = counts(rng, shape), shape
    x[:, :2] *= size
    fit, (*_, variances, axes) = PPCA(K).fit(sparse.csr_array(x)), spectrum(x)
    variances *= (n - 1) / n
    noise = variances[K:].sum() / (d - K)
    assert_allclose(fit.noise_variance, noise, rtol=1e-4)
    assert_parallel(fit.loadings.T / np.sqrt(variances[:K] - noise)[:, None], axes[:K], 1e-3)
    deviance = d * np.log(2 * np.pi) + np.log(variances[:K]).sum() + (d - K) * np.log(noise) + d
    assert_allclose(fit.info.objective, n / 2 * deviance, rtol=1e-5)


@pytest.mark.parametrize("offset", [0, 2.0**40], ids=["plain", "large mean"])
def test_ppca_places_and_scores_new_sparse_rows(rng, double, offset):
    x, new = counts(rng), counts(rng)[:5]
    new[0], x[:, 1], new[:, 1] = 0, offset, offset
    fit, table = PPCA(K, standardize=True).fit(sparse.csr_array(x)), sparse.coo_array(new)
    mean, cov, cross = dense_gaussian(fit)
    gain, points, tol = np.linalg.solve(cov, cross), fit.embed(table), 1e-9 if double else 1e-5
    assert_close([fit.transform(table), points.mean], [(new - mean) @ gain] * 2, tol)
    assert_close(points.cov, np.tile(np.eye(K) - cross.T @ gain, (5, 1, 1)), tol)
    assert_close(fit.log_prob(table), dense_log_density(new, mean, cov), tol)
    assert all(isinstance(own, jax.Array) for own in (points.mean, points.cov, fit.log_prob(table)))


@pytest.mark.parametrize("cls", [PCA, PPCA])
def test_a_sparse_fit_equals_a_dense_one_signs_included(rng, cls):
    x = counts(rng)
    ours, theirs = (cls(K).fit(own) for own in (sparse.csr_array(x), x))
    assert_close(ours._parameters, theirs._parameters, 1e-4)


@pytest.mark.parametrize("cls", [PCA, PPCA])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e60])
def test_an_entry_that_is_not_finite_is_named(rng, cls, value):
    x = counts(rng)
    fit = cls(K).fit(sparse.csr_array(x))
    x[6], x[7:, 5] = 0, value
    for method in (cls(K).fit, fit.transform):
        with pytest.raises(ValueError, match="in row 7, column 5"):
            method(sparse.csc_array(x))


def test_what_cannot_be_fitted_is_refused(rng):
    table = sparse.csr_array(counts(rng))
    fit = PCA(K).fit(table)
    for call, error, message in [
        (lambda: PCA(121).fit(table), ValueError, "only 120 columns"),
        (lambda: PCA(1).fit(table[:1]), ValueError, "only one row"),
        (lambda: PCA(K).fit(table * 1j), TypeError, "complex"),
        (lambda: PCA(K).fit(table, weights=np.zeros(200)), ValueError, "at least 2"),
        (lambda: fit.transform(table[:, :9]), ValueError, "Expected 120 columns but got 9"),
        (lambda: jax.jit(lambda w: PCA(K).fit(table, weights=w))(np.ones(200)), TypeError, "traced"),
        (lambda: jax.jit(lambda fit: fit.transform(table))(fit), TypeError, "traced"),
        (lambda: probdr.infer(PPCA(K), table, key=0), TypeError, "toarray"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_large_table_is_never_made_dense(rng):
    n, d = 40_000, 5_000
    places = np.r_[np.arange(K).repeat([4000, 3000, 2000]), rng.integers(K, d, n - 9000)]
    table = sparse.csr_array((np.ones(n), (np.arange(n), places)), (n, d))
    tracemalloc.start()
    try:
        fit = PCA(K).fit(table)
        z, peak = fit.transform(table), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < d * d * 4 / 2
    # One-hot rows have the covariance diag(p) − ppᵀ, whose eigenvalues interlace the shares p.
    shares, components = np.bincount(places, minlength=d) / n, np.asarray(fit.components, float)
    variances = np.asarray(fit.explained_variance) * (n - 1) / n
    assert_close(components * shares - np.outer(components @ shares, shares), variances[:, None] * components, 1e-4)
    assert np.all(variances >= np.sort(shares)[::-1][1 : K + 1])
    assert_allclose(np.var(np.asarray(z, float), axis=0), variances, rtol=1e-4)
