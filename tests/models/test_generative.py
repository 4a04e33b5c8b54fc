import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, init_to_value
from numpyro.infer.util import log_density
from scipy import stats
from support import assert_close, dense_gaussian, dense_log_density, parameters, planted, punch

import probdr
from probdr import PPCA
from probdr._models.linear_latent.priors import LearnedScale


@pytest.fixture
def x(rng):
    return punch(rng, planted(rng))


def test_the_joint_density_is_as_documented(x, rng):
    model = PPCA(2, standardize=True, prior_scale=0.7, noise_prior_scale=2.0)
    fit, z = model.fit(x), rng.normal(size=(60, 2))
    sites = {name: value for name, value in parameters(fit).items() if name != "scale"}
    mean, cov, cross = dense_gaussian(fit)
    sigma, spread = np.sqrt(float(fit.noise_variance)), np.nanstd(x, axis=0, ddof=1)
    prior = stats.norm.logpdf(fit.loadings, scale=0.7).sum() + stats.halfnorm.logpdf(sigma, scale=2) - np.log(2 * sigma)
    prior += stats.norm.logpdf(mean, np.nanmean(x, axis=0), np.sqrt(6) * spread).sum()
    explicit = stats.norm.logpdf(z).sum() + np.nansum(stats.norm.logpdf(x, mean + z @ cross.T, sigma * spread))

    joint = jax.jit(lambda sites: log_density(model.generative, (x,), {"marginalize": "z" not in sites}, sites)[0])
    assert_allclose(joint(sites), prior + dense_log_density(x, mean, cov).sum(), rtol=1e-5)
    assert_allclose(joint(sites | {"z": z}), prior + explicit, rtol=1e-5)


def test_the_learned_prior_is_a_matrix_cauchy(rng):
    w, prior = rng.normal(size=(4, 1)), LearnedScale(0.5)
    assert_allclose(prior.log_density(w), stats.multivariate_t.logpdf(w[:, 0], shape=np.eye(4) / 4, df=1), rtol=1e-5)
    assert_allclose(prior.log_density(w.T), stats.multivariate_t.logpdf(w[:, 0], shape=np.eye(4) / 4, df=1), rtol=1e-5)
    draws = jax.jit(jax.vmap(lambda key: prior.sample(key, 3, 2)))(jax.random.split(jax.random.key(0), 4000))
    for column in range(2):
        assert stats.kstest(draws[:, 0, column], stats.cauchy(scale=0.5).cdf).pvalue > 1e-3


@pytest.mark.parametrize("marginalize", [True, False])
def test_it_simulates_from_the_prior(marginalize):
    predictive = Predictive(PPCA(2, noise_prior_scale=3.0).generative, num_samples=3000)
    draws = predictive(jax.random.key(0), shape=(4, 5), marginalize=marginalize)
    assert set(draws) == {"mean", "loadings", "noise_variance", "x"} | (set() if marginalize else {"z"})
    assert draws["x"].shape == (3000, 4, 5)
    assert_allclose(draws["loadings"].std(), 1, rtol=0.03)
    assert_allclose(draws["x"].var(), 1 + 2 + 9, rtol=0.08)


@pytest.mark.optimized
def test_numpyros_mcmc_agrees_with_gibbs_and_predicts_in_the_datas_units(x):
    x = x * [1, 10, 100, 1, 1, 1]
    model = PPCA(2, standardize=True)
    fit = model.fit(x)
    sampler = NUTS(model.generative, init_strategy=init_to_value(values=parameters(fit)))
    mcmc = MCMC(sampler, num_warmup=300, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), x)
    theirs = probdr.Posterior.from_samples(model, mcmc.get_samples(group_by_chain=True), reference=fit)
    ours = probdr.gibbs(model, x, key=0)
    assert_allclose(theirs.draws.loadings.mean(axis=(0, 1)), ours.draws.loadings.mean(axis=(0, 1)), atol=0.03)
    assert_allclose(theirs.draws.noise_variance.mean(), ours.draws.noise_variance.mean(), rtol=0.03)
    assert_allclose(theirs.embed(x).std, ours.embed(x).std, rtol=0.1)

    replicas = Predictive(model.generative, mcmc.get_samples())(jax.random.key(1), shape=(10, 6))["x"]
    assert_allclose(replicas.std(axis=(0, 1)), np.nanstd(x, axis=0), rtol=0.15)


@pytest.mark.optimized
def test_it_is_one_part_of_a_larger_model_under_svi(rng):
    z = rng.normal(size=(200, 2))
    x = z @ rng.normal(size=(2, 8)) + 0.3 * rng.normal(size=(200, 8))
    signal = z @ [1.0, -2.0]

    def regression(x, y):
        sites = handlers.scope(PPCA(2).generative, "ppca")(x, marginalize=False)
        slopes = numpyro.sample("slopes", dist.Normal(0, 3).expand([2]).to_event(1))
        prediction = numpyro.deterministic("prediction", sites["z"] @ slopes)
        numpyro.sample("y", dist.Normal(prediction, 0.5).to_event(1), obs=y)

    guide = autoguide.AutoNormal(regression)
    arguments = probdr.Masked(punch(rng, x)), jnp.asarray(signal + 0.5 * rng.normal(size=200))
    svi = SVI(regression, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    result = svi.run(jax.random.key(0), 3000, *arguments, progress_bar=False)
    draws = Predictive(regression, guide=guide, params=result.params, num_samples=50)(jax.random.key(1), *arguments)
    assert np.std(draws["prediction"].mean(axis=0) - signal) < 0.45
    assert_close(guide.median(result.params)["ppca/noise_variance"], 0.09, 0.25)


def test_it_needs_data_or_a_shape(x):
    with pytest.raises(ValueError, match=r"shape=\(n_rows, n_columns\)"):
        PPCA(2).generative()
    with pytest.raises(ValueError, match="only one of them"):
        PPCA(2).generative(x, shape=(3, 3))


@pytest.mark.optimized
def test_predictions_from_a_guide_are_in_the_datas_units(x):
    x, model = x * [1, 10, 100, 1e3, 0.01, 1], PPCA(2, standardize=True)
    guide = autoguide.AutoDelta(model.generative, init_loc_fn=init_to_value(values=vars(model.fit(x))))
    result = SVI(model.generative, guide, numpyro.optim.Adam(1e-3), Trace_ELBO()).run(
        jax.random.key(0), 20, x, progress_bar=False
    )
    predictive = Predictive(model.generative, guide=guide, params=result.params, num_samples=50)
    replicas = predictive(jax.random.key(1), shape=(60, 6))["x"]
    assert_allclose(replicas.std(axis=(0, 1)), np.nanstd(x, axis=0), rtol=0.15)


def test_new_rows_can_keep_the_training_scale(rng):
    x, model = planted(rng), probdr.PPCA(2, standardize=True)
    fit, new = model.fit(x), x[:10] / 3
    given = numpyro.handlers.condition(
        model.generative, {name: getattr(fit, name) for name in ("mean", "loadings", "noise_variance")}
    )
    site = numpyro.handlers.trace(given).get_trace(new, scale=fit.scale)["x"]
    assert_close(site["fn"].log_prob(site["value"]), fit.log_prob(new), 1e-5)
