"""Stacks of true Fits for the calibration studies, one for each data set."""

import numpy as np
from scipy import stats

import probdr


def ppca(n_datasets, sizes=(1, 1, 1)):
    """d = 20 and k = 3, with normal loadings of these sizes, and noise of deviation 0.5."""
    rng = np.random.default_rng(0)
    template = probdr.PPCA(3).fit(rng.normal(size=(30, 20)))
    return template.replace(
        mean=np.zeros((n_datasets, 20)),
        scale=np.ones((n_datasets, 20)),
        loadings=rng.normal(size=(n_datasets, 20, 3)) * sizes,
        noise_variance=np.full(n_datasets, 0.25),
    )


def factors(n_datasets, d=20, k=3, rotation=None):
    """Normal loadings and noise deviations from 0.3 to 1.2, with each column then in a unit from 0.1 to 10."""
    rng = np.random.default_rng(0)
    units = 10 ** rng.uniform(-1, 1, (n_datasets, d))
    return probdr.FactorAnalysisFit(
        probdr.FactorAnalysis(k, rotation=rotation),
        probdr.Info(np.int32(0), np.int32(0), np.float32(0)),
        None,
        mean=np.zeros((n_datasets, d)),
        loadings=units[..., None] * rng.normal(size=(n_datasets, d, k)),
        noise_variance=(units * rng.uniform(0.3, 1.2, units.shape)) ** 2,
        factor_correlation=np.tile(np.eye(k), (n_datasets, 1, 1)),
    )


def two_views(n_datasets):
    """Views of 6 and 5 columns and k = 2, with normal loadings, and Wishart noise covariances of mean I / 2."""
    rng = np.random.default_rng(0)
    fields = {"correlations": np.zeros((n_datasets, 2))}  # calibrate works them out.
    for suffix, d in [("", 6), ("_y", 5)]:
        fields["mean" + suffix] = np.zeros((n_datasets, d))
        fields["loadings" + suffix] = rng.normal(size=(n_datasets, d, 2))
        fields["noise_covariance" + suffix] = stats.wishart.rvs(2 * d, np.eye(d) / (4 * d), n_datasets, rng)
    return probdr.PCCA(2).fit(rng.normal(size=(50, 6)), rng.normal(size=(50, 5))).replace(**fields)
