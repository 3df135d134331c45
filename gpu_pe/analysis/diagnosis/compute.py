"""Computes a diagnosis: exactly, as bounds, or from a sample of the objects."""

import math
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from gpu_pe.analysis.diagnosis.axioms import check_triangles, find_duplicates
from gpu_pe.analysis.diagnosis.result import Diagnosis
from gpu_pe.arrays import Array, count_signs, to_host
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.geometry.commonality import CenteredOperator
from gpu_pe.geometry.signature import MAX_EXACT_OBJECTS, Signature, count_signature
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.solvers import dense
from gpu_pe.solvers.base import rank_eigenvalues
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, Job, SourceOptions, as_input
from gpu_pe.sources.resident import ResidentSource

# Above MAX_EXACT_OBJECTS: the objects whose triples are checked, and the eigenvalues computed.
SAMPLE_SIZE, EIGENVALUE_COUNT = 2048, 64


def diagnose(
    distances: Any,
    *,
    exact: bool = False,
    sample: int | None = None,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> Diagnosis:
    """Report whether distances are a metric and Euclidean, and how many axes they need.

    Up to 4,096 objects every answer is exact. Above that, the triples among 2,048 random objects
    are checked, and the signature and the negative fraction are bounded.

    Parameters
    ----------
    distances : (n, n) array
    exact : bool
        Check every triple and find every eigenvalue at any size. It takes n^3 steps.
    sample : int, optional
        Diagnose only this number of random objects. No other distance is read or computed.

    Examples
    --------
    >>> result = diagnose([[0, 1, 3], [1, 0, 1], [3, 1, 0]])
    >>> result.is_metric, result.triangles.worst.excess, str(result.signature)
    (False, 1.0, '1 positive, 1 negative, 1 zero')
    """
    input_matrix = as_input(distances, **options)
    job = build_diagnosis_job(input_matrix, exact, sample)
    n = min(input_matrix.n, sample or input_matrix.n)
    solver = Solver(n, EIGENVALUE_COUNT, input_matrix.dtype, seed=seed)
    indices = sample_indices(input_matrix.n, n, seed)
    budgeted = None if exact or n <= MAX_EXACT_OBJECTS else solver.apply_budget(input_matrix, job)
    return compute_diagnosis(input_matrix, indices, job, budgeted)[0]


def build_diagnosis_job(input_matrix: Input, exact: bool, sample: int | None) -> Job:
    """The job that `diagnose` runs for these arguments."""
    if sample is not None and not (isinstance(sample, int | np.integer) and sample >= 3):
        raise InputError(f"sample must be a number of objects, at least 3, not {sample!r}")
    n = min(input_matrix.n, sample or input_matrix.n)
    is_exact, description = exact or n <= MAX_EXACT_OBJECTS, f"an exact diagnosis of {n:,} objects"
    if is_exact and n > dense.MAX_ORDER:
        raise TooLargeError(
            f"{description} is past the limit of {dense.MAX_ORDER:,}; leave out exact"
        )
    order = n if is_exact else SAMPLE_SIZE
    byte_count, passes = dense.estimate_workspace_bytes(order), 4
    if not is_exact:
        axes_job = Solver(n, EIGENVALUE_COUNT, input_matrix.dtype).job
        description, passes = f"diagnosing {n:,} objects", axes_job.passes + 2
        byte_count += axes_job.workspace_bytes
    hint, seconds = "diagnose a sample of the objects", 2 * dense.estimate_cpu_seconds(order)
    return Job(description, byte_count, hint, passes, seconds, is_on_demand=n < input_matrix.n)


def compute_diagnosis(
    input_matrix: Input, indices: np.ndarray, job: Job, solver: Solver | None = None
) -> tuple[Diagnosis, Distances]:
    """The diagnosis of the objects at ``indices``, and their distances. Exact without a solver."""
    rounding = input_matrix.input_metadata.rounding  # of the stored values
    is_complete = len(indices) == input_matrix.n
    distances = input_matrix.open(job) if is_complete else open_sample(input_matrix, indices, job)
    centered, unit = CenteredOperator(distances), distances.unit
    arithmetic_error, tolerance = centered.compute_tolerances(built=solver is None)
    if solver is None:
        sample_rows, block = np.arange(distances.n), distances.source.read_matrix()
        values = dense.compute_spectrum(centered)
        values = values[rank_eigenvalues(values, "magnitude")]
    else:
        sample_rows = sample_indices(distances.n, SAMPLE_SIZE, solver.seed)
        block = distances.source.take_submatrix(sample_rows, sample_rows).read_matrix()
        values = solver.find_eigenpairs(centered, "magnitude").values
    signature = count_signature(centered, values, "magnitude")
    if not signature.exact:
        signature = _raise_signature_bounds(signature, centered, block, sample_rows)
    axes = values[abs(values) > arithmetic_error]
    is_significant = abs(axes) > tolerance
    omitted_squares = max(centered.norm**2 - axes @ axes, 0) if len(axes) == len(values) else 0.0
    triangles = check_triangles(distances, block, indices[sample_rows])
    # The Frobenius norm of the rounding error bounds that of all the negative eigenvalues it can
    # cause (Hoffman and Wielandt), so small eigenvalues can be significant together.
    frobenius_tolerance = centered.compute_frobenius_tolerance(solver is None)
    remaining_tolerance = frobenius_tolerance**2 - float((axes[axes < 0] ** 2).sum())
    is_non_euclidean = bool(signature.negative or triangles.violations or remaining_tolerance < 0)
    is_conclusive = signature.exact and bool(
        omitted_squares <= remaining_tolerance + 2 * arithmetic_error * abs(axes).sum()
    )
    low, high = _bound_negative_fraction(centered, values, arithmetic_error)
    diagnosis = Diagnosis(
        n=input_matrix.n,
        examined=distances.n,
        triangles=triangles,
        is_proto_euclidean=False if is_non_euclidean else (is_conclusive and is_complete) or None,
        signature=signature,
        within_rounding=int((~is_significant).sum()),
        negative_fraction=(
            low if is_non_euclidean else 0.0,
            high if is_non_euclidean or not is_conclusive else 0.0,
        ),
        duplicates=[indices[group] for group in find_duplicates(distances)],
        eigenvalues=axes[is_significant] * unit,
        losses=_compute_losses(axes, is_significant, omitted_squares),
        positive_losses=_compute_losses(axes, axes > tolerance, omitted_squares),
        rounding=rounding,
        ids=input_matrix.ids,
        backend=distances.backend.name,
    )
    return diagnosis, distances


def _raise_signature_bounds(
    signature: Signature, centered: CenteredOperator, block: Array, sample_rows: np.ndarray
) -> Signature:
    """Tighter lower bounds: the largest axes can all be positive though most are negative.

    By Cauchy's interlacing theorem, a principal submatrix has no more eigenvalues beyond the
    tolerance, on either side, than the full matrix.
    """
    backend, distances = centered.backend, centered.distances
    terms = backend.asarray(centered.diagonal[sample_rows])
    commonality = backend.double_center(block, distances.scaling, terms, terms, 0.5, np.float64)
    values = to_host(backend.eigh(commonality, False)[0]) * distances.unit
    counts = signature.positive, signature.negative
    positive, negative = map(max, counts, count_signs(values, signature.tolerance))
    return replace(signature, positive=positive, negative=negative)


def _bound_negative_fraction(
    centered: CenteredOperator, values: np.ndarray, error: float
) -> tuple[float, float]:
    """Bounds from the eigenvalues largest in magnitude, each of which may be off by ``error``.

    The omitted ones have a known sum and sum of squares, and none exceeds the last of ``values``.
    """
    magnitude_sum = float(abs(values).sum())
    if abs(values).min() <= error:  # the omitted eigenvalues are zero
        fraction = float(abs(values[values < 0]).sum()) / (magnitude_sum or 1)
        return fraction, fraction
    omitted_count, max_omitted = centered.n - 1 - len(values), float(abs(values).min()) + error
    squares, squares_error = centered.norm**2 - float(values @ values), 2 * error * magnitude_sum
    omitted_trace = abs(centered.trace - float(values.sum()))
    min_sum = max(omitted_trace, (squares - squares_error) / max_omitted)
    max_sum = math.sqrt(omitted_count * max(squares + squares_error, 0))
    max_sum = min(max_sum, omitted_count * max_omitted)
    low, high = (
        max(1 - centered.trace / (magnitude_sum + omitted_sum), 0) / 2
        for omitted_sum in (min_sum, max_sum)
    )
    return low, max(low, high)


def _compute_losses(values: np.ndarray, is_kept: np.ndarray, omitted_squares: float) -> np.ndarray:
    """The relative error as each axis in ``is_kept`` is added. Small tails stay accurate."""
    squares = values[is_kept] ** 2
    tails = np.cumsum([omitted_squares + (values[~is_kept] ** 2).sum(), *squares[::-1]])[::-1]
    return np.sqrt(tails[1:] / tails[0])


def sample_indices(n: int, count: int, seed: int) -> np.ndarray:
    """The ascending indices of ``count`` random objects, or of all n if there are no more."""
    return np.sort(np.random.default_rng(seed).choice(n, min(count, n), replace=False))


def open_sample(input_matrix: Input, indices: np.ndarray, job: Job) -> Distances:
    """Validate the distances among the objects at ``indices``. No others are read or computed."""
    if input_matrix.metric is not None and input_matrix.objects is not None:
        seconds = input_matrix.metric.estimate_cpu_seconds(input_matrix.objects.take(indices))
        job = replace(job, other_cpu_seconds=job.other_cpu_seconds + seconds)
    source = input_matrix.open_lazily(job)
    block = ResidentSource(source.take_submatrix(indices, indices).read_matrix(), source.backend)
    return Distances(block, replace(input_matrix.input_metadata, positions=indices))
