"""The studies of calibration.py for `criticize`: how often it cries wolf, and how often it finds a planted fault."""

import collections
import types
import warnings

import numpy as np
from mixed_coverage import tables
from scipy import signal

import probdr

N_ROWS, N_COLUMNS, NOISE = 300, 8, 0.5
GFA = probdr.GeneralizedFactorAnalysis


def findings(model, x, key, y=None):
    with warnings.catch_warnings(action="ignore"):  # A wrong model may also mix poorly.
        post = probdr.infer(model, x, y, key=key, progress=False)
    return {own.kind: own for own in probdr.criticize(post, x, y, key=key).findings}


def signal_of(rng, n, k=2):
    return rng.normal(size=(n, k)) @ rng.normal(size=(k, N_COLUMNS))


def table_of(rng, n=N_ROWS, k=2, noise=NOISE):
    return signal_of(rng, n, k) + noise * rng.normal(size=(n, N_COLUMNS))


def _gappy_factors(rng, n):
    x = table_of(rng, n, noise=rng.uniform(0.3, 1, N_COLUMNS))
    return (np.where(rng.random(x.shape) < 0.1, np.nan, x),)


def _views(rng, n):
    x = table_of(rng, n)
    return [own + 0.5 * rng.normal(size=(n, 4)) @ rng.normal(size=(4, 4)) for own in np.hsplit(x, 2)]


def _ratings(rng, n):
    users, items = np.nonzero(np.argsort(rng.random((n, 30)), axis=1) < 12)
    grid = rng.normal(size=(n, 2)) @ rng.normal(size=(2, 30)) + rng.normal(size=(n, 1)) + rng.normal(size=30)
    return (probdr.Ratings(users, items, grid[users, items] + NOISE * rng.normal(size=len(users))),)


def _documents(rng, n):
    return (rng.multinomial(80, rng.dirichlet([0.5] * 3, n) @ rng.dirichlet([0.3] * 40, 3)),)


def _distances(rng, n):
    from scipy.spatial.distance import pdist

    return (probdr.Distances(np.abs(pdist(rng.normal(size=(n, 2))) + 0.1 * rng.normal(size=n * (n - 1) // 2))),)


def _mixed(rng, n):
    return (tables.Planted.at_random(rng, tables.KINDS).simulate(rng, n, 0.1)[0],)


SOUND = {
    "PPCA": (probdr.PPCA(2), lambda rng, n: (table_of(rng, n),), {100: 200, 2000: 200}),
    "FactorAnalysis, with gaps": (probdr.FactorAnalysis(2), _gappy_factors, {100: 100, 2000: 40}),
    "PCCA": (probdr.PCCA(2), _views, {100: 40, 2000: 40}),
    "GeneralizedFactorAnalysis, all eight likelihoods": (GFA(2, likelihood=tables.KINDS), _mixed, {100: 30, 2000: 10}),
    "LatentDirichletAllocation": (probdr.LatentDirichletAllocation(3), _documents, {100: 20}),
    "MatrixFactorization": (probdr.MatrixFactorization(2), _ratings, {100: 20}),
    "MDS": (probdr.MDS(2), _distances, {30: 20}),
}
"""Each model, a way to simulate from it, and the number of data sets of each size."""


def false_alarms(names=SOUND):
    print("\n| Model | n | Data sets | Passed | Found instead |\n" + "|---" * 5 + "|")
    passed = []
    for name in names:
        model, simulate, sizes = SOUND[name]
        for n, n_datasets in sizes.items():
            rng, results = np.random.default_rng(0), []
            for key in range(n_datasets):
                x, *y = simulate(rng, n)
                results.append(findings(model, x, key, *y))
            passed.append(np.mean([not own for own in results]))
            kinds = dict(collections.Counter(kind for own in results for kind in own))
            print(f"| {name} | {n} | {n_datasets} | {passed[-1]:.0%} | {kinds or ''} |", flush=True)
    return min(passed) >= 0.9


def _case(x, is_named_rightly, remedy=None, remedied=None):
    """A faulty table, a test of the finding's columns and rows, and the model and data that its message recommends."""
    return types.SimpleNamespace(x=x, is_named_rightly=is_named_rightly, remedy=remedy, remedied=remedied)


def _names_these_rows(rows):
    """Nine in ten of those named are planted ones, and at least half of the planted ones are named."""
    return lambda found: len(set(found.rows) & set(rows)) >= max(0.9 * len(found.rows) - 0.5, len(rows) / 2)


def wild_rows(rng):
    x, rows = table_of(rng), rng.choice(N_ROWS, 9, replace=False)
    x[rows] = 4 * rng.normal(size=(9, N_COLUMNS))
    return _case(x, _names_these_rows(rows))


def wild_cells(rng):
    x, rows = table_of(rng), rng.choice(N_ROWS, 9, replace=False)
    x[rows, rng.integers(N_COLUMNS, size=9)] += rng.choice([-8, 8], 9)
    return _case(x, _names_these_rows(rows), GFA(2, likelihood="student_t"))


def _other_likelihood(rng, name):
    """One column has it, with a unit loading. Its noise is logistic if binary, and like the others' if not."""
    z, x = rng.normal(size=(N_ROWS, 2)), NOISE * rng.normal(size=(N_ROWS, N_COLUMNS))
    x[:, 1:] += z @ rng.normal(size=(2, N_COLUMNS - 1))
    x[:, 0] = np.exp(z[:, 0] + x[:, 0]) if name == "lognormal" else z[:, 0] + rng.logistic(size=N_ROWS) > 0

    def is_named_rightly(found):
        return found.columns == [0] and f"{{0: {name!r}}}" in found.message

    return _case(x, is_named_rightly, GFA(2, likelihood={0: name}))


def unequal_columns(rng):
    x = table_of(rng, noise=np.linspace(0.2, 1.5, N_COLUMNS))
    return _case(x, lambda found: found.columns[:1] in ([0], [1], [2], [5], [6], [7]), probdr.FactorAnalysis(2))


def unequal_rows(rng):
    x = table_of(rng, noise=(errors := np.tile([0.2, 1.5], N_ROWS // 2)[:, None]))
    is_noisy = lambda found: found.rows and np.mean(errors[found.rows] > 1) >= 0.9  # noqa: E731
    return _case(x, is_noisy, GFA(2), probdr.Table(x, errors=errors * np.ones_like(x)))


def overdispersed(rng):
    x = rng.negative_binomial(1, 1 / (1 + np.exp(1 + 0.5 * signal_of(rng, N_ROWS))))
    return _case(x, lambda found: bool(found.columns), GFA(2, likelihood="negative_binomial"))


def missing_component(rng):
    return _case(table_of(rng, k=3), lambda found: len(found.columns) >= 2, probdr.PPCA(3))


def curve(rng):
    z, x = rng.normal(size=(N_ROWS, 2)), NOISE * rng.normal(size=(N_ROWS, N_COLUMNS))
    x += np.column_stack([z[:, 0] * z[:, 1], z @ rng.normal(size=(2, N_COLUMNS - 1))])
    return _case(x, lambda found: found.columns[0] == 0)


def serial_noise(rng):
    noise = signal.lfilter([0.8], [1, -0.6], rng.normal(size=(N_ROWS + 20, N_COLUMNS)), axis=0)[20:]
    return _case(signal_of(rng, N_ROWS) + NOISE * noise, lambda found: len(found.columns) >= N_COLUMNS / 2)


FA = probdr.FactorAnalysis(2)
FAULTS = {
    "3% of the rows are N(0, 4²)": (wild_rows, probdr.PPCA(2), "outliers"),
    "3% of the rows have one cell off by 8": (wild_cells, FA, "outliers"),
    "A binary column": (lambda rng: _other_likelihood(rng, "bernoulli"), FA, "support"),
    "A lognormal column": (lambda rng: _other_likelihood(rng, "lognormal"), FA, "support"),
    "Noise from 0.2 to 1.5 across columns": (unequal_columns, probdr.PPCA(2), "unequal_noise"),
    "Noise of 0.2 or 1.5 across rows": (unequal_rows, FA, "unequal_noise"),
    "Negative binomial counts, φ = 1": (overdispersed, GFA(2, likelihood="poisson"), "dispersion"),
    "Three components": (missing_component, probdr.PPCA(2), "dependence"),
    "One column is z₀z₁": (curve, FA, "dependence"),
    "Noise with a lag-one correlation of 0.6": (serial_noise, probdr.PPCA(2), "serial"),
}


def detection(names=FAULTS, n_remedied=10):
    print("\n| Fault | Model | Finding | Data sets | Found | Named rightly | Gone after the remedy | Also found |")
    print("|---" * 8 + "|")
    passed = []
    for name in names:
        (plant, model, kind), rng = FAULTS[name], np.random.default_rng(0)
        cases = [plant(rng) for _ in range(30 if isinstance(model, GFA) else 100)]
        results = [findings(model, own.x, key) for key, own in enumerate(cases)]
        hits = [
            bool(own.is_named_rightly(found[kind])) for own, found in zip(cases, results, strict=True) if kind in found
        ]
        gone = [
            kind not in findings(own.remedy, own.x if own.remedied is None else own.remedied, key)
            for key, own in enumerate(cases[:n_remedied])
            if own.remedy
        ]
        others = dict(collections.Counter(own for found in results for own in found if own != kind))
        rates = f"{len(hits) / len(cases):.0%} | {np.mean(hits):.0%} | {f'{sum(gone)} of {len(gone)}' if gone else ''}"
        print(f"| {name} | {type(model).__name__} | {kind} | {len(cases)} | {rates} | {others or ''} |", flush=True)
        passed.append(min(len(hits) / len(cases), np.mean(hits), np.mean(gone or 1)) >= 0.9)
    return all(passed)
