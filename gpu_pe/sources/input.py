"""From the user's input to validated distances on a backend.

Every public function takes the same two steps. ``Input(data, **options)`` determines the size and
reads nothing, so that ``open(job)`` can refuse a job that cannot fit before any work is done.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, is_on_device
from gpu_pe.backends import Backend, BackendChoice, CpuBackend, choose_backend, get_backend_name
from gpu_pe.backends.base import UNCHECKED_BYTES
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.memory import parse_bytes
from gpu_pe.sources import storage
from gpu_pe.sources.base import Source
from gpu_pe.sources.distance_matrix import DistanceMatrix, as_distance_matrix
from gpu_pe.sources.distances import Distances, InputMetadata
from gpu_pe.sources.plan import Job, MemoryBudget, Origin, Plan, make_plan
from gpu_pe.sources.resident import ResidentSource, describe_array
from gpu_pe.sources.similarities import convert_similarities
from gpu_pe.sources.streamed import PanelSource, StreamedSource
from gpu_pe.sources.validation import check_square

if TYPE_CHECKING:
    from gpu_pe.metrics import Metric, Objects
    from gpu_pe.sources.distributed.source import DistributedSource

__all__ = ["Input", "Job", "SourceOptions", "as_input"]

_CPU_BYTES_PER_SECOND = 2e10  # roughly, for one pass; it only decides whether to start CUDA
_NUMPY_SECONDS_PER_ENTRY = 6.7e-10


class SourceOptions(TypedDict, total=False):
    """The keywords of every function that takes distances. See ``Input``."""

    metric: Any
    metric_params: Mapping[str, Any] | None
    squared: bool
    similarities: bool
    backend: BackendChoice
    memory: int | str | None
    client: Any


class Input:
    """The user's distances: of a known size, but not yet read.

    Parameters
    ----------
    data
        A square matrix, also as a memory map or a Dask, h5py or Zarr array; or raw objects.
    metric, metric_params
        As in ``pairwise_distances``, or "precomputed".
    squared, similarities : bool
        What the matrix holds, if not plain distances.
    memory : bytes, or text such as "8GB"
        The allocation limit on the host, on the GPU, and on each worker. Default: available memory.
    client : dask.distributed.Client
        Distributes the rows over its workers.

    Attributes
    ----------
    data, n, ids, dtype, backend_choice
    memory_limit : int or None
        ``memory`` in bytes.
    metric, objects
        None for a precomputed matrix.
    input_metadata
        Of the input values; after ``open`` or ``open_lazily``, of the source that they created.
    """

    def __init__(
        self,
        data: Any,
        *,
        metric: Any = "precomputed",
        metric_params: Mapping[str, Any] | None = None,
        squared: bool = False,
        similarities: bool = False,
        backend: BackendChoice = "auto",
        memory: int | str | None = None,
        client: Any = None,
    ) -> None:
        self.backend_choice, self._client, self.similarities = backend, client, bool(similarities)
        self.memory_limit = None if memory is None else parse_bytes(memory)
        self.data = data
        self.metric: Metric | None = None
        self.objects: Objects | None = None
        self._origin: Origin | None = None  # None for a metric
        if isinstance(metric, str) and metric == "precomputed":
            if metric_params:
                raise InputError("metric_params were given, but no metric")
            self._original_metadata = self._accept_matrix(data, bool(squared))
        elif squared or similarities:
            option = "squared" if squared else "similarities"
            raise InputError(f"{option} describes a precomputed matrix; a metric gives distances")
        else:
            self._original_metadata = self._accept_objects(data, metric, metric_params)
        self.input_metadata, self.ids = self._original_metadata, self._original_metadata.ids
        self.dtype = get_float_dtype(self.input_metadata.dtype)

    def plan(self, job: Job) -> Plan:
        """How ``job`` would run now. Raises ``TooLargeError`` if it cannot fit."""
        if self._client is not None:
            return self._distribute_source(job).plan
        return self._plan_locally(job, measure=True)[0]

    def open(
        self, job: Job, make_first_block: Callable[[Backend], Array | None] | None = None
    ) -> Distances:
        """Choose the backend, check that the job fits, and validate the matrix.

        ``make_first_block(backend)`` returns the (b, n) block, in ``dtype`` or float64, that the
        validation pass also multiplies; see ``Distances.first_product``.
        """
        source = self._open_source(job)
        first_block = make_first_block(source.backend) if make_first_block else None
        return Distances(source, self.input_metadata, first_block)

    def open_lazily(self, job: Job) -> Source:
        """The unvalidated matrix, for a job that takes a small part. Nothing is read or computed.

        The backend is chosen by ``job.other_cpu_seconds`` alone. Similarities are validated, which
        costs a pass. A mapped file is transposed, as ``input_metadata`` then records, so that
        taking a few columns reads a few rows.
        """
        return self._open_source(replace(job, is_on_demand=True))

    def _accept_matrix(self, data: Any, squared: bool) -> InputMetadata:
        matrix = _as_lazy_matrix(data)
        values = matrix.values
        check_square(values.shape)
        transposed = storage.is_column_major(values)
        self.n, self._values = values.shape[0], values.T if transposed else values
        self._store = storage.create_store(self._values)
        self._origin = self._store.origin
        dtype = matrix.input_dtype or values.dtype
        return InputMetadata(
            matrix.ids, squared, dtype, matrix.rounding, is_on_device(values), transposed
        )

    def _accept_objects(
        self, data: Any, name: Any, params: Mapping[str, Any] | None
    ) -> InputMetadata:
        from gpu_pe.metrics import resolve_metric

        self.metric = resolve_metric(name, params)
        data = data.compute() if storage.is_dask_array(data) else data
        self.objects = objects = self.metric.prepare_objects(data)
        self.n, self._values = len(objects), objects.values
        return InputMetadata(objects.ids, False, objects.dtype, 0.0, is_on_device(objects.values))

    def _open_source(self, job: Job) -> Source:
        source: Source
        if self._client is not None:
            source = self._distribute_source(job)
        else:
            plan, backend = self._plan_locally(job, measure=False)
            if plan.is_resident and self._origin == "array":
                source = ResidentSource(self._values, backend, plan.panel_entries)
            else:
                source = self._create_panel_source(job, backend).apply_plan(plan)
        metadata = self._original_metadata
        if self._reads_transpose(job):
            metadata = replace(metadata, transposed=not metadata.transposed)
        if self.similarities:
            source, metadata = convert_similarities(source, metadata)
        self.input_metadata = metadata
        return source

    def _reads_transpose(self, job: Job) -> bool:
        return job.is_on_demand and self._origin == "file" and not self.similarities

    def _create_panel_source(self, job: Job, backend: Backend) -> PanelSource:
        if self.metric is not None and self.objects is not None:
            from gpu_pe.sources.computed import MetricSource

            return MetricSource(self.metric, self.objects, None, backend)
        store = storage.TransposedStore(self._store) if self._reads_transpose(job) else self._store
        return StreamedSource(store, backend)

    def _complete_job(self, job: Job) -> Job:
        """``job`` with the matrix's own requirements: its CPU time, and numba-cuda for a metric."""
        seconds = job.other_cpu_seconds
        if not job.is_on_demand:
            seconds += job.passes * self.n**2 * self.dtype.itemsize / _CPU_BYTES_PER_SECOND
            if self.metric is not None and self.objects is not None:
                seconds += self.metric.estimate_cpu_seconds(self.objects)
        needs_numba_cuda = job.needs_numba_cuda or self.metric is not None
        return replace(job, other_cpu_seconds=seconds, needs_numba_cuda=needs_numba_cuda)

    def _distribute_source(self, job: Job) -> "DistributedSource":
        from gpu_pe.sources.distributed.source import distribute_source

        factory, job = partial(self._create_panel_source, job), self._complete_job(job)
        return distribute_source(self._client, factory, job, self.backend_choice, self.memory_limit)

    def _plan_locally(self, job: Job, measure: bool) -> tuple[Plan, Backend]:
        job, passes = self._complete_job(job), 0 if job.is_on_demand else job.passes
        backend = choose_backend(
            self.backend_choice,
            self._values,
            cpu_seconds=job.other_cpu_seconds,
            numpy_seconds=passes * self.n**2 * _NUMPY_SECONDS_PER_ENTRY,
            needs_numba_cuda=job.needs_numba_cuda,
        )
        measure |= self.n**2 * self.dtype.itemsize + job.workspace_bytes > UNCHECKED_BYTES
        try:
            return self._make_plan(job, backend, measure), backend
        except TooLargeError:
            is_auto = get_backend_name(self.backend_choice) == "auto"
            if not is_auto or backend.name == "cpu" or self.input_metadata.on_device:
                raise
        return self._make_plan(job, CpuBackend(), measure), CpuBackend()

    def _make_plan(self, job: Job, backend: Backend, measure: bool) -> Plan:
        if self._origin == "array":
            matrix = describe_array(self._values, backend, "array")
        else:
            matrix = self._create_panel_source(job, backend).describe_matrix()
        budget = MemoryBudget.from_backend(backend, self.memory_limit, measure=measure)
        return make_plan(job, matrix, budget)


def as_input(data: Any, **options: Unpack[SourceOptions]) -> Input:
    """``Input(data, **options)``, or ``data`` itself if it is an ``Input``."""
    return data if isinstance(data, Input) else Input(data, **options)


def _as_lazy_matrix(data: Any) -> DistanceMatrix:
    """``as_distance_matrix``, except that an out-of-core array is not loaded."""
    matrix = data if isinstance(data, DistanceMatrix) else DistanceMatrix(data)
    values = matrix.values
    if not storage.is_out_of_core(values):
        return as_distance_matrix(data)
    if np.isnan(values.shape).any():
        raise InputError("the Dask array's shape is unknown; call its compute_chunk_sizes()")
    placeholder = np.broadcast_to(np.zeros((), values.dtype), values.shape)
    return replace(as_distance_matrix(replace(matrix, values=placeholder)), values=values)
