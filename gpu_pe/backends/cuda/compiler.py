"""Reads and compiles the CUDA C++ kernels. Only compiling needs CuPy."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

import gpu_pe

_PACKAGE = Path(gpu_pe.__file__).parent
# A wheel holds the directory inside the package; a checkout holds it beside.
KERNEL_DIRECTORY = (
    _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"
)


def read_kernel_source(file: str) -> str:
    """A file with its own headers pasted in, since CuPy's disk cache misses edits to headers."""
    text = (KERNEL_DIRECTORY / file).read_text(encoding="utf-8")
    return re.sub(
        r'^#include "(.+)"$', lambda match: read_kernel_source(match[1]), text, flags=re.M
    )


_C_TYPES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}


@functools.cache
def compile_kernel(file: str, name: str, *template: np.dtype | bool | int) -> Any:
    """The kernel ``name<template...>`` from ``kernels/<file>``. No other instance is compiled."""
    import cupy

    arguments = [_C_TYPES[a] if isinstance(a, np.dtype) else str(a).lower() for a in template]
    expression = f"{name}<{','.join(arguments)}>" if template else name
    module = cupy.RawModule(
        code=read_kernel_source(file), options=("-std=c++17",), name_expressions=[expression]
    )
    return module.get_function(expression)
