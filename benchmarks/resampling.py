"""The bootstrap's coverage for CCA, Fisher's discriminant and ICA, against their values in the population."""

import functools
import warnings

import data
import numpy as np

import probdr

CORRELATIONS = np.array([0.9, 0.6, 0.3, 0, 0])
CLASS_MEANS = np.array([[-2, -0.6, 0, 0, 0], [0, 1.2, 0, 0, 0], [2, -0.6, 0, 0, 0]])


def holds(interval, truth):
    return np.asarray((interval[0] <= truth) & (truth <= interval[1]))


def of_the_axes(post, x):
    """Coverage of the first two components, which are the unit vectors, and of new rows' coordinates along each."""
    k = post.model.n_components
    axes = np.eye(k, 5) * np.sign(np.diagonal(post.reference.components))[:, None]
    components, coordinates = holds(post.interval("components"), axes), holds(post.embed(x).interval(0.9), x @ axes.T)
    return [*components.mean(axis=1)[:2], *coordinates.mean(axis=0)[:2]]


def cca(rng, n):
    x = rng.normal(size=(n, 5))
    y = CORRELATIONS * x + np.sqrt(1 - CORRELATIONS**2) * rng.normal(size=(n, 5))
    post = probdr.bootstrap(probdr.CCA(5), x, y, key=int(rng.integers(2**31)))
    return [*holds(post.interval("correlations"), CORRELATIONS)[:4], *of_the_axes(post, rng.normal(size=(50, 5)))]


def fisher(rng, n):
    y, new = rng.integers(3, size=n), CLASS_MEANS[rng.integers(3, size=50)] + rng.normal(size=(50, 5))
    x = CLASS_MEANS[y] + rng.normal(size=(n, 5))
    post = probdr.bootstrap(probdr.FisherDiscriminant(2), x, y, key=int(rng.integers(2**31)))
    return [*holds(post.interval("eigenvalues"), CLASS_MEANS.var(axis=0)[:2]), *of_the_axes(post, new)]


def ica(contrast, rng, n):
    x, matrix = data.mixture(rng, n, 4)
    post = probdr.bootstrap(probdr.ICA(4, contrast=contrast), x, key=int(rng.integers(2**31)))
    match, new = np.round(post.reference.components @ matrix).T, data.sources(rng, 50, 4)
    sources = holds(post.embed(new @ matrix.T).interval(0.9), new @ match)
    return holds(post.interval("loadings"), matrix @ match).mean(), sources.mean()


def coverage(trial, n, n_datasets):
    rng = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore", category=probdr.DataWarning):
        return np.mean([trial(rng, n) for _ in range(n_datasets)], axis=0)


def bootstraps():
    axes = ["First component", "Second", "First coordinate", "Second"]
    sizes = {cca: [f"ρ = {rho:g}" for rho in CORRELATIONS[:4]], fisher: ["First eigenvalue", "Second"]}
    results = {}
    for trial, names in sizes.items():
        print(f"\n| {trial.__name__}: n | {' | '.join(names + axes)} |\n" + "|---" * (len(names) + 5) + "|")
        for n in (50, 500):
            results[trial, n] = coverage(trial, n, 1000)
            print(f"| {n} | {' | '.join(f'{share:.2f}' for share in results[trial, n])} |", flush=True)
    return min(results[cca, 50][:2]) >= 0.85


def mixing():
    print("\n| Contrast | Mixing matrix | New rows' sources |\n|---|---|---|")
    results = []
    for contrast in ("mutual_information", "negentropy", "kurtosis"):
        results.append(coverage(functools.partial(ica, contrast), 1000, 200))
        print(f"| `{contrast}` | {' | '.join(f'{share:.2f}' for share in results[-1])} |", flush=True)
    return np.min(results) >= 0.85
