"""KernelPCA, against scikit-learn's, PCA, and the Nyström features of its own landmarks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn import decomposition, kernel_approximation
from support import assert_close, planted

import probdr
from probdr import Distances, KernelPCA
from probdr._linalg.distances import median_distance_of
from probdr.metrics import procrustes_error


@pytest.fixture
def tables(rng):
    """Training rows and new ones."""
    return np.split(planted(rng, n=120).astype("f4"), 2)


def cubic(a, b):
    return (a @ b / 20 + 1) ** 3


def assert_same_map(fit, theirs, x, new, tolerance=1e-3):
    """Of the training rows, by both routes, and of new ones, up to the signs of the components."""
    ours = np.r_[fit.coordinates, fit.transform(x), fit.transform(new)]
    expected = theirs.transform(np.r_[x, x, new].astype(float))
    assert_close(ours * np.sign(np.sum(ours * expected, axis=0)), expected, tolerance)


@pytest.mark.parametrize(
    ("settings", "equivalent"),
    [
        ({"length_scale": 2.0}, {"kernel": "rbf", "gamma": 1 / 8}),
        ({"length_scale": 2e4}, {"kernel": "rbf", "gamma": 1 / 8e8}),
        ({"kernel": cubic}, {"kernel": "poly", "gamma": 1 / 20}),
    ],
    ids=["rbf", "nearly-linear", "function"],
)
def test_it_gives_scikit_learns_map(tables, settings, equivalent):
    fit, theirs = KernelPCA(2, **settings).fit(tables[0]), decomposition.KernelPCA(2, **equivalent)
    assert_same_map(fit, theirs.fit(tables[0].astype(float)), *tables)
    assert_close(fit.eigenvalues, theirs.eigenvalues_, 1e-4)


@pytest.mark.parametrize("n_landmarks", [None, 20])
def test_the_linear_kernel_gives_pca(tables, n_landmarks):
    fit = KernelPCA(2, kernel="linear", n_landmarks=n_landmarks).fit(tables[0])
    assert_same_map(fit, decomposition.PCA(2).fit(tables[0]), *tables, 1e-4)
    assert fit.length_scale is None


@pytest.mark.slow
def test_ten_components_of_real_digits_are_scikit_learns(real_table):
    x, new = np.split(real_table("mnist5k")[::4].astype("f4"), [1000])
    fit = KernelPCA(10).fit(x)
    assert_close(fit.length_scale, np.median(pdist(x)), 1e-5)
    theirs = decomposition.KernelPCA(10, kernel="rbf", gamma=0.5 / np.median(pdist(x)) ** 2).fit(x.astype(float))
    assert_same_map(fit, theirs, x, new)


@pytest.mark.parametrize(
    ("line", "expected"),
    [([0, 1, 3, 7], 3.5), ([0, 1, 3], 2), ([0, 1, 2, 3], 1.5), ([0, 0, 0, 0, 0, 0, 0, 2, 5], 2), ([4, 4], 1)],
)
def test_the_median_is_exact_and_never_zero(line, expected, double):
    assert jax.jit(median_distance_of)(squareform(pdist(np.c_[line])) ** 2) == pytest.approx(expected)


def test_distances_an_offset_or_a_unit_change_nothing(tables):
    x, new = (np.round(64 * own) / 64 for own in tables)  # Exact in float32, with the offset.
    fit = KernelPCA(2).fit(x)
    assert_close(fit.length_scale, np.median(pdist(x)), 1e-5)
    changed = [(x + 1e4, new + 1e4), (x * 1e-15, new * 1e-15), (x * 1e15, new * 1e15)]
    for old, placed in [*changed, (Distances(pdist(x)), Distances(cdist(new, x)))]:
        assert_close(KernelPCA(2).fit(old).transform(placed), fit.transform(new), 1e-4)


@pytest.mark.filterwarnings("ignore:.*far from all of the others")
def test_a_far_cluster_blurs_neither_the_median_nor_the_kernel(tables):
    for own in tables:
        own[:8] += 1e4
    fit, median = KernelPCA(2).fit(tables[0]), np.median(pdist(tables[0]))
    assert_close(fit.length_scale, median, 1e-4)
    assert_same_map(
        fit, decomposition.KernelPCA(2, kernel="rbf", gamma=0.5 / median**2).fit(tables[0] + np.zeros(1)), *tables
    )


def test_landmarks_give_nystroms_map_whatever_the_order_of_the_rows(tables, rng):
    x, new = tables
    fit = KernelPCA(2, n_landmarks=20, length_scale=4.0).fit(x)
    features = kernel_approximation.Nystroem(gamma=1 / 32, n_components=20).fit(x[fit.landmarks].astype(float))
    theirs = decomposition.PCA(2).fit(features.transform(x))
    whole = KernelPCA(2, length_scale=4.0).fit(x)
    # scikit-learn's span has one more direction, as it is not centred.
    assert procrustes_error(fit.transform(new), theirs.transform(features.transform(new))) < 0.02
    assert procrustes_error(fit.transform(new), whole.transform(new)) < 0.05
    assert_close(fit.transform(x), fit.coordinates, 1e-4)
    assert_close(fit.model.fit(rng.permutation(x)).transform(new), fit.transform(new), 1e-4)
    by_distances = fit.model.fit(Distances(pdist(x)))
    assert_close(by_distances.transform(Distances(cdist(new, x))), fit.transform(new), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("n_landmarks", [None, 20])
def test_the_gradient_in_the_length_scale_is_that_of_differences(tables, n_landmarks):
    def score(scale):
        fit = KernelPCA(2, length_scale=scale, n_landmarks=n_landmarks).fit(tables[0])
        return jnp.sum(fit.transform(tables[1]) ** 3) + fit.eigenvalues[1]

    assert_close(jax.grad(score)(3.0), (score(3.05) - score(2.95)) / 0.1, 5e-3)


@pytest.mark.slow
def test_vmap_sweeps_length_scales_and_flags_a_bad_one(tables):
    fits = jax.vmap(lambda scale: KernelPCA(2, length_scale=scale).fit(tables[0]))(np.array([3.0, -1, 0.01]))
    assert fits.info.status.tolist() == [0, probdr.Status.INVALID_INPUT, probdr.Status.DEGENERATE]
    assert_close(fits.coordinates[0], KernelPCA(2, length_scale=3.0).fit(tables[0]).coordinates, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("n_landmarks", [None, 20])
def test_each_resample_is_the_fit_of_its_rows(tables, n_landmarks):
    (x, new), kept = tables, np.arange(48)
    fit = KernelPCA(2, kernel="linear", n_landmarks=n_landmarks).fit(x)
    draw = fit._with(fit.model._refit(fit.model._read(x), kept, np.arange(48, 60), fit, None)[1])
    assert_same_map(draw, decomposition.PCA(2).fit(x[kept]), x, new)
    post = probdr.bootstrap(KernelPCA(2, n_landmarks=n_landmarks), x, key=0, n_draws=20)
    first, second = post.embed().std.mean(axis=0) / post.reference.coordinates.std(axis=0)
    assert 0 < first < 0.1 < second  # The second eigenvalue is close to the third.
    assert_close(post.embed(x).std, post.embed().std, 1e-2)


def test_a_row_far_outside_the_map_warns(tables):
    with pytest.raises(probdr.DataWarning, match="outside the map in row 59"):
        KernelPCA(2).fit(tables[0]).transform(np.r_[tables[1][1:], 1000 * tables[1][:1]])


def test_a_length_scale_that_leaves_every_row_alone_warns(tables):
    with pytest.warns(probdr.DataWarning, match="length_scale is so short"):
        KernelPCA(2, length_scale=0.01).fit(tables[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: KernelPCA(2, kernel="poly"), ValueError, "'rbf', 'linear' or a function"),
        (lambda x: KernelPCA(2, kernel="linear", length_scale=1), ValueError, "Only the kernel 'rbf'"),
        (lambda x: KernelPCA(2, length_scale=0), ValueError, "positive"),
        (lambda x: KernelPCA(2, n_landmarks=2), ValueError, "at least 3"),
        (lambda x: KernelPCA(2, kernel=np.dot).fit(x), TypeError, r"jax\.numpy"),
        (lambda x: KernelPCA(2, kernel=jnp.multiply).fit(x), ValueError, "one number"),
        (lambda x: KernelPCA(2, kernel=cubic).fit(Distances(pdist(x))), TypeError, "needs rows"),
        (lambda x: KernelPCA(2, kernel=lambda a, b: jnp.log(a @ b)).fit(x), ValueError, "kernel is not finite"),
        (lambda x: KernelPCA(2, kernel=lambda a, b: -a @ b, n_landmarks=20).fit(x), ValueError, "semidefinite"),
        (lambda x: KernelPCA(2).fit(np.broadcast_to(x[:1], (50_000, 6))), ValueError, "Set n_landmarks"),
    ],
)
def test_bad_input_is_refused(tables, call, error, message):
    with pytest.raises(error, match=message):
        call(tables[0])
