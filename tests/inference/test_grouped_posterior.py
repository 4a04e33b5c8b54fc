"""GroupFactorAnalysis's sampler, and what its posterior says."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from planted_views import plant
from scipy.stats import ortho_group
from support import assert_close, assert_identical, assert_same_distribution

import probdr
from probdr._data.rows import Rows
from probdr._models.linear_latent.generalized.layout import Layout
from probdr._models.linear_latent.generalized.predictor import Free, Predictor
from probdr._models.linear_latent.generalized.units import Units
from probdr._models.linear_latent.grouped.frame import change_frame, frame_noise
from probdr._models.linear_latent.grouped.gibbs import GroupSweep, State
from probdr._models.linear_latent.grouped.prior import ViewPrior

MODEL = probdr.GroupFactorAnalysis(5)
WIDTHS, PATTERN = {"a": 14, "b": 10}, np.array([[1, 1, 1], [1, 1, 0]], bool)


def prior_of(likelihoods, sizes):
    codes = tuple({"bernoulli": (0.0, 1.0), "categorical": (0.0, 1.0, 2.0)}.get(own, ()) for own in likelihoods)
    return ViewPrior(Layout(tuple(likelihoods), codes), sizes)


def z_scores(before, after):
    """Of the mean change in each statistic, over independent replicates."""
    changes = np.asarray(after, float) - np.asarray(before)
    return changes.mean(axis=0) / changes.std(axis=0) * len(changes) ** 0.5


@pytest.mark.optimized
def test_a_change_of_frame_keeps_the_prior_and_the_products():
    prior, n, k = prior_of(["normal"] * 9, (7, 2)), 5, 3

    def run(key, counts):
        keys = jax.random.split(key, 4)
        variances, z = jax.random.normal(keys[0], (2, k)) ** 2, jax.random.normal(keys[1], (k, n))
        first = prior.deviations(variances) * jax.random.normal(keys[2], (9, k)), z, variances

        def move(state, noise):
            frame = change_frame(prior.grams(state[0]), state[1] @ state[1].T, state[2], counts, jnp.float32(n), noise)
            return (state[0] @ frame.of_loadings, frame.of_coordinates.T @ state[1], frame.variances), None

        def statistics(w, z, variances):
            cosines = (w.T @ w)[0, 1] ** 2 / jnp.prod(jnp.sum(w[:, :2] ** 2, axis=0))
            return jnp.r_[jnp.log(variances).mean(axis=1), jnp.mean(z**2), jnp.mean((z[0] * z[1]).sum() ** 2), cosines]

        last = jax.lax.scan(move, first, jax.random.normal(keys[3], (10, *frame_noise(k))))[0]
        return statistics(*first), statistics(*last), last[0] @ last[1] - first[0] @ first[1], jnp.abs(last[1] - z)

    simulate, keys = jax.jit(jax.vmap(run, (0, None))), jax.random.split(jax.random.key(0), 20_000)
    before, after, errors, moves = simulate(keys, prior.counts)
    assert np.abs(z_scores(before, after)).max() < 4
    assert np.quantile(np.abs(errors), 0.999) < 1e-4 < 0.5 < moves.mean()
    assert np.abs(z_scores(*simulate(keys, prior.counts + 1)[:2])).max() > 8


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("likelihoods", "sizes"),
    [
        (["normal"] * 5, (3, 2)),
        pytest.param(["normal", "normal", "bernoulli", "categorical"], (2, 4), marks=pytest.mark.exhaustive),
    ],
)
def test_a_sweep_keeps_the_joint_distribution(likelihoods, sizes):
    """Geweke's (2004) test: parameters that made a table are a draw from its posterior, and must stay one."""
    prior, n, k, m = prior_of(likelihoods, sizes), 8, 2, sum(sizes)
    layout, observed = prior.layout, np.random.default_rng(0).random((n, len(likelihoods))) > 0.2

    def run(key):
        keys = iter(jax.random.split(key, 20))

        def normal(*shape):
            return jax.random.normal(next(keys), shape)

        variances, z = normal(2, k) ** 2, normal(k, n)
        own = tuple(family.from_standard(normal(*family.no_free.shape)) for family in layout.families)
        free = Free(normal(m, 1), prior.deviations(variances) * normal(m, k), own)
        likelihood = Predictor.of_free(layout, free).given(layout.batch(Rows(jnp.zeros(observed.shape))))
        batch = layout.batch(Rows(likelihood.sample(next(keys), z[:, None])[:, 0].T * observed, observed))
        first, units = State(free, z, jnp.int32(1000), variances), Units.plain(layout, 0)
        units = units._replace(covariates=units.covariates._replace(squares=jnp.array([float(n)])))
        sweep = GroupSweep(layout, units, prior, batch, first, None, None)

        def statistics(state):
            free, z, _, variances = state
            fit = Predictor.of_free(layout, free).given(batch)
            misfit = jnp.arcsinh(fit.log_joint(z[:, None]).sum() + fit.log_constant().sum())
            sizes = jnp.log(jnp.r_[variances, prior.squares(free.loadings)]).mean(axis=1)
            return jnp.r_[sizes, jnp.mean(z**2), jnp.mean(free.coefficients**2), free.own[-1].mean(), misfit]

        last = jax.lax.scan(lambda state, key: (sweep.step(key, state), None), first, jax.random.split(next(keys), 10))
        return statistics(first), statistics(last[0])

    assert np.abs(z_scores(*jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 10_000)))).max() < 4


@pytest.fixture(scope="module")
def planted():
    views, loadings, noise, z = plant(np.random.default_rng(0), 80, WIDTHS, PATTERN)
    samples = pd.Index([f"s{i}" for i in range(80)], name="sample")
    frames = {name: pd.DataFrame(own, samples).add_prefix(name) for name, own in views.items()}
    return frames, loadings, noise, z


@pytest.fixture(scope="module")
def views(planted):
    """The second view lacks twenty samples, and one more cell."""
    second = planted[0]["b"].iloc[:19:-1].copy()
    second.iloc[0, 0] = np.nan
    return {"b": second, "a": planted[0]["a"]}


@pytest.fixture(scope="module")
def post(views):
    return probdr.infer(MODEL, views, key=0)


@pytest.mark.optimized
def test_only_factors_of_the_same_views_are_turned_back(rng, post):
    reference, symmetry = post.reference._parameters, MODEL._symmetry
    shared = np.flatnonzero(np.all(post.reference.explained_variance_ratio > 0.01, axis=0))
    turn, leak = np.eye(5), np.eye(5)
    turn[np.ix_(shared, shared)] = ortho_group.rvs(2, random_state=rng)
    pair = [shared[0], *(set(range(3)) - set(shared))]
    leak[np.ix_(pair, pair)] = [[0.96, -0.28], [0.28, 0.96]]
    for matrix, kept in [(turn, np.eye(5)), (leak, leak)]:
        draw = reference | {"loadings": -(reference["loadings"] @ matrix)[:, ::-1]}
        aligned = symmetry.move(draw, symmetry.between(draw, reference))["loadings"]
        assert_close(aligned, reference["loadings"] @ kept, 0.1)
    assert np.abs(aligned - reference["loadings"]).max() > 0.3


@pytest.mark.optimized
def test_the_intervals_of_lacking_samples_hold_their_cells(planted, views, post):
    filled = post.impute(views)
    low, high = np.asarray(filled["b"].interval())[:, :20]
    truth = planted[0]["b"].to_numpy()[:20]
    assert 0.83 < np.mean((low <= truth) & (truth <= high)) < 0.97
    assert np.mean(high - low) < 0.8 * 2 * 1.645 * planted[0]["b"].std().mean()
    assert filled["b"].to_frame().loc[("s79", "b0"), "std"] > 0 == np.max(filled["a"].std)


@pytest.mark.optimized
def test_intervals_and_tables_go_by_view(post):
    (low, high), frame = post.interval("loadings"), post.to_frame("loadings")
    assert (low["a"].shape, high["b"].shape, post.draws.loadings["b"].shape) == ((14, 5), (10, 5), (4, 500, 10, 5))
    assert_close(frame.loc[("b", "b2", 1), "low"], low["b"][2, 1], 1e-6)
    shares = post.to_frame("explained_variance_ratio")
    assert shares.index.names == ["view", "component"]
    assert (shares.loc["b", "high"].iloc[:3] < 0.03).sum() == 1
    assert "explained_variance_ratio[a, 0]" in post.summary()
    assert_identical(post.draw(1, 2).mean["b"], np.asarray(post.draws.mean["b"])[1, 2])


@pytest.mark.optimized
def test_joint_draws_keep_each_views_own_rows(views, post):
    first, second = post.sample_imputations(0, 2, views)
    assert first["a"].equals(views["a"])
    assert first["b"].index.equals(views["b"].index)
    assert np.argwhere(first["b"] != second["b"]).tolist() == [[0, 0]]
    assert {name: own.shape for name, own in post.sample_replicates(0, 3, views).items()} == {
        "a": (3, 80, 14),
        "b": (3, 60, 10),
    }
    assert_close(post.sample_coordinates(0, 400, views).mean(axis=0)[:, :3], post.embed(views).mean[:, :3], 0.1)


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_criticism_passes_the_truth_and_names_a_view_and_a_column(views, post):
    assert probdr.criticize(post, views, key=0).passed
    spoiled = views | {"b": views["b"].assign(b4=1.0 * (views["b"]["b4"] > 0))}
    with pytest.warns(probdr.DataWarning, match="look like counts or levels"):
        finding = probdr.criticize(probdr.infer(MODEL, spoiled, key=0), spoiled, key=0).findings[0]
    assert (finding.kind, finding.columns) == ("support", [("b", "b4")])


@pytest.mark.optimized
def test_it_is_exported_and_saved(views, post, tmp_path):
    data = post.to_arviz(posterior_predictive=True, key=0)
    assert data.posterior["explained_variance_ratio"].coords["view"].values.tolist() == ["a", "b"]
    assert data.observed_data["b"].sel(row="s78", column_b="b1") == np.float32(views["b"].loc["s78", "b1"])
    assert data.posterior_predictive["a"].shape == (4, 500, 80, 14)
    assert_close(data.log_likelihood["x"].values[1, 2], post.draw(1, 2).log_prob(views), 1e-4)
    probdr.save(tmp_path / "post", post)
    assert_identical(probdr.load(tmp_path / "post"), post)


@pytest.mark.optimized
def test_the_plots_show_the_views(post):
    ax = probdr.plot.explained_variance(post)
    assert [own.get_text() for own in ax.get_yticklabels()] == ["a", "b"]
    assert_close(ax.images[0].get_array(), 100 * np.median(post.draws.explained_variance_ratio, (0, 1))[:, :3], 1e-5)
    assert probdr.plot.loadings(post.reference).get_yticklabels()[-1].get_text() == "b: b9"
    with pytest.raises(TypeError, match="explained_variance"):
        probdr.plot.scree(post)
    pyplot.close("all")


@pytest.mark.optimized
@pytest.mark.exhaustive
def test_validation_and_calibration_take_views(views, post):
    result = probdr.validate(MODEL, views, key=0, n_folds=3)
    assert result.columns[-1] == ("b", "b9")
    assert 0.85 < np.average(result.coverage, weights=result.n_cells) < 0.95
    shape = {name: (80, d) for name, d in WIDTHS.items()}
    study = probdr.calibrate(MODEL, shape=shape, truth=post.reference, key=0, n_datasets=10, missing=0.1)
    assert 0.85 < study.coverage < 0.96


@pytest.mark.optimized
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*transitions diverged")
def test_gibbs_agrees_with_nuts(views, post):
    other = probdr.nuts(MODEL, views, key=0, n_warmup=600, n_draws=1000)

    def summaries(own):
        shares = np.asarray(own.draws.explained_variance_ratio)
        return np.dstack([shares.sum(axis=-1), shares[:, :, 0, :3], own.draws.noise_variance["b"], own.draws.mean["b"]])

    assert_same_distribution(summaries(post), summaries(other))
