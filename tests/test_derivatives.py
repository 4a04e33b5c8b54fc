"""The derivatives of the iterative fits, against central differences of the fits themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mixed_tables import Planted
from own_models import CountFactors, NormalFactors, planted_counts
from scipy.spatial.distance import pdist
from support import (
    assert_close,
    batched_lapack_calls,
    finite_difference,
    planted,
    planted_ratings,
    two_views,
    with_covariance,
)

import probdr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::probdr.DataWarning")]

STEP = 1e-4


def hiding(rng, x, share=0.15):
    """A function that makes the same gaps in any table of this shape."""
    hidden = rng.random(x.shape) < share
    return lambda own: probdr.Masked(jnp.where(hidden, jnp.nan, own))


def weights_for(rng, x):
    return rng.uniform(0.5, 2, len(x))


def questionnaire(rng):
    loadings = np.kron(np.eye(2), np.ones((4, 1))) + 0.3 * rng.normal(size=(8, 2))
    return 3 + rng.normal(size=(200, 2)) * [1.3, 1] @ loadings.T + rng.uniform(0.6, 1, 8) * rng.normal(size=(200, 8))


# Each case gives a fit as a function of `tol` and of some arrays, a tight `tol`, and those arrays.
def ppca_with_gaps(rng):
    hide = hiding(rng, x := planted(rng))
    model = probdr.PPCA(2, standardize=True)
    return lambda tol, x, w: model.replace(tol=tol).fit(hide(x), weights=w), 1e-18, (x, weights_for(rng, x))


def promax_with_gaps(rng):
    hide = hiding(rng, x := questionnaire(rng))
    model = probdr.FactorAnalysis(2, rotation="promax")
    return lambda tol, x, w: model.replace(tol=tol).fit(hide(x), weights=w), 1e-18, (x, weights_for(rng, x))


def varimax_of_a_heywood_case(rng):
    """The first column would need a negative noise variance, which is held at its floor."""
    block = np.array([[1, 0.8, 0.8, 0.5], [0.8, 1, 0.5, 0.4], [0.8, 0.5, 1, 0.3], [0.5, 0.4, 0.3, 1]])
    x = with_covariance(
        rng, 200, np.block([[block, np.full((4, 3), 0.1)], [np.full((3, 4), 0.1), 0.5 + np.eye(3) / 2]])
    )
    model = probdr.FactorAnalysis(2, rotation="varimax")
    assert model.fit(x).info.status == probdr.Status.DEGENERATE
    return lambda tol, x: model.replace(tol=tol).fit(x), 1e-18, (x,)


def pcca_with_gaps(rng):
    x, y = two_views(rng, 200)
    hide, hide_y = hiding(rng, x), hiding(rng, y)

    def fit(tol, x, y, w):
        return probdr.PCCA(2, tol=tol).fit(hide(x), hide_y(y), weights=w)

    return fit, 1e-18, (x, y, weights_for(rng, x))


def ica_of_fewer_sources_than_columns(rng):
    x = rng.laplace(size=(400, 3)) @ rng.normal(size=(3, 5)) + 0.1 * rng.normal(size=(400, 5))
    return lambda tol, x, w: probdr.ICA(3, tol=tol).fit(x, weights=w), 1e-12, (x, weights_for(rng, x))


def ica_of_uncorrelated_sources(rng):
    x = rng.laplace(size=(400, 3)) @ rng.normal(size=(3, 3))
    return lambda tol, x: probdr.ICA(3, contrast="negentropy", tol=tol).fit(x), 1e-12, (x,)


def nca(rng):
    """Each row has a twin of another class close by, so a map that is too sharp loses, and the optimum is finite."""
    y = np.arange(90) % 3
    x = rng.normal(size=(90, 3)) * [0.5, 0.7, 1] + np.array([[0, 0, 0], [4, 0, 0], [1, 3, 0]])[y]
    x, y = np.vstack([x, x[::2] + 0.01 * rng.normal(size=(45, 3))]), np.r_[y, (y[::2] + rng.integers(1, 3, 45)) % 3]
    return lambda tol, x: probdr.NCA(2, tol=tol).fit(x, y), 1e-16, (x,)


def metric_mds_of_rows(rng):
    """The first five rows come twice."""
    x = rng.normal(size=(20, 4)) * [3, 2, 1, 0.5]
    return lambda tol, x: probdr.MDS(2, tol=tol).fit(jnp.vstack([x, x[:5]])), 1e-16, (x,)


def sammon_of_weighted_distances(rng):
    d = pdist(rng.normal(size=(20, 4)) * [3, 2, 1, 0.5])

    def fit(tol, d, w):
        return probdr.MDS(2, kind="sammon", tol=tol).fit(probdr.Distances(d, weights=w))

    return fit, 1e-16, (d, weights_for(rng, d))


def ratings_with_components_that_the_ridge_has_zeroed(rng):
    hide = hiding(rng, x := planted_ratings(rng, share=1)[0], 0.5)

    def fit(tol, x, ridge, bias_ridge):
        return probdr.MatrixFactorization(4, ridge=ridge, bias_ridge=bias_ridge, tol=tol).fit(hide(x), key=0)

    return fit, 1e-13, (x, np.array(6.0), np.array(2.0))


def ratings_that_choose_their_ridges(rng):
    hide = hiding(rng, x := planted_ratings(rng, share=1)[0], 0.5)
    return lambda tol, x: probdr.MatrixFactorization(2, tol=tol).fit(hide(x), key=0), 1e-13, (x,)


def a_model_of_counts(rng):
    """Past three dimensions the nodes are random, and turn with the frame. `init` holds that as the derivative does."""
    x = planted_counts(rng, 100, 10, 4)[0]
    start = CountFactors(4).fit(x, key=0)

    def fit(tol, w, width, mean_scale):
        return CountFactors(4, width=width, mean_scale=mean_scale, tol=tol).fit(x, weights=w, init=start)

    return fit, 1e-20, (weights_for(rng, x), np.array(0.8), np.array(1.0))


def a_model_of_normal_cells(rng):
    hide = hiding(rng, x := questionnaire(rng))
    return lambda tol, x: NormalFactors(2, tol=tol).fit(hide(x), key=0), 1e-16, (x,)


def a_mixed_table_in_its_offsets_and_weights(rng):
    truth, offset = Planted.at_random(rng, ["normal", "ordinal", "poisson"] * 2, 1), 0.3 * rng.normal(size=150)
    truth.loadings = 0.4 + np.abs(truth.loadings) / 2
    table = truth.simulate(rng, 150, 0.1, offset=offset)[0]
    model = probdr.GeneralizedFactorAnalysis(1, likelihood=truth.likelihoods)

    def fit(tol, offset, w):
        return model.replace(tol=tol).fit(probdr.Table(table, offset=offset), weights=w)

    return fit, 1e-17, (offset, weights_for(rng, offset))


CASES = [
    ppca_with_gaps,
    promax_with_gaps,
    varimax_of_a_heywood_case,
    pcca_with_gaps,
    ica_of_fewer_sources_than_columns,
    ica_of_uncorrelated_sources,
    nca,
    metric_mds_of_rows,
    sammon_of_weighted_distances,
    ratings_with_components_that_the_ridge_has_zeroed,
    ratings_that_choose_their_ridges,
    pytest.param(a_model_of_counts, marks=pytest.mark.exhaustive),
    a_model_of_normal_cells,
    pytest.param(a_mixed_table_in_its_offsets_and_weights, marks=pytest.mark.exhaustive),
]


def results_of(fit):
    return fit._parameters | {"objective": fit.info.objective}


@pytest.mark.parametrize("name", CASES, ids=lambda case: case.__name__)
def test_forward_mode_in_float64_and_a_vmap_of_grad_in_float32_agree_with_differences(name, rng):
    fit, tight, inputs = name(rng)
    directions = [
        tuple(rng.normal(size=own.shape) * (i == j) for j, own in enumerate(inputs)) for i in range(len(inputs))
    ]
    with jax.enable_x64(True):
        results = jax.jit(lambda *inputs: results_of(fit(tight, *inputs)))
        forward, differences = jax.jit(lambda direction: jax.jvp(results, inputs, direction)[1]), []
        for direction in directions:
            ends = [results(*(x + h * v for x, v in zip(inputs, direction, strict=True))) for h in (STEP, -STEP)]
            differences.append(jax.tree.map(lambda a, b: np.asarray(a - b) / (2 * STEP), *ends))
            assert_close(forward(tuple(map(np.asarray, direction))), differences[-1], 1e-4)

    def along(inputs, difference):
        """Each result's component along its own true change. The derivative of each such term is 1."""
        own = results_of(fit(None, *inputs))
        return sum(jnp.vdot(own[name], unit) for name, unit in difference.items())

    moved = [{name: own for name, own in each.items() if own.any()} for each in differences]
    units = [
        {name: own / np.sum(own**2) / len(some) if name in some else own for name, own in each.items()}
        for each, some in zip(differences, moved, strict=True)
    ]
    inputs, stacked = [own.astype("f4") for own in inputs], jax.tree.map(lambda *own: np.stack(own, dtype="f4"), *units)
    traced = jax.jit(jax.vmap(jax.grad(along), (None, 0))).trace(inputs, stacked)
    assert list(batched_lapack_calls(traced.jaxpr)) == []
    slopes = traced.lower().compile()(inputs, stacked)
    assert_close([np.vdot(slopes[i][i], own[i]) for i, own in enumerate(directions)], [1.0] * len(inputs), 0.02)


def test_in_a_stack_only_the_fits_with_an_isolated_optimum_have_a_derivative(rng):
    """A factor of two columns fixes only the product of its loadings, and a spare one can take any column's noise."""
    x = questionnaire(rng)
    one_factor = with_covariance(rng, 200, np.outer(*[np.linspace(0.5, 1, 8)] * 2) + np.eye(8))
    doublet = with_covariance(rng, 200, np.cov(one_factor.T) + np.outer(*[np.eye(8)[0] + np.eye(8)[1]] * 2))
    tables = np.stack([x, doublet, one_factor, x * np.nan, x])
    weights = np.ones((5, 200))
    weights[4, 0] = 0

    def total(x, weights, tol=None):
        return jnp.sum(probdr.FactorAnalysis(2, tol=tol).fit(x, weights=weights).uniquenesses)

    in_rows, in_weights = jax.jit(jax.vmap(jax.grad(total, (0, 1))))(tables, weights)
    assert np.isfinite(in_rows[::4]).all()
    assert np.isnan(in_rows[1:4]).all()
    with jax.enable_x64(True):  # A row of no weight is out of the fit, and still has a derivative in that weight.
        difference = (total(x, weights[4] + STEP * np.eye(200)[0], 1e-18) - total(x, weights[4], 1e-18)) / STEP
    assert_close(in_weights[4, 0], difference, 0.02)


def test_a_noise_variance_that_is_small_but_not_zero_is_free_to_move(rng, x64):
    loadings = np.array([1, 0.8, 0.7, 0.6, 0.7])
    x = with_covariance(rng, 60, np.outer(loadings, loadings) + np.diag([3e-4, 0.5, 0.5, 0.5, 0.5]))
    noise, direction = (
        jax.jit(lambda x: probdr.FactorAnalysis(1, tol=1e-20).fit(x).noise_variance),
        rng.normal(size=x.shape),
    )
    assert_close(jax.jvp(noise, (x,), (direction,))[1], finite_difference(noise, x, direction, STEP), 1e-4)


def test_a_fit_that_stopped_early_or_whose_map_grows_for_ever_has_nan_derivatives(rng):
    x, y = rng.normal(size=(30, 3)) + 8 * np.eye(3)[np.arange(30) % 3], np.arange(30) % 3
    for fit in (probdr.MDS(2, max_iter=2).fit, lambda x: probdr.NCA(2).fit(x, y)):
        assert np.isnan(jax.jit(lambda x, fit=fit: jax.jvp(lambda x: fit(x).info.objective, (x,), (x,))[1])(x))


def test_a_derivative_that_does_not_exist_is_refused(rng):
    x = planted(rng)
    with pytest.raises(TypeError, match="no second"):
        jax.make_jaxpr(jax.hessian(lambda t: probdr.MDS(2).fit(t * x).stress))(1.0)
    with pytest.raises(TypeError, match="Poisson are discrete"):
        jax.make_jaxpr(jax.grad(lambda x: CountFactors(1).fit(x, key=0).info.objective))(planted_counts(rng)[0])
    with pytest.raises(TypeError, match=r"Ordinal MDS\.fit has no derivative"):
        jax.grad(lambda x: probdr.MDS(2, kind="ordinal").fit(x).stress)(x)
    with pytest.raises(TypeError, match=r"LMNN\.fit has no derivative"):
        jax.grad(lambda push: probdr.LMNN(2, push=push).fit(x, np.arange(60) % 3).info.objective)(0.5)
