"""Each backend operation against plain float64 NumPy, at sizes that no block divides."""

import numpy as np
import pytest

from gpu_pe.arrays import to_host
from gpu_pe.backends import choose_backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.sources.plan import BAND_ROWS
from tests.sources import force_jit
from tests.spaces import assert_close, make_cityblock

PRECISION = {np.float32: 1e-6, np.float64: 1e-14}
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=["numba", "numpy", pytest.param("cuda", marks=pytest.mark.cuda)])
def compute_backend(request, monkeypatch):
    """Each implementation. NumPy's takes small tiles, on three threads."""
    cpu = "gpu_pe.backends.cpu"
    force_jit(monkeypatch, request.param == "numba")
    monkeypatch.setattr(f"{cpu}.matmul.NARROW_TILE", (20, 90))
    for module in "matmul", "statistics", "centering", "kernels.matmul":
        monkeypatch.setattr(f"{cpu}.{module}.choose_thread_count", lambda _: 3)
    return choose_backend("cuda" if request.param == "cuda" else "cpu")


@dtypes
@pytest.mark.parametrize(
    ("n", "squared"), [(1, False), (64, True), (67, False), (200, False), (523, False)]
)
def test_row_statistics(compute_backend, dtype, n, squared):
    values = make_cityblock(n).astype(dtype)
    squares = (values.astype(float) / 4) ** (1 if squared else 2)
    statistics = compute_backend.compute_row_statistics(
        compute_backend.asarray(values), DistanceScaling(squared, 0.25)
    )
    assert_close(statistics.sums, squares.sum(1), 1e-14)
    assert statistics.norm_squared == pytest.approx((squares**2).sum(), 1e-13)
    assert statistics[2:] == (values.max(), 0, 0)


@dtypes
@pytest.mark.parametrize("position", [(0, 1), (1, 0), (3, 298), (298, 3), (298, 297), (130, 64)])
def test_row_statistics_detect_one_invalid_entry_anywhere(compute_backend, dtype, position):
    values = np.ones((299, 299), dtype)

    def compute_statistics(entry):
        values[position] = entry
        matrix = compute_backend.asarray(values)
        return compute_backend.compute_row_statistics(matrix, DistanceScaling())

    assert compute_statistics(-2)[2:] == (1, -2, 3)
    assert compute_statistics(5)[2:] == (5, 0, 4)
    assert np.isnan(compute_statistics(np.nan).sums).any()
    assert not np.isfinite(compute_statistics(np.inf).sums).all()


@dtypes
@pytest.mark.parametrize(
    ("n", "count", "squared"), [(1, 1, False), (37, 19, True), (324, 3, False), (523, 9, False)]
)
def test_symmetric_product(compute_backend, dtype, n, count, squared):
    values = make_cityblock(n).astype(dtype)
    block = np.random.default_rng(0).normal(size=(count, n)).astype(dtype)
    scaling = DistanceScaling.from_largest(values.max(), squared)
    product = compute_backend.multiply_squared(
        compute_backend.asarray(values), compute_backend.asarray(block), scaling, 0.125, True
    )
    assert product.dtype == dtype
    expected = block @ ((values.astype(float) * scaling.scale) ** (1 if squared else 2) - 0.125)
    assert_close(product, expected, PRECISION[dtype])


@dtypes
@pytest.mark.parametrize("shape", [(1, 5), (261, 30), (19, 1100), (40, 1099)])
def test_product_of_whole_rows_within_a_wider_array(compute_backend, dtype, shape):
    random = np.random.default_rng(1)
    wider = np.full((shape[0], shape[1] + 4), np.nan, dtype)
    wider[:, :-4] = values = random.random(shape).astype(dtype)
    sizes = np.array([[1e-20], [1], [1e20]])
    block = (random.random((3, shape[1])) * sizes).astype(dtype)
    view = compute_backend.asarray(wider)[:, :-4]
    product = to_host(
        compute_backend.multiply_squared(
            view, compute_backend.asarray(block), DistanceScaling(), 0.0, False
        )
    )
    assert_close(
        product / sizes, block @ (values.astype(float) ** 2).T / sizes, 2 * PRECISION[dtype]
    )


@pytest.mark.parametrize("count", [3, 70])
def test_first_rows_represent_their_transpose_too(compute_backend, count):
    rows = BAND_ROWS[compute_backend.name]
    values, block = (
        make_cityblock(rows + 45),
        np.random.default_rng(0).normal(size=(count, rows + 45)),
    )
    scaling = DistanceScaling.from_largest(values.max(), False)
    squares = scaling.compute_squares(values) - 0.125
    squares[rows:, rows:] = 0
    arrays = map(compute_backend.asarray, (values[:rows], block))
    assert_close(
        compute_backend.multiply_squared(*arrays, scaling, 0.125, True), block @ squares, 1e-14
    )


@dtypes
@pytest.mark.parametrize(("count", "thread_count"), [(1, 1), (11, 3), (32, 16), (70, 2)])
@pytest.mark.parametrize("use_jit", [True, False])
def test_statistics_and_product_of_many_tiles(monkeypatch, dtype, count, thread_count, use_jit):
    force_jit(monkeypatch, use_jit)
    monkeypatch.setattr(
        "gpu_pe.backends.cpu.kernels.matmul.choose_thread_count", lambda _: thread_count
    )
    backend, values = choose_backend("cpu"), make_cityblock(1301).astype(dtype)
    block = np.random.default_rng(0).normal(size=(count, 1301)).astype(dtype)
    scaling = DistanceScaling.from_largest(values.max(), False)
    squares = (values.astype(float) * scaling.scale) ** 2
    statistics, product = backend.compute_statistics_and_product(values, block, scaling, 0.125)
    assert_close(statistics.sums, squares.sum(1), 1e-14)
    assert statistics.norm_squared == pytest.approx((squares**2).sum(), 1e-13)
    assert statistics[2:] == (values.max(), 0, 0)
    assert_close(product, block @ (squares - 0.125), PRECISION[dtype])
    np.testing.assert_array_equal(
        product, backend.multiply_squared(values, block, scaling, 0.125, True)
    )
    values[1300, 2], values[2, 700] = np.inf, -np.inf
    statistics, _ = backend.compute_statistics_and_product(values, block, scaling, 0.125)
    assert not np.isfinite(statistics.sums).all()


@dtypes
def test_double_center(compute_backend, dtype):
    random = np.random.default_rng(0)
    values, rows, columns = random.random((11, 531)).astype(dtype), *map(random.random, (11, 531))
    values, terms = compute_backend.asarray(values), map(compute_backend.asarray, (rows, columns))
    result = compute_backend.double_center(values, DistanceScaling(False, 2.0), *terms, 0.5, dtype)
    expected = (rows[:, None] + columns - 4 * to_host(values).astype(float) ** 2) / 2
    assert result.dtype == dtype
    assert_close(result, expected, PRECISION[dtype] / 10)


@pytest.mark.parametrize("counts", [(0, 0, 1), (1, 1, 0), (3, 2, 96), (70, 60, 1), (0, 77, 5)])
def test_inertia(compute_backend, counts):
    n, random = sum(counts), np.random.default_rng(0)
    values = np.repeat([1, -1, 0], counts) * 10 ** random.uniform(-10, 0, n)
    rotation = np.linalg.qr(random.normal(size=(n, n)))[0]
    assert (
        compute_backend.compute_inertia(
            compute_backend.asarray(rotation * values @ rotation.T), 1e-13
        )
        == counts[:2]
    )


@pytest.mark.cuda
@dtypes
def test_the_product_with_the_instructions_of_sm_75(dtype, monkeypatch):
    from gpu_pe.backends.cuda import compiler, matmul

    read_source = compiler.read_kernel_source
    monkeypatch.setattr(
        compiler, "read_kernel_source", lambda name: "#define PORTABLE\n" + read_source(name)
    )
    monkeypatch.setattr(matmul, "compile_kernel", compiler.compile_kernel.__wrapped__)
    test_symmetric_product(choose_backend("cuda"), dtype, 270, 3, False)


@pytest.mark.cuda
@pytest.mark.parametrize("order", "CF")
def test_staged_upload_converts_and_keeps_every_row(order, monkeypatch):
    monkeypatch.setattr("gpu_pe.backends.cuda.transfers.UPLOAD_CHUNK_BYTES", 4096)
    values = np.arange(101 * 67, dtype=">i4").reshape((101, 67), order=order)
    uploaded = choose_backend("cuda").asarray(values, np.float64)
    assert uploaded.flags.c_contiguous
    np.testing.assert_array_equal(uploaded.get(), values)
