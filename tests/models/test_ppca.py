import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_close, dense_gaussian, dense_log_density, parameters, planted, ppca_with, punch

import probdr
from probdr import PPCA


def gain_of_a_general_optimiser(fit, x):
    """The nats that L-BFGS adds, on a dense likelihood in float64 with its gradient written out."""
    x = (np.asarray(x) - np.asarray(fit.mean, float)) / np.asarray(fit.scale, float)
    (d, k), seen = fit.loadings.shape, ~np.isnan(x)
    groups = [(o, x[(seen == o).all(axis=1)][:, o]) for o in np.unique(seen, axis=0) if o.any()]

    def objective(theta):
        noise, mean, loadings = np.exp(theta[0]), theta[1 : 1 + d], theta[1 + d :].reshape(d, k)
        cov, total, of_mean, of_cov = loadings @ loadings.T + noise * np.eye(d), 0, np.zeros(d), np.zeros((d, d))
        for o, rows in groups:
            precision = np.linalg.inv(cov[np.ix_(o, o)])
            pulls = (rows - mean[o]) @ precision
            total += (np.sum(pulls * (rows - mean[o])) - len(rows) * np.linalg.slogdet(precision)[1]) / 2
            of_mean[o] -= pulls.sum(axis=0)
            of_cov[np.ix_(o, o)] += (len(rows) * precision - pulls.T @ pulls) / 2
        return total, np.r_[noise * np.trace(of_cov), of_mean, (2 * of_cov @ loadings).ravel()]

    start = np.r_[np.log(float(fit.noise_variance)), np.zeros(d), np.ravel(fit.loadings)]
    best = scipy.optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-14})
    return objective(start)[0] - best.fun


@pytest.fixture
def gapped(rng):
    return punch(rng, planted(rng))


def test_the_closed_form(rng):
    x = planted(rng)
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    noise, fit = values[:4].mean(), PPCA(2).fit(x)
    assert_close(fit.noise_variance, noise, 1e-5)
    assert_close(np.abs(fit.loadings), np.abs(vectors[:, :3:-1]) * np.sqrt(values[:3:-1] - noise), 1e-5)
    assert_close(fit.explained_variance_ratio, values[:3:-1] / values.sum(), 1e-5)
    assert_close(fit.info.objective, -dense_log_density(x, *dense_gaussian(fit)[:2]).sum(), 1e-5)


@pytest.mark.parametrize(("noise", "share"), [(0.4, 0.2), (2.0, 0.2), (0.4, 0.5), (0.01, 0.2), (0.01, 0.5)])
def test_with_gaps_it_reaches_the_maximum(rng, double, noise, share):
    x = punch(rng, planted(rng, noise=noise), share)
    fit = PPCA(2).fit(x)
    assert gain_of_a_general_optimiser(fit, x) < (1e-4 if double else 0.01)
    assert gain_of_a_general_optimiser(fit.replace(loadings=1.2 * fit.loadings), x) > 0.5
    assert_allclose(fit.info.objective, -dense_log_density(x, *dense_gaussian(fit)[:2]).sum(), atol=0.01)
    products = fit.loadings.T @ fit.loadings
    assert abs(products[0, 1]) < 1e-5 * products[1, 1] < 1e-5 * products[0, 0]
    assert_array_equal(fit.loadings.max(axis=0), np.abs(fit.loadings).max(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "columns", "k"), [("penguins_raw.csv", [9, 10, 11, 12, 14, 15], 2), ("bfi.csv", range(1, 26), 5)]
)
@pytest.mark.parametrize("standardize", [False, True])
def test_with_real_gaps_it_reaches_the_maximum(data_folder, file, columns, k, standardize):
    x = pd.read_csv(data_folder / file).iloc[:, list(columns)]
    assert gain_of_a_general_optimiser(PPCA(k, standardize=standardize).fit(x), x) < 0.05


def test_the_likelihood_never_falls_and_a_fit_resumes(x64, rng):
    x = punch(rng, planted(rng), 0.5)
    with pytest.warns(probdr.ConvergenceWarning, match="Raise max_iter"):
        fits = [PPCA(2, max_iter=n).fit(x) for n in range(1, 15)]
    assert [fit.info.n_iter for fit in fits] == list(range(1, 15))
    assert np.all(np.diff([fit.info.objective for fit in fits]) <= 0)
    best = PPCA(2).fit(x)
    assert_close(parameters(PPCA(2).fit(x, init=fits[2])), parameters(best), 1e-3)
    assert PPCA(2).fit(x, init=best).info.n_iter == 0


def test_init_is_matched_by_name_and_checked(gapped):
    table = pd.DataFrame(gapped, columns=list("abcdef"))
    earlier = PPCA(2).fit(table)
    assert PPCA(2).fit(table[list("cabfed")], init=earlier).info.n_iter <= 1
    with pytest.raises(ValueError, match=r"init must have loadings of shape \(6, 3\), not \(6, 2\)"):
        PPCA(3).fit(table, init=earlier)
    with pytest.raises(TypeError, match="earlier PPCAFit"):
        PPCA(2).fit(table, init=earlier.loadings)


def test_its_methods_agree_with_the_dense_gaussian(gapped):
    x = gapped * [1, 10, 100, 0.1, 1, 1]
    fit = PPCA(2, standardize=True).fit(x)
    mean, cov, cross = dense_gaussian(fit)
    points, filled = fit.embed(x), fit.impute(x)
    assert points.kind == "conditional"
    assert_close(fit.log_prob(x), dense_log_density(x, mean, cov), 1e-5)
    assert_close(fit.info.objective, -fit.log_prob(x).sum(), 1e-5)
    assert_close(fit.transform(x), points.mean, 1e-6)
    for i, o in enumerate(~np.isnan(x)):
        precision = np.linalg.inv(cov[o][:, o])
        pull = precision @ (x[i] - mean)[o]
        assert_allclose(points.mean[i], cross[o].T @ pull, atol=1e-4)
        assert_allclose(points.cov[i], np.eye(2) - cross[o].T @ precision @ cross[o], atol=1e-5)
        assert_allclose(filled[i] / fit.scale, (mean + cov[:, o] @ pull) / fit.scale, atol=1e-4)
        assert_array_equal(filled[i][o], x[i][o].astype("f4"))
    assert_close(fit.inverse_transform(np.eye(2)), mean + cross.T, 1e-6)

    whitened = (np.asarray(fit.sample(0, 40_000)) - mean) @ np.linalg.inv(np.linalg.cholesky(cov)).T
    assert_allclose(whitened.T @ whitened / 40_000, np.eye(6), atol=0.03)


def test_masked_tables_pass_through_jit_and_vmap(rng):
    tables = np.stack([punch(rng, planted(rng)), planted(rng), punch(rng, planted(rng))])
    tables[2, :, 1] = np.nan
    fits = jax.jit(jax.vmap(lambda x: PPCA(2).fit(probdr.Masked(x))))(tables)
    filled = jax.vmap(probdr.PPCAFit.impute)(fits, probdr.Masked(tables))
    for i in (0, 1):
        fit = PPCA(2).fit(tables[i])
        assert_close((fits.loadings[i], filled[i]), (fit.loadings, fit.impute(tables[i])), 1e-3)
    assert fits.info.status.tolist() == [0, 0, probdr.Status.INVALID_INPUT]


def test_continuous_settings_can_be_swept(gapped):
    models = PPCA(2, tol=jnp.array([10.0, 1e-6]))
    loose, tight = jax.vmap(lambda model: model.fit(gapped).info.n_iter)(models)
    assert loose < tight
    with pytest.raises(ValueError, match=r"jax\.vmap"):
        models.fit(gapped)
    with pytest.raises(ValueError, match="prior_scale must be positive"):
        PPCA(2, prior_scale=0)


def test_wide_data(rng):
    assert_allclose(PPCA(2).fit(rng.normal(size=(10, 50))).noise_variance, 0.6033, atol=1e-4)


def test_tiny_noise():
    fit = ppca_with(np.full((3, 1), 1000), 0.01)
    assert_allclose(fit.log_prob([[1000, 1000.1, 999.9]]), -7.109, atol=2e-3)
    assert_allclose(fit.log_prob([[1000, 1000.1, 999.9], [1, 1, np.nan]])[0], -7.109, atol=2e-3)


def test_an_empty_row_gets_the_prior_and_adds_nothing(gapped):
    gapped[0] = np.nan
    fit = PPCA(2).fit(gapped)
    points = fit.embed(gapped)
    assert_array_equal(points.mean[0], 0)
    assert_allclose(points.cov[0], np.eye(2), atol=1e-6)
    assert fit.log_prob(gapped)[0] == 0
    assert_close(parameters(fit), parameters(PPCA(2).fit(gapped[1:])), 1e-4)


def test_an_empty_column_is_named(gapped):
    with pytest.raises(ValueError, match="no observed cell in column 'c'"):
        PPCA(2).fit(pd.DataFrame(gapped, columns=list("abcdef")).assign(c=np.nan))


@pytest.mark.parametrize("gaps", [False, True])
def test_as_many_components_as_columns_floors_the_noise(rng, gaps):
    x = rng.normal(size=(30, 2))
    x[: 5 * gaps, 1] = np.nan
    with pytest.warns(probdr.DataWarning, match="floored"):
        fit = PPCA(2).fit(x)
    assert 0 < fit.noise_variance < 1e-9
    # With gaps in one column only, the maximum factors into a marginal and a regression.
    both, first = np.cov(x[5 * gaps :].T, bias=True), x[:, 0].var()
    slope = both[0, 1] / both[0, 0]
    expected = first * np.outer([1, slope], [1, slope]) + np.diag([0, both[1, 1] - slope * both[0, 1]])
    assert_close(fit.loadings @ fit.loadings.T, expected, 1e-3)
    assert_close(fit.log_prob(x).sum(), -fit.info.objective, 1e-3)


@pytest.mark.parametrize("share", [0.1, 0.4])
def test_a_noiseless_table_is_completed_exactly(rng, double, share):
    truth = planted(rng, noise=0)
    x = punch(rng, truth, share)
    with pytest.warns(probdr.DataWarning, match="floored"):
        fit = PPCA(2).fit(x)
    determined = np.sum(~np.isnan(x), axis=1) > 2
    assert_close(fit.impute(x)[determined], truth[determined], 1e-3)


def test_a_column_with_one_cell_is_named(gapped):
    gapped[:, 4] = np.r_[3.0, np.full(59, np.nan)]
    with pytest.warns(probdr.DataWarning, match="one observed cell in column 4"):
        PPCA(2).fit(gapped)


def test_a_row_of_zero_weight_is_ignored_however_wild(gapped):
    fit = PPCA(2).fit(np.r_[gapped[1:], np.full((1, 6), 1e25)], weights=np.r_[np.ones(59), 0])
    assert_close(parameters(fit), parameters(PPCA(2).fit(gapped[1:])), 1e-4)


def test_the_methods_of_a_fit_have_a_derivative_in_rows_with_gaps(gapped):
    fit = PPCA(2).fit(gapped)
    slopes = jax.grad(lambda x: fit.log_prob(probdr.Masked(x)).sum())(gapped)
    (mean, cov, _), o = dense_gaussian(fit), ~np.isnan(gapped[0])
    assert_close(slopes[0][o], np.linalg.solve(cov[o][:, o], (mean - gapped[0])[o]), 1e-4)
    assert_array_equal(slopes[np.isnan(gapped)], 0)


@pytest.mark.parametrize(("shape", "share"), [((12, 300), 0.5), ((300, 40), 0.95)])
@pytest.mark.parametrize("cls", [PPCA, probdr.FactorAnalysis])
def test_a_maximum_that_overfits_names_infer(rng, cls, shape, share):
    x = 20 + planted(rng, *shape)
    holed = punch(rng, x, share)
    holed[:2] = np.where(np.isnan(holed).sum(axis=0) > len(x) - 2, x[:2], holed[:2])
    with pytest.raises(probdr.DataWarning, match=r"too few observed cells.*probdr\.infer"):
        cls(2).fit(holed)


@pytest.mark.parametrize("model", [PPCA(2, standardize=True), probdr.FactorAnalysis(2)], ids=str)
@pytest.mark.parametrize("n_seen", [2, 3])
def test_a_posterior_names_a_column_whose_spread_is_unknown(rng, model, n_seen):
    x = planted(rng)
    x[n_seen:, 0] = np.nan
    with pytest.raises(probdr.DataWarning, match="too few observed cells in column 0 to tell its spread"):
        probdr.infer(model, x, key=0)
