"""One pool of threads for loops that release the interpreter lock.

Numba's own ``prange`` is not used: its thread layers either abort when two Python threads call in
at once or hang after a fork, and a parallel function takes several times longer to compile.
"""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext


def get_thread_count() -> int:
    """The cores that this process may use, or ``OMP_NUM_THREADS`` if that is smaller."""
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(core_count or 1, int(limit)) if limit.isdigit() else core_count or 1)


@functools.cache
def _get_pool(pid: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "gpu_pe")


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """``[function(item) for item in items]``, each item taken by the next free thread.

    The calling thread works too, so calls may nest. After an error or Ctrl-C no further item
    starts, and the running ones finish before it is raised.
    """
    if len(items) == 1:
        return [function(items[0])]
    # A cancelled future stays queued. It references only these two containers, which end up empty.
    tasks = deque((position, function, item) for position, item in enumerate(items))
    results: dict[int, Result] = {}

    def run_tasks() -> None:
        try:
            while True:
                try:
                    position, call, item = tasks.popleft()
                except IndexError:
                    return
                results[position] = call(item)
        finally:
            tasks.clear()

    futures = [
        _get_pool(os.getpid()).submit(run_tasks)
        for _ in range(min(get_thread_count(), len(items)) - 1)
    ]
    try:
        run_tasks()
    finally:
        for future in [future for future in futures if not future.cancel()]:
            future.result()
    return [results.pop(position) for position in range(len(items))]


def choose_thread_count(entry_count: int) -> int:
    """The number of threads whose wake-up cost a pass over ``entry_count`` entries amortizes."""
    return min(get_thread_count(), 1 + (entry_count >> 19)) if entry_count >> 19 else 1


def run_partitioned(
    run_part: Callable[[int, slice], None], parts: list[slice], thread_count: int
) -> None:
    """``run_part(thread, part)`` for each part, on a static schedule for reproducible sums."""

    def run_tasks(thread: int) -> None:
        for part in parts[thread::thread_count]:
            run_part(thread, part)

    with single_threaded_blas if thread_count > 1 else nullcontext():
        parallel_map(run_tasks, range(thread_count))


def split_range(length: int, step: int) -> list[slice]:
    """Consecutive slices of at most ``step`` items that cover ``range(length)``."""
    step = max(1, step)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class _SingleThreadedBlas:
    """Limits BLAS to one thread, because its idle threads spin on the cores that kernels need.

    Only the thread that set a limit can restore it in threadpoolctl. So the first thread to enter
    owns the limit until it exits, and entering from another thread meanwhile has no effect.
    """

    def __init__(self) -> None:
        self._lock, self._limit = threading.Lock(), ExitStack()
        self._owner: int | None = None
        self._depth = 0

    def __enter__(self) -> None:
        from threadpoolctl import get_cached_controller

        with self._lock:
            if self._owner is None:
                # A library at 1 may be under another limit, whose value must not be restored later.
                libraries = get_cached_controller().select(user_api="blas")
                paths = [info["filepath"] for info in libraries.info() if info["num_threads"] != 1]
                self._limit.enter_context(libraries.select(filepath=paths).limit(limits=1))
                self._owner = threading.get_ident()
            self._depth += self._owner == threading.get_ident()

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= self._owner == threading.get_ident()
            if not self._depth:
                self._owner = None
                self._limit.close()


single_threaded_blas = _SingleThreadedBlas()
