"""Each likelihood against SciPy's, at ordinary values and at those where the plain formulas lose their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mixed_tables import KINDS, LEVELS, Planted
from scipy import stats
from support import assert_close

from probdr._data.rows import Rows
from probdr._models.linear_latent.generalized.layout import Layout
from probdr._models.linear_latent.generalized.predictor import Predictor, column_information


def predictor_of(truth):
    codes = tuple(tuple(map(float, LEVELS.get(name, ()))) for name in truth.likelihoods)
    fields = {name: jnp.asarray(own) for name, own in vars(truth).items() if name != "likelihoods"}
    return Predictor.of_parameters(Layout(tuple(truth.likelihoods), codes), fields)


@jax.jit
def log_likelihoods(predictor, x, z):
    batch = predictor.layout.batch(Rows(x))
    likelihood = predictor.given(batch)
    return likelihood.log_joint(z.T[:, None])[0] + jnp.sum(z**2, 1) / 2 + likelihood.log_constant() + batch.log_jacobian


@pytest.mark.parametrize("dispersion", [None, 1e-9, 1e-3, 30])
def test_counts_keep_their_digits_at_any_size(dispersion):
    truth = Planted.at_random(np.random.default_rng(0), ["negative_binomial" if dispersion else "poisson"], 1)
    truth.mean[:], truth.loadings[:], truth.dispersion[:] = 0, 1, dispersion or 0
    counts = np.array([0, 0, 1, 2, 9, 300, 1e6, 1e6 + 2000, 0, 40])
    z = np.log([1e-8, 3, 1, 0.01, 12, 280, 1e6, 1e6, 500, 1e-4]).astype("f4")[:, None]
    expected = next(truth.distributions(z.astype(float))).logpmf(counts)
    np.testing.assert_allclose(log_likelihoods(predictor_of(truth), counts[:, None], z), expected, 2e-4, 2e-5)


@pytest.mark.parametrize("freedom", [2.001, 5, 1e7])
def test_students_t_runs_from_heavy_tails_to_the_normal(freedom):
    truth = Planted.at_random(np.random.default_rng(0), ["student_t"], 1)
    truth.degrees_of_freedom[:], x, z = freedom, np.array([0, -3, 40.0]), np.zeros((3, 1))
    expected = next(truth.distributions(z)).logpdf(x)
    np.testing.assert_allclose(log_likelihoods(predictor_of(truth), x[:, None], z), expected, 1e-5, 1e-5)


@pytest.mark.slow
def test_the_derivatives_in_closed_form_are_those_of_the_log_likelihood(rng, x64):
    truth = Planted.at_random(rng, KINDS)
    table, z = truth.simulate(rng, 12, 0.2)
    predictor = predictor_of(truth)
    batch = predictor.layout.batch(Rows(np.nan_to_num(table.values), ~np.isnan(table.values)))

    @jax.jit
    def in_z(z):
        likelihood = predictor.given(batch)
        slope = jax.grad(lambda z: likelihood.log_joint(z[:, None]).sum())
        bends = [jax.jvp(slope, (z,), (jnp.outer(axis, jnp.ones(12)),))[1] for axis in np.eye(2)]
        return likelihood.derivatives(z, exact=True)[1:], (slope(z), -jnp.stack(bends))

    def total(free):
        likelihood = Predictor.of_free(predictor.layout, free).given(batch)
        return jnp.sum(likelihood.log_joint(z.T[:, None])[0] + likelihood.log_constant())

    @jax.jit
    def in_parameters(free):
        design, (first, second), ours = jnp.vstack([batch.design, z.T]), np.tril_indices(3), []
        for block, own in zip(Predictor.of_free(predictor.layout, free).given(batch).blocks, free.own, strict=True):
            arguments = own, block.eta(z.T[:, None]), design, design[first] * design[second], jnp.ones(12)
            ours.append(column_information(block.family, block.cells, *arguments)[0])
        return ours, jax.grad(total)(free).stacked(predictor.layout)

    assert_close(*in_z(z.T), 1e-9)
    assert_close(*in_parameters(predictor.free), 1e-9)


@pytest.mark.slow
def test_samples_follow_each_distribution(rng):
    truth, n = Planted.at_random(rng, [*KINDS, "poisson"]), 20_000
    truth.mean[-1], z = np.log(1e6), np.array([[0.5, -1.0]])

    @jax.jit
    def sample(predictor):
        likelihood = predictor.given(predictor.layout.batch(Rows(jnp.zeros((n, 9)))))
        return likelihood.sample(jax.random.key(0), jnp.broadcast_to(z.T[:, None], (2, 1, n)))[:, 0]

    drawn = np.asarray(sample(predictor_of(truth)))
    for name, cells, expected in zip(truth.likelihoods, drawn, truth.distributions(z), strict=True):
        ends = LEVELS.get(name) or expected.ppf(np.linspace(0.01, 0.99, 15))
        shares = np.cumsum(expected[0]) if name in LEVELS else expected.cdf(ends)
        assert np.abs(np.mean(cells[:, None] <= ends, axis=0) - shares).max() < stats.kstwo.isf(1e-3, n), name
