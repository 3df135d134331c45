"""A Dask cluster: the memory budgets of its workers, and the placement of tasks on them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpu_pe.backends import Backend, BackendChoice, CpuBackend, choose_backend, get_backend_name
from gpu_pe.errors import BackendError, InputError
from gpu_pe.sources.plan import Job, MemoryBudget
from gpu_pe.threads import get_thread_count

_CONNECT_SECONDS = 10
_SPILL_FRACTION = 0.6  # of its memory limit, at which a worker starts to move data to disk


def connect_client(address: str) -> Any:
    """A client of this scheduler."""
    try:
        from distributed import Client
    except ImportError:
        raise BackendError("a cluster needs Dask; install gpu-pe with its extra cluster") from None
    try:
        return Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BackendError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None


class _WorkerInfo(NamedTuple):
    host: str
    slot_count: int
    """The number of concurrent tasks that saturates the worker."""
    budget: MemoryBudget
    """With all of its machine's memory."""
    dask_available_bytes: float
    """What remains of Dask's memory limit."""


@dataclass(frozen=True)
class Cluster:
    """``slots`` has a worker's address for each concurrent task. ``budget`` is the minimum."""

    client: Any
    slots: list[str]
    budget: MemoryBudget

    @classmethod
    def from_client(
        cls, client: Any, job: Job, choice: BackendChoice, memory_limit: int | None
    ) -> "Cluster":
        """The workers use their GPUs only if all of them can."""
        if not all(hasattr(client, name) for name in ("submit", "who_has", "run")):
            raise InputError(f"client must be a dask.distributed.Client, not {client!r}")
        workers = _query_workers(client, job, get_backend_name(choice), memory_limit)
        if len({worker.budget.backend for worker in workers.values()}) > 1:
            workers = _query_workers(client, job, "cpu", memory_limit)
        workers_per_host = Counter(worker.host for worker in workers.values())
        budgets, slots = [], []
        for address, worker in workers.items():
            host_size = worker.budget.host_size / workers_per_host[worker.host]
            host_size = min(host_size, worker.dask_available_bytes, memory_limit or math.inf)
            budgets.append(divide_budget(worker.budget, worker.slot_count, host_size))
            slots += [address] * worker.slot_count
        minimum = replace(
            min(budgets, key=lambda budget: budget.size),
            host_size=min(budget.host_size for budget in budgets),
            limit=f"a worker's {budgets[0].limit}",
        )
        return cls(client, slots, minimum)

    def get_workers(self, shard_index: int) -> list[str]:
        """The preferred worker of a shard, in the form that ``submit_task`` takes."""
        return [self.slots[shard_index % len(self.slots)]]

    def broadcast_value(self, value: Any) -> Any:
        """A future for a value that every worker needs.

        It is a task, not scattered data, so the scheduler can recreate it if its worker dies.
        """
        return self.submit_task(None, getattr, _OpaqueValue(value), "value")

    def submit_task(
        self, workers: Sequence[str] | None, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Run on one of ``workers`` while it is alive, and otherwise on any worker."""
        import dask

        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            placement = {"workers": list(workers), "allow_other_workers": True} if workers else {}
            return self.client.submit(function, *args, pure=False, **placement)

    def locate_futures(self, futures: list[Any]) -> list[Sequence[str]]:
        locations = self.client.who_has(futures)
        return [locations.get(future.key, ()) for future in futures]

    def gather_results(self, futures: list[Any]) -> list[Any]:
        from distributed import KilledWorker

        try:
            return self.client.gather(futures)
        except KilledWorker as error:
            raise BackendError(
                f"{error.allowed_failures + 1} workers died on the same rows, most likely out of "
                "memory; see their logs, and add workers or set a smaller memory budget"
            ) from None


def get_worker_budget(planned: MemoryBudget) -> tuple[Backend, MemoryBudget]:
    """On a worker: the planned budget, or less if it has since taken over a dead worker's rows."""
    from distributed import get_worker

    backend = choose_backend(planned.backend)
    dask_bytes = _get_dask_available_bytes(get_worker())
    current = divide_budget(MemoryBudget.from_backend(backend, None), 1, dask_bytes)
    size, host_size = min(planned.size, current.size), min(planned.host_size, current.host_size)
    return backend, replace(planned, size=size, host_size=host_size)


def divide_budget(
    budget: MemoryBudget, count: int, max_host_size: float = math.inf
) -> MemoryBudget:
    """One of ``count`` equal parts of ``budget``, after limiting its host memory.

    A nanny counts a mapped file's pages against its worker, so ``cache_size`` is 0.
    """
    host_size = min(budget.host_size, max_host_size)
    size = min(budget.size, host_size) if budget.backend == "cpu" else budget.size
    return replace(budget, size=size / count, host_size=host_size / count, cache_size=0)


class _OpaqueValue:
    """Prevents Dask from searching a value for tasks and keys."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _query_workers(
    client: Any, job: Job, backend_name: str, memory_limit: int | None
) -> dict[str, _WorkerInfo]:
    """A worker that dies during the query is omitted."""
    responses = client.run(_describe_worker, job, backend_name, memory_limit, on_error="return")
    workers = {}
    for address, response in sorted(responses.items()):
        if isinstance(response, _WorkerInfo):
            workers[address] = response
        elif isinstance(response, InputError):
            raise response
        elif not isinstance(response, OSError):
            raise BackendError(f"the worker {address} cannot run this job: {response}")
    if not workers:
        raise BackendError(
            "the cluster has no workers; start some, and wait for them with wait_for_workers"
        )
    return workers


def _describe_worker(
    job: Job, backend_name: str, memory_limit: int | None, dask_worker: Any
) -> _WorkerInfo:
    backend = choose_backend(
        backend_name, cpu_seconds=job.other_cpu_seconds, needs_numba_cuda=job.needs_numba_cuda
    )
    # A nanny limits each task to one thread, so its worker needs a task for every thread.
    slot_count = dask_worker.state.nthreads // get_thread_count() if backend.name == "cpu" else 1
    host_size = MemoryBudget.from_backend(CpuBackend(), None).size
    budget = replace(MemoryBudget.from_backend(backend, memory_limit), host_size=host_size)
    dask_bytes = _get_dask_available_bytes(dask_worker)
    return _WorkerInfo(dask_worker.ip, max(1, slot_count), budget, dask_bytes)


def _get_dask_available_bytes(worker: Any) -> float:
    limit, used = worker.memory_manager.memory_limit, worker.monitor.get_process_memory()
    return max(0, _SPILL_FRACTION * limit - used) if limit else math.inf
