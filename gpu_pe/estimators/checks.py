"""scikit-learn's conventions for input, with its errors as ``InputError``."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from gpu_pe.arrays import Array, as_array, is_on_device, to_host
from gpu_pe.errors import InputError
from gpu_pe.geometry.labels import as_grouping, as_label_sequence, get_label_keys
from gpu_pe.ids import find_label_order, get_axis_ids
from gpu_pe.metrics.packing import get_annotated_names


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


def check_table(data: np.ndarray, *, ensure_finite: bool = False) -> None:
    """Raise scikit-learn's error for an array that is not a numeric table.

    The engine detects a NaN at no cost, so ``ensure_finite`` is for arrays that will not reach it.
    """
    if ensure_finite or data.ndim != 2 or not data.size or data.dtype.kind not in "iuf":
        with translate_errors():
            check_array(data, allow_nd=True, ensure_all_finite=ensure_finite, input_name="X")


def check_not_centered(estimator: Any, matrix: Array) -> None:
    """A scaler before the estimator makes the diagonal negative, far beyond rounding."""
    row = to_host(matrix[0])
    if float(row[0]) < -0.01 * float(abs(row).max()):
        raise InputError(
            f"Negative values in data passed to {type(estimator).__name__}: D[0, 0] = {row[0]:g}, "
            "but distances are zero on the diagonal; do not centre or standardise them"
        )


def get_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    with translate_errors():
        return int(check_random_state(random_state).randint(2**31 - 1))


def get_row_ids(data: Any) -> tuple[str, ...] | None:
    """The IDs of a frame, a dict, a ``DistanceMatrix``, an annotated table or packed objects."""
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        return get_axis_ids(get_label_keys(data))
    if names := get_annotated_names(data):
        return names[0]
    return ids if isinstance(ids := getattr(data, "ids", None), tuple) else None


def factorize_labels(y: Any, n: int, ids: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each object's index among them. Labels with IDs are joined by ID."""
    if hasattr(y, "iloc") and y.shape[1:] == (1,):
        y = y.iloc[:, 0]
    elif hasattr(y, "to_pylist") or is_on_device(y):  # PyArrow, or a GPU tensor
        y = as_label_sequence(y, "y")
    with translate_errors():
        labels = column_or_1d(list(y.values()) if isinstance(y, Mapping) else y, warn=True)
    # A list is not converted, since NumPy turns a NaN among strings into the class "nan".
    is_flat_list = isinstance(y, list | tuple) and np.ndim(y) == 1
    has_keys = get_label_keys(y) is not None
    grouping = as_grouping(y if is_flat_list or has_keys else labels, n, ids, "y")
    return np.array(grouping.names, labels.dtype), grouping.codes


def encode_labels(
    estimator: Any, y: Any, n: int, ids: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """``factorize_labels``, for training labels: they must be two or more discrete classes."""
    name = type(estimator).__name__
    if y is None:
        raise InputError(f"{name} requires y to be passed, but the target y is None")
    classes, codes = factorize_labels(y, n, ids)
    if not all(isinstance(label, str | Integral) for label in classes):
        with translate_errors(), np.errstate(invalid="ignore"):
            target_type = type_of_target(classes, input_name="y")
        if target_type not in ("binary", "multiclass"):
            raise InputError(f"Unknown label type: {target_type}; y must hold strings or integers")
    if len(classes) < 2:
        raise InputError(f"{name} needs two classes or more, but y has 1 class: {classes[0]}")
    return classes, codes


def align_sample_weight(sample_weight: Any, n: int, ids: Sequence[str] | None) -> np.ndarray:
    """One weight for each object, joined by ID as labels are. None gives ones."""
    if sample_weight is None:
        return np.ones(n)
    order = find_label_order(get_label_keys(sample_weight), ids, n, "sample_weight")
    if isinstance(sample_weight, Mapping):
        sample_weight = list(sample_weight.values())
    weights = to_host(as_array(sample_weight, "sample_weight")).astype(np.float64)
    weights = weights if order is None else weights[order]
    if weights.shape != (n,):
        raise InputError(f"sample_weight must have the shape ({n},), not {weights.shape}")
    for index in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
        raise InputError(
            f"sample_weight must be finite and not negative, but is {weights[index]:g} for object "
            f"{ids[index] if ids else index}"
        )
    return weights


def compute_costs(svm: Any, codes: np.ndarray, sample_weight: Any, ids: Any) -> np.ndarray:
    """Each object's cost of a margin error: C times its class's weight times its own."""
    if not (isinstance(svm.C, Real) and 0 < float(svm.C) < math.inf):
        raise InputError(f"C must be a positive number, not {svm.C!r}")
    weights, classes = align_sample_weight(sample_weight, len(codes), ids), svm.classes_
    for label in classes[np.bincount(codes, weights) == 0][:1].tolist():
        raise InputError(f"sample_weight is zero for every object of the class {label!r}")
    costs = float(svm.C) * weights
    if svm.class_weight is None:
        return costs
    with translate_errors():
        class_weights = compute_class_weight(
            svm.class_weight, classes=classes, y=classes[codes], sample_weight=weights
        )
    if not (np.isfinite(class_weights) & (class_weights > 0)).all():
        raise InputError(f"class_weight must hold positive numbers, not {svm.class_weight!r}")
    return costs * class_weights[codes]


def check_input_features(estimator: Any, names: Any) -> None:
    """For ``get_feature_names_out``: the names that a pipeline passes must be those of the fit."""
    check_is_fitted(estimator)
    if names is None:
        return
    if not np.array_equal(names, getattr(estimator, "feature_names_in_", names)):
        raise InputError("input_features is not equal to feature_names_in_")
    if len(names) != (count := getattr(estimator, "n_features_in_", len(names))):
        raise InputError(
            f"input_features should have length equal to number of features ({count}), "
            f"got {len(names)}"
        )
