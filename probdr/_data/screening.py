"""Training cells that are numbers, but not measurements: codes for "missing", rounding, and matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from probdr._core.kernel import kernel, where_it_lies
from probdr._core.status import DataWarning, warn
from probdr._data.names import Names, name_columns

Floats = Any

_CODES = np.array([(10**digits - 1) / shift for digits in range(2, 13) for shift in (1, 10, 100)])
_CODES = _CODES[_CODES >= 99]
_FAR_CODE, _FAR = 5, 50
"""How many times the range of a column's other cells a code of nines lies from them, and any other stray value."""
_MAX_SKEW = 1000
_LEAST_OTHERS = 8
_MOST_CODES = 3
_SAMPLE = 16
_LONG_ROW = 256
_ROUNDING_STEPS = 8
FINEST_STEP = 2**-10
"""A column that varies in its last digit alone, and by less than this, was not recorded so."""


class Profile(NamedTuple):
    """The least and the greatest observed cell of each column, and a few spaced rows, with NaN in their gaps."""

    low: np.ndarray
    high: np.ndarray
    sample: np.ndarray


def profile_of(values: Floats, observed: Floats | None) -> Profile:
    """A NaN or infinite cell shows in the extremes. A table on a device stays there."""
    return Profile(*map(np.asarray, _profile(values, observed)))


@where_it_lies
def _profile(values: Floats, observed: Floats | None) -> tuple[Floats, Floats, Floats]:
    xp, every = values.__array_namespace__(), np.s_[:: -(-len(values) // _SAMPLE)]
    if observed is None:
        return _down_columns(xp.min, values), _down_columns(xp.max, values), values[every]
    low, high = xp.where(observed, values, np.inf).min(axis=0), xp.where(observed, values, -np.inf).max(axis=0)
    return low, high, xp.where(observed[every], values[every], np.nan)


def _down_columns(extreme: Callable[..., Floats], values: Floats) -> Floats:
    """NumPy is slow at short rows, so those are first laid end to end."""
    (n, d), run = values.shape, _LONG_ROW // values.shape[1]
    if isinstance(values, np.ndarray) and values.flags.c_contiguous and 1 < run < n // _SAMPLE:
        whole = n // run * run
        values = np.vstack([extreme(values[:whole].reshape(-1, run * d), axis=0).reshape(run, d), values[whole:]])
    return extreme(values, axis=0)


def find_stray(profile: Profile, column: Callable[[int], np.ndarray]) -> tuple[int, int, float] | None:
    """The row, column and value of a cell that is far from all the others of its column, if there is one.

    The `profile` says which columns to look at, and `column(j)` gives one, with NaN in its gaps.
    """
    ends, sample = np.array([profile.low, profile.high], float), np.sort(profile.sample, axis=0).astype(float)
    last = np.maximum(np.count_nonzero(sample == sample, axis=0) - 1, 0)
    least, lower, upper, most = sample[np.outer([0, 1, 3, 4], last) // 4, np.arange(len(last))]
    with np.errstate(invalid="ignore"):
        spread = np.where(upper > lower, upper - lower, most - least)
        if not (is_known := spread > 0).all():
            spread = np.where(is_known, spread, np.median(np.maximum(ends[1] - ends[0], 0)))
        suspects = is_code(ends) | (np.maximum(lower - ends, ends - upper) > _FAR * spread)
    for j, side in np.argwhere(suspects.T).tolist():
        cells = np.asarray(column(j), float)
        if _is_stray(value := ends[side, j], cells[cells == cells]):
            return int(np.argmax(cells == value)), j, value
    return None


def is_code(values: Any) -> Any:
    """Whether each is written in nines, as −999 and 99.99 are."""
    sizes = np.abs(values)
    return np.abs(_CODES[np.searchsorted(_CODES[:-1], sizes * (1 - 1e-7))] - sizes) < 1e-7 * sizes


def _is_stray(value: float, cells: np.ndarray) -> bool:
    """Whether it and at most two other values are cut off from the rest by a wide gap.

    The gap must be wider in the tail of a skewed column, and in one that is mostly zero, where large values are usual.
    """
    if len(others := cells[cells != value]) < _LEAST_OTHERS or len(others) == len(cells):
        return False
    middle = np.median(others)
    distance, steps = abs(value - middle), (cells - middle) * np.sign(value - middle)
    near = steps[np.abs(steps) < distance / 2]
    if len(near) < _LEAST_OTHERS or len(np.unique(steps[np.abs(steps) >= distance / 2])) > _MOST_CODES:
        return False
    toward, away = near.max(), -near.min()
    if is_code(value) and not 0 < value < 999:
        return distance > _FAR_CODE * (toward + away)
    if len(others) < len(cells) / 2 or toward + away == 0:
        return False
    skew = np.clip(toward / away, 1, _MAX_SKEW) if away > 0 else _MAX_SKEW
    return distance > (_FAR_CODE if is_code(value) else _FAR) * skew * (toward + away)


def warn_of_stray(subject: str, value: float, place: str, remedy: str) -> None:
    warn(
        f'{subject} is {value:.7g} {place}, far from all of the others there. If that is a code for "missing", '
        f"{remedy}. Otherwise it will rule the fit, and rounding may erase the rest.",
        DataWarning,
    )


def is_only_rounding(low: Any, high: Any, dtype: Any) -> Any:
    """Which columns, of these extremes, vary by no more than a few roundings in `dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        return (high > low) & (high - low <= _ROUNDING_STEPS * float(np.finfo(dtype).eps) * abs(high))


def level_rounding(values: Floats, observed: Floats | None, profile: Profile, columns: Names | None) -> Floats:
    """Make constant each column that is so but for rounding, such as a sum of shares. Scaling would magnify that.

    A table in float64 may hold a column that was made in float32. Steps as large as people record could be real, so
    those are kept, with a warning.
    """
    low, high, sample = profile
    with np.errstate(over="ignore"):
        is_single = (low == low.astype(np.float32)) & (high == high.astype(np.float32))
    if not (flat := is_only_rounding(low, high, np.float32)).any():
        return values
    is_fine, own = high - low < FINEST_STEP, is_only_rounding(low, high, values.dtype)
    if (doubtful := np.flatnonzero(own & ~is_fine)).size:
        warn(
            f"Only the last digit that {values.dtype} holds varies in {name_columns(columns, doubtful)}. If that is "
            "rounding, drop the column, and otherwise centre it first.",
            DataWarning,
        )
    flat &= is_fine & (own | is_single)
    if not flat.any():
        return values
    middle = np.sort(sample, axis=0)[np.count_nonzero(sample == sample, axis=0) // 2, np.arange(len(low))]
    return _level(values, observed, flat, np.where(middle == middle, middle, low))


@where_it_lies
def _level(values: Floats, observed: Floats | None, flat: Floats, levels: Floats) -> Floats:
    cells = flat[None] if observed is None else flat[None] & observed
    return values.__array_namespace__().where(cells, levels[None], values)


@kernel()
def level_unseen_rounding(values: Array, observed: Array | None) -> Array:
    """`level_rounding` for rows that are traced or sharded, which keep their derivative."""
    fixed = lax.stop_gradient(values)
    low, high = jnp.min(fixed, 0, initial=jnp.inf, where=observed), jnp.max(fixed, 0, initial=-jnp.inf, where=observed)
    flat = is_only_rounding(low, high, values.dtype) & (high - low < FINEST_STEP)
    return values + jnp.where(flat[None] if observed is None else flat[None] & observed, low[None] - fixed, 0)


def is_symmetric(values: Floats) -> bool:
    """Whether a table is a symmetric matrix, and neither diagonal nor constant."""
    if values.shape[0] != values.shape[1] or len(values) < 3:
        return False
    corner = np.asarray(jax.device_get(_corner(values)), float)
    off_diagonal = corner[~np.eye(len(corner), dtype=bool)]
    return np.ptp(off_diagonal) > 0 and np.abs(corner - corner.T).max() <= 1e-3 * np.ptp(off_diagonal)


@where_it_lies
def _corner(values: Floats) -> Floats:
    return values[:_LONG_ROW, :_LONG_ROW]
