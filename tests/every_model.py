"""Every model, with a small table that suits it, for the suites that run across them all."""

import functools
import inspect

import numpy as np
from own_models import NormalFactors
from support import BUILT_IN_MODELS, planted

import probdr

MODELS = [*BUILT_IN_MODELS, NormalFactors]
SPARSE = probdr.LatentDirichletAllocation, probdr.MatrixFactorization
METRICS = probdr.PullPush, probdr.MMC, probdr.NCA, probdr.LMNN
GRAPHS = probdr.Isomap, probdr.LLE, probdr.MVU, probdr.TSNE, probdr.UMAP
SHORT = {
    "gibbs": {"n_warmup": 5, "n_draws": 4, "n_chains": 2},
    "nuts": {"n_warmup": 10, "n_draws": 4, "n_chains": 2},
    "svi": {"n_steps": 5, "n_draws": 4},
    "laplace": {"n_draws": 4},
    "bootstrap": {"n_draws": 4},
}


def of_two(cls):
    """The model of two components, with its defaults. But GPLVM's take thousands of steps, each of a real size."""
    return cls(2, n_inducing=6, tol=0.01) if cls is probdr.GPLVM else cls(2)


def suited(model, x):
    """The table in float32: as counts for topics, with two sources for ICA, and in three classes for a metric.

    Where the components are a bound, it has one factor, so that one of two is left over.
    """
    if isinstance(model, probdr.LatentDirichletAllocation):
        x = np.round(np.maximum(3 * x, 0))
    if isinstance(model, probdr.ICA):
        x = (
            np.sign(np.sin(1000 * x[..., :2]))
            @ np.array([[3, 1, 0, 2, -1, 1], [1, -2, 1, 0, 1, 0.5]])[:, : x.shape[-1]]
            + x / 30
        )
    if isinstance(model, probdr.GroupFactorAnalysis):
        x = x[..., :1] + np.sin(1000 * x)
    if isinstance(model, METRICS):
        x = x + 2 * np.eye(3, x.shape[-1])[np.arange(x.shape[-2]) % 3]
    return x.astype("f4")


def named(model, table):
    """A DataFrame as the model takes it."""
    if not isinstance(model, probdr.MatrixFactorization):
        return table
    cells = table.melt(ignore_index=False)
    return probdr.Ratings(cells.index, cells["variable"], cells["value"])


def second_view(n):
    return (np.random.default_rng(1).normal(size=(n, 3)).astype("f4"),)


def labels(n):
    return (probdr.Labels(np.array(["cat", "owl", "yak"])[np.arange(n) % 3]),)


@functools.cache
def y_for(cls):
    """What the model needs beside x, as its own error says."""
    if "y" not in inspect.signature(cls.fit).parameters:
        return lambda n: ()
    try:
        cls(2).fit(suited(cls(2), planted(np.random.default_rng(0))), key=0)
    except TypeError as error:
        return second_view if "two views" in str(error) else labels
    return lambda n: ()


def fit_to(model, x, key=0):
    return model.fit(x, *y_for(type(model))(np.shape(x)[0]), key=key)


def in_few_steps(model):
    """A long search amplifies rounding. The metric learners' own file compares the losses that whole ones reach."""
    return model.replace(tol=1) if isinstance(model, probdr.MMC | probdr.NCA | probdr.LMNN | probdr.GPLVM) else model


def agreement(model, usual):
    """Two searches that each stop 1e-5 nats short can be 2√(2e-5) posterior deviations apart, and those are under 1.

    GPLVM takes at least 200 random steps of 0.1, which magnify rounding. Two runs must agree to a tenth of one step.
    """
    if isinstance(model, probdr.GPLVM):
        return 0.01
    return 2 * 2e-5**0.5 if isinstance(model, probdr.LatentModel) else usual
