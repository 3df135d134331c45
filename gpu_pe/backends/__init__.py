"""The CPU and CUDA backends, and the choice between them."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from gpu_pe.arrays import is_on_device
from gpu_pe.backends.base import Backend
from gpu_pe.backends.cpu import JIT_LOAD_SECONDS, CpuBackend
from gpu_pe.backends.cuda import get_cuda_unavailable_reason, get_numba_cuda_unavailable_reason
from gpu_pe.errors import BackendError, InputError

__all__ = [
    "Backend",
    "BackendChoice",
    "BackendRequest",
    "CpuBackend",
    "choose_backend",
    "get_backend_name",
    "is_gpu_present",
]

# The estimated CPU time above which "auto" selects the GPU: in a library call, and in a command,
# which also pays for starting CUDA.
_MIN_GPU_SECONDS, _MIN_ONE_SHOT_GPU_SECONDS = 0.05, 1.0


class BackendRequest(NamedTuple):
    """A backend's name. A one-shot process runs one job, so start-up time counts against it."""

    name: str
    is_one_shot: bool = False


type BackendChoice = str | BackendRequest | Backend


def is_gpu_present() -> bool:
    """Whether NVIDIA's driver reports a GPU, with or without CuPy."""
    return Path("/dev/nvidiactl").exists() or Path("/usr/lib/wsl/lib/libcuda.so").exists()


def get_backend_name(choice: BackendChoice) -> str:
    return choice.name if isinstance(choice, Backend | BackendRequest) else choice


def choose_backend(
    choice: BackendChoice,
    *inputs: Any,
    cpu_seconds: float = 0.0,
    numpy_seconds: float = 0.0,
    needs_numba_cuda: bool = False,
) -> Backend:
    """Resolve "cpu", "cuda" or "auto". The result does not depend on earlier calls.

    Parameters
    ----------
    *inputs
        "auto" selects the GPU if one of these arrays is on it.
    cpu_seconds
        The job's estimated time on the CPU. "auto" selects the GPU for a long job.
    numpy_seconds
        The estimated time of all its operations that have Numba kernels, if NumPy ran them. A
        one-shot process loads the kernels only if this, or one operation, outlasts loading them.
    needs_numba_cuda
        Whether the job computes a metric or multiplies by sparse weights.
    """
    if isinstance(choice, Backend):
        return choice
    name, is_one_shot = choice if isinstance(choice, BackendRequest) else (choice, False)
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"backend must be 'auto', 'cpu' or 'cuda', not {name!r}")
    is_short = is_one_shot and numpy_seconds < JIT_LOAD_SECONDS
    cpu = CpuBackend(JIT_LOAD_SECONDS if is_short else None)
    is_required = name == "cuda" or any(map(is_on_device, inputs))
    min_gpu_seconds = _MIN_ONE_SHOT_GPU_SECONDS if is_one_shot else _MIN_GPU_SECONDS
    if name == "cpu" or (not is_required and cpu_seconds < min_gpu_seconds):
        return cpu
    reason = get_cuda_unavailable_reason()
    if not reason and needs_numba_cuda:
        reason, is_required = get_numba_cuda_unavailable_reason(), name == "cuda"
    if not reason:
        from gpu_pe.backends.cuda.backend import CudaBackend

        return CudaBackend()
    if is_required:
        raise BackendError(f"the CUDA backend cannot run: {reason}")
    if is_gpu_present() and cpu_seconds >= _MIN_ONE_SHOT_GPU_SECONDS:
        warnings.warn(f"a GPU is present, but this job runs on the CPU: {reason}", stacklevel=3)
    return cpu
