"""The CUDA backend. Importing this package does not import CuPy; its other modules do."""

import functools
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path


@functools.cache
def get_cuda_unavailable_reason() -> str | None:
    """Why the GPU cannot be used, or None if it can."""
    try:
        if find_spec("cupy"):
            configure_kernel_cache()
        import cupy

        cupy.cuda.runtime.getDeviceCount()
        capability = int(cupy.cuda.Device().compute_capability)
    except Exception as error:  # a broken installation raises many exception types
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "CuPy is not installed; install gpu-pe with its extra cuda12 or cuda13"
        return f"CuPy did not start: {' '.join(str(error).split())}"
    if capability < 75:
        return f"the GPU has compute capability {capability / 10}, and the kernels need 7.5"
    return None


def configure_kernel_cache() -> None:
    """Keep CuPy's kernels in memory if its cache directory is read-only or full.

    CuPy would raise an error: on import if it cannot create the directory, or on a compilation.
    """
    try:
        directory = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(bytes(1 << 20))
    except (OSError, RuntimeError):  # RuntimeError: the user has no home directory
        os.environ.update(CUPY_CACHE_DIR=os.curdir, CUPY_CACHE_IN_MEMORY="1")


def get_numba_cuda_unavailable_reason() -> str | None:
    """Why metrics and sparse weights, whose kernels numba-cuda compiles, cannot use the GPU."""
    if find_spec("numba_cuda"):  # the CUDA target built into Numba cannot compile these kernels
        return None
    return (
        "numba-cuda is not installed; the extras cuda12 and cuda13 install it on Python 3.14, "
        "and it has no build for Python 3.15"
    )
