"""The tables that the benchmarks share."""

import importlib.metadata
import os
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA

import probdr


def find(name):
    if "PROBDR_DATA" not in os.environ:
        raise FileNotFoundError(f"set PROBDR_DATA to the folder that holds {name}")
    return Path(os.environ["PROBDR_DATA"], name)


def news():
    """The Associated Press corpus (Harman, 1992; Blei, Ng and Jordan, 2003)."""
    return sparse.csr_matrix(sparse.load_npz(find("ap_corpus.npz")))


def digits(n=5000):
    """MNIST's digits (LeCun, Cortes and Burges) in 50 components, and labels. Past 5,000 come shifted copies."""
    file = np.load(find("mnist5k.npz"))
    moves = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1), (0, 2)]
    moves = (moves + [(i, j) for i in range(-2, 3) for j in range(-2, 3) if (i, j) not in moves])[: n // 5000]
    images = np.concatenate([np.roll(file["X"].reshape(-1, 28, 28), move, (1, 2)) for move in moves])
    return PCA(50, random_state=0).fit_transform(images.reshape(n, -1).astype("f4")), np.resize(file["y"], n)


def oil_flow():
    """Bishop and James's (1993) 1,000 rows of 12 readings, and the regime of each."""
    table = np.loadtxt(find("oil_flow.csv"), delimiter=",", skiprows=1)
    return table[:, :12], table[:, 12].astype(int)


def films():
    """The training and test parts of MovieLens 100K's split u1 (Harper and Konstan, 2015): users, items and values."""
    path = importlib.metadata.distribution("recbole").locate_file("recbole/dataset_example/ml-100k/ml-100k.inter")
    table = np.loadtxt(path, int, skiprows=1, usecols=range(3))
    return table[20_000:].T, table[:20_000].T


def long_tail(n):
    """n ratings of rank 10, with noise of deviation 0.5, by n / 100 users of n / 500 items. Both are Zipfian."""
    rng, sizes = np.random.default_rng(0), (n // 100, n // 500)
    chances = [1 / (np.arange(size) + size / 500) for size in sizes]
    drawn = [rng.choice(len(p), 3 * n, p=p / p.sum()) for p in chances]
    cells = rng.choice(np.unique(np.ravel_multi_index(drawn, sizes)), n, replace=False)
    users, items = np.unravel_index(cells, sizes)
    values = 3 + 0.5 * rng.standard_normal(n, "f4")
    for _ in range(10):
        values += 0.3 * rng.standard_normal(sizes[0], "f4")[users] * rng.standard_normal(sizes[1], "f4")[items]
    return users, items, values


def sources(rng, n, k):
    """Of unit variance: half Laplace, and half uniform."""
    return np.c_[rng.laplace(size=(n, k // 2)) / 2**0.5, rng.uniform(-(3**0.5), 3**0.5, (n, k // 2))]


def mixture(rng, n, k, n_outliers=0, length=10):
    """Those sources mixed, and the mixing matrix. An outlier is a random vector of that length, before mixing."""
    rows, matrix, strays = sources(rng, n, k), rng.normal(size=(k, k)), rng.normal(size=(n_outliers, k))
    rows[:n_outliers] = length * strays / np.linalg.norm(strays, axis=1, keepdims=True)
    return rows @ matrix.T, matrix


def nhanes():
    """The adults of NHANES 2011–12 (US National Center for Health Statistics), and a model of their 27 columns."""
    frame = pd.read_csv(find("nhanes_adults.csv"))
    kinds = ["normal"] * 10 + ["negative_binomial"] * 3 + ["bernoulli"] * 5 + ["ordinal"] * 5 + ["categorical"] * 4
    return frame, probdr.GeneralizedFactorAnalysis(5, likelihood=kinds)
