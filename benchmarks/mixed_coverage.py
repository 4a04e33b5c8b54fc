"""The studies of calibration.py for GeneralizedFactorAnalysis."""

import dataclasses
import runpy
import types
import warnings
from pathlib import Path

import data
import numpy as np
from scipy.linalg import orthogonal_procrustes
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sparse_coverage import in_band

import probdr

tables = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tests" / "mixed_tables.py")))
N_COLUMNS, N_COVARIATES = 16, 4


def mean_and_error(values):
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"


def aligned(z, truth, post):
    """The true coordinates in the posterior's frame, which is found from the standardised loadings alone."""
    both = truth.as_fit(post.reference).standardized_loadings, post.reference.standardized_loadings
    return z @ orthogonal_procrustes(*both)[0]


def quiet_infer(model, table, key):
    """The posterior, and whether it warned that it had not mixed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        post = probdr.infer(model, table, key=key, progress=False)
    return post, any(own.category is probdr.ConvergenceWarning for own in caught)


def likelihoods(names=(*tables.KINDS, "all eight")):
    """Sixteen columns, two factors, four covariates and 20% of the cells missing, with new parameters each time."""
    print(
        "\n| Likelihood | n | Data sets | Training rows | New rows | `coefficients` | Area | Warned |\n"
        + "|---" * 8
        + "|"
    )
    passed = []
    for name in names:
        kinds = tables.KINDS * 2 if name == "all eight" else [name] * N_COLUMNS
        model = probdr.GeneralizedFactorAnalysis(2, likelihood=kinds)
        for n, n_datasets in [(50, 60), (500, 20)]:
            rng = np.random.default_rng(0)
            *shares, areas, doubts = np.transpose([_trial(model, rng, n, key) for key in range(n_datasets)])
            cells = name, n, n_datasets, *map(mean_and_error, shares), f"{areas.mean():.2f}", int(doubts.sum())
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            passed.append(in_band(*np.mean(shares, axis=1)) and areas.mean() < 0.5 * np.pi * 4.6)  # Half the prior's.
    return all(passed)


def _trial(model, rng, n, key):
    truth = tables.Planted.at_random(rng, list(model.likelihood), 2, N_COVARIATES)
    sets = [truth.simulate(rng, n, 0.2, covariates=rng.normal(size=(n, N_COVARIATES))) for _ in range(2)]
    post, has_warned = quiet_infer(model, sets[0][0], key)
    points, (low, high) = [post.embed(table) for table, _ in sets], post.interval("coefficients")
    shares = [np.mean(own.contains(aligned(z, truth, post), 0.9)) for own, (_, z) in zip(points, sets, strict=True)]
    of_coefficients = np.mean((low <= truth.coefficients) & (truth.coefficients <= high))
    return *shares, of_coefficients, np.mean(points[0].volume(0.9)), has_warned


def _plain_truth(rng):
    """Eight normal columns with standard normal loadings on two factors, and noise of deviation 0.5."""
    truth = tables.Planted.at_random(rng, ["normal"] * 8)
    return dataclasses.replace(truth, loadings=rng.normal(size=(8, 2)), noise_variance=np.full(8, 0.25))


def errors(n_datasets=60):
    """Half of 300 rows have known errors of 0.2, and half of 1.5."""
    print("\n| The errors are | Clean rows | Noisy rows |\n" + "|---" * 3 + "|")
    model, sizes, coverage = probdr.GeneralizedFactorAnalysis(2), np.repeat([0.2, 1.5], 150), {}
    for label in ("given", "left out"):
        rng, shares = np.random.default_rng(0), []
        for key in range(n_datasets):
            table, z = (truth := _plain_truth(rng)).simulate(rng, 300, errors=sizes)
            post = quiet_infer(model, x := table if label == "given" else table.values, key)[0]
            shares.append(np.reshape(post.embed(x).contains(aligned(z, truth, post), 0.9), (2, -1)).mean(axis=1))
        coverage[label] = np.mean(shares, axis=0)
        print(f"| {label} | {' | '.join(map(mean_and_error, np.transpose(shares)))} |", flush=True)
    return in_band(*coverage["given"]) and not in_band(*coverage["left out"])


def outliers(n_datasets=40):
    """The regions of the rows that were not replaced, of 300. Areas are relative to a normal fit's when clean."""
    print("\n| Table | Likelihood | Coverage | Area | Warned |\n" + "|---" * 5 + "|")
    faults = {"clean": (0, 0), "3% of the rows are N(0, 8²)": (0.03, 0), "2% of the cells are N(0, 20²)": (0, 0.02)}
    passed, clean_area = [], None
    for label, (of_rows, of_cells) in faults.items():
        for name in ("normal", "student_t"):
            rng, model, results = np.random.default_rng(0), probdr.GeneralizedFactorAnalysis(2, likelihood=name), []
            for key in range(n_datasets):
                table, z = (truth := _plain_truth(rng)).simulate(rng, 300)
                is_kept, wild = np.arange(300) >= 300 * of_rows, rng.normal(size=table.shape)
                x = np.where(is_kept[:, None], table.values, 8 * wild)
                x = np.where(rng.random(x.shape) < of_cells, 20 * wild, x)
                post, has_warned = quiet_infer(model, x, key)
                points = post.embed(x)
                inside, areas = points.contains(aligned(z, truth, post), 0.9), points.volume(0.9)
                results.append([np.mean(inside[is_kept]), np.mean(areas[is_kept]), has_warned])
            shares, areas, doubts = np.transpose(results)
            clean_area = clean_area or areas.mean()
            area = areas.mean() / clean_area
            print(f"| {label} | {name} | {mean_and_error(shares)} | {area:.2f}× | {doubts.sum():.0f} |", flush=True)
            passed.append(name == "normal" or (shares.mean() >= 0.8 and area <= 1.5))
    return all(passed)


def nhanes():
    """Hide a tenth of the known cells, and predict them."""
    frame, model = data.nhanes()
    truth = np.asarray(probdr.Table(frame).values, float)
    is_hidden = (np.random.default_rng(0).random(truth.shape) < 0.1) & ~np.isnan(truth)
    post, has_warned = quiet_infer(model, seen := frame.mask(is_hidden), 0)
    filled, levels = post.impute(seen), post.reference.levels
    numeric = [j for j, name in enumerate(frame) if name not in levels]
    counts = [j for j, name in enumerate(frame) if post.reference.likelihoods[name] == "negative_binomial"]
    measured = [j for j in numeric if j not in counts]
    coded = np.asarray(probdr.Table(seen).values, float)
    lowest = np.array([-np.inf if j in measured else 0 for j in range(truth.shape[1])])
    highest = np.array([len(levels[name]) - 1 if name in levels else np.inf for name in frame])
    with warnings.catch_warnings(action="ignore"):  # Of labels taken for numbers.
        normal = probdr.infer(probdr.FactorAnalysis(5), coded, key=0).impute(coded)
        by_regression = IterativeImputer(random_state=0).fit_transform(coded)

    def row(label, mean, ends=None):
        error = np.where(is_hidden, (np.asarray(mean) - truth) / np.nanstd(truth, axis=0), np.nan)
        sizes = " | ".join(f"{np.sqrt(np.nanmean(error[:, own] ** 2)):.3f}" for own in (measured, counts))
        inside = outside = "none"
        if ends is not None:
            low, high = np.asarray(ends)
            inside = np.mean(((low <= truth) & (truth <= high))[:, numeric][is_hidden[:, numeric]]).round(3)
            outside = np.mean(((low < lowest) | (high > highest))[is_hidden])
        print(f"| {label} | {sizes} | {inside} | {outside} |")
        return inside, outside

    print("\n| Imputed by | Error of measurements | Of counts | Coverage of both | Intervals that leave the support |")
    print("|---" * 5 + "|")
    inside, outside = row("`GeneralizedFactorAnalysis(5)`", filled.mean, filled.interval(0.9))
    row("`FactorAnalysis(5)` of the codes", normal.mean, normal.interval(0.9))
    row("`IterativeImputer` of the codes", by_regression)
    row("The columns' means", np.nanmean(coded, axis=0))
    print(f"\nThe largest counts, once imputed, are {np.asarray(filled.mean)[:, counts].max(axis=0).round()}.")
    gains = []
    for j in (j for j, name in enumerate(frame) if name in levels):
        codes, known = truth[is_hidden[:, j], j].astype(int), coded[~np.isnan(coded[:, j]), j].astype(int)
        chances = np.asarray(filled.probabilities(frame.columns[j]))[is_hidden[:, j]][np.arange(len(codes)), codes]
        gains.append(np.log([chances, np.bincount(known)[codes] / len(known)]))
    ours, theirs = np.hstack(gains).mean(axis=1)
    n_better = sum(own[0].mean() > own[1].mean() for own in gains)
    print(
        f"\nLog score {ours:.3f}; frequencies {theirs:.3f}; better in {n_better} of {len(gains)} columns. {post.info}"
    )
    return 0.86 <= inside <= 0.94 and not outside and ours > theirs and not has_warned
