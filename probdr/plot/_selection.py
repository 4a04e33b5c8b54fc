"""The held-out score against the number of components."""

from typing import TYPE_CHECKING

from probdr._inference.selection import Selection
from probdr.plot._canvas import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def selection(result: Selection, *, ax: "Axes | None" = None) -> "Axes":
    """Draw each candidate's held-out score. Its bar is one standard error of its difference from the highest.

    Args:
        result: What `probdr.select` returned.
        ax: The axes to draw on.
    """
    if not isinstance(result, Selection):
        raise TypeError(f"result must come from probdr.select, and not be a {type(result).__name__}.")
    sizes, scores, errors = result.n_components, result.score, result.difference_error
    ax = axes_or_new(ax)
    ax.plot(sizes, scores, marker="o", markersize=4)
    ax.vlines(sizes, scores - errors, scores + errors, color="black", linewidths=1, zorder=3)
    ax.axhline(scores.max(), color="0.7", linewidth=0.8, linestyle=":")
    best = result.best, scores[sizes == result.best]
    ax.plot(*best, "o", markersize=12, fillstyle="none", color="tab:red", label=f"best: {result.best}")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="components", ylabel="mean held-out score")
    ax.legend(fontsize="small", loc="lower center", markerscale=0.7)
    return ax
