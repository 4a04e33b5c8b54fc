"""The memory limit, past which a job is refused rather than started."""

from probdr._core.kernel import float_dtype

_limit = 4.0 * 2**30


def set_memory_limit(n_bytes: float) -> float:
    """Set the most memory that one quadratic array, or one set of draws, may take. Return the old limit.

    The default is 4 GiB, and `math.inf` lifts the limit.

    >>> import probdr
    >>> previous = probdr.set_memory_limit(16 * 2**30)
    >>> probdr.set_memory_limit(previous) / 2**30
    16.0
    """
    global _limit
    if not n_bytes > 0:
        raise ValueError(f"n_bytes must be positive, not {n_bytes}.")
    previous, _limit = _limit, float(n_bytes)
    return previous


def require_memory(n_floats: int, job: str, remedy: str) -> None:
    """Refuse a job that would hold more than the limit."""
    n_bytes = n_floats * float_dtype().itemsize
    if n_bytes > _limit:
        raise ValueError(
            f"{job} would take {n_bytes / 2**30:.3g} GiB, past the memory limit of {_limit / 2**30:.3g} GiB. "
            f"{remedy}, or raise the limit with probdr.set_memory_limit."
        )
