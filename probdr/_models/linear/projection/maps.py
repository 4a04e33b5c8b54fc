"""Random linear maps from d columns to k that keep squared lengths on average, each in its own compact form."""

import abc
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.blocks import map_blocks, sum_blocks
from probdr._core.pytree import Struct, static


class RandomMap(Struct, abc.ABC):
    """A k × d matrix, which need not be stored."""

    d: int = static()
    k: int = static()

    @classmethod
    @abc.abstractmethod
    def draw(cls, key: Array, d: int, k: int) -> Self:
        """A new map. It is drawn in float32, so that a key gives one map in either precision."""

    @abc.abstractmethod
    def images(self, columns: Array) -> Array:
        """The (m, k) images of the unit vectors along m `columns`."""

    @abc.abstractmethod
    def apply(self, rows: Array) -> Array:
        """The (n, k) images of (n, d) rows."""

    def add(self, total: Array, rows: Array, columns: Array, values: Array) -> Array:
        """Add the images of some entries of a sparse table to the (n, k) `total`."""
        return total.at[rows].add(values[:, None] * self.images(columns))


class GaussianMap(RandomMap):
    """Independent normal entries, held as (d, k)."""

    entries: Array

    @classmethod
    def draw(cls, key: Array, d: int, k: int) -> Self:
        return cls(d, k, jax.random.normal(key, (d, k), jnp.float32).astype(float) / k**0.5)

    def images(self, columns: Array) -> Array:
        return self.entries[columns]

    def apply(self, rows: Array) -> Array:
        return rows @ self.entries


class SparseMap(RandomMap):
    """Each column goes, with a random sign, to one output in each of s blocks (Kane and Nelson, 2014).

    Two columns meet in s²/k outputs on average, and each meeting moves their squared distance by 1/s. With
    s = √k, that error falls with k as fast as a Gaussian map's, even for one-hot rows.

    Attributes:
        slots: (d, s) integers: twice the output, plus one if the sign is negative.
    """

    slots: Array

    @classmethod
    def draw(cls, key: Array, d: int, k: int) -> Self:
        s = math.ceil(k**0.5)
        edges = 2 * (np.arange(s + 1) * k // s)
        return cls(d, k, jax.random.randint(key, (d, s), edges[None, :-1], edges[None, 1:], jnp.int32))

    def images(self, columns: Array) -> Array:
        m = len(columns)
        return self.add(jnp.zeros((m, self.k)), jnp.arange(m), columns, jnp.ones(m))

    def apply(self, rows: Array) -> Array:
        # A product with a dense panel is several times faster than scattering the rows.
        def of_panel(columns: Array, real: Array) -> Array:
            return rows[:, columns] @ (self.images(columns) * real[:, None])

        return sum_blocks(of_panel, jnp.arange(self.d), self.k)

    def add(self, total: Array, rows: Array, columns: Array, values: Array) -> Array:
        slots = self.slots[columns]
        return total.at[rows[:, None], slots // 2].add(values[:, None] * (1 - 2 * (slots % 2)) / slots.shape[1] ** 0.5)


class HadamardMap(RandomMap):
    """Random signs, the Walsh–Hadamard transform, and k of its outputs (Ailon and Chazelle, 2009).

    Attributes:
        signs: (d,).
        picks: (k,) distinct outputs, below d rounded up to a power of two.
    """

    signs: Array
    picks: Array

    @classmethod
    def draw(cls, key: Array, d: int, k: int) -> Self:
        signs_key, picks_key = jax.random.split(key)
        picks = jax.random.permutation(picks_key, jnp.arange(_padded(d), dtype=jnp.int32))[:k]
        return cls(d, k, 2 * jax.random.bernoulli(signs_key, np.float32(0.5), (d,)).astype(float) - 1, picks)

    def images(self, columns: Array) -> Array:
        return self.signs[columns][:, None] * _hadamard(columns, self.picks) / self.k**0.5

    def apply(self, rows: Array) -> Array:
        # The matrix is a Kronecker product. Its small factor is applied in full, and the other only at the picks.
        width = min(_padded(math.ceil(4 * self.k**0.5)), _padded(self.d))
        digits, n_runs = jnp.arange(width), math.ceil(self.d / width)
        outer = _hadamard(self.picks // width, jnp.arange(n_runs)) / self.k**0.5

        def transform(block: Array) -> Array:
            runs = jnp.pad(block * self.signs[None], ((0, 0), (0, n_runs * width - self.d)))
            inner = jnp.einsum("ij,nrj->inr", _hadamard(digits, digits), runs.reshape(len(block), n_runs, width))
            return jnp.einsum("knr,kr->nk", inner[self.picks % width], outer)

        return map_blocks(transform, rows, n_runs * max(width, self.k))


def _padded(d: int) -> int:
    return 1 << (d - 1).bit_length()


def _hadamard(rows: Array, columns: Array) -> Array:
    """Those entries of Sylvester's matrix."""
    return (1 - 2 * (lax.population_count(rows[:, None] & columns[None]) & 1)).astype(float)


KINDS: dict[str, type[RandomMap]] = {"gaussian": GaussianMap, "sparse": SparseMap, "hadamard": HadamardMap}
