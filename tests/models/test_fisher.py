import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.covariance import ledoit_wolf_shrinkage
from support import assert_close, assert_parallel, finite_difference, in_classes

import probdr
from probdr import FisherDiscriminant, Labels


def scatters(x, y):
    """The class means and counts, the residuals, and the within-class covariance."""
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    means = np.array([x[codes == c].mean(axis=0, dtype=float) for c in range(len(counts))])
    residuals = x - means[codes]
    return means, counts, residuals, residuals.T @ residuals / (len(x) - len(counts))


@pytest.mark.parametrize(
    ("name", "file", "column"),
    [("oil_flow", "oil_flow.csv", "label"), ("penguins_complete", "penguins_raw.csv", "Species")],
)
def test_it_gives_the_values_of_lda(real_table, from_r, data_folder, double, name, file, column):
    x, expected = real_table(name), from_r[name]["lda"]
    y = pd.read_csv(data_folder / file)[column][x.index]
    fit, tol = FisherDiscriminant(2).fit(x, y), 1e-8 if double else 2e-3
    assert_allclose(np.sqrt(fit.eigenvalues * (len(x) - 3) / 2), expected["svd"], rtol=tol)
    assert_allclose(fit.explained_variance_ratio, expected["proportion"], rtol=tol)
    assert abs(np.sum(fit.predict(x) != y) - expected["train_errors"]) <= 2


def test_two_classes_give_the_closed_form(rng):
    x, y = in_classes(rng, sizes=(25, 60))
    means, _, _, within = scatters(x, y)
    direction = np.linalg.solve(within, means[1] - means[0])
    unit = direction / np.sqrt(direction @ within @ direction)
    assert_parallel(FisherDiscriminant(1).fit(x, y).components, unit[None], 1e-5)


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize(("d", "shrinkage"), [(5, 0.0), (5, 0.4), (5, 1.0), (150, 0.4)])
def test_it_solves_the_generalised_eigenproblem_and_applies_bayes_rule(rng, d, shrinkage, balanced):
    x, y = in_classes(rng, sizes=(10, 20, 30, 60), d=d)
    means, counts, _, within = scatters(x, y)
    within = (1 - shrinkage) * within + shrinkage * np.diag(np.diag(within))
    steps, shares = means - x.mean(axis=0), np.full(4, 30) if balanced else counts
    values, vectors = scipy.linalg.eigh(steps.T * shares @ steps / 116, within)
    fit = FisherDiscriminant(2, shrinkage=shrinkage, balanced=balanced).fit(x, y)
    assert_close(fit.eigenvalues, values[::-1][:2], 1e-5)
    assert_close(fit.explained_variance_ratio, values[::-1][:2] / values.sum(), 1e-5)
    assert_parallel(fit.components, vectors.T[::-1][:2], 1e-4)
    assert_close(fit.centroids, fit.transform(means), 1e-5)
    assert_close(fit.loadings, within @ np.asarray(fit.components).T, 1e-4)

    between = rng.dirichlet(np.ones(4), 30) @ means
    scores = np.array([stats.multivariate_normal.logpdf(between, mean, within) for mean in means]).T
    assert_close(fit.predict_proba(between), scipy.special.softmax(scores + np.log(counts), axis=1), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "d"), [(15, 5), (15, 80), (20_000, 80)])
def test_auto_shrinkage_is_ledoit_and_wolfs(rng, size, d):
    x, y = in_classes(rng, sizes=[size] * 3, d=d)
    residuals = scatters(x, y)[2]
    fit = FisherDiscriminant(2, shrinkage="auto").fit(x, y)
    assert_allclose(fit.shrinkage, ledoit_wolf_shrinkage(residuals / residuals.std(axis=0)), rtol=1e-4)
    assert_close(fit.components, FisherDiscriminant(2, shrinkage=float(fit.shrinkage)).fit(x, y).components, 1e-5)
    with pytest.raises(TypeError, match='"auto" needs the rows'):
        fit.model.fit(probdr.Moments.from_data(x, y))


@pytest.mark.parametrize(
    "classes", [["no", "yes"], [False, True], [7, 2**32 + 7], [2**53, 2**53 + 1], [-0.5, 2.0], [1, "1"]], ids=str
)
def test_predictions_are_in_the_users_own_labels(rng, classes, tmp_path):
    x, names = in_classes(rng, sizes=(20, 30))
    y = [classes[int(name == "owl")] for name in names]
    holders = [list, pd.Series, pd.Categorical, pd.DataFrame, Labels] + [np.array, pl.Series] * (classes != [1, "1"])
    for hold in holders:
        probdr.save(tmp_path / "fit", FisherDiscriminant(1).fit(x, hold(y)))
        assert list(map(repr, probdr.load(tmp_path / "fit").predict(x).tolist())) == list(map(repr, y))


def test_given_classes_set_the_order_and_may_be_absent(rng):
    x, y = in_classes(rng)
    fit = jax.jit(FisherDiscriminant(2).fit)(x, Labels(y, classes=["yak", "gnu", "cat", "owl"]))
    expected = FisherDiscriminant(2).fit(x, y)
    assert_close(fit.predict_proba(x), np.pad(expected.predict_proba(x), ((0, 0), (0, 1)))[:, [2, 3, 0, 1]], 1e-5)
    assert_array_equal(fit.predict(x), expected.predict(x))


def test_a_perfect_feature_is_followed(rng):
    y = np.repeat([0, 1], 20)
    x = np.c_[y, rng.normal(size=40)]
    for mixed in (np.eye(2), np.array([[1, 1], [1, -1]])):
        with pytest.warns(probdr.DataWarning, match="no spread within"):
            fit = FisherDiscriminant(1).fit(x @ mixed, y)
        direction = mixed @ fit.components[0]
        assert abs(direction[1] / direction[0]) < 0.01
        assert_array_equal(fit.predict(x @ mixed), y)


def test_redundant_columns_change_nothing(rng):
    x, y = in_classes(rng)
    padded = np.column_stack([x, x[:, 0] - x[:, 1], np.full(120, 0.1)])
    expected = np.asarray(FisherDiscriminant(2).fit(x, y).transform(x))
    assert_parallel(FisherDiscriminant(2).fit(padded, y).transform(padded).T, expected.T, 1e-4)


@pytest.mark.parametrize(("d", "shrinkage"), [(5, 0.0), (5, 0.3), (150, 0.3), (5, "auto")])
@pytest.mark.slow
def test_the_gradient_matches_finite_differences(rng, x64, d, shrinkage):
    x, y = in_classes(rng, d=d)
    direction = rng.normal(size=x.shape)

    def summary(step):
        model = FisherDiscriminant(2, shrinkage=shrinkage if shrinkage == "auto" else shrinkage * (1 + step))
        fit = model.fit(x + step * direction, y)
        return fit.eigenvalues.sum() + jnp.sin(fit.components).sum() + jnp.sin(fit.coefficients).sum()

    assert_allclose(jax.grad(summary)(0.0), finite_difference(summary, 0.0, 1), rtol=1e-5)


def test_thousands_of_relabellings_run_under_vmap(rng):
    x, y = in_classes(rng)
    shuffled = np.array([rng.permutation(y) for _ in range(3000)])
    fits = jax.jit(jax.vmap(FisherDiscriminant(2).fit, (None, 0)))(x, Labels(shuffled))
    assert_close(fits.eigenvalues[-1], FisherDiscriminant(2).fit(x, shuffled[-1]).eigenvalues, 1e-4)


def test_bad_labels_are_refused(rng):
    x, y = in_classes(rng)
    gap = np.arange(120) == 4
    for labels, error, message in [
        (y[1:], ValueError, "x has 120 rows but y has 119"),
        (["cat"] * 120, ValueError, "single class, 'cat'"),
        (y == "cat", ValueError, "2 classes give at most 1"),
        (np.where(gap, None, y), ValueError, "missing label in row 4"),
        (np.where(gap, np.nan, y == "cat"), ValueError, "missing label in row 4"),
        (pd.Series(y, dtype="category").mask(gap), ValueError, "missing label in row 4"),
        (pd.Series(np.arange(120) % 3, dtype="Int64").mask(gap), ValueError, "missing label in row 4"),
        (pl.Series(np.where(gap, None, y).tolist()), ValueError, "missing label in row 4"),
        (np.ma.masked_array(y, gap), ValueError, "missing label in row 4"),
        (x[:, 0], ValueError, "labels, not measurements"),
        (np.eye(3)[np.arange(120) % 3], ValueError, "one label for each row"),
        (None, TypeError, "needs a label"),
    ]:
        with pytest.raises(error, match=message):
            FisherDiscriminant(2).fit(x, labels)
    with pytest.raises(TypeError, match=r"probdr\.Labels"):
        jax.jit(FisherDiscriminant(2).fit)(x, np.arange(120) % 3)
    for shrinkage in (1.5, "lw"):
        with pytest.raises(ValueError, match="shrinkage must"):
            FisherDiscriminant(2, shrinkage=shrinkage)


@pytest.mark.slow
def test_the_bootstrap_gives_the_large_sample_errors(rng):
    x, y = in_classes(rng, sizes=(1000, 1000, 2000))
    post = probdr.infer(FisherDiscriminant(2), x, y, key=0)
    assert_allclose(post.draws.priors.std(axis=(0, 1)), np.sqrt(np.array([3, 3, 4]) / 16 / 4000), rtol=0.1)
    assert_close(post.draws.centroids.mean(axis=(0, 1)), post.reference.centroids, 0.01)
    assert "centroids[owl, 1]" in post.summary()


def test_a_far_class_does_not_blur_the_near_ones(rng):
    y = np.repeat([0, 1, 2], 40)
    x = rng.normal(size=(120, 5)) + 3 * np.eye(3, 5, -1)[y]
    x[y == 2, 1] += 1e5
    x = x.astype("f4").astype(float)
    means = np.array([x[y == c].mean(axis=0) for c in range(3)])
    steps, precision = x[:, None] - means[None], np.linalg.inv((x - means[y]).T @ (x - means[y]) / 117)
    expected = scipy.special.softmax(-np.sum(steps @ precision * steps, axis=2) / 2, axis=1)
    assert_close(FisherDiscriminant(2).fit(x, y).predict_proba(x), expected, 0.02)


def test_every_resample_holds_a_rare_class(rng):
    y = np.r_[2, 2, np.arange(118) % 2]
    x = rng.normal(size=(120, 5)) + np.array([0, 1, 15])[y][:, None]
    post = probdr.bootstrap(FisherDiscriminant(1), x, y, key=0)
    assert post.draws.priors.min() > 0
    assert 50 < post.info.n_redrawn < 110  # 500 p / (1 − p), where p = e⁻²


def test_measurements_given_as_labels_warn(rng):
    x = rng.normal(size=(120, 5))
    for y in (x[:, 0].round(1), (100 * x[:, 0]).astype(int)):
        with pytest.warns(probdr.DataWarning, match="looks like measurements"):
            probdr.FeatureSelection(1).fit(x[:, 1:], y)
