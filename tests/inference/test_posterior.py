import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import assert_close, dense_gaussian, parameters, planted, punch

import probdr
from probdr import PPCA, Posterior


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(punch(rng, planted(rng)) * [1, 1, 1, 1, 1, 1e3], columns=list("abcdef"))


@pytest.fixture(scope="module")
def post(table):
    return probdr.infer(PPCA(2, standardize=True), table, key=0, n_draws=333)


def test_embed_has_the_moments_of_the_mixture(post, table):
    each = post.map(lambda fit: fit.embed(table))
    means, covs = np.asarray(each.mean, float).reshape(-1, 60, 2), np.asarray(each.cov, float).reshape(-1, 60, 2, 2)
    between = np.stack([np.cov(means[:, i].T, bias=True) for i in range(60)])
    points = post.embed(table[list("fedcba")])
    assert_close((points.mean, points.cov), (means.mean(axis=0), covs.mean(axis=0) + between), 1e-4)


def test_impute_has_the_moments_of_the_mixture(post, table):
    x = table.to_numpy()
    i = np.isnan(x).sum(axis=1).argmax()
    o, draws = ~np.isnan(x[i]), {name: np.asarray(values) for name, values in parameters(post.draws).items()}
    means, variances = [], []
    for index in np.ndindex(4, 333):
        mean, cov, _ = dense_gaussian(post.reference.replace(**{name: draws[name][index] for name in draws}))
        slopes = np.linalg.solve(cov[o][:, o], cov[o][:, ~o]).T
        means.append(mean[~o] + slopes @ (x[i] - mean)[o])
        variances.append(np.diag(cov[~o][:, ~o] - slopes @ cov[o][:, ~o]))
    filled = post.impute(table)
    mean, std = np.mean(means, axis=0), np.sqrt(np.mean(variances, axis=0) + np.var(means, axis=0))
    assert_allclose([end[i][~o] for end in filled.interval(0.8)], stats.norm.interval(0.8, mean, std), rtol=1e-3)
    seen = ~np.isnan(x)
    assert_array_equal(filled.mean[seen], x[seen].astype("f4"))
    assert_array_equal(filled.std[seen], 0)


def test_interval_gives_quantiles(post):
    expected = np.quantile(post.draws.loadings, [0.1, 0.9], axis=(0, 1))
    assert_close(np.array(post.interval("loadings", 0.8)), expected, 1e-6)
    with pytest.raises(ValueError, match="Choose from"):
        post.interval("components")


def test_from_samples_removes_any_rotation(post, table):
    turns = stats.ortho_group.rvs(2, size=4 * 333, random_state=0).reshape(4, 333, 2, 2)
    samples = parameters(post.draws) | {"loadings": np.asarray(post.draws.loadings) @ turns, "other": None}
    given = Posterior.from_samples(post.model, samples, reference=post.reference)
    assert_close(given.draws.loadings, post.draws.loadings, 1e-4)
    assert_allclose([given.info.r_hat, given.info.ess], [post.info.r_hat, post.info.ess], rtol=1e-3)
    assert_close(Posterior.from_samples(post.model, samples).embed(table).mean, post.embed(table).mean, 0.01)


def test_from_samples_checks_its_samples(post):
    samples = parameters(post.draws)
    with pytest.raises(ValueError, match="group_by_chain"):
        Posterior.from_samples(post.model, {name: values[0] for name, values in samples.items()})
    with pytest.raises(ValueError, match="the model that was sampled"):
        Posterior.from_samples(PPCA(3, standardize=True), samples)
    with pytest.raises(ValueError, match="standardize=True"):
        Posterior.from_samples(PPCA(2), samples)
    with pytest.raises(ValueError, match=r"lacks the sites \['scale'\]"):
        Posterior.from_samples(post.model, {name: samples[name] for name in samples.keys() - {"scale"}})
    with pytest.warns(probdr.ConvergenceWarning, match="mixed poorly"):
        Posterior.from_samples(post.model, samples | {"mean": samples["mean"].at[0].add(5)})


def test_the_summary_names_the_columns_and_stays_short(post):
    lines = repr(post.summary(max_rows=7)).splitlines()
    assert lines[0] == repr(post)
    assert "... 5 more of loadings" in lines
    mean, std, low, high, *_ = map(float, next(line for line in lines if line.startswith("mean[f]")).split()[1:])
    draws = np.asarray(post.draws.mean)[..., 5]
    assert_allclose([mean, std, low, high], [draws.mean(), draws.std(), *np.quantile(draws, [0.05, 0.95])], rtol=5e-3)


def test_what_a_posterior_cannot_do_is_explained(post, table):
    with pytest.raises(TypeError, match=r"post\.embed\(x\)"):
        post.embed()
    with pytest.raises(ValueError, match=r"post\.map"):
        post.draws.transform(table)
    with pytest.raises(TypeError, match="Use PPCA"):
        probdr.infer(probdr.PCA(1), table.dropna(), key=0, n_draws=5).impute(table)
    previous = probdr.set_memory_limit(10**5)
    try:
        with pytest.raises(ValueError, match="memory limit"):
            post.map(lambda fit: fit.transform(table))
    finally:
        probdr.set_memory_limit(previous)


@pytest.mark.slow
@pytest.mark.parametrize("model", [probdr.PPCA(2), probdr.FactorAnalysis(2, rotation="promax")])
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_a_larger_models_sites_turn_with_the_loadings(rng, model):
    fit = model.fit(planted(rng, n=200, noise=1))
    turns, z, slopes = np.linalg.qr(rng.normal(size=(2, 5, 2, 2)))[0], rng.normal(size=(7, 2)), np.array([1.0, -2.0])
    samples = {
        name: np.tile(getattr(fit, name), (2, 5) + (1,) * getattr(fit, name).ndim)
        for name in ("mean", "noise_variance")
    }
    samples |= {"loadings": np.asarray(fit._gaussian.loadings) @ turns, "z": z @ turns, "slopes": slopes @ turns}
    post = probdr.Posterior.from_samples(model, samples, reference=fit)
    aligned = jax.device_get(post.align(samples, coordinates=["z"], coefficients=["slopes"]))
    assert_close(aligned["z"] @ np.asarray(fit.loadings).T, samples["z"] @ samples["loadings"].mT, 1e-3)
    assert_close(np.einsum("cdnk,cdk->cdn", aligned["z"], aligned["slopes"]), np.tile(z @ slopes, (2, 5, 1)), 1e-4)
    with pytest.warns(probdr.DataWarning, match="another mean or scale"):
        probdr.Posterior.from_samples(model, samples, reference=fit.replace(mean=fit.mean[::-1]))
