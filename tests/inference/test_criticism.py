"""`criticize` and `validate`, on planted faults. The rates over many data sets are in the benchmarks."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

import probdr

pytestmark = pytest.mark.optimized

N, COLUMNS, MODEL = 300, ["$a$", *"bcdefgh"], probdr.PPCA(2)


def table_of(rng, k=2, noise=0.5, errors=None):
    errors = rng.normal(size=(N, 8)) if errors is None else errors
    x = rng.normal(size=(N, k)) @ rng.normal(size=(k, 8)) + noise * errors
    return pd.DataFrame(x, [f"row {i}" for i in range(N)], COLUMNS)


def check(x, model=MODEL):
    return probdr.criticize(probdr.infer(model, x, key=0), x, key=0)


def finding(x, kind):
    (found,) = (own for own in check(x).findings if own.kind == kind)
    return found


def test_the_true_model_passes_in_any_column_order(rng):
    post = probdr.infer(MODEL, x := table_of(rng), key=0)
    assert probdr.criticize(post, x[COLUMNS[::-1]], key=0).passed
    assert "probdr.criticize" in post.summary().splitlines()[-1]


def test_wild_rows_are_named(rng):
    x = table_of(rng)
    x.iloc[5:14] = 6 * rng.normal(size=(9, 8))
    assert sorted(finding(x, "outliers").rows) == sorted(x.index[5:14])


@pytest.mark.parametrize(("name", "change"), [("bernoulli", lambda own: 1.0 * (own > 0)), ("lognormal", np.exp)])
def test_a_column_of_another_kind_is_given_its_likelihood(rng, name, change):
    x = table_of(rng)
    found = finding(x.assign(c=change(x["c"] / x["c"].std())), "support")
    assert found.columns == ["c"]
    assert f"likelihood={{'c': '{name}'}}" in found.message


def test_a_noisy_column_leads_to_factor_analysis(rng):
    found = finding(table_of(rng, noise=np.array([0.5] * 7 + [1])), "unequal_noise")
    assert found.columns[0] == "h"
    assert "Use FactorAnalysis" in found.message


def test_noisy_rows_are_named(rng):
    found = finding(table_of(rng, noise=np.repeat([0.2, 1], N // 2)[:, None]), "unequal_noise")
    assert found.rows
    assert all(int(row.split()[1]) >= N // 2 for row in found.rows)


def test_a_missing_component_is_asked_for(rng):
    assert "n_components=3" in finding(table_of(rng, k=3), "dependence").message


def test_serial_noise_is_found_in_its_column_and_not_in_sorted_rows(rng):
    errors = rng.normal(size=(N, 8))
    errors[:, 3] = signal.lfilter([0.6], [1, -0.8], errors[:, 3])
    assert finding(table_of(rng, errors=errors), "serial").columns[0] == "d"
    assert check(table_of(rng).sort_values("b")).passed
    assert finding(table_of(rng, errors=errors).assign(b=np.arange(N) / 100), "serial").columns[0] == "d"


def test_gaps_that_were_filled_with_a_number_are_found(rng):
    x = table_of(rng)
    found = finding(x.assign(e=x["e"].mask(rng.random(N) < 0.15, 0)), "support")
    assert found.columns == ["e"]
    assert "make it NaN" in found.message


def test_a_posterior_that_is_torn_between_two_components_is_told_to_take_both(rng):
    """Each draw has one direction of a plane, so that no direction is missed on average."""
    plane, turns = np.kron(np.ones((4, 1)), np.eye(2)), np.linspace(0, np.pi, 100)
    x = rng.normal(size=(N, 2)) @ plane.T + 0.5 * rng.normal(size=(N, 8))
    loadings = (plane @ [np.cos(turns), np.sin(turns)]).T[None, :, :, None]
    samples = {"loadings": loadings, "mean": np.zeros((1, 100, 8)), "noise_variance": np.full((1, 100), 0.8)}
    with pytest.warns(probdr.ConvergenceWarning):
        post = probdr.Posterior.from_samples(probdr.PPCA(1), samples)
    assert "dependence" in [own.kind for own in probdr.criticize(post, x, key=0).findings]


def test_the_picture_marks_what_was_found(rng):
    x = table_of(rng)
    x["$a$"] = 1.0 * (x["$a$"] > 0)
    ax = probdr.plot.criticism(check(x))
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == "support: spike"
    assert (ax.texts[0].get_text(), ax.texts[0].xy[1]) == (r"\$a\$", 1)
    assert ax.texts[0].xy[0] > 1
    pyplot.close("all")


def test_validation_nears_what_the_true_parameters_would_score(rng):
    loadings = rng.normal(size=(2, 8))
    covariance = loadings.T @ loadings + 0.25 * np.eye(8)
    x = pd.DataFrame(rng.multivariate_normal(np.zeros(8), covariance, N), columns=COLUMNS)
    x.iloc[:30, 1] = np.nan
    result = probdr.validate(MODEL, x, key=0, n_folds=20, n_draws=200)
    table, best = result.to_frame(), np.diag(np.linalg.inv(covariance)) ** -0.5
    assert_array_equal(table.loc[COLUMNS, "n_cells"], x.count())
    assert abs(table["coverage"].mean() - 0.9) < 0.025
    assert 0.97 < np.mean(table["rmse"] / best) < 1.12
    assert_allclose(table["log_score"], -stats.norm(0, table["rmse"]).entropy(), atol=0.06)
    assert_allclose(table["baseline_rmse"], x.std(), rtol=0.02)
    assert_allclose(table["baseline_log_score"], -stats.norm(0, x.std()).entropy(), atol=0.03)

    panels = probdr.plot.validation(result).figure.axes
    panels[0].figure.canvas.draw()
    assert_allclose(panels[0].lines[-1].get_xdata(), result.coverage)
    assert_allclose(panels[2].lines[-1].get_xdata(), result.log_score - result.baseline_log_score)
    pyplot.close("all")
