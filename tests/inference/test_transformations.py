"""The engines under `jit`, `vmap` and `scan`, and the Posteriors that come out of them."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_model import GRAPHS, MODELS, SHORT, agreement, in_few_steps, of_two, suited, y_for
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from support import (
    assert_close,
    assert_identical,
    assert_same_distribution,
    batched_lapack_calls,
    in_classes,
    planted,
    planted_topics,
    ppca_with,
    punch,
)

import probdr
from probdr import PPCA
from probdr._inference import together
from probdr._inference.diagnostics import mixing
from probdr._models.factorization.topics.gibbs import Tokens

CASES = [(cls, engine) for cls in MODELS if cls not in GRAPHS for engine in cls(2)._capabilities.engines]
unwarned = pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning", "ignore::probdr.DataWarning")


def member(stack, i):
    return jax.tree.map(lambda leaf: leaf[i], stack)


def is_run_by_ci(cls, engine):
    """Each engine once, and each model's default one, unless that compiles for long or is much like another's."""
    is_left = cls.__name__ in ("NormalFactors", "LatentDirichletAllocation", "PCCA", "MMC", "LMNN", "PullPush")
    return cls is PPCA or (engine in (cls(2)._capabilities.engines[0], "laplace") and not is_left)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "engine"), [case for case in CASES if not is_run_by_ci(*case)])
def test_the_other_engines_can_be_traced_on_a_stack_with_no_batched_lapack_call(model, engine, rng):
    y, model = y_for(model)(60), of_two(model)
    mapped = jax.vmap(lambda key, x: getattr(probdr, engine)(model, x, *y, key=key, **SHORT[engine]))
    program, stack = jax.make_jaxpr(mapped, return_shape=True)(np.arange(2), np.zeros((2, 60, 6), "f4"))
    assert list(batched_lapack_calls(program.jaxpr)) == []
    assert stack.draws._stack_shape == (2, SHORT[engine].get("n_chains", 1), 4)


@unwarned
@pytest.mark.parametrize(
    ("model", "engine"),
    [pytest.param(*case, marks=pytest.mark.slow if is_run_by_ci(*case) else pytest.mark.exhaustive) for case in CASES],
)
def test_each_engine_runs_on_a_stack_and_an_invalid_table_spoils_only_itself(model, engine, rng):
    y, model = y_for(model)(60), in_few_steps(of_two(model))
    tables = suited(model, np.stack([planted(rng), planted(rng)]))
    tables[1, 4, 2] = np.nan
    is_default = engine == model._capabilities.engines[0]

    def run(key, x):
        post = (probdr.infer if is_default else getattr(probdr, engine))(model, x, *y, key=key, **SHORT[engine])
        return post, post.embed(x) if is_default else None

    traced = jax.jit(jax.vmap(run)).trace(np.arange(2), tables)
    assert list(batched_lapack_calls(traced.jaxpr)) == []
    stack, points = traced.lower().compile()(np.arange(2), tables)
    with pytest.raises(ValueError, match=r"first \[1\].*invalid input"):
        stack.check()
    assert all(np.isnan(own[1]).all() for own in stack.draws._parameters.values())
    ours, ordinary = member(stack, 0).check(), getattr(probdr, engine)(model, tables[0], *y, key=0, **SHORT[engine])
    # The same key gives the same draws, unless rounding grows along a search or a trajectory. They are then other
    # draws of the same distribution, whose mean differs by about its spread, and at most by a few times that.
    for name, theirs in ordinary.draws._parameters.items():
        if np.abs(theirs).max() < 1e-6:  # It is zero but for rounding, as the offset of a Euclidean map is.
            assert np.abs(ours.draws._parameters[name]).max() < 1e-6
            continue
        difference = np.mean(ours.draws._parameters[name], axis=(0, 1)) - np.mean(theirs, axis=(0, 1))
        least = agreement(model, 1e-4) if name in model._capabilities.fixed_by_svi else 1e-4  # It has no spread.
        spread = np.linalg.norm(np.std(theirs, axis=(0, 1))) + least * np.abs(theirs).max()
        assert np.linalg.norm(difference) <= 3 * spread
    if is_default:
        assert np.isnan(points.mean[1]).all()
        assert_close(points.mean[0], ours.embed(tables[0]).mean, 0.05 if hasattr(ours.draws, "topics") else 1e-3)


@pytest.fixture(scope="module")
def tables():
    rng = np.random.default_rng(0)
    return np.stack([punch(rng, planted(rng), 0.1) for _ in range(3)]).astype("f4")


@pytest.fixture(scope="module")
def stack(tables):
    return jax.jit(jax.vmap(lambda key, x: probdr.infer(PPCA(2), x, key=key)))(np.arange(3), probdr.Masked(tables))


@pytest.mark.optimized
def test_a_stack_has_the_draws_and_the_diagnostics_of_ordinary_calls(stack, tables):
    assert stack.check() is stack
    for i, x in enumerate(tables):
        ours, ordinary = member(stack, i), probdr.infer(PPCA(2), x, key=100 + i)
        assert_same_distribution(*(np.asarray(post.draws.loadings).reshape(4, 500, -1) for post in (ours, ordinary)))
        flat = np.concatenate([np.reshape(own, (4, 500, -1)) for own in (ours.draws.mean, ours.draws.loadings)], axis=2)
        flat = np.dstack([flat, ours.draws.noise_variance]).astype(float)
        assert_close(
            [ours.info.r_hat, ours.info.ess], [split_gelman_rubin(flat).max(), effective_sample_size(flat).min()], 1e-4
        )
    assert (type(ordinary.info.r_hat), type(ordinary.info.thin), stack.info.thin.tolist()) == (float, int, [1, 1, 1])


@pytest.mark.optimized
def test_a_stack_is_mapped_over_or_saved_and_its_own_methods_name_vmap(stack, tables, tmp_path):
    x = tables[0]
    for method, *arguments in [("embed", x), ("impute", x), ("interval", "mean"), ("map", len), ("draw", 0, 0)]:
        with pytest.raises(ValueError, match=r"stack of shape \(3,\).*jax\.vmap"):
            getattr(stack, method)(*arguments)
    for method in (stack.summary, stack.to_arviz, lambda: probdr.plot.loadings(stack)):
        with pytest.raises(ValueError, match=r"jax\.vmap"):
            method()
    assert "3 × 4 × 500" in repr(stack)

    def use(post):
        return post.impute(x).mean, post.interval("loadings"), post.map(lambda fit: fit.noise_variance)

    assert_close(member(jax.jit(jax.vmap(use))(stack), 2), use(member(stack, 2)), 1e-4)
    probdr.save(tmp_path / "stack", stack)
    assert_identical(probdr.load(tmp_path / "stack"), stack)
    assert "noise_variance" in member(stack, 0).summary()


@pytest.mark.optimized
def test_check_names_the_first_member_that_has_each_fault(stack):
    info = stack.info.replace(r_hat=np.array([1.0, 1.5, 1.2]), n_divergent=np.array([0, 0, 7]))
    with pytest.warns(probdr.ConvergenceWarning) as caught:
        stack.replace(info=info).check()
    assert [str(own.message)[:70] for own in caught] == [
        "2 of the stacked posteriors, first [1]: The chains mixed poorly: R-hat",
        "1 of the stacked posteriors, first [2]: 7 transitions diverged, so the",
    ]
    with pytest.raises(ValueError, match=r"first \[2\]: gibbs gave draws that are not finite"):
        stack.replace(draws=stack.draws.replace(mean=stack.draws.mean.at[2, 1, 7, 0].set(np.nan))).check()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(probdr.Posterior.check)(stack)


@pytest.mark.slow
@unwarned
def test_an_engine_runs_under_scan_from_the_last_fit_and_under_a_vmap_of_keys_or_settings(rng):
    tables, short = np.stack([planted(rng), planted(rng)]).astype("f4"), SHORT["gibbs"]
    model = probdr.FactorAnalysis(2)

    def step(fit, x):
        post = probdr.gibbs(model, x, key=0, init=fit, **short)
        return post.reference, post

    stack = jax.lax.scan(step, model.fit(tables[0]), tables)[1]
    assert stack.reference.info.n_iter[0] <= 1 < stack.reference.info.n_iter[1]
    assert_close(stack.draws.loadings[1], probdr.gibbs(model, tables[1], key=0, **short).draws.loadings, 1e-2)

    by_key = jax.vmap(lambda key: probdr.gibbs(PPCA(2), tables[0], key=key, **short).draws.mean)(np.arange(2))
    assert_close(by_key[1], probdr.gibbs(PPCA(2), tables[0], key=1, **short).draws.mean, 1e-4)
    narrow = PPCA(2, prior_scale=np.array([1e-3, 1.0]))
    by_scale = jax.vmap(lambda own: probdr.gibbs(own, tables[0], key=0, **short).draws.loadings)(narrow)
    assert np.abs(by_scale[0]).max() < 0.01 < 1 < np.abs(by_scale[1]).max()


@pytest.mark.slow
def test_under_jit_a_resample_that_fails_is_replaced_by_a_copy_and_check_says_so(rng):
    x, y = in_classes(rng, sizes=(2, 40, 40))
    run = jax.jit(lambda x, y: probdr.bootstrap(probdr.FisherDiscriminant(1), x, y, key=0, n_draws=100))
    post = run(x, probdr.Labels(y))
    assert 3 < post.info.n_repeated < 27  # The rare class is missing from e⁻² of them.
    assert len(np.unique(post.draws.eigenvalues)) == 100 - post.info.n_repeated
    with pytest.warns(probdr.DataWarning, match="could not be fitted, so copies"):
        post.check()
    with pytest.raises(ValueError, match="Most resamples"):
        post.replace(info=post.info.replace(n_repeated=80)).check()


@pytest.mark.slow
@unwarned
def test_a_traced_posterior_exports_only_the_rows_that_are_not_empty(rng):
    x = planted(rng)
    x[5] = np.nan
    post = jax.jit(lambda x: probdr.gibbs(PPCA(2), x, key=0, **SHORT["gibbs"]))(probdr.Masked(x))
    data = post.to_arviz()
    assert data.log_likelihood["row"].values.tolist() == [*range(5), *range(6, 60)]
    assert_close(data.log_likelihood["x"].values[1, 2], np.delete(post.draw(1, 2).log_prob(x), 5), 1e-4)
    assert type(data.posterior.attrs["r_hat"]) is float


def test_what_cannot_be_traced_or_differentiated_says_so(rng):
    x = planted(rng)
    with pytest.raises(TypeError, match="draws of gibbs have no derivative"):
        jax.grad(lambda x: probdr.infer(PPCA(2), x, key=0).draws.mean.sum())(x)
    with pytest.raises(TypeError, match="on the host, so it cannot run under jit"):
        jax.vmap(lambda key: probdr.infer(probdr.Isomap(2), x, key=key))(np.arange(2))
    with pytest.raises(TypeError, match="init must be a Fit"):
        probdr.infer(PPCA(2), x, key=0, init=x)
    for model in (PPCA(2), probdr.PCA(2)):
        with pytest.raises(TypeError, match=f"init must be an earlier {type(model).__name__}Fit"):
            probdr.infer(model, x, key=0, init=probdr.RandomProjection(2).fit(x, key=0))


def test_a_draw_is_a_fit_and_each_gets_its_own_key(rng):
    post = probdr.infer(PPCA(2), planted(rng), key=0)
    assert_identical(post.draw(-1, 7).loadings, np.asarray(post.draws.loadings)[3, 7])
    assert np.isnan(jax.jit(post.draw)(0, 500).loadings).all()
    with pytest.raises(IndexError, match="chain is 4, but there are only 4"):
        post.draw(4, 0)
    noise = post.map(lambda fit, key: jax.random.normal(key) + 0 * fit.noise_variance, key=0)
    assert noise.shape == (4, 500)
    assert abs(noise.std() - 1) < 4 / np.sqrt(2 * 2000)
    assert not np.array_equal(noise, post.map(lambda fit, key: jax.random.normal(key), key=1))


@pytest.mark.parametrize("shape", [(4, 101, 3), (1, 40, 3)])
def test_the_diagnostics_are_numpyros_on_the_host_and_under_jit(rng, shape):
    draws = 1e4 + np.cumsum(rng.normal(size=shape), axis=1) * [0.1, 1, 0] + rng.normal(size=shape) * [1, 1, 0]
    draws = draws.astype("f4").astype(float)
    for r_hat, ess in (mixing(draws), jax.jit(mixing)(draws)):
        assert_close(r_hat[:2], split_gelman_rubin(draws[..., :2]), 1e-5)
        assert_close(ess[:2], effective_sample_size(draws[..., :2]), 1e-4)
        assert np.isnan([r_hat[2], ess[2]]).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:x has fractional counts")
def test_a_traced_corpus_deals_out_every_token_by_its_chances(rng):
    counts, topics, z = planted_topics(rng, n=5, n_words=8)
    counts = counts + np.eye(5, 8) * [0.5, 200, 0, 0, 0, 0, 0, 0]

    def assign(key, corpus):
        return Tokens.of(corpus).assign(key, jnp.asarray(z, float), jnp.asarray(topics.T + 1e-6, float))[0]

    tallies = jax.jit(jax.vmap(assign, (0, None)))(jax.random.split(jax.random.key(0), 2000), probdr.Counts(counts))
    assert_close(tallies.sum(axis=2), np.tile(counts.sum(axis=1), (2000, 1)), 1e-6)
    chances = z[:, None] * (topics.T + 1e-6)
    expected = np.einsum("nw,nwk->nk", counts, chances / chances.sum(axis=2, keepdims=True))
    assert np.all(np.abs(tallies.mean(axis=0) - expected) < 4 * tallies.std(axis=0) / np.sqrt(2000) + 1e-2)


@pytest.mark.optimized
def test_calibrate_gives_the_same_study_in_batches_and_leaves_slow_chains_to_ordinary_calls(monkeypatch, rng):
    options = {"shape": (60, 6), "key": 0, "truth": ppca_with(rng.normal(size=(6, 2)), 0.25), "n_datasets": 5}
    expected, verdicts = probdr.calibrate(PPCA(2), **options), iter([True, False, True, True, True])
    monkeypatch.setattr(PPCA, "_capabilities", dataclasses.replace(PPCA._capabilities, least_datasets_to_batch=2))
    monkeypatch.setattr(together, "_MOST_AT_ONCE", 3)
    monkeypatch.setattr(together, "mixed_well", lambda info: next(verdicts))
    with warnings.catch_warnings(action="error"):
        batched = probdr.calibrate(PPCA(2), **options)
    assert next(verdicts, None) is None
    assert_close([batched.coverage, batched.new_coverage], [expected.coverage, expected.new_coverage], 0.01)
    assert_close(batched.volume, expected.volume, 1e-3)
