"""How well ICA and the metric learners do, beside their peers: `python benchmarks/accuracy.py [sources] [metrics]`.

The metrics read the oil flow data from the folder that PROBDR_DATA names, and need METRIC_LEARN_PYTHON.
"""

import os
import sys
import warnings
from pathlib import Path

import data
import numpy as np
from peers import by_metric_learn, by_picard
from sklearn import datasets, decomposition, model_selection, neighbors, preprocessing

import probdr


def print_table(corner, columns, rows):
    print(f"\n| {corner} | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, figures in rows:
        print(f"| {name} | {' | '.join(f'{figure:.4f}' for figure in figures)} |", flush=True)


def sources():
    """The median Amari distance over 100 mixtures."""

    def ours(contrast):
        return lambda x: probdr.ICA(4, contrast=contrast).fit(x).components

    def fast(function):
        return lambda x: decomposition.FastICA(fun=function, random_state=0).fit(x).components_

    def median(unmix, length):
        rng = np.random.default_rng(0)
        mixtures = (data.mixture(rng, 5000, 4, 5 * bool(length), length) for _ in range(100))
        return np.median([probdr.metrics.amari_distance(unmix(x), matrix) for x, matrix in mixtures])

    methods = {
        "`mutual_information`": ours("mutual_information"),
        "Picard, `ortho=False, extended=True`": by_picard,
        "`negentropy`": ours("negentropy"),
        "FastICA, `logcosh`": fast("logcosh"),
        "`kurtosis`": ours("kurtosis"),
        "FastICA, `cube`": fast("cube"),
    }
    rows = ((name, [median(unmix, length) for length in (0, 10, 50)]) for name, unmix in methods.items())
    print_table("Method", ["Clean", "Five outliers of length 10", "Of length 50"], rows)


def halves(load, n_splits):
    x, y = load(return_X_y=True)
    splits = model_selection.StratifiedShuffleSplit(n_splits, test_size=0.5, random_state=0).split(x, y)
    return [(x[train], y[train], x[test], y[test]) for train, test in splits]


def oil_flow():
    paths = (Path(os.environ["PROBDR_DATA"], name) for name in ("oil_flow.csv", "oil_flow_test.csv"))
    train, test = (np.loadtxt(path, delimiter=",", skiprows=1) for path in paths)
    return [(train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])]


def metrics():
    """The held-out accuracy of three neighbours. Each method gives its components."""

    def ours(cls):
        return lambda x, y: np.asarray(cls().fit(x, y).components)

    def standardized(learn):
        def components(x, y):
            scale = preprocessing.StandardScaler().fit(x).scale_
            return learn(x / scale, y) / scale

        return components

    def accuracy(learn, x, y, new_x, new_y):
        components = learn(x, y)
        return neighbors.KNeighborsClassifier(3).fit(x @ components.T, y).score(new_x @ components.T, new_y)

    others = {
        "Euclidean": lambda x, y: np.eye(x.shape[1]),
        "scikit-learn's NCA": lambda x, y: neighbors.NeighborhoodComponentsAnalysis().fit(x, y).components_,
        "metric-learn's LMNN": lambda x, y: by_metric_learn("LMNN", x, y),
    }
    methods = {f"`{cls.__name__}`": ours(cls) for cls in (probdr.NCA, probdr.LMNN, probdr.PullPush, probdr.MMC)}
    for name, learn in others.items():
        methods |= {name: learn, f"{name}, standardised": standardized(learn)}
    tables = {"Wine": halves(datasets.load_wine, 10), "Digits": halves(datasets.load_digits, 2), "Oil flow": oil_flow()}
    rows = (
        (name, [np.mean([accuracy(learn, *split) for split in splits]) for splits in tables.values()])
        for name, learn in methods.items()
    )
    print_table("Metric", list(tables), rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", probdr.DataWarning)
    for study in sys.argv[1:] or ["sources", "metrics"]:
        {"sources": sources, "metrics": metrics}[study]()
