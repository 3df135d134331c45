"""For ``gpu-pe classify``: cross-validation beside 1-NN, and predictions for other objects."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from warnings import catch_warnings

import numpy as np
from sklearn.base import clone

from gpu_pe.backends import BackendRequest, CpuBackend
from gpu_pe.errors import InputError, check_count
from gpu_pe.estimators.relational import RelationalSVC
from gpu_pe.progress import track_progress
from gpu_pe.solvers import dense
from gpu_pe.sources.distance_matrix import DistanceMatrix
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.reference import Reference
from gpu_pe.sources.storage import create_store
from gpu_pe.threads import parallel_map, single_threaded_blas, split_range

_PANEL_ENTRIES = 1 << 24
_MAX_PARALLEL_OBJECTS = 2000  # up to this size, folds in parallel are faster than threaded BLAS
_MAX_PARALLEL_FOLDS = 8  # bounds the memory


def build_evaluation_job(matrix: Input, n: int, fold_count: int) -> Job:
    """Cross-validation on n labelled objects."""
    size = 2 * n * n * matrix.dtype.itemsize
    seconds = fold_count * dense.estimate_cpu_seconds(min(n, _MAX_PARALLEL_OBJECTS))
    if matrix.metric is not None and matrix.objects is not None:
        seconds += matrix.metric.estimate_cpu_seconds(matrix.objects) * n / matrix.n
    description, is_on_demand = f"cross-validating on {n:,} objects", matrix.metric is not None
    return Job(description, size, "label fewer objects", 1, seconds, is_on_demand=is_on_demand)


class Evaluation:
    """Computes the distances among the labelled objects once, for all folds and predictions.

    ``model`` takes precomputed distances. An empty string in ``labels`` marks an unlabelled object.

    Attributes
    ----------
    labelled, unlabelled : arrays of object indices
    labels, folds : arrays with an entry for each of ``labelled``
    backend : str
    """

    def __init__(
        self, model: Any, matrix: Input, labels: Sequence[str], fold_count: int, seed: int
    ) -> None:
        is_labelled = np.array(labels) != ""
        self.labelled, self.unlabelled = np.flatnonzero(is_labelled), np.flatnonzero(~is_labelled)
        self.labels, self._matrix = np.array(labels)[is_labelled], matrix
        self.folds = _assign_folds(self.labels, check_count(fold_count, "folds", 2), seed)
        job = build_evaluation_job(matrix, len(self.labels), fold_count)
        CpuBackend().check_memory(job.workspace_bytes, job.description, job.remediation_hint)
        # A source validates its matrix as distances and assumes symmetry; RelationalSVC must not.
        self._is_raw = isinstance(model, RelationalSVC) and not matrix.similarities
        is_lazy = self._is_raw or matrix.metric is not None
        self._source = matrix.open_lazily(job) if is_lazy else matrix.open(job).source
        self.backend = self._source.backend.name
        self._model = clone(model).set_params(backend=BackendRequest(self.backend, True))
        if "squared" in model.get_params():
            self._model.set_params(squared=matrix.input_metadata.squared)
        self._distances = self._read_rows(self.labelled)

    def cross_validate(self) -> tuple[np.ndarray, np.ndarray]:
        """Each labelled object's class by the model and by 1-NN, both from the other folds."""
        distances, by_model, by_neighbor = self._distances, self.labels.copy(), self.labels.copy()
        are_similarities = distances.diagonal().mean() > distances.mean()
        find_nearest = np.argmax if are_similarities else np.argmin

        def predict_fold(fold: int) -> None:
            train, test = np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)
            rows = distances[np.ix_(test, train)]
            by_model[test] = self._fit_model(distances[np.ix_(train, train)], train).predict(rows)
            by_neighbor[test] = self.labels[train][find_nearest(rows, axis=1)]
            advance(1)

        folds = range(self.folds.max() + 1)
        with track_progress("cross-validation", len(folds), "folds") as advance:
            if len(distances) <= _MAX_PARALLEL_OBJECTS and self.backend == "cpu":
                with single_threaded_blas, catch_warnings():  # see train_linear_svm
                    for batch in split_range(len(folds), _MAX_PARALLEL_FOLDS):
                        parallel_map(predict_fold, folds[batch])
            else:
                for fold in folds:
                    predict_fold(fold)
        return by_model, by_neighbor

    def predict_unlabelled(self) -> list[str]:
        return self._predict_panels(self.unlabelled, self._read_rows)

    def predict_queries(self, queries: Any) -> list[str]:
        """``queries`` are raw objects if there is a metric, and otherwise rows of distances."""
        matrix = self._matrix
        reference = Reference.from_input(matrix, matrix.input_metadata, self.labelled)
        source = reference.compute_query_distances(queries, None, matrix.backend_choice).source
        indices = np.arange(source.shape[0])
        return self._predict_panels(indices, source.read_to_host)

    @cached_property
    def _final_model(self) -> Any:
        return self._fit_model(self._distances, slice(None))

    def _predict_panels(
        self, indices: np.ndarray, read_rows: Callable[[np.ndarray], Any]
    ) -> list[str]:
        predictions = []
        for panel in split_range(len(indices), _PANEL_ENTRIES // len(self.labelled)):
            predictions += self._final_model.predict(read_rows(indices[panel])).tolist()
        return predictions

    def _fit_model(self, values: np.ndarray, subset: Any) -> Any:
        ids, rounding = self._matrix.ids, self._matrix.input_metadata.rounding
        ids = ids and tuple(ids[index] for index in self.labelled[subset])
        return clone(self._model).fit(DistanceMatrix(values, ids, rounding), self.labels[subset])

    def _read_rows(self, rows: np.ndarray) -> np.ndarray:
        """The distances from these objects to the labelled ones, on the host."""
        if self._is_raw and self._matrix.metric is None:
            return create_store(self._matrix.data.values).read_block(rows, self.labelled)
        return self._source.read_to_host(rows, self.labelled)


def _assign_folds(labels: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Stratified, round-robin within each class, so a class may be smaller than ``fold_count``."""
    classes, sizes = np.unique(labels, return_counts=True)
    if (sizes > 1).sum() < 2:
        raise InputError(
            "cross-validation needs two classes of two objects or more, but the labels give "
            f"{len(classes):,} classes of {len(labels):,} objects"
        )
    tie_breakers = np.random.default_rng(check_count(seed, "seed", 0)).permutation(len(labels))
    return np.lexsort((tie_breakers, labels)).argsort() % fold_count
