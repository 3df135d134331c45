"""Draws objects as points, with their legend, names, outlines and arrows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Ellipse, Polygon
from matplotlib.text import Text

from gpu_pe.errors import InputError
from gpu_pe.report.arrows import Arrows
from gpu_pe.report.colors import PALE, POSITIVE, Group, as_groups, as_numbers

PROJECTED_MARKER = "D"
_MAX_VECTOR_POINTS = 2000  # more would make a vector file large and slow
_MAX_LABEL_LENGTH = 32
_ELLIPSE_RADIUS = math.sqrt(-2 * math.log(0.05))  # chi's 95% quantile at 2 degrees of freedom


def draw_points(
    ax: Axes, points: np.ndarray, labels: list[str] | None, name: str | None, shapes: list[Group]
) -> list[Group]:
    """Draw (n, 2) ``points`` in random order, so that no group hides another.

    ``shapes`` are the groups that choose the markers, if any. Returns the groups of colours.
    """
    n, style = len(points), get_point_style(len(points))
    order, markers, groups = np.random.default_rng(0).permutation(n), np.full(n, "o"), []
    colors, is_pale = np.tile(to_rgba(POSITIVE), (n, 1)), np.zeros(n, bool)
    numbers = None if labels is None else as_numbers(labels)
    if labels is None:
        order = np.arange(n)
    elif numbers is None:
        groups = as_groups(labels)
        if shapes and any(group.marker != "o" and group.color != PALE for group in groups):
            raise InputError(
                "shape needs at most 10 groups in color, as more differ by their markers"
            )
        for group in groups:
            colors[group.members], markers[group.members] = to_rgba(group.color), group.marker
            is_pale[group.members] = group.color == PALE
    else:
        is_pale = ~np.isfinite(numbers)
        colors[is_pale] = to_rgba(PALE)
        norm = Normalize(numbers[~is_pale].min(), numbers[~is_pale].max())
        scale = ScalarMappable(norm, "viridis")
        bar = ax.figure.colorbar(scale, ax=ax, shrink=0.8, aspect=28)
        set_literal_text(bar.ax.yaxis.label, name or "")
    for group in shapes:
        markers[group.members] = group.marker
    for is_background in True, False:
        layer = order[is_pale[order] == is_background]
        for marker in dict.fromkeys(markers[layer].tolist()):
            indices = layer[markers[layer] == marker]
            coloring: dict[str, Any] = {"c": colors[indices] if groups else colors[indices[:1]]}
            if numbers is not None and not is_background:
                coloring = {"c": numbers[indices], "norm": scale.norm, "cmap": scale.cmap}
            x, y = points[indices].T
            ax.scatter(x, y, marker=marker, **coloring, **style)
    return groups


def draw_legend(ax: Axes, entries: list[Group], title: str | None, is_above: bool) -> None:
    """At the right of the plot, or above it."""
    handles = [Line2D([], [], color=g.color, marker=g.marker, linestyle="") for g in entries]
    for handle in handles:
        handle.set_fillstyle("none" if handle.get_marker() == PROJECTED_MARKER else "full")
    legend = ax.legend(
        handles,
        ["group"] * len(entries),  # Matplotlib hides a label that starts with an underscore
        loc="lower left" if is_above else "upper left",
        bbox_to_anchor=(0, 1) if is_above else (1, 1),
        ncols=4 if is_above else 1,
        title="group" if title else None,
        alignment="left",
        frameon=False,
        fontsize="small",
        handletextpad=0.1,
        labelspacing=0.35,
    )
    for text, group in zip(legend.get_texts(), entries, strict=True):
        set_literal_text(text, group.name)
    set_literal_text(legend.get_title(), title or "")


def get_point_style(count: int) -> dict[str, Any]:
    """Marker size and opacity decrease with the number of points."""
    return {
        "s": float(np.clip(500 / max(count, 1) ** 0.5, 1.2, 36)),
        "alpha": float(np.clip(4 / max(count, 1) ** 0.2, 0.3, 0.9)),
        "linewidths": 0,
        "rasterized": count > _MAX_VECTOR_POINTS,
    }


def draw_names(ax: Axes, points: np.ndarray, names: Sequence[str], keep_overlapping: bool) -> None:
    """Draw each name on the side of its point that has the smallest overlap.

    Without ``keep_overlapping``, a name that would be illegible is omitted.
    """
    positions = (points - points.min(0)) / (np.ptp(points, axis=0).max() or 1)  # about 0 to 1
    boxes = [(position, np.full(2, 0.012)) for position in positions]  # centres and half sizes
    directions = np.array([[0, 1], [0, -1], [1, 0], [-1, 0], [1, 1], [-1, 1], [1, -1], [-1, -1]])
    for point, position, name in zip(points, positions, names, strict=True):
        half_size = np.array([0.0095 * min(len(name), _MAX_LABEL_LENGTH), 0.018])
        centers = position + directions * (half_size + 0.014)
        overlaps = [(half_size + size - abs(centers - center)).clip(0) for center, size in boxes]
        areas = np.prod(overlaps, axis=2)
        overlap_costs = areas.sum(0) + 3 * areas[: len(points)].sum(0)  # points outweigh names
        overhangs = np.maximum(abs(centers[:, 0] - 0.5) + half_size[0] - 0.6, 0)
        best = int(np.argmin(overlap_costs + overhangs * half_size[1]))
        if not keep_overlapping and overlap_costs[best] > 0.6 * half_size.prod():
            continue
        boxes.append((centers[best], half_size))
        _draw_label(ax, name, point, directions[best], 4, fontsize="x-small")
    ax.margins(0.1)


def draw_ellipse(ax: Axes, points: np.ndarray, color: str) -> None:
    """The region that holds 95% of a normal distribution with the points' mean and covariance."""
    if len(points) < 3:
        return
    variances, directions = np.linalg.eigh(np.cov(points.T))
    width, height = 2 * _ELLIPSE_RADIUS * np.sqrt(np.maximum(variances, 0))
    angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
    ellipse = Ellipse(tuple(points.mean(0)), width, height, angle=angle)
    ax.add_patch(ellipse).set(facecolor=to_rgba(color, 0.08), edgecolor=color, zorder=0.5)


def draw_hull(ax: Axes, points: np.ndarray, color: str) -> None:
    from scipy.spatial import ConvexHull

    if np.linalg.matrix_rank(points - points[0], rtol=1e-9) == 2:
        points = points[ConvexHull(points).vertices]
    ax.add_patch(Polygon(points, facecolor=to_rgba(color, 0.12), edgecolor=color, zorder=0.5))


def draw_arrows(ax: Axes, points: np.ndarray, arrows: Arrows, color: str) -> None:
    """From the points' centroid. An arrow of length 1 reaches as far as the farthest point."""
    origin = points.mean(0)
    radius = np.linalg.norm(points - origin, axis=1).max()
    style = {"arrowstyle": "-|>", "color": color, "linewidth": 1, "shrinkA": 0, "shrinkB": 0}
    for name, (x, y) in arrows.items():
        tip = origin + radius * np.array([x, y])
        ax.annotate("", tuple(tip), tuple(origin), arrowprops=style)
        angle = math.atan2(y, x)
        direction = np.array([math.cos(angle), math.sin(angle)])
        _draw_label(ax, name, tip, direction, 3, color=color, fontsize="small")
        ax.update_datalim([origin + 1.2 * (tip - origin)])


def _draw_label(
    ax: Axes, label: str, point: np.ndarray, direction: np.ndarray, gap: float, **style: Any
) -> None:
    """Beside ``point``, offset by ``gap * direction`` typographic points."""
    x, y = direction.round().astype(int) + 1
    style |= {"ha": ("right", "center", "left")[x], "va": ("top", "center", "bottom")[y]}
    offset = tuple(float(gap) * direction)
    text = ax.annotate("", tuple(point), offset, textcoords="offset points", **style)
    set_literal_text(text, label)


def set_literal_text(text: Text, content: str) -> None:
    """Show a user's text verbatim: never as mathematics or TeX."""
    text.set(text=shorten_label(content), parse_math=False, usetex=False)


def shorten_label(label: str) -> str:
    """One printable line. A long one loses its middle, as names often differ only in their ends."""
    label = "".join(character if character.isprintable() else " " for character in label)
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return f"{label[: _MAX_LABEL_LENGTH // 2]}…{label[1 - _MAX_LABEL_LENGTH // 2 :]}"
