"""Sparse graphs of neighbours, on the host: their parts, their shortest paths and their flattest functions."""

from typing import Any, NamedTuple

import numpy as np

from probdr._core.kernel import float_dtype

_BLOCK_ENTRIES = 2**22
_MAX_DENSE = 200


class Edges(NamedTuple):
    """Links among n points, from `first` to `second`."""

    n: int
    first: np.ndarray
    second: np.ndarray
    lengths: np.ndarray

    def plus(self, other: "Edges") -> "Edges":
        return Edges(self.n, *map(np.concatenate, zip(self[1:], other[1:], strict=True)))

    def reversed(self) -> "Edges":
        return Edges(self.n, self.second, self.first, self.lengths)

    def distinct(self) -> "Edges":
        """Each pair once, whichever way it was linked."""
        low, high = np.sort([self.first, self.second], axis=0).astype(np.int64)
        kept = np.unique(low * self.n + high, return_index=True)[1]
        return Edges(self.n, low[kept], high[kept], self.lengths[kept])

    def matrix(self) -> Any:
        """A length of zero is stored, and so is still a link."""
        from scipy.sparse import csr_matrix

        return csr_matrix((self.lengths.astype(float), (self.first, self.second)), (self.n, self.n))


def nearest_by_tree(points: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The squared distances and the numbers of each row's `n` nearest others, by a k-d tree."""
    from scipy.spatial import KDTree

    lengths, found = KDTree(points).query(points, n + 1)
    is_self = found == np.arange(len(points))[:, None]
    is_self[:, -1] |= ~is_self.any(axis=1)  # Its copies may have crowded a row out of its own list.
    return lengths[~is_self].reshape(-1, n) ** 2, found[~is_self].reshape(-1, n)


def parts(edges: Edges) -> np.ndarray:
    """The number of each point's connected part."""
    from scipy.sparse.csgraph import connected_components

    return connected_components(edges.matrix(), directed=False)[1]


def dense_parts(linked: np.ndarray) -> np.ndarray:
    """`parts`, of (n, n) symmetric booleans."""
    labels = np.full(len(linked), -1)
    while (front := np.flatnonzero(labels < 0)[:1]).size:
        label = labels.max() + 1
        while front.size:
            labels[front] = label
            front = np.flatnonzero(linked[front].any(axis=0) & (labels < 0))
    return labels


def closed_parts(edges: Edges) -> np.ndarray:
    """The number of each point's part that no link leads out of, or −1 if it is in none."""
    from scipy.sparse.csgraph import connected_components

    labels = connected_components(edges.matrix(), connection="strong")[1]
    leaving = labels[edges.first] != labels[edges.second]
    return np.where(np.isin(labels, labels[edges.first[leaving]]), -1, labels)


def shortest_paths(edges: Edges, n_sources: int) -> tuple[np.ndarray, np.ndarray]:
    """Some points, and the (n, n_sources) lengths of the shortest paths to them, by Dijkstra's search.

    If they are fewer than all, each is the farthest from those before it (de Silva and Tenenbaum, 2004).
    """
    from scipy.sparse.csgraph import dijkstra

    n, pairs = edges.n, edges.distinct()
    graph = pairs.plus(pairs.reversed()).matrix()
    sources, lengths = np.arange(n_sources), np.empty((n_sources, n), float_dtype())
    if n_sources == n:
        for block in np.array_split(sources, 1 + n * n // _BLOCK_ENTRIES):
            lengths[block] = dijkstra(graph, indices=block)
        return sources, lengths
    nearest = np.full(n, np.inf)
    for i in range(n_sources):
        sources[i] = np.argmax(nearest if i else dijkstra(graph, indices=0))
        lengths[i] = dijkstra(graph, indices=sources[i])
        nearest = np.minimum(nearest, lengths[i])
        nearest[sources[i]] = -1
    return sources, lengths.T


def factorize(matrix: Any) -> Any:
    """The solver of a sparse positive definite system."""
    from scipy.sparse.linalg import splu

    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve


def flattest(operator: Any, k: int, copies: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The k unit vectors of mean zero that a sparse A, whose rows sum to zero, shrinks most, and their ‖Av‖².

    `copies` numbers the first point that equals each. The vectors then agree on equal points, if enough points differ.
    """
    from scipy.linalg import eigh
    from scipy.sparse import csr_matrix, identity
    from scipy.sparse.linalg import LinearOperator, eigsh

    n = operator.shape[1]
    groups = np.arange(n) if copies is None or len(set(copies)) <= k else np.unique(copies, return_inverse=True)[1]
    roots = np.sqrt(np.bincount(groups))
    basis, level = csr_matrix((1 / roots[groups], (np.arange(n), groups))), roots / n**0.5
    square, m = (operator @ basis).T @ (operator @ basis), len(roots)
    if m <= max(_MAX_DENSE, 4 * k):
        vectors = eigh(square.toarray() + square.trace() * np.outer(level, level), subset_by_index=(0, k - 1))[1]
    else:
        solve = factorize(square + 1e-14 * square.diagonal().max() * identity(m))

        def inverse(vector: np.ndarray) -> np.ndarray:
            result = solve(vector - level * (level @ vector))
            return result - level * (level @ result)

        start = np.random.default_rng(0).normal(size=m)
        vectors = eigsh(LinearOperator((m, m), inverse, dtype=float), k, v0=start, tol=1e-10)[1][:, ::-1]
    return basis @ vectors, np.sum((operator @ (basis @ vectors)) ** 2, axis=0)
