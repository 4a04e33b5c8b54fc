import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from scipy.special import logsumexp
from support import (
    assert_close,
    dense_gaussian,
    dense_log_density,
    in_classes,
    planted,
    planted_ratings,
    planted_topics,
    punch,
    two_views,
)

import probdr

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz as az

pytestmark = pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
SHORT = {"key": 0, "n_draws": 20, "n_warmup": 20, "n_chains": 2}


def draw(post, chain, index):
    return post.reference.replace(**{name: own[chain, index] for name, own in post.draws._parameters.items()})


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = punch(rng, planted(rng))
    x[3] = np.nan
    return pd.DataFrame(x, columns=list("abcdef"))


@pytest.fixture(scope="module")
def post(table):
    return probdr.gibbs(probdr.PPCA(2, standardize=True), table, key=0)


def test_the_summary_has_the_users_names_and_probdrs_means(post):
    data = post.to_arviz()
    assert data.posterior["loadings"].dims == ("chain", "draw", "column", "component")
    assert "scale" in data.constant_data
    assert data.posterior.attrs["r_hat"] == post.info.r_hat
    summary = az.summary(data, round_to="none")
    assert_close(summary.loc["loadings[c, 1]", "mean"], post.draws.loadings[:, :, 2, 1].mean(), 1e-5)
    assert summary["r_hat"].max() < 1.05


def test_a_trace_can_be_plotted(post):
    az.plot_trace(post.to_arviz(), var_names=["noise_variance"])
    lines = [line.get_ydata() for axes in pyplot.gcf().axes for line in axes.lines]
    pyplot.close("all")
    assert any(np.array_equal(line, post.draws.noise_variance[1]) for line in lines)


def test_each_row_that_is_not_empty_has_its_density(post, table):
    values = post.to_arviz().log_likelihood["x"]
    assert values["row"].values.tolist() == [0, 1, 2, *range(4, 60)]
    expected = dense_log_density(table.drop(3).to_numpy(), *dense_gaussian(draw(post, 2, 7))[:2])
    assert_close(values[2, 7].values, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:.*Pareto", "ignore::RuntimeWarning")
def test_loo_charges_about_as_much_as_there_are_parameters(post):
    data = post.to_arviz()
    loo = az.loo(data)
    within = np.sum(logsumexp(data.log_likelihood["x"].values, axis=(0, 1), b=1 / 2000))
    assert 0.7 * 18 < within - (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) < 1.3 * 18


def test_a_saved_posterior_exports_the_same(post, tmp_path):
    probdr.save(tmp_path / "post", post)
    assert probdr.load(tmp_path / "post").to_arviz().log_likelihood["x"].equals(post.to_arviz().log_likelihood["x"])


def test_a_large_log_likelihood_is_refused_and_can_be_left_out(post):
    previous = probdr.set_memory_limit(100_000)
    try:
        with pytest.raises(ValueError, match="log_likelihood=False"):
            post.to_arviz()
        assert not hasattr(post.to_arviz(log_likelihood=False), "log_likelihood")
    finally:
        probdr.set_memory_limit(previous)


@pytest.mark.slow
def test_two_views_are_scored_together(rng):
    x, y = two_views(rng)
    post = probdr.gibbs(probdr.PCCA(2), x, pd.DataFrame(y, columns=[("u", 1), ("u", 2), ("v", 1)]), **SHORT, max_thin=1)
    data, views = post.to_arviz(), draw(post, 1, 3)._gaussian
    assert data.posterior["noise_covariance_y"].dims[2:] == ("column_y", "column_y2")
    assert data.posterior["column_y"].values[0] == "('u', 1)"
    expected = stats.multivariate_normal.logpdf(np.c_[x, y], views.mean, np.asarray(views.covariance, float))
    assert_close(data.log_likelihood["x"][1, 3].values, expected, 1e-4)


@pytest.mark.slow
def test_ratings_carry_their_ids(rng):
    grid = planted_ratings(rng)[0]
    users, items = np.nonzero(~np.isnan(grid))
    ratings = probdr.Ratings([f"u{i:02}" for i in users], items + 2**40, grid[users, items])
    post = probdr.gibbs(probdr.MatrixFactorization(2), ratings, **SHORT, max_thin=1)
    data, fit = post.to_arviz(), draw(post, 1, 3)
    assert_close(data.posterior["user_bias"].sel(user="u07").values, post.draws.user_bias[:, :, 7], 0)
    values = data.log_likelihood["x"][1, 3]
    assert values["item"].values.tolist() == (items + 2**40).tolist()
    expected = fit.predict(values["user"].values, values["item"].values)
    assert_close(values.values, stats.norm.logpdf(grid[users, items], expected, fit.noise_variance**0.5), 1e-5)


@pytest.mark.slow
def test_topics_carry_their_words(rng):
    counts = probdr.Counts(planted_topics(rng)[0], words=[f"w{j}" for j in range(30)])
    post = probdr.gibbs(probdr.LatentDirichletAllocation(3), counts, **SHORT, max_thin=1)
    assert_close(post.to_arviz().posterior["topics"].sel(word="w4").values, post.draws.topics[..., 4], 0)


@pytest.mark.slow
def test_the_bootstrap_carries_classes_and_has_no_likelihood(rng):
    data = probdr.bootstrap(probdr.FisherDiscriminant(2), *in_classes(rng), key=0, n_draws=25).to_arviz()
    assert data.posterior["class"].values.tolist() == ["cat", "owl", "yak"]
    assert not hasattr(data, "log_likelihood")


@pytest.mark.slow
def test_nuts_reports_its_transitions_and_each_known_pair(rng):
    pairs = 300 * np.abs(pdist(rng.normal(size=(12, 2))) + 0.1 * rng.normal(size=66))
    weights = rng.uniform(0.5, 2, 66) * (np.arange(66) != 5)
    post = probdr.nuts(probdr.MDS(2), probdr.Distances(squareform(pairs), squareform(weights)), **SHORT)
    data, fit, known = post.to_arviz(), draw(post, 1, 3), weights > 0
    assert data.sample_stats["diverging"].sum() == post.info.n_divergent
    assert np.all(data.sample_stats["energy"] >= -data.sample_stats["lp"])
    assert np.all(data.sample_stats["n_steps"] >= 1)
    lengths, deviations = pdist(fit.coordinates)[known], np.sqrt(fit.noise_variance / weights[known])
    expected = stats.truncnorm.logpdf(pairs[known], -lengths / deviations, np.inf, lengths, deviations)
    assert_close(data.log_likelihood["x"][1, 3].values, expected, 1e-4)


def test_the_predictive_plots_work_under_the_rows_names(table):
    named = table.rename(index="row {}".format)
    post = probdr.gibbs(probdr.PPCA(2, standardize=True), named, key=0)
    data, kept = post.to_arviz(posterior_predictive=True, key=0), named.drop("row 3")
    observed, replicates = data.observed_data["x"], data.posterior_predictive["x"]
    pd.testing.assert_frame_equal(observed.to_pandas(), kept, check_dtype=False, check_names=False, rtol=1e-5)
    assert np.array_equal(np.isnan(replicates[0, 0]), kept.isna())
    assert_close(np.nanstd(replicates, axis=(0, 1, 2)), kept.std().to_numpy(), 0.15)
    if az.__version__.startswith("0."):
        az.plot_ppc(data, num_pp_samples=5)
    else:
        az.plot_ppc_dist(data, num_samples=5, backend="matplotlib")
    curves = [line.get_ydata() for line in pyplot.gcf().axes[0].lines if len(line.get_ydata()) > 10]
    pyplot.close("all")
    assert len(curves) > 5
    assert np.isfinite(np.concatenate(curves)).all()
