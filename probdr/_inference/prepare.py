"""What every engine does first."""

from typing import Any

from probdr._core.kernel import is_staging
from probdr._core.limits import require_memory
from probdr._core.pytree import is_traced
from probdr._data.rows import Rows, require_rows
from probdr._models.base import Fit, Model


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        hint = " Its settings are fit.model." if isinstance(model, Fit) else ""
        raise TypeError(f"model must be a Model, such as probdr.PPCA(2), not {type(model).__name__}.{hint}")


def prepare(engine: str, model: Model, x: Any, y: Any, key: Any, n_draws: int) -> tuple[Rows, Fit]:
    """Check the pairing and the data, fit the reference, and see that `n_draws` of it fit in memory."""
    require_model(model)
    name = type(model).__name__
    if engine not in model._engines:
        raise ValueError(f"{name} has no {engine} engine. It has: {', '.join(model._engines)}.")
    if y is not None:
        raise TypeError(f"{name} takes no y.")
    if is_staging() or is_traced((model, x, key)):
        raise TypeError(f"{engine} checks its draws on the host, so it cannot run under jit, vmap or grad.")
    rows = require_rows(model._read(x), engine)
    reference = model._solve(rows).check()
    size = sum(values.size for values in reference._parameters.values())
    require_memory(n_draws * size, f"{n_draws} draws", "Ask for fewer draws, and thin if need be")
    return rows, reference
