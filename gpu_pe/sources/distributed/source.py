"""A matrix whose rows are sharded over the workers of a Dask cluster.

A shard is an ordinary source, planned and kept on its worker. Shards are the results of tasks, so
Dask rebuilds one on another worker when its worker dies.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations_with_replacement, product, zip_longest
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, ceil_div, get_float_dtype, get_product_dtype, to_host
from gpu_pe.backends import BackendChoice, CpuBackend, choose_backend
from gpu_pe.backends.base import RowStatistics
from gpu_pe.backends.cuda import get_cuda_unavailable_reason
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.metrics import Metric, Objects
from gpu_pe.sources.base import Asymmetry, PanelFunction, Source, compute_panel_statistics
from gpu_pe.sources.computed import MetricSource
from gpu_pe.sources.distributed import tasks
from gpu_pe.sources.distributed.cluster import Cluster, divide_budget
from gpu_pe.sources.indexing import (
    ALL,
    Positions,
    Selection,
    intersect_positions,
    select_positions,
    to_selection,
)
from gpu_pe.sources.plan import Job, MemoryBudget, Plan, check_job_memory, make_plan
from gpu_pe.sources.storage import is_dask_collection
from gpu_pe.sources.streamed import PanelSource, SourceFactory
from gpu_pe.threads import split_range

_MAX_TRANSFER_BYTES = 1 << 30  # of an array, in one message to a worker
_BLOCK_BYTES = 4 * 128  # for each object: a block of vectors, as received and as packed


def distribute_source(
    client: Any, factory: SourceFactory, job: Job, choice: BackendChoice, memory_limit: int | None
) -> "DistributedSource":
    """Plan the shards of a source. Nothing is sent until the result is read.

    The solver runs in the caller's process: on a GPU if it has one and the workers use theirs.
    """
    cluster = Cluster.from_client(client, job, choice, memory_limit)
    on_gpus = cluster.budget.backend == "cuda"
    backend = choose_backend("cuda" if on_gpus and not get_cuda_unavailable_reason() else "cpu")
    local_budget = MemoryBudget.from_backend(backend, memory_limit)
    check_job_memory(job, job.workspace_bytes, local_budget.size, local_budget.limit)
    source = factory(backend)
    matrix, slot_count = source.describe_matrix(), len(cluster.slots)
    by_value = not job.is_on_demand and source.is_sent_by_value
    shards_per_slot = ceil_div(matrix.size, slot_count * _MAX_TRANSFER_BYTES) if by_value else 1
    rows = ceil_div(matrix.rows, slot_count * shards_per_slot)
    in_place = not on_gpus and (matrix.in_place or by_value)
    shard = replace(matrix, rows=rows, in_place=in_place, is_shard=True)
    budget = divide_budget(cluster.budget, shards_per_slot)
    shard_job = replace(
        job,
        description=f"{job.description}, in a shard of {rows:,} rows,",
        workspace_bytes=0 if job.is_on_demand else _BLOCK_BYTES * matrix.columns,
        remediation_hint="add workers, or pass a .npy file that all of them can read",
    )
    received_bytes = shard.size if by_value else 0
    check_job_memory(shard_job, received_bytes, budget.host_size, "a worker's memory can be used")
    shard = replace(shard, object_bytes=shard.object_bytes + (0 if on_gpus else received_bytes))
    plan = make_plan(shard_job, shard, budget)
    workers, shard_count = len(set(cluster.slots)), ceil_div(matrix.rows, rows)
    plan = replace(plan, job=job, workers=workers, shard_count=shard_count)
    return DistributedSource(source, cluster, plan)


def iterate_cluster_blocks(
    client: Any, metric: Metric, x: Objects, y: Objects | None, choice: BackendChoice
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """A metric's matrix as (rows, columns, host block). With no ``y``, a pair is computed once."""
    seconds = metric.estimate_cpu_seconds(x, y)
    job = Job("computing distances", other_cpu_seconds=seconds, needs_numba_cuda=True)
    cluster = Cluster.from_client(client, job, choice, None)
    source = MetricSource(metric, x, y, CpuBackend())
    budget, slot_count = cluster.budget, len(cluster.slots)
    block_bytes = min(budget.size, budget.host_size, _MAX_TRANSFER_BYTES) / 8
    side = min(math.isqrt(int(block_bytes) // 8), ceil_div(max(source.shape), slot_count))
    row_slices, column_slices = (split_range(length, side) for length in source.shape)
    indices = [
        (rows, columns)
        for rows, columns in product(row_slices, column_slices)
        if y is not None or rows.start <= columns.start
    ]
    args = cluster.broadcast_value(source.make_factory()), budget.backend
    for batch in split_range(len(indices), 2 * slot_count):
        futures = [
            cluster.submit_task(cluster.get_workers(slot), tasks.compute_block, *args, *index)
            for slot, index in enumerate(indices[batch])
        ]
        for (rows, columns), future in zip(indices[batch], futures, strict=True):
            [block] = cluster.gather_results([future])
            yield rows, columns, block
            if y is None and rows != columns:
                yield columns, rows, block.T


class DistributedSource(Source):
    """Under an "on demand" plan, only the submatrices that are read are sent."""

    def __init__(self, source: PanelSource, cluster: Cluster, plan: Plan) -> None:
        self.backend, self.shape, self.plan = source.backend, source.shape, plan
        self.dtype = source.dtype if plan.budget.backend == "cpu" else get_float_dtype(source.dtype)
        self.panel_entries = min(plan.panel_entries, 1 << 25)
        self._source, self._cluster, self._is_whole = source, cluster, True
        self._rows: Positions = range(self.shape[0])
        self._columns: Positions = range(self.shape[1])
        self._shard_rows = split_range(self.shape[0], ceil_div(self.shape[0], plan.shard_count))
        self._spans = [range(rows.start, rows.stop) for rows in self._shard_rows]

    def take_submatrix(self, rows: Selection, columns: Selection = ALL) -> "DistributedSource":
        if self.plan.job.is_on_demand:
            return DistributedSource(
                self._source.take_submatrix(rows, columns), self._cluster, self.plan
            )
        submatrix = copy.copy(self)
        submatrix._rows = select_positions(self._rows, rows)
        submatrix._columns = select_positions(self._columns, columns)
        submatrix.shape = len(submatrix._rows), len(submatrix._columns)
        submatrix._shards, submatrix._is_whole, submatrix._diagonal = self._shards, False, None
        return submatrix

    def map_rows(self, function: PanelFunction, *args: Any) -> list[Any]:
        if self.backend.name != self.plan.budget.backend:
            function, args = tasks.call_on_host, (function, *args)
        return self._map_panels(function, *args)

    def read_matrix(self) -> Array:
        out = np.empty(self.shape, self.dtype)
        for rows, values in self._map_shards(lambda shard, _: to_host(shard.read_matrix())):
            out[to_selection(rows)] = values
        return self.backend.asarray(out)

    def compute_row_statistics(self, scaling: DistanceScaling) -> RowStatistics:
        return self._reduce_statistics(self._map_panels(compute_panel_statistics, scaling))

    def compute_statistics_and_product(
        self, block: Array, scaling: DistanceScaling, shift: float
    ) -> tuple[RowStatistics, Array | None]:
        if not self._is_whole:
            return super().compute_statistics_and_product(block, scaling, shift)
        task = partial(tasks.validate_and_multiply_rows, to_host(block), scaling, shift)
        panels = [panel for _, results in self._map_shards(task) for panel in results]
        statistics, products = zip(*panels, strict=True)
        return self._reduce_statistics(list(statistics)), self.backend.asarray(np.hstack(products))

    def multiply_squared(
        self, block: Array, scaling: DistanceScaling, shift: float, symmetric: bool
    ) -> Array:
        out = np.empty((len(block), self.shape[0]), get_product_dtype(self.dtype, block))
        vectors = to_host(block)

        def multiply_shard(shard: Source, rows: Positions) -> np.ndarray:
            product = shard.multiply_squared(shard.backend.asarray(vectors), scaling, shift, False)
            return to_host(product)

        for rows, values in self._map_shards(multiply_shard):
            out[:, to_selection(rows)] = values
        return self.backend.asarray(out)

    def iterate_asymmetries(self) -> Iterator[Asymmetry]:
        """Each transposed tile goes directly from its worker to the worker that compares it."""
        if not self._is_whole:
            yield from super().iterate_asymmetries()
            return
        cluster, side = self._cluster, math.isqrt(self.panel_entries)
        shards = zip(self._shards, cluster.locate_futures(self._shards), self._spans, strict=True)
        shard_bands = [
            [(shard, workers, local, span[local]) for local in split_range(len(span), side)]
            for shard, workers, span in shards
        ]
        # Interleaved by shard and paired by diagonals, so that a batch uses every worker.
        bands = [band for group in zip_longest(*shard_bands) for band in group if band]
        pairs = [pair for k in range(len(bands)) for pair in zip(bands, bands[k:], strict=False)]
        for batch in split_range(len(pairs), len(cluster.slots)):
            futures = [self._submit_comparison(*pair) for pair in pairs[batch]]
            yield from cluster.gather_results(futures)

    def _submit_comparison(self, row_band: tuple, column_band: tuple) -> Any:
        shard, workers, local_rows, rows = row_band
        other_shard, other_workers, other_rows, columns = column_band
        submit = self._cluster.submit_task
        lower = submit(other_workers, tasks.read_tile, other_shard, other_rows, to_selection(rows))
        tile = local_rows, to_selection(columns), rows.start
        return submit(workers, tasks.compare_tile, shard, *tile, lower)

    @cached_property
    def _shards(self) -> list[Any]:
        source, cluster, count = self._source, self._cluster, len(self._shard_rows)
        selections = [ALL] * count
        if not (isinstance(source, MetricSource) and source.is_symmetric):
            factories = [source.take_submatrix(rows).make_factory() for rows in self._shard_rows]
            if any(map(is_dask_collection, factories)):
                factories = cluster.client.compute(factories)
        elif self._should_exchange_blocks:
            factories = self._submit_triangle()
        else:  # each shard needs every object
            factories = [cluster.broadcast_value(source.make_factory())] * count
            selections = self._shard_rows
        create_shard = partial(tasks.create_shard, self.plan.job, self.plan.budget)
        return [
            cluster.submit_task(cluster.get_workers(index), create_shard, factory, rows)
            for index, (factory, rows) in enumerate(zip(factories, selections, strict=True))
        ]

    @property
    def _should_exchange_blocks(self) -> bool:
        """Whether the metric costs more than sending its results, and the copies fit."""
        matrix = self.plan.matrix
        is_costly = matrix.origin == "costly metric" and not self.plan.job.is_on_demand
        return is_costly and 3 * matrix.size + matrix.object_bytes <= self.plan.budget.host_size

    def _submit_triangle(self) -> list[Any]:
        """The block of each pair of shards is computed once, alternately by each of the two."""
        cluster, rows, indices = self._cluster, self._shard_rows, range(len(self._shard_rows))
        args = cluster.broadcast_value(self._source.make_factory()), self.plan.budget.backend
        blocks = {}
        for a, b in combinations_with_replacement(indices, 2):
            workers = cluster.get_workers(a if (a + b) % 2 else b)
            block = cluster.submit_task(workers, tasks.compute_block, *args, rows[a], rows[b])
            blocks[a, b] = blocks[b, a] = block
        block_rows = [[blocks[a, b] for b in indices] for a in indices]
        return [
            cluster.submit_task(cluster.get_workers(index), tasks.assemble_rows, index, *block_row)
            for index, block_row in enumerate(block_rows)
        ]

    def _map_panels(self, function: PanelFunction, *args: Any) -> list[Any]:
        shards = self._map_shards(partial(tasks.map_panels, function, args))
        panels = [panel for _, results in shards for panel in results]
        return [result for _, result in sorted(panels, key=lambda panel: panel[0])]

    def _map_shards(self, task: Callable[[Source, Positions], Any]) -> list[tuple[Positions, Any]]:
        """``(rows, task(submatrix, rows))`` for each shard that holds rows of this matrix."""
        cluster, selections, futures = self._cluster, [], []
        request = cluster.broadcast_value((task, None if self._is_whole else self._columns))
        locations = cluster.locate_futures(self._shards)
        for index, (shard, span) in enumerate(zip(self._shards, self._spans, strict=True)):
            rows, shard_rows = intersect_positions(self._rows, span)
            if len(rows):
                workers = locations[index] or cluster.get_workers(index)
                args = request, shard, rows, shard_rows
                futures.append(cluster.submit_task(workers, tasks.run_on_shard, *args))
                selections.append(rows)
        return list(zip(selections, cluster.gather_results(futures), strict=True))
