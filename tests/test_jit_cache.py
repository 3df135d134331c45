"""Kernels run, with current code, whatever the state of the disk cache."""

import errno
import importlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numba.core import config

SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 1\n",
    "callee": """
from numba import njit
from sample.constants import (
    OFFSET,
)

@njit
def add_offset(x):
    return x + OFFSET
""",
    "formula": """
from numba.extending import register_jitable

@register_jitable
def scale(x):
    return 2 * x
""",
    "kernels": """
from gpu_pe.backends.jit_cache import attach_cache, compile_cached
from sample import callee

@compile_cached(error_model="numpy")
def increment(x):
    return callee.add_offset(x)

def build_closure(formula, constant):
    def apply(x):
        return formula(x) + constant
    return compile_cached(apply)

def build_cuda_kernel(cuda, constant):
    def fill(out):
        out[0] = constant + callee.OFFSET
    return attach_cache(cuda.jit(fill))
""",
}


def unload_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]
    importlib.import_module("gpu_pe.backends.jit_cache")._hash_sources.cache_clear()


def import_kernels():
    """Import the sample package as a new process would."""
    unload_package()
    return importlib.import_module("sample.kernels")


def run_increment():
    """The result of ``increment(1)``, and whether its code came from the disk cache."""
    kernel = import_kernels().increment
    return kernel(1), bool(kernel.stats.cache_hits)


def run_closure(constant):
    kernel = import_kernels().build_closure(
        importlib.import_module("sample.formula").scale, constant
    )
    return kernel(1), bool(kernel.stats.cache_hits)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def package(tmp_path, monkeypatch):
    directory = tmp_path / "sample"
    directory.mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    yield directory
    unload_package()


def test_second_import_hits_the_cache(package):
    assert [run_increment(), run_increment()] == [(2, False), (2, True)]


def test_each_closure_variant_has_its_own_entry(package):
    results = [run_closure(constant) for constant in (10, 20, 10, 20)]
    assert results == [(12, False), (22, False), (12, True), (22, True)]


@pytest.mark.parametrize(
    ("module", "old", "new"), [("callee", "x +", "x + 5 *"), ("constants", "1", "5")]
)
def test_change_in_an_imported_module_recompiles(package, module, old, new):
    run_increment()
    replace_text(package / f"{module}.py", old, new)
    assert [run_increment(), run_increment()] == [(6, False), (6, True)]


def test_change_in_a_captured_function_recompiles(package):
    run_closure(10)
    replace_text(package / "formula.py", "2 * x", "3 * x")
    assert run_closure(10) == (13, False)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:1000] + bytes([content[1000] ^ 1]) + content[1001:],
    ],
    ids=["empty", "truncated", "flipped bit"],
)
def test_damaged_entry_is_replaced(package, damage):
    run_increment()
    (entry,) = (package / "__pycache__").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run_increment(), run_increment()] == [(2, False), (2, True)]


def test_full_disk_runs_current_code_and_leaves_no_partial_file(package, monkeypatch):
    def write_partially(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run_increment()
    replace_text(package / "constants.py", "1", "5")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    assert [run_increment(), run_increment()] == [(6, False), (6, False)]
    assert len(list((package / "__pycache__").iterdir())) == 1


def test_read_only_installation_and_home(package, monkeypatch):
    def refuse_write(**options):  # permission bits do not apply to root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    imported_while_writable = import_kernels().increment
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse_write)
    assert imported_while_writable(1) == 2
    assert run_increment() == (2, False)
    assert not list(package.parent.rglob("*.nbc"))


@pytest.mark.cuda
def test_cuda_kernel_is_cached_until_a_constant_changes(package):
    from gpu_pe.backends.cuda.jit import cuda

    if config.ENABLE_CUDASIM:
        pytest.skip("the CUDA simulator compiles nothing")

    def run_kernel():
        kernel = import_kernels().build_cuda_kernel(cuda, 10)
        out = importlib.import_module("cupy").zeros(1, np.int64)
        kernel[1, 1](out)
        return int(out[0]), bool(kernel.stats.cache_hits)

    assert [run_kernel(), run_kernel()] == [(11, False), (11, True)]
    replace_text(package / "constants.py", "1", "5")
    assert run_kernel() == (15, False)
