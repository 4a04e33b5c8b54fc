import math
import re

import jax
import numpy as np
import optax
import pytest
from own_models import planted_counts
from support import assert_close, in_classes, parameters, planted, planted_ratings, punch, two_views

import probdr
from probdr._inference import mcmc, resampling

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="test_processes.py runs these on four devices")

N = 800
ROWS = jax.P("a")


def split(tree, explicit=False, shape=(4,), spec=ROWS):
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], axis_types=(kind,) * len(shape))
    return jax.device_put(tree, jax.NamedSharding(mesh, spec))


def largest_message(compiled):
    """The entries of the largest array that passes between devices."""
    collectives = re.findall(
        r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\(", compiled.as_text()
    )
    shapes = [shape for line in collectives for shape in re.findall(r"\[([\d,]*)\]", line)]
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def job(name, rng):
    """A model and its data. Some classes and some columns are absent from some shards."""
    x, views, (rows, labels) = planted(rng, N) + 100, two_views(rng, N), in_classes(rng, (150, 250, 400))
    gaps, order = punch(rng, x), np.argsort(labels)
    gaps[:200, 0] = np.nan
    sources = rng.laplace(size=(20_000, 3)) @ rng.normal(size=(3, 3))
    return {
        "PCA": (probdr.PCA(2), x),
        "PPCA": (probdr.PPCA(2), x),
        "FactorAnalysis": (probdr.FactorAnalysis(2), x),
        "CCA": (probdr.CCA(2), *views),
        "PCCA": (probdr.PCCA(2), *views),
        "Fisher": (probdr.FisherDiscriminant(2, shrinkage="auto"), rows[order], probdr.Labels(labels[order])),
        "ICA": (probdr.ICA(3), sources),
        "ICA of fewer": (probdr.ICA(2), sources[:N]),
        "PPCA with gaps": (probdr.PPCA(2), probdr.Masked(gaps)),
        "FactorAnalysis with gaps": (probdr.FactorAnalysis(2), probdr.Masked(gaps)),
        "PCCA with gaps": (probdr.PCCA(2), probdr.Masked(punch(rng, views[0])), views[1]),
    }[name]


MODELS = ["PCA", "PPCA", "FactorAnalysis", "CCA", "PCCA", "Fisher", "ICA", "ICA of fewer"]
MODELS += [f"{name} with gaps" for name in ("PPCA", "FactorAnalysis", "PCCA")]


@pytest.mark.parametrize("name", MODELS)
def test_shards_give_the_one_device_fit_and_are_never_gathered(rng, name):
    model, *data = job(name, rng)
    expected, shards = model.fit(*data), split(data, explicit=MODELS.index(name) % 2)
    compiled = jax.jit(model.fit).lower(*shards).compile()
    assert largest_message(compiled) < N / 4
    assert_close(parameters(compiled(*shards).check()), parameters(expected), 1e-4)

    z = expected.transform(shards[0])
    assert z.addressable_shards[0].data.shape == (len(z) // 4, model.n_components)
    assert_close(z, expected.transform(data[0]), 1e-5)


def test_sharded_counts_with_an_offset_give_the_one_device_fit_and_are_never_gathered(rng):
    counts, offset = punch(rng, planted_counts(rng, N, k=1)[0]), 0.1 * rng.normal(size=N)
    model = probdr.GeneralizedFactorAnalysis(1, likelihood="poisson")
    expected, shards = model.fit(probdr.Table(counts, offset=offset)), probdr.Table(split(counts), offset=split(offset))
    compiled = jax.jit(model.fit).lower(shards).compile()
    assert largest_message(compiled) < N / 4
    assert_close(parameters(compiled(shards).check()), parameters(expected), 1e-3)


def test_a_gather_would_be_seen(rng):
    x = split(planted(rng, N))
    assert largest_message(jax.jit(jax.numpy.linalg.svd).lower(x).compile()) >= x.size


@pytest.mark.parametrize("explicit", [False, True])
def test_an_ordinary_call_gives_an_ordinary_fit_and_compiles_once(rng, explicit, compilations):
    x, weights = planted(rng, N), rng.integers(3, size=N) * (np.arange(N) >= 200)
    model, shards = probdr.PCA(2), split(x, explicit, (2, 2), jax.P(("a", "b")))
    fit, before = model.fit(shards, weights=weights), len(compilations)
    model.fit(shards, weights=weights[::-1])
    assert len(compilations) == before
    assert len(fit.components.devices()) == 1
    assert_close(fit.explained_variance, np.linalg.eigvalsh(np.cov(x.T, fweights=weights))[:-3:-1], 1e-5)


def test_a_gradient_passes_through_shards(rng):
    x, slope = planted(rng, N), jax.grad(lambda x: probdr.PPCA(2).fit(x).noise_variance)
    assert_close(slope(split(x)), slope(x), 1e-4)


def test_an_optimizer_sees_the_gradient_of_all_shards(rng):
    model, x = job("ICA of fewer", rng)
    fits = [model.fit(own, optimizer=optax.lbfgs()) for own in (split(x), x)]
    assert_close(*map(parameters, fits), 1e-3)


def test_a_bad_cell_in_one_shard_fails_the_fit(rng):
    x = planted(rng, N)
    x[700, 2] = np.inf
    with pytest.raises(ValueError, match="invalid input"):
        probdr.PCA(2).fit(split(x))
    with pytest.raises(ValueError, match="In batch 1: A cell is NaN, infinite"):
        probdr.Moments.from_batches([x[:100], split(x)])


def test_batches_may_be_sharded(rng):
    x, y = in_classes(rng, (150, 250, 400))
    moments = probdr.Moments.from_batches([split((x, probdr.Labels(y, ["yak", "cat", "owl"])), True), (x, y)])
    assert_close(moments._by_class.centres.mean, np.array([x[y == own].mean(axis=0) for own in moments.classes]), 1e-5)


def test_other_layouts_and_models_gather_the_rows(rng):
    x = planted(rng, 8, 12)
    for model, spec in [(probdr.PCA(2), ROWS), (probdr.PCA(2), jax.P(None, "a")), (probdr.MDS(2), ROWS)]:
        assert_close(parameters(model.fit(split(x, True, spec=spec))), parameters(model.fit(x)), 1e-6)


@pytest.mark.parametrize(
    ("engine", "module", "step", "model", "options"),
    [
        (probdr.gibbs, mcmc, "_advance", probdr.PPCA(2), {"n_draws": 3, "n_warmup": 0}),
        (probdr.gibbs, mcmc, "_advance", probdr.MatrixFactorization(2), {"n_draws": 3, "n_warmup": 0}),
        (probdr.nuts, mcmc, "_advance", probdr.PPCA(2), {"n_draws": 3, "n_warmup": 0}),
        (probdr.bootstrap, resampling, "_refit", probdr.PCA(2), {"n_draws": 120}),
    ],
)
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_chains_and_replicates_are_spread_and_do_not_depend_on_it(
    rng, monkeypatch, engine, module, step, model, options
):
    x, used, original = planted_ratings(rng)[0] if hasattr(model, "biases") else planted(rng), [], getattr(module, step)

    def watched(*args, **kwargs):
        result = original(*args, **kwargs)
        used.append(len({str(shard.index) for shard in jax.tree.leaves(result[1])[0].addressable_shards}))
        return result

    monkeypatch.setattr(module, step, watched)
    spread = engine(model, x, key=0, **options)
    with jax.default_device(jax.devices()[0]):
        alone = engine(model, x, key=0, **options)
    assert (used[0], used[-1]) == (4, 1)
    assert_close(parameters(spread.draws), parameters(alone.draws), 1e-3)


@pytest.mark.parametrize("engine", [probdr.gibbs, probdr.bootstrap])
@pytest.mark.filterwarnings("ignore::probdr.ConvergenceWarning")
def test_an_engine_stays_on_the_device_that_holds_the_rows(rng, engine):
    x, device = planted(rng).astype("f4"), jax.devices()[1]
    post = engine(probdr.PPCA(2), jax.device_put(x, device), key=0, n_draws=3)
    assert post.draws.loadings.devices() == post.embed(x).mean.devices() == {device}
    assert_close(post.reference.loadings, probdr.PPCA(2).fit(x).loadings, 1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_a_big_table_is_fitted_on_its_own_device(rng, dtype):
    x, device = (rng.standard_normal((200_000, 50), "f4") * np.arange(1, 51)).astype(dtype), jax.devices()[1]
    fit = probdr.PCA(2).fit(jax.device_put(x, device))
    assert fit.components.devices() == fit.transform(x[:5]).devices() == {device}
    assert_close(fit.explained_variance, np.linalg.eigvalsh(np.cov(x.T))[:-3:-1], 1e-4)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_fit_of_sharded_rows_pauses_too(rng, bars, explicit):
    model, x = job("PPCA with gaps", rng)
    fit = model.fit(split(x, explicit))
    assert bars.n_steps == fit.info.n_iter + 1
    assert_close(parameters(fit), parameters(model.fit(x)), 1e-4)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_stack_of_tables_may_be_spread_by_shard_map(rng, explicit):
    tables, fit = split(rng.normal(size=(8, 20, 4)), explicit), jax.vmap(lambda x: probdr.PCA(2).fit(x).components)
    mapped = jax.shard_map(fit, mesh=tables.sharding.mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False)
    assert_close(jax.jit(mapped)(tables), fit(np.asarray(tables)), 1e-5)


@pytest.mark.parametrize("explicit", [False, True])
def test_what_needs_all_pairs_takes_sharded_rows(rng, explicit):
    x, fit = planted(rng), probdr.ClassicalMDS(2).fit
    for function in (lambda x, z: probdr.metrics.trustworthiness(x, z), lambda x, z: probdr.losses.stress(z, x)):
        assert_close(function(*split((x, x[:, :2]), explicit)), function(x, x[:, :2]), 1e-6)
    assert_close(jax.jit(fit)(split(x, explicit)).coordinates, fit(x).coordinates, 1e-5)


@pytest.mark.parametrize("name", ["PPCA with gaps", "ICA of fewer"])
def test_an_iterative_fit_of_shards_has_the_one_device_gradient(rng, name):
    model, x = job(name, rng)

    def slope(weights, x):
        return jax.grad(lambda own: (model.fit(x, weights=own).loadings ** 3).sum())(weights)

    assert_close(jax.jit(slope)(*split((np.ones(N, "f4"), x))), jax.jit(slope)(np.ones(N, "f4"), x), 2e-3)
