"""One HTML page with an interactive ordination, tests and the diagnosis. It loads nothing."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, Unpack

from plotly.offline import get_plotlyjs

import gpu_pe
from gpu_pe.analysis.dbrda import Dbrda
from gpu_pe.analysis.diagnosis.compute import (
    SAMPLE_SIZE,
    build_diagnosis_job,
    compute_diagnosis,
    sample_indices,
)
from gpu_pe.analysis.diagnosis.result import (
    LOSS_HEADER,
    describe_scope,
    format_count,
    format_loss_rows,
    format_number,
    format_percent,
    list_findings,
)
from gpu_pe.analysis.groups import GroupTest
from gpu_pe.analysis.models import ModelTest
from gpu_pe.arrays import to_host
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.geometry.embedding import Embedding
from gpu_pe.geometry.labels import align_labels
from gpu_pe.geometry.projection import Projection
from gpu_pe.geometry.signature import MAX_EXACT_OBJECTS
from gpu_pe.metrics import Metric
from gpu_pe.report.colors import as_color_labels, get_series_name
from gpu_pe.report.explorer import build_explorer_data
from gpu_pe.report.markup import render_definitions, render_figure, render_section, render_table
from gpu_pe.report.ordination import Ordination, as_ordination, check_projection
from gpu_pe.report.plots import SHEPARD_OBJECTS, as_embedding_input, draw_shepard, plot_spectrum
from gpu_pe.report.statistics import render_test
from gpu_pe.sources.input import Input, SourceOptions, as_input

_MAX_TABLE_ROWS, _MIN_SAMPLE_SIZE = 20, 50
_MAX_PARAMETER_LENGTH = 80
_METRIC_TRANSFORMS = {
    "aitchison": "centred log-ratio",
    "hellinger": "square root of relative abundance",
}


def render_report(
    embedding: Embedding | Dbrda,
    distances: Any = None,
    *,
    title: str = "Embedding",
    color: Any = None,
    color_name: str | None = None,
    metadata: Any = None,
    tests: Sequence[GroupTest | ModelTest] = (),
    groups: Any = None,
    projected: Projection | None = None,
    projected_metadata: Any = None,
    method: Mapping[str, Any] | None = None,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> str:
    """The text of the page. Write it as UTF-8.

    The plot shows up to 100,000 objects. The diagnosis is of all objects of a stored matrix up to
    4,096. Above that, under a metric, or with landmarks, it is of 400 to 2,048 random ones.

    Parameters
    ----------
    embedding, color, color_name, projected
        As for ``plot_embedding``.
    distances, **options
        As for ``plot_shepard``. Without them, and for a dbRDA, the page has no diagnosis.
    metadata, projected_metadata : data frame, or dict of columns
        Shown on hover, and offered as colours. ``color_name`` alone selects one of the columns.
    tests
        Results of ``permanova`` and ``permdisp``.
    groups
        The labels that they tested, for the box plot of dispersions, and the default of ``color``.
    method : mapping
        Further entries for the page's statement of the method, such as ``{"Input": "otu.tsv"}``.
    """
    ordination = as_ordination(embedding)
    columns = _align_columns(metadata, ordination, "metadata")
    color = groups if color is None and color_name not in columns else color
    if color is not None:
        color_name = color_name or get_series_name(color) or "color"
        columns[color_name] = as_color_labels(color, ordination.ids, len(ordination.coordinates))
    if projected is not None:
        check_projection(projected, embedding)
        columns = _append_projected(columns, ordination, projected, projected_metadata)
    explorer = build_explorer_data(ordination, projected, columns, color_name, seed)

    sections = [render_test(test, groups) for test in tests]
    if isinstance(embedding, Dbrda):
        embedded = None if distances is None else as_input(distances, **options)
        summary, sections = _describe_dbrda(embedding), [render_test(embedding, None), *sections]
    else:
        embedded = None if distances is None else as_embedding_input(embedding, distances, options)
        summary = _describe_embedding(embedding, projected)
        sections += _render_embedding(embedding, embedded, seed)
    entries, method = _describe_method(embedding, embedded, seed), dict(method or {})
    if "Transform" in method and entries.get("Transform", "none") != "none":
        method["Transform"] = f"{method['Transform']}, then {entries['Transform']}"

    resources = files("gpu_pe.report")
    return Template(resources.joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(title),
        summary=escape(summary),
        caption=escape(_format_caption(ordination)),
        note=escape(explorer.pop("note")),
        sections="\n".join(sections),
        method=render_definitions({key: str(value) for key, value in (entries | method).items()}),
        # Inside a script element, a "<" of a user's text could end the element.
        data=json.dumps(explorer, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        plotly=get_plotlyjs(),
        script=resources.joinpath("explorer.js").read_text("utf-8"),
    )


def _align_columns(
    table: Any, objects: Ordination | Projection, parameter: str
) -> dict[str, list[str]]:
    n = len(objects.coordinates)
    if hasattr(table, "iloc"):  # one join for all of a frame's columns
        import pandas as pd

        rows = align_labels(pd.Series(range(len(table)), table.index), n, objects.ids, parameter)
        table = {name: values.tolist() for name, values in table.iloc[rows].items()}
    return {
        str(name): as_color_labels(values, objects.ids, n, f"{parameter}[{name!r}]")
        for name, values in ({} if table is None else table).items()
    }


def _append_projected(
    columns: dict[str, list[str]], ordination: Ordination, projected: Projection, table: Any
) -> dict[str, list[str]]:
    """Columns for both sets of objects. A cell is empty where a set lacks the column."""
    new_columns = _align_columns(table, projected, "projected_metadata")
    new_columns.setdefault("Residual", [f"{x:.4g}" for x in to_host(projected.residual).tolist()])
    empty, new_empty = [""] * len(ordination.coordinates), [""] * len(projected.coordinates)
    return {
        name: columns.get(name, empty) + new_columns.get(name, new_empty)
        for name in columns | new_columns
    }


def _render_embedding(embedding: Embedding, input_matrix: Input | None, seed: int) -> list[str]:
    """The sections on the axes and, with ``input_matrix``, the diagnosis."""
    spectrum = render_figure(partial(plot_spectrum, embedding), "The eigenvalues of the axes kept.")
    text = "The trace Σλ is the sum of all eigenvalues, kept or not, with their signs."
    axes = render_section("Axes kept", text, spectrum, _render_axes_table(embedding))
    if input_matrix is None:
        return [axes]
    if input_matrix.n != len(embedding.coordinates) or input_matrix.ids != embedding.ids:
        raise InputError("the distances must be those that were embedded, in the same order")
    count = _choose_sample_size(input_matrix, embedding)
    indices = sample_indices(input_matrix.n, count, seed)
    job = build_diagnosis_job(input_matrix, True, count)
    diagnosis, sample = compute_diagnosis(input_matrix, indices, job)
    findings = "\n".join(
        f"<dt>{question}</dt><dd><strong>{escape(answer)}</strong>{escape(reason)}</dd>"
        for question, answer, reason in list_findings(diagnosis)
    )
    shepard = partial(draw_shepard, embedding, sample, indices, seed)
    text = f"Every eigenvalue of the {diagnosis.examined:,} objects beyond the tolerance."
    scope = describe_scope(diagnosis)
    caption = "Shepard diagram: a point for each pair. On the line, its distance is kept exactly."
    if embedding.correction:
        scope += " This describes the input distances, before the correction."
        caption += " A correction moves pairs off the line."
    if diagnosis.examined < diagnosis.n:
        scope += " The command gpu-pe diagnose examines all objects."
    children = (
        f"<dl>{findings}</dl>",
        render_figure(partial(plot_spectrum, diagnosis), text),
        render_figure(shepard, caption),
        render_table(LOSS_HEADER, format_loss_rows(diagnosis)),
    )
    return [axes, render_section("Diagnosis", scope, *children)]


def _describe_method(
    result: Embedding | Dbrda, input_matrix: Input | None, seed: int
) -> dict[str, Any]:
    metric, is_squared, is_similarity = None, False, False
    if isinstance(result, Embedding):
        reference = result.projector.reference
        metric, is_squared = reference.metric, reference.squared
        is_similarity = reference.self_similarities is not None
    elif input_matrix is not None:
        metric, is_squared = input_matrix.metric, input_matrix.input_metadata.squared
        is_similarity = input_matrix.similarities
    kind = "similarities" if is_similarity else "squared distances" if is_squared else "distances"
    parameters = dict(metric.params) if isinstance(metric, Metric) else {}
    transform = "relative abundance" if parameters.pop("relative_abundance", False) else None
    name = str(getattr(metric, "name", metric) or f"precomputed {kind}")
    entries = {
        "Input": format_count(len(result.coordinates), "object"),
        "Metric": name,
        "Parameters": ", ".join(_format_parameter(*item) for item in parameters.items()) or "none",
        "Transform": transform or _METRIC_TRANSFORMS.get(name, "none"),
    }
    if isinstance(result, Dbrda) and input_matrix is None:
        entries = {"Input": entries["Input"]}
    return entries | {
        "Seed": seed,
        "Backend": result.backend,
        "Version": f"gpu-pe {gpu_pe.__version__}",
    }


def _format_parameter(name: str, value: Any) -> str:
    text = f"{name} = {value}"
    return text if len(text) <= _MAX_PARAMETER_LENGTH else f"{name} as given"


def _describe_dbrda(result: Dbrda) -> str:
    n, k = result.coordinates.shape
    axes = format_count(k, "constrained axis", "constrained axes")
    return f"Distance-based redundancy analysis of {format_count(n, 'object')}, with {axes}."


def _format_caption(ordination: Ordination) -> str:
    text = "Hover over a point for its ID, click it for all of its metadata, and drag to zoom."
    if ordination.biplot:
        text += " An arrow shows a variable's correlation with each axis of the fitted scores."
    if any(ordination.is_negative):
        text += (
            " A negative axis is red: a gap along it makes two objects closer, not farther apart."
        )
    return text


def _choose_sample_size(input_matrix: Input, embedding: Embedding) -> int:
    """The number of objects whose diagnosis costs no more than the embedding did, and fits."""
    n = input_matrix.n
    if embedding.landmarks:
        count = min(math.isqrt(n * len(embedding.landmarks.indices)), SAMPLE_SIZE)
    elif input_matrix.metric is not None:
        count = min(n // 4, SAMPLE_SIZE)
    else:
        count = n if n <= MAX_EXACT_OBJECTS else SAMPLE_SIZE
    count = max(count, SHEPARD_OBJECTS)
    while count > _MIN_SAMPLE_SIZE:  # the report must not make a finished embedding fail
        try:
            input_matrix.plan(build_diagnosis_job(input_matrix, True, count))
            break
        except TooLargeError:
            count //= 2
    return count


def _describe_embedding(embedding: Embedding, projected: Projection | None) -> str:
    (n, k), negative = embedding.coordinates.shape, int((embedding.signs < 0).sum())
    text = f"{format_count(n, 'object')} on {format_count(k, 'axis', 'axes')}"
    if k:
        text += f" ({k - negative:,} positive, {negative:,} negative)"
    if landmarks := embedding.landmarks:
        text += (
            f", projected from their distances to {len(landmarks.indices):,} landmarks. The "
            f"squared distances of {format_count(landmarks.pairs, 'sampled pair')} are off by "
            f"{format_percent(landmarks.error)}, and the fractions of the axes are estimates."
        )
    else:
        error = format_percent(embedding.relative_error)
        text += f". The relative error of their inner products is {error}."
    if correction := embedding.correction:
        constant = f", with the constant {correction.constant:.6g}" if correction.constant else ""
        text += f" The {correction.name.capitalize()} correction was applied{constant}."
    if projected is None:
        return text
    return f"{format_count(len(projected.coordinates), 'new object')} over a reference of {text}"


def _render_axes_table(embedding: Embedding) -> str:
    proportions = embedding.proportions
    arrays = embedding.eigenvalues, proportions.values, embedding.explained
    columns = (to_host(array)[:_MAX_TABLE_ROWS] for array in arrays)
    rows = [
        (name, format_number(value), *map(format_percent, fractions))
        for name, value, *fractions in zip(embedding.axis_names, *columns, strict=False)
    ]
    if omitted_count := len(embedding.eigenvalues) - len(rows):
        rows.append((f"and {omitted_count:,} more", "", "", ""))
    return render_table(("Axis", "Eigenvalue λ", f"Of {proportions.denominator}", "λ² / Σλ²"), rows)
