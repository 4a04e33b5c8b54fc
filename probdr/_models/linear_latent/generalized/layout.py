"""Which likelihood each column has, and a table's cells in blocks of one kind."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.blocks import map_blocks
from probdr._core.pytree import Struct, static
from probdr._data.rows import Rows
from probdr._data.schema import densified, without_store
from probdr._models.linear_latent.families import FAMILIES, Categorical, Family
from probdr._models.linear_latent.families.base import Cells

T = TypeVar("T")

_MANY_LEVELS = 16
"""Columns with more levels have a block of their own, so that the others are not padded to their size."""


class Batch(NamedTuple):
    """n rows, ready for the families.

    Attributes:
        cells: Of each block.
        design: (p, n): ones, and then the covariates.
        log_jacobian: (n,), of the change from the user's numbers to these.
        is_valid: (n,). Only a row that the host could not check can fail.
    """

    cells: tuple[Cells, ...]
    design: Array
    log_jacobian: Array
    is_valid: Array


class Layout(Struct):
    """Each column's likelihood, and the numbers that stand for its levels.

    An output is one linear predictor, and so one row of the loadings. A categorical column has one for each level.
    """

    likelihoods: tuple[str, ...] = static()
    codes: tuple[tuple[float, ...], ...] = static()

    @property
    def families(self) -> tuple[Family, ...]:
        return _arrange(self.likelihoods, self.codes)[0]

    @property
    def owners(self) -> np.ndarray:
        """(m,): the column of each output."""
        return _arrange(self.likelihoods, self.codes)[1]

    @property
    def n_thresholds(self) -> int:
        """The most that an ordinal column has."""
        pairs = zip(self.likelihoods, self.codes, strict=True)
        return max((len(codes) - 1 for name, codes in pairs if name == "ordinal"), default=0)

    def of_columns(self, attribute: str) -> np.ndarray:
        """(d,): an attribute of each column's family."""
        return np.array([getattr(FAMILIES[name], attribute) for name in self.likelihoods])

    def of_outputs(self, attribute: str) -> np.ndarray:
        """(m,): the same for each output."""
        return self.of_columns(attribute)[self.owners]

    def by_column(self, parts: Sequence[Array]) -> Array:
        """One array over the columns, from each block's."""
        order = np.argsort(np.concatenate([family.columns for family in self.families]))
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts)[order]

    def by_output(self, parts: Sequence[Array]) -> Array:
        """One array over the outputs, from arrays whose first axes are those of each block's `outputs`."""
        flat = [own.reshape(-1, *own.shape[f.outputs.ndim :]) for f, own in zip(self.families, parts, strict=True)]
        places = np.concatenate([family.outputs.ravel() for family in self.families])
        order = np.unique(places, return_index=True)[1]
        return take(jnp.concatenate(flat), order)

    def centred(self, values: Array) -> Array:
        """(m, ...) values that add up to zero over the levels of each categorical column."""
        if not any(isinstance(family, Categorical) for family in self.families):
            return values
        sizes = np.bincount(self.owners)
        shares = jnp.expand_dims(jnp.asarray((sizes > 1) / sizes, values.dtype), range(1, values.ndim))
        return values - (shares * jax.ops.segment_sum(values, self.owners, len(sizes), True))[self.owners]

    def batch(self, rows: Rows) -> Batch:
        """Of dense rows."""
        (n, _), context = rows.shape, {name: jnp.asarray(own) for name, own in rows.context.items()}
        offset, errors = context.get("offset"), context.get("errors")
        design = jnp.vstack([jnp.ones(n), context.get("covariates", jnp.zeros((n, 0))).T])
        is_valid, log_jacobian, blocks = jnp.isfinite(design).all(axis=0), jnp.zeros(n), []
        for part in (own for own in (offset, None if errors is None else jnp.sqrt(errors)) if own is not None):
            is_valid &= jnp.isfinite(part).reshape(n, -1).all(axis=1)
        for family in self.families:
            values, is_possible = family.encode(_of_block(rows.values, family))
            observed = None if rows.observed is None else _of_block(rows.observed, family)
            variance = _of_block(errors, family) ** 2 if errors is not None and family.takes_errors else 0.0
            cells = Cells(values, observed, 0.0 if offset is None else _of_block(offset, family), variance)
            is_valid &= total(cells, ~is_possible)[0] == 0
            log_jacobian += total(cells, family.log_jacobian(values))[0] if family.is_continuous else 0
            blocks.append(cells)
        return Batch(tuple(blocks), design, log_jacobian, is_valid)

    def map(self, function: Callable[[Rows, Batch], T], rows: Rows, width: int) -> T:
        """A row-wise function of blocks of rows, which are made dense one at a time."""
        store, portable = without_store(rows)

        def of_block(block: Rows) -> T:
            block = densified(block, store)
            return function(block, self.batch(block))

        return map_blocks(of_block, portable, width)


def total(cells: Cells, terms: Any) -> Array:
    """(node, n): the sum of a term of each cell over each row's observed ones."""
    shape = np.broadcast_shapes(np.shape(terms), cells.values.shape)
    # As a product. Written out, the sums of all the blocks would fuse into one loop, too long to be vectorised.
    return jnp.tensordot(jnp.ones(shape[0]), cells.masked(jnp.broadcast_to(terms, shape).astype(cells.values.dtype)), 1)


def take(values: Array, places: np.ndarray) -> Array:
    """`values[places]`, which costs nothing if that is all of them in order."""
    return values if np.array_equal(places, np.arange(len(values))) else values[places]


def _of_block(table: Any, family: Family) -> Array:
    """(d, 1, n) from an (n, all columns) table, or (1, 1, n) from one number for each row."""
    table = jnp.asarray(table)
    return table[None, None] if table.ndim == 1 else take(table.T, family.columns)[:, None]


@functools.lru_cache(maxsize=64)
def _arrange(
    likelihoods: tuple[str, ...], codes: tuple[tuple[float, ...], ...]
) -> tuple[tuple[Family, ...], np.ndarray]:
    sizes = np.array([FAMILIES[name].n_outputs(len(own)) for name, own in zip(likelihoods, codes, strict=True)])
    # JAX remembers how it converted an array. These outlive a change of precision, so they must need no conversion.
    starts, blocks = (np.cumsum(sizes) - sizes).astype(np.int32), collections.defaultdict(list)
    for j, name in enumerate(likelihoods):
        blocks[name, len(codes[j]) > _MANY_LEVELS].append(j)
    families = (
        FAMILIES[name](np.array(own, np.int32), starts[own], tuple(codes[j] for j in own))
        for (name, _), own in sorted(blocks.items())
    )
    return tuple(families), np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
