import weakref

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import assert_close, assert_identical, in_classes, parameters, planted, two_views

import probdr
from probdr import Moments


def cut(*views, size=10):
    for start in range(0, len(views[0]), size):
        yield tuple(None if view is None else view[start : start + size] for view in views)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PCA", "PPCA", "FactorAnalysis", "CCA", "PCCA", "FisherDiscriminant"])
def test_a_short_last_batch_gives_the_fit_of_all_rows(rng, name):
    if name == "FisherDiscriminant":
        views = in_classes(rng, sizes=(30, 40, 31))
    else:
        views = two_views(rng, 101) if "CCA" in name else [planted(rng, n=101, noise=1)]
    model = getattr(probdr, name)(2)
    fit, expected = model.fit(Moments.from_batches(cut(*views))), model.fit(*views)
    assert jax.tree.structure(fit) == jax.tree.structure(expected)
    assert_close(parameters(fit), parameters(expected), 1e-4)


def test_classes_may_first_appear_in_late_batches(rng):
    y = np.repeat(["k", "b", "z", "a", "y", "c"], 17)
    x = rng.normal(size=(102, 5)) + np.repeat(rng.normal(size=(6, 5)), 17, axis=0)
    moments = Moments.from_batches(cut(x, y))
    assert list(moments.classes) == [*"abckyz"]
    assert_close(moments._by_class.centres.mean, pd.DataFrame(x).groupby(y).mean().to_numpy(), 1e-5)
    assert_close(moments.covariance, np.cov(x.T), 1e-5)


def test_a_saved_stream_resumes(rng, tmp_path):
    x, weights = planted(rng, n=101), rng.integers(3, size=101)
    probdr.save(tmp_path / "half", Moments.from_batches(cut(x[:50], None, weights[:50])))
    total = probdr.load(tmp_path / "half").merge(Moments.from_batches(cut(x[50:], None, weights[50:])))
    assert_close(total.covariance, np.cov(x.T, fweights=weights), 1e-5)


def test_batches_may_come_in_any_form(rng):
    table = pd.DataFrame(planted(rng), columns=list("abcdef"))
    batches = [
        table[:5].to_numpy().tolist(),
        table[5:20],
        table[:0],
        [],
        pl.from_pandas(table[20:41][list("fedcba")]),
        [table[41:].to_numpy(), None, np.ones(19)],
    ]
    moments = Moments.from_batches(batches)
    assert list(moments.columns) == list("abcdef")
    assert_close(moments.covariance, table.cov().to_numpy(), 1e-5)


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda table: table.to_numpy()[:, :5], ValueError, "Expected 6 columns but got 5"),
        (lambda table: table.rename(columns={"b": "z"}), ValueError, "missing 'b'; unexpected 'z'"),
        (lambda table: table.assign(c=np.r_[0, np.inf, np.zeros(8)]), ValueError, "infinite in row 1, column 'c'"),
        (lambda table: table.assign(d="text"), TypeError, "column 'd' holds text"),
        (lambda table: (table, np.arange(10) % 2), ValueError, "x alone with Moments of labelled rows"),
        (lambda table: (table * 1e37,) * 4, TypeError, "has 4 parts"),
    ],
)
def test_a_bad_batch_is_named_and_those_before_it_are_kept(rng, spoil, kind, message):
    table = pd.DataFrame(planted(rng), columns=list("abcdef"))
    with pytest.raises(kind, match=f"In batch 2: .*{message}") as caught:
        Moments.from_batches([table[:10], table[10:20], spoil(table[20:30]), table[30:]])
    assert_identical(caught.value.moments, Moments.from_batches([table[:10], table[10:20]]))


def test_what_is_no_stream_is_refused(rng):
    x = planted(rng)
    for table in (x, pd.DataFrame(x)):
        with pytest.raises(TypeError, match="one table"):
            Moments.from_batches(table)
    with pytest.raises(ValueError, match="no rows"):
        Moments.from_batches(iter([]))
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda x: Moments.from_batches([x]))(x)
    with pytest.raises(ValueError, match=r"In batch 1: .*one type"):
        Moments.from_batches([(x, np.arange(60) % 2), (x, ["0", "1"] * 30)])


def test_ragged_batches_compile_nothing_and_none_is_held(rng, compilations):
    Moments.from_batches(cut(planted(rng)))
    held, before = [], len(compilations)

    def batches():
        for n in range(1, 100):
            assert sum(batch() is not None for batch in held) <= 2
            held.append(weakref.ref(x := rng.standard_normal((n, 6), "f4")))
            yield x

    assert float(Moments.from_batches(batches()).count) == 4950
    assert len(compilations) == before


@pytest.mark.optimized
@pytest.mark.parametrize("size", [999, 100_001])
def test_twenty_million_rows_near_1000_keep_their_variances(rng, size):
    sums = np.zeros((3, 3))

    def batches():
        for _ in range(20_000_000 // size + 1):
            x = rng.standard_normal((size, 3), "f4") * np.float32([3, 1, 0.1]) + 1000
            sums[:] += [np.sum((x - np.float64(1000)) ** power, axis=0) for power in range(3)]
            yield x

    moments, (n, first, second) = Moments.from_batches(batches()), sums
    np.testing.assert_allclose(moments.count, n[0], rtol=1e-6)
    np.testing.assert_allclose(np.diagonal(moments.covariance), (second - first**2 / n) / (n - 1), rtol=1e-5)


def test_a_long_table_of_two_columns_keeps_its_variances(rng):
    x = rng.standard_normal((2_000_000, 2), "f4") * np.float32([3, 1]) + 1000
    exact, model = np.linalg.eigvalsh(np.cov(x.T))[::-1], probdr.PCA(2)
    for fit in (model.fit(x), jax.jit(model.fit)(x), model.fit(Moments.from_batches([x]))):
        np.testing.assert_allclose(fit.explained_variance, exact, rtol=1e-5)


def test_large_batches_keep_a_direction_that_squaring_would_lose(rng):
    deviations = np.geomspace(1, 1e-4, 6)
    x = (rng.normal(size=(60_000, 6)) * deviations @ np.linalg.qr(rng.normal(size=(6, 6)))[0]).astype("f4")
    fit = probdr.PCA(6).fit(Moments.from_batches(np.split(x, 2)))
    np.testing.assert_allclose(fit.explained_variance, np.linalg.eigvalsh(np.cov(x.T))[::-1], rtol=1e-2)


def test_a_stream_that_breaks_loses_nothing(rng):
    def batches():
        yield planted(rng)
        raise OSError("The second file is corrupt")

    with pytest.raises(OSError, match="corrupt") as caught:
        Moments.from_batches(batches())
    assert float(caught.value.moments.count) == 60


def test_measurements_are_not_counted_as_ever_more_classes(rng):
    with pytest.raises(ValueError, match="In batch 1: y holds measurements"):
        Moments.from_batches((planted(rng), rng.random(60)) for _ in range(1000))
