"""What someone who is writing a model is told, by `fit` and by `check_model`."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from own_models import CountFactors, normal, planted_counts

import probdr
from probdr.symmetries import Rotation, SignedPermutation, Signs
from probdr.testing import check_model


@pytest.fixture
def counts(rng):
    return pd.DataFrame(planted_counts(rng)[0], columns=list("abcdef"))


def mine(**members):
    return type("Mine", (CountFactors,), members)(2)


def decoding(function):
    return mine(decode=lambda self, p, z: function(p["mean"] + p["loadings"] @ z))


def with_site(site, **members):
    return mine(prior=lambda self, d: CountFactors.prior(self, d) | {"more": site()}, **members)


def graded(self, d, unit=1.0):
    """A prior under which the second component is the smaller."""
    return {"mean": normal("mean", 3, d), "loadings": normal("loadings", unit * np.array([[1.0, 0.5]]), d, 2)}


FAULTS = {
    "a column": (
        lambda: decoding(lambda eta: dist.Poisson(jnp.exp(eta)[:, None])),
        r"batch shape \(6,\).* is \(6, 1\)",
    ),
    "a scalar": (lambda: decoding(lambda eta: dist.Poisson(jnp.exp(eta.sum()))), r"batch shape is \(\)"),
    "an event": (lambda: decoding(lambda eta: dist.Poisson(jnp.exp(eta)).to_event()), "Leave out to_event"),
    "an array": (lambda: decoding(jnp.exp), "must return a NumPyro distribution.*not an array"),
    "a site in decode": (lambda: decoding(lambda eta: normal("noise", 1)), "'noise'. Sample it in prior"),
    "a product": (lambda: mine(decode=lambda self, p, z: z @ p["loadings"]), r"one row's z, of shape \(2,\)"),
    "no link": (lambda: decoding(dist.Poisson), "decode has no finite density at the start, in column"),
    "a root of zero": (
        lambda: mine(decode=lambda self, p, z: dist.Poisson(jnp.exp(p["mean"] + jnp.sqrt(z @ z)))),
        "no finite gradient in 'z'",
    ),
    "a bad prior": (
        lambda: with_site(lambda: numpyro.factor("penalty", jnp.log(-1 - normal("more", 1) ** 2))),
        "prior has no finite density at the start, in the site 'penalty'",
    ),
    "nothing returned": (lambda: mine(prior=lambda self, d: [normal("mean", 1, d), None][1]), "prior returned None"),
    "a function returned": (lambda: with_site(lambda: jnp.exp), "only arrays and numbers"),
    "a false rotation in large units": (
        lambda: mine(prior=lambda self, d: graded(self, d, unit=1e5)),
        "changes the density of the prior",
    ),
    "no site": (lambda: mine(prior=lambda self, d: {}), "no sample site"),
    "a discrete site": (lambda: with_site(lambda: numpyro.sample("on", dist.Bernoulli(0.5))), "'on' from a discrete"),
    "a param": (lambda: with_site(lambda: numpyro.param("gain", 1.0)), "numpyro.param 'gain'"),
    "a reserved name": (lambda: with_site(lambda: normal("z", 1)), "the name 'z'"),
    "a class for a symmetry": (lambda: mine(symmetry=Rotation), "must be None or one of probdr.symmetries"),
    "an absent site": (lambda: mine(symmetry=Rotation("weights")), r"'weights', which prior does not.*'loadings'\]"),
    "the wrong axis": (lambda: mine(symmetry=Rotation("mean")), r"the 2 components, but its shape is \(6,\)"),
    "a false rotation": (lambda: mine(prior=graded), "Rotation.*changes the density of the prior"),
    "a false permutation": (
        lambda: mine(prior=graded, symmetry=SignedPermutation("loadings")),
        "changes the density of the prior",
    ),
    "false signs": (
        lambda: mine(
            decode=lambda self, p, z: dist.Poisson(jnp.exp(p["mean"] + p["loadings"] @ z).at[4].mul(jnp.exp(z[1]))),
            symmetry=Signs("loadings"),
        ),
        "changes the likelihood of column 'e'",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(counts, fault):
    build, message = FAULTS[fault]
    model = build()
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(counts, key=0)
    with pytest.raises(AssertionError, match=f"Mine failed.*{message}"):
        check_model(model, counts, key=0)


def test_a_true_smaller_symmetry_is_accepted(counts):
    assert mine(prior=graded, symmetry=Signs("loadings"))._read(counts).shape == (60, 6)


@pytest.mark.parametrize("value", [-1, 2.5])
def test_a_cell_outside_the_support_is_named(counts, value):
    counts.loc[4, "c"] = value
    with pytest.raises(ValueError, match=rf"x is {value} in row 4, column 'c'\. The Poisson"):
        CountFactors(2).fit(counts, key=0)


def test_a_cell_on_the_edge_of_the_support_is_named(rng):
    x = rng.uniform(0.1, 0.9, (60, 6))
    x[7, 3] = 0
    with pytest.raises(ValueError, match="x is 0 in row 7, column 3, which has no finite density"):
        decoding(lambda eta: dist.Beta(2 + jnp.exp(eta), 2.0)).fit(x, key=0)


def test_a_prior_with_a_factor_is_not_simulated_without_it():
    with pytest.raises(ValueError, match=r"the factor or observed site 'tie'.*Give a truth"):
        probdr.calibrate(with_site(lambda: numpyro.factor("tie", -1.0)), shape=(20, 4), key=0)


def test_fit_needs_a_key_and_the_rows(counts):
    with pytest.raises(TypeError, match="fit needs a key"):
        CountFactors(2).fit(counts)
    with pytest.raises(TypeError, match="needs the rows themselves"):
        CountFactors(2).fit(probdr.Moments.from_data(counts), key=0)


@pytest.mark.slow
def test_check_model_passes_a_sound_model_and_fails_one_that_stops_short_or_is_not_pure(counts):
    assert check_model(CountFactors(2), counts, key=0) is None
    with pytest.raises(AssertionError, match="failed in fit: CountFactors had not converged"):
        check_model(CountFactors(2, max_iter=3), counts, key=0)
    noisy = decoding(lambda eta: dist.Poisson(jnp.exp(eta + 1e-4 * np.random.default_rng().normal())))
    with pytest.raises(AssertionError, match="two answers for one input"):
        check_model(noisy, counts, key=0)


def test_an_override_of_a_built_in_model_is_not_passed_over_in_silence(rng):
    class Robust(probdr.PPCA):
        def generative(self, x=None, **options):
            raise NotImplementedError

    x, model = rng.normal(size=(20, 4)), Robust(1)
    jobs = {
        "gibbs": lambda: probdr.infer(model, x, key=0),
        "select": lambda: probdr.select(model, x, n_components=[1], key=0),
        "calibrate": lambda: probdr.calibrate(model, shape=(20, 4), key=0),
    }
    for name, job in jobs.items():
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises(UserWarning, match=f"generative, but {name} ign.*LatentModel"),
        ):
            job()
    with warnings.catch_warnings(action="error"):
        probdr.select(type("Plain", (probdr.PPCA,), {})(1), x, n_components=[1], key=0)
