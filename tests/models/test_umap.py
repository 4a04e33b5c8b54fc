"""UMAP and its loss, against their formulas in NumPy and SciPy, and against umap-learn's scores."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn import decomposition, manifold, neighbors
from support import assert_close, assert_identical

import probdr
from probdr import UMAP, Distances, Neighbors, losses
from probdr.losses._umap import Curve


@pytest.fixture
def x(rng):
    """Three clusters."""
    return (rng.normal(size=(60, 6)) + 8 * np.eye(3, 6)[np.arange(60) % 3]).astype("f4")


def numpy_strengths(distances, size=15):
    """The (n, n) fuzzy graph of McInnes, Healy and Melville."""
    held = np.zeros_like(distances)
    for i, row in enumerate(distances + np.diag(np.full(len(distances), np.inf))):
        near = np.argsort(row)[: size - 1]
        gaps = row[near] - row[near[0]]
        width = optimize.brentq(lambda width, gaps=gaps: np.exp(-gaps / width).sum() - np.log2(size), 1e-9, 1e3)
        held[i, near] = np.exp(-gaps / width)
    return held + held.T - held * held.T


def scipy_curve(min_dist):
    grid = np.linspace(0, 3, 300)
    target = np.where(grid < min_dist, 1, np.exp(min_dist - grid))
    return optimize.curve_fit(lambda rho, a, b: 1 / (1 + a * rho ** (2 * b)), grid, target)[0]


def numpy_loss(z, strengths, min_dist=0.1):
    (a, b), n = scipy_curve(min_dist), len(z)
    q = 1 / (1 + a * (squareform(pdist(z, "sqeuclidean")) + 1e-3) ** b)
    pushes = np.sum((1 - np.eye(n)) * np.log1p(-q), axis=1)
    return np.mean(-np.sum(strengths * np.log(q), axis=1) - 5 * strengths.sum(axis=1) / (2 * n) * pushes)


def test_the_curve_is_scipys():
    gaps = np.array([0, 0.1, 0.5, 1])
    curves = jax.jit(jax.vmap(Curve.of))(gaps)
    assert_close(np.c_[np.exp(curves.log_a), curves.b], np.stack(list(map(scipy_curve, gaps))), 1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_loss_follows_its_formula(x, rng, metric):
    z, distances = rng.normal(size=(60, 2)), cdist(x, x, metric) * (1 - np.eye(60))
    expected = numpy_loss(z, numpy_strengths(distances), 0.3)
    for points, own in [(x, metric), (Neighbors(x, 20, metric=metric), metric), (Distances(distances), "euclidean")]:
        assert_close(losses.umap(z, losses.memberships(points, metric=own), min_dist=0.3), expected, 1e-4)


def test_the_sampled_loss_and_its_gradient_have_no_bias(x, rng):
    z, graph = rng.normal(size=(60, 2)).astype("f4"), losses.memberships(x)
    measure = jax.jit(jax.value_and_grad(lambda z, key: losses.umap(z, graph, key=key)))
    draws = jax.vmap(measure, (None, 0))(z, np.arange(4000))
    for own, exact in zip(map(np.asarray, draws), measure(z, None), strict=True):
        assert np.all(np.abs(own.mean(axis=0) - exact) < 4.5 * own.std(axis=0) / 4000**0.5)


def test_the_fit_is_near_a_minimum_of_the_loss_and_keeps_the_clusters(x):
    fit, strengths = UMAP(2).fit(x, key=0), numpy_strengths(cdist(x, x))
    z = np.asarray(fit.coordinates, float)
    polished = optimize.minimize(
        lambda own: numpy_loss(own.reshape(60, 2), strengths), z.ravel(), method="L-BFGS-B", options={"maxiter": 10}
    )
    assert numpy_loss(z, strengths) < 1.05 * polished.fun
    assert_close(fit.info.objective, numpy_loss(z, strengths), 0.15)
    assert np.all(neighbors.NearestNeighbors(n_neighbors=10).fit(z).kneighbors()[1] % 3 == np.arange(60)[:, None] % 3)


def test_a_key_gives_one_result_from_rows_or_their_neighbours(x):
    z = UMAP(2).fit(x, key=0).coordinates
    assert_identical(UMAP(2).fit(Neighbors(x, 20), key=0).coordinates, z)
    assert_identical(UMAP(2).fit(x * 2.0**40, key=0).coordinates, z)
    assert not np.allclose(UMAP(2).fit(x, key=1).coordinates, z)


def test_equal_rows_land_on_one_point_which_transform_gives_too(x):
    x[:32], x[50] = x[0], x[40]
    fit = UMAP(2).fit(x, key=0)
    z = np.asarray(fit.coordinates)
    assert len(np.unique(z, axis=0)) == 28
    assert_close(fit.transform(x), z, 0)


def test_named_rows_in_another_order_are_matched_to_init_and_warn_in_the_loss(x):
    table = pd.DataFrame(x, index=[f"row {i}" for i in range(60)])
    fit = UMAP(2).fit(table, key=0)
    by_hand = UMAP(2).fit(x[::-1], key=0, init=fit.replace(coordinates=fit.coordinates[::-1]))
    assert_identical(UMAP(2).fit(table[::-1], key=0, init=fit).coordinates, by_hand.coordinates)
    with pytest.raises(probdr.DataWarning, match="same index labels in different orders"):
        losses.umap(fit.to_frame("coordinates")[::-1], losses.memberships(table))


def test_a_table_that_is_one_neighbourhood_does_not_collapse(x):
    assert pdist(UMAP(2).fit(x[:15], key=0).coordinates).min() > 0.05


def test_a_new_row_joins_its_cluster_by_either_metric_or_by_distances(x, rng):
    new = x + rng.normal(size=x.shape).astype("f4")
    cases = [(UMAP(2), x, new), (UMAP(2, metric="cosine"), x, 100 * new)]
    for model, old, placed in [*cases, (UMAP(2), Distances(pdist(x)), Distances(cdist(new, x)))]:
        fit = model.fit(old, key=0)
        assert np.all(cdist(fit.transform(placed), fit.coordinates).argmin(axis=1) % 3 == np.arange(60) % 3)


@pytest.mark.slow
def test_vmap_sweeps_keys_and_min_dist_given_neighbours(x):
    near, gaps = Neighbors(x, 14), np.array([0, 0, 0.5, 1])
    fits = jax.jit(jax.vmap(lambda key, gap: UMAP(2, min_dist=gap).fit(near, key=key)))(np.arange(4), gaps).check()
    spacings = [neighbors.NearestNeighbors(n_neighbors=1).fit(z).kneighbors()[0].mean() for z in fits.coordinates]
    assert max(spacings[:2]) < spacings[2] < spacings[3]
    assert not np.allclose(*fits.coordinates[:2])
    assert_close(fits.info.objective[2], UMAP(2, min_dist=0.5).fit(x, key=2).info.objective, 0.1)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda gap: UMAP(2, min_dist=gap).fit(near, key=0).info.objective)(0.1)


@pytest.mark.slow
def test_the_bootstrap_keeps_each_row_in_its_cluster(x):
    post = probdr.bootstrap(UMAP(2), Neighbors(x, 14), key=0, n_draws=6)
    for z in post.draws.coordinates[0]:
        assert np.all(
            neighbors.NearestNeighbors(n_neighbors=3).fit(z).kneighbors()[1] % 3 == np.arange(60)[:, None] % 3
        )
    assert_close(post.embed(x).mean, post.embed().mean, 1e-5)


@pytest.mark.optimized
def test_the_map_of_digits_scores_as_umap_learns_does(data_folder):
    """umap-learn 0.6.1 has a trustworthiness of 0.973 and an accuracy of 0.943, as the benchmark measures again."""
    digits = np.load(data_folder / "mnist5k.npz")
    x, y = decomposition.PCA(50, random_state=0).fit_transform(digits["X"].astype("f4")), digits["y"]
    z = np.asarray(UMAP(2).fit(x, key=0).coordinates)
    assert manifold.trustworthiness(x, z, n_neighbors=10) > 0.973 - 0.005
    assert np.mean(neighbors.KNeighborsClassifier(10).fit(z, y).predict(None) == y) > 0.943 - 0.01


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: UMAP(2).fit(x), TypeError, "key"),
        (lambda x: UMAP(2, n_neighbors=1), ValueError, "at least 2"),
        (lambda x: UMAP(2, min_dist=1.5), ValueError, "between 0 and 1"),
        (lambda x: UMAP(2, n_neighbors=61).fit(x, key=0), ValueError, "n_neighbors is 61.* at most 60"),
        (lambda x: UMAP(2).fit(Neighbors(x, 13), key=0), ValueError, "needs 14 neighbours"),
        (lambda x: UMAP(2).fit(Neighbors(x, 14, metric="cosine"), key=0), ValueError, "Give both the same"),
        (lambda x: UMAP(2, metric="cosine").fit(Distances(pdist(x)), key=0), TypeError, "already measured"),
        (lambda x: losses.umap(x[:, :2], Neighbors(x, 14)), TypeError, r"losses\.memberships"),
        (lambda x: losses.umap(x[:9, :2], losses.memberships(x)), ValueError, "each of the 60 points"),
    ],
)
def test_bad_input_is_refused(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)
