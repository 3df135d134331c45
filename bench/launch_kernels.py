"""A small launch of every CUDA kernel, at sizes that no block divides, for compute-sanitizer."""

import functools
import re

import cupy
import numpy as np

import gpu_pe
from bench.timing import scale_size
from gpu_pe.backends import choose_backend
from gpu_pe.backends.cuda import compiler, get_numba_cuda_unavailable_reason
from gpu_pe.backends.scaling import DistanceScaling
from tests.spaces import make_cityblock, make_points


def launch_raw_kernels(n, dtype):
    backend, random = choose_backend("cuda"), np.random.default_rng(0)
    values = cupy.asarray(make_cityblock(n), dtype)
    scaling, labels = DistanceScaling.from_largest(float(values.max()), False), np.arange(n) % 3
    block = cupy.asarray(random.normal(size=(70, n)), dtype)
    gpu_pe.embed(values, 2, tol=0.1)
    gpu_pe.commonality(values)
    backend.compute_panel_statistics(values[:9], 0, scaling, cupy.ones(n, np.uint64))
    backend.multiply_squared(values[:9], block[:3], scaling, 0.0, False)
    backend.compute_statistics_and_product(values, block[:19].astype(float), scaling, 0.0)
    backend.multiply_squared_wide(values, block, scaling, True)
    backend.count_triangle_violations(values[:9], values[:70], values[:9, :70])
    arrays = (cupy.asarray(a, np.int32) for a in (labels, np.arange(n), np.zeros(n)))
    permuted = backend.shuffle_labels(*arrays, 1, 0, 67)
    backend.compute_within_sums(values[:70], permuted, scaling, 0)
    backend.compute_within_sums(values[:70], permuted[:, :3], scaling, 0)
    backend.estimate_quadratic_forms(values, permuted, np.bincount(labels), scaling, 1.0, 0)
    backend.sum_permuted_products(values, values, cupy.asarray([random.permutation(n)], np.int32))
    for size in 3, 13, 45:
        gpu_pe.embed_batch(cupy.stack([values[:size, :size]] * 3))
        gpu_pe.eigh_batch(cupy.stack([values[:size, :size]] * 3))


def launch_metric_kernels():
    # UniFrac has prevalent branches for the dense kernel, and rare ones for the sparse kernel.
    taxa = [f"t{index}" for index in range(70)]
    newick = functools.reduce(lambda clade, taxon: f"({clade}:1,{taxon}:2)", taxa) + ";"
    params = {"tree": gpu_pe.Tree.from_newick(newick), "taxa": taxa}
    for metric in "weighted_unifrac", "unweighted_unifrac":
        gpu_pe.pairwise_distances(np.eye(70), metric=metric, metric_params=params, backend="cuda")
    points, sequences = make_points(9), ["ARND", "RN", "DNAR"]
    gpu_pe.affine_squared_distances(
        make_cityblock(9), gpu_pe.coaxial_weights(9, 0, 1, 0.5), backend="cuda"
    )
    for metric, objects in (
        ("canberra", points),
        ("dtw", points),
        ("levenshtein", sequences),
        ("local_alignment", sequences),
    ):
        gpu_pe.pairwise_distances(objects, metric=metric, backend="cuda")


def main():
    # Without the memory pool every array is an allocation, whose bounds memcheck knows.
    if not hasattr(cupy, "__cuda_on_cpu__"):
        cupy.cuda.set_allocator(None)
    launched, raw_module = set(), cupy.RawModule

    def record_module(**options):
        launched.update(name.partition("<")[0] for name in options.get("name_expressions", ()))
        return raw_module(**options)

    cupy.RawModule = record_module
    for n, dtype in (scale_size(301, 259), np.float32), (260, np.float32), (259, np.float64):
        launch_raw_kernels(n, dtype)
    has_metrics = not get_numba_cuda_unavailable_reason()
    if has_metrics:
        launch_metric_kernels()
    cupy.cuda.Device().synchronize()
    paths = compiler.KERNEL_DIRECTORY.glob("*.cu")
    sources = "".join(path.read_text() for path in paths if has_metrics or path.stem != "overlap")
    declared = set(re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)\(", sources))
    assert declared <= launched, f"not launched: {declared - launched}"
    print(f"launched {len(declared)} CUDA C++ kernels")


if __name__ == "__main__":
    main()
