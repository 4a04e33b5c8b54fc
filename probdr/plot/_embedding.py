"""A map of rows, with a region around each."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probdr._core.arguments import as_probability
from probdr._core.pytree import Struct
from probdr._data.tables import read_floats
from probdr._models.framework.embedding import Embedding, squared_radius
from probdr._models.framework.proportions import Proportions
from probdr.plot._canvas import axes_or_new, literal, read_components
from probdr.plot._colors import paint, read_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def embedding(
    points: Any,
    *,
    color: Any = None,
    names: Any = None,
    prob: float = 0.9,
    components: Sequence[int] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each row as a point within its ellipse. One component alone is drawn against the row number.

    Args:
        points: An `Embedding`, or plain (n, k) coordinates.
        color: A value for each row, by position. Up to 20 labels get a legend, and other numbers a colour bar.
        names: A name to write beside each row, such as a table's index. `None` leaves a row unnamed.
        prob: The probability that each ellipse holds, in the plane that is shown.
        components: The one or two components to show; by default, the first two.
        ax: The axes to draw on.
    """
    if isinstance(points, Struct) and not isinstance(points, Embedding):
        raise TypeError(f"Plot the result of embed(x) or transform(x), not a {type(points).__name__}.")
    mean = np.asarray(points.mean if isinstance(points, Embedding) else read_floats(points, "points")[0])
    if mean.ndim != 2:
        raise ValueError(f"points must have shape (n_rows, n_components), not {mean.shape}.")
    shown = read_components(range(min(2, mean.shape[1])) if components is None else components, mean.shape[1])
    if len(shown) > 2:
        raise ValueError(f"A plot shows one or two components, not {len(shown)}.")
    prob = as_probability("prob", prob)
    labels, texts = read_labels(color, len(mean)), read_labels(names, len(mean), "names")

    ax = axes_or_new(ax)
    colors = paint(ax, labels, len(mean), color)
    centres = mean[:, shown] if len(shown) == 2 else np.column_stack([np.arange(len(mean)), mean[:, shown]])
    if isinstance(points, Embedding):
        if len(shown) == 2:
            _draw_regions(ax, points, shown, prob, colors)
        else:
            low, high = np.array(points.interval(prob))[:, :, shown[0]]
            ax.vlines(centres[:, 0], low, high, colors=colors * [1, 1, 1, 0.5], linewidths=0.8)
        ax.set_title(f"{100 * prob:g}% regions ({literal(points.kind)})")
    ax.scatter(centres[:, 0], centres[:, 1], s=14, c=colors, edgecolors="white", linewidths=0.3, zorder=3)
    for text, centre in zip(texts or [], centres, strict=False):
        if text is not None:
            ax.annotate(literal(text), centre, (3, 3), textcoords="offset points", fontsize="x-small")
    ax.set_xlabel(f"component {shown[0]}" if len(shown) == 2 else "row")
    ax.set_ylabel(f"component {shown[-1]}")
    return ax


def _draw_regions(ax: "Axes", points: Embedding, pair: list[int], prob: float, colors: np.ndarray) -> None:
    """Proportions are drawn with the other topics as one, within the triangle that they cannot leave."""
    from matplotlib.patches import Polygon

    centres, cov = np.asarray(points.mean)[:, pair], np.asarray(points.cov, np.float64)[:, pair][:, :, pair]
    if not isinstance(points, Proportions):
        _draw_ellipses(ax, centres, squared_radius(prob, 2) * cov, colors)
        return
    groups = np.eye(points.mean.shape[1])[:, pair]
    groups = np.column_stack([groups, 1 - groups.max(axis=1)]) if len(groups) > 2 else groups
    sizes = np.asarray(points._merged(groups)._squared_radius(prob))
    triangle = ax.add_patch(Polygon([(0, 0), (1, 0), (0, 1)], fill=False, edgecolor="0.7", linewidth=0.8))
    _draw_ellipses(ax, centres, sizes[:, None, None] * cov, colors).set_clip_path(triangle)
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))


def _draw_ellipses(ax: "Axes", centres: np.ndarray, shapes: np.ndarray, colors: np.ndarray) -> Any:
    from matplotlib.collections import EllipseCollection

    a, b, c = shapes[:, 0, 0], shapes[:, 0, 1], shapes[:, 1, 1]
    middle, half_gap = (a + c) / 2, np.hypot((a - c) / 2, b)
    widths, heights = 2 * np.sqrt(middle + half_gap), 2 * np.sqrt(np.maximum(middle - half_gap, 0))
    reach = np.sqrt(np.column_stack([a, c]))
    corners = np.vstack([centres - reach, centres + reach])
    # The deeper the ellipses pile up, the fainter each is, so that the points stay visible.
    depth = max(1.0, np.sum(widths * heights) / (np.ptp(corners, axis=0).prod() or 1))
    ellipses = EllipseCollection(
        widths,
        heights,
        np.degrees(np.arctan2(2 * b, a - c) / 2),
        units="xy",
        offsets=centres,
        offset_transform=ax.transData,
        facecolors=colors * [1, 1, 1, 0.15 / depth**1.5],
        edgecolors=colors * [1, 1, 1, 0.8 / depth**0.5],
        linewidths=0.6,
    )
    ax.add_collection(ellipses, autolim=False)
    ax.update_datalim(corners)
    return ellipses
