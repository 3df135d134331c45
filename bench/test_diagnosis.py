"""The triangle check and the whole diagnosis, beside the same in plain NumPy or CuPy."""

import numpy as np
import pytest

import gpu_pe
from bench import plain
from bench.matrices import describe_matrix, make_distances
from bench.timing import scale_size
from gpu_pe.analysis.diagnosis.axioms import check_triangles
from gpu_pe.sources.input import Input, Job


def make_non_metric(n, dtype, backend):
    """Squared Bray-Curtis, which violates triangles, and the tolerance that both sides allow."""
    rounding_factor = 1 - float(np.finfo(dtype).eps) ** (2 / 3)
    return make_distances("braycurtis", scale_size(n, 40), dtype, backend) ** 2, rounding_factor


def test_triangles(compare_peers, backend):
    (d, rounding_factor), peer_results = make_non_metric(1201, "float32", backend), []

    def run_check():
        distances = Input(d, backend=backend).open(Job("triangles"))
        return check_triangles(distances, d, np.arange(len(d)))

    peers = {
        "a loop over rows": lambda: peer_results.append(plain.check_triangles(d, rounding_factor))
    }
    result = compare_peers(f"Every triangle, {describe_matrix(d)}", run_check, peers, target=2)
    assert (result.violations, result.worst.excess) == pytest.approx(peer_results[0], 1e-4)


@pytest.mark.parametrize(("n", "dtype"), [(150, "float64"), (701, "float64"), (1501, "float32")])
def test_diagnose(compare_peers, backend, n, dtype):
    (d, rounding_factor), peer_results = make_non_metric(n, dtype, backend), []
    result = compare_peers(
        f"`diagnose`, {describe_matrix(d)}",
        lambda: gpu_pe.diagnose(d, backend=backend),
        {"that loop + `eigvalsh`": lambda: peer_results.append(plain.diagnose(d, rounding_factor))},
        target=2,
    )
    actual = result.triangles.violations, result.negative_fraction[0], bool(result.duplicates)
    assert actual == pytest.approx(peer_results[0], 1e-4)


def test_bounded_diagnosis(compare_peers, backend):
    d = make_non_metric(10_000, "float32", backend)[0]
    job = f"`diagnose`, bounds from a sample, {describe_matrix(d)}"
    assert (
        compare_peers(job, lambda: gpu_pe.diagnose(d, backend=backend), {}).is_proto_euclidean
        is False
    )
