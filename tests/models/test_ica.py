import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.decomposition import FastICA
from support import assert_close, parameters

import probdr
from probdr import ICA
from probdr.metrics import amari_distance

CONTRASTS = ["mutual_information", "negentropy", "kurtosis"]
each_contrast = pytest.mark.parametrize("contrast", CONTRASTS)


def four_sources(rng, n=5000):
    """Two Laplace and two uniform, of unit variance."""
    return np.c_[rng.laplace(size=(n, 2)) / 2**0.5, rng.uniform(-(3**0.5), 3**0.5, (n, 2))]


def mixtures(rng, count, n_outliers=0):
    for _ in range(count):
        sources, mixing, strays = four_sources(rng), rng.normal(size=(4, 4)), rng.normal(size=(n_outliers, 4))
        sources[:n_outliers] = 10 * strays / np.linalg.norm(strays, axis=1, keepdims=True)
        yield sources @ mixing.T, mixing


@pytest.fixture
def x(rng):
    return next(mixtures(rng, 1))[0] + 5


def by_picard(x):
    from picard import picard

    whitening, unmixing, _ = picard(x.T, ortho=False, extended=True, random_state=0)
    return unmixing @ whitening / np.std(x @ (unmixing @ whitening).T, axis=0)[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("contrast", "peer", "ratio"),
    [
        ("mutual_information", by_picard, 1.1),
        ("negentropy", lambda x: FastICA(fun="logcosh", random_state=0).fit(x).components_, 1.1),
        ("kurtosis", lambda x: FastICA(fun="cube", random_state=0).fit(x).components_, 1.25),
    ],
)
def test_planted_sources_come_back_as_well_as_by_a_peer(rng, contrast, peer, ratio):
    distances = [
        [amari_distance(unmixing, mixing) for unmixing in (ICA(4, contrast=contrast).fit(x).components, peer(x))]
        for x, mixing in mixtures(rng, 48)
    ]
    ours, theirs = np.median(distances, axis=0)
    assert ours < ratio * theirs
    assert np.max(distances, axis=0)[0] < 0.05


@each_contrast
def test_a_few_outliers_upset_kurtosis_alone(rng, contrast):
    fits = ((ICA(4, contrast=contrast).fit(x), mixing) for x, mixing in mixtures(rng, 24, n_outliers=5))
    distance = np.median([amari_distance(fit.components, mixing) for fit, mixing in fits])
    assert distance > 0.08 if contrast == "kurtosis" else distance < 0.03


@each_contrast
def test_the_fit_is_a_stationary_point_of_the_public_loss(x, contrast):
    fit, loss = ICA(4, contrast=contrast).fit(x), getattr(probdr.losses, contrast)
    z = fit.transform(x)
    value, slope = jax.value_and_grad(lambda mixing: loss(z @ mixing))(np.eye(4, dtype="f4"))
    assert abs(value - fit.info.objective) < 1e-5
    assert np.abs(slope).max() < 1e-4


@pytest.mark.slow
@each_contrast
def test_optax_reaches_the_same_optimum(x, contrast):
    optimizer = optax.lbfgs() if contrast == "negentropy" else optax.adam(optax.exponential_decay(0.05, 100, 0.5))
    fit = ICA(4, contrast=contrast, tol=1e-6).fit(x, optimizer=optimizer)
    assert_close(parameters(fit), parameters(ICA(4, contrast=contrast).fit(x)), 2e-3)


def test_the_fields_keep_their_conventions(x):
    fit = ICA(4).fit(x)
    z, standardized = np.asarray(fit.transform(x)), np.asarray(fit.loadings) / x.std(axis=0)[:, None]
    assert_close(z.std(axis=0), np.ones(4), 1e-5)
    assert_close(fit.inverse_transform(z), x, 1e-5)
    assert_close(fit.explained_variance_ratio, np.sort(np.mean(standardized**2, axis=0))[::-1], 1e-5)
    assert np.array_equal(standardized.argmax(axis=0), np.abs(standardized).argmax(axis=0))


def test_units_and_the_order_of_rows_do_not_matter(x):
    other = x * [1e3, 1, 1e-5, 1]
    assert_close(ICA(4).fit(other[::-1]).transform(other), ICA(4).fit(x).transform(x), 1e-3)


def test_a_weight_is_a_repeat(x, rng):
    counts = rng.multinomial(5000, np.full(5000, 1 / 5000))
    assert_close(parameters(ICA(4).fit(x, weights=counts)), parameters(ICA(4).fit(x.repeat(counts, axis=0))), 1e-3)


def test_a_fit_goes_on_from_an_earlier_one_whose_columns_are_matched(x):
    table = pd.DataFrame(x, columns=list("abcd"))
    fit = ICA(4).fit(table)
    again = ICA(4).fit(table[list("cadb")], init=fit)
    assert again.info.n_iter == 1 < fit.info.n_iter
    assert_close(again.transform(table), fit.transform(table), 1e-4)
    with pytest.raises(ValueError, match=r"init must have components of shape \(3, 4\)"):
        ICA(3).fit(x, init=fit)


def test_a_symmetric_mixture_of_a_grid_is_no_saddle():
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 40)] * 2), axis=-1).reshape(-1, 2)
    mixing = np.array([[1, 0.5], [0.5, 1]])
    assert amari_distance(ICA(2).fit(grid @ mixing.T).components, mixing) < 1e-4


def test_the_likelihood_avoids_its_poor_optima(rng):
    for _ in range(20):
        sources = np.c_[rng.choice([-1, 1], (5000, 2)), rng.normal(size=(5000, 2)) * (rng.random((5000, 2)) < 0.02)]
        mixing = rng.normal(size=(4, 4))
        assert amari_distance(ICA(4).fit(sources / sources.std(axis=0) @ mixing.T).components, mixing) < 0.03


@pytest.mark.slow
def test_rank_deficient_signals(rng):
    x = rng.laplace(size=(2000, 4)) @ rng.normal(size=(4, 4))
    x -= x.mean(axis=1, keepdims=True)
    for shifted in (x, x + 1e4):
        with pytest.raises(ValueError, match="x has rank 3"):
            ICA(4).fit(shifted)
    fit = ICA(3).fit(x)
    assert_close(fit.inverse_transform(fit.transform(x)), x, 1e-5)


@pytest.mark.slow
def test_the_rank_is_exact_however_much_of_it_is_lacking(rng):
    for _ in range(20):
        repeated = rng.random((5, 12))[np.arange(200) % 5]
        graded = rng.laplace(size=(200, 6)) * np.logspace(0, -3.7, 6) @ np.linalg.qr(rng.normal(size=(12, 6)))[0].T
        for x, rank in ((repeated, 4), (graded, 6)):
            with pytest.raises(ValueError, match=f"x has rank {rank} "):
                ICA(12).fit(x)


def test_a_nearly_null_direction_is_white_too(rng):
    x = four_sources(rng) * [1, 1e-2, 1e-3, 1e-4] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    rounding = np.finfo("f4").eps * np.linalg.cond(x)  # What applying the exact whitening matrix would lose.
    assert_close(np.cov(ICA(4, contrast="negentropy").fit(x).transform(x).T, ddof=0), np.eye(4), 2 * rounding)


@each_contrast
def test_two_gaussian_sources_warn_and_one_does_not(rng, contrast):
    sources, mixing = four_sources(rng), rng.normal(size=(4, 4))
    sources[:, 0] = rng.normal(size=5000)
    assert amari_distance(ICA(4, contrast=contrast).fit(sources @ mixing.T).components, mixing) < 0.05
    sources[:, 2] = rng.normal(size=5000)
    with pytest.warns(probdr.DataWarning, match="look Gaussian"):
        ICA(4, contrast=contrast).fit(sources @ mixing.T)


def test_what_it_cannot_do_is_refused(x):
    with pytest.raises(TypeError, match="needs the rows themselves"):
        ICA(4).fit(probdr.Moments.from_data(x))
    with pytest.raises(ValueError, match="contrast must be one of"):
        ICA(4, contrast="logcosh")


@pytest.mark.optimized
def test_the_bootstrap_matches_sources_whose_order_and_sign_are_tied(rng):
    mixing = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
    post = probdr.infer(ICA(4), four_sources(rng, 1000) @ mixing, key=0, n_draws=100)
    errors = [np.abs(ICA(4).fit(four_sources(rng, 1000) @ mixing).loadings) - 1 for _ in range(40)]
    assert post.draws.loadings.std(axis=(0, 1)).mean() == pytest.approx(np.std(errors), 0.2)
    assert_close(post.map(lambda fit: fit.components @ fit.loadings)[0, 7], np.eye(4), 1e-5)


@pytest.mark.optimized
def test_the_bootstrap_covers_the_mixing_matrix(rng):
    inside = []
    for key in range(100):
        mixing = rng.normal(size=(4, 4))
        post = probdr.bootstrap(ICA(4), four_sources(rng, 1000) @ mixing.T, key=key, n_draws=200)
        truth = mixing @ np.round(post.reference.components @ mixing).T
        low, high = post.interval("loadings")
        inside.append((low <= truth) & (truth <= high))
    assert 0.85 <= np.mean(inside) < 0.94


@pytest.mark.slow
@each_contrast
def test_mixed_sounds_come_back(data_folder, rng, contrast):
    sounds = np.load(data_folder / "sound_sources.npz")["S"]
    x = sounds @ rng.normal(size=(3, 3))
    z = ICA(3, contrast=contrast).fit(x).transform(x)
    assert np.abs(np.corrcoef(sounds.T, z.T)[:3, 3:]).max(axis=1).min() > 0.99


@pytest.mark.slow
def test_a_start_from_a_sample_of_many_rows_leads_to_the_same_optimum(rng):
    """A lone spike is one source, which the sample all but surely misses."""
    sources = four_sources(rng, 100_001)
    spiked = np.c_[sources[:, 1:], np.arange(len(sources)) == 5]
    for own in (sources, spiked):
        mixing = rng.normal(size=(4, 4))
        assert amari_distance(ICA(4).fit(own / own.std(axis=0) @ mixing.T).components, mixing) < 0.005
