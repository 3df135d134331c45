"""Many distance matrices, as one array or as a list, in chunks of one size and dtype."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import (
    Array,
    as_array,
    ceil_div,
    get_epsilon,
    get_float_dtype,
    is_on_device,
    to_host,
)
from gpu_pe.backends import Backend, BackendChoice, CpuBackend, choose_backend
from gpu_pe.backends.base import StackStatistics
from gpu_pe.backends.cpu.linalg import estimate_lapack_seconds
from gpu_pe.errors import InputError
from gpu_pe.sources.distance_matrix import DistanceMatrix, as_distance_matrix
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.validation import RANGES, Tolerances, check_square
from gpu_pe.threads import get_thread_count, split_range

# A chunk that is already on the GPU is larger: it is not copied, and each one ends in a wait.
CHUNK_BYTES, RESIDENT_CHUNK_BYTES = 1 << 25, 1 << 28
_CHUNK_COPIES = 8  # of a chunk: input, output, temporaries and a library's workspace
_MIN_THREAD_MATRICES = 16  # for each thread: the lanes of a vector register


def _estimate_cpu_seconds(count: int, n: int) -> float:
    """Roughly, to decide whether to start CUDA."""
    return estimate_lapack_seconds(count, n) / get_thread_count() / (8 if n <= 128 else 1)


def get_output_backend(backend: Backend, *inputs: Array) -> Backend:
    """The backend that holds results: the GPU only if it held the input and ran the job."""
    return backend if any(map(is_on_device, inputs)) else CpuBackend()


def split_batch(count: int, n: int, dtype: Any, backend: Backend, on_device: bool) -> list[slice]:
    """Ranges of nearly equal length, for work in ``dtype``. Refuses if no matrix fits."""
    size = n * n * np.dtype(dtype).itemsize
    if not size * count:
        return []
    if backend.name == "cpu":
        lane_bytes = _MIN_THREAD_MATRICES * get_thread_count() * size
        limit = max(CHUNK_BYTES, min(lane_bytes, 8 * CHUNK_BYTES))
    else:
        limit = RESIDENT_CHUNK_BYTES if on_device else CHUNK_BYTES
    if size * count > CHUNK_BYTES // 2:
        hint = "embed finds the leading axes with far less"
        backend.check_memory(_CHUNK_COPIES * size, f"decomposing a matrix of {n:,} rows", hint)
        limit = min(limit, backend.get_available_bytes() // _CHUNK_COPIES)
    return split_range(count, ceil_div(count, ceil_div(count, max(1, limit // size))))


@dataclass(frozen=True)
class Stack:
    """The matrices, numbered in C order, and the backend that works on them."""

    array: Array
    backend: Backend

    @classmethod
    def from_array(cls, data: Any, backend: BackendChoice, name: str) -> "Stack":
        array = as_array(data, name)
        if array.ndim < 2 or array.shape[-1] != array.shape[-2]:
            raise InputError(f"{name} must have shape (..., n, n), not {array.shape}")
        seconds = _estimate_cpu_seconds(math.prod(array.shape[:-2]), array.shape[-1])
        selected = choose_backend(backend, array, cpu_seconds=seconds, numpy_seconds=8 * seconds)
        return cls(array, selected)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.array.shape[:-2]

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def n(self) -> int:
        return self.array.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return get_float_dtype(self.array.dtype)

    def split_chunks(self, dtype: Any) -> list[slice]:
        return split_batch(self.count, self.n, dtype, self.backend, is_on_device(self.array))

    def take_chunk(self, span: slice) -> Array:
        """A C-contiguous (count, n, n) array of the backend. Never write: it may be the input."""
        if self.array.ndim <= 3 or self.array.flags.c_contiguous:
            chunk = self.array.reshape(self.count, self.n, self.n)[span]
        else:  # a reshape would copy the whole stack
            chunk = self.array[np.unravel_index(np.arange(span.start, span.stop), self.batch_shape)]
        return self.backend.xp.ascontiguousarray(self.backend.asarray(chunk, self.dtype))


def format_matrix_name(index: int, batch_shape: tuple[int, ...]) -> str:
    """How a message refers to a matrix of a stack.

    >>> format_matrix_name(7, (10,)), format_matrix_name(7, (2, 5))
    ('matrix 7', 'matrix (1, 2)')
    """
    position = tuple(map(int, np.unravel_index(index, batch_shape)))
    if not position:
        return "the matrix"
    return f"matrix {position if len(position) > 1 else position[0]}"


class Chunk(NamedTuple):
    """Matrices of one size and precision, small enough to be worked on together."""

    matrices: Array
    """(count, n, n) floats of the backend, C-contiguous."""
    index: Any
    """Their indices in the batch: a slice or an array."""
    rows: Any
    """The indices of their objects among all the batch's objects, likewise."""
    dtype: np.dtype
    """The input's dtype, before any conversion."""
    rounding: float

    def get_batch_index(self, offset: int) -> int:
        """The index in the batch of the chunk's matrix at ``offset``."""
        return int(np.r_[self.index][offset])


@dataclass(frozen=True)
class Batch:
    """The user's matrices: of known sizes, but not yet read."""

    batch_shape: tuple[int, ...]
    sizes: int | list[int]
    """The number of objects in every matrix, or in each if they differ."""
    dtype: np.dtype
    ids: Sequence[tuple[str, ...] | None] | None
    backend: Backend
    output_backend: Backend
    chunks: Iterator[Chunk]

    @classmethod
    def from_data(cls, data: Any, backend: BackendChoice) -> "Batch":
        if isinstance(data, list | tuple) or getattr(data, "dtype", None) == np.dtype(object):
            return _create_list_batch(data, backend)
        return _create_array_batch(as_distance_matrix(data), backend)

    def validate_chunk(self, chunk: Chunk, stats: StackStatistics, squared: bool) -> None:
        """Detect invalid matrices in bulk. The validation of a single matrix raises the error."""
        xp, (minimum, maximum) = self.backend.xp, RANGES[chunk.matrices.dtype]
        tolerances = Tolerances.from_largest(stats.largest, chunk.dtype, squared, chunk.rounding)
        is_valid = (
            xp.isfinite(stats.mean)
            & (xp.maximum(stats.largest_diagonal, -stats.smallest_diagonal) <= tolerances.diagonal)
            & (-stats.smallest <= xp.maximum(tolerances.entry, -stats.smallest_diagonal))
            & (stats.asymmetry <= tolerances.entry)
            & ((stats.largest == 0) | (minimum <= stats.largest) & (stats.largest <= maximum))
        )
        for offset in [] if is_valid.all() else np.flatnonzero(~to_host(is_valid)).tolist():
            index = chunk.get_batch_index(offset)
            values = to_host(chunk.matrices[offset]).astype(chunk.dtype)
            ids = self.ids[index] if self.ids else None
            matrix = DistanceMatrix(values, ids, chunk.rounding, chunk.dtype)
            try:
                Input(matrix, squared=squared, backend="cpu").open(Job("checking a matrix"))
            except InputError as error:
                name = format_matrix_name(index, self.batch_shape)
                raise InputError(f"{name}: {error}") from None


def _create_array_batch(matrix: DistanceMatrix, backend: BackendChoice) -> Batch:
    if matrix.values.ndim < 3:
        raise InputError(
            f"a stack must have shape (count, n, n), not {matrix.values.shape}; "
            "for one matrix, use embed"
        )
    stack = Stack.from_array(matrix.values, backend, "distances")
    n = stack.n
    check_square((n, n))

    def iterate_chunks() -> Iterator[Chunk]:
        for span in stack.split_chunks(np.float64):
            rows = slice(span.start * n, span.stop * n)
            dtype = matrix.input_dtype or stack.array.dtype
            yield Chunk(stack.take_chunk(span), span, rows, dtype, matrix.rounding)

    ids = None if matrix.ids is None else [matrix.ids] * stack.count
    backends = stack.backend, get_output_backend(stack.backend, stack.array)
    return Batch(stack.batch_shape, n, stack.dtype, ids, *backends, iterate_chunks())


def _create_list_batch(items: Sequence[Any], choice: BackendChoice) -> Batch:
    matrices = [_convert_list_item(item, index) for index, item in enumerate(items)]
    groups: dict[tuple[int, np.dtype, float, float, bool], list[int]] = defaultdict(list)
    for index, matrix in enumerate(matrices):
        values, dtype = matrix.values, matrix.input_dtype or matrix.values.dtype
        key = len(values), dtype, get_epsilon(dtype), matrix.rounding, is_on_device(values)
        groups[key].append(index)
    samples = [matrices[indices[0]].values for indices in groups.values()]
    seconds = sum(_estimate_cpu_seconds(len(indices), n) for (n, *_), indices in groups.items())
    backend = choose_backend(choice, *samples, cpu_seconds=seconds)
    sizes = [len(matrix.values) for matrix in matrices]
    starts = np.cumsum([0, *sizes])

    def iterate_chunks() -> Iterator[Chunk]:
        for (n, dtype, _, rounding, on_device), indices in groups.items():
            for span in split_batch(len(indices), n, np.float64, backend, on_device):
                index, arrays = np.array(indices[span]), [matrices[i].values for i in indices[span]]
                stacked = Stack(np.stack(arrays) if on_device else np.array(arrays), backend)
                rows = (starts[index, None] + np.arange(n)).ravel()
                yield Chunk(stacked.take_chunk(slice(len(index))), index, rows, dtype, rounding)

    ids = [matrix.ids for matrix in matrices]
    return Batch(
        (len(matrices),),
        sizes if len(set(sizes)) > 1 else max(sizes, default=0),
        max((get_float_dtype(values.dtype) for values in samples), default=np.dtype(np.float64)),
        ids if any(ids) else None,
        backend,
        get_output_backend(backend, *samples),
        iterate_chunks(),
    )


def _convert_list_item(item: Any, index: int) -> DistanceMatrix:
    """A vector is not taken as condensed: a list of vectors may be the rows of one matrix."""
    try:
        is_array = isinstance(item, list | tuple | np.ndarray) or is_on_device(item)
        values = as_array(item) if is_array else None
        if values is not None and (values.ndim != 2 or type(item) in (list, tuple)):
            matrix = DistanceMatrix(values)
        else:
            matrix = as_distance_matrix(item)
        if len(shape := matrix.values.shape) != 2 or shape[0] != shape[1]:
            raise InputError(f"each item of a list must be a square matrix, not of shape {shape}")
        check_square(shape)
    except InputError as error:
        raise InputError(f"matrix {index}: {error}") from None
    return matrix
