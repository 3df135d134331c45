"""Every kernel compiles for every supported architecture, within its registers on sm_90."""

import io
import re

import numpy as np
import pytest

from tests.nvrtc import ARCHITECTURES, compile_cubin
from tests.ptx import compile_ptx

pytestmark = pytest.mark.compiles


def instantiate(*templates):
    return [template.replace("T", name) for template in templates for name in ("float", "double")]


INSTANCES = {
    "center_batch.cu": instantiate("center_batch<T>"),
    "eigh_batch.cu": instantiate(
        "eigh_batch<T,1,true>", "eigh_batch<T,8,false>", "eigh_batch<T,32,true>"
    ),
    "triangles.cu": instantiate("triangles<T>"),
    "permuted_products.cu": instantiate("permuted_products<T,true>", "permuted_products<T,false>"),
    "row_stats.cu": instantiate("row_stats<T>"),
    "panel_stats.cu": instantiate("panel_stats<T>"),
    "double_center.cu": [*instantiate("double_center<T,double>"), "double_center<float,float>"],
    "extend_basis.cu": instantiate("extend_basis<T>"),
    "validate_matmul.cu": [
        *instantiate("validate_matmul<T,true,false>"),
        "validate_matmul<float,false,true>",
        "validate_matmul<double,false,false,float>",
    ],
    "square_matmul.cu": [
        *instantiate("pack<T>", "unpack<T>", "square_matmul<T,true,false,false>"),
        "square_matmul<float,false,true,true>",
        "square_matmul<float,false,true,false>",
        "square_matmul<double,false,true,false>",
        "square_matmul<double,false,true,false,float>",
    ],
    "wide_matmul.cu": ["wide_matmul<false,true>", "wide_matmul<true,false>"],
    "within_sums.cu": instantiate("within_sums<T,false,8,4>", "within_sums<T,true,4,1>"),
    "quadratic_forms.cu": [
        *instantiate("quantize_triangle<T>"),
        "pack_indicators",
        "sum_quantized_groups",
    ],
    "shuffle_labels.cu": ["shuffle_labels<true>", "shuffle_labels<false>"],
}
# The float32 products fill their register limit with loads in flight.
MAX_SPILL_BYTES = {"square_matmul.cu": 64, "wide_matmul.cu": 16}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("file", INSTANCES)
def test_cuda_sources(file, architecture):
    log = io.StringIO()
    assert compile_cubin(file, INSTANCES[file], architecture, log).code.startswith(b"\x7fELF")
    if architecture == 90:
        spills = map(int, re.findall(r"(\d+) bytes spill", log.getvalue()))
        assert max(spills) <= MAX_SPILL_BYTES.get(file, 0), log.getvalue()


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize(
    ("stored", "work", "layout", "squared"),
    [
        ("float32", "float32", "::1", False),
        ("float32", "float64", ":", True),
        ("float64", "float64", "::1", False),
    ],
)
def test_sparse_kernels(stored, work, layout, squared, architecture):
    pytest.importorskip("numba_cuda")
    from gpu_pe.backends.cuda.sparse_kernels import build_combination_kernel, sum_at_members

    terms = f"{stored}[:, {layout}], int64[::1], uint32[::1]"
    signature = f"void({terms}, {work}[::1], {work}[::1], {work}, {work}, {stored}[:, ::1])"
    ptx = compile_ptx(
        build_combination_kernel(squared, np.dtype(work).type), signature, architecture
    )
    assert ".local" not in ptx  # the sums stay in registers
    assert (".f64" in ptx) == (work == "float64")
    signature = f"void({terms}, float64[::1], int32[::1], boolean, float64, float64[::1])"
    assert ".entry" in compile_ptx(sum_at_members, signature, architecture)
