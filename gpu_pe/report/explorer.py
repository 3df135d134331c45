"""The data of the page's interactive plot, which ``explorer.js`` draws with Plotly."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpu_pe.analysis.diagnosis.compute import sample_indices
from gpu_pe.arrays import to_host
from gpu_pe.geometry.projection import Projection
from gpu_pe.report.colors import NEGATIVE, PALE, POSITIVE, as_groups, as_numbers
from gpu_pe.report.ordination import Ordination

MAX_POINTS = 100_000
_MAX_COORDINATES = 10 * MAX_POINTS
_PLOTLY_SYMBOLS = {"o": "circle", "^": "triangle-up", "s": "square"}


def build_explorer_data(
    ordination: Ordination,
    projected: Projection | None,
    columns: Mapping[str, list[str]],
    color_name: str | None,
    seed: int,
) -> dict[str, Any]:
    """``columns`` have a label for each object of ``ordination``, then for each projected one."""
    n, k = ordination.coordinates.shape
    m = 0 if projected is None else len(projected.coordinates)
    new_rows = sample_indices(m, max(MAX_POINTS - n, MAX_POINTS // 2), seed)
    rows = sample_indices(n, MAX_POINTS - len(new_rows), seed)
    indices = np.concatenate([rows, n + new_rows]).tolist()
    axis_count = min(k, _MAX_COORDINATES // len(indices))

    blocks, ids = [], []
    for source, selected in (ordination, rows), (projected, new_rows):
        if source is not None:
            blocks.append(to_host(source.coordinates[:, :axis_count])[selected])
            ids += [source.ids[row] if source.ids else str(row) for row in selected.tolist()]
    coordinates = np.concatenate(blocks)
    scale = float(abs(coordinates).max(initial=0)) or 1.0  # float32 holds the ratios in any unit

    notes = []
    if len(indices) < n + m:
        notes.append(
            f"The plot and the search cover a random sample of {len(indices):,} of the "
            f"{n + m:,} objects."
        )
    if axis_count < k:
        notes.append(f"The plot offers the first {axis_count:,} of {k:,} axes.")
    return {
        "ids": ids,
        "referenceCount": len(rows),
        "scale": scale,
        "axes": [
            {
                "label": ordination.axis_labels[index],
                "isNegative": ordination.is_negative[index],
                "values": base64.b64encode((values / scale).astype("<f4").tobytes()).decode(),
            }
            for index, values in enumerate(coordinates.T)
        ],
        "columns": [
            _encode_column(name, [labels[index] for index in indices])
            for name, labels in columns.items()
        ],
        "colorName": color_name,
        "arrows": [[name, scores.tolist()] for name, scores in ordination.biplot.items()],
        "colors": {"point": POSITIVE, "negative": NEGATIVE, "missing": PALE},
        "note": " ".join(notes),
    }


def _encode_column(name: str, labels: list[str]) -> dict[str, Any]:
    """The distinct labels, each object's index among them, and each label's number or group."""
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(labels))}
    levels, codes = list(code_by_level), [code_by_level[label] for label in labels]
    column: dict[str, Any] = {"name": name, "levels": levels, "codes": codes}
    if (numbers := as_numbers(levels)) is not None:
        return column | {"numbers": np.where(np.isfinite(numbers), numbers, None).tolist()}  # type: ignore[call-overload]
    groups, group_codes = as_groups(labels), np.zeros(len(levels), int)
    group_codes[codes] = np.argmax([group.members for group in groups], axis=0)
    styles = [
        {"name": group.name, "color": group.color, "symbol": _PLOTLY_SYMBOLS[group.marker]}
        for group in groups
    ]
    return column | {"groups": styles, "groupCodes": group_codes.tolist()}
