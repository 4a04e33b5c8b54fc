"""A map of rows, with a region around each."""

import contextlib
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from probdr._core.pytree import Struct
from probdr._data.tables import read_floats
from probdr._models.embedding import Embedding, squared_radius
from probdr.plot._canvas import axes_or_new, literal, read_components

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_GROUPS = 20
_GREY = (0.5, 0.5, 0.5, 1.0)


def embedding(
    points: Any,
    *,
    color: Any = None,
    prob: float = 0.9,
    components: Sequence[int] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw each row as a point within its ellipse. One component alone is drawn against the row number.

    Args:
        points: An `Embedding`, or plain (n, k) coordinates.
        color: A value for each row. Labels get a legend, and numbers that are not a few integers a colour bar.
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
    radius = squared_radius(prob, len(shown)) ** 0.5
    labels = _read_labels(color, len(mean))

    ax = axes_or_new(ax)
    colors = _colors(ax, labels, len(mean), getattr(getattr(color, "dtype", None), "categories", None))
    centres = mean[:, shown] if len(shown) == 2 else np.column_stack([np.arange(len(mean)), mean[:, shown]])
    if isinstance(points, Embedding):
        cov = np.asarray(points.cov, np.float64)[:, shown][:, :, shown]
        (_draw_ellipses if len(shown) == 2 else _draw_bars)(ax, centres, radius**2 * cov, colors)
        ax.set_title(f"{100 * prob:g}% regions ({literal(points.kind)})")
    ax.scatter(centres[:, 0], centres[:, 1], s=14, c=colors, edgecolors="white", linewidths=0.3, zorder=3)
    ax.set_xlabel(f"component {shown[0]}" if len(shown) == 2 else "row")
    ax.set_ylabel(f"component {shown[-1]}")
    return ax


def _draw_ellipses(ax: "Axes", centres: np.ndarray, shapes: np.ndarray, colors: np.ndarray) -> None:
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


def _draw_bars(ax: "Axes", centres: np.ndarray, shapes: np.ndarray, colors: np.ndarray) -> None:
    (rows, means), reach = centres.T, np.sqrt(shapes[:, 0, 0])
    ax.vlines(rows, means - reach, means + reach, colors=colors * [1, 1, 1, 0.5], linewidths=0.8)


def _read_labels(color: Any, n: int) -> list[Any] | None:
    """A plain value for each row, and `None` where it is missing."""
    if color is None:
        return None
    values = np.ma.asarray(color if np.ma.isMaskedArray(color) else np.asarray(color, dtype=object))
    if values.shape != (n,):
        raise ValueError(f"color must have one value for each row, shape ({n},), not {values.shape}.")
    return [None if type(value).__name__ == "NAType" or value != value else value for value in values.tolist()]


def _colors(ax: "Axes", labels: list[Any] | None, n: int, order: Any) -> np.ndarray:
    """(n, 4) colours, with their key drawn beside `ax`. A categorical gives its own `order`."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.lines import Line2D

    if labels is None:
        return np.tile(colormaps["tab10"](0), (n, 1))
    groups = [label for label in dict.fromkeys(labels) if label is not None]
    numeric = all(isinstance(label, numbers.Real) for label in groups)
    if numeric and (len(groups) > _MAX_GROUPS or any(label % 1 for label in groups)):
        values = np.array(labels, dtype=float)
        scale = ScalarMappable(cmap=colormaps["viridis"].with_extremes(bad=_GREY))
        scale.set_clim(np.nanmin(values), np.nanmax(values))
        ax.figure.colorbar(scale, ax=ax)
        return scale.to_rgba(values)

    with contextlib.suppress(TypeError):
        groups = sorted(groups, key=None if order is None else list(order).index)
    palette = colormaps["tab10" if len(groups) <= 10 else "tab20"]
    key = {label: palette(j % palette.N) for j, label in enumerate(groups)}
    if None in labels:
        key[None] = _GREY
    if len(groups) <= _MAX_GROUPS:
        markers = [Line2D([], [], marker="o", linestyle="", color=shade) for shade in key.values()]
        legend = ax.legend(markers, ["missing"] * len(key), fontsize="small")
        # Set afterwards, as some versions of Matplotlib drop a label that starts with an underscore.
        for text, label in zip(legend.get_texts(), groups, strict=False):
            text.set_text(literal(label))
    return np.array([key[label] for label in labels])
