"""What the plots share."""

from typing import TYPE_CHECKING, Any

import numpy as np

from probdr._core.extras import import_extra
from probdr._inference.posterior import Posterior
from probdr._models.framework.fit import Fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def literal(label: Any) -> str:
    """A user's label, with the dollar signs that Matplotlib would read as mathematics escaped."""
    return str(label).replace("$", r"\$")


def read_components(components: Any, k: int) -> list[int]:
    """Check a choice among k components."""
    chosen = np.ravel(components).tolist()
    if not chosen or any(j not in range(k) for j in chosen):
        raise ValueError(f"components must be numbers from 0 to {k - 1}, not {components}.")
    return [int(j) for j in chosen]


def single_fit(result: Any) -> Any:
    """A Fit itself, or a Posterior's reference."""
    fit = result.reference if isinstance(result, Posterior) else result
    if not isinstance(fit, Fit):
        raise TypeError(f"result must be a Fit or a Posterior, not {type(result).__name__}.")
    fit._require_single()
    return fit
