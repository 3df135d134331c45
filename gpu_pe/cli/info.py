"""Show devices, versions, and why the GPU is or is not used."""

import platform
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import gpu_pe
from gpu_pe.cli.outputs import Summary

_PACKAGES = "numpy", "scipy", "numba", "cupy-cuda12x", "cupy-cuda13x", "cupy", "numba-cuda"


def configure_parser(parser: ArgumentParser) -> None:
    """It has no options of its own."""


def run_command(args: Namespace) -> Summary:
    from importlib.metadata import PackageNotFoundError, version

    from gpu_pe.backends import is_gpu_present
    from gpu_pe.backends.cuda import get_cuda_unavailable_reason, get_numba_cuda_unavailable_reason
    from gpu_pe.backends.cuda.compiler import KERNEL_DIRECTORY
    from gpu_pe.memory import format_bytes, get_available_host_bytes
    from gpu_pe.threads import get_thread_count

    versions = {"python": platform.python_version(), "gpu-pe": gpu_pe.__version__}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    unavailable_reason = get_cuda_unavailable_reason()
    if unavailable_reason and not is_gpu_present():
        unavailable_reason = f"no NVIDIA driver was found, and {unavailable_reason}"
    gpus, cuda_versions = ([], {}) if unavailable_reason else _query_cuda()
    versions |= cuda_versions
    numba_cuda_reason = get_numba_cuda_unavailable_reason() if find_spec("cupy") else None
    thread_count, available_bytes = get_thread_count(), get_available_host_bytes()
    kernels = sorted(path.name for path in KERNEL_DIRECTORY.glob("*.cu"))
    lines = [
        ", ".join(f"{name} {release}" for name, release in versions.items()),
        f"CPU: {thread_count} threads, {format_bytes(available_bytes)} of memory free",
        *(
            f"GPU {index}: {gpu['name']}, compute capability {gpu['compute_capability']}, "
            f"{format_bytes(gpu['memory_bytes'])}"
            for index, gpu in enumerate(gpus)
        ),
        f"The GPU is not used: {unavailable_reason}."
        if unavailable_reason
        else "The GPU is used for jobs that outlast its start-up, or with --backend cuda.",
    ]
    if numba_cuda_reason:
        lines.append(f"Metrics and sparse weights run on the CPU: {numba_cuda_reason}.")
    lines.append(f"CUDA kernels: {len(kernels)} files in {KERNEL_DIRECTORY}")
    fields = {
        "versions": versions,
        "threads": thread_count,
        "free_bytes": available_bytes,
        "gpus": gpus,
        "numba_cuda_unavailable_reason": numba_cuda_reason,
        "gpu_obstacle": unavailable_reason,
        "kernels": kernels,
    }
    return Summary("\n".join(lines), fields)


def _query_cuda() -> tuple[list[dict[str, Any]], dict[str, str]]:
    from cupy.cuda import runtime

    gpus = [
        {
            "name": properties["name"].decode(),
            "compute_capability": f"{properties['major']}.{properties['minor']}",
            "memory_bytes": properties["totalGlobalMem"],
        }
        for properties in map(runtime.getDeviceProperties, range(runtime.getDeviceCount()))
    ]
    encoded_versions = {
        "CUDA driver": runtime.driverGetVersion(),
        "CUDA": runtime.runtimeGetVersion(),
    }
    return gpus, {name: f"{v // 1000}.{v % 1000 // 10}" for name, v in encoded_versions.items()}
