import functools

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_identical, in_classes, parameters, planted, two_views

import probdr
from probdr import Moments


def test_merged_batches_give_the_mean_and_covariance_despite_an_offset(rng):
    x = (planted(rng, n=101) + 1e4).astype("f4")
    total = functools.reduce(Moments.merge, (Moments.from_data(x[i : i + 10]) for i in range(0, 101, 10)))
    assert total.count == 101
    assert_close(total.mean, x.mean(axis=0, dtype=float), 2 * np.finfo("f4").eps)  # It is rounded to float32.
    assert_close(total.covariance, np.cov(x.T), 1e-5)


@pytest.mark.parametrize("cls", [probdr.PCA, probdr.PPCA])
def test_moments_stand_in_for_weighted_rows(rng, cls):
    x, weights, model = planted(rng), rng.random(60) + 0.5, cls(2, standardize=True)
    expected = model.fit(x, weights=weights)
    traced = jax.jit(lambda x: model.fit(Moments.from_data(x, weights=weights)))(x)
    for fit in (model.fit(Moments.from_data(x, weights=weights)), traced):
        assert_close((parameters(fit), fit.info.objective), (parameters(expected), expected.info.objective), 1e-5)


def test_merging_matches_columns_by_name(rng):
    table = pd.DataFrame(planted(rng), columns=list("abcdef"))
    total = Moments.from_data(table[:30]).merge(Moments.from_data(table[30:][list("cabfed")]))
    assert_close(total.covariance, table.cov().to_numpy(), 1e-5)
    assert list(probdr.PCA(2).fit(total).columns) == list("abcdef")
    with pytest.raises(ValueError, match="missing 'f'"):
        total.merge(Moments.from_data(table[list("abcde")]))


def test_moments_refuse_what_they_cannot_do(rng):
    x = planted(rng)
    with pytest.raises(ValueError, match="missing"):
        Moments.from_data(np.where(x > 3, np.nan, x))
    with pytest.raises(ValueError, match="fewer than the two rows"):
        probdr.PCA(1).fit(Moments.from_data(x[:1]))
    with pytest.raises(ValueError, match=r"Pass weights to Moments\.from_data"):
        probdr.PCA(1).fit(Moments.from_data(x), weights=np.ones(60))
    with pytest.raises(TypeError, match="needs the rows themselves"):
        probdr.infer(probdr.PPCA(1), Moments.from_data(x), key=0)
    with pytest.raises(ValueError, match=r"memory limit.*Fit the rows"):
        Moments.from_data(np.zeros((2, 40_000)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("FactorAnalysis", None),
        ("FeatureSelection", None),
        ("CCA", "view"),
        ("PCCA", "view"),
        ("FisherDiscriminant", "labels"),
        ("FeatureSelection", "labels"),
    ],
)
def test_saved_batches_and_weights_give_the_fit_of_repeated_rows(rng, name, given, tmp_path):
    x, y = in_classes(rng, sizes=(30, 40, 31)) if given == "labels" else two_views(rng, 101)
    order = np.argsort(y, kind="stable")[::-1] if given == "labels" else slice(None)  # Classes appear late.
    views = [x[order] + 1000, y[order]] if given else [planted(rng, n=101, noise=1)]
    model, weights = getattr(probdr, name)(2), rng.integers(3, size=101)
    batches = [
        Moments.from_data(*(v[i : i + 10] for v in views), weights=weights[i : i + 10]) for i in range(0, 101, 10)
    ]
    probdr.save(tmp_path / "first", batches[0])
    assert_identical(probdr.load(tmp_path / "first"), batches[0])
    total = functools.reduce(Moments.merge, batches[1:], probdr.load(tmp_path / "first"))
    expected = model.fit(*(np.repeat(view, weights, axis=0) for view in views))
    for fit in (model.fit(total), model.fit(*views, weights=weights)):
        assert jax.tree.structure(fit) == jax.tree.structure(expected)
        assert_close((parameters(fit), fit.info.objective), (parameters(expected), expected.info.objective), 1e-4)


def test_moments_of_the_wrong_kind_are_refused(rng):
    x, y = in_classes(rng)
    labelled, paired = Moments.from_data(x, y), Moments.from_data(x, x[:, :2] ** 2)
    for moments in (labelled, paired):
        assert_close(probdr.PCA(2).fit(moments).components, probdr.PCA(2).fit(x).components, 1e-5)
    with pytest.raises(ValueError, match="needs Moments of two views, not of labelled rows"):
        probdr.CCA(1).fit(labelled)
    with pytest.raises(ValueError, match="Cannot merge"):
        labelled.merge(paired)


def test_labels_of_another_type_or_shape_are_not_misread(rng):
    x, y = rng.normal(size=(12, 3)), np.arange(12) % 3
    with pytest.raises(ValueError, match="one type"):
        probdr.Moments.from_data(x, y).merge(probdr.Moments.from_data(x, y.astype(str)))
    with pytest.raises(ValueError, match="a 1-D y is labels"):
        probdr.FeatureSelection(1).fit(probdr.Moments.from_data(x, y[:, None]))
