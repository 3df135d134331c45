"""The interface of an eigensolver, and the selection, order and orientation of axes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends import Backend
from gpu_pe.errors import InputError


class SymmetricOperator(Protocol):
    """A symmetric n x n matrix with one known null vector."""

    backend: Backend
    n: int
    dtype: np.dtype
    null_vector: np.ndarray
    factor: float

    def multiply(self, block: Array) -> Array:
        """``block @ matrix / factor``, plus any multiple of the null vector. Costs one pass.

        The rows of the (b, n) block are orthogonal to the null vector. The result is a new array.
        """

    def build_matrix(self) -> Array:
        """The matrix itself, as a new float64 array."""


@dataclass(frozen=True)
class Eigenpairs:
    """Eigenpairs in the order selected. Some may be zero, or not of the sign asked for."""

    values: np.ndarray
    """(k,) float64, on the host."""
    vectors: Array
    """(k, n) unit rows, on the backend."""
    spectrum: np.ndarray
    """All n eigenvalues, or from a Krylov solver the k found."""
    error: float = 0.0
    """The Kato-Temple bound on the first value's truncation error, from a Krylov solver."""


SELECTIONS = "magnitude", "positive"
# Magnitudes this close are a tie, which the positive eigenvalue wins whatever the rounding.
_TIE = 1e-6


def check_selection(n_components: Any, select: str) -> None:
    is_integer = isinstance(n_components, Integral) and not isinstance(n_components, bool)
    if n_components is not None and not (is_integer and n_components >= 1):
        raise InputError(f"n_components must be a positive integer or None, not {n_components!r}")
    if select not in SELECTIONS:
        raise InputError(f"select must be 'magnitude' or 'positive', not {select!r}")


def compute_priority(values: Array, select: str) -> Array:
    """Eigenvalues are selected by descending priority. One of at most zero is never an axis."""
    if select == "magnitude":
        return np.maximum(values, (_TIE - 1) * values)
    return values if select == "positive" else -values


def rank_eigenvalues(values: Array, select: str) -> Array:
    """Indices along the last axis, from the first eigenvalue to be taken to the last."""
    return np.argsort(-compute_priority(values, select), axis=-1)


def compute_orientation(vectors: Array) -> Array:
    """+1 or -1 for each vector along the last axis, with that axis kept for broadcasting.

    It makes positive the first entry within 0.1% of the largest magnitude. The largest entry
    itself would not do: in mirror-symmetric data rounding decides which one that is.
    """
    magnitudes = abs(vectors)
    first = (magnitudes >= 0.999 * magnitudes.max(axis=-1, keepdims=True)).argmax(axis=-1)
    negative = np.take_along_axis(vectors, first[..., None], axis=-1) < 0
    return 1 - 2 * negative.astype(vectors.dtype)
