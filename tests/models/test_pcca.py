import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose
from support import assert_close, dense_log_density, finite_difference, parameters, punch, two_views

import probdr
from probdr import PCCA


def joint(fit):
    """The mean, covariance and loadings of both views side by side."""
    loadings = np.vstack([fit.loadings, fit.loadings_y], dtype=float)
    noise = scipy.linalg.block_diag(fit.noise_covariance, fit.noise_covariance_y)
    return np.append(fit.mean, fit.mean_y), loadings @ loadings.T + noise, loadings


def spoil(rng, x, y, gaps):
    if gaps == "cells":
        return punch(rng, x), punch(rng, y)
    lost = rng.integers(4, size=(len(x), 1)) if gaps == "views" else 2
    return np.where(lost == 0, np.nan, x), np.where(lost == 1, np.nan, y)


def test_the_closed_form_is_bach_and_jordans(rng):
    x, y = two_views(rng)
    fit, cca = PCCA(2).fit(x, y), probdr.CCA(2).fit(x, y)
    (mean, cov, _), sample = joint(fit), np.cov(x, y, rowvar=False, ddof=0)
    assert_close(fit.correlations, cca.correlations, 1e-6)
    assert_close((cov[:4, :4], cov[4:, 4:]), (sample[:4, :4], sample[4:, 4:]), 1e-5)
    assert_close(fit.transform(x), cca.transform(x) * np.sqrt(80 / 79 * np.asarray(cca.correlations))[None], 1e-4)
    assert_close(fit.embed(y=y).cov[0], np.diag(1 - fit.correlations), 1e-4)
    assert_allclose(fit.info.objective, -dense_log_density(np.hstack([x, y]), mean, cov).sum(), rtol=1e-6)
    assert_close(joint(PCCA(3).fit(x, y))[1], sample, 1e-5)


@pytest.mark.parametrize("gaps", ["cells", "views"])
@pytest.mark.slow
def test_with_gaps_no_optimiser_finds_a_higher_likelihood(rng, x64, gaps):
    x, y = spoil(rng, *two_views(rng, n=60, d=2, d_y=2), gaps)
    fit, table = PCCA(1).fit(x, y), np.hstack([x, y])

    def objective(p):
        noise = scipy.linalg.block_diag(*(root @ root.T for root in p[8:].reshape(2, 2, 2)))
        return -dense_log_density(table, p[:4], np.outer(p[4:8], p[4:8]) + noise).sum()

    roots = np.linalg.cholesky([fit.noise_covariance, fit.noise_covariance_y])
    ours = np.concatenate([joint(fit)[0], joint(fit)[2].ravel(), roots.ravel()])
    assert_allclose(fit.info.objective, objective(ours), rtol=1e-10)
    assert scipy.optimize.minimize(objective, ours).fun > objective(ours) - 1e-6


def test_a_view_that_is_sometimes_absent_gives_andersons_estimate(rng):
    x, y = two_views(rng, n=200)
    design = np.column_stack([np.ones(200), x - x.mean(axis=0)])
    slopes = np.linalg.lstsq(design[:80], y[:80])[0]
    y[80:] = np.nan
    fit = PCCA(3).fit(x, y)
    assert_close(fit.mean_y, slopes[0], 1e-3)
    assert_close(fit.predict_y(x).mean, design @ slopes, 1e-3)
    assert_close(fit.predict_y(x).std[0], np.std(y[:80] - design[:80] @ slopes, axis=0), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [None, "cells", "views"])
@pytest.mark.parametrize("d", [4, 40])
def test_its_methods_match_a_dense_gaussian(rng, gaps, d):
    x, y = two_views(rng, n=200, d=4)
    x = np.hstack([x, rng.normal(size=(200, d - 4))])
    fit = PCCA(2).fit(x, y)
    (mean, cov, loadings), (x, y) = joint(fit), spoil(rng, x[:12], y[:12], gaps)
    for views in [(x, y), (x, None), (None, y)]:
        table = np.hstack([full * np.nan if view is None else view for view, full in zip(views, (x, y), strict=True)])
        points, filled = fit.embed(*views), np.hstack(fit.impute(*views))
        assert_close(fit.log_prob(*views), dense_log_density(table, mean, cov), 1e-5)
        for i, seen in enumerate(~np.isnan(table)):
            inverse, step = np.linalg.inv(cov[seen][:, seen]), (table[i] - mean)[seen]
            assert_allclose(points.mean[i], loadings[seen].T @ inverse @ step, atol=1e-4)
            assert_close(points.cov[i], np.eye(2) - loadings[seen].T @ inverse @ loadings[seen], 1e-4)
            assert_close(filled[i], mean + cov[:, seen] @ inverse @ step, 1e-4)


def test_samples_and_predictions_agree(rng):
    fit = PCCA(2).fit(*two_views(rng))
    x, y = fit.sample(0, 40_000)
    assert_close(np.cov(x, y, rowvar=False), joint(fit)[1], 0.03)
    for prediction, truth in [(fit.predict_y(x), y), (fit.predict_x(y), x)]:
        low, high = prediction.interval(0.9)
        assert_allclose(np.mean((low < truth) & (truth < high), axis=0), 0.9, atol=0.006)


@pytest.mark.parametrize("gaps", [None, "cells", "views"])
@pytest.mark.slow
def test_units_offsets_and_column_order_do_not_matter(rng, gaps):
    x, y = spoil(rng, *two_views(rng, n=200), gaps)
    other = (x * [1e-8, 1, 1e3, 1e8])[:, ::-1], y + 100
    assert_close(PCCA(2).fit(*other).transform(*other), PCCA(2).fit(x, y).transform(x, y), 1e-3)


@pytest.mark.slow
def test_gaps_pass_through_vmap_and_a_start_is_matched_by_name(rng):
    pairs = [spoil(rng, *two_views(rng), gaps) for gaps in ("views", "cells")]
    fits = jax.vmap(PCCA(2).fit)(*(probdr.Masked(np.stack(views)) for views in zip(*pairs, strict=True)))
    for i, (x, y) in enumerate(pairs):
        fit = PCCA(2).fit(x, pd.DataFrame(y, columns=list("pqr")))
        assert_close(jax.tree.map(lambda leaf, i=i: leaf[i], parameters(fits)), parameters(fit), 1e-3)
    assert PCCA(2).fit(x, pd.DataFrame(y[:, ::-1], columns=list("rqp")), init=fit).info.n_iter <= 2 < fit.info.n_iter


@pytest.mark.slow
def test_the_gradient_matches_finite_differences(rng, x64):
    x, y = two_views(rng)
    direction = rng.normal(size=y.shape)

    def summary(y):
        fit = PCCA(2).fit(x, y)
        return fit.log_prob(x[:9], y[:9]).sum() + jnp.sin(fit.transform(x)).sum() + fit.info.objective

    assert_allclose(np.sum(jax.grad(summary)(y) * direction), finite_difference(summary, y, direction), rtol=1e-5)


@pytest.mark.parametrize("gaps", [None, "cells"])
@pytest.mark.slow
def test_views_with_no_noise_warn_and_stay_finite(rng, gaps):
    x, y = two_views(rng)
    for views in [(rng.normal(size=(10, 12)), rng.normal(size=(10, 4))), (x[:, [0, 1, 1]], y), (x, x[:, :3])]:
        views = spoil(rng, *views, gaps)
        with pytest.warns(probdr.DataWarning, match="no noise.*ridge"):
            fit = PCCA(2).fit(*views)
        assert np.isfinite(fit.log_prob(*views)).all()
        assert np.linalg.eigvalsh(fit.embed(*views).cov).min() > 0


def test_views_that_say_nothing_are_refused(rng):
    x, y = two_views(rng)
    first_half = np.arange(80)[:, None] < 40
    with pytest.raises(ValueError, match="nothing relates the views"):
        PCCA(2).fit(np.where(first_half, x, np.nan), np.where(first_half, np.nan, y))
    with pytest.raises(ValueError, match="y has no observed cell in column 1"):
        PCCA(2).fit(x, y * [1, np.nan, 1])
    with pytest.raises(TypeError, match="Pass x, y or both"):
        PCCA(2).fit(x, y).embed()
    with pytest.raises(ValueError, match="x has 80 rows but y has 3"):
        PCCA(2).fit(x, y).embed(x, y[:3])


@pytest.mark.slow
def test_a_few_ragged_rows_among_many_match_a_dense_gaussian(rng):
    x, y = two_views(rng, 300, d=30)
    fit = PCCA(2).fit(x, y)
    x[::3], y[1::7] = punch(rng, x[::3], 0.05), np.nan
    p = jax.device_get(parameters(fit))
    loadings = np.vstack([p["loadings"], p["loadings_y"]]).astype(float)
    covariance = loadings @ loadings.T + scipy.linalg.block_diag(p["noise_covariance"], p["noise_covariance_y"])
    expected = dense_log_density(np.c_[x, y], np.r_[p["mean"], p["mean_y"]], covariance)
    assert_close(fit.log_prob(x, y), expected, 1e-3)
    with pytest.warns(probdr.ConvergenceWarning):
        moved = PCCA(2, max_iter=2).fit(x, y, init=fit)
    assert_close(moved.info.objective, -moved.log_prob(x, y).sum(), 1e-4)
