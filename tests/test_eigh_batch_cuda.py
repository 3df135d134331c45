"""The kernel's machine code, and the calls into cuSOLVER above the kernel's sizes."""

import math

import numpy as np
import pytest

from gpu_pe.backends import choose_backend
from gpu_pe.errors import BackendError, ConvergenceError
from gpu_pe.solvers.batched import eigh_batch, eigvalsh_batch
from gpu_pe.sources import batches as stacks
from tests.test_eigh_batch import assert_decomposes, make_symmetric


class StandInLibrary:
    """cuSOLVER's interface, with failures to order."""

    def __init__(self, cupy):
        self.cupy = cupy
        self.status, self.failing, self.counts, self.open = 0, -1, [], 0

    def cusolverDnSetStream(self, handle, stream):
        return 0

    def cusolverDnCreateParams(self, parameters):
        self.open += 1
        return 0

    def cusolverDnDestroyParams(self, parameters):
        self.open -= 1
        return 0

    def cusolverDnXsyevBatched_bufferSize(self, *arguments):
        *problem, device_bytes, host_bytes, _ = arguments
        assert len(problem) == 11
        device_bytes._obj.value, host_bytes._obj.value = 64, 8
        return 0

    def cusolverDnXsyevBatched(self, handle, parameters, job, fill, n, kind, a, lda, *rest):
        _, w, _, _, device_bytes, _, host_bytes, info, count = rest
        assert (fill, lda.value, device_bytes.value, host_bytes.value) == (0, n.value, 64, 8)

        def view(pointer, dtype, *shape):
            shape, cuda = (count.value, *shape), self.cupy.cuda
            size = math.prod(shape) * np.dtype(dtype).itemsize
            memory = cuda.MemoryPointer(cuda.UnownedMemory(pointer.value, size, self), 0)
            return self.cupy.ndarray(shape, dtype, memory)

        real = [np.float32, np.float64][kind]
        column_major = view(a, real, n.value, n.value).swapaxes(1, 2)
        view(w, real, n.value)[:], vectors = self.cupy.linalg.eigh(column_major)
        column_major[:] = vectors if job else np.nan
        view(info, np.int32)[:] = self.cupy.arange(count.value) + sum(self.counts) == self.failing
        self.counts.append(count.value)
        return self.status


@pytest.fixture
def launcher():
    from gpu_pe.backends.cuda import linalg as eigh_batch

    return eigh_batch


@pytest.fixture
def library(launcher, monkeypatch):
    stand_in = StandInLibrary(launcher.cupy)
    monkeypatch.setattr(launcher.cusolver, "load_library", lambda: stand_in)
    monkeypatch.setattr(launcher.cusolver, "_get_handle", int)
    monkeypatch.setattr(launcher, "_LIBRARY_CHUNK_BYTES", 150_000)
    return stand_in


@pytest.mark.cuda
@pytest.mark.parametrize(("n", "dtype"), [(130, "f4"), (90, "f8")])
def test_cusolver_is_called_in_chunks(library, n, dtype):
    stack = make_symmetric(5, n, dtype=dtype) * 1e25
    values, vectors = eigh_batch(stack, backend="cuda")
    assert_decomposes(stack, values, vectors)
    assert (library.counts, library.open) == ([2, 2, 1], 0)
    np.testing.assert_array_equal(eigvalsh_batch(stack, backend="cuda"), values)


@pytest.mark.cuda
def test_cusolvers_status_and_info_are_checked(library):
    library.failing = 3
    with pytest.raises(ConvergenceError, match="matrix 3 did not"):
        eigh_batch(make_symmetric(5, 90), backend="cuda")
    library.status = 7
    with pytest.raises(BackendError, match="cusolverDnXsyevBatched failed with status 7"):
        eigh_batch(make_symmetric(5, 90), backend="cuda")
    assert library.open == 0


@pytest.mark.cuda
def test_cupy_is_the_fallback_for_an_old_cusolver(launcher, monkeypatch):
    def fail_on_zeros(stack):
        if not stack.any(axis=(1, 2)).all():
            raise np.linalg.LinAlgError
        return eigh(stack)

    eigh, stack = launcher.cupy.linalg.eigh, make_symmetric(5, 70)
    monkeypatch.setattr(launcher.cusolver, "load_library", lambda: None)
    monkeypatch.setattr(launcher.cupy.linalg, "eigh", fail_on_zeros)
    assert_decomposes(stack, *eigh_batch(stack, backend="cuda"))
    stack[3] = 0
    with pytest.raises(ConvergenceError, match="matrix 3 did not"):
        eigh_batch(stack, backend="cuda")


@pytest.mark.cuda
def test_low_shared_memory_lowers_the_kernel_size_limit(launcher, monkeypatch):
    monkeypatch.setattr(launcher, "_get_shared_memory_limit", lambda device: 31 << 10)
    monkeypatch.setattr(launcher, "compile_kernel", None)
    stack = make_symmetric(2, 60, dtype="f4")
    assert_decomposes(stack, *eigh_batch(stack, backend="cuda"))


@pytest.mark.cuda
def test_one_compiled_kernel_is_reused_for_a_range_of_sizes(launcher):
    eigh_batch(make_symmetric(1, 9, dtype="f4"), backend="cuda")
    compiled = launcher.compile_kernel.cache_info().misses
    for n in range(10, 17):
        eigh_batch(make_symmetric(1, n, dtype="f4"), backend="cuda")
    assert launcher.compile_kernel.cache_info().misses == compiled


@pytest.mark.cuda
def test_a_stack_exceeding_gpu_memory_is_processed_in_chunks(monkeypatch):
    monkeypatch.setattr(stacks, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(
        "gpu_pe.backends.cuda.backend.CudaBackend.get_available_bytes", lambda self: 10_000
    )
    stack = make_symmetric(100, 4)
    assert (
        max(
            c.stop - c.start
            for c in stacks.Stack(stack, choose_backend("cuda")).split_chunks(float)
        )
        == 9
    )
    assert_decomposes(stack, *eigh_batch(stack, backend="cuda"))
