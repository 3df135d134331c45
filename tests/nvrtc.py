"""Compiles CUDA C++ for every supported architecture, with no GPU and no driver."""

import pytest

from gpu_pe.backends.cuda.compiler import read_kernel_source

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


def compile_cubin(file, expressions, architecture, log=None):
    """The machine code of the named kernel instances. ``log`` receives the resource report."""
    core = pytest.importorskip("cuda.core")
    from cuda.pathfinder import find_nvidia_header_directory

    headers = [find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    options = core.ProgramOptions(
        arch=f"sm_{architecture}", std="c++17", ftz=True, include_path=headers, ptxas_options="-v"
    )
    program = core.Program(read_kernel_source(file), "c++", options)
    return program.compile("cubin", name_expressions=expressions, logs=log)
