"""Reductions over rows that lie on several devices. With one device, each is the identity or its plain form."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._linalg.norms import column_norms
from probdr._linalg.roots import compress

T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shards:
    """The axes of a mesh over which rows are split, from within `shard_map`. Every device gets the same result."""

    axes: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def index(self) -> Array | int:
        """This shard's place, in the order of the rows."""
        return lax.axis_index(self.axes) if self.axes else 0

    def total(self, sums: T) -> T:
        """Of each shard's own sums."""
        return lax.psum(sums, self.axes) if self.axes else sums

    def shared(self, values: T) -> T:
        """`values`, which every shard holds, such that a gradient through `total` takes in all of their rows."""
        return lax.pmean(values, self.axes) if self.axes else values

    def pick(self, values: Array, scores: Array) -> Array:
        """Each entry of `values`, from the first shard that has the highest of its `scores`."""
        if not self.axes:
            return values
        best = self._stack(jnp.broadcast_to(scores, values.shape)).argmax(axis=0, keepdims=True)
        return jnp.take_along_axis(self._stack(values), best, axis=0)[0]

    def column_norms(self, rows: Array, weights: Array) -> Array:
        own = column_norms(rows, weights)
        return column_norms(self._stack(own)) if self.axes else own

    def root(self, rows: Array) -> Array:
        """At most d rows with the scatter of them all. Each shard is factorised alone (Demmel and others, 2012)."""
        own = compress(rows) if len(rows) > rows.shape[1] else rows
        return WHOLE.root(self._stack(own).reshape(-1, rows.shape[1])) if self.axes else own

    def _stack(self, value: Array) -> Array:
        return lax.all_gather(value, self.axes)


WHOLE = Shards()
"""For rows that are not split."""
