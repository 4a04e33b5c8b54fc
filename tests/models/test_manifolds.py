"""Isomap, LLE, MVU and t-SNE, against their peers and a Swiss roll."""

import cvxpy
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.stats import spearmanr
from sklearn import datasets, decomposition, manifold, neighbors
from support import assert_close, assert_parallel, numpy_affinities, numpy_divergence

import probdr
from probdr import Distances
from probdr.metrics import procrustes_error

GRAPHS = [probdr.Isomap(2), probdr.LLE(2), probdr.MVU(2)]
TSNE = probdr.TSNE(2, perplexity=10)


@pytest.fixture
def sheet(rng):
    """A hundred training points on a bent sheet, and as many new ones."""
    angles, heights = rng.uniform(0, 3, 200), rng.uniform(0, 1.5, 200)
    return np.split(np.c_[np.cos(angles), heights, np.sin(angles)], 2)


def links(x, n_neighbors):
    graph = neighbors.kneighbors_graph(x, n_neighbors)
    return np.nonzero(np.triu((graph + graph.T).toarray()))


def test_isomap_equals_scikit_learns(sheet):
    (x, new), theirs = sheet, manifold.Isomap(n_neighbors=10).fit(sheet[0])
    fit = probdr.Isomap(2).fit(x)
    assert_parallel(
        np.r_[fit.coordinates, fit.transform(new)].T, np.r_[theirs.embedding_, theirs.transform(new)].T, 1e-4
    )
    by_stress = probdr.Isomap(2, mds="metric").fit(x)
    stresses = [probdr.losses.stress(own.coordinates, Distances(theirs.dist_matrix_)) for own in (by_stress, fit)]
    assert_close(by_stress.info.objective, stresses[0], 1e-4)
    assert stresses[0] < 0.9 * stresses[1]
    assert procrustes_error(by_stress.transform(new), fit.transform(new)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("mds", ["classical", "metric"])
def test_landmarks_give_nearly_the_whole_map(sheet, mds):
    few, whole = (probdr.Isomap(2, n_landmarks=count, mds=mds).fit(sheet[0]) for count in (20, None))
    assert few._paths.shape == (100, 20)
    assert procrustes_error(*(np.r_[own.coordinates, own.transform(sheet[1])] for own in (few, whole))) < 0.05


@pytest.mark.parametrize("n", [100, 400], ids=["dense", "sparse"])
def test_lle_equals_scikit_learns(x64, n):
    x, new = np.split(datasets.make_s_curve(n + 20, random_state=0)[0], [n])
    fit, theirs = probdr.LLE(2).fit(x), manifold.LocallyLinearEmbedding(n_neighbors=10, eigen_solver="dense").fit(x)
    expected = n**0.5 * np.r_[theirs.embedding_, theirs.transform(new)]
    assert_parallel(np.r_[fit.coordinates, fit.transform(new)].T, expected.T, 1e-5)
    assert_close(fit.info.objective, theirs.reconstruction_error_, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["roll", "cloud"])
def test_mvu_reaches_the_optimum_of_its_semidefinite_program(rng, shape):
    x = datasets.make_swiss_roll(100, random_state=0)[0] / 10 if shape == "roll" else rng.normal(size=(100, 10))
    fit, (i, j), gram = probdr.MVU(2).fit(x), links(x, 6), cvxpy.Variable((100, 100), PSD=True)
    allowed = np.sum((x[i] - x[j]) ** 2, axis=1)
    bounds = [gram[i, i] + gram[j, j] - 2 * gram[i, j] <= allowed, cvxpy.sum(gram) == 0]
    best = cvxpy.Problem(cvxpy.Maximize(cvxpy.trace(gram)), bounds).solve("SCS")
    assert_close(fit.eigenvalues.sum(), best, 0.01)
    assert np.max(np.sum((fit.factor[i] - fit.factor[j]) ** 2, axis=1) / allowed) < 1 + 1e-4
    assert_close(fit.eigenvalues[:2], np.linalg.eigvalsh(gram.value)[:-3:-1], 0.01)


@pytest.mark.parametrize("model", GRAPHS, ids=repr)
def test_a_swiss_roll_is_unrolled(model):
    x, along = datasets.make_swiss_roll(2000, random_state=0)
    fit = model.fit(x[:1500])
    for z, rows in [(fit.coordinates, np.s_[:1500]), (fit.transform(x[1500:]), np.s_[1500:])]:
        assert abs(spearmanr(z[:, 0], along[rows])[0]) > 0.99
        assert isinstance(model, probdr.LLE) or abs(spearmanr(z[:, 1], x[rows, 1])[0]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("model", GRAPHS, ids=repr)
def test_distances_an_offset_a_unit_or_more_columns_change_nothing(sheet, model):
    x, new = (np.round(1024 * part) / 1024 for part in sheet)  # Exact in float32, with the offset.

    def mapped(x, new):
        fit = model.fit(x)
        z = np.r_[fit.coordinates, fit.transform(new)].astype(float)
        return z / z.std()

    expected = mapped(x, new)
    assert_close(mapped(Distances(pdist(x)), Distances(cdist(new, x))), expected, 2e-3)
    for change in (lambda x: x + 1e4, lambda x: x * 1e-12, lambda x: x * 1e12, lambda x: np.tile(x + 1e4, 4)):
        assert_close(mapped(change(x), change(new)), expected, 2e-3)


@pytest.mark.parametrize("model", GRAPHS, ids=repr)
def test_a_split_graph_warns_and_is_joined(rng, model):
    x = rng.normal(size=(30, 3)) + np.repeat([0, 100], 15)[:, None] * [1, 0, 0]
    with pytest.warns(probdr.DataWarning, match="joined by their shortest links"):
        fit = model.replace(n_neighbors=4).fit(x)
    assert np.all(fit.coordinates[:15, 0] * fit.coordinates[15:, 0] < 0)
    gap = cdist(x[:15], x[15:]).min()
    if isinstance(model, probdr.Isomap):
        assert_close(fit._unit * fit._paths[:15, 15:].min(), gap, 1e-6)
    if isinstance(model, probdr.MVU):
        assert_close(cdist(fit.factor[:15], fit.factor[15:]).min(), gap, 0.01)


def test_many_parts_are_joined_as_a_minimum_spanning_tree(rng):
    line = np.cumsum(rng.uniform(0.1, 1, 100) * np.resize([1, 30], 100))
    with pytest.warns(probdr.DataWarning, match="falls into parts"):
        fit = probdr.Isomap(1, n_neighbors=1).fit(line[:, None])
    assert_close(pdist(fit.coordinates), pdist(line[:, None]), 1e-5)


@pytest.mark.parametrize("model", [*GRAPHS, TSNE], ids=repr)
def test_a_training_row_keeps_its_place_and_a_copy_stays_beside_it(sheet, model):
    x = sheet[0].copy()
    x[1] = x[0]
    fit = model.fit(x)
    assert_close(fit.transform(x)[2:], fit.coordinates[2:], 0)
    assert 1 in np.argsort(pdist(fit.coordinates)[:99])[:3] + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda x, m=m: m.replace(n_neighbors=100).fit(x), "n_neighbors is 100.* at most 99") for m in GRAPHS),
        (lambda x: probdr.TSNE(2, perplexity=100).fit(x), "perplexity is 100.* at most 99"),
        (lambda x: probdr.losses.affinities(x, 100), "perplexity is 100"),
        (lambda x: probdr.TSNE(2, perplexity=0.5), "at least 1"),
        (lambda x: probdr.Isomap(2, n_landmarks=2), "n_landmarks must be at least 3"),
        (lambda x: probdr.bootstrap(probdr.Isomap(2, n_neighbors=90), x, key=0), "a resample of x has only 80 rows"),
    ],
)
def test_settings_that_the_rows_cannot_support_are_refused(sheet, call, message):
    with pytest.raises(ValueError, match=message):
        call(sheet[0])


@pytest.mark.parametrize("model", [probdr.MVU(2), TSNE], ids=repr)
def test_a_short_run_warns_and_can_go_on(sheet, model):
    with pytest.warns(probdr.ConvergenceWarning, match="after 40 iterations"):
        short = model.replace(max_iter=40).fit(sheet[0])
    resumed, whole = (model.fit(sheet[0], init=init).info.objective for init in (short, None))
    assert resumed < min(short.info.objective, whole + 0.1 * abs(whole))


def test_tsne_reports_its_divergence_and_does_as_well_as_scikit_learn(sheet):
    x, p = sheet[0], numpy_affinities(sheet[0], 10)
    theirs = numpy_divergence(manifold.TSNE(perplexity=10, method="exact").fit_transform(x), p)
    for fit in (TSNE.fit(x), TSNE.fit(Distances(pdist(x))), TSNE.fit(1e-9 * x + 1e-8)):
        assert_close(fit.kl_divergence, numpy_divergence(fit.coordinates, p), 1e-4)
        assert fit.kl_divergence < 1.05 * theirs


def test_a_new_point_minimises_its_own_divergence(sheet):
    x, new = sheet
    fit = TSNE.fit(x)
    for row, z in zip(new[:5], np.asarray(fit.transform(new), float), strict=False):
        chances = numpy_affinities(np.vstack([row, x]), 5, conditional=True)[0, 1:]
        trials = np.vstack([z, z + 0.01 * np.r_[np.eye(2), -np.eye(2)]])
        odds = 1 / (1 + cdist(trials, fit.coordinates, "sqeuclidean"))
        assert np.argmin(np.log(odds.sum(axis=1)) - np.log(odds) @ chances) == 0


@pytest.mark.optimized
def test_tsne_of_digits_is_as_good_as_opentsnes(data_folder):
    import openTSNE

    digits, order = np.load(data_folder / "mnist5k.npz"), np.random.default_rng(0).permutation(5000)
    x, new = np.split(decomposition.PCA(50, random_state=0).fit_transform(digits["X"][order]), [4500])
    y, new_y = np.split(digits["y"][order], [4500])
    fit, theirs, p = probdr.TSNE(2).fit(x), openTSNE.TSNE(random_state=0).fit(x), numpy_affinities(x, 30)
    divergence = numpy_divergence(fit.coordinates, p)
    assert divergence < 1.02 * numpy_divergence(np.asarray(theirs), p)
    assert_close(fit.kl_divergence, divergence, 2e-3)
    ours, peer = (
        neighbors.KNeighborsClassifier(10).fit(np.asarray(z), y).score(np.asarray(own.transform(new)), new_y)
        for z, own in [(fit.coordinates, fit), (theirs, theirs)]
    )
    assert ours > peer - 0.03


@pytest.mark.slow
@pytest.mark.parametrize("model", [probdr.ClassicalMDS(2), *GRAPHS, TSNE], ids=repr)
def test_the_bootstrap_of_a_map_is_aligned_and_places_new_points(sheet, model, tmp_path):
    x = sheet[0]
    probdr.save(
        tmp_path / "post",
        probdr.infer(model.replace(**{"n_neighbors": 10} if model in GRAPHS else {}), x, key=0, n_draws=6),
    )
    post = probdr.load(tmp_path / "post")
    points, near, spread = post.embed(), post.embed(x + 1e-3), post.reference.coordinates.std()
    assert (points.kind, post.draws.coordinates.shape) == ("bootstrap", (1, 6, 100, 2))
    assert 0 < points.std.mean() < 0.5 * spread
    assert np.abs(points.mean - post.reference.coordinates).mean() < 0.3 * spread
    assert np.abs(near.mean - points.mean).mean() < 0.05 * spread
    assert_close(near.std.mean(), points.std.mean(), 0.2)


def test_the_bootstrap_of_exact_distances_has_no_spread(rng):
    z = rng.normal(size=(100, 2))
    z[0], new = 30, rng.normal(size=(5, 2))  # A resample without the far point has another unit.
    post = probdr.bootstrap(probdr.ClassicalMDS(2), Distances(squareform(pdist(z))), key=0, n_draws=20)
    points = post.embed(Distances(cdist(new, z)))
    assert max(points.std.max(), post.embed().std.max()) < 1e-3
    assert_close(cdist(points.mean, post.embed().mean), cdist(new, z), 1e-4)


@pytest.mark.filterwarnings("ignore:.*far from all of the others")
def test_a_far_point_flattens_no_map_in_silence(rng):
    x = rng.normal(size=(60, 2))
    x[0, 0] = 1e4
    with pytest.warns(probdr.DataWarning, match="rounding erased an axis"):
        probdr.Isomap(2).fit(x)
    z = probdr.TSNE(2, perplexity=10).fit(Distances(pdist(x))).coordinates
    assert probdr.metrics.trustworthiness(x, z) > 0.95


@pytest.mark.filterwarnings("ignore:.*falls into parts")
@pytest.mark.parametrize("model", [*GRAPHS, TSNE], ids=str)
def test_equal_rows_land_on_one_point_which_transform_gives_too(rng, model):
    x = np.r_[np.zeros((32, 6)), rng.normal(size=(28, 6))]
    fit = model.fit(x)
    z = np.asarray(fit.coordinates)
    assert np.ptp(z[:32], axis=0).max() < 1e-5 * np.ptp(z)
    assert_close(fit.transform(x), z, 1e-5)


@pytest.mark.parametrize("model", [*GRAPHS, TSNE], ids=str)
def test_a_row_far_outside_a_map_of_neighbours_warns(rng, model):
    x = rng.normal(size=(60, 6))
    fit, new = model.fit(x), np.r_[rng.normal(size=(59, 6)), np.full((1, 6), 30)]
    assert np.isfinite(fit.transform(new[:59])).all()
    for place in (fit.transform, probdr.Posterior(fit, fit, probdr.Diagnostics(), "bootstrap").embed):
        with pytest.raises(probdr.DataWarning, match="outside the map in row 59"):
            place(new)


def test_a_point_that_is_far_by_its_distances_warns(rng):
    x = rng.normal(size=(60, 6))
    with pytest.raises(probdr.DataWarning, match="outside the map in row 0"):
        probdr.Isomap(2).fit(Distances(pdist(x))).transform(Distances(cdist(np.full((1, 6), 30), x)))


@pytest.mark.parametrize(("model", "value"), [(GRAPHS[2], -99999), (GRAPHS[0], 1e20), (GRAPHS[0], 9.96921e36)], ids=str)
def test_a_cell_that_would_erase_the_map_is_named(rng, model, value):
    x = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 6)) + 0.1 * rng.normal(size=(60, 6))
    x[3, 2] = value
    with pytest.raises(probdr.DataWarning, match="in row 3, column 2, far from all of the others"):
        model.fit(x)
    with pytest.raises(probdr.DataWarning, match="in row 3, column 0, far from all of the others"):
        model.fit(Distances(pdist(x)))
