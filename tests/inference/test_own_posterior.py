"""The engines on a user's own model, and the draws of a user's own sampler."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from own_models import CountFactors, OwnPPCA, planted_counts
from scipy import stats
from support import assert_close, assert_identical, assert_same_distribution, planted, punch, two_views

import probdr
from probdr import Posterior
from probdr.symmetries import Identity, Rotation, SignedPermutation, Signs

with warnings.catch_warnings(action="ignore", category=FutureWarning):
    import arviz  # noqa: F401


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    return pd.DataFrame(punch(rng, planted_counts(rng)[0], 0.1), columns=list("abcdef"))


@pytest.fixture(scope="module")
def post(counts):
    return probdr.infer(CountFactors(2), counts, key=0, target_accept_prob=0.95)


@pytest.mark.optimized
def test_ppca_as_a_latent_model_has_the_built_ins_posterior(rng):
    def invariants(draws):
        loadings = np.asarray(draws.loadings, float)
        products = np.arcsinh(loadings @ loadings.mT).reshape(*loadings.shape[:2], -1)
        return np.concatenate([products, draws.mean, np.log(draws.noise_variance)[..., None]], axis=-1)

    x = punch(rng, planted(rng, n=20), 0.2)  # With so few rows, priors and Jacobians matter.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*transitions diverged")
        ours = probdr.infer(OwnPPCA.like_the_built_in(2, x), x, key=0, n_draws=2000, target_accept_prob=0.95)
    assert ours.info.n_divergent < 30  # Of 8,000, as the built-in models are allowed.
    theirs = probdr.infer(probdr.PPCA(2, prior_scale=0.8, noise_prior_scale=0.6), x, key=0, n_draws=8000)
    assert_same_distribution(invariants(ours.draws), invariants(theirs.draws))
    expected, filled = theirs.impute(x), ours.impute(x)
    assert np.all(np.abs(filled.mean - expected.mean) <= 0.2 * expected.std)
    assert_allclose(filled.std, expected.std, rtol=0.1)


@pytest.mark.optimized
def test_embed_has_the_moments_of_the_mixture(post, counts):
    each = post.map(lambda fit: fit.embed(counts))
    means, covs = (np.asarray(own, float).reshape(2000, *own.shape[2:])[::4] for own in (each.mean, each.cov))
    between = np.stack([np.cov(means[:, i].T, bias=True) for i in range(60)])
    points = post.embed(counts[list("fedcba")])
    assert_close((points.mean, points.cov), (means.mean(axis=0), covs.mean(axis=0) + between), 1e-3)


@pytest.mark.optimized
def test_the_interval_of_a_gap_has_the_quantiles_of_a_count(post, counts):
    filled, x = post.impute(counts), counts.to_numpy()
    low, high = np.array(filled.interval(0.8))
    assert_array_equal([low[x == x], high[x == x]], [x[x == x]] * 2)
    assert_array_equal([low % 1, high % 1, low < 0], 0)
    assert list(filled.columns) == list("abcdef")

    # By importance sampling from the prior, for each gap in the first ten rows.
    rng = np.random.default_rng(1)
    means, loadings = (
        np.asarray(own).reshape(2000, *own.shape[2:])[::4] for own in (post.draws.mean, post.draws.loadings)
    )
    rates = np.exp(means[:, None] + rng.normal(size=(500, 500, 2)) @ loadings.mT)
    for i, j in np.argwhere(np.isnan(x[:10])):
        weights = np.exp(np.nansum(stats.poisson.logpmf(x[i], rates), axis=2))
        weights /= 500 * weights.sum(axis=1, keepdims=True)
        assert_allclose(filled.mean[i, j], np.sum(weights * rates[..., j]), rtol=0.03)
        for end, level in [(low[i, j], 0.1), (high[i, j], 0.9)]:
            below, through = (np.sum(weights * stats.poisson.cdf(own, rates[..., j])) for own in (end - 1, end))
            assert below - 0.04 < level < through + 0.04


@pytest.mark.optimized
def test_it_has_a_summary_a_file_a_plot_and_arviz(post, counts, tmp_path):
    assert "loadings[c, 1]" in post.summary()
    probdr.save(tmp_path / "post", post)
    assert_identical(probdr.load(tmp_path / "post", models=[CountFactors]), post)
    assert [label.get_text() for label in probdr.plot.loadings(post).get_yticklabels()] == list("abcdef")
    data = post.to_arviz()
    assert data.posterior["loadings"].dims == ("chain", "draw", "column", "component")
    draw = post.reference._with({name: own[1, 7] for name, own in post.draws._parameters.items()})
    assert_close(data.log_likelihood["x"][1, 7].values, draw.log_prob(counts), 1e-5)


@pytest.mark.optimized
def test_svi_and_the_bootstrap_agree_roughly_with_nuts(post, counts):
    for other in (probdr.svi(post.model, counts, key=0), probdr.bootstrap(post.model, counts, key=0, n_draws=100)):
        spread = post.draws.mean.std(axis=(0, 1))
        assert np.all(np.abs(other.draws.mean.mean(axis=(0, 1)) - post.draws.mean.mean(axis=(0, 1))) < spread)
        assert_allclose(other.draws.mean.std(axis=(0, 1)), spread, rtol=0.3)


@pytest.mark.optimized
def test_numpyros_draws_of_generative_come_back_aligned(post, counts):
    turns = stats.ortho_group.rvs(2, size=2000, random_state=0).reshape(4, 500, 2, 2)
    samples = {"mean": post.draws.mean, "loadings": np.asarray(post.draws.loadings) @ turns}
    assert_close(
        Posterior.from_samples(post.model, samples, reference=post.reference).draws.loadings, post.draws.loadings, 1e-4
    )
    assert Posterior.from_samples(post.model, samples).info.r_hat < 1.05
    with pytest.raises(ValueError, match="group_by_chain"):
        Posterior.from_samples(post.model, {name: own[0] for name, own in samples.items()})


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_select_finds_the_rank_and_regions_cover(counts, rng):
    x = planted_counts(rng, n=150, d=10)[0]
    with pytest.warns(probdr.DataWarning, match="largest candidate"):
        assert probdr.select(CountFactors(1), x, n_components=[1, 2], key=0).best == 2
    result = probdr.calibrate(CountFactors(2, mean_scale=1.0), shape=(60, 6), key=0, missing=0.1, n_datasets=12)
    assert abs(result.coverage - 0.9) < 3 * result.standard_error < 0.1
    assert abs(result.new_coverage - 0.9) < 3 * result.new_standard_error < 0.1


@pytest.fixture
def larger(rng):
    """Rows, their PPCA fit, and draws near it with the slopes of a larger model."""
    x = pd.DataFrame(punch(rng, planted(rng)), columns=list("abcdef"))
    fit = probdr.PPCA(2).fit(x)
    samples = {name: np.asarray(getattr(fit, name)) for name in ("mean", "loadings", "noise_variance")}
    samples |= {"slopes": np.array([1.0, -2.0])}
    return x, fit, {name: own * (1 + 0.01 * rng.normal(size=(2, 200, *own.shape))) for name, own in samples.items()}


@pytest.mark.parametrize(
    "symmetry", [Identity(), Signs("loadings"), SignedPermutation("loadings"), Rotation("loadings")], ids=repr
)
def test_a_chosen_symmetry_moves_the_draws_by_its_members_alone(larger, symmetry, tmp_path):
    _, fit, samples = larger
    turn = {"Identity": np.eye(2), "Signs": np.diag([1, -1])}.get(type(symmetry).__name__, np.array([[0, -1], [1, 0]]))
    turned = samples | {name: samples[name] @ turn for name in ("loadings", "slopes")}
    post = Posterior.from_samples(fit.model, turned, reference=fit, symmetry=symmetry)
    probdr.save(tmp_path / "post", post)
    slopes = probdr.load(tmp_path / "post").align(turned, coefficients=["slopes"])["slopes"]
    assert_close(
        (post.draws.loadings, slopes),
        (samples["loadings"], samples["slopes"]),
        0.02 if isinstance(symmetry, Rotation) else 1e-6,
    )


def test_identity_keeps_a_frame_that_the_model_would_undo(larger):
    _, fit, samples = larger
    turned = samples | {"loadings": samples["loadings"][..., ::-1]}
    kept = Posterior.from_samples(fit.model, turned, symmetry=Identity())
    assert_close(
        (kept.draws.loadings, kept.reference.loadings), (turned["loadings"], turned["loadings"].mean(axis=(0, 1))), 1e-5
    )
    for symmetry, message in [
        (Signs("weights"), "which samples lacks"),
        (Signs("slopes"), "the model's own"),
        (Signs("mean"), "last axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            Posterior.from_samples(fit.model, samples, symmetry=symmetry)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_two_views_keep_their_correlations_and_move_together(rng):
    x, y = two_views(rng)
    fit = probdr.PCCA(2).fit(pd.DataFrame(x), pd.DataFrame(y, columns=list("uvw")))
    samples = {
        name: np.tile(own, (1, 4) + (1,) * own.ndim) for name, own in fit._parameters.items() if name != "correlations"
    }
    post = Posterior.from_samples(fit.model, samples, reference=fit, symmetry=Identity())
    assert_close(post.draws.correlations[0, 0], fit.correlations, 1e-4)
    scores = post.to_arviz(x, pd.DataFrame(y[:, ::-1], columns=list("wvu"))).log_likelihood["x"]
    assert_close(scores[0, 0].values, fit.log_prob(x, y), 1e-5)
    with pytest.raises(ValueError, match="must name 'loadings_y' too"):
        Posterior.from_samples(fit.model, samples, symmetry=Rotation("loadings"))


def test_arviz_takes_a_larger_models_sites_and_its_data(larger):
    x, fit, samples = larger
    post = Posterior.from_samples(fit.model, samples, reference=fit)
    aligned = post.align(samples, coefficients=["slopes"])
    data = post.to_arviz(x[list("fedcba")], sites=aligned)
    assert data.posterior["slopes"].dims == ("chain", "draw", "component")
    assert_array_equal(data.posterior["slopes"], aligned["slopes"])
    draw = fit.replace(**{name: samples[name][1, 5] for name in ("mean", "loadings", "noise_variance")})
    assert_close(data.log_likelihood["x"][1, 5].values, draw.log_prob(x), 1e-5)
    assert not hasattr(post.to_arviz(), "log_likelihood")
    for sites, message in [
        ({"mean": samples["mean"]}, "name of one of"),
        ({"slopes": samples["slopes"][0]}, "leading axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            post.to_arviz(sites=sites)


@pytest.mark.optimized
def test_joint_draws_of_your_own_model_agree_with_its_regions_and_stay_counts(post, counts):
    points, z = post.embed(counts), np.asarray(post.sample_coordinates(0, 1000, counts))
    assert np.abs((z.mean(axis=0) - points.mean) / points.std).max() < 0.15
    assert np.abs(z.std(axis=0) / points.std - 1).mean() < 0.04
    (whole,) = post.sample_imputations(0, 1, counts.astype("Int16"))
    assert (whole.dtypes == "Int16").all()
    assert whole.notna().all(axis=None)
    assert probdr.criticize(post, counts, key=0).passed
