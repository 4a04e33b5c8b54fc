"""Checks of scalar arguments and settings."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probdr._core.kernel import float_dtype
from probdr._core.pytree import is_traced

Key = Array | int


def _is_integer(value: Any) -> bool:
    if isinstance(value, Array | np.ndarray):
        return value.ndim == 0 and jnp.issubdtype(value.dtype, jnp.integer)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_count(name: str, value: Any, minimum: int = 1) -> int:
    """A concrete integer of at least `minimum`."""
    if is_traced(value):
        raise TypeError(f"{name} fixes a shape or a loop, so it cannot be traced. Make it a static argument.")
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def as_index(name: str, value: Any, size: int) -> Any:
    """A place among so many, which counts from the end if it is negative. A traced one is not checked for range."""
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if is_traced(value):
        return value
    if not -size <= value < size:
        raise IndexError(f"{name} is {value}, but there are only {size}, which are numbered from 0.")
    return int(value)


def as_shape(shape: Any, *axes: str) -> tuple[int, ...]:
    """The sizes of a data set to simulate."""
    if not isinstance(shape, tuple | list) or len(shape) != len(axes):
        raise ValueError(f"To simulate without data, give shape=({', '.join(axes)}), not {shape!r}.")
    return tuple(map(as_count, axes, shape))


def as_switch(name: str, value: Any) -> bool:
    """A concrete boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_positive(name: str, value: Any) -> float | Array | None:
    """A continuous setting: `None`, a positive float, an array of them for `vmap`, or a tracer."""
    if value is None or is_traced(value):
        return value
    values = np.asarray(value)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number or None, not {value!r}.")
    if not np.all((values > 0) & (values < math.inf)):
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return jnp.asarray(values, float_dtype()) if values.ndim else float(values)


def as_amount(name: str, value: Any, most: float = math.inf) -> float | Array:
    """A continuous setting from 0 to `most`: a float, an array of them for `vmap`, or a tracer."""
    if is_traced(value):
        return value
    values = np.asarray(value)
    if values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not np.all((values >= 0) & (values <= most) & np.isfinite(values)):
        allowed = "be finite and not negative" if most == math.inf else f"lie between 0 and {most:g}"
        raise ValueError(f"{name} must {allowed}, not {value}.")
    return jnp.asarray(values, float_dtype()) if values.ndim else float(values)


def as_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    """One of a few words."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return choices[choices.index(value)]


def as_probability(name: str, value: float) -> float:
    """A concrete number strictly between 0 and 1."""
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, such as 0.9, not {value}.")
    return float(value)


def as_key(key: Any) -> Array:
    """A typed JAX key, from a typed key, a raw key or an integer seed."""
    if _is_integer(key):
        if not is_traced(key) and not 0 <= key < 2**32:
            raise ValueError(f"An integer key must lie between 0 and 2**32 - 1, not {key}.")
        return jax.random.key(key)
    if isinstance(key, Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return jnp.asarray(key)
    raise TypeError(f"key must be one JAX random key or an integer seed, not {key!r}.")
