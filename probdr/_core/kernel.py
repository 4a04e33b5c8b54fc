"""How probdr compiles a function into a "kernel": once per shape, at full precision, and without column names."""

import functools
import inspect
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np

from probdr._core.programs import CACHE
from probdr._core.pytree import Struct

P = ParamSpec("P")
T = TypeVar("T")


class Trimmed:
    """A pytree node with parts that only the host needs, such as column names.

    Those parts are removed before a kernel is called, so that a change in them compiles nothing.
    """

    def _trimmed(self) -> Any:
        """What a kernel receives in place of this node."""
        return None


def float_dtype() -> np.dtype:
    """The working precision: float32, or float64 where the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def in_working_precision(tree: Any) -> Any:
    """The same tree with its floats in `float_dtype`, as it may have been made before float64 was enabled."""

    def cast(leaf: Any) -> Any:
        is_other = hasattr(leaf, "astype") and leaf.dtype.kind == "f" and leaf.dtype != float_dtype()
        return leaf.astype(float_dtype()) if is_other else leaf

    return jax.tree.map(cast, tree)


def epsilon() -> float:
    """The machine epsilon of the working precision."""
    return float(np.finfo(float_dtype()).eps)


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Trace `function` with full-precision matrix products, which accelerators do not default to."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def kernel(*static: str, runs_once: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Compile a module-level function or a method; `static` names its static arguments.

    `runs_once` marks one that only prepares a far longer computation, so that compiling it quickly matters most.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        names = tuple(inspect.signature(function).parameters)
        traceable: Callable[..., T] = precise(function)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            named = dict(zip(names, args, strict=False)) | kwargs
            fixed = {name: named.pop(name) for name in static if name in named}
            flat = {name: _flatten(named[name]) for name in sorted(named)}
            structures = {name: own.structure for name, own in flat.items()}

            def of_leaves(*leaves: Any) -> T:
                rest = iter(leaves)
                trees = {name: own.unflatten(islice(rest, own.num_leaves)) for name, own in structures.items()}
                return traceable(**trees, **fixed)

            of_leaves.__name__ = function.__name__
            types = (own.types for own in flat.values())
            signature = function, *fixed.items(), *structures.items(), *types, float_dtype(), jax.default_device.value
            return CACHE.run(signature, of_leaves, [leaf for own in flat.values() for leaf in own.leaves], runs_once)

        return call

    return decorate


class _Flat(NamedTuple):
    """An argument as a kernel receives it: its arrays, how they nest, and their shapes and dtypes."""

    leaves: list[Any]
    structure: Any
    types: tuple[Any, ...]


_FLAT_FITS: weakref.WeakKeyDictionary[Struct, _Flat] = weakref.WeakKeyDictionary()
"""A cache of flattened Fits. A Fit never changes, and flattening takes a third of the time of a small call."""


def _flatten(argument: Any) -> _Flat:
    is_fit = isinstance(argument, Trimmed) and isinstance(argument, Struct)
    if is_fit and argument in _FLAT_FITS:
        return _FLAT_FITS[argument]
    leaves, structure = jax.tree.flatten(argument, _is_trimmed)
    if any(map(_is_trimmed, leaves)):
        leaves, structure = jax.tree.flatten(trim(argument))
    flat = _Flat(leaves, structure, tuple(map(jax.typeof, leaves)))
    if is_fit and all(isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        _FLAT_FITS[argument] = flat
    return flat


def where_it_lies(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with NumPy on host arrays, and as a kernel if any argument is a JAX array.

    The function must work with either. The result for concrete arrays is concrete, even where an enclosing `jit` has
    closed over them.
    """
    compiled = kernel()(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not any(isinstance(own, jax.Array) for own in args):
            return function(*args, **kwargs)
        if any(isinstance(own, jax.core.Tracer) for own in args):
            return compiled(*args, **kwargs)
        with jax.core.eval_context():
            return compiled(*args, **kwargs)

    return call


def trim(tree: T) -> T:
    """The tree as a kernel receives it, with each `Trimmed` node replaced by its `_trimmed()`."""
    return jax.tree.map(lambda node: node._trimmed() if _is_trimmed(node) else node, tree, is_leaf=_is_trimmed)


def _is_trimmed(node: Any) -> bool:
    return isinstance(node, Trimmed)
