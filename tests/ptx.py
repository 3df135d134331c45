"""Compiles Numba kernels to PTX with no GPU and no driver."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest


def compile_ptx(kernel, signature, architecture=90):
    """The PTX of a ``cuda.jit`` kernel, for a tuple of Numba types or its text."""
    pytest.importorskip("numba_cuda")
    if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        pytest.skip("Numba's simulator compiles nothing")
    from gpu_pe.backends.cuda.jit import cuda

    capability = divmod(architecture, 10)
    device = SimpleNamespace(compute_capability=capability)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=device):
        return cuda.compile_ptx(kernel.py_func, signature, cc=capability)[0]
