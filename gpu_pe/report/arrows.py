"""The direction in which a numeric variable increases on a plot's axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_pe.errors import InputError
from gpu_pe.geometry.labels import align_labels, get_label_keys
from gpu_pe.ids import find_label_order

type Arrows = dict[str, np.ndarray]


def fit_covariate_arrows(points: np.ndarray, covariates: Any, ids: Sequence[str] | None) -> Arrows:
    """As vegan's ``envfit``: along the regression gradient, and of length sqrt(R²)."""
    names, values = standardize_columns(covariates, len(points), ids, "covariates")
    if constant := [name for name, column in zip(names, values.T, strict=True) if not column.any()]:
        raise InputError(f"covariates has the constant column {constant[0]!r}")
    centered = points - points.mean(0)
    gradients = np.linalg.lstsq(centered, values)[0]
    lengths = np.linalg.norm(centered @ gradients, axis=0)
    return dict(zip(names, (_normalize_columns(gradients) * lengths).T, strict=True))


def fit_feature_arrows(
    points: np.ndarray, features: Any, ids: Sequence[str] | None, max_count: int
) -> Arrows:
    """The correlations with each axis, of the ``max_count`` features with the longest arrows."""
    names, values = standardize_columns(features, len(points), ids, "features")
    correlations = values.T @ _normalize_columns(points - points.mean(0))
    lengths = np.linalg.norm(correlations, axis=1)
    indices = np.argsort(-lengths, kind="stable")[:max_count]
    return {names[index]: correlations[index] for index in indices if lengths[index]}


def standardize_columns(
    table: Any, n: int, ids: Sequence[str] | None, parameter: str
) -> tuple[list[str], np.ndarray]:
    """The columns' names, and their values in the objects' order, centred and of norm 1 or 0."""
    import pandas as pd

    if isinstance(table, dict):
        columns = {k: align_labels(x, n, ids, f"{parameter}[{k!r}]") for k, x in table.items()}
        frame = pd.DataFrame(columns)
    else:
        order = find_label_order(get_label_keys(table), ids, n, parameter)
        frame = pd.DataFrame(table) if order is None else pd.DataFrame(table).iloc[order]
    if len(frame) != n:
        raise InputError(
            f"{parameter} must have a row for each of {n:,} objects, not {len(frame):,}"
        )
    cells = frame.to_numpy()
    values = np.asarray(pd.to_numeric(cells.ravel(), errors="coerce"), float).reshape(cells.shape)
    if len(invalid := np.argwhere(~np.isfinite(values))):
        row, column = invalid[0]
        raise InputError(
            f"{parameter} must be finite numbers, but column {frame.columns[column]!r} has "
            f"{str(cells[row, column])!r} for the object {ids[row] if ids else int(row)!r}"
        )
    values = values - values[0]  # a constant column becomes exactly zero
    return list(map(str, frame.columns)), _normalize_columns(values - values.mean(0))


def _normalize_columns(values: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(values, axis=0)
    return values / np.where(norms > 0, norms, 1)
