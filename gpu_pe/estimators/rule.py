"""A decision rule that is affine in the squared distances from a query to reference objects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpu_pe.arrays import Array, get_float_dtype, is_on_device, to_host
from gpu_pe.backends import Backend, BackendChoice, CpuBackend, choose_backend
from gpu_pe.backends.cpu.layout import MAX_SQUARED_COPY_ENTRIES
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.affine_products import multiply_weights
from gpu_pe.geometry.weights import WeightMatrix, is_sparse
from gpu_pe.metrics.objects import get_array_namespace
from gpu_pe.sources.base import ALL, PANEL_ENTRIES
from gpu_pe.sources.reference import Reference, align_query_columns, check_query_distances
from gpu_pe.sources.resident import ResidentSource, can_read_in_place
from gpu_pe.sources.validation import check_finite
from gpu_pe.threads import parallel_map, single_threaded_blas, split_range

_CACHED_ENTRIES = 1 << 16  # the size of a panel that NumPy processes within the cache


def densify_weights(weights: WeightMatrix) -> WeightMatrix:
    """For a few scores, a dense product is faster than the sparse one."""
    return weights.toarray() if is_sparse(weights) and weights.shape[0] <= 64 else weights


@dataclass(frozen=True, eq=False)
class Rule:
    """``scores = factor * S @ weights.T + offsets``, with S the scaled squared distances."""

    reference: Reference
    weights: WeightMatrix
    """(scores, reference objects), dense or sparse."""
    offsets: np.ndarray
    scaling: DistanceScaling
    factor: float = 1.0
    signed: bool = False
    """Whether the values are comparisons of any kind, which may be negative."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of release 0.1.0 hold two fields under other names."""
        new_names = {"known": "reference", "form": "scaling"}
        vars(self).update({new_names.get(name, name): value for name, value in state.items()})

    def compute_scores(self, queries: Any, backend: BackendChoice) -> np.ndarray:
        """(m, scores) float64, from m rows of distances or, with a metric, m raw objects."""
        if self.reference.objects is None:
            scores = self._score_distances(queries, backend)
        else:
            source = self.reference.compute_query_distances(queries, None, backend).source
            self._check_memory(source.shape[0])
            panels = source.map_rows(lambda backend, panel, _: self._score_panel(backend, panel))
            scores = np.concatenate(panels)
        if not (is_finite := np.isfinite(scores).all(1)).all():
            raise InputError(
                f"the distances of new object {is_finite.argmin()} are too far above the training "
                "distances to be squared; give both in the same unit"
            )
        return scores

    def _score_distances(self, queries: Any, choice: BackendChoice) -> np.ndarray:
        """One parallel pass, which also validates: a NaN or an infinity reaches the scores.

        Only then does a second pass locate the invalid entry.
        """
        reference = self.reference
        n, ids = reference.total or reference.n, reference.all_ids or reference.ids
        values, _, columns = align_query_columns(queries, n, ids, reference.positions)
        self._check_memory(len(values))
        backend = choose_backend(choice, values, needs_numba_cuda=is_sparse(self.weights))
        is_cpu, has_all_columns = backend.name == "cpu", columns is None
        values = to_host(values) if is_cpu and is_on_device(values) else values
        columns = None if has_all_columns else get_array_namespace(values).asarray(columns)
        # A panel that has to be copied is then in the cache, where NumPy is as fast as the kernel.
        is_in_place = has_all_columns and can_read_in_place(values, backend)
        is_fused = not is_cpu or (is_in_place and backend.should_use_jit(5e-10 * values.size))

        def score_rows(rows: slice) -> tuple[np.ndarray, bool]:
            panel = backend.asarray(_gather_columns(values[rows], columns))
            scores = self._score_panel(backend, panel, is_fused)  # first, because it prefetches
            return scores, not self.signed and float(panel.min()) < 0

        entry_count = PANEL_ENTRIES[backend.name] if is_fused else _CACHED_ENTRIES
        panels = split_range(len(values), entry_count // reference.n)
        if is_cpu and self.signed and has_all_columns and values.dtype in (np.float32, np.float64):
            results = [score_rows(ALL)]  # one threaded BLAS call
        elif is_cpu and len(panels) > 1 and values.size > MAX_SQUARED_COPY_ENTRIES:
            with single_threaded_blas:
                results = parallel_map(score_rows, panels)
        else:
            results = [score_rows(rows) for rows in panels]
        scores = np.concatenate([panel_scores for panel_scores, _ in results])
        if any(has_negative for _, has_negative in results) or not np.isfinite(scores).all():
            source, cells, _ = reference.compute_query_distances(queries, None, choice)
            if self.signed:
                check_finite(source, cells, "comparisons")
            else:
                check_query_distances(source, values.dtype, self.scaling.squared, cells)
        return scores

    def _check_memory(self, query_count: int) -> None:
        score_count = len(self.offsets)
        job = f"computing {score_count:,} scores for each of {query_count:,} objects"
        CpuBackend().check_memory(24 * query_count * score_count, job, "pass fewer at a time")

    def _score_panel(self, backend: Backend, values: Array, is_fused: bool = True) -> np.ndarray:
        factor = self.factor / self.scaling.unit
        with np.errstate(over="ignore", invalid="ignore"):
            if self.signed and is_sparse(self.weights):
                products = to_host(values) @ self.weights.T
            elif self.signed:
                products = values @ backend.asarray(self.weights, get_float_dtype(values.dtype)).T
            elif is_fused:
                source, factor = ResidentSource(values, backend), self.factor
                products = multiply_weights(source, self.scaling, self.weights, False, np.float64).T
            else:  # in float64 the squares need no scaling
                squares = values if self.scaling.squared else np.square(values, dtype=np.float64)
                products = squares @ self.weights.T
            return factor * to_host(products).astype(np.float64, copy=False) + self.offsets


def _gather_columns(panel: Array, columns: Array | None) -> Array:
    """``take`` is faster than indexing, but would first copy a column-major panel."""
    if columns is None:
        return panel
    return panel.take(columns, axis=1) if panel.flags.c_contiguous else panel[:, columns]
