"""Similarities K as squared distances: S[i, j] = K[i, i] + K[j, j] - 2 K[i, j]."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpu_pe.arrays import Array, get_epsilon, get_float_dtype
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.sources.base import Source, TransformedSource
from gpu_pe.sources.distances import InputMetadata
from gpu_pe.sources.validation import (
    CellNames,
    Tolerances,
    check_inner_products,
    check_range,
    find_entries,
)


def convert_similarities(source: Source, metadata: InputMetadata) -> tuple[Source, InputMetadata]:
    """Validate a square matrix of similarities, and return its squared distances."""
    if metadata.squared:
        raise InputError("similarities cannot also be squared distances; give one of the two")
    cells, dtype, rounding = metadata.get_cell_names("K"), metadata.dtype, metadata.rounding
    statistics = check_inner_products(source, dtype, rounding, cells, "similarities")
    largest = max(statistics.largest, -statistics.smallest)
    diagonal = source.read_diagonal().astype(np.float64)
    check_range(largest, dtype)
    if largest and not diagonal.any():
        raise InputError(
            "similarities need each object's similarity to itself, but the diagonal is all zero"
        )
    tolerances = Tolerances.from_largest(largest, dtype, True, rounding)
    squares = _SimilaritySource(source, diagonal, statistics, 2 * tolerances.entry, cells)
    # S sums four stored values, and the arithmetic is in float32 or float64.
    epsilon = get_epsilon(dtype) + get_epsilon(get_float_dtype(dtype))
    rounding = 4 * (rounding + epsilon * largest)
    return squares, replace(metadata, squared=True, rounding=rounding, self_similarities=diagonal)


def convert_query_similarities(
    similarities: Source, row_diagonal: np.ndarray, column_diagonal: np.ndarray
) -> Source:
    """From similarities between two sets, and each object's similarity to itself."""
    return TransformedSource(similarities, partial(_convert_panel, row_diagonal, column_diagonal))


class _SimilaritySource(TransformedSource):
    """A whole square matrix. Its products are derived from those of K, with no conversion."""

    def __init__(
        self,
        source: Source,
        diagonal: np.ndarray,
        statistics: RowStatistics,
        tolerance: float,
        cells: CellNames,
    ) -> None:
        super().__init__(source, partial(_convert_panel, diagonal, diagonal))
        self._tolerance, self._cells, self._diagonal = tolerance, cells, np.zeros(len(diagonal))
        largest = max(statistics.largest, -statistics.smallest)
        self._scaling = DistanceScaling.from_largest(2 * largest, True)
        mean = float(statistics.sums.mean()) / len(diagonal)
        self._shift = float(self.dtype.type(mean * self._scaling.scale))
        self._shifted_diagonal = diagonal - self._shift * self._scaling.unit

    def compute_row_statistics(self, scaling: DistanceScaling) -> RowStatistics:
        statistics = super().compute_row_statistics(scaling)
        is_negative = partial(np.greater, -self._tolerance)
        if statistics.smallest < -self._tolerance and (match := find_entries(self, is_negative)):
            _, i, j, value = match
            raise InputError(
                f"{self._cells.name(i, j)} exceeds the mean of the two objects' similarities to "
                f"themselves, so their squared distance would be {value:g}; these are not "
                "similarities"
            )
        return statistics

    def multiply_squared(
        self, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        host_terms = self._shifted_diagonal * scaling.scale - shift / 2
        terms = self.backend.asarray(host_terms, block.dtype)
        product = self._source.multiply_squared(block, self._scaling, self._shift, symmetric)
        product *= -2 * scaling.scale * self._scaling.unit
        product += (block @ terms)[:, None]
        product += block.sum(1, keepdims=True) * terms
        return product


def _convert_panel(
    row_diagonal: np.ndarray,
    column_diagonal: np.ndarray,
    backend: Backend,
    panel: Array,
    rows: np.ndarray,
    columns: np.ndarray,
) -> Array:
    terms = backend.asarray(row_diagonal[rows]), backend.asarray(column_diagonal[columns])
    doubling = DistanceScaling(True, 2.0)
    return backend.double_center(panel, doubling, *terms, 1.0, get_float_dtype(panel.dtype))
