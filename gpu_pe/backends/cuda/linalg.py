"""Dense symmetric eigenproblems, inertia and Cholesky factorizations."""

import functools

import cupy
import cupyx
import numpy as np

from gpu_pe.arrays import Array, ceil_div, count_signs, get_row_pitch
from gpu_pe.backends import orthogonalization
from gpu_pe.backends.cuda import cusolver
from gpu_pe.backends.cuda.compiler import compile_kernel
from gpu_pe.backends.cuda.matmul import BLOCK_WIDTH
from gpu_pe.errors import BackendError, ConvergenceError
from gpu_pe.threads import split_range


def eigh(matrix: Array, vectors: bool) -> tuple[Array, Array | None]:
    try:
        with cupyx.errstate(linalg="raise"):  # else a failure is silent
            return cupy.linalg.eigh(matrix) if vectors else (cupy.linalg.eigvalsh(matrix), None)
    except np.linalg.LinAlgError as error:
        raise ConvergenceError(f"cuSOLVER's eigensolver failed: {error}") from None
    except RuntimeError as error:  # CUDA 12 refuses sizes above about 25,000
        raise BackendError(
            f"cuSOLVER refused a matrix of order {len(matrix):,} ({error}); "
            "ask for fewer axes, or use backend='cpu'"
        ) from None


def compute_inertia(matrix: Array, tolerance: float) -> tuple[int, int]:
    return count_signs(eigh(matrix, False)[0], tolerance)


def is_positive_definite(matrix: Array) -> bool:
    try:
        with cupyx.errstate(linalg="raise"):  # otherwise a failure is silent
            cupy.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True


MAX_SWEEPS = 30  # for each eigenvalue, as in LAPACK; under 2 are usual
_PACK_BYTES, _WARP = 16, 32
_LIBRARY_CHUNK_BYTES = 1 << 27  # its workspace is several times this


def eigh_batch(stack: Array, values: Array, vectors: Array | None) -> int | None:
    """Our kernel while the matrices fit in shared memory, otherwise cuSOLVER."""
    count, n = values.shape
    for array in stack, values, values if vectors is None else vectors:
        if array.dtype != stack.dtype or not array.flags.c_contiguous:
            raise TypeError("eigh_batch takes C-contiguous arrays of one dtype")
    pack_count = ceil_div(n * stack.itemsize, _PACK_BYTES)
    shared_bytes = (pack_count * _PACK_BYTES // stack.itemsize + 4) * _WARP * _PACK_BYTES
    limit = _get_shared_memory_limit(cupy.cuda.get_device_id())
    if pack_count > _WARP or shared_bytes > limit:
        return _solve_with_library(stack, values, vectors)

    lanes = 1 << (pack_count - 1).bit_length()
    kernel = compile_kernel("eigh_batch.cu", "eigh_batch", stack.dtype, lanes, vectors is not None)
    if shared_bytes > kernel.max_dynamic_shared_size_bytes:
        kernel.max_dynamic_shared_size_bytes = limit
    failure = cupy.zeros(1, np.uint64)
    sizes = np.int64(count), np.int32(n), np.int32(MAX_SWEEPS * n)
    outputs = values, values if vectors is None else vectors, failure
    blocks = ceil_div(count, _WARP // lanes)
    kernel((blocks,), (_WARP,), (stack, *sizes, *outputs), shared_mem=shared_bytes)
    index_from_end = int(failure.get()[0])
    return count - index_from_end if index_from_end else None


@functools.cache
def _get_shared_memory_limit(device: int) -> int:
    """The most that lets two blocks share a multiprocessor; the driver keeps 1 KiB for each."""
    return cupy.cuda.Device(device).attributes["MaxSharedMemoryPerMultiprocessor"] // 2 - 1024


def _solve_with_library(stack: Array, values: Array, vectors: Array | None) -> int | None:
    """The library sees whole, finite, symmetric matrices whose largest entry is near 1."""
    count, n = values.shape
    lower, info = cupy.tri(n, dtype=bool), np.finfo(stack.dtype)
    for chunk in split_range(count, _LIBRARY_CHUNK_BYTES // stack[0].nbytes):
        matrices = cupy.ascontiguousarray(
            cupy.where(lower, stack[chunk], stack[chunk].swapaxes(1, 2))
        )
        largest = cupy.abs(matrices).max(axis=(1, 2))
        finite = cupy.isfinite(largest)
        exponents = cupy.frexp(cupy.where(finite, largest, 1))[1].clip(info.minexp, -info.minexp)
        scales = cupy.ldexp(cupy.ones_like(largest), exponents)
        matrices /= scales[:, None, None]
        cupy.copyto(matrices, 0, where=~finite[:, None, None])
        solve = cusolver.run_syev_batched if cusolver.load_library() else _solve_with_cupy
        converged = solve(matrices, values[chunk], vectors is not None)
        values[chunk] *= scales[:, None]
        is_solved = (finite & converged & cupy.isfinite(values[chunk]).all(axis=1)).get()
        if not is_solved.all():
            return chunk.start + int(is_solved.argmin())
        if vectors is not None:
            vectors[chunk] = matrices.swapaxes(1, 2)
    return None


def _solve_with_cupy(matrices: Array, values: Array, with_vectors: bool) -> Array:
    """Stands in for `cusolver.syev_batched`."""
    try:
        with cupyx.errstate(linalg="raise"):
            if with_vectors:
                values[:], vectors = cupy.linalg.eigh(matrices)
                matrices[:] = vectors.swapaxes(1, 2)
            else:
                values[:] = cupy.linalg.eigvalsh(matrices)
    except np.linalg.LinAlgError:  # which does not say for which matrix
        if len(matrices) == 1:
            return cupy.zeros(1, bool)
        halves = split_range(len(matrices), ceil_div(len(matrices), 2))
        return cupy.concatenate(
            [_solve_with_cupy(matrices[h], values[h], with_vectors) for h in halves]
        )
    return cupy.ones(len(matrices), bool)


def extend_basis(basis: Array, block: Array, noise: Array, projection: Array) -> None:
    width, n = block.shape
    if width != BLOCK_WIDTH:
        orthogonalization.extend_basis(basis, block, noise, projection)
        return
    arguments = (
        *(basis, np.int32(len(basis) - width), n, cupy.ascontiguousarray(block, basis.dtype)),
        *(noise, get_row_pitch(noise), orthogonalization.get_relative_noise(block)),
        *(orthogonalization.MIN_NOISE, 1 - orthogonalization.SHRINKAGE * width),
        *(cupy.zeros((4, len(basis), width)), projection, get_row_pitch(projection)),
    )
    kernel = compile_kernel("extend_basis.cu", "extend_basis", basis.dtype)
    for stage in range(5):
        kernel((ceil_div(n, 128),), (256,), (np.int32(stage), *arguments))
