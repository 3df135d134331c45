"""The metric kernels compile for a GPU, in the right precision with their strips in registers."""

import io
import math
import re

import pytest

from gpu_pe.errors import InputError
from gpu_pe.metrics import reductions, resolve_metric
from gpu_pe.metrics.reductions import Reduction
from tests.nvrtc import ARCHITECTURES, compile_cubin
from tests.ptx import compile_ptx

pytestmark = pytest.mark.compiles

QUEUE = "Tuple((int32[::1], int64))"


@pytest.fixture(scope="module")
def kernels():
    pytest.importorskip("numba_cuda")
    from gpu_pe.backends.cuda import pairwise_kernels

    return pairwise_kernels


def format_object_types(value):
    columns = f"Tuple(({value}[:, ::1], int64[::1], int64[:, ::1]))"
    return f"Tuple(({value}[::1], int64[::1])), {columns}, {QUEUE}"


def format_reduction_signature(dtype):
    table, scalars = f"{dtype}[:, ::1]", f"{dtype}[::1]"
    return f"void({table}, {table}, int64, int64, {table}, {scalars}, {scalars})"


def check_ptx(ptx, dtype="float32"):
    assert "ld.local" not in ptx
    if dtype == "float32":
        assert not re.search(r"(add|sub|mul|fma|div|min|max|abs|sqrt)[.\w]*\.f64", ptx)


@pytest.mark.parametrize(
    ("reduction", "dtype", "architecture"),
    [
        (Reduction(reductions.add_difference, reductions.divide_by_sums), "float32", 90),
        (Reduction(reductions.add_square, reductions.take_root), "float32", 75),
        (Reduction(reductions.add_square, reductions.halve_total), "float32", 90),
        (Reduction(reductions.add_sum), "float32", 80),
        (Reduction(reductions.keep_max_difference), "float32", 86),
        (Reduction(reductions.count_unequal), "float32", 89),
        (Reduction(reductions.add_relative_difference), "float32", 100),
        (Reduction(reductions.add_square), "float64", 120),
    ],
)
def test_reduction(kernels, reduction, dtype, architecture):
    check_ptx(
        compile_ptx(
            kernels.build_reduction_kernel(reduction),
            format_reduction_signature(dtype),
            architecture,
        ),
        dtype,
    )


def test_jensen_shannon(kernels):
    """Its logarithms are too long to unroll, so its totals are not held in registers."""
    reduction = Reduction(reductions.add_divergence, reductions.halve_total)
    kernel = kernels.build_reduction_kernel(reduction)
    assert "div.rn.f64" in compile_ptx(kernel, format_reduction_signature("float64"))


@pytest.mark.parametrize(
    ("has_all_options", "dtype"), [(False, "float32"), (True, "float32"), (False, "float64")]
)
def test_dtw(kernels, has_all_options, dtype):
    signature = (
        f"void({format_object_types(dtype)}, {dtype}[:, ::1], {dtype}[:, :, ::1], int64, int64)"
    )
    check_ptx(
        compile_ptx(kernels.build_dtw_kernel(has_all_options, has_all_options), signature), dtype
    )


@pytest.mark.parametrize("local", [False, True])
def test_alignment(kernels, local):
    extra_types = "float32[:, ::1], float32[:, :, ::1], Tuple((float32[::1], float32, float32))"
    check_ptx(
        compile_ptx(
            kernels.build_alignment_kernel(local),
            f"void({format_object_types('uint8')}, {extra_types})",
        )
    )


@pytest.mark.parametrize(("bits", "letter"), [(7, "uint8"), (21, "uint32")])
def test_levenshtein(kernels, bits, letter):
    signature = f"void({format_object_types(letter)}, float64[:, ::1], uint8[:, :, ::1])"
    check_ptx(compile_ptx(kernels.build_levenshtein_kernel(bits), signature))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_overlap(architecture):
    variants = "true,false", "false,false", "false,true"
    names = [f"accumulate_dense<{variant}>" for variant in variants]
    names += [f"accumulate_sparse<{t},{v}>" for t in ("float", "double") for v in variants]
    log = io.StringIO()
    assert compile_cubin("overlap.cu", names, architecture, log).code.startswith(b"\x7fELF")
    if architecture == 90:
        assert set(re.findall(r"(\d+) bytes spill", log.getvalue())) == {"0"}, log.getvalue()


def compile_function(kernels, function, extra_types):
    rows, metric = "Tuple((float64[::1], int64[::1]))", resolve_metric(function)
    signature = f"void({rows}, {rows}, {QUEUE}, float64[:, ::1], float64[:, :, ::1], {extra_types})"
    with metric.translate_errors("GPU", "advice"):
        return compile_ptx(kernels.build_function_kernel(metric), signature)


def test_function(kernels):
    def first(a, b):
        return math.sqrt(abs(a[0] - b[0]))

    def weighted(a, b, scratch, weight=2.0):
        scratch[0] = abs(a[0] - b[0])
        return math.sqrt(weight * scratch[0])

    assert "sqrt" in compile_function(kernels, first, "Tuple(())")
    assert "sqrt" in compile_function(kernels, weighted, "UniTuple(float64, 1)")


def test_allocating_function_raises_input_error(kernels):
    def allocating(a, b):
        return abs(a - b).sum()

    with pytest.raises(InputError, match="cannot compile the metric allocating for the GPU"):
        compile_function(kernels, allocating, "Tuple(())")
