import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist
from sklearn import cross_decomposition, datasets, decomposition, discriminant_analysis, feature_selection, manifold
from sklearn.base import clone
from sklearn.ensemble import AdaBoostClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils import estimator_html_repr
from support import assert_close, assert_parallel, in_classes, planted, planted_topics, punch, two_views

import probdr
from probdr import sklearn as ours


def assert_same(first, second, names, tol=1e-9):
    for name in names.split():
        assert_close(getattr(first, name), getattr(second, name), tol)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "name", "peer", "classifier", "grid"),
    [
        ("digits", "PCA", decomposition.PCA, LogisticRegression(max_iter=500), [0.5, 0.9, 20]),
        ("wine", "FisherDiscriminant", discriminant_analysis.LinearDiscriminantAnalysis, SVC(), [1, 2]),
        ("breast_cancer", "Isomap", manifold.Isomap, KNeighborsClassifier(), [2, 3]),
    ],
)
def test_a_grid_search_gives_scikit_learns_scores(data, name, peer, classifier, grid):
    x, y = getattr(datasets, f"load_{data}")(return_X_y=True)

    def scores(reducer):
        steps = Pipeline([("scale", StandardScaler()), ("reduce", reducer()), ("classify", classifier)])
        search = GridSearchCV(steps, {"reduce__n_components": grid}, cv=2, error_score="raise")
        return search.fit(x[:568], y[:568]).cv_results_["mean_test_score"]

    assert_array_equal(scores(getattr(ours, name)), scores(peer))


@pytest.mark.slow
def test_worker_processes_give_the_same_scores_in_float64(rng):
    x = planted(rng, n=90) + 1e9
    searches = [GridSearchCV(ours.PPCA(), {"n_components": [1, 2]}, cv=3, n_jobs=n).fit(x) for n in (1, 2)]
    assert_allclose(*(search.cv_results_["mean_test_score"] for search in searches), rtol=1e-12)
    assert searches[1].best_params_ == {"n_components": 2}
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("options", [{"n_components": 2, "whiten": True}, {"n_components": 0.9}, {}])
def test_pca_has_scikit_learns_attributes_and_methods(rng, options):
    x = planted(rng)
    pca, peer = ours.PCA(**options).fit(x), decomposition.PCA(**options).fit(x)
    assert_same(pca, peer, "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_")
    assert_same(pca, peer, "noise_variance_ n_components_ n_samples_")
    assert_close(pca.inverse_transform(pca.transform(x)), peer.inverse_transform(peer.transform(x)), 1e-9)
    peer.whiten = False  # Whitening does not change the density, but scikit-learn's formula does.
    assert_close([pca.score(x), pca.get_precision()], [peer.score(x), peer.get_precision()], 1e-9)


def test_null_components_are_orthonormal_and_a_share_drops_them_quietly(rng):
    x = planted(rng, noise=0)
    components = ours.PCA().fit(x).components_
    assert_close(components @ components.T, np.eye(6), 1e-12)
    assert ours.PCA(0.999, whiten=True).fit(x).n_components_ == 2


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(30, 40, 50), (70, 50)])
def test_fisher_has_scikit_learns_attributes_and_methods(rng, sizes):
    x, y = in_classes(rng, sizes)
    fisher, peer = ours.FisherDiscriminant().fit(x, y), discriminant_analysis.LinearDiscriminantAnalysis().fit(x, y)
    assert_same(fisher, peer, "priors_ means_ xbar_ explained_variance_ratio_")
    assert_array_equal(fisher.classes_, peer.classes_)
    # scikit-learn's divisor is n - c, or n, by its version.
    ratio = np.linalg.norm(peer.coef_) / np.linalg.norm(fisher.coef_)
    assert min(abs(ratio - 1), abs(ratio - 120 / (120 - len(sizes)))) < 1e-9
    assert_close(fisher.coef_ * ratio, peer.coef_, 1e-9)
    assert_parallel(fisher.scalings_.T * ratio**0.5, peer.scalings_.T[: len(sizes) - 1], 1e-9)
    assert_close(fisher.decision_function(x), np.squeeze(x @ fisher.coef_.T + fisher.intercept_), 1e-9)
    assert np.isfinite(fisher.predict_log_proba(1e3 * x)).all()


def test_cca_gives_a_pair_and_works_within_a_pipeline(rng):
    x, y = two_views(rng)
    cca, peer = ours.CCA(3), cross_decomposition.CCA(3, tol=1e-20, max_iter=5000)
    for own, theirs in zip(cca.fit_transform(x, y), peer.fit_transform(x, y), strict=True):
        assert_parallel(own.T, (theirs / theirs.std(axis=0, ddof=1)).T, 1e-6)
    assert_parallel(cca.x_weights_.T[:1], peer.x_weights_.T[:1], 1e-6)
    least_squares = Ridge(1e-12).fit(x, y)
    assert_close([cca.coef_, cca.score(x, y)], [least_squares.coef_, least_squares.score(x, y)], 1e-9)
    assert_close(make_pipeline(ours.CCA(3), StandardScaler(), Ridge(1e-12)).fit(x, y).predict(x), cca.predict(x), 1e-9)


def test_factor_analysis_scores_as_scikit_learns_does(rng):
    x = planted(rng, n=200, noise=1)
    peer = decomposition.FactorAnalysis(1, tol=1e-12, svd_method="lapack", max_iter=100_000).fit(x)
    own = ours.FactorAnalysis(1).fit(x)
    assert_close([own.score(x), own.loglike_[-1]], [peer.score(x), peer.loglike_[-1]], 1e-6)
    assert_close(own.get_covariance(), peer.get_covariance(), 1e-3)


@pytest.mark.slow
def test_a_mixed_frame_goes_into_a_pipeline_as_it_is(rng):
    z = rng.normal(size=300)
    readings = z[:, None] + 0.7 * rng.normal(size=(300, 4))
    frame = pd.DataFrame(
        {
            "size": punch(rng, readings[:, :2], 0.1)[:, 0],
            "is_tall": readings[:, 1] > 0,
            "answer": np.where(readings[:, 2] > 0, "yes", "no"),
            "grade": pd.cut(readings[:, 3], [-9, -1, 1, 9], labels=["low", "fair", "high"]),
        }
    )
    step = ours.GeneralizedFactorAnalysis(1, likelihood={"answer": "bernoulli"})
    steps = make_pipeline(step, Ridge()).set_output(transform="pandas").fit(frame[:200], z[:200])
    assert list(step.likelihoods_.values()) == ["normal", "bernoulli", "bernoulli", "ordinal"]
    assert step.fit_.levels["grade"] == ["low", "fair", "high"]
    assert pickle.loads(pickle.dumps(steps)).score(frame[200:], z[200:]) > 0.7  # The best column alone gives 0.67.
    with pytest.raises(ValueError, match="'maybe'"):
        steps.predict(frame[200:].assign(answer="maybe"))


def test_a_selector_keeps_the_names_and_order_of_its_columns(rng):
    x, y = in_classes(rng)
    table = pd.DataFrame(x[:, ::-1], columns=list("abcde"))
    selectors = ours.FeatureSelection(2), feature_selection.SelectKBest(k=2)
    pd.testing.assert_frame_equal(*(own.set_output(transform="pandas").fit_transform(table, y) for own in selectors))
    unsupervised = ours.FeatureSelection(2, supervised=False).fit(table, y)
    assert_array_equal(unsupervised.indices_, probdr.FeatureSelection(2).fit(table).indices)


def test_distances_may_be_precomputed(rng):
    x, y = in_classes(rng)
    scores = [
        cross_val_score(make_pipeline(ours.ClassicalMDS(metric=metric), KNeighborsClassifier()), table, y, cv=2)
        for metric, table in [("euclidean", x), ("precomputed", cdist(x, x))]
    ]
    assert_array_equal(*scores)
    mds = ours.MDS(metric="precomputed").fit(cdist(x, x))
    assert_close(mds.stress_, np.sum((pdist(mds.embedding_) - pdist(x)) ** 2), 1e-9)


@pytest.mark.slow
def test_a_seed_is_the_models_key_and_held_out_scores_prefer_the_true_topics(rng):
    counts, held_out = np.split(planted_topics(rng, n=400)[0].astype("f4"), 2)
    topics = ours.LatentDirichletAllocation(3, random_state=5).fit(counts)
    assert_array_equal(topics.components_, probdr.LatentDirichletAllocation(3).fit(counts, key=5).topics)
    assert topics.score(held_out) > clone(topics).set_params(n_components=1).fit(counts).score(held_out)


@pytest.mark.parametrize("name", ["PCA", "PPCA", "FactorAnalysis", "CCA", "PCCA", "FisherDiscriminant"])
def test_partial_fit_ends_at_the_fit_of_all_rows_from_any_start(rng, name):
    x, y = two_views(rng, 101) if "CCA" in name else (planted(rng, 101, noise=1), np.zeros(101))
    if name == "FisherDiscriminant":
        x, y = in_classes(rng, (30, 40, 31))
        x, y = x[np.argsort(y)], np.sort(y)
    estimator = getattr(ours, name)(2)
    streamed, resumed, expected = clone(estimator), clone(estimator).fit(x[:80], y[:80]), estimator.fit_transform(x, y)
    for start in range(0, 101, 10):
        streamed = pickle.loads(pickle.dumps(streamed.partial_fit(x[start : start + 10], y[start : start + 10])))
    for own in (streamed, resumed.partial_fit(x[80:], y[80:])):
        assert_close(own.transform(x), np.asarray(expected), 1e-5)
    assert streamed.fit(x[:80], y[:80]).moments_.count == 80


def test_a_big_table_keeps_its_moments_and_one_with_gaps_warns(rng):
    x = planted(rng, n=750_000).astype("f4")
    assert ours.PCA(2).fit(x).partial_fit(x[:10]).n_samples_seen_ == 750_010
    with pytest.warns(probdr.DataWarning, match="starts anew"):
        assert ours.PPCA(2).fit(punch(rng, x[:60])).partial_fit(x[:10]).moments_.count == 10


def test_a_failed_call_leaves_the_estimator_as_it_was(rng):
    x, pca = planted(rng), ours.PCA(2)
    with pytest.raises(ValueError, match="missing"):
        pca.fit(punch(rng, x))
    with pytest.raises(NotFittedError):
        pca.transform(x)
    expected = pca.partial_fit(x).transform(x)
    for call, table in [
        (pca.partial_fit, x * [1, 1, np.inf, 1, 1, 1]),
        (pca.partial_fit, x[:, :5]),
        (pca.fit, x[:, :1]),
    ]:
        with pytest.raises(ValueError, match=r"infinite|5 features|only 1 col"):
            call(table)
    assert_array_equal(pca.transform(x), expected)


def test_tables_are_read_as_probdr_reads_them(rng):
    x = punch(rng, planted(rng))
    table, expected = pd.DataFrame(x, columns=list("abcdef")), ours.PPCA(2).fit_transform(x)
    for own in (np.ma.array(np.nan_to_num(x), mask=np.isnan(x)), table.convert_dtypes(), pl.from_pandas(table)):
        assert_array_equal(ours.PPCA(2).fit_transform(own), expected, strict=True)
    with pytest.raises(TypeError, match="column 'c' holds dates"):
        ours.PPCA(2).fit(table.assign(c=pd.Timestamp(0)))
    assert list(ours.PPCA(2).fit(table).fit_.columns) == list("abcdef")


def test_precision_follows_the_input_and_results_are_numpy_arrays(rng):
    x = planted(rng)
    for trained in ("f4", "f8"):
        pca = ours.PCA(2).fit(x.astype(trained))
        assert {type(leaf) for leaf in jax.tree.leaves(pca.fit_)} == {np.ndarray}
        assert pca.components_.dtype == trained
        for given in ("f4", "f8"):
            z = pca.transform(pd.DataFrame(x.astype(given)))
            assert (type(z), z.dtype, pca.inverse_transform(z).dtype) == (np.ndarray, given, given)
            assert z.flags.writeable


def test_an_unknown_parameter_is_refused_by_name():
    with pytest.raises(TypeError, match=r"no parameter 'solver'\. It has n_components, whiten"):
        ours.PCA(2, solver="full")


@pytest.mark.parametrize("estimator", [ours.PCA(2), ours.FeatureSelection(2)])
def test_numbered_columns_go_by_position_unless_they_are_shuffled(rng, estimator):
    x = planted(rng)
    expected = estimator.fit_transform(table := pd.DataFrame(x, columns=range(5, 11)))
    assert_array_equal(estimator.transform(pd.DataFrame(x)), expected)
    with pytest.raises(ValueError, match="another order"):
        estimator.transform(table.iloc[:, ::-1])


def test_the_fit_warns_where_float32_would_spoil_its_rows(rng):
    x = planted(rng)
    assert_close(ours.PCA(2).fit(x).fit_.transform(x), ours.PCA(2).fit_transform(x), 1e-5)
    with pytest.warns(probdr.DataWarning, match="erases the spread"):
        ours.PCA(2).fit(x + 1e7).fit_.transform(x + 1e7)


def test_a_stream_can_be_shown_too_early_and_keeps_its_declared_classes(rng):
    x, y = in_classes(rng)
    fisher = ours.FisherDiscriminant().partial_fit(x[y == "cat"], y[y == "cat"], classes=["yak", "owl", "cat"])
    assert "FisherDiscriminant" in estimator_html_repr(fisher)
    with pytest.raises(NotFittedError, match="single class"):
        fisher.predict(x)
    chances = fisher.partial_fit(x[y == "yak"], y[y == "yak"]).predict_proba(x)
    assert_close(chances[:, ::2], clone(fisher).fit(x[y != "owl"], y[y != "owl"]).predict_proba(x), 1e-9)


def test_weights_may_be_shares_of_the_rows(rng):
    x, y = in_classes(rng)
    first = AdaBoostClassifier(ours.FisherDiscriminant(), n_estimators=2).fit(x, y).estimators_[0]
    assert_same(first, ours.FisherDiscriminant().fit(x, y), "scalings_")


def test_a_map_takes_any_metric(rng):
    x, new = np.split(planted(rng, n=120), 2)
    expected = ours.ClassicalMDS(metric="precomputed").fit(cdist(x, x, "cosine")).transform(cdist(new, x, "cosine"))
    assert_close(ours.ClassicalMDS(metric="cosine").fit(x).transform(new), expected, 1e-9)


@pytest.mark.parametrize(
    "estimator", [ours.ClassicalMDS(), ours.MDS(), ours.KernelPCA(2), ours.KernelPCA(2, kernel="cosine")], ids=repr
)
def test_an_estimator_that_keeps_its_rows_warns_once_of_a_stray_cell(rng, estimator):
    x = planted(rng)
    x[3, 1] = -9999
    with pytest.warns(probdr.DataWarning) as caught:
        estimator.fit(x)
    assert sum("-9999" in str(own.message) for own in caught) == 1
