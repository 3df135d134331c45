import tracemalloc

import numpy as np
import pandas as pd
import pytest

from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.errors import ConvergenceError, InputError, TooLargeError
from gpu_pe.geometry.batch import embed_batch
from gpu_pe.geometry.embed import embed
from gpu_pe.sources import batches
from gpu_pe.sources.distance_matrix import DistanceMatrix
from tests.sources import force_jit

LINE = np.array([[0.0, 1, 3], [1, 0, 2], [3, 2, 0]])
BENT = np.array([[0.0, 1, 3], [1, 0, 1], [3, 1, 0]])
STAR = np.array([[0.0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]])


def minkowski(*shape, p=1, dimensions=4, seed=0):
    points = np.random.default_rng(seed).random((*shape, dimensions))
    return np.linalg.norm(points[..., :, None, :] - points[..., None, :, :], p, axis=-1)


def assert_agrees(batch, matrices, n_components=None, **options):
    for index, matrix in matrices:
        single = embed(matrix, n_components, backend="cpu", **options)
        k, actual, expected = len(single.eigenvalues), batch.signature[index], single.signature
        assert (actual.positive, actual.negative, actual.zero, actual.exact) == (
            expected.positive, expected.negative, expected.zero, expected.exact,
        )  # fmt: skip
        assert actual.tolerance == pytest.approx(expected.tolerance, rel=1e-4, abs=0)
        values, points = batch.eigenvalues[index], batch.coordinates[index]
        np.testing.assert_allclose(values[:k], single.eigenvalues, rtol=0, atol=1e-6 * single.norm)
        np.testing.assert_allclose(
            points[:, :k], single.coordinates, rtol=0, atol=1e-6 * single.norm**0.5
        )
        np.testing.assert_allclose(batch.explained[index][:k], single.explained, atol=1e-6)
        assert not values[k:].any()
        assert not points[:, k:].any()


def test_closed_forms(backend):
    batch = embed_batch(np.array([LINE, BENT, np.zeros((3, 3))]), 4, backend=backend)
    expected = [[14 / 3, 0, 0, 0], [9 / 2, -5 / 6, 0, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(batch.eigenvalues, expected, rtol=1e-13)
    np.testing.assert_allclose(batch.coordinates[0, :, 0], [-4 / 3, -1 / 3, 5 / 3])
    assert batch.signs.tolist() == [[1, 0, 0, 0], [1, -1, 0, 0], [0, 0, 0, 0]]
    assert batch.signature.positive.tolist() == [1, 1, 0]
    assert batch.signature.negative.tolist() == [0, 1, 0]
    assert batch.signature.zero.tolist() == [2, 1, 3]
    assert str(batch.signature[1]) == "1 positive, 1 negative, 1 zero"
    assert not np.signbit(batch.coordinates[:, :, 2:]).any()
    assert batch.explained[2].tolist() == [0] * 4
    assert (batch.coordinates.shape, batch.backend, batch.ids) == ((3, 3, 4), backend, None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "n"), [(3, 1), (3, 2), (70, 5), (21, 13), (3, 45), (2, 70)])
def test_agrees_with_embed(backend, count, n, dtype):
    stack = minkowski(count, n).astype(dtype)
    stack.flags.writeable = False
    batch = embed_batch(stack, 6, backend=backend)
    assert (batch.coordinates.dtype, batch.eigenvalues.dtype) == (dtype, np.float64)
    assert_agrees(batch, enumerate(stack), 6)


@pytest.mark.parametrize("options", [{"select": "positive"}, {"squared": True}])
def test_options_agree_with_embed(backend, options):
    stack = minkowski(9, 11, p=np.inf)
    assert_agrees(embed_batch(stack, backend=backend, **options), enumerate(stack), **options)


@pytest.mark.parametrize("options", [{}, {"select": "positive"}, {"squared": True}])
def test_a_checked_float32_decomposition_agrees_with_embed(backend, options, monkeypatch):
    force_jit(monkeypatch)
    angles = np.arange(48) * (2 * np.pi / 48)
    near_circle = np.c_[np.cos(angles), 1.0001 * np.sin(angles)]  # two close eigenvalues
    stack = [
        *minkowski(48 if backend == "cpu" else 2, 48),
        *minkowski(2, 48, p=2, dimensions=2),  # fewer axes than requested
        np.linalg.norm(near_circle[:, None] - near_circle, axis=2) + 1e-4 * minkowski(48),
        *(unit * minkowski(48) for unit in (0, 1e-25, 1e25)),
    ]
    stack = np.array(stack, np.float32)
    batch = embed_batch(stack, 4, backend=backend, **options)
    assert_agrees(batch, enumerate(stack), 4, **options)


def test_only_matrices_that_fail_the_check_are_decomposed_in_float64(monkeypatch):
    calls, eigh_batch = [], CpuBackend.eigh_batch

    def record_call(backend, stack, values, vectors):
        if vectors is not None:
            calls.append((len(stack), stack.dtype))
        return eigh_batch(backend, stack, values, vectors)

    monkeypatch.setattr(CpuBackend, "eigh_batch", record_call)
    stack = np.array([*minkowski(5, 48), 1 - np.eye(48)], np.float32)  # a repeated eigenvalue
    embed_batch(stack, 2, backend="cpu")
    assert calls == [(6, np.float32), (1, np.float64)]


def test_matrices_wider_than_a_block_agree_with_embed(backend):
    stack = minkowski(2, 260)
    batch = embed_batch(stack, backend=backend)
    assert_agrees(batch, enumerate(stack))


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 1e-25), ("f4", 1e25), ("f8", 1e-130), ("f8", 1e130), ("i2", 5000)]
)
def test_each_matrix_has_its_own_unit(backend, dtype, unit):
    stack = np.array([BENT * unit, BENT], dtype)
    batch = embed_batch(stack, backend=backend)
    np.testing.assert_allclose(batch.eigenvalues / [[unit**2], [1]], [[4.5, -5 / 6]] * 2, rtol=1e-6)
    assert_agrees(batch, enumerate(stack))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "dimensions"), [(3, 1), (4, 2), (6, 3), (13, 2), (40, 3)])
def test_rounding_never_makes_an_axis(backend, n, dimensions, dtype):
    count = (200_000 if backend == "cpu" else 4000) // n**2
    stack = minkowski(count, n, p=2, dimensions=dimensions).astype(dtype)
    batch = embed_batch(stack, backend=backend)
    assert batch.coordinates.shape == (count, n, dimensions)
    assert not batch.signature.negative.any()


def test_all_axes_reconstruct_the_distances(backend):
    stack = minkowski(2, 150 if backend == "cpu" else 5, 12, p=np.inf)
    batch = embed_batch(stack, backend=backend)
    differences = batch.coordinates[..., :, None, :] - batch.coordinates[..., None, :, :]
    rebuilt = (differences**2 * batch.signs[..., None, None, :]).sum(axis=-1)
    np.testing.assert_allclose(rebuilt, stack**2, atol=1e-13)
    assert batch.signature[1].negative.shape == stack.shape[1:2]


def test_a_later_chunk_may_have_more_axes(backend, monkeypatch):
    monkeypatch.setattr(batches, "CHUNK_BYTES", 1000)
    stack = np.concatenate([minkowski(5, 7, dimensions=1), minkowski(4, 7)])
    batch = embed_batch(stack, backend=backend)
    assert batch.coordinates.shape == (9, 7, 6)
    assert_agrees(batch, enumerate(stack))


def test_rounded_and_slightly_asymmetric_input_agrees_with_embed(backend):
    stack = minkowski(4, 12, p=2, dimensions=2).round(4)
    batch = embed_batch(DistanceMatrix(stack, rounding=1e-4), 4, backend=backend)
    assert not batch.signature.negative.any()
    assert_agrees(
        batch, [(i, DistanceMatrix(single, rounding=1e-4)) for i, single in enumerate(stack)], 4
    )
    stack = minkowski(4, 6).astype(np.float32)
    stack[:, 1, 4] *= np.float32(1 + 1e-6)
    stack[:, 2, 2] = -1e-4
    assert_agrees(embed_batch(stack, 3, backend=backend), enumerate(stack), 3)


def test_a_list_of_different_sizes_and_kinds(backend, monkeypatch):
    monkeypatch.setattr(batches, "CHUNK_BYTES", 500)
    frame = pd.DataFrame(BENT, index=list("abc"), columns=list("abc"))[list("cab")]
    matrices = [
        LINE.tolist(),
        *minkowski(3, 5),
        frame,
        minkowski(9).astype("f4"),
        [[0]],
        minkowski(5),
    ]
    batch = embed_batch(matrices, 3, backend=backend)
    assert [single.shape for single in batch.coordinates] == [
        (n, 3) for n in (3, 5, 5, 5, 3, 9, 1, 5)
    ]
    assert batch.ids == [None] * 4 + [("a", "b", "c")] + [None] * 3
    assert_agrees(batch, enumerate(matrices), 3)


def test_a_narrow_numpy_integer_counts_the_axes():
    assert embed_batch(minkowski(40, 9), np.uint8(3)).coordinates.shape == (40, 9, 3)


def test_a_list_of_one_size_gives_an_array(backend):
    assert embed_batch([LINE, BENT], backend=backend).coordinates.shape == (2, 3, 2)


@pytest.mark.parametrize(
    ("stack", "k", "shape"),
    [
        (np.empty((0, 3, 3)), 2, (0, 3, 2)),
        ([], 2, (0, 0, 2)),
        (np.zeros((2, 3, 3)), None, (2, 3, 0)),
    ],
)
def test_empty_and_zero_stacks(backend, stack, k, shape):
    batch = embed_batch(stack, k, backend=backend)
    assert batch.coordinates.shape == shape
    assert len(batch.signature) == shape[0]


@pytest.mark.parametrize(
    ("cells", "value", "message"),
    [
        (([1, 2], [2, 1]), np.nan, r"2 entries are NaN: the first is D\[1, 2\]"),
        (([1], [2]), np.inf, "infinite"),
        (([1, 2], [2, 1]), -1, r"negative.*D\[1, 2\]"),
        (([1], [3]), 9, r"symmetric, but D\[1, 3\]"),
        (([3], [1]), 9, r"symmetric, but D\[1, 3\]"),
        (([2], [2]), 0.1, r"diagonal.*D\[2, 2\]"),
        (([2], [2]), -0.1, r"diagonal.*D\[2, 2\]"),
        ((range(4), range(4)), 2, "similarities"),
        (([1, 2], [2, 1]), 1e200, "change the unit"),
    ],
)
def test_an_invalid_matrix_is_named(backend, monkeypatch, cells, value, message):
    monkeypatch.setattr(batches, "CHUNK_BYTES", 500)
    stack = np.tile(STAR, (2, 5, 1, 1))
    stack[1, 2][cells] = value
    with pytest.raises(InputError, match=rf"^matrix \(1, 2\): .*{message}"):
        embed_batch(stack, backend=backend)
    with pytest.raises(InputError, match=rf"^matrix 3: .*{message}"):
        embed_batch([LINE, *stack[1]], backend=backend)


def test_an_error_names_the_ids(backend):
    stack = np.array([LINE, np.triu(LINE)])
    with pytest.raises(InputError, match=r"matrix 1: .*'a' to '[bc]'"):
        embed_batch(DistanceMatrix(stack, ("a", "b", "c")), backend=backend)


def test_no_convergence_names_the_matrix(monkeypatch):
    monkeypatch.setattr("gpu_pe.backends.CpuBackend.eigh_batch", lambda *arrays: 1)
    with pytest.raises(ConvergenceError, match="matrix 2 did not converge"):
        embed_batch([LINE, STAR, BENT], backend="cpu")


@pytest.mark.parametrize(
    ("stack", "options", "message"),
    [
        (LINE, {}, "for one matrix, use embed"),
        (LINE.tolist(), {}, "matrix 0: each item of a list must be a square matrix"),
        ([[LINE, LINE]], {}, r"matrix 0: .*not of shape \(2, 3, 3\)$"),
        ([LINE, LINE[:2]], {}, r"matrix 1: .*\(2, 3\)"),
        (np.ones((2, 3, 4)), {}, r"\(\.\.\., n, n\), not \(2, 3, 4\)"),
        (np.ones((2, 0, 0)), {}, "empty"),
        ([LINE], {"n_components": 0}, "n_components"),
        ([LINE], {"select": "best"}, "select"),
    ],
)
def test_bad_arguments(stack, options, message):
    with pytest.raises(InputError, match=message):
        embed_batch(stack, **options)


def test_a_result_exceeding_available_memory_is_rejected():
    with pytest.raises(TooLargeError, match="3 axes of 100,000,000,000 matrices"):
        embed_batch(np.broadcast_to(STAR, (10**11, 4, 4)), 3, backend="cpu")


def test_a_large_job_needs_only_a_few_chunks_beyond_its_result(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # how threads overlap would change the peak
    monkeypatch.setattr(batches, "CHUNK_BYTES", 1 << 20)
    stack = np.broadcast_to(minkowski(16), (20_000, 16, 16))
    embed_batch(stack[:1000], 2, backend="cpu")
    tracemalloc.start()
    batch = embed_batch(stack, 2, backend="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < batch.coordinates.nbytes + (8 << 20) < stack.nbytes / 2
    assert_agrees(batch, [(-1, stack[-1])], 2)


@pytest.mark.cuda
def test_matrices_on_the_device_give_results_on_the_device():
    stack = minkowski(3, 6)
    resident, expected = choose_backend("cuda").asarray(stack), embed_batch(stack, 2).coordinates
    batch = embed_batch(resident, 2)
    np.testing.assert_allclose(batch.coordinates.get(), expected, atol=1e-12)
    assert batch.signs.get().shape == batch.explained.get().shape == (3, 2)
    assert batch.signature[0].zero == 1
    mixed = embed_batch([resident[0], LINE, resident[2]], 2)
    np.testing.assert_allclose(mixed.coordinates[2].get(), expected[2], atol=1e-12)
