"""Work through a leading axis in blocks, so that temporaries stay small and in cache."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from probdr._core.pauses import pausable
from probdr._core.platform import block_entries

T = TypeVar("T")

_BLOCK_ENTRIES = 2**19
_LONG_ROW = 2048
_RUN = 256


def round_up(n: int, digits: int = 4) -> int:
    """The least size of at least n that has at most `digits` significant binary digits.

    Padding to it lets arrays of similar sizes share a compiled program.
    """
    step = 1 << max(n.bit_length() - digits, 0)
    return max(1, -(-n // step) * step)


def split_rows(tree: Any, width: int) -> tuple[Any, Array]:
    """Give the leaves the axes (block, row), padding with copies of the last row. Also return which rows are real."""
    n = len(jax.tree.leaves(tree)[0])
    n_blocks = min(n, math.ceil(n * width / block_entries(_BLOCK_ENTRIES)))
    size = math.ceil(n / n_blocks)

    def split(leaf: Array) -> Array:
        filler = jnp.repeat(leaf[-1:], n_blocks * size - n, axis=0)
        return jnp.concatenate([leaf, filler]).reshape(n_blocks, size, *leaf.shape[1:])

    return jax.tree.map(split, tree), (jnp.arange(n_blocks * size) < n).reshape(n_blocks, size)


def map_blocks(function: Callable[[Any], T], tree: Any, width: int) -> T:
    """Apply a row-wise `function` to `tree` in blocks, where each row needs about `width` floats of working memory."""
    n = len(jax.tree.leaves(tree)[0])
    if n * width <= block_entries(_BLOCK_ENTRIES):
        return function(tree)
    blocks = split_rows(tree, width)[0]
    with pausable(n * width):
        results = lax.map(function, blocks)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:n], results)


def sum_blocks(function: Callable[[Any, Array], T], tree: Any, width: int) -> T:
    """Add up `function(block, real)` over blocks of rows. It must ignore the padding, where `real` is false."""
    blocks = split_rows(tree, width)
    first = jax.tree.map(lambda leaf: leaf[0], blocks)
    if len(blocks[1]) == 1:
        return function(*first)
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *first))
    with pausable(blocks[1].size * width):
        return lax.scan(lambda total, block: (jax.tree.map(jnp.add, total, function(*block)), None), zeros, blocks)[0]


def product_in_runs(left: Array, right: Array) -> Array:
    """The product of (..., n) and (n, d) arrays, added up in short runs of the n rows, and then across the runs.

    A plain product adds its terms one by one. If they are equal, as those of all complete rows often are, their
    rounding errors do not cancel, and reach a thousandth of the sum in float32. Here they stay near a millionth.
    """
    n, d = right.shape
    if n <= 2 * _RUN:
        return left @ right
    n_runs, padding = math.ceil(n / _RUN), (0, -n % _RUN)
    flat = jnp.pad(left.reshape(-1, n), ((0, 0), padding))
    runs = flat.reshape(len(flat), n_runs, _RUN), jnp.pad(right, (padding, (0, 0))).reshape(n_runs, _RUN, d)
    return jnp.einsum("arn,rnd->rad", *runs).sum(axis=0).reshape(*left.shape[:-1], d)


def fold_rows(operation: Any, term: Callable[..., Array], *arrays: Array) -> Array:
    """Reduce `term` of each row of `arrays` by the ufunc `operation`, for which zero must be neutral.

    A CPU takes long rows one at a time, as XLA is up to fifty times slower there at reducing down their columns.
    """

    def at_once(*arrays: Array) -> Array:
        return operation.reduce(jax.vmap(term)(*arrays), axis=0)

    def in_turn(*arrays: Array) -> Array:
        zeros = jnp.zeros_like(arrays[0][0])
        return lax.scan(lambda total, row: (operation(total, term(*row)), None), zeros, arrays)[0]

    if math.prod(arrays[0].shape[1:]) < _LONG_ROW:
        return at_once(*arrays)
    return lax.platform_dependent(*arrays, cpu=in_turn, default=at_once)
