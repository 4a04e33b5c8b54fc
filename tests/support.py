"""Planted data, and plain NumPy versions of what probdr computes."""

import inspect

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from numpy.testing import assert_allclose
from numpyro.diagnostics import effective_sample_size
from scipy.optimize import brentq, isotonic_regression
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.special import entr, rel_entr, softmax
from scipy.stats import multivariate_normal

import probdr

BUILT_IN_MODELS = [
    own
    for own in vars(probdr).values()
    if inspect.isclass(own) and issubclass(own, probdr.Model) and not inspect.isabstract(own)
]
LAPACK = {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "qr"}
LAPACK |= {"schur", "svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}


def planted(rng, n=60, d=6, k=2, noise=0.4):
    """Rows with k clear components of distinct sizes, and a mean that is not zero."""
    axes = np.linalg.qr(rng.normal(size=(d, k)))[0]
    signal = rng.normal(size=(n, k)) * np.linspace(4, 2, k) @ axes.T
    return signal + noise * rng.normal(size=(n, d)) + rng.normal(size=d)


def two_views(rng, n=80, correlations=(0.9, 0.6), d=4, d_y=3):
    """Views with these canonical correlations in the population, each mixed and moved off zero."""
    rho = np.pad(correlations, (0, d_y - len(correlations)))
    u = rng.normal(size=(n, d))
    v = rho * u[:, :d_y] + np.sqrt(1 - rho**2) * rng.normal(size=(n, d_y))
    return [w @ (np.eye(m) + rng.uniform(-0.4, 0.4, (m, m))) + rng.normal(size=m) for w, m in [(u, d), (v, d_y)]]


def in_classes(rng, sizes=(30, 40, 50), d=5):
    """Rows with one correlated covariance, and their labels."""
    codes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    means = np.eye(len(sizes), d, -1) * np.linspace(7, 2, d)
    x = (rng.normal(size=(len(codes), d)) + means[codes]) @ (np.eye(d) + rng.uniform(-0.4, 0.4, (d, d)))
    return x + 3, np.array(["cat", "owl", "yak", "zebu"])[codes]


def pairs_of(y):
    """Every pair of rows with one label, and every pair with two."""
    pairs = np.transpose(np.triu_indices(len(y), 1))
    return pairs[y[pairs[:, 0]] == y[pairs[:, 1]]], pairs[y[pairs[:, 0]] != y[pairs[:, 1]]]


def planted_topics(rng, n=200, n_words=30, k=3, length=80, prior=0.3):
    """Counts, their topics and their proportions. Each topic has words of its own, and all share the last few."""
    own = np.arange(n_words) // (n_words // (k + 1)) == np.arange(k)[:, None]
    topics = (own | ~own.any(axis=0) * (rng.random(own.shape) < 0.7)) * rng.uniform(0.5, 2, own.shape)
    topics /= topics.sum(axis=1, keepdims=True)
    z = rng.dirichlet(np.zeros(k) + prior, n)
    return rng.multinomial(length, z @ topics), topics, z


def planted_ratings(rng, n_users=60, n_items=40, k=2, share=0.5, noise=0.3):
    """A table with NaN in its gaps, and the whole of it without noise."""
    products = rng.normal(size=(n_users, k)) @ rng.normal(size=(k, n_items))
    truth = 3 + products + 0.5 * rng.normal(size=(n_users, 1)) + 0.5 * rng.normal(size=n_items)
    return punch(rng, truth + noise * rng.normal(size=truth.shape), 1 - share), truth


def with_covariance(rng, n, covariance):
    """Centred rows with exactly this covariance, at divisor n."""
    white, axes = with_spectrum(rng, n, len(covariance), np.full(len(covariance), np.sqrt(n)))
    return white @ axes @ np.linalg.cholesky(covariance).T


def assert_parallel(actual, expected, tol):
    """Each row agrees up to its sign."""
    assert_close(actual, expected * np.sign(np.sum(np.asarray(actual) * expected, axis=1))[:, None], tol)


def with_spectrum(rng, n, d, singular_values):
    """A centred matrix with exactly these singular values, and its right singular vectors."""
    rank = len(singular_values)
    left = rng.normal(size=(n, rank))
    left, right = np.linalg.qr(left - left.mean(axis=0))[0], np.linalg.qr(rng.normal(size=(d, rank)))[0]
    return left * singular_values @ right.T, right


def punch(rng, x, share=0.2):
    return np.where(rng.random(x.shape) < share, np.nan, x)


def ppca_with(loadings, noise_variance, mean=None):
    """A PPCAFit with these parameters, stacked if they are."""
    loadings = np.asarray(loadings, float)
    *stack, d, k = loadings.shape
    info = probdr.Info(np.int32(0), np.int32(0), np.float32(0))
    mean = np.zeros((*stack, d)) if mean is None else mean
    noise_variance = np.broadcast_to(noise_variance, stack)
    return probdr.PPCAFit(probdr.PPCA(k), info, None, mean, np.ones((*stack, d)), loadings, noise_variance)


def dense_gaussian(fit):
    """A PPCA fit's mean, covariance, and covariance with z, in the data's units."""
    scale, loadings = np.asarray(fit.scale, float), np.asarray(fit.loadings, float)
    cross = scale[:, None] * loadings
    return np.asarray(fit.mean, float), cross @ cross.T + float(fit.noise_variance) * np.diag(scale**2), cross


def dense_log_density(x, mean, cov):
    """The log-density of each row's observed cells."""
    seen = ~np.isnan(x)
    return np.array(
        [
            multivariate_normal.logpdf(r[o], mean[o], cov[o][:, o]) if o.any() else 0
            for r, o in zip(x, seen, strict=True)
        ]
    )


def numpy_stress(z, pairs, weights=1, kind="metric"):
    """For distances and weights in `pdist`'s order."""
    weights = weights * ~np.isnan(pairs)
    lengths, pairs, weights = (own[weights > 0] for own in (pdist(z), pairs, weights))
    if kind == "sammon":
        return np.sum(weights * (lengths - pairs) ** 2 / pairs) / (weights @ pairs)
    if kind == "metric":
        return np.sqrt(weights @ (lengths - pairs) ** 2 / (weights @ pairs**2))
    lengths, weights = (own[np.lexsort((lengths, pairs))] for own in (lengths, weights))
    return np.sqrt(weights @ (lengths - isotonic_regression(lengths, weights=weights).x) ** 2 / (weights @ lengths**2))


def numpy_affinities(x, perplexity, conditional=False):
    """t-SNE's (n, n) P, over each row's 3 × `perplexity` nearest others."""
    chances = np.zeros((len(x), len(x)))
    for own, squared in zip(chances, cdist(x, x, "sqeuclidean") + np.diag(np.full(len(x), np.inf)), strict=True):
        near = np.argsort(squared)[: 3 * perplexity]
        logs = -squared[near] / squared[near].mean()
        root = brentq(lambda t, logs=logs: entr(softmax(np.exp(t) * logs)).sum() - np.log(perplexity), -9, 12)
        own[near] = softmax(np.exp(root) * logs)
    return chances if conditional else (chances + chances.T) / (2 * len(x))


def numpy_divergence(z, p):
    odds = squareform(1 / (1 + pdist(z, "sqeuclidean")))
    return rel_entr(p, odds / odds.sum()).sum()


def assert_close(actual, expected, tol):
    """Each leaf agrees to `tol` of its largest entry."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(e)
        assert_allclose(a, e, rtol=0, atol=tol * np.max(np.abs(e), initial=0), equal_nan=False)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, e, strict=True)


def assert_same_distribution(ours, theirs):
    """Two sets of (chain, draw, feature) draws have the same means and variances, within Monte Carlo error."""

    def mean_and_error(draws):
        return draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)) / np.sqrt(effective_sample_size(draws))

    centre = ours.mean(axis=(0, 1))
    for power in (1, 2):
        (a, a_error), (b, b_error) = (mean_and_error((draws - centre) ** power) for draws in (ours, theirs))
        assert np.max(np.abs(a - b) / np.hypot(a_error, b_error)) < 4


def parameters(fit):
    if isinstance(fit, probdr.LatentFit):
        return fit._parameters
    return {
        name: value
        for name, value in vars(fit).items()
        if name not in ("model", "info", "columns", "columns_y", "classes", "users", "items")
        and name not in ("_layout", "_schema", "_is_bounded")
    }


def finite_difference(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def batched_lapack_calls(jaxpr):
    """The factorisations that a CPU would run on a stack of matrices, any two of which could deadlock."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in LAPACK and equation.invars[0].aval.ndim > 2:
            yield equation.primitive.name
        inner = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [inner[next((i for i, own in enumerate(platforms) if own and "cpu" in own), -1)]]
        for own in inner:
            yield from batched_lapack_calls(own)
