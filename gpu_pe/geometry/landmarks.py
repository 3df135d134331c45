"""An approximate embedding from the distances between all n objects and L landmarks.

Let C be the (n, L) block of commonalities, with each column weighted by the root of the number of
objects that its landmark represents. The leading left singular vectors U of C span the embedding,
and the core M of ``B = U M U'`` is fitted to C by least squares. Unlike the Nystrom method, this
never inverts the landmarks' own matrix, whose eigenvalues can be near zero when signs are mixed.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from gpu_pe.arrays import Array, to_host
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.geometry.commonality import CenteredOperator, compute_zero_tolerance
from gpu_pe.geometry.embedding import Embedding, Landmarks
from gpu_pe.geometry.projection import Projector
from gpu_pe.geometry.signature import count_signature
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.ids import resolve_indices
from gpu_pe.progress import track_progress
from gpu_pe.solvers import dense
from gpu_pe.solvers.base import compute_orientation, compute_priority, rank_eigenvalues
from gpu_pe.sources.base import PANEL_ENTRIES, Source
from gpu_pe.sources.distances import Distances, InputMetadata
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.reference import Reference, check_query_distances
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.threads import single_threaded_blas, split_range

_SAMPLE_SIZE = 256  # the maximum number of rows, and of columns, in the error estimate
_OVERSAMPLING = 10  # extra vectors in the subspace iteration
# C'C may replace C if each squared singular value exceeds this fraction of its trace.
_MIN_NORMAL_FRACTION = 1e-10
_MAX_COSINE = 1e-9  # between fitted axes that need no rotation, as in float64 about the centroid


def resolve_landmarks(landmarks: Any, data: Input) -> tuple[Any, np.ndarray | None]:
    """The number of landmarks and, if ``landmarks`` lists indices or IDs, their indices."""
    if not np.ndim(landmarks):
        return landmarks, None
    indices = resolve_indices(landmarks, data.n, data.ids, "landmarks")
    if len(repeated := np.flatnonzero(np.bincount(indices) > 1)):
        raise InputError(f"landmarks lists the object at index {repeated[0]} more than once")
    return len(indices), indices


def get_landmark_axis_count(count: Any, k: int | None) -> int:
    """The number of axes to compute from ``count`` landmarks, if k are requested."""
    if not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 2:
        raise InputError(f"landmarks must be a number of objects, at least 2, not {count!r}")
    if k is not None and 2 * k > int(count):
        raise InputError(
            f"{count} landmarks give at most {int(count) // 2} stable axes, not {k}; "
            f"use at least {2 * k} landmarks, and better {10 * k}"
        )
    return k or int(count) // 2


def build_landmark_job(data: Input, solver: Solver) -> Job:
    """The workspace excludes the (n, L) block, which goes to a file if it does not fit."""
    n, count, k = data.n, solver.n, solver.k or 1
    byte_count = solver.job.workspace_bytes + 32 * count**2 + 8 * n * (3 * k + 8)
    description = f"finding {k:,} axes of {n:,} objects from {count:,} landmarks"
    seconds = 0.0
    if data.metric is not None and data.objects is not None:
        seconds = data.metric.estimate_cpu_seconds(data.objects) * 2 * count / n
    hint = "ask for fewer axes or landmarks"
    return Job(description, byte_count, hint, 0, seconds, is_on_demand=True)


def embed_from_landmarks(
    data: Input,
    solver: Solver,
    select: str,
    center: np.ndarray | None,
    indices: np.ndarray | None = None,
) -> Embedding:
    """``solver`` is for the landmarks' own matrix. Without ``indices``, landmarks are sampled."""
    job, random = build_landmark_job(data, solver), np.random.default_rng(solver.seed)
    plan, source = data.plan(job), data.open_lazily(job)
    backend, metadata = source.backend, data.input_metadata
    block_bytes = data.n * solver.n * source.dtype.itemsize
    fits = plan.memory_bytes + block_bytes <= plan.budget.size
    with nullcontext() if fits else TemporaryFile() as file:
        block = _LandmarkBlock(data, source, solver.n, file)
        if indices is None:
            weights = _sample_landmarks(block, random)
        else:
            weights = np.full(solver.n, 1 / solver.n)
            block.add_columns(indices)
        indices = block.indices
        square = ResidentSource(block.take_landmark_submatrix(), backend)
        distances = Distances(square, replace(metadata, positions=indices))
        centered = CenteredOperator(distances, weights)
        if solver.is_dense:
            spectrum = dense.compute_spectrum(centered)
        else:
            spectrum = solver.apply_budget(data, job).find_eigenpairs(centered, select).spectrum
        signature = count_signature(centered, spectrum, select)
        if signature.exact and not signature.negative:
            select = "positive"  # a negative eigenvalue of the core would be a fitting error
        k = solver.k or 1
        if solver.is_dense:  # axes far beyond the landmarks' own rank cannot be fitted
            rank = int((abs(spectrum) > centered.compute_tolerances(built=True)[0]).sum())
            k = min(k, 2 * rank + _OVERSAMPLING)
        values, vectors = _fit_axes(block, square.values, weights, k, select, random)
        projector = Projector(
            Reference.from_input(data, metadata, indices),
            distances.convert_output(vectors, distances.dtype),
            values,
            weights,
            centered.diagonal * distances.unit,
            block.largest,
            distances.mean * distances.unit,
        )
        x, residuals = backend.xp.empty((data.n, len(values))), backend.xp.empty(data.n)
        cells = metadata.get_cell_names()
        with single_threaded_blas:
            for rows, panel in block.iterate_panels():
                x[rows], residuals[rows] = projector.project_source(
                    ResidentSource(panel, backend), cells
                )
        del block

    origin = x.mean(0) if center is None else backend.asarray(center) @ x
    x -= origin
    gram, signs, rotation = to_host(x.T @ x), np.sign(values), np.eye(len(values))
    values, lengths = signs * gram.diagonal(), np.sqrt(gram.diagonal())
    is_orthogonal = (abs(gram / lengths / lengths[:, None] - rotation) < _MAX_COSINE).all()
    if not is_orthogonal or (np.diff(compute_priority(values, select)) > 0).any():
        values, rotation = _diagonalize_axes(gram, signs, select)
        x = x @ backend.asarray(rotation)
    orientation = compute_orientation(x.T).T if len(values) else backend.xp.ones((1, 0))
    x *= orientation
    sample_size = min(_SAMPLE_SIZE, math.isqrt(data.n * solver.n))
    samples = _sample_objects(x, residuals, sample_size, random)
    error, missing_norm, pair_count = _estimate_error(source, metadata, x, values, samples)
    residual_norm = float(np.linalg.norm(residuals / distances.unit)) * distances.unit
    return Embedding(
        coordinates=distances.convert_output(x, distances.dtype),
        eigenvalues=distances.convert_output(values),
        signature=replace(signature, exact=False),
        residuals=distances.convert_output(residuals),
        trace=float(values.sum()) + float(residuals.sum()),
        norm=math.hypot(*values, max(missing_norm, residual_norm)),
        ids=data.ids,
        backend=backend.name,
        passes=1,
        projector=replace(projector, origin=to_host(origin), turn=rotation * to_host(orientation)),
        landmarks=Landmarks(indices, error, pair_count),
    )


def _read_distances(
    source: Source, metadata: InputMetadata, rows: Any, columns: np.ndarray
) -> tuple[Array, float]:
    """A validated part of the matrix, and its largest value."""
    part = ResidentSource(source.take_submatrix(rows, columns).read_matrix(), source.backend)
    row_indices = range(source.shape[0])[rows] if isinstance(rows, slice) else rows
    cells = replace(metadata.get_cell_names(), positions=(row_indices, columns))
    return part.values, check_query_distances(part, metadata.dtype, metadata.squared, cells)


class _LandmarkBlock:
    """The stored values between all objects and the landmarks, each read or computed once.

    Its row panels are in ``file`` or, if that is None, in the backend's memory.
    """

    def __init__(self, data: Input, source: Source, count: int, file: IO[bytes] | None) -> None:
        self.source, self.metadata, self.count = source, data.input_metadata, count
        self.n, self.backend, self._file = data.n, source.backend, file
        self.indices, self.column_means, self.largest = np.empty(0, int), np.empty(0), 0.0
        object_length = 0 if data.objects is None else data.objects.values.size // data.n
        entries = min(source.panel_entries // 2, PANEL_ENTRIES[self.backend.name])
        self._row_ranges = split_range(data.n, max(1, entries // max(count, object_length)))
        self._panels: dict[int, Array] = {}

    def add_columns(self, indices: np.ndarray) -> np.ndarray:
        """Return each object's mean squared distance to these landmarks.

        A later call merges its columns with the earlier ones, in ascending order of index.
        """
        scaling, merged = DistanceScaling(self.metadata.squared), np.append(self.indices, indices)
        order = merged.argsort() if len(self.indices) else np.arange(len(merged))
        row_means, column_means = np.empty(self.n), np.zeros(len(indices))
        with track_progress("reading landmarks", self.n, "rows") as advance:
            for rows in self._row_ranges:
                panel, largest = _read_distances(self.source, self.metadata, rows, indices)
                squares, self.largest = scaling.compute_squares(panel), max(self.largest, largest)
                row_means[rows] = to_host(squares.mean(1))
                column_means += to_host(squares.sum(0)) / self.n
                if len(self.indices):
                    panel = self.backend.xp.hstack([self._load_panel(rows), panel])
                    panel = panel.take(self.backend.asarray(order), 1)
                self._store_panel(rows, panel)
                advance(len(panel))
        self.indices = merged[order]
        self.column_means = np.append(self.column_means, column_means)[order]
        return row_means

    def iterate_panels(self) -> Iterator[tuple[slice, Array]]:
        return ((rows, self._load_panel(rows)) for rows in self._row_ranges)

    def take_landmark_submatrix(self) -> Array:
        """The (L, L) values between the landmarks."""
        square = self.backend.xp.empty((self.count, self.count), self.source.dtype)
        for rows, panel in self.iterate_panels():
            inside = np.flatnonzero((rows.start <= self.indices) & (self.indices < rows.stop))
            square[inside] = panel[self.indices[inside] - rows.start]
        return square

    def _store_panel(self, rows: slice, panel: Array) -> None:
        if self._file is None:
            self._panels[rows.start] = panel
        else:
            self._file.seek(rows.start * self.count * self.source.dtype.itemsize)
            self._file.write(np.ascontiguousarray(to_host(panel), self.source.dtype).data)

    def _load_panel(self, rows: slice) -> Array:
        if self._file is None:
            return self._panels[rows.start]
        shape, dtype = (rows.stop - rows.start, len(self.indices)), self.source.dtype
        self._file.seek(rows.start * self.count * dtype.itemsize)
        content = self._file.read(math.prod(shape) * dtype.itemsize)
        return self.backend.asarray(np.frombuffer(content, dtype).reshape(shape))


def _sample_landmarks(block: _LandmarkBlock, random: np.random.Generator) -> np.ndarray:
    """Fill the block, and return the landmarks' inverse-probability weights, which sum to 1.

    Three quarters are uniform. The others favour objects with an atypical mean squared distance.
    """
    n, uniform_count = block.n, max(2, 3 * block.count // 4)
    uniform = np.sort(random.choice(n, uniform_count, replace=False))
    row_means, extra_count = block.add_columns(uniform), block.count - uniform_count
    scores = _normalize_squares(row_means - np.median(row_means))
    probabilities = np.minimum(1, extra_count * scores)
    priorities = probabilities / (1 - random.random(n))
    priorities[uniform] = -1
    if extra_count:
        block.add_columns(np.sort(np.argpartition(-priorities, extra_count)[:extra_count]))
    weights = 1 / (uniform_count + (n - uniform_count) * probabilities[block.indices])
    return weights / weights.sum()


def _normalize_squares(values: np.ndarray) -> np.ndarray:
    """Probabilities proportional to the squares of ``values``; uniform if all are zero."""
    largest = abs(values).max()
    squares = (values / largest) ** 2 if largest else np.ones(len(values))
    return squares / squares.sum()


def _fit_axes(
    block: _LandmarkBlock,
    square: Array,
    weights: np.ndarray,
    k: int,
    select: str,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """At most k eigenvalues of the core, and the (k, L) ``Projector.vectors``."""
    backend, count = block.backend, block.count
    scaling = DistanceScaling.from_largest(block.largest, block.metadata.squared)
    means = backend.asarray(block.column_means / scaling.unit)
    roots = np.sqrt(block.n * weights)[:, None]
    squares = scaling.compute_squares(to_host(square))
    # A rank near L would fit the landmarks exactly and extrapolate badly.
    rank = max(k, min(2 * k if select == "magnitude" else 4 * k, count // 4 + k // 2))

    def center_and_weight(rows: np.ndarray) -> np.ndarray:
        return (rows - weights @ rows) * roots

    def iterate_deviations() -> Iterator[Array]:
        for _, panel in block.iterate_panels():
            deviations = scaling.compute_squares(panel)
            deviations -= means
            yield deviations

    def multiply_deviations(coefficients: Array) -> tuple[Array, Array]:
        """For Y = (S - means) coefficients: (S - means)'Y and Y'Y."""
        if normal is not None:
            gram = coefficients.T @ (total := normal @ coefficients)
            if gram.diagonal().min() > _MIN_NORMAL_FRACTION * normal.trace():
                return total, gram
        total, gram = backend.xp.zeros((count, width)), backend.xp.zeros((width, width))
        for deviations in iterate_deviations():
            image = deviations @ coefficients
            total += deviations.T @ image
            gram += image.T @ image
        return total, gram

    # Subspace iteration on C'C, started from the landmarks' rows. C Q = (S - means) coefficients.
    width = min(rank + _OVERSAMPLING, count)  # a wide Q is cheaper to multiply by C'C than by C
    normal: Any = sum(x.T @ x for x in iterate_deviations()) if 4 * width > count else None
    product = center_and_weight(squares @ random.normal(size=(count, rank + _OVERSAMPLING)))
    for _ in range(2):
        basis = np.linalg.qr(product)[0] * roots
        coefficients = (np.outer(weights, basis.sum(0)) - basis) / 2
        total, gram = map(to_host, multiply_deviations(backend.asarray(coefficients)))
        product = center_and_weight(total) / -2
    norm = block.n * math.sqrt(weights @ squares**2 @ weights)
    tolerance = compute_zero_tolerance(block.n, norm, block.metadata.dtype)
    whitening = _whiten_gram(gram, tolerance)[:, :rank]
    coefficients = coefficients @ whitening  # U = (S - means) coefficients
    core = _solve_least_squares(center_and_weight(squares @ coefficients), product @ whitening)
    values, vectors = np.linalg.eigh((core + core.T) / 2)
    order = rank_eigenvalues(values, select)[:k]
    order = order[compute_priority(values[order], select) > tolerance]
    values = values[order]
    return values * scaling.unit, -2 * (coefficients @ vectors[:, order] * values).T


def _solve_least_squares(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``lstsq`` for columns of about unit length, by the normal equations with one refinement."""
    gram = a.T @ a
    inverse = np.linalg.inv(gram + np.finfo(float).eps * (1 + gram.trace()) * np.eye(len(gram)))
    solution = inverse @ (a.T @ b)
    return solution + inverse @ (a.T @ (b - a @ solution))


def _whiten_gram(gram: np.ndarray, tolerance: float) -> np.ndarray:
    """For ``gram = Y'Y``: the T for which Y T holds the singular vectors above ``tolerance``.

    If Y is ill-conditioned, equilibrating its columns keeps the values that squaring would lose.
    """
    if gram.diagonal().min() > _MIN_NORMAL_FRACTION * gram.trace():
        values, vectors = np.linalg.eigh(gram)
        values = np.where(values > 1e-14 * values[-1], values, 0)
        singular_values, right = np.sqrt(values[::-1]), vectors.T[::-1]
    else:
        scales = np.sqrt(np.maximum(gram.diagonal(), np.finfo(float).tiny))
        values, vectors = np.linalg.eigh(gram / scales / scales[:, None])
        factor = (vectors * np.sqrt(np.where(values > 1e-12, values, 0))).T * scales
        _, singular_values, right = np.linalg.svd(factor)
    is_nonzero = singular_values > tolerance
    return right[is_nonzero].T / singular_values[is_nonzero]


def _diagonalize_axes(
    gram: np.ndarray, signs: np.ndarray, select: str
) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues of X J X', and the T that makes X T its principal axes.

    With X = QR they are the eigenvalues of R J R'. X's columns are nearly orthogonal, so R can
    come from their Gram matrix.
    """
    upper = np.linalg.cholesky(gram).T
    values, vectors = np.linalg.eigh(upper * signs @ upper.T)
    order = rank_eigenvalues(values, select)
    return values[order], np.linalg.solve(upper, vectors[:, order] * np.sqrt(abs(values[order])))


type _Samples = Iterator[tuple[np.ndarray, np.ndarray]]
"""Ascending indices of objects, and the number of objects that each represents."""


def _sample_objects(x: Array, residuals: Array, size: int, random: np.random.Generator) -> _Samples:
    """Two systematic samples, which favour large residuals and large coordinates."""
    probabilities = 2 / len(x) + _normalize_squares(to_host(residuals))
    probabilities += _normalize_squares(to_host((x * x).sum(1)))
    expected_counts = probabilities * (size / probabilities.sum())
    bounds = expected_counts.cumsum()[:-1]
    for _ in range(2):
        draws = bounds.searchsorted(random.random() + np.arange(size))
        indices, counts = np.unique(draws, return_counts=True)
        yield indices, counts / expected_counts[indices]


def _estimate_error(
    source: Source, metadata: InputMetadata, x: Array, values: np.ndarray, samples: _Samples
) -> tuple[float, float, int]:
    """The relative error of S, the norm of the commonality's error, and the number of pairs."""
    (rows, row_weights), (columns, column_weights) = samples
    stored, largest = _read_distances(source, metadata, rows, columns)
    scaling, signs = DistanceScaling.from_largest(largest, metadata.squared), np.sign(values)
    squares = scaling.compute_squares(to_host(stored))
    a, b = (to_host(x[indices]) / math.sqrt(scaling.unit) for indices in (rows, columns))
    errors = (a**2 @ signs)[:, None] + b**2 @ signs - 2 * a * signs @ b.T - squares

    def estimate_norm(matrix: np.ndarray) -> float:
        return math.sqrt(row_weights @ matrix**2 @ column_weights)

    relative_error = estimate_norm(errors) / (estimate_norm(squares) or 1)
    errors -= np.average(errors, 0, row_weights)
    errors -= np.average(errors, 1, column_weights, keepdims=True)
    return relative_error, estimate_norm(errors) * scaling.unit / 2, squares.size
