"""The studies of calibration.py for joint draws."""

import numpy as np
from mixed_coverage import mean_and_error, quiet_infer, tables
from scipy import special, stats
from scipy.linalg import orthogonal_procrustes
from sparse_coverage import in_band

import probdr

N_IMPUTATIONS, N_ROWS = 20, 200
TABLES = {
    "Gaussian": ["normal"] * 6,
    "mixed": ["normal", "bernoulli", "poisson", "normal", "ordinal", "lognormal"],
}


def regress(x):
    """The slopes of column 0 on columns 1 and 2, and their variances, by the sandwich with leverages (HC2)."""
    design = np.column_stack([np.ones(len(x)), x[:, 1:3]])
    weights = np.linalg.pinv(design)
    residuals, leverages = (
        x[:, 0] - design @ (coefficients := weights @ x[:, 0]),
        np.einsum("ij,ji->i", design, weights),
    )
    return coefficients[1:], (weights**2 @ (residuals**2 / (1 - leverages)))[1:]


def pool(completed):
    """By Rubin's rules, with the degrees of freedom of Barnard and Rubin (1999): the slopes, and their 90% margins."""
    slopes, variances = np.moveaxis([regress(np.asarray(own, float)) for own in completed], 1, 0)
    m, freedom = len(completed), len(completed[0]) - 3
    between = (1 + 1 / m) * slopes.var(axis=0, ddof=1)
    share = between / (total := variances.mean(axis=0) + between)
    freedom = 1 / (share**2 / (m - 1) + (freedom + 3) / ((freedom + 1) * freedom * (1 - share)))
    return slopes.mean(axis=0), stats.t.ppf(0.95, freedom) * np.sqrt(total)


def multiple_imputation(names=TABLES, n_datasets=200):
    """Each of the three columns lacks a third of its cells, with a chance that rises with the fourth column."""
    print("\n| Table | Imputed by | True slopes | Bias | Coverage |\n" + "|---" * 5 + "|")
    passed = []
    for name in names:
        rng, kinds = np.random.default_rng(0), TABLES[name]
        truth = tables.Planted.at_random(rng, kinds)
        truth.loadings = np.array([[1, 0.6], [1.2, 0], [0.1, 0.6], [0.7, 0.7], [1.2, -0.8], [-0.2, 0.8]])
        slopes = regress(np.asarray(truth.simulate(rng, 2_000_000)[0].values, float))[0]
        model = (
            probdr.FactorAnalysis(2) if name == "Gaussian" else probdr.GeneralizedFactorAnalysis(2, likelihood=kinds)
        )
        trials = [_imputation_trial(model, truth, rng, key) for key in range(n_datasets)]
        for route in trials[0]:
            estimates, margins = np.moveaxis([own[route] for own in trials], 1, 0)
            errors, is_covered = (estimates - slopes).T, (np.abs(estimates - slopes) <= margins).T
            cells = ", ".join(f"{own:.3f}" for own in slopes), ", ".join(map(mean_and_error, errors))
            coverage = ", ".join(f"{own:.3f}" for own in is_covered.mean(axis=1))
            print(f"| {name} | {route} | {' | '.join(cells)} | {coverage} |", flush=True)
            is_unbiased = np.all(np.abs(errors.mean(axis=1)) < 3 * stats.sem(errors, axis=1))
            is_proper = is_unbiased and all(0.86 <= own <= 0.95 for own in is_covered.mean(axis=1))
            if route != "nothing missing":  # That shows the bias of least squares itself.
                passed.append(is_proper == (route == "`sample_imputations`"))
    return all(passed)


def _imputation_trial(model, truth, rng, key):
    whole = np.asarray(truth.simulate(rng, N_ROWS)[0].values, float)
    x = whole.copy()
    x[:, :3][rng.random((N_ROWS, 3)) < special.expit(stats.zscore(x[:, 3:4]) - 0.83)] = np.nan
    table = probdr.Table(x, levels=truth.levels) if truth.levels else x
    post = quiet_infer(model, table, key)[0]
    completed = [getattr(own, "values", own) for own in post.sample_imputations(key, N_IMPUTATIONS, table)]
    results = {"nothing missing": pool([whole] * 2), "`sample_imputations`": pool(completed)}
    if not truth.levels:
        gaps, noise = post.impute(x), rng.normal(size=(N_IMPUTATIONS, *x.shape))
        results["`mean + std * noise`"] = pool(np.asarray(gaps.mean) + np.asarray(gaps.std) * noise)
    return results


def centres(n_datasets=300):
    """The mean of the true coordinates of half of 200 rows, which their first column picks."""
    rng, model, results = np.random.default_rng(0), probdr.PPCA(2), []
    for key in range(n_datasets):
        loadings, z = rng.normal(size=(8, 2)), rng.normal(size=(N_ROWS, 2))
        x = z @ loadings.T + 0.5 * rng.normal(size=(N_ROWS, 8))
        post, group = quiet_infer(model, x, key)[0], x[:, 0] > 0
        truth = (z @ orthogonal_procrustes(loadings, post.reference.loadings)[0])[group].mean(axis=0)
        routes = post.sample_coordinates(key, 1000, x), post.embed(x).sample(key, 1000)
        ends = [np.quantile(np.asarray(own)[:, group].mean(axis=1), [0.05, 0.95], axis=0) for own in routes]
        results.append([np.mean((low <= truth) & (truth <= high)) for low, high in ends])
    joint, independent = np.transpose(results)
    print(
        f"\nA centre is covered {mean_and_error(joint)} by joint draws, {mean_and_error(independent)} by independent."
    )
    return in_band(joint.mean()) and not in_band(independent.mean())


def p_values(n_datasets=100):
    """Of the largest cell and the skewness of a column, and of the third eigenvalue, under the true PPCA."""

    def statistics(x):
        centred = x - x.mean(axis=-2, keepdims=True)
        third = np.linalg.eigvalsh(centred.mT @ centred)[..., -3]
        return np.stack([x[..., 0].max(axis=-1), stats.skew(x[..., 1], axis=-1), third], axis=-1)

    rng, results = np.random.default_rng(0), []
    for key in range(n_datasets):
        x = rng.normal(size=(N_ROWS, 2)) @ rng.normal(size=(2, 8)) + 0.5 * rng.normal(size=(N_ROWS, 8))
        replicates = np.asarray(quiet_infer(probdr.PPCA(2), x, key)[0].sample_replicates(key, 500, x), float)
        results.append(np.mean(statistics(replicates) >= statistics(x)[None], axis=0))
    extreme = np.mean(np.abs(np.array(results) - 0.5) > 0.475)
    print(f"\n{extreme:.1%} of the p-values are beyond 0.025 or 0.975, and their mean is {np.mean(results):.2f}.")
    return extreme <= 0.075
