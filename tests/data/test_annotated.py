"""Reading a `Table`, and choosing its likelihoods. Nothing here is fitted."""

import jax
import numpy as np
import pandas as pd
import pytest
from every_model import MODELS, fit_to, suited
from scipy import sparse
from support import assert_close, assert_identical, parameters, planted

import probdr
from probdr import GeneralizedFactorAnalysis, Table
from probdr._data.schema import Schema, with_values

SIZES = ["small", "medium", "large"]


@pytest.fixture
def frame(rng):
    """A column of each type, each with a gap in a row of its own."""
    frame = pd.DataFrame(
        {
            "weight": rng.normal(size=30),
            "height": pd.array(rng.normal(size=30), "Float32"),
            "smokes": pd.array(np.arange(30) % 2 > 0, "boolean"),
            "size": pd.Categorical(np.resize(SIZES, 30), SIZES, ordered=True),
            "pet": np.resize(["yak", "cat", "cat", "owl"], 30),
        }
    )
    return frame.mask(np.eye(30, 5, dtype=bool))


def read(x, likelihood=None):
    return GeneralizedFactorAnalysis(1, likelihood=likelihood)._read(x)


def as_polars(frame):
    polars = pytest.importorskip("polars")
    return polars.from_pandas(frame).with_columns(polars.col("size").cast(polars.String).cast(polars.Enum(SIZES)))


def as_arrow(frame):
    return pytest.importorskip("pyarrow").Table.from_pandas(frame)


def as_record_batch(frame):
    return as_arrow(frame).to_batches()[0]


def with_dates(frame):
    days = pd.Categorical(frame["pet"]).rename_categories(pd.date_range("2020", periods=3, unit="ns"))
    return frame.assign(pet=days)


def backed_by_arrow(frame):
    return as_arrow(frame).to_pandas(types_mapper=pd.ArrowDtype)


def with_other_dtypes(frame):
    return frame.astype({"smokes": object, "pet": pd.CategoricalDtype(["cat", "owl", "yak"]), "height": float})


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, as_polars, as_arrow, as_record_batch, backed_by_arrow, with_dates, with_other_dtypes]
)
def test_each_kind_of_dataframe_gives_the_same_codes_and_likelihoods(frame, convert):
    table = Table(convert(frame))
    codes = np.c_[frame.iloc[:, :2].astype(float), np.arange(30)[:, None] % [2, 3], np.resize([2, 0, 0, 1], 30)]
    np.testing.assert_array_equal(table.values, np.where(np.eye(30, 5), np.nan, codes).astype("f4"))
    assert list(table.columns) == list(frame)
    assert read(table).layout.likelihoods == ("normal", "normal", "bernoulli", "ordinal", "categorical")


def test_likelihoods_are_given_for_all_columns_for_each_or_by_name(frame):
    expected = ("student_t", "normal", "bernoulli", "categorical", "categorical")
    for given in ({"size": "categorical", "weight": "student_t"}, list(expected), pd.Series(expected, frame.columns)):
        assert read(frame, given).layout.likelihoods == expected
    assert set(read(frame.iloc[:, 2:], "categorical").layout.likelihoods) == {"categorical"}


def test_levels_put_text_in_order_and_may_be_unused(frame):
    rows = read(Table(frame, levels={"pet": ["yak", "emu", "owl", "cat"]}), {"pet": "ordinal"})
    assert np.asarray(rows.values)[8:12, 4].tolist() == [0, 3, 3, 2]
    assert rows.layout.n_thresholds == 3


def test_new_rows_are_matched_by_name_and_by_label_whatever_levels_they_have(frame):
    errors = pd.DataFrame(np.outer(np.arange(30), [1, 2, 0, 0, 0]), columns=frame.columns)
    rows = read(Table(frame, errors=errors))
    some = frame.iloc[[7, 8], ::-1].astype({"size": object})
    new = rows.schema.read(Table(some, errors=errors.iloc[[7, 8], [1, 0, 2, 3, 4]]))
    assert_identical(np.asarray(new.values), np.asarray(rows.values)[[7, 8]])
    assert_identical(np.asarray(new.context["errors"]), np.asarray(rows.context["errors"])[[7, 8]])


def test_covariates_of_text_become_indicators_of_the_levels_that_occur(frame):
    soil = pd.Categorical(np.resize(["sand", "clay", "peat"], 30), ["loam", "sand", "peat", "clay"])
    covariates = pd.DataFrame({"soil": soil, "depth": np.arange(30) ** 2})
    rows = read(Table(frame, covariates=covariates))
    assert list(rows.schema.covariate_names) == ["soil=peat", "soil=clay", "depth"]
    assert np.asarray(rows.context["covariates"])[:3].tolist() == [[0, 0, 0], [0, 1, 1], [1, 0, 4]]
    new = Table(frame[2:3], covariates=pd.DataFrame({"depth": [4], "soil": ["peat"]}, [2]))
    assert np.asarray(rows.schema.read(new).context["covariates"]).tolist() == [[1, 0, 4]]


def test_a_bare_categorical_is_one_covariate_of_labels(frame):
    arrow = pytest.importorskip("pyarrow")
    for given in (batches := pd.Categorical([10, 20, 30] * 10, [30, 10, 20]), arrow.array(batches)):
        assert list(read(Table(frame, covariates=given)).schema.covariate_names) == ["0=10", "0=20"]


def test_a_column_may_have_the_name_of_an_attribute(frame):
    assert Table(frame.rename(columns={"pet": "dtype"})).shape == (30, 5)


def test_numbers_are_never_taken_for_the_positions_of_levels_that_they_could_spell(frame):
    children = pd.DataFrame({"n": pd.Categorical([1, 2, "3+"] * 10), "weight": frame["weight"]})
    schema = read(Table(children, covariates=[*"12345"] * 6)).schema
    new = pd.DataFrame({"n": [2, 1, np.nan], "weight": 0.5})
    assert np.asarray(schema.read(Table(new, covariates=[*"112"])).values)[:, 0].tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match=r"column 'n' holds numbers, which could be its levels .* or their positions"):
        schema.read(Table(new.to_numpy(), covariates=[*"112"]))
    with pytest.raises(ValueError, match="holds 1 in row 0, which is not in the fit's levels: '1', '2'"):
        schema.read(Table(new, covariates=[1, 1, 2]))


@pytest.mark.parametrize("word", ["?", ".", "-", "e"])
def test_a_stray_word_among_numerals_warns_and_a_level_such_as_3_or_more_does_not(frame, word):
    ages = pd.DataFrame({"age": ["31", " 4.5e1", word, "-28.", ".5"] * 6})
    for x, covariates in [(ages, None), (frame, ages)]:
        with pytest.warns(probdr.DataWarning, match=f"column 'age' holds numerals beside '[{word}]'"):
            Table(x, covariates=covariates)
    assert Table(ages.replace(word, "60+")).shape == Table(ages.astype("category")).shape


def test_a_letter_that_a_numeral_may_hold_is_still_a_label():
    schema = Schema.of(Table(pd.DataFrame({"grade": [*"DE-"]})))
    assert schema.read(Table([[2.0], [0.0]])).values.tolist() == [[2], [0]]


def test_an_unordered_categorical_is_sorted_where_order_matters(frame):
    for is_ordered, expected in [(False, [1, 0]), (True, [0, 1])]:
        state = pd.Categorical(["well", "ill"] * 15, ["well", "ill"], is_ordered)
        assert np.asarray(read(frame.assign(n=state), {"n": "bernoulli"}).values)[:2, -1].tolist() == expected


def test_simulated_rows_are_read_with_the_likelihoods_that_made_them(frame):
    model = GeneralizedFactorAnalysis(1)
    rows = model._template(Table(frame))
    layout = read(with_values(Table(frame), rows.values, rows.schema)).layout
    assert layout.likelihoods == ("normal", "normal", "bernoulli", "ordinal", "categorical")


def test_a_table_passes_through_jit_and_vmap(frame):
    table = Table(frame, offset=np.arange(30), covariates=np.arange(30) % 4)
    assert_close(jax.jit(lambda own: own)(table).offset, table.offset, 0)
    stack = Table(np.ones((3, 30, 5)), offset=np.arange(90).reshape(3, 30))
    assert jax.vmap(lambda own: own.offset[0] + own.values.sum())(stack).tolist() == [150, 180, 210]


@pytest.mark.parametrize("numbers", [np.arange(30) % 2, np.arange(30) % 5 + 1.0, np.arange(30) ** 3 // 900])
def test_numbers_that_look_discrete_warn_unless_their_likelihood_is_given(frame, numbers):
    with pytest.warns(probdr.DataWarning, match="column 'n' look like counts or levels.* setting likelihood"):
        read(frame.assign(n=numbers))
    assert read(frame.assign(n=numbers), {"n": "normal"}).layout.likelihoods[-1] == "normal"


@pytest.mark.parametrize(
    ("cells", "likelihood", "message"),
    [
        ([3, 0, -1], "poisson", "x is -1 in row 2, column 'n', but 'poisson' takes only whole numbers"),
        ([3, 0.5, 1], "negative_binomial", r"x is 0\.5 in row 1, column 'n'"),
        ([3, 0, 1], "lognormal", "x is 0 in row 1, column 'n', but 'lognormal' takes only positive"),
        ([0, 1, 9], "bernoulli", "column 'n' has 3 levels"),
        ([1, np.nan], "ordinal", "column 'n' has only one level"),
        (["same"], None, "column 'n' has only one level"),
        ([f"id {i}" for i in range(30)], None, "column 'n' has 30 levels in 30 cells"),
        (["low", "high", "mid"], "ordinal", "column 'n' holds labels that have no order"),
        (["none", "few", "3"], "poisson", "column 'n' holds text"),
        ([2**24, 2**24 + 2], "categorical", "column 'n' has the level 16777216"),
    ],
)
def test_a_column_that_its_likelihood_cannot_take_is_named(frame, cells, likelihood, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(frame.assign(n=np.resize(cells, 30)), {"n": likelihood})


def test_a_bad_sparse_count_is_named():
    with pytest.raises(ValueError, match="x is -2 in row 7, column 3"):
        read(sparse.coo_array(([1, 4, -2], ([0, 5, 7], [1, 0, 3])), (30, 5)), "poisson")


def spoiled(value, *place):
    values = np.ones((30, 5)[: len(place)])
    values[place] = value
    return values


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"covariates": pd.DataFrame({"age": spoiled(np.nan, 4)})}, "missing or infinite in row 4, column 'age'"),
        ({"covariates": pd.DataFrame({"site": ["a", None, "b"] * 10})}, "missing or infinite in row 1, column 'site'"),
        ({"covariates": pd.DataFrame({"m": range(30), "cm": range(5, 3005, 100)})}, "covariate 'cm' repeats 'm'"),
        ({"covariates": pd.DataFrame({"a": [*"xyz"] * 10, "b": [0, 0, 1] * 10})}, "covariate 'b' repeats 'a=y'"),
        ({"covariates": pd.DataFrame({"year": [2020] * 30})}, "covariate 'year' is constant"),
        ({"covariates": pd.DataFrame({"id": map(str, range(30))})}, "column 'id' has 30 levels in 30 rows"),
        ({"covariates": np.ones(29)}, "covariates must have a row for each"),
        ({"offset": spoiled(-np.inf, 3)}, "offset is -inf in row 3, for every column"),
        ({"offset": spoiled(-np.inf, 3, 1)}, "offset is -inf in row 3, column 'height'"),
        ({"errors": spoiled(-0.5, 2, 0)}, r"errors is -0\.5 in row 2, column 'weight'"),
        ({"errors": spoiled(1, 2, 0)}, "errors is not zero in row 0, column 'smokes'"),
        ({"errors": pd.DataFrame({"weight": np.ones(30)})}, "errors has only the column 'weight' of x"),
        ({"levels": {"pet": ["cat", "owl"]}}, "column 'pet' holds 'yak' in row 0, which is not in levels"),
        ({"levels": {"pets": ["cat", "owl"]}}, "levels names 'pets', which is not among the columns"),
    ],
)
def test_a_bad_part_is_named(frame, parts, message):
    with pytest.raises(ValueError, match=message):
        read(Table(frame, **parts))


def test_parts_whose_index_is_in_another_order_warn(frame):
    for name in ("covariates", "offset", "errors"):
        with pytest.warns(probdr.DataWarning, match=f"x and {name} have the same index labels in different orders"):
            Table(frame, **{name: pd.Series(range(30), range(29, -1, -1))})
    with pytest.warns(probdr.DataWarning, match="covariates and offset have the same index labels"):
        Table(np.ones((30, 2)), covariates=frame["size"].bfill(), offset=pd.Series(0, range(29, -1, -1)))


def test_new_rows_must_have_the_levels_and_the_parts_that_the_fit_had(frame):
    schema = read(Table(frame, offset=0.5)).schema
    with pytest.raises(ValueError, match="column 'pet' holds 'emu' in row 0, which is not in the fit's levels"):
        schema.read(Table(frame.assign(pet="emu"), offset=0))
    with pytest.raises(ValueError, match=r"must be a probdr\.Table with offset"):
        schema.read(Table(frame))
    with pytest.raises(ValueError, match="has errors, which the fit did not"):
        schema.read(Table(frame, offset=0, errors=1))
    with pytest.raises(ValueError, match="offset has the fit's columns in another order, and x has no names"):
        schema.read(Table(np.ones((30, 5)), offset=frame.notna().iloc[:, ::-1]))


def test_an_exposure_that_is_not_a_logarithm_is_refused(rng):
    with pytest.raises(ValueError, match="must be the logarithm of the exposure"):
        read(Table(rng.poisson(3, (30, 5)), offset=np.full(30, 2000)), "poisson")


TAKE_OFFSETS = GeneralizedFactorAnalysis, probdr.GroupFactorAnalysis, probdr.LatentModel


@pytest.mark.parametrize("cls", [c for c in MODELS if not issubclass(c, TAKE_OFFSETS)])
def test_any_other_model_refuses_what_it_cannot_use(cls, rng):
    with pytest.raises(TypeError, match=r"x is a Table.*, which this model cannot use"):
        fit_to(cls(2), Table(suited(cls(2), planted(rng)), offset=np.ones(60)))


def test_a_table_of_numbers_alone_is_an_ordinary_one(rng):
    x = planted(rng)
    assert_identical(parameters(probdr.PCA(2).fit(Table(x))), parameters(probdr.PCA(2).fit(x)))
