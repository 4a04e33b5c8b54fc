"""A short form of benchmarks/calibration.py."""

import types
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ppca_with

import probdr
from benchmarks import resampling, truths
from benchmarks.engines import remembering_infer
from probdr import PPCA


@pytest.fixture(scope="module")
def study():
    """Calibrate at n = 30 with `spoil(post, x)` giving the regions. Posteriors are shared between calls."""
    truth = ppca_with(np.random.default_rng(0).normal(size=(200, 20, 3)), 0.25)
    infer = remembering_infer()

    def run(spoil=probdr.Posterior.embed, missing=0.0):
        def engine(model, x, key):
            post = infer(model, x, key=key)
            return types.SimpleNamespace(reference=post.reference, embed=lambda rows: spoil(post, rows))

        return probdr.calibrate(PPCA(3), shape=(30, 20), key=0, truth=truth, engine=engine, missing=missing)

    return run


def stretched(factor):
    def embed(post, x):
        points = post.embed(x)
        return points.replace(cov=factor**2 * points.cov)

    return embed


def within_draws_only(post, x):
    return post.embed(x).replace(cov=post.map(lambda fit: fit.embed(x).cov).mean(axis=(0, 1)))


@pytest.mark.optimized
@pytest.mark.parametrize("missing", [0.0, 0.2])
def test_the_default_regions_cover_and_are_informative(study, missing):
    result = study(missing=missing)
    assert 0.87 <= result.coverage <= 0.93
    assert 0.87 <= result.new_coverage <= 0.93
    assert 0 < result.standard_error < 0.015
    prior_volume = 4 / 3 * np.pi * stats.chi2.ppf(0.9, 3) ** 1.5
    assert max(result.volume, result.new_volume) < prior_volume / 20


@pytest.mark.optimized
@pytest.mark.parametrize("spoil", [stretched(0.9), stretched(1.1), within_draws_only], ids=["0.9", "1.1", "within"])
def test_broken_regions_fail(study, spoil):
    assert not 0.87 <= study(spoil).coverage <= 0.93


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore:.*Heywood", "ignore:. of 100 data sets.*mixed poorly")
@pytest.mark.parametrize(
    ("make_truth", "shape", "views"),
    [
        (truths.factors, (100, 20), [None]),
        pytest.param(truths.two_views, (100, 6, 5), [None, "y"], marks=pytest.mark.exhaustive),
    ],
)
def test_factor_analysis_and_pcca_cover(make_truth, shape, views):
    truth, engine = make_truth(100), remembering_infer()
    for view in views:
        result = probdr.calibrate(
            truth.model, shape=shape, key=0, truth=truth, engine=engine, n_datasets=100, view=view
        )
        assert 0.87 <= result.coverage <= 0.93
        assert 0.87 <= result.new_coverage <= 0.93


@pytest.mark.optimized
@pytest.mark.parametrize("trial", [resampling.cca, resampling.fisher], ids=["correlations", "eigenvalues"])
def test_the_bootstrap_covers_the_first_two_with_few_rows(trial):
    assert min(resampling.coverage(trial, 50, 400)[:2]) >= 0.85


def test_each_kind_of_warning_is_counted_once():
    truth = ppca_with(np.random.default_rng(0).normal(size=(20, 3)), 0.25)

    def engine(model, x, key):
        for category in (probdr.DataWarning, probdr.ConvergenceWarning, probdr.DataWarning):
            warnings.warn("doubt", category, stacklevel=1)
        return truth

    with pytest.warns((probdr.DataWarning, probdr.ConvergenceWarning), match="3 of 3 data sets") as caught:
        probdr.calibrate(PPCA(3), shape=(30, 20), key=0, truth=truth, engine=engine, n_datasets=3)
    assert [doubt.category for doubt in caught] == [probdr.DataWarning, probdr.ConvergenceWarning]


def test_the_truth_itself_is_calibrated_exactly():
    truth = ppca_with(np.random.default_rng(0).normal(size=(20, 3)), 0.25)
    turned = truth.replace(loadings=truth.loadings @ stats.ortho_group.rvs(3, random_state=0))
    result = probdr.calibrate(PPCA(3), shape=(30, 20), key=0, truth=truth, engine=lambda *_, key: turned, prob=0.5)
    error = np.sqrt(0.25 / 6000)
    assert abs(result.coverage - 0.5) < 3 * error
    assert abs(result.standard_error / error - 1) < 0.2


@pytest.mark.optimized
def test_imputation_intervals_cover_held_out_penguins(data_folder, rng):
    x = pd.read_csv(data_folder / "penguins_raw.csv").iloc[:, [9, 10, 11, 12, 14, 15]].to_numpy()
    folds, inside = np.where(np.isnan(x), -1, rng.integers(10, size=x.shape)), []
    for fold in range(10):
        seen = np.where(folds == fold, np.nan, x)
        low, high = probdr.infer(PPCA(2, standardize=True), seen, key=fold).impute(seen).interval(0.9)
        inside += ((low <= x) & (x <= high))[folds == fold].tolist()
    assert 0.86 <= np.mean(inside) <= 0.94


def test_bad_studies_are_refused():
    with pytest.raises(TypeError, match="no generative model"):
        probdr.calibrate(probdr.PCA(2), shape=(30, 5), key=0)
    with pytest.raises(ValueError, match=r"loadings of shape \(5, 2\)"):
        probdr.calibrate(PPCA(2), shape=(30, 5), key=0, truth=ppca_with(np.ones((4, 2)), 1))
    with pytest.raises(ValueError, match="missing must be"):
        probdr.calibrate(PPCA(2), shape=(30, 5), key=0, missing=20)
