import threading
import weakref

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from gpu_pe import embed, threads
from tests.spaces import make_cityblock


def test_results_keep_their_order_and_calls_may_nest():
    def compute_row(i):
        return threads.parallel_map(lambda j: i * j, range(5))

    assert threads.parallel_map(compute_row, range(40)) == [
        [i * j for j in range(5)] for i in range(40)
    ]


def test_an_error_in_any_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        threads.parallel_map(lambda i: 1 / (i - 7), range(100))


def test_a_busy_pool_retains_no_reference_to_the_callers_arrays(monkeypatch):
    pool, release = threads.ThreadPoolExecutor(1), threading.Event()
    monkeypatch.setattr(threads, "_get_pool", lambda pid: pool)
    monkeypatch.setattr(threads, "get_thread_count", lambda: 2)
    pool.submit(release.wait)
    array = np.arange(3)
    array_reference = weakref.ref(array)
    threads.parallel_map(array.take, range(3))
    del array
    try:
        assert array_reference() is None
    finally:
        release.set()


def get_blas_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_overlapping_threads_restore_the_blas_limit(exit_order):
    before, limit = get_blas_thread_counts(), threads.single_threaded_blas
    with threads.ThreadPoolExecutor(1) as first, threads.ThreadPoolExecutor(1) as second:
        for pool in first, second:
            pool.submit(limit.__enter__).result()
        during = get_blas_thread_counts()
        for index in exit_order:
            (first, second)[index].submit(limit.__exit__).result()
        assert (during, get_blas_thread_counts()) == ({1}, before)
        with threadpool_limits(1, "blas"):  # neither thread still controls the setting
            assert get_blas_thread_counts() == {1}


def test_nested_limit_lasts_until_the_outermost_exit():
    before = get_blas_thread_counts()
    with threads.single_threaded_blas:
        with threads.single_threaded_blas:
            pass
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == before


def test_concurrent_embeddings_restore_the_blas_limit():
    distances = make_cityblock(400)
    expected, before = embed(distances, 3, backend="cpu"), get_blas_thread_counts()
    with threads.ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: embed(distances, 3, backend="cpu"), range(12)):
            np.testing.assert_allclose(result.eigenvalues, expected.eigenvalues, 1e-12)
        assert get_blas_thread_counts() == before
