"""pandas indexes. Rows are paired by position, so indexes that say otherwise get a warning."""

from typing import Any

import numpy as np

from probdr._core.status import DataWarning, warn


def index_of(x: Any) -> Any:
    """That of a pandas object, or of the one that a container was built from; or `None`.

    A container holds it outside its fields, so it is no part of the tree's structure, and tracing drops it.
    """
    return x.index if hasattr(x, "iloc") else getattr(x, "__dict__", {}).get("_row_index")


def check_indexes(x: Any, other: Any, argument: str, first: str = "x") -> None:
    """Warn if two objects of one length name their rows differently. A label agrees with its own text.

    The default index, 0 to n − 1, names nothing, unless the other holds some of those numbers in other places.
    """
    ours, theirs = index_of(x), index_of(other)
    if ours is None or theirs is None or ours.equals(theirs):
        return
    ours, theirs = ours.to_flat_index(), theirs.to_flat_index()
    mine, yours = ours.tolist(), theirs.tolist()
    differs = np.array([(a == b) is not True for a, b in zip(mine, yours, strict=True)])
    differs &= np.asarray(ours.map(str) != theirs.map(str))
    if np.any(ours.isin(theirs) & differs):
        fault = "the same index labels in different orders"
    elif differs.any() and not any(map(_is_default, (ours, theirs))):
        row = int(differs.argmax())
        fault = f"different indexes, with {mine[row]!r} beside {yours[row]!r} in row {row}"
    else:
        return
    warn(
        f"{first} and {argument} have {fault}, but rows are paired by position. To pair them by index, give the "
        f"indexes one type, and use {first}.align({argument}, join='inner', axis=0). If the positions are right, pass "
        f"{argument}.to_numpy().",
        DataWarning,
    )


def _is_default(index: Any) -> bool:
    return (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)
