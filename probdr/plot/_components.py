"""Plots of a fit's components: how much each explains, and what each is made of."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probdr._inference.posterior import Posterior
from probdr._models.base import Fit
from probdr.plot._canvas import axes_or_new, literal, read_components

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELS = 60


def scree(result: Any, *, prob: float = 0.9, ax: "Axes | None" = None) -> "Axes":
    """Draw each component's share of the total variance.

    Args:
        result: A Fit, or a Posterior, which adds intervals.
        prob: The probability that each interval holds.
        ax: The axes to draw on.
    """
    shares, interval = _estimate(result, lambda fit: fit.explained_variance_ratio, prob)
    ax = axes_or_new(ax)
    places = np.arange(len(shares))
    ax.plot(places, shares, marker="o", markersize=4)
    if interval is not None:
        ax.vlines(places, *interval, color="black", linewidths=1, zorder=3)
        ax.set_title(f"{100 * prob:g}% intervals ({literal(result.method)})")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="component", ylabel="share of variance", ylim=(0, None))
    return ax


def loadings(
    result: Any, *, prob: float = 0.9, components: Sequence[int] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw each column's loading on each component. For PCA, these are the entries of `components`.

    Args:
        result: A Fit, or a Posterior, which adds intervals.
        prob: The probability that each interval holds.
        components: The components to show; by default, up to the first five.
        ax: The axes to draw on.
    """
    values, interval = _estimate(
        result, lambda fit: fit.loadings if hasattr(fit, "loadings") else fit.components.T, prob
    )
    d, k = values.shape
    shown = read_components(range(min(k, 5)) if components is None else components, k)
    ax = axes_or_new(ax, (6.4, float(np.clip(1 + d * (0.12 + 0.06 * len(shown)), 3.5, 14))))
    ax.axvline(0, color="0.7", linewidth=0.8)
    for place, j in enumerate(shown):
        rows = np.arange(d) + 0.7 * ((place + 0.5) / len(shown) - 0.5)
        (dots,) = ax.plot(values[:, j], rows, "o", markersize=4, label=f"component {j}")
        if interval is not None:
            ax.hlines(rows, *interval[:, :, j], color=dots.get_color(), linewidths=1.2)
    if interval is not None:
        ax.set_title(f"{100 * prob:g}% intervals ({literal(result.method)})")
    names = (result.reference if isinstance(result, Posterior) else result).columns or range(d)
    labelled = range(0, d, -(-d // _MAX_LABELS))
    ax.set_yticks(labelled, [literal(names[j]) for j in labelled])
    ax.set(xlabel="loading", ylim=(d - 0.5, -0.5))
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _estimate(result: Any, of: Callable[[Any], Any], prob: float) -> tuple[np.ndarray, np.ndarray | None]:
    """A fit's value, or the median of a posterior's draws with their interval."""
    if isinstance(result, Posterior):
        draws = result.map(of)
        interval = result._interval("the plotted values", draws, of(result.reference), prob)
        return np.median(draws, axis=(0, 1)), np.array(interval)
    if not isinstance(result, Fit):
        raise TypeError(f"result must be a Fit or a Posterior, not {type(result).__name__}.")
    result._require_single()
    return np.asarray(of(result)), None
