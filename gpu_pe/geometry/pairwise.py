"""Distances between raw objects."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, is_on_device
from gpu_pe.backends import Backend, BackendChoice, CpuBackend, choose_backend
from gpu_pe.backends.tiling import check_result_memory, get_result_layout
from gpu_pe.metrics import Metric, Objects, resolve_metric
from gpu_pe.progress import track_progress
from gpu_pe.sources.labeled_array import attach_ids
from gpu_pe.threads import split_range

_BLOCK_BYTES = 1 << 28


def pairwise_distances(
    x: Any,
    y: Any = None,
    *,
    metric: str | Callable[..., float] | Metric,
    metric_params: Mapping[str, Any] | None = None,
    backend: BackendChoice = "auto",
    client: Any = None,
) -> Array:
    """Distances, not squared, from each object of ``x`` to each of ``y``.

    Parameters
    ----------
    x, y : array, data frame, list or dict
        Rows of a table, which may be a sparse matrix, a ``biom.Table`` or an ``AnnData``; series of
        shape (steps,) or (steps, channels); or strings. ``y`` defaults to ``x``. Named features
        are matched by name.
    metric : str or function
        A name from docs/metrics.md, such as "braycurtis", "weighted_unifrac", "dtw" or
        "geodesic", or a function ``f(a, b)``, which Numba compiles if it can.
    metric_params : dict, optional
        ``tree`` for UniFrac; ``window`` for DTW; ``matrix``, ``gap_open`` and ``gap_extend`` for
        alignment; a function's further arguments.
    client : dask.distributed.Client, optional
        Compute blocks of the matrix on its workers.

    Returns
    -------
    (len(x), len(y)) array
        With no ``y``, exactly symmetric with a zero diagonal. If the objects have IDs, it
        carries them, and other functions join it by ID. It is on the GPU only if the input was,
        has no IDs, and there is no ``client``.

    Examples
    --------
    >>> pairwise_distances([[0], [1], [1, 1, 1, 1]], metric="dtw")
    array([[0., 1., 2.],
           [1., 0., 0.],
           [2., 0., 0.]])
    """
    metric = resolve_metric(metric, metric_params)
    row_objects, column_objects = (
        metric.prepare_objects(x),
        None if y is None else metric.prepare_objects(y),
    )
    ids = row_objects.ids, (row_objects if column_objects is None else column_objects).ids
    if client is not None:
        from gpu_pe.sources.distributed.source import iterate_cluster_blocks

        blocks = iterate_cluster_blocks(client, metric, row_objects, column_objects, backend)
    else:
        inputs = [item.values for item in (row_objects, column_objects) if item is not None]
        seconds = metric.estimate_cpu_seconds(row_objects, column_objects)
        selected = choose_backend(backend, *inputs, cpu_seconds=seconds, needs_numba_cuda=True)
        if selected.name == "cpu" or (any(map(is_on_device, inputs)) and not any(ids)):
            return attach_ids(selected.compute_pairwise(metric, row_objects, column_objects), ids)
        blocks = iterate_distance_blocks(metric, row_objects, column_objects, selected)
    shape, dtype = get_result_layout(row_objects, column_objects)
    check_result_memory(CpuBackend(), shape, dtype)
    out = np.empty(shape, dtype)
    for rows, columns, block in blocks:
        out[rows, columns] = block
    return attach_ids(out, ids)


def iterate_distance_panels(
    metric: Metric, x: Objects, y: Objects | None, backend: Backend
) -> Iterator[np.ndarray]:
    """The matrix on the host, in consecutive panels of whole rows."""
    (height, width), _ = get_result_layout(x, y)
    panels = split_range(height, _get_block_entries(x, y, backend) // width)
    if len(panels) > 1 and y is None:
        y = x
    with track_progress(metric.name, height, "rows") as advance:
        for rows in panels:
            yield backend.start_download(backend.compute_pairwise(metric, x.take(rows), y))()
            advance(rows.stop - rows.start)


def iterate_distance_blocks(
    metric: Metric, x: Objects, y: Objects | None, backend: Backend
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """The matrix on the host, as (rows, columns, block). With no ``y``, a pair is computed once."""
    shape, dtype = get_result_layout(x, y)
    is_sparse_on_gpu = x.kind == "sparse" and backend.name == "cuda"
    if is_sparse_on_gpu and 2 * math.prod(shape) * dtype.itemsize < backend.get_available_bytes():
        # The host packs sparse operands for each call, which costs more than the GPU's kernels.
        distances = backend.compute_pairwise(metric, x, y)
        for rows in split_range(len(x), _get_block_entries(x, y, backend) // shape[1]):
            yield rows, slice(0, shape[1]), backend.start_download(distances[rows])()
        return
    if y is not None:
        top = 0
        for panel in iterate_distance_panels(metric, x, y, backend):
            yield slice(top, top := top + len(panel)), slice(0, len(y)), panel
        return
    spans = split_range(len(x), math.isqrt(_get_block_entries(x, y, backend)))
    with track_progress(metric.name, len(spans) * (len(spans) + 1) // 2, "blocks") as advance:
        for index, columns in enumerate(spans):
            column_objects = x.take(columns)
            block = backend.compute_pairwise(metric, column_objects, None)
            yield columns, columns, backend.start_download(block)()
            advance(1)
            for rows in spans[:index]:
                block = backend.compute_pairwise(metric, x.take(rows), column_objects)
                yield rows, columns, backend.start_download(block)()
                yield columns, rows, backend.start_download(block.T)()
                advance(1)


def _get_block_entries(x: Objects, y: Objects | None, backend: Backend) -> int:
    """The number of distances in one block or panel."""
    shape, dtype = get_result_layout(x, y)
    if math.prod(shape) * dtype.itemsize <= _BLOCK_BYTES // 16:
        return math.prod(shape)
    available_bytes = min(backend.get_available_bytes(), CpuBackend().get_available_bytes())
    return min(_BLOCK_BYTES, available_bytes // 8) // dtype.itemsize
