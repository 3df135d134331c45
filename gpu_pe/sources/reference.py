"""The reference objects of a model, and the distances from query objects to them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpu_pe.arrays import Array, as_array, is_on_device, to_host
from gpu_pe.backends import BackendChoice, choose_backend
from gpu_pe.errors import InputError
from gpu_pe.ids import (
    find_label_order,
    get_axis_ids,
    is_row_numbering,
    reorder_by_id,
    restore_r_names,
)
from gpu_pe.metrics import Metric, Objects
from gpu_pe.sources.base import Source
from gpu_pe.sources.computed import MetricSource
from gpu_pe.sources.distance_matrix import DistanceMatrix, get_axis_labels
from gpu_pe.sources.distances import InputMetadata
from gpu_pe.sources.indexing import ALL
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.similarities import convert_query_similarities
from gpu_pe.sources.storage import create_store
from gpu_pe.sources.streamed import StreamedSource, wrap_array
from gpu_pe.sources.validation import (
    CellNames,
    Tolerances,
    check_finite,
    check_not_negative,
    check_range,
)

_QUERY_JOB = Job("measuring new objects", is_on_demand=True)


def align_query_columns(
    data: Any, n: int, ids: tuple[str, ...] | None, subset: np.ndarray | None = None
) -> tuple[Array, tuple[str, ...] | None, np.ndarray | None]:
    """An array of m rows, their IDs, and the column of each of the n objects (None: in order).

    With ``subset``, only the objects at those positions are required, and their columns suffice.
    """
    values, rows, columns = _split_labels(data)
    values = as_array(values)
    values = values[None] if values.ndim == 1 else values
    if hasattr(data, "rows") and columns is None and _is_header(values, ids):
        raise InputError(
            "the first row holds the known objects' IDs; if it is a header, say so with "
            "has_ids='columns' (--has-ids columns), and otherwise add a header"
        )
    if rows and columns is not None and (subset is None or len(columns) != len(subset)):
        _check_not_transposed(rows, tuple(map(str, columns)), ids or tuple(map(str, range(n))))
    if subset is not None and values.shape[1:] != (n,):
        index_labels = tuple(map(str, subset))
        if ids is None and columns is not None and set(map(str, columns)) == set(index_labels):
            n, ids, subset = len(subset), index_labels, None
        else:
            n, ids, subset = len(subset), ids and tuple(ids[index] for index in subset), None
    if ids and columns is not None and all(isinstance(name, str) for name in columns):
        columns = restore_r_names(list(columns), ids)
    order = find_label_order(columns, ids, n, "the new objects' columns")
    if values.ndim != 2 or not len(values) or (order is None and values.shape[1] != n):
        raise InputError(
            f"new distances must have a row for each new object and a column for each of the "
            f"{n:,} known objects, but their shape is {values.shape}"
        )
    if order is None:
        return values, rows, subset
    return values, rows, order if subset is None else order[subset]


def check_query_distances(source: Source, dtype: Any, squared: bool, cells: CellNames) -> float:
    """Refuse entries that are not distances, and return the largest."""
    extremes = source.map_rows(lambda _, panel, rows: (float(panel.min()), float(panel.max())))
    smallest, largest = float(np.min(extremes)), float(np.max(extremes))
    if not math.isfinite(largest - smallest):
        check_finite(source, cells)
    tolerance = Tolerances.from_largest(largest, dtype, squared).entry
    check_not_negative(source, smallest, tolerance, cells)
    check_range(largest, dtype)
    return largest


def _split_labels(data: Any) -> tuple[Any, tuple[str, ...] | None, Any]:
    """The values, row IDs and column labels of an array, a frame, a series or a parsed table."""
    if isinstance(data, DistanceMatrix):
        if data.ids is not None:
            return data.values, data.ids, data.ids
        data = data.values
    if hasattr(data, "redundant_form"):  # scikit-bio
        return data.data, tuple(data.ids), tuple(data.ids)
    if hasattr(data, "to_frame"):
        data = data.to_frame().T
    if hasattr(data, "rows") and hasattr(data, "values"):
        data, rows, columns = data.values, data.rows, data.columns
    else:
        rows, columns = get_axis_labels(data)
    return data, get_axis_ids(rows), columns


def _check_not_transposed(rows: tuple, columns: tuple, reference: tuple) -> None:
    """Two sets that are both numbered from 0 would otherwise be joined as if they were one."""
    if rows != reference or len(columns) == len(reference):
        return
    if is_row_numbering(columns) or set(columns).isdisjoint(reference):
        raise InputError(
            f"the new distances have a row for each of the {len(reference):,} known objects "
            f"and {len(columns):,} columns, but a row should be a new object; transpose it, or "
            "give the new objects first when computing them"
        )


def _is_header(values: Array, ids: tuple[str, ...] | None) -> bool:
    """Numeric IDs above a file's numbers look like one more row of them."""
    first = values[0].tolist() if values.ndim == 2 and len(values) > 1 else []
    return ids is not None and len(first) == len(ids) and {f"{v:.15g}" for v in first} == set(ids)


class QueryDistances(NamedTuple):
    """From m query objects to the reference objects. Unvalidated, and possibly lazy."""

    source: Source
    cells: CellNames
    on_device: bool


@dataclass(frozen=True, eq=False)
class Reference:
    n: int
    ids: tuple[str, ...] | None
    squared: bool
    self_similarities: np.ndarray | None = None
    metric: Metric | str | None = None
    """A string is the name of a user's function that was not saved."""
    objects: Objects | None = None
    positions: np.ndarray | None = None
    """Of landmarks, among the ``total`` objects that were embedded, which have ``all_ids``."""
    total: int | None = None
    all_ids: tuple[str, ...] | None = None
    from_identities: bool = False
    """Whether a command converted the reference's distances from percent identities."""

    @classmethod
    def from_input(
        cls,
        distance_input: Input,
        input_metadata: InputMetadata,
        positions: np.ndarray | None = None,
    ) -> "Reference":
        """For all of the user's objects, or for some. It keeps no view of the user's array."""
        indices = np.arange(distance_input.n) if positions is None else positions
        diagonal, objects = input_metadata.self_similarities, distance_input.objects
        reference = cls(
            len(indices),
            distance_input.ids,
            input_metadata.squared,
            None if diagonal is None else diagonal[indices],
            distance_input.metric,
            None if objects is None else objects.take(indices),
        )
        if positions is None:
            return reference
        return reference.as_landmarks(positions, distance_input.n)

    def as_landmarks(self, positions: np.ndarray, total: int) -> "Reference":
        """The reference for the landmarks at ``positions`` among ``total`` objects."""
        ids = self.ids and tuple(self.ids[index] for index in positions)
        return replace(self, ids=ids, positions=positions, total=total, all_ids=self.ids)

    def compute_query_distances(
        self, new: Any, self_similarities: Any, backend: BackendChoice, client: Any = None
    ) -> QueryDistances:
        """``new`` holds raw objects if there is a metric, and otherwise a row for each object.

        With a Dask ``client``, its workers compute or read the rows.
        """
        if self_similarities is not None and self.self_similarities is None:
            raise InputError("self_similarities is only for an embedding of similarities")
        if self.objects is not None:
            self.check_query_objects(new)
            return _compute_object_distances(self.get_metric(), new, self.objects, backend, client)
        n, ids = self.total or self.n, self.all_ids or self.ids
        values, row_ids, order = align_query_columns(new, n, ids, self.positions)
        if client is None:  # one pass never repays an upload
            source = wrap_array(values, choose_backend(backend, values), order)
        else:
            factory = partial(StreamedSource, create_store(values))
            source = _distribute_queries(client, factory, backend, _QUERY_JOB)
            source = source if order is None else source.take_submatrix(ALL, order)
        if self.self_similarities is not None:
            diagonal = _align_self_similarities(self_similarities, row_ids, len(values))
            source = convert_query_similarities(source, diagonal, self.self_similarities)
        columns = range(self.n) if self.positions is None else self.positions
        cells = CellNames(row_ids, ids, positions=(range(len(values)), columns))
        return QueryDistances(source, cells, is_on_device(values))

    def check_query_objects(self, new: Any) -> None:
        """Series may have any length, so a row of distances could be mistaken for a series."""
        reference, n, ids = self.objects, self.total or self.n, self.all_ids or self.ids
        if reference is None or reference.kind != "series" or getattr(new, "shape", ())[1:] != (n,):
            return
        columns = getattr(new, "columns", getattr(new, "features", None))
        has_reference_ids = columns is not None and ids == tuple(map(str, columns))
        values = new.values if isinstance(new, Objects) else as_array(new, "the new objects")
        if (has_reference_ids or not (reference.lengths == n).any()) and (values >= 0).all():
            raise InputError(
                f"the new objects look like distances to the {n:,} known series, but the model "
                "measures them itself; give the new series. If these are series, pass them as a "
                "list (--format table)"
            )

    def get_metric(self) -> Metric:
        if not isinstance(self.metric, Metric):
            raise InputError(
                f"the model measures objects with the function {self.metric}, which a file cannot "
                "hold; in Python, give it again with load(path, metric=...)"
            )
        return self.metric


def _compute_object_distances(
    metric: Metric, new: Any, reference_objects: Objects, choice: BackendChoice, client: Any
) -> QueryDistances:
    queries = metric.prepare_objects(new)
    factory = partial(MetricSource, metric, queries, reference_objects)
    seconds = metric.estimate_cpu_seconds(queries, reference_objects)
    source: Source
    if client is None:
        backend = choose_backend(choice, queries.values, cpu_seconds=seconds, needs_numba_cuda=True)
        source = factory(backend)
    else:
        job = replace(_QUERY_JOB, other_cpu_seconds=seconds, needs_numba_cuda=True)
        source = _distribute_queries(client, factory, choice, job)
    cells = CellNames(queries.ids, reference_objects.ids)
    return QueryDistances(source, cells, is_on_device(queries.values))


def _distribute_queries(client: Any, factory: Any, choice: BackendChoice, job: Job) -> Source:
    from gpu_pe.sources.distributed.source import distribute_source

    return distribute_source(client, factory, job, choice, None)


def _align_self_similarities(data: Any, ids: tuple[str, ...] | None, count: int) -> np.ndarray:
    if data is None:
        raise InputError(
            "this is an embedding of similarities, so it needs each new object's similarity to "
            "itself: give self_similarities (--self-similarities)"
        )
    values = to_host(as_array(data, "self_similarities")).astype(np.float64)
    values = reorder_by_id(data, values, ids, count, "self_similarities")
    if values.shape not in ((), (count,)) or not np.isfinite(values).all():
        raise InputError(f"self_similarities must be one finite number, or {count:,} of them")
    return np.broadcast_to(values, count)
