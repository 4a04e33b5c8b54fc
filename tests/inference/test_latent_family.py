"""The engines on FactorAnalysis and PCCA, whose samplers and densities are each derived separately."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, Predictive, init_to_value
from numpyro.infer.util import log_density
from scipy import integrate, stats
from support import assert_close, assert_same_distribution, dense_log_density, parameters, planted, punch, two_views

import probdr
from probdr import PCCA, FactorAnalysis
from probdr._models.linear_latent.pcca.priors import NoisePrior

ENGINES = [probdr.gibbs, probdr.nuts, probdr.svi, probdr.bootstrap]


def views_for(model, rng, n, share=0.0):
    if isinstance(model, PCCA):
        views = two_views(rng, n, correlations=[0.95, 0.85][: model.n_components], d=3, d_y=2)
    else:
        views = [planted(rng, n, d=7, k=model.n_components, noise=0.8)]
    return [punch(rng, view * np.geomspace(0.3, 3, view.shape[1]), share) for view in views]


def invariants(post):
    """(chain, draw, feature): the means, and the signal's and the noise's covariances."""
    draws = {name: np.asarray(values, float) for name, values in parameters(post.draws).items()}
    if isinstance(post.model, PCCA):
        parts = [draws["mean_y"], draws["loadings"] @ draws["loadings_y"].mT, draws["correlations"]]
        parts += [draws["noise_covariance"], draws["noise_covariance_y"]]
    else:
        parts = [draws["loadings"] @ draws["loadings"].mT, np.sqrt(draws["noise_variance"])]
    return np.arcsinh(np.concatenate([part.reshape(*part.shape[:2], -1) for part in [draws["mean"], *parts]], axis=-1))


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore:.*Heywood", "ignore:.*transitions diverged")
@pytest.mark.parametrize(("cls", "share"), [(FactorAnalysis, 0), (PCCA, 0)])
def test_gibbs_and_nuts_agree_within_monte_carlo_error(rng, cls, share):
    """With gaps it takes minutes, and benchmarks/agreement.py runs it."""
    model = cls(2, prior_scale=1.5, noise_prior_scale=0.7) if share else cls(2)
    views = views_for(model, rng, 40, share)
    theirs = probdr.nuts(model, *views, key=0, n_draws=1500, target_accept_prob=0.95)
    assert theirs.info.n_divergent < 30
    assert_same_distribution(invariants(probdr.gibbs(model, *views, key=0, n_draws=8000)), invariants(theirs))


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore:.*Heywood")
@pytest.mark.parametrize("model", [FactorAnalysis(1), pytest.param(PCCA(1), marks=pytest.mark.exhaustive)], ids=str)
def test_gibbs_targets_the_posterior_of_generative(rng, x64, model):
    views = views_for(model, rng, 25)
    views[-1][:3] = np.nan
    fit = model.fit(*views)
    sampler = NUTS(model.generative, init_strategy=init_to_value(values=parameters(fit)), target_accept_prob=0.95)
    mcmc = MCMC(sampler, num_warmup=500, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0), *views)
    theirs = probdr.Posterior.from_samples(model, mcmc.get_samples(group_by_chain=True))
    assert_same_distribution(invariants(probdr.gibbs(model, *views, key=0, n_draws=8000)), invariants(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("model", [FactorAnalysis(2, rotation="promax"), PCCA(2)], ids=str)
@pytest.mark.parametrize("engine", [ENGINES[0], *(pytest.param(e, marks=pytest.mark.optimized) for e in ENGINES[1:])])
@pytest.mark.exhaustive
def test_with_many_rows_every_engine_gives_the_large_sample_errors(rng, model, engine):
    views = [1e3 * view + 1e4 for view in views_for(model, rng, 4000)]
    post = engine(model, *views, key=0, **({"target_accept_prob": 0.95} if engine is probdr.nuts else {}))
    assert_allclose(np.std(np.asarray(post.draws.mean, float), axis=(0, 1)), stats.sem(views[0]), rtol=0.15)
    assert_close(post.draws.loadings.mean(axis=(0, 1)), post.reference.loadings, 0.01)
    rows = punch(rng, views[0][:40])
    points, conditional = post.embed(rows), post.reference.embed(rows)
    assert_close((points.mean, points.cov), (conditional.mean, conditional.cov), 0.03)
    if isinstance(model, PCCA):
        rho = np.asarray(post.reference.correlations)
        assert_allclose(post.draws.correlations.std(axis=(0, 1)), (1 - rho**2) / np.sqrt(4000), rtol=0.15)
        assert_close(post.predict_y(rows).std, post.reference.predict_y(rows).std, 0.01)
    else:
        low, high = post.interval("uniquenesses")
        assert np.all((low < post.reference.uniquenesses) & (post.reference.uniquenesses < high))


def test_the_noise_prior_has_its_stated_marginals_and_density(rng):
    scale = np.array([0.5, 2.0, 3.0])
    prior = NoisePrior(scale)
    draws = np.asarray(jax.jit(jax.vmap(prior.sample))(jax.random.split(jax.random.key(0), 4000)), float)
    deviations = np.sqrt(np.diagonal(draws, axis1=1, axis2=2))
    assert stats.kstest(deviations[:, 1] / 2, lambda t: 2 * stats.t.cdf(t, 2) - 1).pvalue > 1e-3
    assert stats.kstest(draws[:, 0, 2] / deviations[:, 0] / deviations[:, 2], stats.uniform(-1, 2).cdf).pvalue > 1e-3

    def joint(a, b):
        mixing = stats.gamma.pdf([a, b], 0.5, scale=scale[:2] ** 2).prod()
        return stats.invwishart.pdf([[1, 0.3], [0.3, 2]], 3, 4 * np.diag([a, b])) * mixing

    expected = np.log(integrate.dblquad(joint, 0, 30, 0, 30, epsabs=1e-6)[0])
    assert_allclose(NoisePrior(scale[:2]).log_density(np.array([[1, 0.3], [0.3, 2]])), expected, rtol=1e-3)


@pytest.mark.slow
def test_pccas_two_forms_of_generative_have_the_documented_likelihood(rng):
    x, y = views_for(PCCA(2), rng, 30, 0.1)
    fit, z = PCCA(2).fit(x, y), rng.normal(size=(30, 2))

    @jax.jit
    def likelihood(sites):
        trace = log_density(fit.model.generative, (x, y), {"marginalize": "z" not in sites}, sites)[1]
        return sum(trace[name]["fn"].log_prob(trace[name]["value"]) for name in "xy")

    p = jax.device_get(parameters(fit))
    explicit = sum(
        dense_log_density(view - z @ p["loadings" + s].T, p["mean" + s], p["noise_covariance" + s])
        for view, s in [(x, ""), (y, "_y")]
    )
    assert_close(likelihood(p), fit.log_prob(x, y), 1e-5)
    assert_close(likelihood(p | {"z": z}), explicit, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("marginalize", [True, False])
def test_pcca_simulates_from_given_parameters(rng, marginalize):
    fit = PCCA(2).fit(*two_views(rng))
    predictive = Predictive(fit.model.generative, jax.tree.map(lambda leaf: leaf[None], parameters(fit)))
    draws = predictive(jax.random.key(0), shape=(40_000, 4, 3), marginalize=marginalize)
    assert_close(np.cov(draws["x"][0], draws["y"][0], rowvar=False), np.cov(*fit.sample(1, 40_000), rowvar=False), 0.03)
