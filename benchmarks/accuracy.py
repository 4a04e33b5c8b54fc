"""ICA and the metric learners beside their peers: `python benchmarks/accuracy.py [sources] [metrics] [nca]`.

The metrics read the oil flow data from the folder that PROBDR_DATA names, and need METRIC_LEARN_PYTHON. The
study of NCA reads the tables of R's package mlbench from the folder that MLBENCH_DATA names.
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


def nca():
    """On standardised tables of at most 850 rows, over three random splits that hold out a third."""
    import rdata

    def of_mlbench(name, label):
        table = rdata.read_rda(Path(os.environ["MLBENCH_DATA"], f"{name}.rda"))[name]
        return table.drop(columns=label).select_dtypes("number").to_numpy(float), table[label].cat.codes.to_numpy()

    def accuracies(x, y):
        kept = np.random.default_rng(0).permutation(len(x))[:850]
        x, y = preprocessing.scale(x[kept]), y[kept]
        for train, test in model_selection.StratifiedShuffleSplit(3, test_size=1 / 3, random_state=0).split(x, y):
            maps = [x]
            for k in (None, 2):
                learners = probdr.NCA(k), neighbors.NeighborhoodComponentsAnalysis(k, random_state=0)
                maps += [np.asarray(own.fit(x[train], y[train]).transform(x)) for own in learners]
            yield [neighbors.KNeighborsClassifier(3).fit(z[train], y[train]).score(z[test], y[test]) for z in maps]

    labels = {"Vehicle": "Class", "Sonar": "Class", "Ionosphere": "Class", "Glass": "Type", "Satellite": "classes"}
    tables = {name: of_mlbench(name, label) for name, label in labels.items()}
    tables |= {name: getattr(datasets, f"load_{name}")(return_X_y=True) for name in ("breast_cancer", "wine", "digits")}
    rows = ((name, np.mean(list(accuracies(*table)), axis=0)) for name, table in tables.items())
    print_table("Table", ["Euclidean", "`NCA()`", "scikit-learn", "`NCA(2)`", "scikit-learn, k = 2"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", probdr.DataWarning)
    warnings.filterwarnings("ignore", "Unknown encoding")
    for study in sys.argv[1:] or ["sources", "metrics", "nca"]:
        {"sources": sources, "metrics": metrics, "nca": nca}[study]()
