import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from support import assert_identical

import probdr
from probdr import Counts, Ratings

TABLE = np.array([[2, 0, 1], [0, 0, 0], [0, 300, 4]])
WORDS = ["owl", "cat", "yak"]


def dense(counts):
    return sparse.coo_array((counts.values, (counts.rows, counts.columns)), counts.shape).toarray()


def triples(ratings):
    entries = zip(ratings.rows, ratings.columns, ratings.values, strict=True)
    return [(ratings.users[i], ratings.items[j], value) for i, j, value in entries]


@pytest.mark.parametrize(
    "kind",
    [
        np.ndarray.tolist,
        lambda x: x.astype("u2"),
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.lil_array,
        sparse.dok_array,
        sparse.dia_array,
        lambda x: sparse.coo_array((np.uint8([4, 200, 2, 100, 1, 0]), ([2, 2, 0, 2, 0, 1], [2, 1, 0, 1, 2, 1]))),
        lambda x: pd.DataFrame(x, columns=WORDS).astype("Int64"),
        lambda x: pd.DataFrame(x, columns=WORDS).astype(pd.SparseDtype(int, 0)),
        lambda x: pl.DataFrame(x, WORDS),
    ],
)
def test_every_kind_of_table_gives_the_same_counts(kind):
    counts = Counts(kind(TABLE), WORDS)
    assert dense(counts).tolist() == TABLE.tolist()
    assert (list(counts.words), counts.lengths.tolist()) == (WORDS, [3, 0, 304])


BY_WORD, BY_COLUMN = {"cat": 1, "yak": 2, "owl": 0}, {2: "yak", 0: "owl", 1: "cat"}


@pytest.mark.parametrize(
    "words",
    [BY_WORD, BY_COLUMN, pd.Series(BY_WORD), pd.Series(BY_COLUMN), pd.Series(WORDS, [3, 9, 4]), np.array(WORDS, "S")],
)
def test_a_vocabulary_is_read_by_column(words):
    assert list(Counts(TABLE, words).words) == WORDS


@pytest.mark.parametrize("kind", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_a_bad_count_is_named(kind, value):
    with pytest.raises(ValueError, match=f"(?i){value} in row 2, column 'cat'"):
        Counts(kind(np.where(TABLE == 300, value, TABLE)), WORDS)


def test_fractional_counts_warn():
    with pytest.warns(probdr.DataWarning, match="0.5 in row 0, column 2.*tf-idf"):
        Counts(TABLE / 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (WORDS[:2], "2 entries"),
        (set(WORDS), "in order"),
        (BY_WORD.keys(), "in order"),
        (np.c_[WORDS], "in order"),
        (["a", "b", "a"], "'a' is repeated"),
    ],
)
def test_a_bad_vocabulary_is_refused(words, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Counts(TABLE, words)


@pytest.mark.slow
def test_a_huge_empty_table_costs_only_its_entries():
    x = sparse.coo_array(([1.0, 2.0], ([5, 999_999], [999_999, 3])), (10**6, 10**6))
    assert Counts(x).values.tolist() == [1, 2]
    assert triples(Ratings(x)) == [(5, 999_999, 1), (999_999, 3, 2)]


def test_sparse_tables_stack_for_vmap():
    stack = Counts([sparse.csr_array(TABLE), sparse.eye_array(3)])
    assert jax.vmap(lambda counts: counts.lengths)(stack).tolist() == [[3, 0, 304], [1, 1, 1]]


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pd.Categorical, pl.Series])
def test_every_kind_of_column_gives_the_same_ratings(kind):
    ratings = Ratings(kind([2**32 + 7, 7, 7]), kind(["up", "us", "it"]), kind([4, 0, 5]))
    assert triples(ratings) == [(7, "it", 5), (7, "us", 0), (2**32 + 7, "up", 4)]


def test_a_stored_zero_is_a_rating_and_a_gap_is_not():
    stored = Ratings(sparse.coo_array(([0.0, 3.0], ([1, 0], [0, 1]))))
    assert triples(stored) == [(0, 1, 3), (1, 0, 0)]
    assert_identical(Ratings([[np.nan, 3], [0, np.nan]]), stored)
    with pytest.warns(probdr.DataWarning, match="a zero is a rating"):
        Ratings(np.eye(4))


def test_a_repeated_pair_keeps_its_last_value():
    with pytest.warns(probdr.DataWarning, match="user 'al' and item 1"):
        assert triples(Ratings(["al", "bo", "al"], [1, 1, 1], [5, 3, 2])) == [("al", 1, 2), ("bo", 1, 3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["al", "bo"], [1, 2], [3, np.nan]), "nan in entry 1, of user 'bo' and item 2"),
        ((["al", "bo"], [1, 2], [3, None]), "nan in entry 1"),
        ((["al", None], [1, 2], [3, 4]), "users"),
        ((["al", "bo"], [1], [3, 4]), "one length"),
        (([], [], []), "empty"),
        ((np.float32([2**24 + 1, 0]), [1, 2], [3, 4]), "cannot tell neighbouring ids"),
        (([("al", "up", 2), ("bo", "up", 3)],), r"zip\(\*triples"),
        ((([0, 1], [1, 0], [3, 4]),), "could hold triples"),
        ((pd.DataFrame({"user": [1, 2]}), [1, 2], [3, 4]), "one column of ids"),
        ((pd.Series([2**60, None], dtype="Int64"), [1, 2], [3, 4]), "users has a missing label in row 1"),
        ((pd.DataFrame(TABLE),), r"probdr\.Ratings"),
        ((pl.DataFrame(TABLE),), r"probdr\.Ratings"),
    ],
)
def test_bad_ratings_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Ratings(*arguments)


def test_a_word_is_not_taken_for_an_attribute():
    words = ["collect", "toarray", "tocoo"]
    assert list(Counts(pd.DataFrame(TABLE, columns=words)).words) == words


@pytest.mark.parametrize("stack", [np.column_stack, np.vstack])
def test_an_array_of_triples_warns(stack):
    with pytest.warns(probdr.DataWarning, match="looks like triples"):
        Ratings(stack([np.arange(20) // 2, np.arange(20) % 7, np.full(20, 3.5)]))


def test_names_are_picked_by_arrays():
    words = Counts(TABLE, WORDS).words
    assert (words[np.array([2, 0])], words[[False, True, False]], words[np.int64(1)]) == (
        ["yak", "owl"],
        ["cat"],
        "cat",
    )
