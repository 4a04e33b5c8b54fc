import io
import sys

import jax
import numpy as np
import pytest
import tqdm
from numpy.testing import assert_allclose
from scipy import stats
from support import assert_identical, assert_same_distribution, planted, punch, with_spectrum

import probdr
from probdr import PCA, PPCA

ENGINES = [probdr.gibbs, probdr.nuts, probdr.svi, probdr.bootstrap]


@pytest.fixture
def x(rng):
    return planted(rng)


def invariants(post):
    """(chain, draw, feature): quantities that no rotation changes."""
    loadings = np.asarray(post.draws.loadings, float)
    products = np.arcsinh(loadings @ loadings.mT).reshape(*loadings.shape[:2], -1)
    return np.concatenate([products, post.draws.mean, np.log(post.draws.noise_variance)[..., None]], axis=-1)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("model", "share"), [(PPCA(2), 0), (PPCA(2, prior_scale=0.7, noise_prior_scale=0.2), 0.2)], ids=str
)
def test_gibbs_and_nuts_agree_within_monte_carlo_error(rng, model, share):
    x = punch(rng, planted(rng, n=20), share)  # With so few rows, priors and Jacobians matter.
    ours = invariants(probdr.gibbs(model, x, key=0, n_draws=8000))
    theirs = invariants(probdr.nuts(model, x, key=0, n_draws=2000, target_accept_prob=0.95))
    assert_same_distribution(ours, theirs)


@pytest.mark.optimized
def test_gibbs_agrees_with_importance_sampling_from_the_prior(rng):
    x = np.array([[0.3, 1.0], [-1.2, -0.4], [0.8, 1.7], [0.1, -0.6], [-0.5, 0.2], [1.4, 0.9]])
    m = 2_000_000
    loadings, noise = 0.8 * rng.normal(size=(m, 2)), (0.6 * rng.normal(size=m)) ** 2
    mean = x.mean(axis=0) + np.sqrt(x.var(axis=0, ddof=1).sum()) * rng.normal(size=(m, 2))
    top, steps = noise + np.sum(loadings**2, axis=1), x[:, None] - mean
    distance = (np.sum(steps**2, axis=(0, 2)) - np.sum(np.sum(steps * loadings, axis=2) ** 2, axis=0) / top) / noise
    weights = np.exp(-(distance + 6 * np.log(top * noise)) / 2)
    expected = np.average([noise, top, loadings.prod(axis=1), mean[:, 0] ** 2], weights=weights, axis=1)

    draws = probdr.gibbs(PPCA(1, prior_scale=0.8, noise_prior_scale=0.6), x, key=0, n_draws=20_000).draws
    loadings, noise = draws.loadings[..., 0], draws.noise_variance
    actual = [noise, noise + np.sum(loadings**2, axis=-1), loadings.prod(axis=-1), draws.mean[..., 0] ** 2]
    assert_allclose(np.mean(actual, axis=(1, 2)), expected, rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_with_many_rows_every_engine_gives_the_large_sample_errors(rng, engine):
    x = planted(rng, n=4000) * 1e3 + 1e5
    post = engine(PPCA(2), x, key=0)
    assert post.method == post.embed(x[:60]).kind == engine.__name__
    noise = post.draws.noise_variance
    assert_allclose(noise.mean(), post.reference.noise_variance, rtol=0.005)
    assert_allclose(noise.std(), post.reference.noise_variance * np.sqrt(2 / (4000 * 4)), rtol=0.15)
    assert_allclose(np.std(np.asarray(post.draws.mean, float), axis=(0, 1)), stats.sem(x), rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [probdr.gibbs, probdr.svi, probdr.bootstrap])
def test_the_key_alone_decides_the_draws_and_nothing_recompiles(x, engine, compilations):
    first = engine(PPCA(2), x, key=0)
    assert_identical(engine(PPCA(2), x, key=jax.random.PRNGKey(0)).draws, first.draws)
    compilations.clear()
    second = engine(PPCA(2), x, key=1)
    assert compilations == []
    assert not np.array_equal(second.draws.loadings, first.draws.loadings)


def test_thinning_keeps_every_nth_draw(x):
    every, thinned = probdr.gibbs(PPCA(2), x, key=0), probdr.gibbs(PPCA(2), x, key=0, n_draws=125, thin=4)
    assert_identical(thinned.draws.noise_variance, every.draws.noise_variance[:, 3::4])


@pytest.mark.optimized
def test_slow_chains_go_on_with_more_thinning(rng):
    """Two columns alone carry a factor, so their noise variances trade off along a ridge."""
    loadings = np.array([[1, 1, 1, 1, 1, 1], [1.5, -1.5, 0.2, 0, 0, -0.2]])
    x, model = rng.normal(size=(4000, 2)) @ loadings + rng.normal(size=(4000, 6)), probdr.FactorAnalysis(2)
    with pytest.warns(probdr.ConvergenceWarning, match="mixed poorly"):
        probdr.gibbs(model, x, key=0, max_thin=1)
    post = probdr.gibbs(model, x, key=0)
    assert post.info.thin > 1
    assert post.draws.noise_variance.shape == (4, 500, 6)


def test_infer_takes_the_best_engine(x):
    assert probdr.infer(PPCA(2), x, key=0).method == "gibbs"
    post = probdr.infer(PCA(2), x, key=0, n_draws=30)
    assert (post.method, post.draws.components.shape) == ("bootstrap", (1, 30, 2, 6))


def test_short_runs_warn(x):
    for n_draws in (2, 10):
        with pytest.warns(probdr.ConvergenceWarning, match="mixed poorly"):
            probdr.gibbs(PPCA(2), x, key=0, n_draws=n_draws, n_warmup=0)
    with pytest.warns(probdr.ConvergenceWarning, match="Raise n_steps"):
        probdr.svi(PPCA(2), x, key=0, n_steps=2)


@pytest.mark.optimized
def test_divergences_are_counted(rng):
    with pytest.warns(probdr.ConvergenceWarning) as caught:
        post = probdr.nuts(PPCA(2), planted(rng, n=20), key=0, target_accept_prob=0.02)
    assert f"{post.info.n_divergent} transitions diverged" in str(caught[0].message)


def test_the_bootstrap_of_pca_has_the_large_sample_errors(rng):
    x = rng.normal(size=(4000, 3)) * [3, 2, 1]
    draws = probdr.bootstrap(PCA(2), x, key=0).draws
    assert_allclose(draws.explained_variance.std(axis=(0, 1)), np.array([9, 4]) * np.sqrt(2 / 4000), rtol=0.15)
    assert_allclose(draws.components[0, :, 0, 1].std(), np.sqrt(9 * 4 / 4000) / (9 - 4), rtol=0.15)


def test_the_bootstrap_aligns_signs_and_warns_of_ties(rng):
    x = rng.normal(size=(200, 1)) * [1, -1, 0] + 0.3 * rng.normal(size=(200, 3))  # Either entry may be the peak.
    assert probdr.bootstrap(PCA(1), x, key=0).draws.components.std(axis=(0, 1)).max() < 0.05
    with pytest.warns(probdr.DataWarning, match=r"Components \[0\] turn"):
        probdr.bootstrap(PCA(1), with_spectrum(rng, 200, 3, [2, 1.98, 1])[0], key=0)


def test_the_bootstrap_replaces_resamples_that_lose_a_column(x):
    x[3:, 0] = np.nan
    post = probdr.bootstrap(PPCA(1), x, key=0, n_draws=200)
    assert np.isfinite(post.draws.loadings).all()
    assert 0 < post.info.n_redrawn < 30  # 0.95⁶⁰ of them, or about 10.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probdr.DataWarning", "ignore::probdr.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["constant", "noiseless", "square", "wide", "spare components"])
def test_degenerate_tables_give_finite_posteriors(rng, kind):
    x = {
        "constant": np.ones((60, 6)),
        "noiseless": planted(rng, noise=0),
        "spare components": planted(rng, k=1, noise=0),
        "square": rng.normal(size=(30, 2)),
        "wide": rng.normal(size=(3, 50)),
    }[kind]
    points = probdr.infer(PPCA(2), x, key=0).embed(x)
    assert np.isfinite(points.mean).all()
    assert np.isfinite(points.cov).all()


def test_bad_calls_are_refused(x):
    with pytest.raises(ValueError, match=r"PCA has no nuts engine\. It has: bootstrap"):
        probdr.nuts(PCA(2), x, key=0)
    with pytest.raises(TypeError, match=r"fit\.model"):
        probdr.infer(PCA(2).fit(x), x, key=0)
    with pytest.raises(TypeError, match="takes no y"):
        probdr.infer(PPCA(2), x, x, key=0)
    with pytest.raises(ValueError, match="n_draws must be at least 1"):
        probdr.gibbs(PPCA(2), x, key=0, n_draws=0)
    for engine in ENGINES:
        with pytest.raises(ValueError, match="memory limit"):
            engine(PPCA(2), x, key=0, n_draws=10**9)


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_a_bar_shows_only_on_a_terminal(x, monkeypatch, terminal, progress):
    stream, bar = io.StringIO(), tqdm.tqdm
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(tqdm, "tqdm", lambda **options: bar(**options | {"delay": 0}))
    probdr.gibbs(PPCA(2), x, key=0, progress=progress)
    assert ("gibbs" in stream.getvalue()) == (terminal and progress)


@pytest.mark.optimized
@pytest.mark.parametrize("share", [0, pytest.param(0.2, marks=pytest.mark.exhaustive)])
def test_gradient_engines_survive_one_huge_column_in_float32(rng, share):
    x = punch(rng, planted(rng), share) * [1e4, 1, 1, 1, 1, 1]
    expected = probdr.gibbs(PPCA(2), x, key=0, thin=4).draws.noise_variance.mean()
    for engine in (probdr.nuts, probdr.svi):
        assert_allclose(engine(PPCA(2), x, key=0).draws.noise_variance.mean(), expected, rtol=0.1)


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_chains_do_not_start_in_the_spike_that_heavy_gaps_make(rng):
    truth = rng.normal(size=(100, 3)) @ rng.normal(size=(3, 8)) + 0.5 * rng.normal(size=(100, 8))
    x = punch(rng, truth, 0.8)
    with pytest.warns(probdr.DataWarning, match="floored"):
        post = probdr.infer(PPCA(3), x, key=0)
    low, high = post.impute(x).interval(0.9)
    assert np.mean(((low <= truth) & (truth <= high))[np.isnan(x)]) > 0.85


def test_a_biased_bootstrap_interval_warns(rng):
    post = probdr.bootstrap(PPCA(2), planted(rng, n=12, d=200), key=0)
    post.interval("mean")
    with pytest.warns(probdr.DataWarning, match="biased for noise_variance"):
        post.interval("noise_variance")
