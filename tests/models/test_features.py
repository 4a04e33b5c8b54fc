import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import in_classes, planted

from probdr import FeatureSelection


def by_brute_force(x, k):
    """The greedy choice, and the share of variance left after each step."""
    x, chosen, left = stats.zscore(x), [], [1.0]
    for _ in range(k):
        sets = [x[:, [*chosen, j]] for j in range(x.shape[1])]
        errors = [np.mean((x - kept @ np.linalg.lstsq(kept, x)[0]) ** 2) for kept in sets]
        chosen, left = [*chosen, int(np.argmin(errors))], [*left, min(errors)]
    return chosen, left


@pytest.mark.parametrize(("n", "d"), [(60, 9), (12, 40)])
def test_each_step_takes_the_best_column_in_any_units(rng, n, d):
    x = planted(rng, n=n, d=d, k=3)
    fit, (chosen, left) = FeatureSelection(5).fit((x + 100) * np.geomspace(1e-6, 1e6, d)), by_brute_force(x, 5)
    assert fit.indices.tolist() == fit.names == chosen
    assert_allclose(fit.scores, -np.diff(left), rtol=1e-3)


def test_a_copy_or_a_constant_is_never_taken(rng):
    table = pd.DataFrame(planted(rng, d=3), columns=list("abc"))
    table = table.assign(fahrenheit=1.8 * table["b"] + 32, one=1.0, c2=table["c"])
    fit = FeatureSelection(3).fit(table)
    assert sorted(fit.names) == list("abc")
    assert_array_equal(fit.transform(table), table[fit.names].astype("f4"))
    with pytest.raises(ValueError, match="n_components is 4, but x has rank 3"):
        FeatureSelection(4).fit(table)
    assert jax.jit(FeatureSelection(4).fit)(table.to_numpy()).indices.tolist() == [-1] * 4


def test_with_labels_it_ranks_by_the_f_statistic(rng):
    x, y = in_classes(rng, d=8)
    f = stats.f_oneway(*(x[y == label] for label in set(y))).statistic
    fit = FeatureSelection(4).fit(x, y)
    assert_array_equal(fit.indices, np.argsort(-f)[:4])
    assert_allclose(fit.scores * 117 / 2, f[fit.indices], rtol=1e-4)
    ends = FeatureSelection(10).fit(np.column_stack([np.full(120, 0.1), x, y == "owl"]), y).indices
    assert (ends[0], ends[-1]) == (9, 0)
    with pytest.raises(ValueError, match="single class"):
        FeatureSelection(2).fit(x, np.zeros(120))
