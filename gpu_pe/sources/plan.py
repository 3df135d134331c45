"""The residency of the matrix during a job, decided from sizes and available memory alone."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

from gpu_pe.backends import Backend, CpuBackend
from gpu_pe.backends.cpu.layout import MAX_SQUARED_COPY_ENTRIES
from gpu_pe.errors import TooLargeError
from gpu_pe.memory import format_bytes, get_available_cache_bytes
from gpu_pe.threads import get_thread_count, split_range

type Origin = Literal["array", "file", "chunks", "cheap metric", "costly metric"]
type Residency = Literal[
    "in place", "resident", "device triangle", "streamed", "triangle", "recomputed", "on demand"
]

# The symmetric product takes a panel whose height is a multiple of this.
BAND_ROWS = {"cpu": 192, "cuda": 256}
_PANEL_BYTES = 1 << 28
_ON_DEMAND_BYTES = 1 << 25
PANEL_BUFFERS = 4  # two panels, or one with its squares in float64, and a tile to compare with
_MIN_BANDS = 32  # a triangle in this many bands is 1/32 larger than half of the matrix
_RESERVE_BYTES = 1 << 28  # for thread stacks, compilers and the allocator

_COSTLY_METRIC_HINT = (
    "the metric is too costly to compute on every pass, so use landmarks (--landmarks), or write "
    "the matrix to a .npy file with `gpu-pe distances` and pass that"
)
_RESIDENCY_DESCRIPTIONS: dict[Residency, str] = {
    "in place": "read from its own memory, with no copy",
    "resident": "held whole in memory",
    "device triangle": "loaded or computed once; one triangle is kept in GPU memory",
    "streamed": "read a panel at a time on every pass",
    "triangle": "computed once; one triangle is kept in the host's memory",
    "recomputed": "recomputed on every pass",
    "on demand": "only the parts that are needed are read or computed",
}


@dataclass(frozen=True)
class Job:
    """What a computation needs besides the matrix."""

    description: str
    """Such as "embedding 50,000 objects"."""
    workspace_bytes: int = 0
    remediation_hint: str = "use fewer objects"
    passes: int = 1
    other_cpu_seconds: float = 0.0
    solver: str | None = None
    is_on_demand: bool = False
    """Whether the job reads only a small part of the matrix."""
    needs_numba_cuda: bool = False
    """Whether it multiplies by sparse weights, for which a GPU needs numba-cuda."""


@dataclass(frozen=True)
class MatrixInfo:
    """The size and origin of the distance matrix, or of one shard of its rows."""

    rows: int
    columns: int
    itemsize: int
    origin: Origin
    in_place: bool = False
    """Whether the backend's kernels can read it as it is."""
    object_bytes: int = 0
    """The memory that a metric needs besides its results."""
    is_shard: bool = False
    decoder_bytes: int = 0
    """The memory for decoding chunks. The decoded slices count among the panel buffers."""

    @property
    def is_whole(self) -> bool:
        return self.rows == self.columns and not self.is_shard

    @property
    def size(self) -> int:
        return self.rows * self.columns * self.itemsize


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a job may allocate: in the backend's memory, and in the host's."""

    backend: str
    size: float = math.inf
    host_size: float = math.inf
    threads: int = 1
    limit: str = "memory is free"
    """Ends the phrase "but 2 GB of ..."."""
    cache_size: float = 0
    """For a mapped file's pages, if that is more than ``size``."""

    @classmethod
    def from_backend(
        cls, backend: Backend, memory_limit: int | None, *, measure: bool = True
    ) -> "MemoryBudget":
        """Without ``measure`` only ``memory_limit`` counts: a query costs more than a small job."""
        size, host_size, cache_size = math.inf, math.inf, 0.0
        if measure:
            size = host_size = _subtract_reserve(backend.get_available_bytes())
            if backend.name != "cpu":
                host_size = _subtract_reserve(CpuBackend().get_available_bytes())
            elif memory_limit is None:
                cache_size = _subtract_reserve(get_available_cache_bytes())
        allowed = math.inf if memory_limit is None else memory_limit
        limit = f"{backend.memory_name} is {'allowed' if allowed < size else 'free'}"
        sizes = min(size, allowed), min(host_size, allowed)
        return cls(backend.name, *sizes, get_thread_count(), limit, cache_size)


@dataclass(frozen=True)
class Plan:
    """How a job will run. On a cluster, the sizes are those of one shard."""

    job: Job
    matrix: MatrixInfo
    budget: MemoryBudget
    residency: Residency
    panel_rows: int
    kept_rows: int
    """How many of the first rows stay in the backend's memory between passes."""
    memory_bytes: int
    """The job's peak use of the backend's memory, excluding the caller's array."""
    kept_bands: tuple[slice, ...] = ()
    """The bands of those rows, if they are kept only from the diagonal onward."""
    workers: int = 0
    shard_count: int = 0

    @property
    def panel_entries(self) -> int:
        return self.panel_rows * self.matrix.columns

    @property
    def is_resident(self) -> bool:
        return self.residency in ("in place", "resident")

    def __str__(self) -> str:
        matrix, n = self.matrix, self.matrix.columns
        description = _RESIDENCY_DESCRIPTIONS[self.residency]
        if self.kept_rows and not self.is_resident and self.residency != "device triangle":
            location = "the file cache" if self.budget.backend == "cpu" else "GPU memory"
            description += f"; {self.kept_rows:,} rows stay in {location}"
            description += ", from the diagonal onward" if self.kept_bands else ""
        memory = f"up to {format_bytes(self.memory_bytes)}"
        if math.isfinite(self.budget.size):
            memory += f"; {format_bytes(self.budget.size)} of {self.budget.limit}"
        panel_size = format_bytes(self.panel_entries * matrix.itemsize)
        workers = _format_count(self.workers, "worker")
        shards, rows = _format_count(self.shard_count, "shard"), _format_count(matrix.rows, "row")
        lines = {
            "Job": self.job.description,
            "Backend": self.budget.backend,
            "Cluster": self.workers and f"{workers}; {shards} of {rows}, as below",
            "Matrix": f"{n:,} x {n:,}, {format_bytes(n * n * matrix.itemsize)}",
            "Residency": f"{self.residency} ({description})",
            "Solver": self.job.solver,
            "Panels": f"{_format_count(self.panel_rows, 'row')}, {panel_size}",
            "Memory": memory,
        }
        return "\n".join(f"{name + ':':11}{text}" for name, text in lines.items() if text)

    def to_dict(self) -> dict[str, Any]:
        """The plan as a JSON object. Sizes are in bytes."""
        return {
            "job": self.job.description,
            "backend": self.budget.backend,
            "workers": self.workers,
            "objects": self.matrix.columns,
            "matrix_bytes": self.matrix.columns**2 * self.matrix.itemsize,
            "residency": self.residency,
            "solver": self.job.solver,
            "panel_rows": self.panel_rows,
            "kept_rows": self.kept_rows,
            "memory_bytes": self.memory_bytes,
            "available_bytes": int(self.budget.size) if math.isfinite(self.budget.size) else None,
        }


def make_plan(job: Job, matrix: MatrixInfo, budget: MemoryBudget) -> Plan:
    """The fastest exact plan for ``job`` within ``budget``. Raises ``TooLargeError`` if none fits.

    >>> job, matrix = Job("embedding", 10**8), MatrixInfo(30_000, 30_000, 4, "file", in_place=True)
    >>> [make_plan(job, matrix, MemoryBudget("cpu", size)).residency for size in (8e9, 2e9)]
    ['in place', 'streamed']
    """
    on_cpu, alignment = budget.backend == "cpu", BAND_ROWS[budget.backend]
    row_bytes, fixed_bytes, threads = matrix.columns * matrix.itemsize, job.workspace_bytes, 0
    if not job.is_on_demand:
        # Each thread of the CPU's product has its own sums: a cache line for each object.
        threads = min(budget.threads, matrix.rows // alignment) if on_cpu else 0
        fixed_bytes += matrix.object_bytes + 64 * threads * matrix.columns
    scratch_row_bytes = PANEL_BUFFERS * row_bytes
    min_bytes = fixed_bytes + scratch_row_bytes + matrix.decoder_bytes

    def build_plan(residency: Residency, held_bytes: int, max_height: float = math.inf) -> Plan:
        preferred = min(max(_PANEL_BYTES / row_bytes, 2 * alignment * threads), max_height)
        free_bytes = budget.size - fixed_bytes - held_bytes - matrix.decoder_bytes
        height = max(1, int(min(preferred, free_bytes / scratch_row_bytes)))
        height = matrix.rows if height >= matrix.rows else height // alignment * alignment or height
        is_resident = residency in ("in place", "resident")
        panel_bytes = 0 if is_resident else scratch_row_bytes * height
        size = fixed_bytes + held_bytes + panel_bytes + matrix.decoder_bytes
        return Plan(job, matrix, budget, residency, height, matrix.rows * is_resident, size)

    if min_bytes - matrix.decoder_bytes <= budget.size < min_bytes:
        job = replace(job, remediation_hint="store the matrix in smaller chunks")
    check_job_memory(job, min_bytes, budget.size, budget.limit)
    if job.is_on_demand:
        return build_plan("on demand", 0, _ON_DEMAND_BYTES / row_bytes)

    is_file, entries = matrix.origin == "file", matrix.rows * matrix.columns
    is_small = entries <= MAX_SQUARED_COPY_ENTRIES
    resident_bytes = 0 if matrix.in_place and not is_file else matrix.size
    if on_cpu and is_small:
        resident_bytes += 8 * entries  # the group tests square it whole
    copies_file = is_file and on_cpu and not matrix.in_place and not is_small
    if min_bytes + resident_bytes <= budget.size and not copies_file:
        return build_plan("in place" if matrix.in_place else "resident", resident_bytes)

    max_band_rows = max(matrix.rows // 16, 1)
    triangle_bytes = (matrix.rows + max_band_rows) * row_bytes // 2
    if not on_cpu and matrix.is_whole:
        plan = _keep_first_rows(build_plan("device triangle", 0, alignment))
        if plan.kept_bands and plan.kept_rows == matrix.rows:
            triangle_plan = _keep_first_rows(build_plan("device triangle", 0, max_band_rows))
            is_complete = triangle_plan.kept_bands and triangle_plan.kept_rows == matrix.rows
            return triangle_plan if is_complete else plan
    if not matrix.origin.endswith("metric"):
        plan = build_plan("streamed", 0)
        return _keep_first_rows(plan) if not on_cpu or (is_file and matrix.in_place) else plan
    # A GPU computes a cheap metric faster than it could fetch the values from the host.
    host_bytes = triangle_bytes if matrix.rows == matrix.columns else matrix.size
    if matrix.origin == "cheap metric" and not (on_cpu and min_bytes + host_bytes <= budget.size):
        plan = build_plan("recomputed", 0)
        return _keep_first_rows(plan) if _can_keep_triangle(plan) else plan
    costly_job = replace(job, remediation_hint=_COSTLY_METRIC_HINT)
    if on_cpu:
        check_job_memory(costly_job, min_bytes + host_bytes, budget.size, budget.limit)
        return build_plan("triangle", host_bytes, max_band_rows)
    check_job_memory(costly_job, host_bytes, budget.host_size, "the host's memory can be used")
    return _keep_first_rows(build_plan("triangle", 0, max_band_rows))


def split_triangle(n: int, panel_rows: int) -> list[slice]:
    """The rows of each band of a stored triangle. A band is a whole number of panels."""
    return split_range(n, panel_rows * max(1, n // (_MIN_BANDS * panel_rows)))


def check_job_memory(job: Job, size: int, available_bytes: float, limit: str) -> None:
    if size > available_bytes:
        raise TooLargeError(
            f"{job.description} needs {format_bytes(size)}, but {format_bytes(available_bytes)} "
            f"of {limit}; {job.remediation_hint}"
        )


def _can_keep_triangle(plan: Plan) -> bool:
    is_aligned = plan.panel_rows % BAND_ROWS["cuda"] == 0
    return plan.budget.backend == "cuda" and plan.matrix.is_whole and is_aligned


def _keep_first_rows(plan: Plan) -> Plan:
    """Spend the unused budget on rows that stay in memory: on a GPU, from the diagonal onward."""
    matrix, budget = plan.matrix, plan.budget
    unused_bytes = max(budget.size, budget.cache_size) - plan.memory_bytes
    if _can_keep_triangle(plan):
        bands = split_triangle(matrix.rows, plan.panel_rows)
        entries = ((rows.stop - rows.start) * (matrix.columns - rows.start) for rows in bands)
        sizes = [count * matrix.itemsize for count in accumulate(entries, initial=0)]
        kept = tuple(bands[: bisect_right(sizes, max(0, unused_bytes)) - 1])
        kept_rows, size = kept[-1].stop if kept else 0, plan.memory_bytes + sizes[len(kept)]
        return replace(plan, kept_rows=kept_rows, kept_bands=kept, memory_bytes=size)
    panel_bytes = plan.panel_entries * matrix.itemsize
    panel_count = int(min(unused_bytes // panel_bytes, matrix.rows // plan.panel_rows))
    size = plan.memory_bytes + (0 if budget.cache_size > budget.size else panel_count * panel_bytes)
    return replace(plan, kept_rows=panel_count * plan.panel_rows, memory_bytes=size)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _subtract_reserve(available_bytes: int) -> float:
    return available_bytes - max(available_bytes / 10, min(_RESERVE_BYTES, available_bytes / 2))
