"""Bayesian MDS, against SciPy's densities, NumPyro's own sampler and simulated truth."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive, init_to_value
from numpyro.infer.util import log_density
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from support import assert_close, assert_same_distribution

import probdr
from probdr import Distances

N = 20
MODEL = probdr.MDS(2, prior_scale=1.0, noise_prior_scale=0.5)


def measured(rng, lengths, noise):
    return stats.truncnorm.rvs(-lengths / noise, np.inf, lengths, noise, random_state=rng)


@pytest.fixture
def z(rng):
    return rng.normal(size=(N, 2))


def test_the_generative_model_has_its_stated_density(rng, z):
    pairs, weights = measured(rng, pdist(z), 0.5), rng.uniform(0.5, 2, N * (N - 1) // 2)
    pairs[::5], deviations = np.nan, 0.4 / np.sqrt(weights)
    found, _ = log_density(MODEL.generative, (Distances(pairs, weights),), {}, {"z": z, "noise_variance": 0.16})
    cells = stats.truncnorm.logpdf(pairs, -pdist(z) / deviations, np.inf, pdist(z), deviations)
    noise = stats.halfnorm.logpdf(0.4, scale=0.5) - np.log(2 * 0.4)
    assert_close(found, np.nansum(cells) + stats.norm.logpdf(z).sum() + noise, 1e-5)


def test_it_simulates_what_distances_takes():
    sites = handlers.seed(probdr.MDS(2, noise_prior_scale=1e-3).generative, 0)(shape=(N,))
    assert_close(Distances(sites["x"]).values, cdist(sites["z"], sites["coordinates"]), 0.01)
    assert Predictive(MODEL.generative, num_samples=3)(jax.random.key(0), shape=(N,))["x"].min() > 0


@pytest.mark.slow
def test_laplace_gives_the_errors_of_least_squares_and_of_one_new_point(rng, z):
    post = probdr.laplace(MODEL, Distances(measured(rng, pdist(z), 0.01)), key=0, n_draws=4000)
    found, variance = np.asarray(post.reference.coordinates, float), np.mean(post.draws.noise_variance)
    jacobian = np.array([(pdist(found + 1e-6 * e.reshape(N, 2)) - pdist(found)) / 1e-6 for e in np.eye(2 * N)])
    expected = np.sqrt(variance * np.diag(np.linalg.pinv(jacobian @ jacobian.T, 1e-6))).reshape(N, 2)
    assert_close(post.embed().std, expected, 0.05)
    assert_close(variance, post.reference.noise_variance * 190 / (190 - 37), 0.03)

    new = measured(rng, cdist([[0.3, -0.2]], z), 0.01)
    point = post.embed(Distances(new.reshape(1, N)))
    directions = (point.mean - found) / cdist(found, point.mean)
    alone = np.diag(variance * np.linalg.inv(directions.T @ directions))
    assert np.all((alone < np.diag(point.cov[0])) & (np.diag(point.cov[0]) < 1.3 * alone))


@pytest.mark.slow
def test_too_few_components_warn(rng, z):
    table = Distances(measured(rng, pdist(np.c_[z, 0.5 * rng.normal(size=N)]), 0.1))
    with pytest.warns(probdr.DataWarning, match="n_components=2 is too small"):
        probdr.laplace(MODEL, table, key=0, n_draws=4000)


def test_exact_distances_give_regions_the_size_of_rounding(z):
    points = probdr.laplace(MODEL, Distances(pdist(z)), key=0, n_draws=4000).embed()
    assert 0 < points.std.min() < points.std.max() < 1e-3
    assert probdr.metrics.procrustes_error(points.mean, z) < 1e-4


def test_an_axis_that_exact_distances_do_not_use_has_a_small_region(z):
    """A step t off the line lengthens a pair by about t², so t is about the root of the rounding."""
    points = probdr.laplace(MODEL, Distances(pdist(z[:, :1])), key=0, n_draws=4000).embed()
    assert 1e-3 < points.std[:, 1].mean() < 2e-2


def test_what_has_no_posterior_says_why(z):
    with pytest.raises(ValueError, match='only kind="metric"'):
        probdr.infer(probdr.MDS(2, kind="sammon"), z, key=0)
    with pytest.raises(ValueError, match='only kind="metric"'):
        probdr.MDS(2, kind="ordinal").generative(z)
    with pytest.raises(ValueError, match="It has: nuts, laplace, svi"):
        probdr.bootstrap(MODEL, z, key=0)
    with pytest.raises(ValueError, match="PPCA has no laplace engine"):
        probdr.laplace(probdr.PPCA(1), z, key=0)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "k",
    [
        pytest.param(2, marks=pytest.mark.exhaustive),
        pytest.param(3, marks=pytest.mark.filterwarnings("ignore:.*transitions diverged")),
    ],
)
def test_nuts_agrees_with_numpyros_own_where_the_slices_jacobian_matters(rng, k):
    """With k = 3, two axes are weak enough that paths reach the slice's edge. Those diverge, and must leave no bias."""
    model, table = MODEL.replace(n_components=k), Distances(measured(rng, pdist(rng.normal(size=(8, k))), 0.5))
    ours = probdr.nuts(model, table, key=0, n_draws=5000, target_accept_prob=0.95)
    start = init_to_value(values={"z": ours.reference.coordinates, "noise_variance": 0.25})
    sampler = NUTS(model.generative, init_strategy=start, target_accept_prob=0.95)
    mcmc = MCMC(sampler, num_warmup=500, num_samples=5000, num_chains=4, chain_method="vectorized", progress_bar=False)
    mcmc.run(jax.random.key(0), table)
    theirs = probdr.Posterior.from_samples(model, mcmc.get_samples(group_by_chain=True), reference=ours.reference)

    def features(post):
        z = np.asarray(post.draws.coordinates)
        return np.dstack([z.reshape(4, 5000, -1), np.sum(z**2, axis=(2, 3)), post.draws.noise_variance])

    assert_same_distribution(features(ours), features(theirs))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("engine", "noise"),
    [
        (probdr.infer, 0.4),
        *(pytest.param(own, 0.05, marks=pytest.mark.exhaustive) for own in (probdr.infer, probdr.svi)),
    ],
)
def test_regions_cover_the_truth(rng, engine, noise):
    sites = {"z": rng.normal(size=(40, N, 2)), "noise_variance": np.full(40, noise**2)}
    options = {"n_draws": 1000, "n_chains": 2} if engine is probdr.infer else {}
    result = probdr.calibrate(
        probdr.MDS(2),
        shape=(N,),
        key=0,
        engine=lambda model, x, key: engine(model, x, key=key, **options),
        truth=MODEL._from_sites(sites),
        n_datasets=40,
        missing=0.1,
    )
    assert abs(result.coverage - 0.9) < 3 * result.standard_error < 0.05
    assert abs(result.new_coverage - 0.9) < 3 * result.new_standard_error < 0.05
    assert result.volume < 3 * noise**2
