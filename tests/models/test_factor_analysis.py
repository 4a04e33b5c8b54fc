import jax
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from support import assert_close, dense_log_density, punch, with_covariance

import probdr
from probdr import FactorAnalysis

ROTATIONS = [None, "varimax", "promax"]


def questionnaire(rng, n=300, k=2):
    """Four columns for each of k correlated factors, in mixed units."""
    loadings = np.kron(np.eye(k), np.ones((4, 1))) * rng.uniform(0.6, 1, (4 * k, 1)) + rng.normal(0, 0.1, (4 * k, k))
    z = rng.normal(size=(n, k)) + 0.6 * rng.normal(size=(n, 1))
    return (z @ loadings.T + rng.normal(size=(n, 4 * k)) * rng.uniform(0.5, 1, 4 * k) + 2) * np.geomspace(0.1, 9, 4 * k)


def covariance(fit):
    loadings = np.asarray(fit.loadings, float)
    return loadings @ np.asarray(fit.factor_correlation) @ loadings.T + np.diag(fit.noise_variance)


@pytest.mark.parametrize(
    ("name", "k"), [("lifecyclesavings", 1), ("lifecyclesavings", 2), ("bfi_complete", 1), ("bfi_complete", 5)]
)
def test_it_gives_the_uniquenesses_of_factanal(real_table, from_r, double, name, k):
    expected = from_r[name][f"factanal_{k}_tight"]["uniquenesses"]
    assert_allclose(FactorAnalysis(k).fit(real_table(name)).uniquenesses, expected, atol=1e-3 if double else 2e-3)


@pytest.mark.parametrize(("name", "k"), [("tobamovirus", 2), ("penguins_complete", 1)])
def test_the_heywood_cases_of_factanal_are_named(real_table, from_r, double, name, k):
    x, expected = real_table(name), from_r[name][f"factanal_{k}_tight"]["uniquenesses"]
    with pytest.warns(probdr.DataWarning, match="Heywood") as caught:
        assert_allclose(FactorAnalysis(k).fit(x).uniquenesses, expected, atol=1e-2)
    assert [repr(column) in str(caught[0].message) for column in x] == [share < 0.00501 for share in expected]


@pytest.mark.parametrize("gap", [False, True])
def test_a_planted_heywood_case(rng, double, gap):
    x = with_covariance(rng, 200, [[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    with pytest.warns(probdr.DataWarning, match="of column 0 is at zero"):
        fit = FactorAnalysis(1).fit(np.vstack([x, np.full((int(gap), 3), np.nan)]))
    assert_allclose(fit.uniquenesses, [0, 0.36, 0.36], atol=2e-3)
    assert fit.uniquenesses.min() > 0


def test_an_exact_covariance_comes_back(rng, double):
    loadings, noise = rng.normal(size=(9, 3)), rng.uniform(0.2, 2, 9)
    fit = FactorAnalysis(3).fit(with_covariance(rng, 5000, loadings @ loadings.T + np.diag(noise)))
    assert_allclose(fit.noise_variance, noise, rtol=1e-3)
    assert_close(fit.loadings @ fit.loadings.T, loadings @ loadings.T, 1e-3)


@pytest.mark.slow
def test_with_gaps_no_optimiser_finds_a_higher_likelihood(rng, x64):
    x = punch(rng, questionnaire(rng, n=80, k=1))
    x[7] = np.nan
    fit = FactorAnalysis(1).fit(x)

    def objective(p):
        return -dense_log_density(x, p[:4], np.outer(p[4:8], p[4:8]) + np.diag(np.exp(p[8:]))).sum()

    ours = np.concatenate([fit.mean, fit.loadings[:, 0], np.log(fit.noise_variance)])
    assert_allclose(fit.info.objective, objective(ours), rtol=1e-10)
    assert scipy.optimize.minimize(objective, ours).fun > objective(ours) - 1e-6
    assert_close(fit.embed(x).cov[7], np.eye(1), 1e-10)


@pytest.mark.parametrize("share", [0, 0.2])
def test_no_step_lowers_the_likelihood(rng, x64, share):
    x = punch(rng, questionnaire(rng), share)
    data = probdr.Masked(x) if share else x
    objectives = [
        jax.device_get(FactorAnalysis(2, max_iter=m)._solve(FactorAnalysis(2)._read(data)).info.objective)
        for m in range(1, 12)
    ]
    assert np.all(np.diff(objectives) <= 1e-9)
    assert objectives[-1] < objectives[0]


@pytest.mark.slow
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_its_methods_match_a_dense_gaussian_whatever_the_rotation(rng, rotation):
    x = questionnaire(rng)
    fit, new = FactorAnalysis(2, rotation=rotation).fit(x), punch(rng, x[:20])
    mean, cov, phi = np.asarray(fit.mean), covariance(fit), np.asarray(fit.factor_correlation)
    assert_close(cov, covariance(FactorAnalysis(2).fit(x)), 1e-5)
    assert_close(fit.log_prob(new), dense_log_density(new, mean, cov), 1e-5)
    points, filled = fit.embed(new), fit.impute(new)
    for i, seen in enumerate(~np.isnan(new)):
        cross, inverse = (np.asarray(fit.loadings) @ phi)[seen], np.linalg.inv(cov[seen][:, seen])
        assert_close(points.mean[i], cross.T @ inverse @ (new[i] - mean)[seen], 1e-4)
        assert_close(points.cov[i], phi - cross.T @ inverse @ cross, 1e-4)
        assert_close(filled[i], mean + cov[:, seen] @ inverse @ (new[i] - mean)[seen], 1e-4)
    assert_close(fit.inverse_transform(np.eye(2)), mean + np.asarray(fit.loadings).T, 1e-5)
    assert_close(np.cov(fit.sample(0, 50_000), rowvar=False), cov, 0.03)
    assert_allclose(fit.explained_variance_ratio.sum(), 1 - fit.uniquenesses.mean(), rtol=1e-5)


def test_varimax_beats_every_other_rotation(rng, x64):
    loadings = np.asarray(FactorAnalysis(3, rotation="varimax").fit(questionnaire(rng, k=3)).standardized_loadings)
    rows = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)

    def criterion(angles):
        return -np.var((rows @ scipy.linalg.expm(np.cross(np.eye(3), angles))) ** 2, axis=0).sum()

    best = min(scipy.optimize.minimize(criterion, rng.normal(size=3)).fun for _ in range(5))
    assert criterion(np.zeros(3)) < best + 1e-9


def test_promax_follows_its_definition(rng, x64):
    x = questionnaire(rng, k=3)
    simple = np.asarray(FactorAnalysis(3, rotation="varimax").fit(x).standardized_loadings)
    turn = np.linalg.lstsq(simple, simple * np.abs(simple) ** 3)[0]
    turn *= np.sqrt(np.diag(np.linalg.inv(turn.T @ turn)))
    turn = turn[:, np.argsort(-np.sum((simple @ turn) ** 2, axis=0))]
    fit = FactorAnalysis(3, rotation="promax").fit(x)
    assert_close(fit.standardized_loadings, simple @ turn, 1e-8)
    assert_close(fit.factor_correlation, np.linalg.inv(turn.T @ turn), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("share", [0, 0.2])
def test_units_and_column_order_do_not_matter(rng, rotation, share):
    x, model, units = (
        punch(rng, questionnaire(rng), share),
        FactorAnalysis(2, rotation=rotation),
        10.0 ** np.arange(-8, 8, 2),
    )
    other = (x * units)[:, ::-1]
    assert_close(model.fit(other).transform(other), model.fit(x).transform(x), 1e-3)


def test_too_many_factors_warn(rng):
    with pytest.warns(probdr.DataWarning) as caught:
        FactorAnalysis(3).fit(rng.normal(size=(200, 5)))
    assert "not identified: 5 columns determine at most 2" in str(caught[0].message)
    x = rng.normal(size=(30, 2))
    with pytest.warns(probdr.DataWarning) as caught:
        fit = FactorAnalysis(2).fit(x)
    assert "floored" in str(caught[-1].message)
    assert_close(covariance(fit), np.cov(x, rowvar=False, ddof=0), 1e-4)


def test_empty_and_constant_columns_are_named(rng):
    table = pd.DataFrame(questionnaire(rng), columns=list("abcdefgh"))
    with pytest.raises(ValueError, match="no observed cell in column 'c'"):
        FactorAnalysis(2).fit(table.assign(c=np.nan))
    with pytest.warns(probdr.DataWarning, match="of column 'i' is at zero"):
        fit = FactorAnalysis(2).fit(table.assign(i=0.1))
    assert_allclose(fit.uniquenesses[:8], FactorAnalysis(2).fit(table).uniquenesses, atol=1e-3)


def test_wide_tables_meet_the_likelihood_equations(rng):
    x = rng.normal(size=(40, 3)) @ rng.normal(size=(3, 300)) + rng.normal(size=(40, 300))
    fit = FactorAnalysis(3).fit(x)
    cov, scatter = covariance(fit), np.cov(x, rowvar=False, ddof=0)
    assert_close(np.diag(cov), np.diag(scatter), 1e-3)
    assert_close(scatter @ np.linalg.solve(cov, fit.loadings), np.asarray(fit.loadings), 1e-3)


def test_an_earlier_fit_is_a_start(rng):
    x, model = questionnaire(rng), FactorAnalysis(2, rotation="promax")
    fit = model.fit(x)
    assert model.fit(x, init=fit).info.n_iter <= 1 < fit.info.n_iter
    with pytest.raises(ValueError, match="rotation must be one of"):
        FactorAnalysis(2, rotation="oblimin")


@pytest.mark.parametrize("rotation", ["varimax", "promax"])
def test_each_rotated_draw_meets_the_criterion_by_its_own_loadings(rng, rotation):
    """So it is what a fit of rows with that draw's covariance reports, in the reference's order and signs."""
    model = FactorAnalysis(2, rotation=rotation)
    reference = model.fit(questionnaire(rng))
    turns = np.linalg.qr(rng.normal(size=(1, 4, 2, 2)))[0]
    loadings = (
        np.asarray(reference._gaussian.loadings) * rng.uniform(0.8, 1.2, (1, 4, *reference.loadings.shape)) @ turns
    )
    sites = {name: np.tile(getattr(reference, name), (1, 4, 1)) for name in ("mean", "noise_variance")}
    with pytest.warns(probdr.ConvergenceWarning):
        draws = probdr.Posterior.from_samples(model, sites | {"loadings": loadings}, reference=reference).draws
    for own, aligned in zip(np.asarray(loadings[0], float), draws.standardized_loadings[0], strict=True):
        rows = with_covariance(rng, 300, own @ own.T + np.diag(reference.noise_variance))
        expected = np.asarray(model.fit(rows).standardized_loadings)
        overlaps = expected.T @ np.asarray(reference.standardized_loadings)
        order = np.abs(overlaps).argmax(axis=0)
        assert_close(aligned, expected[:, order] * np.sign(overlaps[order, [0, 1]]), 1e-3)


@pytest.mark.optimized
def test_a_tall_table_with_few_gaps_converges_in_float32(rng):
    """Nearly all rows add the same leverage, so a careless sum is biased, and EM cycles for ever."""
    x = punch(rng, rng.normal(size=(28_000, 5)) @ rng.normal(size=(5, 25)) + rng.normal(size=(28_000, 25)), 0.01)
    for _ in range(5):
        assert FactorAnalysis(5, max_iter=40).fit(x, weights=1.0 * (rng.random(28_000) < 0.8)).info.converged


@pytest.mark.optimized
@pytest.mark.parametrize("model", [FactorAnalysis(1), FactorAnalysis(5), probdr.PPCA(1)], ids=repr)
def test_a_taller_one_converges_with_one_factor_and_with_fractional_weights(rng, model):
    """The rows also add the same covariance and the same weight, whose sums are biased in the same way."""
    n = 100_000
    x = punch(rng, rng.normal(size=(n, 5)) @ rng.normal(size=(5, 25)) + rng.normal(size=(n, 25)), 0.01)
    for weights in [np.ones(n), np.full(n, 0.7), *(1.0 * (rng.random((4, n)) < 0.8))]:
        assert model.replace(max_iter=60).fit(x, weights=weights).info.converged
