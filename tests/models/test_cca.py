import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import stats
from support import assert_close, assert_parallel, finite_difference, parameters, two_views, with_covariance

import probdr
from probdr import CCA


def by_eigenproblem(x, y, ridge=0.0):
    """The (pairs, d) directions of x, from the textbook generalised eigenproblem."""
    d, cov = x.shape[1], np.cov(x, y, rowvar=False)
    cov += ridge * np.diag(np.diag(cov))
    values, vectors = scipy.linalg.eigh(cov[:d, d:] @ np.linalg.solve(cov[d:, d:], cov[d:, :d]), cov[:d, :d])
    return np.sqrt(values[::-1].clip(0)), (vectors / np.std(x @ vectors, axis=0, ddof=1)).T[::-1]


def test_it_gives_the_values_of_cancor(real_table, from_r, data_folder, double):
    savings, items, ecg = (real_table(name) for name in ("lifecyclesavings", "bfi_complete", "foetal_ecg"))
    genes, lipids = real_table("nutrimouse"), pd.read_csv(data_folder / "nutrimouse_lipid.csv")
    cases = [
        (savings[["pop15", "pop75"]], savings[["sr", "dpi", "ddpi"]], from_r["lifecyclesavings_cca"]["cancor"]),
        (genes.iloc[:, :10], lipids.iloc[:, :10], from_r["nutrimouse"]["cancor_first10"]),
        (items.iloc[:, :5], items.iloc[:, 10:15], from_r["bfi_complete"]["cancor_A_E"]),
        (ecg.iloc[:, :5], ecg.iloc[:, 5:], from_r["foetal_ecg"]["cancor_abdominal_thoracic"]),
    ]
    tol = 1e-8 if double else 2e-3
    for x, y, expected in cases:
        k = len(expected["cor"])
        fit = CCA(k).fit(x, y)
        assert_allclose(fit.correlations, expected["cor"], rtol=0, atol=tol)
        assert_allclose(probdr.PCCA(k).fit(x, y).correlations, expected["cor"], rtol=0, atol=tol)
        for ours, name in [(fit.components, "xcoef"), (fit.components_y, "ycoef")] * ("xcoef" in expected):
            assert_parallel(ours, np.array(expected[name]).T[:k] * np.sqrt(len(x) - 1), tol)


def test_variates_have_unit_variance_and_correlate_only_in_pairs(rng):
    x, y = two_views(rng)
    fit = CCA(3).fit(x, y)
    u, v = fit.transform(x), fit.transform_y(y)
    cross = np.diag(by_eigenproblem(x, y)[0][:3])
    assert_close(np.cov(u, v, rowvar=False), np.block([[np.eye(3), cross], [cross, np.eye(3)]]), 1e-5)
    assert_close(fit.loadings_y, np.cov(y, v, rowvar=False)[:3, 3:], 1e-5)
    assert_close(fit.standardized_loadings, np.corrcoef(x, u, rowvar=False)[:4, 4:], 1e-5)


@pytest.mark.parametrize(("n", "d"), [(80, 4), (20, 50)])
def test_a_ridge_is_relative_to_each_column(rng, n, d):
    x, y = two_views(rng, n=n, d=d)
    x *= np.geomspace(1e-4, 1e4, d)
    fit, sizes = CCA(3, ridge=0.3).fit(x, y), x.std(axis=0)
    u, v = fit.transform(x), fit.transform_y(y)
    assert_close(fit.correlations, np.diag(np.corrcoef(u, v, rowvar=False), 3), 1e-5)
    assert np.all(np.diff(fit.correlations) < 0)
    expected = by_eigenproblem(x / sizes, y, 0.3)[1][:3]
    order = np.abs(np.corrcoef(u, x / sizes @ expected.T, rowvar=False)[:3, 3:]).argmax(axis=1)
    assert_parallel(np.asarray(fit.components) * sizes, expected[order], 1e-4)


def test_more_columns_than_rows_offer_a_ridge(rng):
    x, y = rng.normal(size=(10, 12)), rng.normal(size=(10, 4))
    with pytest.warns(probdr.DataWarning, match="ridge"):
        saturated = CCA(2).fit(x, y)
    assert_allclose(saturated.correlations, 1, atol=1e-5)
    fit, order = CCA(2, ridge=0.1).fit(x, y), rng.permutation(12)
    assert_close(CCA(2, ridge=0.1).fit(x[:, order], y[:, ::-1]).transform(x[:, order]), fit.transform(x), 1e-4)
    for untestable in (saturated, fit):
        with pytest.raises(ValueError, match="needs ridge=0, and more rows"):
            untestable.significance()


def test_redundant_columns_change_nothing(rng):
    x, y = two_views(rng)
    padded = np.column_stack([x, x[:, 0] - x[:, 1], np.full(80, 0.1)])
    fit, expected = CCA(3).fit(padded, y), CCA(3).fit(x, y)
    assert_parallel(fit.transform(padded).T, np.asarray(expected.transform(x)).T, 1e-4)
    assert_close(fit.significance(), expected.significance(), 1e-4)
    with pytest.warns(probdr.DataWarning, match="rank 1"):
        null = CCA(2).fit(x, y[:, [0, 0]])
    assert null.correlations[1] == 0
    assert not null.transform(x)[:, 1].any()


def test_bartletts_test_has_its_formula_and_its_size(rng):
    x, y = two_views(rng)
    rho, test = by_eigenproblem(x, y)[0][:3], CCA(2).fit(x, y).significance()
    statistic = [-(80 - 1 - (4 + 3 + 1) / 2) * np.log(1 - rho[j:] ** 2).sum() for j in range(2)]
    assert_allclose(test.statistic, statistic, rtol=1e-4)
    assert test.df.tolist() == [12, 6]
    assert_allclose(test.p_value, stats.chi2.sf(statistic, [12, 6]), rtol=1e-2)

    # Thousands of factorisations in one program can also deadlock.
    x, y = rng.normal(size=(2, 5000, 50, 4))
    p_values = jax.jit(jax.vmap(lambda x, y: CCA(1).fit(x, y).significance().p_value))(x, y)
    assert stats.binomtest(int(np.sum(p_values < 0.05)), 5000, 0.05).pvalue > 0.001


@pytest.mark.parametrize(("n", "d", "ridge"), [(80, 4, 0.0), (80, 4, 0.2), (12, 20, 0.2)])
@pytest.mark.slow
def test_the_gradient_matches_finite_differences(rng, x64, n, d, ridge):
    x, y = two_views(rng, n=n, d=d)
    direction = rng.normal(size=x.shape)

    def summary(step):
        fit = CCA(2, ridge=ridge * (1 + step)).fit(x + step * direction, y)
        return fit.correlations.sum() + jnp.sin(fit.components).sum() + jnp.sin(fit.components_y).sum()

    assert_allclose(jax.grad(summary)(0.0), finite_difference(summary, 0.0, 1), rtol=1e-5)


@pytest.mark.parametrize("model", [CCA(1), probdr.PCCA(1)], ids=str)
@pytest.mark.slow
def test_the_gradient_is_finite_when_discarded_correlations_tie(rng, x64, model):
    cross = np.diag([0.8, 0.3, 0.3])
    x, y = np.hsplit(with_covariance(rng, 40, np.block([[np.eye(3), cross], [cross, np.eye(3)]])), 2)
    direction = rng.normal(size=x.shape)

    def summary(x):
        return jnp.sin(model.fit(x, y).loadings).sum()

    assert_allclose(np.sum(jax.grad(summary)(x) * direction), finite_difference(summary, x, direction), rtol=1e-5)


def test_a_ridge_can_be_swept(rng):
    x, y = two_views(rng)
    fits = jax.vmap(lambda ridge: CCA(2, ridge=ridge).fit(x, y))(jnp.array([0.0, 0.5, -1.0]))
    assert_close(fits.components[1], CCA(2, ridge=0.5).fit(x, y).components, 1e-5)
    assert fits.info.status.tolist() == [0, 0, probdr.Status.INVALID_INPUT]


@pytest.mark.parametrize("smallest", [1, 1e-3])
@pytest.mark.slow
def test_a_big_table_is_streamed_to_the_same_fit(rng, smallest):
    x, y = two_views(rng, n=70_000, d=40, d_y=30)
    x[:, 1] = x[:, 0] + smallest * x[:, 1]
    x, y = x.astype("f4"), y.astype("f4") + 1000
    # Rounding a root of the covariance moves a correlation by up to ε times x's condition number, but not its square.
    rounding = np.finfo("f4").eps * np.linalg.cond(np.corrcoef(x.T)) ** 0.5
    assert_allclose(CCA(3).fit(x, y).correlations, by_eigenproblem(x, y)[0][:3], atol=max(rounding, 2e-5))


@pytest.mark.parametrize("model", [CCA(2), probdr.PCCA(2)], ids=str)
def test_bad_views_are_refused(rng, model):
    x, y = two_views(rng)
    for second, error, message in [
        (y[:-1], ValueError, "x has 80 rows but y has 79"),
        (None, TypeError, "needs y as well"),
        (y[:, 0], ValueError, r"y must be 2-D.*y\[:, None\]"),
        (y[:, :1], ValueError, "n_components is 2, but y has only 1 column"),
        (np.where(y == y[3, 1], np.inf, y), ValueError, "y is infinite in row 3, column 1"),
    ]:
        with pytest.raises(error, match=message):
            model.fit(x, second)
    with pytest.warns(probdr.DataWarning, match="paired by position"):
        model.fit(pd.DataFrame(x), pd.DataFrame(y)[::-1])


def test_the_second_view_is_matched_by_name(rng, tmp_path):
    x, y = two_views(rng)
    table = pd.DataFrame(y, columns=list("pqr"))
    probdr.save(tmp_path / "fit", CCA(2).fit(x, table))
    fit = probdr.load(tmp_path / "fit")
    assert_close(parameters(fit), parameters(CCA(2).fit(x, y)), 1e-6)
    assert_close(fit.transform_y(table[list("rpq")]), fit.transform_y(y), 1e-6)
    with pytest.raises(ValueError, match=r"y is missing \(NaN\) in row 0, column 'q'.*PCCA"):
        CCA(2).fit(x, table.assign(q=np.nan))


@pytest.mark.slow
def test_the_bootstrap_aligns_both_views_and_corrects_the_correlations(rng):
    x, y = two_views(rng, n=3000)
    post = probdr.infer(CCA(2), x, y, key=0)
    rho = np.asarray(post.reference.correlations)
    low, high = post.interval("correlations")
    assert_allclose(high - low, 2 * 1.645 * (1 - rho**2) / np.sqrt(3000), rtol=0.15)
    assert_close(post.embed(x).mean, post.reference.transform(x), 0.02)
    assert_close(post.embed(y=y).mean, post.reference.transform_y(y), 0.02)

    x, y = two_views(rng, n=50, correlations=[0.9], d=5, d_y=5)
    post = probdr.infer(CCA(1), x, y, key=0)
    assert np.mean(post.interval("correlations")) < post.reference.correlations[0] < post.draws.correlations.mean()


def test_resamples_that_would_saturate_are_refused(rng):
    with pytest.raises(ValueError, match="7 independent columns in 12 rows"):
        probdr.bootstrap(CCA(1), *two_views(rng, 12), key=0)


def test_rows_that_pandas_would_pair_otherwise_warn(rng):
    x, y = map(pd.DataFrame, two_views(rng, 81))
    with pytest.warns(probdr.DataWarning, match="x and y have the same index"):
        CCA(2).fit(x.drop(0), y.drop(80))
    x, y = x.drop(0), y.drop(0)
    with pytest.warns(probdr.DataWarning, match="x and weights have the same index"):
        CCA(2).fit(x, y, weights=pd.Series(1, index=x.index[::-1]))
    assert CCA(2).fit(x, y.rename(index=str)).info.converged
