"""Classical and stress MDS, against R, published optima and plain NumPy."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import optimize, sparse
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn import manifold
from support import assert_close, assert_parallel, finite_difference, numpy_stress

import probdr
from probdr import Distances

N = 21  # The cities of eurodist, so that most tests share their programs.
KINDS = ["metric", "sammon", "ordinal"]


@pytest.fixture
def z(rng):
    return rng.normal(size=(N, 2)) * [2, 1]


@pytest.fixture
def noisy(rng, z):
    return pdist(z) * rng.lognormal(sigma=0.15, size=N * (N - 1) // 2)


@pytest.fixture
def eurodist(data_folder):
    return Distances(pd.read_csv(data_folder / "eurodist.csv", index_col=0))


def inner_products(table):
    centring = np.eye(len(table)) - 1 / len(table)
    return -centring @ table**2 @ centring / 2


def test_classical_scaling_gives_the_values_of_cmdscale(x64, eurodist, from_r):
    fit, theirs = probdr.ClassicalMDS(2).fit(eurodist), from_r["eurodist"]["cmdscale"]
    assert_parallel(fit.coordinates.T, np.transpose(theirs["points"]), 1e-8)
    assert_close(fit.eigenvalues, np.array(theirs["eig"][:2]), 1e-8)
    assert_close(fit.negative_share, 1 - theirs["GOF"][0] / theirs["GOF"][1], 1e-8)
    assert_close(fit.transform(eurodist), fit.coordinates, 1e-8)


def test_distances_that_are_not_euclidean_give_a_column_of_zeros():
    table = Distances([[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]])
    fit = probdr.ClassicalMDS(3).fit(table)
    assert_close(fit.eigenvalues, np.array([2, 2, 0]), 1e-6)
    assert_close(fit.negative_share, 0.25 / 4.25, 1e-5)
    assert not np.c_[fit.coordinates, fit.transform(table)][:, [2, 5]].any()


def test_rows_and_their_distances_give_one_map_and_place_new_points_exactly(rng, z):
    new = 3 * rng.normal(size=(N, 2))
    of_rows, of_distances = (probdr.ClassicalMDS(2).fit(x) for x in (z, Distances(pdist(z))))
    assert_close((of_rows.coordinates, of_rows.eigenvalues), (of_distances.coordinates, of_distances.eigenvalues), 1e-5)
    assert of_rows.negative_share == of_distances.negative_share == 0
    for placed in (of_rows.transform(new), of_distances.transform(Distances(cdist(new, z)))):
        assert_close(cdist(placed, of_rows.coordinates), cdist(new, z), 1e-5)


def test_a_large_table_gives_its_most_positive_eigenvalues_beside_a_larger_negative_one(rng):
    sides = np.arange(400) % 2
    x = rng.normal(size=(400, 3)) * [0.3, 0.2, 0.1]
    table = np.sqrt(cdist(x, x, "sqeuclidean") + 4 * (sides[:, None] == sides) - 4 * np.eye(400))
    values, vectors = np.linalg.eigh(inner_products(table))
    fit = probdr.ClassicalMDS(2).fit(Distances(table))
    assert -values[0] > values[-1]
    assert fit.info.n_iter > 0
    assert_parallel(fit.coordinates.T, (vectors * np.sqrt(np.abs(values)))[:, :-3:-1].T, 1e-3)
    assert_close(fit.negative_share, -values[0] / np.abs(values).sum(), 1e-4)


def test_the_gradient_of_classical_scaling_survives_tied_eigenvalues(x64, rng, z, noisy):
    def spread(pairs):
        fit = probdr.ClassicalMDS(2).fit(Distances(pairs))
        return (fit.coordinates[0] ** 3).sum() + fit.eigenvalues[1]

    direction, slope = rng.normal(size=len(noisy)), jax.jit(jax.grad(spread))
    for pairs in (noisy, pdist(z)):  # All but two of the second's eigenvalues are zero.
        assert_close(slope(pairs) @ direction, finite_difference(spread, pairs, direction), 1e-6)


def test_published_optima_are_reached(data_folder, eurodist):
    assert probdr.MDS(2, kind="sammon").fit(eurodist).stress <= 0.009399
    assert probdr.MDS(2, kind="ordinal").fit(eurodist).stress <= 0.0581
    colours = pd.read_csv(data_folder / "ekman.csv", index_col=0)
    assert_close(
        probdr.MDS(2).fit(Distances(colours)).stress, np.sqrt(2.1114112739076 / np.sum(colours.values**2)), 2e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_weighted_fit_is_a_minimum_of_its_stated_stress(rng, noisy, kind):
    weights, pairs = rng.uniform(0.2, 3, len(noisy)), np.round(2 * noisy + 0.5)  # With many ties.
    weights[::7], pairs[::7], pairs[3::11] = 0, 1e6, np.nan
    table = Distances(pairs, weights)
    fit = probdr.MDS(2, kind=kind).fit(table)

    def stress(flat):
        return numpy_stress(flat.reshape(N, 2), pairs, weights, kind)

    start = np.ravel(fit.coordinates).astype(float)
    assert_close([fit.stress, probdr.losses.stress(fit.coordinates, table, kind=kind)], [stress(start)] * 2, 1e-5)
    assert optimize.minimize(stress, start, options={"maxiter": 20}).fun > (1 - 1e-4) * fit.stress
    assert_close(fit.transform(Distances(squareform(pairs), squareform(weights) + np.eye(N))), fit.coordinates, 5e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_point_minimises_the_same_loss(rng, z, noisy, kind):
    fit = probdr.MDS(2, kind=kind).fit(Distances(noisy))
    new = cdist(rng.normal(size=(N, 2)), z) * rng.lognormal(sigma=0.15, size=(N, N))
    new[0, :5] = np.nan
    anchors, placed = np.asarray(fit.coordinates, float), np.asarray(fit.transform(Distances(new)), float)
    for own, point in zip(new[:3], placed[:3], strict=True):
        known = ~np.isnan(own)
        weights, shrink = 1 / own[known] if kind == "sammon" else 1, float(fit.stress) * (kind == "ordinal")
        targets = np.interp(own[known], *np.c_[[0, 0], fit._curve, 9 * fit._curve[:, -1]]) if shrink else own[known]

        def loss(point, known=known, weights=weights, targets=targets, shrink=shrink):
            lengths = cdist([point], anchors[known])[0]
            return np.sum(weights * ((lengths - targets) ** 2 - (shrink * lengths) ** 2))

        assert np.abs(optimize.brute(loss, [(-8, 8)] * 2, Ns=25) - point).max() < 1e-3


def test_metric_stress_is_no_more_than_scikit_learns(noisy):
    theirs = manifold.smacof(squareform(noisy), init=np.array(probdr.ClassicalMDS(2).fit(Distances(noisy)).coordinates))
    fit = probdr.MDS(2).fit(Distances(noisy))
    assert fit.stress <= numpy_stress(theirs[0], noisy)
    assert_close(fit.noise_variance, np.mean((pdist(fit.coordinates) - noisy) ** 2), 1e-5)


def test_ordinal_scaling_sees_through_a_monotone_distortion(z):
    table = Distances(np.expm1(pdist(z) / 2))
    ordinal, metric = (probdr.MDS(2, kind=kind).fit(table).coordinates for kind in ("ordinal", "metric"))
    errors = [probdr.metrics.procrustes_error(found, z, scale=True) for found in (ordinal, metric)]
    assert errors[0] < 0.05 < 0.2 < errors[1]


def test_an_unknown_pair_is_recovered(rng):
    pairs = pdist(rng.normal(size=(12, 2)))
    pairs[0] = np.nan
    assert abs(pdist(probdr.MDS(2).fit(Distances(pairs)).coordinates)[0] - 0.5666) < 1e-4


def test_short_distances_alone_give_the_whole_map(rng):
    grid = np.indices((7, 3)).reshape(2, -1).T + 0.1 * rng.normal(size=(N, 2))
    fit = probdr.MDS(2).fit(Distances(np.where(pdist(grid) < 2.4, pdist(grid), np.nan)))
    assert probdr.metrics.procrustes_error(fit.coordinates, grid) < 1e-4


def test_points_that_too_few_distances_hold_are_named(z):
    table = pd.DataFrame(cdist(z, z), columns=[f"town {i}" for i in range(N)])
    fit, model = probdr.MDS(2).fit(Distances(table)), probdr.MDS(2)
    table.iloc[0, 3:] = table.iloc[3:, 0] = np.nan
    with pytest.warns(probdr.DataWarning, match="Fewer than 3 distances are known in row 'town 0'"):
        model.fit(Distances(table))
    table.iloc[:3, 3:] = table.iloc[3:, :3] = np.nan
    with pytest.raises(ValueError, match="links the points 'town 0', 'town 1', 'town 2' to the rest"):
        model.fit(Distances(table))
    with pytest.raises(ValueError, match="No distance is known in row 0"):
        fit.transform(Distances(np.full((1, N), np.nan)))


@pytest.mark.parametrize("model", [probdr.ClassicalMDS(2), *(probdr.MDS(2, kind=kind) for kind in KINDS)], ids=repr)
def test_units_only_scale_the_map(noisy, model):
    plain = model.fit(Distances(noisy)).coordinates
    for unit in (1e-15, 1e-5, 1e15):
        assert_close(model.fit(Distances(unit * noisy)).coordinates / unit, plain, 3e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_point_that_is_there_twice_stays_together(noisy, kind):
    twice = np.r_[0, np.arange(N - 1)]
    fit = probdr.MDS(2, kind=kind).fit(Distances(squareform(noisy)[twice][:, twice]))
    assert pdist(fit.coordinates)[0] < 1e-3 < fit.stress < 0.2


def test_vmap_gives_each_table_of_distances_its_own_status(noisy):
    tables = np.stack([squareform(noisy)] * 5)
    tables[1, 2, 3], tables[2, 0, 1], tables[2, 1, 0], tables[3, 0, 1:], tables[3, 1:, 0] = 9, -1, -1, np.nan, np.nan
    tables[4, 0, 1] = tables[4, 1, 0] = np.nan
    for model, statuses in [(probdr.MDS(2), [0, 4, 4, 4, 0]), (probdr.ClassicalMDS(2), [0, 4, 4, 4, 4])]:
        fits = jax.vmap(lambda table, model=model: model.fit(Distances(table)))(tables)
        assert fits.info.status.tolist() == statuses
        assert np.isnan(fits.coordinates[1:4]).all()
        assert_close(fits.coordinates[0], model.fit(Distances(noisy)).coordinates, 1e-3)


@pytest.mark.slow
def test_another_optimizer_or_start_reaches_a_minimum(noisy):
    table, model = Distances(noisy), probdr.MDS(2)
    best = model.fit(table)
    with pytest.warns(probdr.ConvergenceWarning, match="after 2 iterations"):
        short = model.replace(max_iter=2).fit(table)
    adam = optax.adam(optax.exponential_decay(0.03, 100, 0.5))
    assert short.stress > 1.01 * best.stress
    assert_close(model.fit(table, init=short).stress, best.stress, 1e-4)
    by_adam = model.fit(table, optimizer=adam)  # It may take another way down, to another minimum.
    assert by_adam.info.n_iter > best.info.n_iter
    assert_close(by_adam.stress, model.fit(table, init=by_adam).stress, 1e-4)


@pytest.mark.parametrize(
    ("model", "far", "by_distances"),
    [(probdr.ClassicalMDS(2), 1e7, False), (probdr.ClassicalMDS(2), 1e4, True), (probdr.MDS(2), 1e4, False)],
)
@pytest.mark.filterwarnings("ignore:.*far from all of the others")
def test_an_axis_that_rounding_erases_warns_but_one_that_is_absent_does_not(rng, model, far, by_distances):
    x = rng.normal(size=(12, 2))
    assert model.fit(Distances(pdist(x[:, :1])) if by_distances else x * [1, 0]).info.converged
    x[0, 0] = far
    with pytest.warns(probdr.DataWarning, match="rounding erased an axis"):
        model.fit(Distances(pdist(x)) if by_distances else x)


def test_an_ordinal_map_that_collapses_its_groups_warns(rng):
    x = rng.normal(size=(12, 3))
    x[6:, 0] += 20
    with pytest.warns(probdr.DataWarning, match="shrunk whole groups"):
        probdr.MDS(2, kind="ordinal").fit(Distances(pdist(x)))


def test_a_stress_that_is_undefined_is_nan(rng):
    x = rng.normal(size=(12, 2))
    assert np.isnan(probdr.losses.stress(x, Distances(np.nan * pdist(x))))
    assert np.isnan(probdr.losses.stress(0 * x, x, kind="ordinal"))


@pytest.mark.parametrize("kind", ["metric", pytest.param("sammon", marks=pytest.mark.slow)])
def test_leaves_that_the_classical_start_puts_together_come_apart(kind):
    links = sparse.coo_array((np.ones(11), (np.arange(1, 12), [0, 0, 0, 0, 1, 1, 1, 3, 1, 3, 1])), (12, 12))
    hops, model = squareform(sparse.csgraph.shortest_path(links, directed=False)), probdr.MDS(2, kind=kind)
    z = np.asarray(model.fit(Distances(hops)).coordinates, float)
    assert pdist(z).min() > 0.1
    assert kind == "sammon" or numpy_stress(z, hops) < 0.21
    nearby = optimize.minimize(lambda flat: numpy_stress(flat.reshape(12, 2), hops, kind=kind), z.ravel())
    assert nearby.fun > 0.999 * numpy_stress(z, hops, kind=kind)
    np.testing.assert_array_equal(model.fit(Distances(hops)).coordinates, z)
