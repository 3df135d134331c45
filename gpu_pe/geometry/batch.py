"""Embeddings of many small distance matrices at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array
from gpu_pe.backends import BackendChoice
from gpu_pe.geometry.commonality import (
    compute_half_precision_tolerance,
    compute_rounding_tolerance,
    compute_zero_tolerance,
    is_half_precision,
)
from gpu_pe.geometry.mixed_precision import decompose_in_float32, should_use_float32
from gpu_pe.geometry.signature import Signature
from gpu_pe.progress import track_progress
from gpu_pe.solvers.base import (
    check_selection,
    compute_orientation,
    compute_priority,
    rank_eigenvalues,
)
from gpu_pe.solvers.batched import build_convergence_error
from gpu_pe.sources.batches import Batch, Chunk, format_matrix_name
from gpu_pe.sources.distances import get_rounding_step
from gpu_pe.threads import parallel_map, split_range


@dataclass(frozen=True, eq=False)
class Signatures:
    """The fields of `Signature` as arrays, with an entry for each matrix. Index it to get one."""

    positive: Array
    negative: Array
    zero: Array
    tolerance: Array
    exact: bool = True

    def __len__(self) -> int:
        return len(self.positive)

    def __getitem__(self, index: Any) -> "Signature | Signatures":
        p, q, z, tolerance = (
            a[index] for a in (self.positive, self.negative, self.zero, self.tolerance)
        )
        if p.ndim:
            return Signatures(p, q, z, tolerance)
        return Signature(int(p), int(q), int(z), True, float(tolerance))


@dataclass(frozen=True, eq=False)
class BatchEmbedding:
    """An embedding of each matrix. Where one has fewer than k axes, the rest are zeros.

    Attributes
    ----------
    coordinates : (..., n, k) array
        For matrices of different sizes, a list of (n, k) arrays.
    eigenvalues : (..., k) float64 array
        Signed, in the order selected.
    signature : Signatures
        Of each whole matrix, whatever k is.
    norm : (...) float64 array
        The root of the sum of the squares of all n eigenvalues.
    ids : list or None
        If any matrix came with IDs: for each, its tuple of them or None.
    backend : "cpu" or "cuda"
        The one that ran.
    """

    coordinates: Any
    eigenvalues: Array
    signature: Signatures
    norm: Array = field(repr=False)
    ids: Sequence[tuple[str, ...] | None] | None = field(repr=False)
    backend: str

    @property
    def signs(self) -> Array:
        """+1 or -1 for each axis, and 0 where a matrix has no such axis."""
        return np.sign(self.eigenvalues).astype(np.int8)

    @property
    def explained(self) -> Array:
        """Each axis's squared eigenvalue over the sum of all n of them. It does not depend on k."""
        return (self.eigenvalues / (self.norm + (self.norm == 0))[..., None]) ** 2


_TASK_ENTRIES = 1 << 17  # of eigenvectors, in one CPU task


class _Spectra(NamedTuple):
    """Of one chunk. Axes exceed ``axis_threshold``; the signature counts beyond ``tolerance``."""

    values: Array
    vectors: Array
    axis_threshold: Array
    tolerance: Array
    scale: Array


def embed_batch(
    stack: Any,
    n_components: int | None = None,
    *,
    select: str = "magnitude",
    squared: bool = False,
    backend: BackendChoice = "auto",
) -> BatchEmbedding:
    """Embed each of many distance matrices about its centroid, as `embed` would.

    Parameters
    ----------
    stack : (..., n, n) array, or a list of matrices
        Those in a list may differ in size. Each is decomposed whole, at a cost of n^3.
    n_components : int, optional
        The number of axes, k. By default, as many as the matrix with the most has.
    select : "magnitude" or "positive"
        Keep the eigenvalues of largest magnitude, or the largest positive ones.
    squared : bool
        Whether the distances are squared already.

    Examples
    --------
    >>> line, bent = [[0, 1, 3], [1, 0, 2], [3, 2, 0]], [[0, 1, 3], [1, 0, 1], [3, 1, 0]]
    >>> embed_batch([line, bent]).eigenvalues.round(3)
    array([[ 4.667,  0.   ],
           [ 4.5  , -0.833]])
    """
    check_selection(n_components, select)
    batch = Batch.from_data(stack, backend)
    k = None if n_components is None else int(n_components)
    results = _BatchResults(batch, k or 0)
    with track_progress("embedding", results.count, "matrices") as advance:
        for chunk in batch.chunks:
            spectra = _decompose_chunk(batch, chunk, bool(squared), k, select)
            if k is None:
                axes = compute_priority(spectra.values, select) > spectra.axis_threshold[:, None]
                results.add_axes(int(axes.sum(axis=1).max()))
            results.store_chunk(chunk, spectra, select)
            advance(len(chunk.matrices))
            del spectra
    return results.build_result()


def _decompose_chunk(
    batch: Batch, chunk: Chunk, squared: bool, k: int | None, select: str
) -> _Spectra:
    backend, xp, (count, n) = batch.backend, batch.backend.xp, chunk.matrices.shape[:2]
    centered, statistics = backend.center_batch(chunk.matrices, squared)
    batch.validate_chunk(chunk, statistics, squared)
    # As ``CenteredOperator.compute_tolerances``, about the centroid.
    threshold = compute_zero_tolerance(n, statistics.norm, chunk.dtype)
    step = np.maximum(statistics.asymmetry, get_rounding_step(chunk.dtype, chunk.rounding))
    if is_half_precision(chunk.dtype):
        norms = xp.linalg.norm(centered.reshape(count, -1), axis=1)
        largest = statistics.largest.astype(np.float64)
        tolerance = threshold + compute_half_precision_tolerance(
            n, statistics.norm, norms, largest, step, chunk.dtype, squared
        )
    else:
        tolerance = threshold + compute_rounding_tolerance(n, statistics.mean, step, squared)

    def decompose_in_float64(matrices: Array, indices: Any) -> tuple[Array, Array]:
        values = xp.empty(matrices.shape[:2])
        if (failed := backend.eigh_batch(matrices, values, matrices)) is not None:
            index = chunk.get_batch_index(int(indices[failed]))
            raise build_convergence_error(format_matrix_name(index, batch.batch_shape))
        return values, matrices

    result = None
    if k is not None and should_use_float32(chunk.dtype, n, k):
        result = decompose_in_float32(backend, centered, statistics.norm, tolerance, k, select)
    if result is None:
        values, vectors = decompose_in_float64(centered, range(count))
    else:
        values, vectors, failed = result
        if len(failed):
            values[failed], vectors[failed] = decompose_in_float64(centered[failed], failed)
    return _Spectra(values, vectors, threshold, tolerance, statistics.norm)


def _select_axes(spectra: _Spectra, k: int, select: str, xp: Any) -> tuple[Array, Array]:
    """Eigenvalues (count, k) and coordinates (count, n, k), with zeros for absent axes."""
    order = rank_eigenvalues(spectra.values, select)[:, :k]
    matrix_index = xp.arange(len(order))[:, None]
    values = spectra.values[matrix_index, order]
    is_axis = compute_priority(values, select) > spectra.axis_threshold[:, None]
    values = xp.where(is_axis, values, 0.0)
    vectors = spectra.vectors[matrix_index, :, order]
    vectors *= compute_orientation(vectors) * xp.sqrt(abs(values))[:, :, None]
    vectors += 0.0  # an absent axis is 0, not -0
    return values, vectors.swapaxes(1, 2)


class _BatchResults:
    """The arrays of the result, filled a chunk at a time. Objects of all matrices share one."""

    def __init__(self, batch: Batch, k: int) -> None:
        self.batch, self.count, xp = batch, math.prod(batch.batch_shape), batch.output_backend.xp
        sizes = batch.sizes
        self.object_count = sum(sizes) if isinstance(sizes, list) else self.count * sizes
        self._check_memory(k)
        self.points = xp.zeros((self.object_count, k), batch.dtype)
        self.values = xp.zeros((self.count, k))
        self.counts, self.statistics = xp.empty((3, self.count), int), xp.empty((2, self.count))

    def _check_memory(self, k: int) -> None:
        size = self.object_count * k * self.batch.dtype.itemsize + 8 * self.count * (k + 5)
        description = f"keeping {k:,} axes of {self.count:,} matrices"
        self.batch.output_backend.check_memory(
            size, description, "ask for fewer axes, or pass fewer matrices at a time"
        )

    def add_axes(self, k: int) -> None:
        """Grow the arrays to k axes. Usually only the first chunk does so."""
        if k > (axis_count := self.values.shape[1]):
            self._check_memory(k)
            previous = self.points, self.values
            self.points, self.values = (
                self.batch.output_backend.xp.zeros((len(a), k), a.dtype) for a in previous
            )
            self.points[:, :axis_count], self.values[:, :axis_count] = previous

    def store_chunk(self, chunk: Chunk, spectra: _Spectra, select: str) -> None:
        backend, output, xp = self.batch.backend, self.batch.output_backend, self.batch.backend.xp
        (count, n), k = spectra.values.shape, min(self.values.shape[1], spectra.values.shape[1])
        points, values = xp.empty((count, n, k), self.points.dtype), xp.empty((count, k))
        counts, norm = xp.empty((3, count), int), xp.empty(count)

        def store_part(part: slice) -> None:
            subset = _Spectra(*(array[part] for array in spectra))
            if k:
                values[part], points[part] = _select_axes(subset, k, select, xp)
            spectrum = xp.ascontiguousarray(subset.values.T)  # reductions over short rows are slow
            positive = (spectrum > subset.tolerance).sum(0)
            negative = (spectrum < -subset.tolerance).sum(0)
            counts[:, part] = xp.stack([positive, negative, n - positive - negative])
            spectrum = spectrum / (subset.scale + (subset.scale == 0))
            norm[part] = subset.scale * xp.sqrt((spectrum * spectrum).sum(0))

        parallel_map(
            store_part,
            split_range(count, _TASK_ENTRIES // n**2 if backend.name == "cpu" else count),
        )
        self.points[chunk.rows, :k] = output.asarray(points).reshape(count * n, k)
        self.values[chunk.index, :k] = output.asarray(values)
        self.counts[:, chunk.index] = output.asarray(counts)
        self.statistics[:, chunk.index] = output.asarray(xp.stack([spectra.tolerance, norm]))

    def build_result(self) -> BatchEmbedding:
        batch, k = self.batch, self.values.shape[1]
        if isinstance(sizes := batch.sizes, list):
            ends = zip(accumulate(sizes), sizes, strict=True)
            coordinates = [self.points[end - n : end] for end, n in ends]
        else:
            coordinates = self.points.reshape(*batch.batch_shape, sizes, k)
        p, q, z, tolerance, norm = (
            a.reshape(batch.batch_shape) for a in (*self.counts, *self.statistics)
        )
        values, signatures = (
            self.values.reshape(*batch.batch_shape, k),
            Signatures(p, q, z, tolerance),
        )
        return BatchEmbedding(coordinates, values, signatures, norm, batch.ids, batch.backend.name)
