"""How often the regions of Bayesian MDS hold the true points. calibration.py runs it."""

import warnings

import numpy as np
from scipy import spatial, stats
from sparse_coverage import in_band

import probdr

N, N_DATASETS = 30, 200


def measure(rng, lengths, noise):
    return stats.truncnorm.rvs(-lengths / noise, np.inf, lengths, noise, random_state=rng)


def study(label, engine, noise, depth=0.0):
    """Points are standard normal in a plane, and have a deviation of `depth` off it. The truth is their shadow."""
    rng, scores = np.random.default_rng(0), []
    for key in range(N_DATASETS):
        z, new = rng.normal(size=(2, N, 3)) * [1, 1, depth]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            post = engine(probdr.MDS(2), probdr.Distances(measure(rng, spatial.distance.pdist(z), noise)), key=key)
        points, placed = post.embed(), post.embed(probdr.Distances(measure(rng, spatial.distance.cdist(new, z), noise)))
        centre = z[:, :2].mean(axis=0)
        u, _, vt = np.linalg.svd((z[:, :2] - centre).T @ post.reference.coordinates)
        inside = [np.mean(own.contains((true[:, :2] - centre) @ u @ vt)) for own, true in [(points, z), (placed, new)]]
        doubts = [any(w.category is kind for w in caught) for kind in (probdr.DataWarning, probdr.ConvergenceWarning)]
        scores.append([*inside, np.mean(points.volume()), *doubts])
    means, errors = np.mean(scores, axis=0), np.std(scores, axis=0, ddof=1) / N_DATASETS**0.5
    print(
        f"| {label} | {noise} | {means[0]:.3f} ± {errors[0]:.3f} | {means[1]:.3f} ± {errors[1]:.3f} | {means[2]:.3g} "
        f"| {means[3]:.0%} | {means[4]:.0%} |",
        flush=True,
    )
    return in_band(*means[:2])


def maps():
    columns = "Regions", "Noise", "Training points", "New points", "Area", "Warned of k", "Of mixing"
    print(f"\n| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    passed = [study("`nuts`", probdr.nuts, noise) for noise in (0.05, 0.5)]
    for engine in (probdr.laplace, probdr.svi):
        for noise in (0.05, 0.5):
            study(f"`{engine.__name__}`", engine, noise)
    return all(passed) & (not study("`nuts`, with a third dimension of deviation 0.5", probdr.nuts, 0.05, depth=0.5))
