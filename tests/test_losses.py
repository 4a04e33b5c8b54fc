import jax
import numpy as np
import pytest
import scipy.linalg
from scipy import integrate, special, stats
from scipy.spatial.distance import cdist
from support import assert_close, finite_difference, pairs_of

import probdr
from probdr import losses

N = 801  # Two blocks, the second of them short.
Y = np.arange(N) % 3
NEIGHBORS = (np.arange(N)[:, None] + np.array([3, 6])) % N
SUPERVISED = {
    "pull_push": lambda z, y=Y: losses.pull_push(z, y, push=1.5),
    "mmc": lambda z, y=Y: losses.mmc(z, y),
    "nca": lambda z, y=Y: losses.nca(z, y),
    "lmnn": lambda z, y=Y: losses.lmnn(z, y, NEIGHBORS, push=0.3),
}
LOSSES = SUPERVISED | {name: getattr(losses, name) for name in ("kurtosis", "negentropy", "mutual_information")}


@pytest.fixture
def z(rng):
    return (rng.laplace(size=(N, 4)) + np.eye(3, 4)[Y]) @ (np.eye(4) + rng.uniform(-0.3, 0.3, (4, 4)))


def log_cosh(u):
    return np.logaddexp(u, -u) - np.log(2)


def gaussian_mean(function):
    return integrate.quad(lambda u: function(u) * stats.norm.pdf(u), -12, 12)[0]


def by_definition(z):
    squared, same, (similar, dissimilar) = cdist(z, z, "sqeuclidean"), Y[:, None] == Y, pairs_of(Y)
    near, far, steps = squared[*similar.T], squared[*dissimilar.T], z[similar[:, 0]] - z[similar[:, 1]]
    pulls = np.take_along_axis(squared, NEIGHBORS, axis=1)
    margins = np.maximum(1 + pulls[:, :, None] - squared[:, None], 0) * ~same[:, None]
    u, correlation, gamma = stats.zscore(z), np.corrcoef(z.T), gaussian_mean(log_cosh)
    white, overlap = u @ np.linalg.inv(scipy.linalg.sqrtm(correlation)), -np.log(np.linalg.det(correlation)) / 2
    variance = gaussian_mean(lambda u: (log_cosh(u) - gamma) ** 2) - gaussian_mean(lambda u: u * np.tanh(u)) ** 2 / 2
    return {
        "pull_push": near.mean() - 1.5 * far.mean() + np.sum((steps.T @ steps / len(steps)) ** 2) / 2,
        "mmc": -np.sqrt(far / near.mean()).mean(),
        "nca": -np.sum(special.softmax(-squared - np.diag(np.full(N, np.inf)), axis=1) * same) / N,
        "lmnn": (0.7 * pulls.sum() + 0.3 * margins.sum()) / N,
        "kurtosis": overlap - np.sum(stats.kurtosis(white) ** 2) / 48,
        "negentropy": overlap - np.sum((log_cosh(white).mean(axis=0) - gamma) ** 2) / (2 * variance),
        "mutual_information": overlap - 1.5 * np.abs(log_cosh(u).mean(axis=0) - gamma).sum(),
    }


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_is_its_definition_whatever_the_offset(z, name):
    moved = (z + 1e4).astype("f4")
    assert_close(LOSSES[name](moved), by_definition(moved.astype(float))[name], 1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_are_right_and_finite_at_coincident_points(z, rng, x64, name):
    z[1] = z[3] = z[0]
    direction = rng.normal(size=z.shape)
    slope = jax.grad(LOSSES[name])(z)
    assert_close(np.vdot(slope, direction), finite_difference(LOSSES[name], z, direction, 1e-8), 1e-3)


@pytest.mark.parametrize("name", SUPERVISED)
def test_labels_may_be_traced_integers_and_a_bad_row_gives_nan(z, name):
    traced = jax.jit(SUPERVISED[name])
    assert_close(traced(z, 1000 * Y - 7), SUPERVISED[name](z, np.array(["a", "b", "c"])[Y]), 1e-5)
    z[5, 1] = np.nan
    assert np.isnan(traced(z, 1000 * Y - 7))


def test_listed_pairs_and_squared_distances(z):
    similar, dissimilar = np.array([(0, 3), (1, 4)]), np.array([(0, 1), (2, 7), (0, 1)])
    squared = cdist(z, z, "sqeuclidean")
    near, far, pairs = squared[*similar.T].mean(), squared[*dissimilar.T], probdr.Pairs(similar, dissimilar)
    assert_close(losses.mmc(z, pairs), -np.sqrt(far / near).mean(), 1e-5)
    assert_close(losses.mmc(z, pairs, squared=True), -far.mean() / near, 1e-5)


def test_target_neighbours_are_the_nearest_of_the_class(z):
    apart = np.where(Y[:, None] == Y, cdist(z, z), np.inf)
    assert np.array_equal(losses.target_neighbors(z, Y, 4), apart.argsort(axis=1)[:, 1:5])


def test_a_row_that_lacks_neighbours_under_tracing_names_itself():
    found = jax.jit(lambda x, y: losses.target_neighbors(x, y, 2))(np.arange(4.0)[:, None], np.array([0, 1, 0, 0]))
    assert found.tolist() == [[2, 3], [1, 1], [3, 0], [2, 0]]


@pytest.mark.parametrize("neighbors", [NEIGHBORS + N, (NEIGHBORS + 1) % N])
def test_a_neighbour_must_be_a_row_of_the_same_class(z, neighbors):
    with pytest.raises(ValueError, match="no row of its class"):
        losses.lmnn(z, Y, neighbors)
    assert np.isnan(jax.jit(losses.lmnn)(z, Y, neighbors))


def test_every_loss_has_a_docstring():
    assert all(getattr(losses, name).__doc__ for name in losses.__all__)
