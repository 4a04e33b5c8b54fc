"""Each model and each of its engines at k = 16, on a hundred columns, with XLA's default flags.

The other tests are tiny and compile differently, which once hid a deadlock. Chains are short, as this asks only that
each run ends with sound results.
"""

import jax
import numpy as np
import pytest
from own_models import CountFactors, planted_counts
from scipy.linalg import subspace_angles
from support import BUILT_IN_MODELS, planted_ratings, planted_topics, punch

import probdr

pytestmark = [
    pytest.mark.real_size,
    pytest.mark.timeout(400),
    pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning", "ignore::probdr.DataWarning"),
]

K = 16
MODELS = [*BUILT_IN_MODELS, CountFactors]
OF_COUNTS = probdr.GeneralizedFactorAnalysis, CountFactors
MAPS = probdr.ClassicalMDS, probdr.MDS, probdr.Isomap, probdr.LLE, probdr.MVU, probdr.TSNE
MAPS += probdr.UMAP, probdr.KernelPCA
LABELLED = probdr.FisherDiscriminant, probdr.PullPush, probdr.MMC, probdr.NCA, probdr.LMNN
SHORT = {
    "gibbs": {"n_warmup": 10, "n_draws": 10},
    "nuts": {"n_warmup": 2, "n_draws": 2, "n_chains": 2},
    "svi": {"n_steps": 10, "n_draws": 20},
    "laplace": {"n_draws": 20},
    "bootstrap": {"n_draws": 3},
}


@pytest.fixture(autouse=True)
def as_a_user():
    with jax.numpy_rank_promotion("allow"):
        yield


def data_for(cls, rng):
    """The training data, and the (d, k) loadings that made its first table, if any did."""
    if cls is probdr.LatentDirichletAllocation:
        return [planted_topics(rng, 300, 200, K)[0]], None
    if cls is probdr.MatrixFactorization:
        return [planted_ratings(rng, 300, 100, K)[0]], None
    if cls in OF_COUNTS:
        counts, _, _, loadings = planted_counts(rng, 400, 100, K, width=0.3)
        return [counts], loadings
    n, loadings = 60 if cls is probdr.MDS else 300 if cls in MAPS else 1000, rng.normal(size=(100, K))
    z, labels = rng.laplace(size=(n, K)), np.arange(n) % (K + 1)
    z += 4 * np.eye(K + 1, K)[labels] * (cls in LABELLED)
    x = z @ loadings.T + 0.5 * rng.normal(size=(n, 100))
    if cls in (probdr.CCA, probdr.PCCA):
        return [x[:, :50], x[:, 50:]], loadings[:50]
    return [x, labels] if cls in LABELLED else [punch(rng, x, 0.05) if cls is probdr.FactorAnalysis else x], loadings


def settings(cls):
    if cls is probdr.GPLVM:
        return cls(K, max_iter=200)
    if cls is probdr.GeneralizedFactorAnalysis:
        return cls(K, likelihood="poisson")
    return cls(K, n_neighbors=2 * K) if cls is probdr.LLE else cls(K, max_iter=200) if cls is probdr.MVU else cls(K)


@pytest.mark.parametrize("model", MODELS)
def test_a_fit_ends_and_finds_what_was_planted(rng, model):
    data, truth = data_for(model, rng)
    fit = settings(model).fit(*data, key=0)
    z = np.asarray(fit.transform(data[0]))
    assert z.shape == (len(data[0]), K)
    assert np.isfinite(z).all()
    assert (np.ptp(z, axis=0) > 0).sum() > 1
    if hasattr(fit, "loadings"):
        loadings = np.vstack(jax.tree.leaves(fit.loadings))
        assert np.degrees(subspace_angles(loadings, truth).max()) < (25 if model in OF_COUNTS else 10)


ENGINES = [
    pytest.param(cls, engine, marks=[pytest.mark.exhaustive] * (place > 0 and cls is not probdr.PPCA))
    for cls in MODELS
    for place, engine in enumerate(cls(K)._capabilities.engines)
]
"""CI runs each model's default engine, and all of PPCA's."""


@pytest.mark.parametrize(("model", "engine"), ENGINES)
def test_an_engine_ends_with_draws_that_vary(rng, model, engine):
    data, _ = data_for(model, rng)
    chosen = CountFactors(K, max_iter=30) if (model, engine) == (CountFactors, "bootstrap") else settings(model)
    post = getattr(probdr, engine)(chosen, *data, key=0, **SHORT[engine])
    points = post.embed() if model in MAPS else post.embed(data[0][:50])
    assert np.isfinite(points.mean).all()
    assert np.isfinite(points.cov).all()
    assert any(np.ptp(np.asarray(values), axis=(0, 1)).any() for values in post.draws._parameters.values())


def test_the_default_posterior_of_32_components_ends_and_finds_the_noise(rng):
    x = rng.normal(size=(200, 32)) @ rng.normal(size=(32, 64)) + rng.normal(size=(200, 64))
    post = probdr.infer(probdr.PPCA(32), x, key=0)
    assert abs(post.draws.noise_variance.mean() - 1) < 0.1
    assert np.isfinite(post.embed(x).log_volume()).all()
