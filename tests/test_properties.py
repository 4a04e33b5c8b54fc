"""What must not change a fit, on seeded random tables."""

import numpy as np
import pytest
from support import assert_close, in_classes, parameters, planted, punch, two_views

import probdr

pytestmark = pytest.mark.parametrize("seed", range(3))


@pytest.fixture(params=["PCA", "PPCA", "PPCA with gaps"])
def case(request, seed):
    rng = np.random.default_rng(seed)
    x = planted(rng)
    return getattr(probdr, request.param.split()[0]), punch(rng, x) if "gaps" in request.param else x, rng


def test_an_offset_moves_only_the_mean(case):
    cls, x, rng = case
    x, offset = np.round(x * 64) / 64, rng.integers(-10_000, 10_000, size=6)  # Both are exact in float32.
    plain, shifted = cls(2).fit(x), cls(2).fit(x + offset)
    assert_close(parameters(shifted.replace(mean=plain.mean)), parameters(plain), 1e-4)
    assert_close(shifted.transform(x + offset), plain.transform(x), 1e-3)


@pytest.mark.parametrize("unit", [1e-12, 1e-5, 1e3, 1e12])
def test_a_common_unit_only_scales_the_reconstruction(case, unit):
    cls, x, _ = case
    plain, scaled = cls(2).fit(x), cls(2).fit(unit * x)
    expected = plain.inverse_transform(plain.transform(x))
    assert_close(scaled.inverse_transform(scaled.transform(unit * x)) / unit, expected, 1e-3)


def test_standardising_ignores_each_columns_units(case):
    cls, x, rng = case
    model, units = cls(2, standardize=True), 10.0 ** rng.integers(-25, 25, size=6)
    assert_close(model.fit(x * units).transform(x * units), model.fit(x).transform(x), 1e-3)


def test_the_order_of_rows_and_columns_does_not_matter(case):
    cls, x, rng = case
    rows, columns = rng.permutation(60), rng.permutation(6)
    assert_close(cls(2).fit(x[rows][:, columns]).transform(x[:, columns]), cls(2).fit(x).transform(x), 1e-3)


def test_a_weight_is_a_repeated_row(case):
    cls, x, rng = case
    model, weights = cls(2, standardize=True), rng.permutation(np.repeat([0, 1, 2], 20))
    weighted, repeated = model.fit(x, weights=weights), model.fit(np.repeat(x, weights, axis=0))
    assert_close(parameters(weighted), parameters(repeated), 1e-3)
    assert_close(weighted.info.objective, repeated.info.objective, 1e-4)


@pytest.mark.parametrize("name", ["FactorAnalysis", "CCA", "PCCA", "FisherDiscriminant"])
def test_models_that_ignore_units_also_ignore_offsets_and_order(seed, name):
    rng, model = np.random.default_rng(seed), getattr(probdr, name)(2)
    views = in_classes(rng) if "Fisher" in name else two_views(rng, 120) if "CCA" in name else [planted(rng, 120, 12)]
    x, y = np.round(views[0] * 64) / 64, views[1:]
    rows, columns = rng.permutation(120), rng.permutation(x.shape[1])
    other = (x + rng.integers(-10_000, 10_000, x.shape[1]))[:, columns] * 2.0 ** rng.integers(-35, 35, x.shape[1])
    moved = model.fit(other[rows], *(view[rows] for view in y))
    assert_close(moved.transform(other), model.fit(x, *y).transform(x), 1e-3)


@pytest.mark.parametrize("offset", [1e3, 3e4])
def test_a_column_that_repeats_another_in_other_units_adds_nothing(seed, offset):
    rng = np.random.default_rng(seed)
    x, y = in_classes(rng)
    x[:, 0] += offset
    twice = np.c_[x, 1.8 * x[:, 0] + 32]
    fisher, other = probdr.FisherDiscriminant(2), x[:, 1:4] + rng.normal(size=(120, 3))
    assert_close(fisher.fit(twice, y).predict_proba(twice), fisher.fit(x, y).predict_proba(x), 0.01)
    assert probdr.CCA(2).fit(twice, other).rank == 5
    with pytest.raises(ValueError, match="x has rank 5"):
        probdr.FeatureSelection(6).fit(twice)
