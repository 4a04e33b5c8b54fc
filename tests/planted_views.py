"""Three views of planted factors: two in all of them, one in the first two, and one in each alone."""

import numpy as np
from scipy import special

WIDTHS = {"a": 60, "b": 40, "c": 20}
PATTERN = np.array([[1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 1, 0], [1, 1, 0, 0, 0, 1]], bool)
"""Which views have which factors."""


def plant(rng, n=150, widths=WIDTHS, pattern=PATTERN):
    """The complete views, each view's loadings, and z. Loadings are standard normal, and the noise 0.7 to 1.4."""
    z = rng.normal(size=(n, pattern.shape[1]))
    loadings = {
        name: rng.normal(size=(d, len(own))) * own for (name, d), own in zip(widths.items(), pattern, strict=True)
    }
    noise = {name: rng.uniform(0.7, 1.4, d) for name, d in widths.items()}
    views = {name: z @ own.T + noise[name] * rng.normal(size=(n, len(own))) for name, own in loadings.items()}
    return views, loadings, noise, z


def with_gaps(rng, views, share=0.2):
    return {name: np.where(rng.random(own.shape) < share, np.nan, own) for name, own in views.items()}


def without_third(views):
    """The last view is absent from a third of the samples."""
    is_absent = np.arange(len(views["c"])) % 3 == 0
    return views | {"c": np.where(is_absent[:, None], np.nan, views["c"])}


def with_discrete(rng, views, loadings, z):
    """The second view is binary, and the third is of counts, whose loadings are halved."""
    binary = rng.random((len(z), len(loadings["b"]))) < special.expit(z @ loadings["b"].T)
    return views | {"b": binary, "c": rng.poisson(np.exp(1 + z @ loadings["c"].T / 2))}


def has_pattern(fit, pattern=PATTERN):
    """Whether the fit has just those factors, each of which explains under 0.5% of a view that lacks it."""
    shares = np.asarray(fit.explained_variance_ratio)[:, : fit.n_active]
    is_clear = np.all((shares > 0.01) | (shares < 0.005))
    return is_clear and sorted(map(tuple, (shares > 0.01).T)) == sorted(map(tuple, pattern.T))
