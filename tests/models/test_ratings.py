import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import sparse, stats
from support import assert_close, assert_identical, batched_lapack_calls, planted_ratings

import probdr
from probdr import MatrixFactorization, Ratings

USERS, ITEMS = np.arange(60) * 2**32 + 7, np.array([f"film {j:02}" for j in range(40)])


@pytest.fixture(scope="module")
def table():
    """With one user who rated all items but one, and as many ratings in all as any other table here."""
    x, truth = planted_ratings(np.random.default_rng(0))
    x[0] = np.where(np.arange(40) == 5, np.nan, truth[0])
    return x, truth


def with_ids(x, users=USERS, items=ITEMS):
    rows, columns = np.nonzero(~np.isnan(x))
    return Ratings(users[rows][::-1], items[columns][::-1], x[rows, columns][::-1])


@pytest.fixture(scope="module")
def fit(table):
    return MatrixFactorization(2).fit(with_ids(table[0]), key=0)


def everything(fit):
    return np.asarray(fit.predict(np.array(fit.users)[:, None], np.array(fit.items)))


def test_a_planted_matrix_comes_back(fit, table):
    x, truth = table
    assert np.sqrt(np.mean((everything(fit) - truth)[np.isnan(x)] ** 2)) < 0.2
    assert_allclose(fit.noise_variance, 0.3**2, rtol=0.15)
    parts = fit.mean + fit.user_bias[:, None] + fit.item_bias[None] + fit.user_factors @ fit.item_factors.T
    assert_close(everything(fit), parts, 1e-5)


@pytest.mark.slow
def test_the_fit_is_a_minimum_of_the_stated_objective(table):
    x, fit = table[0], MatrixFactorization(2, ridge=2, bias_ridge=3).fit(table[0], key=0)
    errors = np.nan_to_num(x - everything(fit))
    assert_close(
        (errors @ fit.item_factors, errors.T @ fit.user_factors), (2 * fit.user_factors, 2 * fit.item_factors), 2e-3
    )
    assert_close((errors.sum(axis=1), errors.sum(axis=0)), (3 * fit.user_bias, 3 * fit.item_bias), 2e-3)
    factors, biases = np.vstack([fit.user_factors, fit.item_factors]), np.r_[fit.user_bias, fit.item_bias]
    assert_allclose(fit.info.objective, np.sum(errors**2) + 2 * np.sum(factors**2) + 3 * np.sum(biases**2), rtol=1e-4)


@pytest.mark.parametrize(("precision", "tol"), [(False, 1e-4), pytest.param(True, 1e-7, marks=pytest.mark.slow)])
def test_a_whole_table_gives_the_truncated_svd(table, rng, precision, tol):
    x = table[1] + rng.normal(size=(60, 40))
    left, values, right = np.linalg.svd(x)
    with jax.enable_x64(precision):
        fit = MatrixFactorization(2, ridge=0, biases=False).fit(x, key=0)
        assert_close(everything(fit), left[:, :2] * values[:2] @ right[:2], tol)
        assert_close(fit.item_factors.T @ fit.item_factors, np.diag(values[:2]), tol)
        assert fit.mean == 0


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (20, 1e3)])
def test_the_chosen_ridge_follows_the_scale_of_the_ratings(fit, table, unit, offset):
    other = fit.model.fit(table[0] * unit + offset, key=0)
    assert_allclose(other.ridge / unit, fit.ridge, rtol=1e-4)
    assert_close((everything(other) - offset) / unit, everything(fit), 1e-4)


@pytest.mark.slow
def test_the_chosen_ridge_follows_the_noise(fit, table, rng):
    assert fit.model.fit(table[0] + 2 * rng.normal(size=(60, 40)), key=0).ridge > 5 * fit.ridge


def test_an_unknown_user_or_item_gets_the_baseline(fit):
    predicted = fit.predict([8, 7, 8], ["film 03", "new", "new"])
    assert_close(predicted, np.array([fit.item_bias[3], fit.user_bias[0], 0]) + fit.mean, 1e-6)
    assert fit.recommend(8, 3) == ITEMS[np.argsort(-fit.item_bias)[:3]].tolist()
    with pytest.raises(TypeError, match="'7', but the fit's ids are of another type"):
        fit.predict("7", "film 03")


def test_recommendations_are_the_best_unrated_items(fit, table):
    scores = np.where(np.isnan(table[0][1]), everything(fit)[1], -np.inf)
    assert fit.recommend(2**32 + 7, 4) == ITEMS[np.argsort(-scores)[:4]].tolist()
    assert fit.recommend(7, 3) == ["film 05"]


def test_new_users_are_a_ridge_regression_on_the_items_that_are_known(fit):
    new = Ratings(["bo", "al", "bo", "bo", "bo"], ["film 09", "new", "film 02", "new", "film 30"], [5, 1, 2, 9, 4])
    seen = np.array([9, 2, 30])
    design, target = np.c_[fit.item_factors[seen], np.ones(3)], np.array([5, 2, 4]) - fit.mean - fit.item_bias[seen]
    expected = np.linalg.solve(design.T @ design + np.diag([fit.ridge, fit.ridge, fit.bias_ridge]), design.T @ target)
    assert_close(fit.transform(new), np.array([[0, 0], expected[:2]]), 1e-4)


def test_training_users_get_their_own_factors(fit, table):
    assert_close(fit.transform(with_ids(table[0])), fit.user_factors, 1e-4)
    with pytest.raises(TypeError, match=r"knows its items by id.*probdr\.Ratings"):
        fit.transform(table[0])


def test_a_sparse_table_gives_the_same_fit_and_predicts_under_jit(fit, table):
    cells = np.nonzero(~np.isnan(table[0]))
    other = fit.model.fit(sparse.csc_array((table[0][cells], cells)), key=0)
    assert_identical(other.item_factors, fit.item_factors)
    assert_close(jax.jit(other.predict)(np.array([3, 99]), 4), fit.predict([USERS[3], 8], "film 04"), 1e-6)


@pytest.mark.slow
def test_a_fit_goes_on_from_an_earlier_one_whose_items_are_in_another_order(fit, table):
    resumed = fit.model.fit(with_ids(table[0], items=np.array(["new", *ITEMS[1:]])), key=1, init=fit)
    assert_close(np.roll(everything(resumed), 1, axis=1), everything(fit), 5e-3)
    assert resumed.ridge == pytest.approx(float(fit.ridge))


def test_bad_input_is_refused(fit, table):
    with pytest.raises(TypeError, match="needs a key"):
        fit.model.fit(table[0])
    with pytest.raises(ValueError, match="number of items, which is 40"):
        MatrixFactorization(41).fit(table[0], key=0)
    with pytest.raises(ValueError, match="no ratings"):
        fit.model.fit(sparse.csr_array((5, 5)), key=0)
    with pytest.raises(TypeError, match=r"probdr\.Ratings"):
        fit.model.fit(pd.DataFrame(table[0]), key=0)
    with pytest.raises(ValueError, match="pair up"):
        fit.predict(USERS, ITEMS)


@pytest.mark.slow
def test_select_finds_the_rank(table):
    assert probdr.select(MatrixFactorization(1), table[0], n_components=[1, 2, 4], key=0).best == 2


@pytest.mark.optimized
def test_movielens(movielens):
    train, (users, items, stars) = movielens
    with pytest.warns(probdr.ConvergenceWarning):
        post = probdr.gibbs(MatrixFactorization(10), Ratings(*train), key=0, n_chains=1, n_warmup=20, n_draws=180)
    predicted = post.predict(users, items)
    low, high = predicted.interval(0.9)
    assert np.sqrt(np.mean((post.reference.predict(users, items) - stars) ** 2)) <= 0.935
    assert np.sqrt(np.mean((predicted.mean - stars) ** 2)) <= 0.91
    assert 0.87 <= np.mean((low <= stars) & (stars <= high)) <= 0.93


@pytest.mark.slow
def test_new_users_keep_a_ridge_where_known_users_hardly_need_one(rng):
    x, truth = planted_ratings(rng, n_users=500, n_items=50, share=0.6, noise=0.5)
    two_each = np.where(rng.random((200, 50)).argsort(axis=1) < 2, rng.normal(truth[300:], 0.5), np.nan)
    for key in range(10):
        fit = probdr.MatrixFactorization(2).fit(x[:300], key=key)
        baseline = np.asarray(fit.mean + fit.item_bias)
        predicted = baseline + np.asarray(fit.transform(two_each) @ fit.item_factors.T)
        assert np.std(predicted - truth[300:]) < 0.8 * np.std(baseline - truth[300:])


def test_the_items_prior_has_scipys_density_and_moments():
    model, sites = MatrixFactorization(2, prior_scale=0.7), ("item_precision", "item_slope")

    def draw(key):
        trace = handlers.trace(handlers.seed(model.generative, key)).get_trace(shape=(4, 3, 8))
        return [(trace[name]["value"], trace[name]["fn"].log_prob(trace[name]["value"])) for name in sites]

    keys = jax.random.split(jax.random.key(0), 4000)
    (precisions, of_precisions), (slopes, of_slopes) = jax.device_get(jax.jit(jax.vmap(draw))(keys))
    wishart = stats.wishart(5, np.eye(2) / 0.7**2)
    assert_close(of_precisions[:5], wishart.logpdf(precisions[:5].T), 1e-5)
    assert_close(
        of_slopes[0], stats.multivariate_normal.logpdf(slopes[0], cov=np.linalg.inv(0.7**2 * precisions[0])), 1e-5
    )
    assert np.all(np.abs(precisions.mean(axis=0) - wishart.mean()) < 4 * np.sqrt(wishart.var() / 4000))
    distances = 0.7**2 * np.einsum("ni,nij,nj->n", slopes, precisions, slopes)
    assert stats.kstest(distances, stats.chi2(2).cdf).pvalue > 1e-3


def test_a_users_vmap_of_the_numpyro_model_batches_no_factorisation(table):
    def density(key):
        sites = handlers.seed(MatrixFactorization(2).generative, key)(table[0])
        return jax.grad(lambda sites: log_density(MatrixFactorization(2).generative, (table[0],), {}, sites)[0])(sites)

    assert (
        list(batched_lapack_calls(jax.make_jaxpr(jax.vmap(density))(jax.random.split(jax.random.key(0))).jaxpr)) == []
    )
