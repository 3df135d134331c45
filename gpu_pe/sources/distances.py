"""A distance matrix that has passed validation, with the statistics of that pass."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_float_dtype, to_host
from gpu_pe.backends import Backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.sources.base import Source
from gpu_pe.sources.validation import CellNames, Tolerances, check_distances


@dataclass(frozen=True)
class InputMetadata:
    """The properties of the input matrix, other than its values."""

    ids: tuple[str, ...] | None
    squared: bool
    dtype: np.dtype
    """The input's dtype before any conversion. ``get_epsilon`` gives its precision."""
    rounding: float
    on_device: bool
    transposed: bool = False
    """Whether the source holds the transpose. Messages must name the user's own cell."""
    positions: np.ndarray | None = None
    """The objects' indices in the input matrix, if they are a subset."""
    self_similarities: np.ndarray | None = None
    """The diagonal, if the user gave similarities."""

    def get_cell_names(self, letter: str = "D") -> CellNames:
        positions = None if self.positions is None else (self.positions, self.positions)
        return CellNames(self.ids, self.ids, self.transposed, letter, positions)


def get_rounding_step(dtype: np.dtype, rounding: float) -> float:
    """``rounding``, but at least the spacing of subnormal float16 values, which are below 6e-5."""
    return max(rounding, 2.0**-24) if dtype == np.float16 else rounding


class Distances:
    """Validates a square source in one pass.

    Throughout, S stands for the squared distances divided by ``unit``, so that none exceeds 1.

    Attributes
    ----------
    row_means : (n,) float64 host array
    mean, norm : float
        The mean and the Frobenius norm of S.
    rounding : float
        The step to which the stored values are uncertain, times ``scaling.scale``.
    dtype : float32 or float64
        Of the arithmetic, and of results.
    first_product : (b, n) array or None
        ``first_block @ (S - first_shift)``, if the validation pass could compute it.
    passes : int
        How many times the matrix has been read by validation and ``multiply``.
    """

    def __init__(
        self, source: Source, input_metadata: InputMetadata, first_block: Array | None = None
    ) -> None:
        self.source, self.input_metadata, self.passes = source, input_metadata, 1
        self.backend: Backend = source.backend
        self.n, self.ids = source.shape[0], input_metadata.ids
        self.dtype, squared = get_float_dtype(source.dtype), input_metadata.squared
        statistics, pass_scaling, product, shift = self._run_first_pass(first_block)
        tolerances = Tolerances.from_largest(
            statistics.largest, input_metadata.dtype, squared, input_metadata.rounding
        )
        check_distances(source, statistics, tolerances, input_metadata.get_cell_names())
        self.scaling = DistanceScaling.from_largest(statistics.largest, squared)
        self.largest, self.unit = statistics.largest, self.scaling.unit
        step = get_rounding_step(input_metadata.dtype, input_metadata.rounding)
        self.rounding = max(step, statistics.asymmetry) * self.scaling.scale
        ratio = self.unit / pass_scaling.unit
        if not 1e-120 < ratio < 1e120:  # fourth powers have left the range of float64
            statistics, ratio = source.compute_row_statistics(self.scaling), 1.0
            self.passes += 1
        self.row_means = statistics.sums / ratio / self.n
        self.norm = math.sqrt(statistics.norm_squared) / ratio
        self.mean = float(self.row_means.mean())
        self.first_product, self.first_shift = None, shift / ratio
        # A shift far from the mean, relative to the entries' variance, would cost float32 digits.
        variance = (self.norm / self.n) ** 2 - self.mean**2
        if product is not None and (self.first_shift - self.mean) ** 2 <= 4 * variance:
            self.first_product = product
            self.first_product *= 1 / ratio

    def _run_first_pass(
        self, block: Array | None
    ) -> tuple[RowStatistics, DistanceScaling, Array | None, float]:
        """The statistics, their scaling, and the product with its shift if it is valid.

        The product needs a scale and a shift before the pass, so a few rows estimate them.
        """
        source, squared = self.source, self.input_metadata.squared
        if block is not None:
            try:
                sample = source.read_to_host(slice(0, self.n, ceil_div(self.n, 3)))
            except InputError:  # the full pass names the first undefined pair of a metric
                return self._run_first_pass(None)
            # By the triangle inequality, no distance exceeds twice the largest in a row.
            bound = (4 if squared else 2) * float(sample.max())
            if 1e-30 < bound < 1e30:
                scaling = DistanceScaling.from_largest(bound, squared)
                with np.errstate(all="ignore"):
                    row_means = sorted(scaling.compute_squares(sample).mean(1))
                    shift = float(self.dtype.type(row_means[len(row_means) // 2]))
                    statistics, product = source.compute_statistics_and_product(
                        block, scaling, shift
                    )
                if statistics.largest * scaling.scale <= 1:
                    return statistics, scaling, product, shift
                self.passes += 1
        scaling = DistanceScaling(squared)
        return source.compute_row_statistics(scaling), scaling, None, 0.0

    def multiply(self, block: Array, shift: float = 0.0) -> Array:
        """``block @ (S - shift)`` for a (b, n) array of the backend. One pass.

        Taking the mean as the shift, which lies in [0, 1], saves float32 a digit or more.
        """
        self.passes += 1
        return self.source.multiply_squared(block, self.scaling, shift, True)

    def compute_weighted_sums(self, weights: np.ndarray) -> np.ndarray:
        """``S @ weights`` in float64, for one host vector. Few weights read only their rows."""
        rows = np.flatnonzero(weights)
        if len(rows) <= 64:
            return weights[rows] @ self.scaling.compute_squares(self.source.read_to_host(rows))
        shift = float(self.dtype.type(self.mean))
        product = self.multiply(self.backend.asarray(weights[None], self.dtype), shift)
        return to_host(product)[0].astype(np.float64) + shift * weights.sum()

    def convert_output(self, result: Array, dtype: Any = None) -> Array:
        """A result as the user expects it: on the GPU only if the input was, and it ran there."""
        if self.input_metadata.on_device and self.backend.name == "cuda":
            return self.backend.asarray(result, dtype)
        return np.asarray(to_host(result), dtype)
