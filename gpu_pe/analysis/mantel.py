"""The Mantel (1967) test, and its partial form (Smouse, Long and Sokal 1986)."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np

from gpu_pe.analysis.permutations import compute_p_values, parse_permutation_options
from gpu_pe.arrays import Array, get_epsilon, to_host
from gpu_pe.backends import Backend
from gpu_pe.errors import InputError, TooLargeError
from gpu_pe.ids import find_label_order
from gpu_pe.progress import track_progress
from gpu_pe.sources.distances import Distances
from gpu_pe.sources.input import Input, Job, SourceOptions, as_input

_CPU_PAIRS_PER_SECOND = 5e9  # approximate; it only chooses the backend
_BYTES_PER_ENTRY = 20  # of each matrix: copies in float64 and in float32, and a temporary one
_ALTERNATIVES: dict[str, Any] = {"greater": np.positive, "less": np.negative, "two-sided": np.abs}


class InvalidMatrixError(InputError):
    """Its ``args`` are the name of the parameter that failed validation, and the cause."""

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass(frozen=True)
class MantelTest:
    """``statistic`` is the correlation between the distances of all pairs of the n objects."""

    statistic: float
    p_value: float
    method: str
    alternative: str
    is_partial: bool
    n: int
    permutations: int
    permutation_scheme: str
    ids: tuple[str, ...] | None
    backend: str


def run_mantel_test(
    x: Any,
    y: Any,
    method: Literal["pearson", "spearman"] = "pearson",
    control: Any = None,
    *,
    alternative: Literal["greater", "less", "two-sided"] = "greater",
    permutations: Any = 999,
    strata: Any = None,
    seed: int = 0,
    **options: Unpack[SourceOptions],
) -> MantelTest:
    """Test the correlation between two distance matrices, by permuting the objects of ``x``.

    Parameters
    ----------
    x, y : (n, n) arrays
        If both have IDs, ``y`` is joined to ``x`` by them, and its other objects are ignored.
    control : (n, n) array, optional
        A third matrix, joined in the same way. The statistic is then the partial correlation.
    permutations, strata, seed
        As in ``permanova``.
    **options
        They apply to every matrix.

    Examples
    --------
    >>> x, y = np.array([0, 1, 3, 7]), np.array([0, 2, 6, 14])
    >>> round(run_mantel_test(abs(x[:, None] - x), abs(y[:, None] - y)).statistic, 9)
    1.0
    """
    if method not in ("pearson", "spearman"):
        raise InputError(f"method must be 'pearson' or 'spearman', not {method!r}")
    if alternative not in _ALTERNATIVES:
        raise InputError(f"alternative must be one of {list(_ALTERNATIVES)}, not {alternative!r}")
    arguments = {"x": x, "y": y} | ({} if control is None else {"control": control})
    inputs = {name: as_input(matrix, **options) for name, matrix in arguments.items()}
    n, ids = inputs["x"].n, inputs["x"].ids
    if n < len(inputs) + 1:
        raise InputError(f"this test needs {len(inputs) + 1} objects or more, but x has {n}")
    orders, join_ids = {}, ids
    for name, input_matrix in inputs.items():
        orders[name] = _join_objects(input_matrix, n, join_ids, name)
        if join_ids is None and orders[name] is None:  # then control is joined to y
            join_ids = input_matrix.ids
    scheme, stratum_codes, _ = parse_permutation_options(n, ids, permutations, seed, strata)
    if stratum_codes.max() == n - 1:
        raise InputError("every stratum has one object, so no permutation can change the order")
    job, matrices, tolerance = build_mantel_job(n, len(inputs), scheme.count), [], 0.0
    for name, input_matrix in inputs.items():
        try:
            distances = input_matrix.open(job)
        except TooLargeError:
            raise
        except InputError as error:
            raise InvalidMatrixError(name, str(error)) from None
        if name == "x":
            backend = distances.backend
        matrix, input_error = _standardize_distances(backend, distances, orders[name], method, name)
        matrices.append(matrix)
        tolerance += 2 * input_error

    # Each matrix has unit norm, so an inner product is a correlation.
    control_correlation = float(backend.xp.vdot(*matrices[1:])) if control is not None else 0.0
    observed = math.nan
    for name, matrix in zip("xy", matrices[:2] if control is not None else (), strict=False):
        if 1 - abs(float(backend.xp.vdot(matrix, matrices[2]))) < tolerance:
            raise InputError(f"{name} is perfectly correlated with control, so nothing is left")
    float32_matrices = [matrix.astype(np.float32) for matrix in matrices]

    def compute_statistics(batch: Array, is_exact: bool = True) -> tuple[np.ndarray, np.ndarray]:
        nonlocal observed
        fixed, *others = matrices if is_exact else float32_matrices
        indices = backend.xp.ascontiguousarray(batch.T)
        sums = [to_host(backend.sum_permuted_products(fixed, other, indices)) for other in others]
        error = tolerance + (0 if is_exact else 2 * get_epsilon(np.float32))
        values, bounds = 2 * sums[0], np.full(len(indices), error)
        if control is not None:
            values, bounds = _remove_control(values, 2 * sums[1], control_correlation, error)
        if is_exact:
            observed = float(values[0].clip(-1, 1))
        return _ALTERNATIVES[alternative](values), bounds

    batches = scheme.iterate_batches(backend, np.arange(n), stratum_codes)
    estimate = functools.partial(compute_statistics, is_exact=False)
    with track_progress("Mantel test", scheme.count, "permutations") as advance:
        p_value = float(compute_p_values(batches, compute_statistics, advance, estimate))
    test = observed, p_value, method, alternative, control is not None
    return MantelTest(*test, n, scheme.count, scheme.description, ids, backend.name)


def build_mantel_job(n: int, matrix_count: int, permutations: int) -> Job:
    return Job(
        f"the Mantel test of {n:,} objects",
        _BYTES_PER_ENTRY * matrix_count * n * n,
        passes=2,
        other_cpu_seconds=(matrix_count - 1) * n * n / 2 * permutations / _CPU_PAIRS_PER_SECOND,
    )


def _join_objects(matrix: Input, n: int, ids: Any, name: str) -> np.ndarray | None:
    """The index in ``matrix`` of each object of x, or None if the order is the same."""
    order = find_label_order(matrix.ids, ids, n, name)
    if order is None and matrix.n != n:
        raise InputError(
            f"x has {n:,} objects and {name} has {matrix.n:,}; they must have the same objects, "
            "or both have IDs"
        )
    return order


def _standardize_distances(
    backend: Backend, distances: Distances, order: np.ndarray | None, method: str, name: str
) -> tuple[Array, float]:
    """The distances or their ranks, with mean 0, norm 1 and a zero diagonal; and their error."""
    source = distances.source if order is None else distances.source.take_submatrix(order, order)
    values, n, epsilon = source.read_matrix(), source.shape[0], 0.0
    if method == "spearman":
        from scipy.spatial.distance import squareform
        from scipy.stats import rankdata

        ranks = rankdata(squareform(to_host(values), checks=False))
        matrix = backend.asarray(squareform(ranks), np.float64)
    else:
        matrix = backend.xp.multiply(backend.asarray(values), distances.scaling.scale, dtype=float)
        if distances.scaling.squared:
            matrix = backend.xp.sqrt(matrix.clip(0))
        epsilon = get_epsilon(distances.dtype)
    mean = float(matrix.sum() - matrix.trace()) / (n * (n - 1))
    matrix -= mean
    backend.xp.fill_diagonal(matrix, 0)
    norm = math.sqrt(backend.xp.vdot(matrix, matrix))
    if norm <= 8 * get_epsilon(np.float64) * n * mean:
        raise InputError(f"all distances in {name} are equal, so it has no correlation")
    matrix /= norm
    # Rounding errors of the input are independent, so their effect falls with the number of pairs.
    input_error = epsilon * (1 / n + mean / norm)
    return matrix, input_error + (n + 64) * get_epsilon(np.float64)


def _remove_control(
    xy: np.ndarray, xz: np.ndarray, yz: float, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """The partial correlations, and their errors if ``xy`` and ``xz`` are off by ``error``."""
    remainders = (1 - xz**2).clip(error)
    scales = np.sqrt(remainders * (1 - yz**2))
    values = (xy - xz * yz) / scales
    return values, error * (2 / scales + 4 * abs(values * xz) / remainders)
