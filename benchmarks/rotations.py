"""Whether the intervals of rotated factors hold the population's: `python benchmarks/rotations.py [data sets]`.

The Big Five study reads `bfi.csv` from the folder that PROBDR_DATA names.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

import probdr

N_ROWS = 300


def circle():
    """Eight items of unit variance, spread round two factors, so that the criterion's answer is uncertain."""
    angles = np.radians([0, 10, 30, 45, 60, 80, 90, 125])
    loadings = 0.75 * np.c_[np.cos(angles), np.sin(angles)]
    return loadings @ loadings.T + (1 - 0.75**2) * np.eye(8), 2


def big_five():
    fit = probdr.FactorAnalysis(5).fit(pd.read_csv(Path(os.environ["PROBDR_DATA"], "bfi.csv")).iloc[:, 1:26].dropna())
    loadings = np.asarray(fit.standardized_loadings, float)
    return loadings @ loadings.T + np.diag(fit.uniquenesses), 5


def coverage(covariance, k, rotation, n_datasets):
    """For each data set: the share of loadings, of correlations and of scores that their 90% regions hold."""
    rng, model, root = (
        np.random.default_rng(0),
        probdr.FactorAnalysis(k, rotation=rotation),
        np.linalg.cholesky(covariance),
    )
    noise = rng.normal(size=(N_ROWS, len(root)))
    truth = model.fit(np.linalg.qr(noise - noise.mean(axis=0))[0] * N_ROWS**0.5 @ root.T)
    loadings, correlation = np.asarray(truth.standardized_loadings), np.asarray(truth.factor_correlation)
    for key in range(n_datasets):
        z = rng.normal(size=(N_ROWS, k)) @ np.linalg.cholesky(correlation).T
        x = z @ loadings.T + rng.normal(size=noise.shape) * np.sqrt(np.asarray(truth.uniquenesses))
        post = probdr.infer(model, x, key=key)
        overlaps = loadings.T @ np.asarray(post.reference.standardized_loadings)
        match = np.eye(k)[linear_sum_assignment(-np.abs(overlaps))[1]] * np.sign(overlaps)

        def holds(name, true, post=post):
            low, high = map(np.asarray, post.interval(name))
            return (low <= true) & (true <= high)

        between = holds("factor_correlation", match.T @ correlation @ match)[np.triu_indices(k, 1)].mean()
        scores = np.asarray(post.embed(x).contains(z @ match)).mean()
        yield holds("standardized_loadings", loadings @ match).mean(), between, scores


def rotations(n_datasets=200):
    print("\n| Population | Rotation | Loadings | Factor correlations | Scores |\n" + "|---" * 5 + "|")
    passed = True
    for population, rotation in [(circle, "varimax"), (circle, "promax"), (big_five, "promax")]:
        shares = np.array(list(coverage(*population(), rotation, n_datasets)))
        means, errors = shares.mean(axis=0), shares.std(axis=0, ddof=1) / n_datasets**0.5
        shown = [0, 1, 2] if rotation == "promax" else [0, 2]
        cells = [f"{means[i]:.3f} ± {errors[i]:.3f}" if i in shown else "" for i in range(3)]
        print(f"| {population.__name__} | {rotation} | {' | '.join(cells)} |", flush=True)
        passed &= all(0.87 <= means[i] <= 0.93 for i in shown)
    return passed


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(0 if rotations(*map(int, sys.argv[1:])) else 1)
