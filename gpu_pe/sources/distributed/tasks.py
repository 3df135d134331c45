"""The functions that a cluster's workers run."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends import Backend, CpuBackend, choose_backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.sources.base import (
    Asymmetry,
    PanelFunction,
    PanelStatistics,
    Source,
    compute_asymmetry,
    compute_panel_statistics,
)
from gpu_pe.sources.distributed.cluster import get_worker_budget
from gpu_pe.sources.indexing import Positions, to_index_array, to_selection
from gpu_pe.sources.plan import Job, MemoryBudget, make_plan
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.sources.storage import Store
from gpu_pe.sources.streamed import PanelSource, SourceFactory, StreamedSource, make_array_factory


@dataclass(frozen=True)
class Shard:
    source: Source
    size: int

    def __sizeof__(self) -> int:
        """Makes Dask move tasks to the shard, and not the shard to the tasks."""
        return self.size


def compute_block(factory: SourceFactory, backend: str, rows: slice, columns: slice) -> np.ndarray:
    return factory(choose_backend(backend)).read_to_host(rows, columns)


def assemble_rows(shard_index: int, *blocks: np.ndarray) -> SourceFactory:
    """A shard's rows, from upper-triangle blocks. Those left of the diagonal are transposed."""
    row = [block.T if index < shard_index else block for index, block in enumerate(blocks)]
    values = np.empty((len(row[0]), sum(block.shape[1] for block in row)), row[0].dtype)
    return make_array_factory(np.concatenate(row, axis=1, out=values))


def create_shard(job: Job, planned: MemoryBudget, factory: SourceFactory, rows: slice) -> Shard:
    backend, budget = get_worker_budget(planned)
    source = factory(backend).take_submatrix(rows)
    plan = make_plan(job, replace(source.describe_matrix(), is_shard=True), budget)
    return Shard(source.apply_plan(plan), min(plan.matrix.size, plan.memory_bytes, 1 << 28))


def run_on_shard(request: tuple, shard: Shard, rows: Positions, shard_rows: Positions) -> Any:
    """Call ``function(submatrix, rows)``. ``request`` is ``(function, columns or None)``."""
    (function, columns), source = request, shard.source
    if columns is None:
        return function(source, rows)
    if isinstance(source, ResidentSource):  # its submatrix would be a copy outside the plan
        source = StreamedSource(Store(source.values), source.backend, source.panel_entries)
    return function(source.take_submatrix(to_selection(shard_rows), to_selection(columns)), rows)


def validate_and_multiply_rows(
    block: np.ndarray, scaling: DistanceScaling, shift: float, source: Source, rows: Positions
) -> list[tuple[PanelStatistics, np.ndarray]]:
    """The statistics and the product of each panel of a whole shard, from one pass."""
    backend, top, results = source.backend, int(rows[0]), []
    vectors = backend.asarray(block)
    if isinstance(source, PanelSource):
        panels = source.iterate_panels()
    else:
        panels = iter([(slice(0, len(rows)), source.read_matrix())])
    for local, panel in panels:
        absolute = slice(top + local.start, top + local.stop)
        statistics = compute_panel_statistics(backend, panel, absolute, scaling)
        with np.errstate(all="ignore"):  # the entries are not validated yet
            product = backend.multiply_squared(panel, vectors, scaling, shift, False)
        results.append((statistics, to_host(product)))
    return results


def map_panels(function: PanelFunction, args: tuple, source: Source, rows: Positions) -> list[Any]:
    """Each panel's first row and result. A panel's rows are consecutive in the whole matrix."""
    positions, results = to_index_array(rows), []
    bounds = [0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)]

    def call_with_offset(backend: Backend, panel: Array, local: slice, top: int) -> tuple[int, Any]:
        absolute = slice(top + local.start, top + local.stop)
        return absolute.start, function(backend, panel, absolute, *args)

    for start, stop in pairwise(bounds):
        run = source if len(bounds) == 2 else source.take_submatrix(slice(start, stop))
        results += run.map_rows(call_with_offset, int(positions[start]))
    return results


def call_on_host(
    backend: Backend, panel: Array, rows: slice, function: PanelFunction, *args: Any
) -> Any:
    """For a caller with no GPU, whose arguments and results are host arrays."""
    return function(CpuBackend(), to_host(panel), rows, *args)


def read_tile(shard: Shard, rows: slice, columns: slice) -> np.ndarray:
    return shard.source.read_to_host(rows, columns)


def compare_tile(shard: Shard, rows: slice, columns: slice, top: int, lower: Array) -> Asymmetry:
    return compute_asymmetry(shard.source.take_submatrix(rows, columns), lower, top, columns.start)
