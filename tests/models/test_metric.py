import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn import datasets, model_selection, neighbors
from support import assert_close, finite_difference, pairs_of

import probdr
from probdr import LMNN, MMC, NCA, Pairs, PullPush
from probdr._core.stages import equations

ALL = [PullPush, MMC, NCA, LMNN]
Y = np.arange(30) % 3
SIMILAR, DISSIMILAR = pairs_of(Y)


@pytest.fixture
def x(rng):
    """Three overlapping classes, in mixed units."""
    return (rng.normal(size=(30, 5)) + rng.normal(size=(3, 5))[Y]) @ rng.normal(size=(5, 5)) * [1, 10, 0.1, 1, 3] + 7


def steps(x, pairs):
    return x[pairs[:, 0]] - x[pairs[:, 1]]


def scatter(x, pairs):
    return steps(x, pairs).T @ steps(x, pairs) / len(pairs)


def all_distances(fit, x):
    z = np.asarray(fit.transform(x), float)
    return np.linalg.norm(z[:, None] - z[None], axis=2)


def semidefinite_program(d):
    import cvxpy

    metric = cvxpy.Variable((d, d), PSD=True)
    return cvxpy, metric, lambda steps: cvxpy.sum(cvxpy.multiply(steps @ metric, steps), axis=1)


@pytest.mark.parametrize("y", [Y, Pairs(SIMILAR, DISSIMILAR)], ids=["labels", "pairs"])
@pytest.mark.parametrize("push", [2, 1])
def test_pull_push_is_the_generalised_eigenproblem(x, y, push):
    x = x.astype("f4").astype(float)  # The scatter's condition number is 3e4, so rounding the table moves the answer.
    values, vectors = scipy.linalg.eigh(scatter(x, DISSIMILAR), scatter(x, SIMILAR))
    fit, spread = PullPush(push=push).fit(x, y), np.outer(x.std(axis=0), x.std(axis=0))
    assert_close(fit.eigenvalues, values[::-1], 1e-4)
    expected, pushed = (vectors * own @ vectors.T * spread for own in (np.maximum(push * values - 1, 0), push * values))
    rounding = x.shape[1] * np.finfo("f4").eps * np.linalg.cond(scatter(x, SIMILAR) / spread) ** 0.5  # That of a QR.
    assert_allclose(fit.metric * spread, expected, rtol=0, atol=rounding * np.abs(pushed).max())


def test_pull_push_has_a_gradient(x, rng, x64):
    def size(x, push=1.5):
        return PullPush(2, push=push).fit(x, Y).distance(x[0], x[1])

    direction = rng.normal(size=x.shape)
    slope, push_slope = jax.grad(size, (0, 1))(x, 1.5)
    assert_close(np.vdot(slope, direction), finite_difference(size, x, direction), 1e-5)
    assert_close(push_slope, finite_difference(lambda push: size(x, push), 1.5, 1), 1e-5)


@pytest.mark.parametrize("share", [None, 3, 0.3, 1e-2, 1e-6])
@pytest.mark.parametrize("squared", [False, True])
def test_mmc_reaches_the_optimum_of_its_semidefinite_program(x, share, squared):
    """The trace is unbounded, slack, tight together with the other bound, or tight alone."""
    max_trace = share and share * float(np.trace(MMC(squared=squared).fit(x, Y).metric))
    cvxpy, metric, squares = semidefinite_program(5)
    bounds = [cvxpy.mean(squares(steps(x, SIMILAR))) <= 1] + ([cvxpy.trace(metric) <= max_trace] if share else [])
    gains = squares(steps(x, DISSIMILAR))
    best = cvxpy.Problem(cvxpy.Maximize(cvxpy.mean(gains if squared else cvxpy.sqrt(gains))), bounds).solve("CLARABEL")

    fit = MMC(squared=squared, max_trace=max_trace).fit(x, Y)
    distances = all_distances(fit, x)
    assert_close(np.mean(distances[*DISSIMILAR.T] ** (1 + squared)), best, 1e-3)
    assert_close(-fit.info.objective, best, 1e-3)
    assert np.mean(distances[*SIMILAR.T] ** 2) < 1 + 1e-4
    assert np.trace(fit.metric) < (max_trace or np.inf) * (1 + 1e-4)
    if squared:
        variances = np.var(fit.transform(x), axis=0)
        assert variances[1] < 1e-3 * variances[0]


def test_lmnn_reaches_the_optimum_of_its_semidefinite_program(x):
    u = x / x.std(axis=0)
    apart = np.linalg.norm(u[:, None] - u[None], axis=2) + 1e9 * (Y[:, None] != Y)
    targets = np.c_[np.repeat(np.arange(30), 3), apart.argsort(axis=1)[:, 1:4].ravel()]
    i, j, other = np.array([(i, j, other) for i, j in targets for other in np.flatnonzero(Y[i] != Y)]).T
    cvxpy, _, squares = semidefinite_program(5)
    margins = cvxpy.sum(cvxpy.pos(1 + squares(u[i] - u[j]) - squares(u[i] - u[other])))
    best = cvxpy.Problem(cvxpy.Minimize(0.7 * cvxpy.sum(squares(steps(u, targets))) + 0.3 * margins)).solve("CLARABEL")
    assert_close(LMNN(push=0.3).fit(x, Y).info.objective, best / 30, 1e-3)


@pytest.mark.parametrize("cls", ALL)
def test_the_objective_is_the_public_loss(x, cls):
    fit, losses = cls().fit(x, Y), probdr.losses
    extra = [losses.target_neighbors(x / x.std(axis=0), Y)] * (cls is LMNN)
    loss = {PullPush: losses.pull_push, MMC: losses.mmc, NCA: losses.nca, LMNN: losses.lmnn}[cls]
    assert_close(loss(fit.transform(x), Y, *extra), fit.info.objective, 1e-4)


@pytest.mark.parametrize("cls", [PullPush, pytest.param(MMC, marks=pytest.mark.slow)])
def test_labels_pairs_weights_and_repeats_agree(x, rng, cls):
    counts = rng.multinomial(30, np.full(30, 1 / 30))
    plain = all_distances(cls().fit(x, Y), x)
    assert_close(all_distances(cls().fit(x, Pairs(SIMILAR[::-1], DISSIMILAR[:, ::-1])), x), plain, 5e-3)
    repeated = all_distances(cls().fit(x.repeat(counts, axis=0), Y.repeat(counts)), x)
    assert_close(all_distances(cls().fit(x, Y, weights=counts), x), repeated, 5e-3)
    assert np.abs(repeated - plain).max() > 0.05 * plain.max()


@pytest.mark.parametrize("cls", ALL)
def test_units_and_offsets_do_not_matter(x, cls):
    other = (x + 100) * [1e3, 1, 1e-5, 1, 1]
    assert_close(cls().fit(other, Y).info.objective, cls().fit(x, Y).info.objective, 1e-3)


@pytest.mark.parametrize("unit", [1, 1e3, 1e-5])
def test_nca_finds_the_small_column_that_matters(rng, unit):
    y, x = np.repeat([0, 1], 30), rng.normal(size=(60, 5)) * [0.3, 3, 3, 3, 3]
    x[:, 0] += 2 * y
    distances = all_distances(NCA().fit(unit * x, y), unit * x) + np.diag(np.full(60, np.inf))
    assert np.array_equal(y[distances.argmin(axis=1)], y)


@pytest.mark.parametrize("cls", [MMC, NCA, LMNN])
def test_coordinates_are_uncorrelated_and_in_order(x, cls):
    fit = cls().fit(x, Y)
    covariance, standardized = np.cov(fit.transform(x).T), np.asarray(fit.components) * x.std(axis=0)
    assert_close(covariance, np.diag(np.sort(np.diagonal(covariance))[::-1]), 1e-4)
    assert np.array_equal(standardized.argmax(axis=1), np.abs(standardized).argmax(axis=1))


def test_distance_is_mahalanobis_and_matches_columns_by_name(x):
    table = pd.DataFrame(x, columns=list("abcde"))
    fit = PullPush().fit(table, Y)
    expected = np.sqrt(np.einsum("nd,de,ne->n", x - x[0], np.asarray(fit.metric, float), x - x[0]))
    assert_close(fit.distance(table[list("edcba")], table[:1]), expected, 1e-4)
    assert_close(fit.distance(x[3], x[0]), expected[3], 1e-4)
    assert_close(fit.distance(table.iloc[3, ::-1], table.iloc[0]), expected[3], 1e-4)
    with pytest.raises(ValueError, match="a has 30 rows but b has 2"):
        fit.distance(x, x[:2])


def test_another_optimizer_reaches_the_same_loss_and_compiles_once(x, compilations):
    fit = MMC().fit(x, Y, optimizer=optax.adam(0.05))
    compilations.clear()
    MMC().fit(2 * x, Y, optimizer=optax.adam(0.05))
    assert compilations == []
    assert_close(fit.info.objective, MMC().fit(x, Y).info.objective, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [MMC, LMNN])
def test_an_earlier_fit_is_a_start_but_its_rank_is_no_trap(x, cls):
    fit = cls().fit(x, Y)
    with pytest.warns(probdr.ConvergenceWarning):
        starts = [cls(max_iter=1).fit(x, Y, init=init).info.objective for init in (fit, None)]
    assert starts[0] - fit.info.objective < (starts[1] - fit.info.objective) / 3
    flat = fit.replace(components=np.eye(5, 1) * np.asarray(fit.components[1]))
    assert_close(cls().fit(x, Y, init=flat).info.objective, fit.info.objective, 1e-3)


@pytest.mark.parametrize("cls", [NCA, LMNN])
def test_a_distant_class_does_not_hide_what_parts_the_others(rng, cls):
    x = rng.normal(size=(30, 5))
    x[:, 0] += np.array([0, 8, 1000])[Y]
    distances = all_distances(cls().fit(x, Y), x)
    assert distances[*DISSIMILAR.T].min() > np.median(distances[*SIMILAR.T])


@pytest.mark.parametrize("kind", [set, iter, pd.Series, lambda pairs: pd.DataFrame(pairs, dtype="Int64"), np.float32])
def test_pairs_come_in_any_container(kind):
    assert sorted(Pairs(kind([(0, 1), (2, 3)]), [(0, 2)]).similar.tolist()) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("cls", [PullPush, MMC])
def test_a_singular_scatter_is_floored_with_a_warning(x, cls):
    x[:, 2] = Y == 1
    with pytest.warns(probdr.DataWarning, match="singular"):
        fit = cls().fit(x, Y)
    assert np.abs(fit.components[0] * fit.scale).argmax() == 2


def test_a_constant_column_gets_no_weight(x):
    x[:, 2] = 5
    assert np.abs(NCA().fit(x, Y).components[:, 2]).max() < 1e-5


def test_a_zero_metric_warns(x):
    with pytest.warns(probdr.DataWarning, match="Raise push"):
        PullPush(push=0).fit(x, Y)


@pytest.mark.parametrize("cls", ALL)
@pytest.mark.parametrize(
    ("y", "message"),
    [(["cat"] * 30, "single class, 'cat'"), (np.arange(30), "no similar pair"), (None, "pass y"), (Y[1:], "29")],
)
def test_useless_labels_are_refused(x, cls, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cls().fit(x, y)


@pytest.mark.parametrize(
    ("similar", "message"),
    [
        ([(0, 1), (2, 30)], r"similar\[1\] is \[2, 30\], which is out of range, as x has only 30 rows"),
        ([(0, -1)], "out of range"),
        ([(0, 2**32 + 1)], "out of range"),
        ([], "no similar pair"),
        ([(3, 3)], "with itself"),
        ([(0, 1.5)], "whole number"),
        ([(0, np.nan)], "whole number"),
        ([("a", "b")], "row numbers"),
        ([(0, 1, 2)], r"shape \(m, 2\)"),
    ],
)
def test_bad_pairs_are_refused(x, similar, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PullPush().fit(x, Pairs(similar, DISSIMILAR))


def test_pairs_that_the_host_cannot_check_give_nan(x):
    fit = jax.jit(PullPush().fit)(x[:29], Pairs(SIMILAR, DISSIMILAR))
    assert fit.info.status == probdr.Status.INVALID_INPUT
    assert np.isnan(fit.components).all()


def test_pairs_that_may_be_index_labels_warn(x):
    with pytest.warns(probdr.DataWarning, match="positions"):
        PullPush().fit(pd.DataFrame(x)[::-1], Pairs(SIMILAR, DISSIMILAR))


def test_what_neighbours_cannot_use_is_refused(x):
    with pytest.raises(TypeError, match="PullPush and MMC take those"):
        NCA().fit(x, Pairs(SIMILAR, DISSIMILAR))
    with pytest.raises(ValueError, match="needs 11 rows, but class 0 has 10"):
        LMNN(n_neighbors=10).fit(x, Y)
    with pytest.raises(TypeError, match="has no derivative"):
        jax.grad(lambda x: MMC().fit(x, Y).components.sum())(x)
    with pytest.raises(ValueError, match="Reduce the columns"):
        NCA().fit(np.zeros((30, 20_000), "f4"), Y)


@pytest.mark.parametrize("cls", ALL)
def test_no_array_grows_with_the_pairs(cls):
    n = 20_000
    jaxpr = jax.make_jaxpr(cls().fit)(np.zeros((n, 4), "f4"), probdr.Labels(np.arange(n) % 3)).jaxpr
    assert max(getattr(value.aval, "size", 1) for step in equations(jaxpr) for value in step.outvars) < 30 * n


@pytest.mark.slow
@pytest.mark.parametrize("cls", [MMC, NCA, LMNN])
def test_vmap_reaches_the_same_loss(x, rng, cls):
    tables = np.stack([x, x + 0.01 * rng.normal(size=x.shape)])
    fits = jax.vmap(cls().fit, (0, None))(tables, probdr.Labels(Y))
    assert_close(fits.info.objective, np.array([cls().fit(table, Y).info.objective for table in tables]), 1e-3)


@pytest.mark.optimized
@pytest.mark.parametrize("cls", ALL)
def test_the_bootstrap_spreads_as_new_samples_do(rng, cls):
    y, new = np.arange(300) % 3, rng.normal(size=(20, 3))
    tables = rng.normal(size=(41, 300, 3)) + 2 * np.eye(3)[y] * [1, 1.5, 0]
    post = probdr.infer(cls(2), tables[0], y, key=0, n_draws=60)
    target = np.asarray(post.reference.transform(new))
    others = [np.asarray(cls(2).fit(table, y).transform(new)) for table in tables[1:]]
    if cls is NCA:
        others = [z * np.linalg.norm(target) / np.linalg.norm(z) for z in others]
    spread = np.std([z @ scipy.linalg.orthogonal_procrustes(z, target)[0] for z in others], axis=0)
    assert 0.5 < post.embed(new).std.mean() / spread.mean() < 3


@pytest.mark.optimized
@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_digits])
def test_nca_classifies_as_well_as_scikit_learn(load):
    x, y = load(return_X_y=True)
    x, new_x, y, new_y = model_selection.train_test_split(x, y, test_size=0.5, stratify=y, random_state=0)
    ours, theirs = (
        neighbors.KNeighborsClassifier(3).fit(fit.transform(x), y).score(fit.transform(new_x), new_y)
        for fit in (NCA().fit(x, y), neighbors.NeighborhoodComponentsAnalysis().fit(x, y))
    )
    assert ours > max(theirs - 0.02, 0.95)


@pytest.mark.slow
def test_nca_finds_classes_that_strongly_correlated_columns_hide(rng):
    """Size rules every column, and the classes differ only in shape."""
    y = np.arange(600) % 3
    x = 30 * rng.normal(size=(600, 1)) + rng.normal(size=(600, 8)) + 3 * np.eye(3, 8)[y]
    fit = NCA(2).fit(x[:300], y[:300])
    ours = neighbors.KNeighborsClassifier(3).fit(fit.transform(x[:300]), y[:300]).score(fit.transform(x[300:]), y[300:])
    assert ours > 0.9
