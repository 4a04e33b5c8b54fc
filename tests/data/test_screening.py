"""Tables that hold something other than what they seem to."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import datasets
from support import assert_close, planted, planted_ratings, punch, two_views

import probdr
import probdr.sklearn
from probdr import DataWarning
from probdr._data.rows import read_rows


def read(x, **options):
    return read_rows(x, gaps=True, **options)


@pytest.mark.parametrize("code", [-999, 999, -99.99, 1e7, -32768, -99999, 1e20, 9.96921e36])
@pytest.mark.parametrize("rows", [[3], [3, 40], range(3, 23)], ids=["one", "two", "many"])
def test_a_code_for_missing_is_named(rng, code, rows):
    x = planted(rng)
    x[rows, 2] = code
    holed = np.where(np.arange(60)[:, None] % 7 == np.arange(6), np.nan, x)
    for table in (x, holed, jax.device_put(x)):
        with pytest.warns(DataWarning, match=f"x is {np.float32(code):.7g} in row 3, column 2".replace("+", r"\+")):
            read(table)


@pytest.mark.parametrize(
    ("levels", "code"),
    [((1, 6), 99), ((18, 90), -999), ((0, 2), -99), ((0, 2), 99), ((2700, 6300), -999), ((0, 1), 9999)],
)
def test_a_code_is_found_among_whole_numbers_beside_a_column_in_larger_units(rng, levels, code):
    x = np.c_[rng.lognormal(11, 1, 500), rng.integers(*levels, 500)]
    x[7, 1] = code
    with pytest.warns(DataWarning, match=f"is {code} in row 7, column 1"):
        read(x)


def test_a_code_is_found_in_a_second_view_in_moments_in_distances_and_in_ratings(rng):
    x, y = two_views(rng)
    y[5, 1] = -999
    with pytest.raises(DataWarning, match="y is -999 in row 5, column 1"):
        probdr.CCA(2).fit(x, y)
    with pytest.raises(DataWarning, match="x is -999 in row 5, column 1"):
        probdr.Moments.from_batches([y])
    d = np.linalg.norm(x[:60, None] - x[:60], axis=2)
    d[4, 9] = d[9, 4] = 9999
    with pytest.raises(DataWarning, match="d is 9999 in row 9, column 4"):
        probdr.ClassicalMDS(2).fit(probdr.Distances(d))
    values = np.r_[rng.integers(1, 6, 19), -999]
    with pytest.raises(DataWarning, match="rating is -999 for user 'u4' and item 3"):
        probdr.MatrixFactorization(1).fit(
            probdr.Ratings([f"u{i // 4}" for i in range(20)], [0, 1, 2, 3] * 5, values), key=0
        )


def test_honest_tables_are_left_as_they_are(rng):
    tables = [load().data for load in (datasets.load_wine, datasets.load_digits, datasets.load_breast_cancer)]
    tables += [rng.lognormal(0, sigma, (n, 200)) for sigma in (1, 2, 3) for n in (30, 300, 5000)]
    tables += [rng.negative_binomial(0.05, 0.01, (300, 200)), planted(rng) + 1e4 * (np.arange(60) % 2)[:, None]]
    for table in tables:
        np.testing.assert_array_equal(read(table).values, table.astype("f4"))


def test_real_tables_are_left_as_they_are(real_table):
    pixels = real_table("mnist5k")
    for table in [
        pixels,
        pixels / 255,
        pixels[:50],
        *map(real_table, ["penguins_complete", "bfi_complete", "foetal_ecg"]),
    ]:
        np.testing.assert_array_equal(read(table).values, np.asarray(table, "f4"))


def test_a_row_of_no_weight_may_hold_anything(rng):
    x = planted(rng)
    x[3] = -999
    assert read(x, weights=np.arange(60) != 3).values[3, 0] == -999


def with_sums(rng, dtype):
    """Three correlated columns and a sum of shares, and the same table with that column exactly 1."""
    p, x = rng.random((200, 5)).astype(dtype), planted(rng, 200, 3, 1).astype(dtype)
    sums = (p / p.sum(1, keepdims=True)).sum(1)
    assert np.ptp(sums) > 0
    return np.c_[x, sums], np.c_[x, np.ones_like(sums)]


@pytest.mark.parametrize(("made", "held"), [("f8", "f8"), ("f4", "f4"), ("f4", "f8")])
def test_a_column_that_is_constant_but_for_rounding_is_constant(rng, made, held):
    found, expected = (probdr.sklearn.PCA(2, standardize=True).fit(x.astype(held)) for x in with_sums(rng, made))
    assert_close(found.components_, expected.components_, 1e-6)
    assert np.abs(found.components_[:, 3]).max() < 1e-6


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_it_is_so_in_every_reader(rng, dtype):
    x, labels = with_sums(rng, dtype)[0], np.arange(200) % 2
    for values in (
        read(x).values,
        read(jax.device_put(x)).values,
        jax.jit(lambda x: read(x).values)(x),
        probdr.FisherDiscriminant(1)._read(x, labels).values,
        probdr.CCA(1)._read(x[:, :2], x).y.values,
        probdr.NCA()._read(x, labels).values,
    ):
        assert np.ptp(np.asarray(values)[:, 3]) == 0
    holed = read(punch(rng, x))
    assert np.ptp(holed.values[holed.observed[:, 3], 3]) == 0


def test_it_is_so_in_small_batches_and_about_zero(rng):
    x = with_sums(rng, "f4")[0]
    assert np.ptp(read(x - [0, 0, 0, 1]).values[:, 3]) == 0
    fit = probdr.PCA(2, standardize=True).fit(probdr.Moments.from_batches(x.reshape(-1, 5, 4)))
    assert np.abs(fit.components[:, 3]).max() < 1e-6


def test_steps_that_could_be_real_are_kept_with_a_warning(rng):
    x = np.c_[planted(rng), 10**7 + rng.integers(4, size=60)]
    with pytest.warns(DataWarning, match="Only the last digits that float32 holds vary in column 6"):
        assert np.ptp(read(x).values[:, 6]) == 3


@pytest.mark.parametrize("model", [probdr.FactorAnalysis(2), probdr.PCA(2), probdr.ICA(2), probdr.Isomap(2)], ids=str)
def test_a_matrix_is_not_taken_for_rows_in_silence(rng, model):
    table = pd.DataFrame(planted(rng, d=25))
    for matrix in (table.corr(), table.cov().round(2)):
        with pytest.raises(DataWarning, match=r"square and symmetric.*Pass the rows"):
            model.fit(matrix)
    with pytest.raises(DataWarning, match="square and symmetric"):
        probdr.Moments.from_data(table.corr())
    assert model._read(table[:25]).shape == model._read(np.eye(25)).shape == (25, 25)


def test_unordered_codes_are_not_taken_for_amounts_in_silence(rng):
    codes, table = rng.choice([10, 20, 30], 60), pd.DataFrame(planted(rng))
    for coded in (table.assign(site=pd.Categorical(codes)), pa.table({"site": pa.array(codes).dictionary_encode()})):
        with pytest.warns(DataWarning, match="unordered categories in column 'site'"):
            read(coded)
    harmless = table.assign(grade=pd.Categorical(codes, ordered=True), sex=pd.Categorical(codes == 10))
    np.testing.assert_array_equal(read(harmless).values[:, 6], codes)


IDS, DATES = np.arange(100, 180), pd.date_range("2020-01-01", periods=80)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (IDS, IDS[::-1].astype(str)),
        (DATES, DATES[::-1].astype(str)),
        (IDS, IDS + 500),
        (IDS, IDS[::-1]),
        (IDS - 100, (IDS[::-1] - 100).astype(str)),
    ],
)
def test_indexes_that_differ_warn_through_every_container(rng, ours, theirs):
    x, y = (pd.DataFrame(view, index) for view, index in zip(two_views(rng), (ours, theirs), strict=True))
    labels = pd.Series(np.arange(80) % 2, theirs)
    for call in (
        lambda: probdr.CCA(2).fit(x, y),
        lambda: probdr.PCCA(2).fit(probdr.Masked(x), probdr.Masked(y)),
        lambda: probdr.FisherDiscriminant(1).fit(x, probdr.Labels(labels)),
        lambda: probdr.PPCA(2).fit(probdr.Masked(x), weights=labels + 1),
    ):
        with pytest.raises(DataWarning, match="rows are paired by position"):
            call()


def test_a_default_index_is_quiet_and_no_index_changes_a_containers_structure(rng):
    x, y = two_views(rng)
    named = pd.DataFrame(x, [f"id{i}" for i in range(80)])
    assert_close(probdr.CCA(2).fit(named, pd.DataFrame(y)).correlations, probdr.CCA(2).fit(x, y).correlations, 1e-6)
    assert jax.tree.structure(probdr.Masked(named)) == jax.tree.structure(probdr.Masked(pd.DataFrame(x)))


def test_polars_integers_of_128_bits_are_read():
    wide = pl.DataFrame({"a": [1, None, 3], "id": [2**100, 5, 2**100]}, schema={"a": pl.Int128, "id": pl.Int128})
    assert probdr.Masked(wide.select("a")).values.tolist() == [[1], [0], [3]]
    assert list(probdr.Ratings(wide["id"], [0, 0, 1], wide["a"].fill_null(2)).users) == [5, 2**100]
    assert probdr.Labels(wide["id"]).codes.tolist() == [1, 0, 1]


def test_ratings_that_are_all_equal_warn(rng):
    clicks = planted_ratings(rng)[0] * 0 + 1
    with pytest.raises(DataWarning, match="Every rating is 1, so nothing can be learned"):
        probdr.MatrixFactorization(2).fit(clicks, key=0)
