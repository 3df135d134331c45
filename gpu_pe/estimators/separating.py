"""The appendix's additional features, as a transformer."""

import math
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from gpu_pe.analysis import separating_pairs as pairs
from gpu_pe.analysis.linear_model import extend_basis
from gpu_pe.arrays import Array, as_array, get_epsilon, get_float_dtype, is_on_device, to_host
from gpu_pe.backends import Backend, choose_backend
from gpu_pe.errors import InputError
from gpu_pe.estimators.checks import (
    check_input_features,
    encode_labels,
    get_row_ids,
    translate_errors,
)
from gpu_pe.estimators.pickling import PicklableEstimator
from gpu_pe.solvers.base import compute_orientation

_RANK_TOLERANCE = 1e-6  # a unit row with a smaller residual against the earlier rows is dropped
_CPU_SECONDS_PER_TERM = 1e-10  # one feature of one pair; it only chooses the backend


class SeparatingFeatures(TransformerMixin, PicklableEstimator):
    """Linear features under which objects of different classes lie at least ``radius`` apart.

    Base features separate the class centroids. Additional ones are the leading directions of the
    pairs that the base features leave unseparated. The aim is to separate training pairs, which
    does not guarantee accuracy.

    Parameters
    ----------
    radius : float, optional
        A pair closer than this is unseparated. By default, half the median distance from an
        object to the nearest one of another class.
    base_threshold, additional_threshold : float
        The fractions of the centroids' scatter, and of the unseparated pairs', that are kept.
    norm : {"euclidean", "chebyshev"}
        With "chebyshev" a pair is separated only if some one feature separates it, and the
        features are not orthogonalised.
    backend : {"auto", "cpu", "cuda"}

    Attributes
    ----------
    components_ : (n_base_ + n_additional_, d) array
        Unit rows, the base features first. ``transform`` is ``X @ components_.T``.
    n_base_, n_additional_ : int
    eigenvalues_ : (d,) array
        Of the unseparated pairs' scatter, descending, as fractions of their sum.
    radius_ : float
    pairs_before_, pairs_after_, pairs_floor_ : int
        Unseparated pairs under the base features, under all features, and in the full space. No
        projection can go below the last.
    """

    def __init__(
        self,
        radius: float | None = None,
        *,
        base_threshold: float = 0.95,
        additional_threshold: float = 0.9,
        norm: str = "euclidean",
        backend: str = "auto",
    ) -> None:
        self.radius, self.norm, self.backend = radius, norm, backend
        self.base_threshold, self.additional_threshold = base_threshold, additional_threshold

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (n, d) vectors and their n labels."""
        x = self._validate_vectors(X, reset=True)
        codes = encode_labels(self, y, len(x), get_row_ids(X))[1]
        self._check_options()
        (n, d), is_chebyshev = x.shape, self.norm == "chebyshev"
        seconds = _CPU_SECONDS_PER_TERM * n * n * (d + 8) / 2
        backend = choose_backend(self.backend, x, cpu_seconds=seconds)
        backend.check_memory(
            pairs.estimate_workspace_bytes(n, d, backend),
            f"separating {n:,} objects of {d:,} features",
            "use fewer features, such as an embedding's",
        )
        bounds = np.concatenate([[0], np.bincount(codes).cumsum()])
        x, scale, centroid_error = _normalize_vectors(x, np.argsort(codes, kind="stable"), backend)
        radius = float(self.radius) * scale if self.radius else _choose_radius(x, bounds, backend)
        search = partial(pairs.find_unseparated_pairs, bounds, radius, backend)

        scatter = _compute_centroid_scatter(x, bounds, centroid_error, backend)
        base = _find_principal_axes(scatter, self.base_threshold)[0]
        before = search(x @ backend.asarray(base).T, is_chebyshev, x=x)
        additional, eigenvalues = _find_principal_axes(before.scatter, self.additional_threshold)
        components = np.concatenate([base, additional])
        if not is_chebyshev:
            components = extend_basis(base[:0], components, _RANK_TOLERANCE)[0]

        # More features only increase a distance, so each search is among the previous one's pairs.
        after = search(x @ backend.asarray(components).T, is_chebyshev, before.is_in_pair)
        self.pairs_floor_ = search(x, False, after.is_in_pair).pair_count
        self.pairs_before_, self.pairs_after_ = before.pair_count, after.pair_count
        self.components_, self.eigenvalues_, self.radius_ = components, eigenvalues, radius / scale
        self.n_base_, self.n_additional_ = len(base), len(components) - len(base)
        return self

    def transform(self, X: Any) -> Array:
        """The features of (m, d) vectors. On the GPU only if the vectors were."""
        check_is_fitted(self)
        vectors = self._validate_vectors(X, reset=False)
        backend, dtype = choose_backend(self.backend, vectors), get_float_dtype(vectors.dtype)
        features = backend.asarray(vectors, dtype) @ backend.asarray(self.components_, dtype).T
        return features if is_on_device(vectors) else to_host(features)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``base1``, ``base2``, ..., ``additional1``, ..."""
        check_input_features(self, input_features)
        counts = {"base": self.n_base_, "additional": self.n_additional_}
        return np.array([f"{kind}{i + 1}" for kind in counts for i in range(counts[kind])], object)

    def _check_options(self) -> None:
        radius = self.radius
        if radius is not None and not (isinstance(radius, Real) and 0 < float(radius) < math.inf):
            raise InputError(f"radius must be a positive number or None, not {radius!r}")
        if self.norm not in ("euclidean", "chebyshev"):
            raise InputError(f"norm must be 'euclidean' or 'chebyshev', not {self.norm!r}")
        for name in "base_threshold", "additional_threshold":
            if not (isinstance(value := getattr(self, name), Real) and 0 < float(value) <= 1):
                raise InputError(f"{name} must be above 0 and at most 1, not {value!r}")

    def _validate_vectors(self, X: Any, reset: bool) -> Array:
        if is_on_device(X):
            X = as_array(X, "X")
            if X.ndim != 2 or not X.size or not bool(np.isfinite(X).all()):
                raise InputError(f"X must be a table of finite numbers; its shape is {X.shape}")
        with translate_errors():
            return validate_data(self, X, reset=reset, skip_check_array=is_on_device(X))


def _normalize_vectors(x: Array, order: np.ndarray, backend: Backend) -> tuple[Array, float, float]:
    """The rows in ``order``, scaled and centred; the scale; a centroid's rounding error."""
    precision = max(get_epsilon(x.dtype), 1e-14)
    x = backend.asarray(x)[backend.asarray(order)].astype(np.float64, copy=False)
    scale = 2.0 ** -max(math.frexp(float(abs(x).max()))[1], -1023)
    x *= scale
    centroid_error = precision * float(np.linalg.norm(to_host(abs(x).mean(0))))
    # The median, unlike the mean, is robust to an outlier.
    x -= backend.asarray(np.median(to_host(x[:: 1 + len(x) // 256]), axis=0))
    return x, scale, centroid_error


def _choose_radius(x: Array, bounds: np.ndarray, backend: Backend) -> float:
    nearest = pairs.find_nearest_other_class(x, bounds, backend)
    if not nearest.any():
        raise InputError(
            "every object coincides with one of another class, so the data suggest no radius; "
            "pass radius"
        )
    return float(np.median(nearest) or np.median(nearest[nearest > 0])) / 2


def _compute_centroid_scatter(
    x: Array, bounds: np.ndarray, centroid_error: float, backend: Backend
) -> np.ndarray:
    classes = backend.xp.split(x, [*bounds[1:-1]])
    centroids = backend.xp.stack([members.mean(0) for members in classes])
    differences = (centroids[c + 1 :] - centroids[c] for c in range(len(centroids) - 1))
    return to_host(sum(pairs.compute_direction_scatter(z, centroid_error) for z in differences))


def _find_principal_axes(scatter: Any, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """The fewest leading eigenvectors that reach ``threshold``, and eigenvalues / trace."""
    if (trace := scatter.trace()) < 0.5:  # each pair adds 1
        return np.zeros((0, len(scatter))), np.zeros(len(scatter))
    values, vectors = np.linalg.eigh(scatter / trace)
    values = values[::-1].clip(0)
    axes = vectors.T[::-1][: 1 + values.cumsum().searchsorted(threshold - 1e-9)]
    return axes * compute_orientation(axes), values
