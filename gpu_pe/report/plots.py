"""The signed spectrum, the objects on two axes, group dispersions and the Shepard diagram.

Each function draws on ``ax``, or else on a new pyplot figure, and returns the axes.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from gpu_pe.analysis.diagnosis import Diagnosis
from gpu_pe.analysis.diagnosis.compute import open_sample, sample_indices
from gpu_pe.analysis.diagnosis.result import format_count
from gpu_pe.arrays import to_host
from gpu_pe.errors import InputError
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.geometry.projection import Projection
from gpu_pe.ids import match_ids
from gpu_pe.metrics import Metric, Objects, resolve_metric
from gpu_pe.report.arrows import fit_covariate_arrows, fit_feature_arrows
from gpu_pe.report.colors import (
    GREY,
    NEGATIVE,
    PALE,
    POSITIVE,
    Group,
    as_color_labels,
    as_groups,
    as_shapes,
    get_series_name,
)
from gpu_pe.report.ordination import Ordination, as_ordination, check_projection
from gpu_pe.report.scatter import (
    PROJECTED_MARKER,
    draw_arrows,
    draw_ellipse,
    draw_hull,
    draw_legend,
    draw_names,
    draw_points,
    get_point_style,
    shorten_label,
)
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, Job, SourceOptions

if TYPE_CHECKING:
    from gpu_pe.analysis.dbrda import Dbrda
    from gpu_pe.analysis.permdisp import Permdisp

_INK, _FEATURE_COLOR = "#222222", "#7c2d12"
SHEPARD_OBJECTS = 400  # 79,800 pairs; more would only overplot
_MAX_BARS, _MAX_NAMES = 64, 30


def plot_spectrum(result: "Embedding | Dbrda | Diagnosis", *, ax: Axes | None = None) -> Axes:
    """The eigenvalues with their signs: an embedding's axes, or all that a diagnosis found."""
    ax, values = _prepare_axes(ax), to_host(result.eigenvalues)
    ranks, use_bars = np.arange(1, len(values) + 1), len(values) <= _MAX_BARS
    for sign, sign_name, color in (1, "positive", POSITIVE), (-1, "negative", NEGATIVE):
        if not (has_sign := values * sign > 0).any():
            continue
        label = f"{has_sign.sum():,} {sign_name}"
        if use_bars:
            ax.bar(ranks[has_sign], values[has_sign], color=color, label=label)
        else:
            edges = np.append(ranks, len(values) + 1) - 0.5
            ax.stairs(values * has_sign, edges, fill=True, color=color, label=label, linewidth=0)
    if use_bars:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        ax.set_xlim(0.3, max(len(values), 1) + 0.7)
    else:
        ax.set(xscale="log", xlim=(0.5, len(values) + 0.5))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.axhline(0, color=GREY, linewidth=0.6, zorder=0)
    ax.set(xlabel="Axis", ylabel="Eigenvalue")
    if len(values):
        ax.legend(frameon=False, loc="best" if use_bars else "upper right")
    return ax


def plot_embedding(
    embedding: "Embedding | Dbrda",
    *,
    axes: Sequence[int] | None = None,
    color: Any = None,
    color_name: str | None = None,
    names: bool | None = None,
    shape: Any = None,
    ellipses: bool = False,
    hulls: bool = False,
    projected: Projection | None = None,
    covariates: Any = None,
    features: Any = None,
    max_features: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """The objects on two axes, to one scale. A negative axis is dashed, red and named as such.

    Parameters
    ----------
    embedding : Embedding, or the result of ``fit_dbrda``
        The latter is drawn with its biplot arrows.
    axes : one or two ints
        Counted from 1, as in ``axis_names``. By default the first two.
    color : sequence, mapping or pandas Series
        A value for each object. A mapping or a Series is joined by ID. More than ten different
        numbers get a colour scale, and anything else a legend.
    color_name : str, optional
        The legend's title. By default the name of the Series.
    names : bool, optional
        Whether to write each ID by its point. By default, for up to 30 objects, where it fits.
    shape : sequence, mapping or pandas Series
        Up to 8 groups, each with its own marker.
    ellipses, hulls : bool
        Whether each group of ``color`` gets its 95% normal ellipse, or its convex hull.
    projected : Projection
        New objects, drawn as open diamonds.
    covariates, features : data frame, or dict of columns
        Numbers for each object, joined by ID. A covariate's arrow is that of vegan's ``envfit``.
        A feature's arrow is its correlation with each axis.
    max_features : int
        How many of the longest feature arrows to draw.
    """
    ordination = as_ordination(embedding)
    n, ids, indices = len(ordination.coordinates), ordination.ids, ordination.resolve_axes(axes)
    labels = None if color is None else as_color_labels(color, ids, n)
    color_name = get_series_name(color) if color_name is None else color_name
    shapes = [] if shape is None else as_shapes(as_color_labels(shape, ids, n, "shape"))
    points = _select_axes(ordination.coordinates, indices)
    arrows = {name: _select_axes(x[None], indices)[0] for name, x in ordination.biplot.items()}
    if covariates is not None:
        arrows |= fit_covariate_arrows(points, covariates, ids)

    ax = _prepare_axes(ax)
    _label_axes(ax, ordination, indices)
    groups = draw_points(ax, points, labels, color_name, shapes)
    if (ellipses or hulls) and not groups:
        raise InputError(
            "ellipses and hulls need groups in color; it has measurements or is absent"
        )
    for draw_outline in [draw_ellipse] * bool(ellipses) + [draw_hull] * bool(hulls):
        for group in groups:
            if group.color != PALE:
                draw_outline(ax, points[group.members], group.color)
    entries = groups + shapes
    if groups and (shape_name := get_series_name(shape)):  # a heading, which has no marker
        entries.insert(len(groups), Group(shape_name, np.zeros(n, bool), _INK, ""))
    if projected is not None:
        check_projection(projected, embedding)
        new_points = _select_axes(projected.coordinates, indices)
        style: dict[str, Any] = {"facecolors": "none", "edgecolors": _INK, "linewidths": 0.9}
        style = get_point_style(len(new_points)) | style
        ax.scatter(*new_points.T, marker=PROJECTED_MARKER, **style)
        entries.append(Group("New objects", np.zeros(n, bool), _INK, PROJECTED_MARKER))
    if entries:
        has_colorbar = labels is not None and not groups
        draw_legend(ax, entries, color_name if groups else get_series_name(shape), has_colorbar)
    draw_arrows(ax, points, arrows, _INK)
    if features is not None:
        arrows = fit_feature_arrows(points, features, ids, max_features)
        draw_arrows(ax, points, arrows, _FEATURE_COLOR)
    if (ids is not None and n <= _MAX_NAMES) if names is None else names:
        draw_names(ax, points, ids or [str(row) for row in range(n)], keep_overlapping=bool(names))
    ax.autoscale_view()
    if len(indices) == 2:
        ax.set_aspect("equal", adjustable="datalim")
    return ax


def _select_axes(coordinates: Any, indices: list[int]) -> np.ndarray:
    """An (n, 2) host array, with zeros for an absent axis."""
    points = np.zeros((len(coordinates), 2))
    points[:, : len(indices)] = to_host(coordinates[:, indices])
    return points


def _label_axes(ax: Axes, ordination: Ordination, indices: list[int]) -> None:
    for axis, spine, index in zip((ax.xaxis, ax.yaxis), ("bottom", "left"), indices, strict=False):
        axis.set_label_text(ordination.axis_labels[index], usetex=False)
        if ordination.is_negative[index]:
            axis.label.set_color(NEGATIVE)
            ax.spines[spine].set(color=NEGATIVE, linestyle=(0, (4, 3)), linewidth=1.4)
    for unused in (ax.xaxis, ax.yaxis)[len(indices) :]:
        unused.set_ticks([])


def plot_dispersions(result: "Permdisp", groups: Any, *, ax: Axes | None = None) -> Axes:
    """A box plot of the objects' distances to their centres. ``groups`` is as for ``permdisp``."""
    distances = np.sqrt(np.maximum(to_host(result.squared_distances), 0))
    labels = as_color_labels(groups, result.ids, len(distances), "groups")
    if Counter(labels) != dict(zip(map(str, result.groups), result.sizes, strict=True)):
        raise InputError("groups must be the labels that permdisp tested")
    ax, boxes = _prepare_axes(ax), as_groups(labels)
    artists = ax.boxplot(
        [distances[group.members] for group in boxes],
        orientation="horizontal",
        widths=0.6,
        patch_artist=True,
        medianprops={"color": _INK},
        flierprops={"markersize": 3, "markeredgecolor": GREY},
    )
    for box, group in zip(artists["boxes"], boxes, strict=True):
        box.set_facecolor((group.color, 0.6))
    names = [shorten_label(group.name) for group in boxes]
    ax.set_yticks(range(1, len(boxes) + 1), names, parse_math=False, usetex=False)
    ax.set(xlabel=f"Distance to the group's {result.center}", ylim=(len(boxes) + 0.5, 0.5))
    return ax


def plot_shepard(
    embedding: Embedding,
    distances: Any,
    *,
    seed: int = 0,
    ax: Axes | None = None,
    **options: Unpack[SourceOptions],
) -> Axes:
    """Each pair's distance in the embedding against the input distance.

    A pair whose squared interval is negative has no distance. It is drawn below zero, at minus the
    root of the magnitude. Of more than 400 objects, only 400 random ones are read.

    Parameters
    ----------
    distances, **options
        As passed to ``embed``; the metric and the kind of values default to its own. Objects that
        have IDs are matched by them.
    """
    input_matrix, n = as_embedding_input(embedding, distances, options), len(embedding.coordinates)
    rows = indices = sample_indices(input_matrix.n, SHEPARD_OBJECTS, seed)
    if input_matrix.ids and embedding.ids:
        sample_ids = [input_matrix.ids[index] for index in indices]
        rows = match_ids(embedding.ids, sample_ids, source_name="the embedding")
    elif input_matrix.n != n:
        raise InputError(
            f"the embedding has {n:,} objects, but the distances have {input_matrix.n:,}"
        )
    sample = open_sample(input_matrix, indices, Job("a Shepard diagram"))
    return draw_shepard(embedding, sample, rows, seed, ax)


def as_embedding_input(embedding: Embedding, data: Any, options: SourceOptions) -> Input:
    """The input of an embedding, read as it was then unless the options say otherwise."""
    if isinstance(data, Input):
        return data
    reference, n = embedding.projector.reference, len(embedding.coordinates)
    metric, options = options.get("metric"), options.copy()
    if isinstance(reference.metric, Metric):
        is_matrix = getattr(data, "shape", ()) == (n, n) and not isinstance(data, Objects)
        name = metric and metric != "precomputed" and resolve_metric(metric).name
        if name == reference.metric.name or (metric is None and not is_matrix):
            options["metric"] = reference.metric  # with its parameters
    elif reference.metric is None and not options.keys() & {"metric", "squared", "similarities"}:
        options["similarities"] = is_similarity = reference.self_similarities is not None
        options["squared"] = reference.squared and not is_similarity
    return Input(data, **options)


def draw_shepard(
    embedding: Embedding, sample: Distances, rows: np.ndarray, seed: int, ax: Axes | None
) -> Axes:
    """From the distances among the embedding's objects at ``rows``."""
    indices = sample_indices(sample.n, SHEPARD_OBJECTS, seed)
    pairs = np.triu_indices(len(indices), 1)
    stored = sample.source.read_to_host(indices, indices)[pairs]
    original = np.sqrt(sample.scaling.compute_squares(stored).clip(0) * sample.unit)
    points = to_host(embedding.coordinates[rows[indices]]).astype(np.float64)
    signs = to_host(embedding.signs)
    intervals = np.concatenate([(points[i + 1 :] - x) ** 2 @ signs for i, x in enumerate(points)])
    embedded = np.sign(intervals) * np.sqrt(abs(intervals))

    ax = _prepare_axes(ax)
    # Between duplicates, an interval is rounding of either sign.
    is_negative = embedded < -1e-3 * original.max(initial=0)
    style = get_point_style(len(original))
    ax.scatter(original[~is_negative], embedded[~is_negative], color=POSITIVE, **style)
    if negative_count := int(is_negative.sum()):
        style = get_point_style(negative_count)
        ax.scatter(original[is_negative], embedded[is_negative], color=NEGATIVE, **style)
        label = f"{format_count(negative_count, 'pair')} with a negative squared interval"
        handles = ax.plot([], [], "o", color=NEGATIVE, label=label)
        ax.legend(
            handles=handles, frameon=False, fontsize="small", loc="upper left", handletextpad=0.1
        )
        ax.axhline(0, color=GREY, linewidth=0.6, zorder=0)
    limits = [0, max(original.max(initial=0), embedded.max(initial=0))]
    ax.plot(limits, limits, color=_INK, linewidth=0.8)
    n, axes = len(embedding.coordinates), format_count(len(signs), "axis", "axes")
    scope = f", among {len(indices):,} of {n:,} objects" * (len(indices) < n)
    ax.set(xlabel=f"Input distance{scope}", ylabel=f"Distance on {axes}")
    return ax


def _prepare_axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax
