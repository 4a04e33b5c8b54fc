"""Plots of a fit's components: how much each explains, and what each is made of."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probdr._core.arguments import as_choice
from probdr._inference.posterior import Posterior
from probdr.plot._canvas import axes_or_new, literal, read_components, single_fit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LABELS = 60


def scree(result: Any, *, prob: float = 0.9, ax: "Axes | None" = None) -> "Axes":
    """Draw each component's share of the variance, or for two views its canonical correlation.

    Args:
        result: A Fit, or a Posterior, which adds intervals.
        prob: The probability that each interval holds.
        ax: The axes to draw on.
    """
    name = _first_field(result, "explained_variance_ratio", "correlations")
    sizes, interval = _estimate(result, name, prob)
    ax = axes_or_new(ax)
    places = np.arange(len(sizes))
    ax.plot(places, sizes, marker="o", markersize=4)
    if interval is not None:
        ax.vlines(places, *interval, color="black", linewidths=1, zorder=3)
        ax.set_title(f"{100 * prob:g}% intervals ({literal(result.method)})")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="component", ylabel="correlation" if name == "correlations" else "share of variance", ylim=(0, None))
    return ax


def loadings(
    result: Any,
    *,
    prob: float = 0.9,
    components: Sequence[int] | None = None,
    view: str = "x",
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each column's loading on each component: standardised if the model ignores units, and PCA's `components`.

    Args:
        result: A Fit, or a Posterior, which adds intervals.
        prob: The probability that each interval holds.
        components: The components to show; by default, up to the first five.
        view: "y" shows the columns of the second view.
        ax: The axes to draw on.
    """
    suffix = "_y" * (as_choice("view", view, ("x", "y")) == "y")
    name = _first_field(result, *(name + suffix for name in ("standardized_loadings", "loadings", "components")))
    values, interval = _estimate(result, name, prob)
    if name == "components":
        values, interval = values.T, None if interval is None else interval.mT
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
    fit = single_fit(result)
    names = fit._names("output" if "output" in fit._public[name] else "column" + suffix) or range(d)
    labelled = range(0, d, -(-d // _MAX_LABELS))
    ax.set_yticks(labelled, [literal(names[j]) for j in labelled])
    ax.set(xlabel="standardised loading" if name.startswith("standardized") else "loading", ylim=(d - 0.5, -0.5))
    ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _first_field(result: Any, *names: str) -> str:
    fit = single_fit(result)
    for name in names:
        if name in fit._public:
            return name
    raise TypeError(f"{type(fit).__name__} has no {' or '.join(names)} to plot.")


def _estimate(result: Any, name: str, prob: float) -> tuple[np.ndarray, np.ndarray | None]:
    """A fit's value, or the median of a posterior's draws with their interval."""
    if not isinstance(result, Posterior):
        return np.asarray(result._value(name)), None
    draws = result._corrected.get(name, result.draws._value(name))
    return np.median(draws, axis=(0, 1)), np.array(result.interval(name, prob))
