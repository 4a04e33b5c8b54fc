import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist, pdist, squareform
from support import assert_close, planted, two_views

import probdr
from probdr import plot
from probdr._models.framework.proportions import DirichletRows
from probdr.symmetries import Identity


@pytest.fixture
def ax():
    yield pyplot.subplots()[1]
    pyplot.close("all")


@pytest.fixture
def points(rng):
    factors = rng.normal(size=(4, 3, 3))
    return probdr.Embedding(jnp.asarray(rng.normal(size=(4, 3))), jnp.asarray(factors @ factors.mT), "gibbs")


def test_ellipses_bound_the_marginal_regions(points, ax):
    assert plot.embedding(points, prob=0.8, components=(2, 0), ax=ax) is ax
    ellipses, pair = ax.collections[0], np.array([2, 0])
    shown = probdr.Embedding(points.mean[:, pair], points.cov[:, pair][:, :, pair], "gibbs")
    for turn in np.linspace(0, 6, 7):
        rim = (ellipses.get_widths() * np.cos(turn) + 1j * ellipses.get_heights() * np.sin(turn)) / 2
        rim *= np.exp(1j * np.radians(ellipses.get_angles()))
        steps = np.c_[rim.real, rim.imag]
        assert shown.contains(ellipses.get_offsets() + 0.99 * steps, 0.8).all()
        assert not shown.contains(ellipses.get_offsets() + 1.01 * steps, 0.8).any()


def test_one_component_is_drawn_with_its_intervals(points, ax):
    bars = np.array(plot.embedding(points, components=[1], ax=ax).collections[0].get_segments())
    assert_close(bars[:, :, 1].T, np.array(points.interval(0.9))[:, :, 1], 1e-5)


def test_labels_stay_text(points, ax):
    plot.embedding(points, color=pd.Series([r"$\oops$", "_hidden", None, "_hidden"], index=[3, 2, 1, 0]), ax=ax)
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$\oops\$", "_hidden", "missing"]
    colors = ax.collections[-1].get_facecolors()
    assert (colors[1] == colors[3]).all()
    assert len(np.unique(colors, axis=0)) == 3


def test_numbers_get_a_colour_bar(points, ax):
    plot.embedding(points.mean, color=[0.5, 1.5, np.nan, 3.0], ax=ax)
    assert ax.figure.axes[1].get_ylim() == (0.5, 3.0)


def test_bad_arguments_are_refused(points, ax):
    with pytest.raises(ValueError, match="one value for each row"):
        plot.embedding(points, color=[1, 2], ax=ax)
    with pytest.raises(ValueError, match="from 0 to 2"):
        plot.embedding(points, components=(1, 3), ax=ax)
    with pytest.raises(TypeError, match="a Fit or a Posterior"):
        plot.scree(points, ax=ax)


@pytest.mark.parametrize("cls", [probdr.PCA, probdr.PPCA])
def test_scree_and_loadings_show_the_fit_and_its_intervals(rng, ax, cls):
    table = pd.DataFrame(planted(rng), columns=[r"$\oops$", *"bcdef"])
    post = probdr.bootstrap(cls(2), table, key=0)
    assert_allclose(plot.scree(post.reference).lines[0].get_ydata(), post.reference.explained_variance_ratio)
    assert len(plot.scree(post).collections[0].get_segments()) == 2

    plot.loadings(post, prob=0.8, ax=ax).figure.canvas.draw()
    ends = np.array([bars.get_segments() for bars in ax.collections])[..., 0]
    if cls is probdr.PCA:
        assert_close(np.moveaxis(ends, -1, 0), np.array(post.interval("components", 0.8)), 1e-5)
    else:
        assert_close(ends.T, np.array(post.interval("loadings", 0.8)), 1e-5)
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$\oops\$", *"bcdef"]


def test_a_categorical_keeps_its_order(points, ax):
    plot.embedding(points, color=pd.Categorical(["mid", "high", "low", "low"], ["low", "mid", "high"]), ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["low", "mid", "high"]


@pytest.mark.slow
@pytest.mark.parametrize("cls", [probdr.CCA, probdr.PCCA])
def test_a_canonical_pair_has_its_correlation_and_its_intervals(rng, cls):
    x, y = two_views(rng, 200)
    fit = cls(2).fit(x, y)
    centres = plot.canonical_pair(fit, x, y, component=1).collections[-1].get_offsets()
    assert_allclose(np.corrcoef(centres.T)[0, 1], fit.correlations[1], rtol=1e-4)

    post = probdr.bootstrap(cls(2), x, y, key=0, n_draws=50)
    across, up, _ = plot.canonical_pair(post, x, y, prob=0.8, color=x[:, 0] > 0).collections
    assert_close(np.array(across.get_segments())[..., 0].T, np.array(post.embed(x).interval(0.8))[..., 0], 1e-5)
    assert_close(np.array(up.get_segments())[..., 1].T, np.array(post.embed(y=y).interval(0.8))[..., 0], 1e-5)
    bars = np.array(plot.scree(post).collections[0].get_segments())[..., 1]
    assert_close(bars.T, np.array(post.interval("correlations")), 1e-5)
    with pytest.raises(ValueError, match="rows"):
        plot.canonical_pair(fit, x, y[1:])
    pyplot.close("all")


def test_loadings_of_the_second_view_are_its_correlations_with_its_variates(rng, ax):
    x, y = two_views(rng)
    y = pd.DataFrame(y * [1, 100, 1e4], columns=[*"uvw"])
    fit = probdr.CCA(1).fit(x, y)
    plot.loadings(fit, view="y", ax=ax)
    assert_close(ax.lines[1].get_xdata(), np.corrcoef(y.T, fit.transform_y(y).T)[-1, :3], 1e-4)
    assert [label.get_text() for label in ax.get_yticklabels()] == [*"uvw"]


def test_a_selection_curve_rings_the_best(ax):
    result = probdr.Selection(np.array([1, 2, 4]), np.array([-3, -1.1, -1]), np.ones(3), np.array([0.5, 0.2, 0]), 2)
    plot.selection(result, ax=ax)
    assert_allclose(ax.lines[-1].get_xydata(), [[2, -1.1]])
    assert_allclose(ax.collections[0].get_segments()[1], [[2, -1.3], [2, -0.9]])


def test_a_fit_that_lacks_what_a_plot_shows_is_refused(rng, ax):
    x = planted(rng)
    fit = probdr.FeatureSelection(2).fit(x)
    for draw in (plot.scree, plot.loadings, plot.selection, lambda fit, ax: plot.canonical_pair(fit, x, x, ax=ax)):
        with pytest.raises(TypeError, match="FeatureSelection"):
            draw(fit, ax=ax)


def topic_posterior(rng):
    model, words = (
        probdr.LatentDirichletAllocation(2, doc_topic_prior=1),
        probdr.Counts([[1] * 3], ["a", "$b$", "c"]).words,
    )
    topics = np.stack([rng.dirichlet(row, (2, 200)) for row in ([20, 70, 10], [10, 30, 60])], axis=2)
    post = probdr.Posterior.from_samples(model, {"topics": topics})
    return post.replace(reference=post.reference.replace(columns=words)), topics


def test_top_words_have_their_means_and_intervals(rng, ax):
    post, topics = topic_posterior(rng)
    (panel,) = plot.top_words(post, n=2, prob=0.8, components=[0], ax=ax).child_axes
    ax.figure.canvas.draw()
    assert [text.get_text() for text in panel.texts] == [r"\$b\$", "a"]
    assert_allclose([bar.get_width() for bar in panel.patches], [0.7, 0.2], atol=0.01)
    ends = np.array(panel.collections[0].get_segments())[:, :, 0]
    assert_close(ends.T, np.quantile(topics[:, :, 0, [1, 0]], [0.1, 0.9], axis=(0, 1)), 1e-5)


def test_ellipses_of_proportions_hold_their_share(rng, ax):
    concentration = np.array([9, 0.3, 2, 0.5])
    ellipses = plot.embedding(DirichletRows.of(jnp.asarray(concentration[None])), components=(2, 1), ax=ax).collections[
        0
    ]
    steps = rng.dirichlet(concentration, 5000)[:, [2, 1]] - np.asarray(ellipses.get_offsets())
    turned = (steps[:, 0] + 1j * steps[:, 1]) * np.exp(-1j * np.radians(ellipses.get_angles()))
    inside = np.hypot(turned.real / ellipses.get_widths(), turned.imag / ellipses.get_heights()) < 0.5
    assert abs(inside.mean() - 0.9) < 0.025
    assert ellipses.get_clip_path() is not None


def test_sources_keep_to_their_lanes_and_a_name_stays_text(rng):
    x = planted(rng)
    post, time = probdr.bootstrap(probdr.PCA(2), x, key=0), pd.Series(np.arange(60) / 2, name="$t$")
    ax = probdr.plot.sources(post, x, time=time, components=[1, 0])
    for lane, (line, band, z) in enumerate(zip(ax.lines, ax.collections, post.embed(x).mean.T[::-1], strict=True)):
        assert np.array_equal(line.get_xdata(), time)
        assert np.corrcoef(line.get_ydata(), z)[0, 1] > 0.9999
        assert np.abs(band.get_paths()[0].vertices[:, 1] + lane).max() == pytest.approx(0.45, 1e-4)
    assert ax.get_xlabel() == r"\$t\$"
    with pytest.raises(ValueError, match="time must have one entry for each row"):
        probdr.plot.sources(post.reference, x, time=time[1:])


def test_a_shepard_plot_pairs_each_known_distance_with_the_maps(rng, ax):
    pairs, names = pdist(rng.normal(size=(8, 3))), list("abcdefgh")
    pairs[4] = np.nan
    table = pd.DataFrame(squareform(pairs), names, names)
    fit = probdr.MDS(2, kind="ordinal").fit(probdr.Distances(table))
    assert plot.shepard(fit, probdr.Distances(table.iloc[::-1, ::-1]), ax=ax) is ax
    drawn, expected = np.asarray(ax.collections[0].get_offsets()), np.c_[pairs, pdist(fit.coordinates)]
    assert_close(drawn[np.argsort(drawn[:, 0])], expected[np.argsort(pairs)[:-1]], 1e-5)
    assert np.all(np.diff(ax.lines[0].get_xydata(), axis=0) >= 0)


def test_a_shepard_plot_pairs_no_rows_in_another_order(rng, ax):
    x = rng.normal(size=(8, 2))
    plot.shepard(probdr.ClassicalMDS(2).fit(x), x[::-1], ax=ax)
    np.testing.assert_allclose(*ax.collections[0].get_offsets().T, 1e-4)
    with pytest.raises(ValueError, match="in the order in which they were fitted"):
        plot.shepard(probdr.LLE(1, n_neighbors=4).fit(x), x[::-1], ax=ax)


def test_rows_can_be_named_in_plain_text():
    ax = probdr.plot.embedding([[0, 1], [2, 3], [4, 5]], names=["$a$", None, "c"])
    assert [(text.get_text(), *text.xy) for text in ax.texts] == [(r"\$a\$", 0, 1), ("c", 4, 5)]


def test_more_groups_than_colours_warn(rng, ax):
    with pytest.warns(probdr.DataWarning, match="25 groups, but only 20 colours"):
        plot.embedding(rng.normal(size=(50, 2)), color=[f"g{i % 25}" for i in range(50)], ax=ax)


def test_a_large_map_draws_a_few_regions_and_keeps_the_odd_one(rng, ax):
    mean, sizes = rng.normal(size=(5000, 2)), np.where(np.arange(5000) == 77, 4, 0.01)
    points = probdr.Embedding(jnp.asarray(mean), jnp.asarray(sizes[:, None, None] * np.eye(2)), "gibbs")
    ellipses, dots = plot.embedding(points, ax=ax).collections
    assert (len(ellipses.get_offsets()), len(dots.get_offsets())) == (50, 5000)
    assert ax.get_title() == "90% regions of 50 of the 5,000 rows (gibbs)"
    assert ellipses.get_widths().max() == pytest.approx(4 * np.sqrt(-2 * np.log(0.1)), 1e-4)
    assert np.quantile(cdist(mean, ellipses.get_offsets()).min(axis=1), 0.95) < 0.6
    assert len(plot.embedding(points, max_regions=None).collections[0].get_offsets()) == 5000


def test_a_centres_region_holds_its_share_of_the_draws(points, rng, ax):
    draws = np.asarray(points.mean) + rng.standard_t(4, size=(2000, 1, 3))
    ellipses = plot.embedding(points, color=["a", "b", "a", None], centers=draws, prob=0.8, ax=ax).collections[0]
    steps = draws[:, [0, 2], :2].mean(axis=1) - np.asarray(ellipses.get_offsets())[0]
    turned = (steps[:, 0] + 1j * steps[:, 1]) * np.exp(-1j * np.radians(ellipses.get_angles()[0]))
    inside = np.hypot(turned.real / ellipses.get_widths()[0], turned.imag / ellipses.get_heights()[0]) < 0.5
    assert (len(ellipses.get_offsets()), round(inside.mean(), 2)) == (2, 0.8)
    with pytest.raises(ValueError, match="sample_coordinates"):
        plot.embedding(points, centers=draws[:, :3], ax=ax)


@pytest.mark.parametrize("n", [40, 400])
def test_names_do_not_overlap(rng, ax, n):
    plot.embedding(rng.normal(size=(n, 2)), names=[f"row {i}" for i in range(n)], ax=ax).figure.canvas.draw()
    boxes = [Text.get_window_extent(text) for text in ax.texts if text.get_visible()]
    assert len(boxes) >= 40
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert ax.artists[0].note.get_text() == f"no room for {n - len(boxes)} more names" * (n > 40)


@pytest.fixture
def blocks(rng):
    """Columns a, c and e load on the first component, and the rest on the second. Other loadings straddle zero."""
    loadings = np.array([[0.7, 0], [0, 0.5], [-0.9, 0], [0, 0.8], [0.6, 0], [0, -0.3]])
    table = pd.DataFrame(planted(rng), columns=[*"abcdef"])
    samples = {"loadings": loadings + 0.02 * rng.normal(size=(1, 400, 6, 2)), "mean": rng.normal(size=(1, 400, 6))}
    samples["noise_variance"], fit = rng.uniform(0.2, 0.3, (1, 400)), probdr.PPCA(2).fit(table)
    yield probdr.Posterior.from_samples(fit.model, samples, reference=fit, symmetry=Identity()), loadings, table
    pyplot.close("all")


def test_a_heatmap_is_sorted_and_strikes_out_what_may_be_zero(blocks):
    post, loadings, _ = blocks
    ax, order = plot.loadings_heatmap(post), [2, 0, 4, 3, 1, 5]
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_yticklabels()] == [*"caedbf"]
    assert_allclose(ax.images[0].get_array(), loadings[order], atol=0.01)
    assert_allclose(np.mean(ax.collections[0].get_segments(), axis=1)[:, ::-1], np.argwhere(loadings[order] == 0))


def test_each_component_has_a_panel_with_the_largest_loadings(blocks):
    panels = plot.loadings(blocks[0], max_columns=4).figure.axes
    assert [label.get_text() for label in panels[0].get_yticklabels()] == [*"cadb"]
    assert_allclose([own.lines[1].get_xdata() for own in panels], blocks[1][[2, 0, 3, 1]].T, atol=0.01)


def test_a_biplots_arrows_are_the_loadings_on_its_second_axes(blocks):
    post, loadings, table = blocks
    ax = plot.biplot(post, table, components=(1, 0))
    ax.figure.canvas.draw()
    scale = np.ptp(ax.get_xlim()) / np.ptp(ax.child_axes[0].get_xlim())
    tips = {text.get_text(): np.array(text.xy) / scale for text in ax.texts}
    assert_allclose([tips[name] for name in "abcdef"], loadings[:, ::-1], atol=0.01)
    assert_close(np.asarray(ax.collections[0].get_offsets()), post.embed(table).mean[:, ::-1], 1e-5)
    label = f"component 0 ({post.to_frame('explained_variance_ratio')['mean'][0]:.0%} of variance)"
    with pytest.warns(probdr.DataWarning, match="paired by position"):
        plot.biplot(post, table, color=table["a"].sort_values())
    assert ax.get_ylabel() == plot.embedding(post.embed(table)).get_xlabel() == label
