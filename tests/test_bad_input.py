"""Every invalid input is refused with its cause, its cell and its IDs."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import gpu_pe
from gpu_pe.backends import choose_backend
from gpu_pe.metrics import resolve_metric
from tests.spaces import LINE, STAR, assert_close, make_cityblock

nan, inf = np.nan, np.inf


@pytest.mark.parametrize("function", [gpu_pe.embed, gpu_pe.commonality, gpu_pe.signature])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[0, nan, 1], [nan, 0, 1], [1, 1, 0]], r"2 entries are NaN.*D\[0, 1\] \('a' to 'b'\)"),
        ([[0, 1, 1], [1, 0, 1], [1, inf, 0]], r"1 entry is infinite: D\[2, 1\] \('c' to 'b'\)"),
        ([[0, -1, 3], [-1, 0, 2], [3, 2, 0]], r"negative.*D\[0, 1\] \('a' to 'b'\) = -1"),
        (
            [[0, 0.9, 0.5], [0.3, 0, 0.4], [0.5, 0.4, 0]],
            r"symmetric.*'a' to 'b'\) = 0.9 and .* 0.3",
        ),
        (np.tril(LINE), "only one triangle is filled"),
        ([[0, 1, 3], [1, 0.5, 2], [3, 2, 0]], r"diagonal.*D\[1, 1\] \('b' to 'b'\) = 0.5"),
        ([[1, -0.2, 0.3], [-0.2, 1, 0.5], [0.3, 0.5, 1]], "similarities.*convert"),
        (np.array(LINE) * 1e200, "change the unit"),
    ],
)
def test_invalid_matrices_are_rejected(backend, function, values, message):
    with pytest.raises(gpu_pe.InputError, match=message):
        function(gpu_pe.DistanceMatrix(np.array(values), ("a", "b", "c")), backend=backend)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("value", "word"), [(nan, "NaN"), (-1, "negative"), (99, "symmetric")])
def test_one_bad_cell_in_a_large_matrix(order, value, word):
    distances = np.array(make_cityblock(1500), np.float32, order=order)
    distances[1499, 1450] = value
    with pytest.raises(ValueError, match=rf"{word}.*D\[1499, 1450\]"):
        gpu_pe.embed(distances, backend="cpu")


def test_rounding_is_accepted(backend):
    values = [[0, 0.1 + 0.2, 0.5], [0.3, 1e-9, 0.4], [0.5, 0.4, -2e-16]]
    assert_close(gpu_pe.embed(values, backend=backend).eigenvalues, [0.129641, 0.037025], 1e-5)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((3, 4)), r"square.*\(3, 4\)"),
        (np.zeros((2, 3, 3)), "embed_batch"),
        (np.zeros((0, 0)), "empty"),
        ([[0, 1], [1]], "rectangular"),
        ("distances.csv", "read_distances"),
        (resolve_metric("dtw").prepare_objects([[0], [1, 2]]), "give a metric"),
        ([["0", "x"], ["1", "0"]], "numbers"),
        (np.zeros((2, 2), complex), "real"),
        (scipy.sparse.csr_array(LINE), "dense"),
        (np.ma.masked_equal(LINE, 3), "NaN"),
    ],
)
def test_non_matrices_are_rejected(values, message):
    with pytest.raises(gpu_pe.InputError, match=message):
        gpu_pe.embed(values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_components": 0}, "n_components"),
        ({"n_components": 2.5}, "n_components"),
        ({"select": "largest"}, "select"),
        ({"backend": "gpu"}, "backend"),
        ({"tol": 0.0}, "tol"),
        ({"seed": -1}, "seed"),
        ({"center": 4}, "index 4, but there are 4"),
        ({"center": "hub"}, "no IDs"),
        ({"center": [0.5, 0.5]}, "4 weights"),
        ({"center": [0.5, 0.5, 0.5, 0]}, "sum is 1.5"),
        ({"center": [1, nan, 0, 0]}, "weight 1 is nan"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(gpu_pe.InputError, match=message):
        gpu_pe.embed(STAR, **options)


def test_a_job_exceeding_available_memory_is_rejected_before_reading(backend):
    huge = np.broadcast_to(np.float32(nan), (10**6, 10**6))
    with pytest.raises(gpu_pe.TooLargeError, match=r"1,000,000 objects needs \d+ TB"):
        gpu_pe.embed(huge, None, backend=backend)
    with pytest.raises(gpu_pe.TooLargeError, match=r"1,000,000 objects needs \d+ TB"):
        gpu_pe.commonality(huge, backend=backend)


def test_a_missing_cupy_is_reported(monkeypatch):
    monkeypatch.setattr(
        "gpu_pe.backends.get_cuda_unavailable_reason", lambda: "CuPy is not installed"
    )
    with pytest.raises(gpu_pe.BackendError, match="CuPy is not installed"):
        gpu_pe.embed(STAR, backend="cuda")
    monkeypatch.setattr("gpu_pe.backends.is_gpu_present", lambda: True)
    with pytest.warns(UserWarning, match="a GPU is present.*CuPy is not installed"):
        assert choose_backend("auto", cpu_seconds=100).name == "cpu"


@pytest.mark.parametrize("n", [300, 2100])
def test_a_short_job_imports_no_large_library(n):
    script = (
        "from gpu_pe.backends import BackendRequest; b = BackendRequest('cpu', is_one_shot=True);"
        f"import sys, numpy, gpu_pe; x = numpy.arange({n}.);"
        "e = gpu_pe.embed(abs(x - x[:, None]), backend=b);"
        "assert abs(e.eigenvalues / (x.var() * len(x)) - 1) < 1e-12;"
        "e.project(x, backend=b);"
        "print({'cupy', 'numba', 'scipy', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
