"""The one-against-rest linear SVM of ``KreinSVC`` and ``RelationalSVC``."""

from typing import NamedTuple
from warnings import catch_warnings, simplefilter, warn

import numpy as np
from scipy.linalg import solve_triangular
from sklearn import config_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, LinearSVC

from gpu_pe.backends import CpuBackend
from gpu_pe.progress import track_progress
from gpu_pe.threads import get_thread_count, parallel_map, single_threaded_blas, split_range

_SOLVER_BYTES = 16  # LIBLINEAR's copy of a feature, with its index
_MIN_ACTIVE_SET_WORK = 5000  # objects times sqrt(C): a smaller problem is solved faster directly
_MAX_CHOLESKY_ROWS = 2000  # the Gram matrix of more rows can cost more than it saves
_MAX_ROUNDS, _MAX_ITERATIONS = 6, 10_000


class Hyperplane(NamedTuple):
    """``multipliers`` are the dual variables times the labels' signs, one for each object."""

    weights: np.ndarray
    intercept: np.ndarray
    multipliers: np.ndarray
    has_converged: np.ndarray | bool = True


def check_solver_memory(n: int, feature_count: int, remediation_hint: str) -> None:
    """Refuse a problem whose features, with the solver's copy, do not fit on the host."""
    description = f"training on {n:,} objects of {feature_count:,} features"
    size = (8 + _SOLVER_BYTES) * n * feature_count
    CpuBackend().check_memory(size, description, remediation_hint)


def train_linear_svm(
    features: np.ndarray, codes: np.ndarray, costs: np.ndarray, loss: str = "squared_hinge"
) -> Hyperplane:
    """Stacked hyperplanes: one for each class or, of two classes, one for the second."""
    class_count, feature_count = codes.max() + 1, features.shape[1]
    features = features if feature_count else np.zeros((len(codes), 1))  # all objects coincide
    targets = [1] if class_count == 2 else list(range(class_count))

    def train_class(target: int) -> Hyperplane:
        plane = _solve_by_active_set(features, np.where(codes == target, 1, -1), costs, loss)
        advance(1)
        return plane._replace(weights=plane.weights[:feature_count])

    batch_size, copy_bytes = len(targets), _SOLVER_BYTES * features.size
    if copy_bytes * get_thread_count() > 1 << 28:
        max_copies = CpuBackend().get_available_bytes() // (2 * copy_bytes)
        batch_size = batch_size if max_copies >= get_thread_count() else max_copies
    # scikit-learn saves and restores the warning filters, which is not thread-safe.
    with (
        single_threaded_blas,
        catch_warnings(),
        track_progress("training", len(targets), "classes") as advance,
    ):
        simplefilter("ignore", ConvergenceWarning)  # only the last round of each class counts
        batches = split_range(len(targets), batch_size)
        planes = [plane for batch in batches for plane in parallel_map(train_class, targets[batch])]
    if not all(plane.has_converged for plane in planes):
        warn("the SVM solver did not converge; lower C", ConvergenceWarning, stacklevel=1)
    return Hyperplane(*map(np.array, zip(*planes, strict=True)))


def _solve_by_active_set(
    features: np.ndarray, signs: np.ndarray, costs: np.ndarray, loss: str
) -> Hyperplane:
    """The optimum for all objects, from a subset: an object beyond the margin does not affect it.

    The subset starts as a sample. Each round adds the objects within the margin, until none is
    outside the subset. ``test_active_set`` in bench/test_estimators.py measures the gain.
    """
    n, is_weighted = len(signs), costs > 0
    solve_subset = _solve_hinge if loss == "hinge" else _solve_squared_hinge

    def solve_active_set(is_active: np.ndarray) -> Hyperplane:
        rows = slice(None) if is_active.all() else is_active
        with config_context(assume_finite=True):
            plane = solve_subset(features[rows], signs[rows], costs[rows])
        multipliers = np.zeros(n)
        multipliers[rows] = plane.multipliers
        return plane._replace(multipliers=multipliers)

    class_members = [np.flatnonzero(is_weighted & (signs == sign)) for sign in (1, -1)]
    is_active = np.zeros(n, bool)
    for members in class_members:
        is_active[members[:: max(4, n // 400)]] = True
    for round_index in range(_MAX_ROUNDS if n * costs.mean() ** 0.5 > _MIN_ACTIVE_SET_WORK else 0):
        plane = solve_active_set(is_active)
        margins = signs * (features @ plane.weights + plane.intercept)
        if (margins[is_weighted & ~is_active] >= 1).all():
            return plane
        is_active = (is_weighted & (margins < 1.1)) | (is_active & (round_index > 0))
        is_active[[members[margins[members].argmin()] for members in class_members]] = True
        if is_active.mean() > 0.6:
            break
    return solve_active_set(is_weighted)


def _solve_hinge(rows: np.ndarray, signs: np.ndarray, costs: np.ndarray) -> Hyperplane:
    solver = SVC(kernel="precomputed", tol=1e-5).fit(rows @ rows.T, signs, costs)
    multipliers = np.zeros(len(rows))
    multipliers[solver.support_] = solver.dual_coef_[0]
    return Hyperplane(multipliers @ rows, solver.intercept_[0], multipliers)


def _solve_squared_hinge(rows: np.ndarray, signs: np.ndarray, costs: np.ndarray) -> Hyperplane:
    """Few rows are replaced by their Gram matrix's Cholesky factor, whose zeros LIBLINEAR skips."""
    design = rows
    if len(rows) <= min(rows.shape[1], _MAX_CHOLESKY_ROWS):
        design = rows @ rows.T
        design.flat[:: len(rows) + 1] += 1e-14 * design.trace() or 1  # above its rounding error
        design = np.linalg.cholesky(design)
    # LIBLINEAR's tolerance is relative to the first gradient, which grows with C: the default
    # stops a large C early. The primal solver draws no random numbers, so it is thread-safe.
    tol = 1e-4 / max(1.0, costs.max())
    solver = LinearSVC(dual=False, tol=tol, max_iter=_MAX_ITERATIONS, random_state=0)
    weights, intercept = solver.fit(design, signs, costs).coef_[0], solver.intercept_[0]
    multipliers = 2 * costs * signs * (1 - signs * (design @ weights + intercept)).clip(0)
    if design is not rows:
        weights = solve_triangular(design.T, weights, check_finite=False) @ rows
    return Hyperplane(weights, intercept, multipliers, solver.n_iter_ < _MAX_ITERATIONS)
