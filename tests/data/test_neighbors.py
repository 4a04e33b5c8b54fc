"""`Neighbors` against scikit-learn's exact search, and the maps that take it."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from support import assert_close, assert_identical

import probdr
from probdr import Neighbors
from probdr._linalg import inverted_file

MAPS = [probdr.Isomap(2), probdr.LLE(2), probdr.MVU(2), probdr.TSNE(2, perplexity=4)]


@pytest.fixture
def x(rng):
    return (rng.normal(size=(60, 2)) @ rng.normal(size=(2, 10)) + 0.3 * rng.normal(size=(60, 10))).astype("f4")


def surface(rng, n, d=30, k=8):
    return np.tanh(rng.normal(size=(n, k)) @ rng.normal(size=(k, d)) / k**0.5) + 0.02 * rng.normal(size=(n, d))


def recall_of(near, rng):
    """The share of 300 rows' neighbours that are as near as the true last one, by differences in float64."""
    values, m, shares = np.asarray(near.values, float), near.indices.shape[1], []
    for i in rng.choice(len(values), 300, replace=False):
        squared = np.sum((values - values[i]) ** 2, axis=1)
        assert len({i, *near.indices[i]}) == m + 1
        assert_close(near.distances[i], squared[near.indices[i]] ** 0.5, 1e-5)
        shares.append(np.mean(squared[near.indices[i]] <= np.partition(squared, m)[m] * (1 + 1e-5)))
    return np.mean(shares)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(("d", "exact"), [(4, None), (10, None), (10, False)], ids=["tree", "products", "cells"])
def test_a_small_table_has_scikit_learns_neighbours(x, metric, d, exact):
    near = Neighbors(x[:, :d], 12, metric=metric, exact=exact)
    distances, indices = NearestNeighbors(n_neighbors=12, metric=metric).fit(x[:, :d].astype(float)).kneighbors()
    assert_identical(near.indices, indices.astype("i4"))
    assert_close(near.distances, distances, 1e-5)
    assert near.recall == 1


SPOILS = {
    "plain": lambda x: x,
    "offset": lambda x: x + 1e4,
    "tiny": lambda x: x * 1e-18,
    "huge": lambda x: x * 1e18,
    "repeated": lambda x: np.r_[np.tile(x[0], (4000, 1)), np.repeat(x[1:1001], 4, axis=0), x[8000:]],
    "uneven": lambda x: np.r_[1e-4 * x[:9000], 300 + x[9000:11_970], -50 * x[11_970:]],
    "specks": lambda x: np.r_[x[:6000], np.repeat(x[:100], 60, axis=0) + 1e-4 * x[6000:]],
}


@pytest.mark.filterwarnings("ignore:.*far from all of the others")
@pytest.mark.parametrize("spoil", SPOILS.values(), ids=SPOILS)
def test_the_approximate_search_has_its_recall_and_knows_it(rng, spoil):
    near = Neighbors(spoil(surface(rng, 12_000)), 15)
    recall = recall_of(near, rng)
    assert 0.95 < recall < 1
    assert abs(near.recall - recall) < 0.02


@pytest.mark.slow
def test_it_has_that_recall_on_shifted_digits(data_folder, rng):
    images = np.load(data_folder / "mnist5k.npz")["X"].reshape(-1, 28, 28)
    moved = np.concatenate([np.roll(images, (i, j), (1, 2)) for i in (-1, 0, 1) for j in (0, 1)])
    digits = PCA(50, random_state=0).fit_transform(moved.reshape(-1, 784).astype("f4"))
    assert recall_of(Neighbors(digits, 90), rng) > 0.95


def test_a_poor_recall_warns(rng, monkeypatch):
    monkeypatch.setattr(inverted_file, "_MOST_VISITS", 5)  # As scarce as the visits are in a table of millions.
    with pytest.warns(probdr.DataWarning, match=r"found only \d\d% of the true neighbours.*exact=True"):
        near = Neighbors(rng.normal(size=(4000, 60)), 10, exact=False)
    assert abs(near.recall - recall_of(near, rng)) < 0.05


@pytest.mark.parametrize("model", MAPS, ids=repr)
def test_a_map_of_neighbours_is_that_of_their_rows(x, model):
    table = pd.DataFrame(x, index=[f"row {i}" for i in range(60)]).add_prefix("column ")
    fit, expected = model.fit(Neighbors(table, 20)), model.fit(table)
    assert_close(fit.coordinates, expected.coordinates, 1e-5)
    assert fit.to_frame("coordinates").index.equals(table.index)
    assert_close(fit.transform((table + 0.1).iloc[:, ::-1]), expected.transform(x + np.float32(0.1)), 1e-4)
    with pytest.raises(ValueError, match=r"needs \d+ neighbours of each row, but x holds 5"):
        model.fit(Neighbors(x, 5))


@pytest.mark.parametrize("model", MAPS, ids=repr)
def test_under_the_cosine_a_rows_length_does_not_matter(x, model, rng, tmp_path):
    x = x + np.float32(3)
    probdr.save(tmp_path / "fit", model.fit(Neighbors(x, 20, metric="cosine")))
    fit, lengths = probdr.load(tmp_path / "fit"), 2.0 ** rng.integers(-9, 9, (60, 1))
    assert_close(model.fit(Neighbors(lengths * x, 20, metric="cosine")).coordinates, fit.coordinates, 0)
    assert_close(fit.transform(3 * lengths * x), fit.coordinates, 0)
    with pytest.raises(ValueError, match="all zeros in row 0"):
        fit.transform(np.zeros((1, 10)))


@pytest.mark.slow
def test_tsne_of_neighbours_can_be_traced(x):
    near, model = Neighbors(np.r_[x[:59], x[:1]], 12), MAPS[3]
    expected = model.fit(near)
    fits = jax.jit(jax.vmap(lambda tol, near: model.replace(tol=tol).fit(near), (0, None)))(np.array([5e-3, 1]), near)
    assert_close(fits.check().kl_divergence[0], expected.kl_divergence, 0.1)
    assert fits.info.n_iter[1] < fits.info.n_iter[0]
    assert_identical(fits.coordinates[:, 0], fits.coordinates[:, 59])
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(probdr.Isomap(2).fit)(near)


def test_they_keep_their_own_rows_and_can_be_saved(x, tmp_path):
    near, original = Neighbors(x, 3), x.copy()
    x[:] = 0
    probdr.save(tmp_path / "near", near)
    assert_identical(probdr.load(tmp_path / "near").distances, near.distances)
    assert_identical(near.values, original)
    assert repr(near) == "Neighbors(values=float32[60, 10], indices=int32[60, 3], metric='euclidean', recall=1)"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: Neighbors(x, 60), ValueError, "n_neighbors is 60.* at most 59"),
        (lambda x: Neighbors(x, 0), ValueError, "at least 1"),
        (lambda x: Neighbors(x, 3, metric="manhattan"), ValueError, "'euclidean', 'cosine'"),
        (lambda x: Neighbors(x, 3, exact="yes"), TypeError, "True or False"),
        (lambda x: Neighbors(np.r_[x, 0 * x[:1]], 3, metric="cosine"), ValueError, "all zeros in row 60"),
        (lambda x: Neighbors(np.where(x > 2, np.nan, x), 3), ValueError, "missing"),
        (lambda x: Neighbors(probdr.Distances(pdist(x)), 3), TypeError, "takes rows of features"),
        (lambda x: Neighbors(np.broadcast_to(x[:1], (10**6, 10)), 1000), ValueError, "memory limit"),
        (lambda x: jax.jit(lambda x: Neighbors(x, 3))(x), TypeError, "build it outside jit"),
        (lambda x: probdr.MDS(2).fit(Neighbors(x, 3)), TypeError, "the rows themselves here, not Neighbors"),
    ],
)
def test_bad_input_is_refused(x, call, error, message):
    with pytest.raises(error, match=message):
        call(x)
