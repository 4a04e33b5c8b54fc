import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from support import assert_close, planted, punch

import probdr


def test_the_big_five_are_five(real_table):
    answers = real_table("bfi_complete")
    result = probdr.parallel_analysis(answers, key=0)
    assert result.best == 5
    assert_close(result.eigenvalues, np.linalg.eigvalsh(answers.corr())[::-1], 1e-5)


@pytest.mark.parametrize("share", [0, 0.3])
def test_noise_has_no_component(rng, share):
    """At a `prob` of a half, 50 ± 5 of 100 tables should have none."""
    tables = [punch(rng, rng.exponential(size=(60, 6)), share) for _ in range(100)]
    assert [probdr.parallel_analysis(x, key=i).best for i, x in enumerate(tables[:10])].count(0) >= 9
    found = [probdr.parallel_analysis(x, key=i, prob=0.5, n_draws=9).best for i, x in enumerate(tables)]
    assert 35 <= found.count(0) <= 65


def test_gaps_give_pairwise_correlations_in_any_units(rng):
    x = punch(rng, np.tile(rng.normal(size=(60, 2)), 3) + 0.4 * rng.normal(size=(60, 6)), 0.3)
    result = probdr.parallel_analysis((x + 100) * 10 ** rng.uniform(-9, 9, 6), key=0)
    assert_close(result.eigenvalues, np.linalg.eigvalsh(pd.DataFrame(x).corr())[::-1], 1e-4)
    assert (result.best, repr(result).splitlines()[-1]) == (2, "best: 2")


def test_the_threshold_is_near_the_edge_of_a_random_spectrum(rng):
    x = punch(rng, planted(rng, n=40, d=1200, noise=0.3), 0.01)
    result = probdr.parallel_analysis(x, key=0, n_draws=39)
    assert (result.best, len(result.eigenvalues)) == (2, 39)
    assert_close(result.threshold[0], (1 + (1200 / 39) ** 0.5) ** 2, 0.03)


def test_a_constant_column_is_left_out_and_bad_calls_are_refused(rng):
    x = planted(rng)
    with pytest.warns(probdr.DataWarning, match="constant in column 6"):
        assert len(probdr.parallel_analysis(np.c_[x, np.ones(60)], key=0).eigenvalues) == 6
    with pytest.raises(ValueError, match="fewer than two columns"):
        probdr.parallel_analysis(x[:, :1], key=0)
    with pytest.raises(ValueError, match="n_draws of at least 999"):
        probdr.parallel_analysis(x, key=0, prob=0.999)


def test_the_plot_marks_those_beyond_chance(rng):
    result = probdr.parallel_analysis(np.tile(rng.normal(size=(60, 2)), 3) + 0.4 * rng.normal(size=(60, 6)), key=0)
    data, chance, kept = (line.get_ydata() for line in probdr.plot.parallel_analysis(result).lines)
    assert_close([data, chance], [result.eigenvalues, result.threshold], 1e-9)
    assert len(kept) == 2
    pyplot.close("all")
