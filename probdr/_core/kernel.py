"""How probdr compiles: once per shape, at full precision, and blind to names."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


class Trimmed:
    """A pytree node that is all or partly for the host, such as column names. No kernel recompiles for that part."""

    def _trimmed(self) -> Any:
        """What a kernel receives."""
        return None


def float_dtype() -> np.dtype:
    """The working precision: float32, or float64 where the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def epsilon() -> float:
    """The spacing of the working precision at 1."""
    return float(np.finfo(float_dtype()).eps)


def is_staging() -> bool:
    """Whether an enclosing `jit` or loop is being traced, so that even constants give tracers."""
    return isinstance(jax.lax.neg(1), jax.core.Tracer)


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Trace `function` with full-precision matrix products, which accelerators do not default to."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def kernel(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Compile a module-level function or a method; `static` names its static arguments."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        compiled = jax.jit(precise(function), static_argnames=static)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            positional, named = trim((args, kwargs))
            return compiled(*positional, **named)

        return call

    return decorate


def trim(tree: T) -> T:
    """The tree as a kernel receives it."""
    return jax.tree.map(lambda node: node._trimmed() if _is_trimmed(node) else node, tree, is_leaf=_is_trimmed)


def _is_trimmed(node: Any) -> bool:
    return isinstance(node, Trimmed)
