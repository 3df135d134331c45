"""The SVM on support objects: rules (5) and (10)."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn import config_context
from sklearn.svm import SVC

from gpu_pe.arrays import Array, get_epsilon, to_host
from gpu_pe.backends import CpuBackend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.estimators.base import SupportVectorClassifier
from gpu_pe.estimators.rule import Rule, densify_weights
from gpu_pe.geometry.commonality import CenteredOperator
from gpu_pe.geometry.spectrum import Solver
from gpu_pe.geometry.weights import WeightMatrix
from gpu_pe.sources.input import Input, Job
from gpu_pe.sources.reference import Reference

_EUCLIDEAN_METRICS = "euclidean", "jensenshannon"  # proto-Euclidean on any objects
# Above this many objects, a sample that is indefinite or of low rank can replace the factorisation.
_MAX_UNSAMPLED_OBJECTS, _LEADING_AXES = 3000, 64


class SupportObjectSVC(SupportVectorClassifier):
    """The kernel SVM on the commonality, which predicts from its support objects alone.

    For two classes, ``f(o) = b - sum_j y_j g_j S(j, o)``, over the support objects j. More classes
    use one-against-one voting. Training is convex only if the distances are
    proto-Euclidean, so others are refused: ``KreinSVC`` takes them.

    Parameters
    ----------
    C : float
        The cost of a margin error, for distances in units of their root mean square.
    metric : "precomputed", a metric's name, or a function
    metric_params : dict, optional
    squared : bool
        Whether precomputed distances are squared already.
    similarities : bool
        Whether the precomputed matrix is a kernel K. Then ``f(o) = b + sum_j y_j g_j K(j, o)``.
    class_weight : dict or "balanced", optional
        Multiplies C for the objects of each class.
    backend : {"auto", "cpu", "cuda"}

    Attributes
    ----------
    classes_ : (classes,) array
    support_ : array of int
        The support objects' indices, ascending. New distances may have these columns alone;
        if they have all n, the others are not read.
    dual_coef_ : (classes - 1, support objects) array
        The y_j g_j, in the order of ``support_``. Its rows are those of scikit-learn's ``SVC``.
    intercept_ : (pairs of classes,) array
        The b.
    """

    def __init__(
        self,
        C: float = 10.0,
        *,
        metric: Any = "precomputed",
        metric_params: dict[str, Any] | None = None,
        squared: bool = False,
        similarities: bool = False,
        class_weight: Any = None,
        backend: str = "auto",
    ) -> None:
        self.C, self.metric, self.metric_params = C, metric, metric_params
        self.squared, self.similarities = squared, similarities
        self.class_weight, self.backend = class_weight, backend

    def _fit_rule(self, training: Input, codes: np.ndarray, costs: np.ndarray) -> Rule:
        n, metric, remediation_hint = training.n, training.metric, "use KreinSVC, with landmarks"
        job = Job(f"training on {n:,} objects", 24 * n * n, remediation_hint, 4, 5e-12 * n**3)
        CpuBackend().check_memory(8 * n * n, job.description, remediation_hint)
        distances = training.open(job)
        centered, mean = CenteredOperator(distances), distances.mean or 1.0
        kernel = centered.build_matrix(np.float64, 1 / mean)
        is_euclidean = metric and metric.builtin and metric.name in _EUCLIDEAN_METRICS
        if distances.mean and not is_euclidean and not _is_proto_euclidean(centered, kernel):
            raise InputError(
                "these distances are not proto-Euclidean: their commonality has a negative "
                "eigenvalue beyond rounding, so SupportObjectSVC's training would not be convex. "
                "Use KreinSVC (--model krein), which takes any signature"
            )
        # LIBSVM drops the objects of zero cost, and then misnumbers a precomputed kernel.
        weighted = np.flatnonzero(costs)
        kernel = to_host(kernel) if costs.all() else to_host(kernel)[np.ix_(weighted, weighted)]
        with config_context(assume_finite=True):
            solver = SVC(kernel="precomputed").fit(kernel, codes[weighted], costs[weighted])
        order = solver.support_.argsort()
        self.support_ = support = weighted[solver.support_[order]]
        # K(j, o) = (a[j] + a[o] - S(j, o)) / 2, and a[o] cancels: the multipliers sum to zero.
        multipliers = solver.dual_coef_[:, order] / (2 * mean)
        weights = _unpack_multipliers(-multipliers, codes[support])
        self.intercept_ = solver.intercept_ - weights @ centered.diagonal[support]
        self.dual_coef_ = multipliers / distances.unit
        reference = Reference.from_input(training, training.input_metadata, support)
        if not self.similarities:
            return Rule(reference, weights, self.intercept_, distances.scaling)
        # S(j, o) = K(j, j) + K(o, o) - 2 K(j, o), and K(o, o) cancels in the same way.
        self.intercept_ += weights @ reference.self_similarities / distances.unit
        self.dual_coef_ *= 2
        reference, weights = replace(reference, self_similarities=None), weights / distances.unit
        return Rule(reference, -2 * weights, self.intercept_, DistanceScaling(True), signed=True)

    def decision_function(self, X: Any) -> np.ndarray:
        """With two classes, (m,) values of f. With more, (m, classes) votes.

        The margins add less than a third of a vote, which breaks ties.
        """
        margins, class_count = super().decision_function(X), len(self.classes_)
        if class_count == 2:
            return margins
        indicators = csr_array(np.eye(class_count))
        first, second = (indicators[classes] for classes in np.triu_indices(class_count, 1))
        votes, sums = (margins >= 0) @ first + (margins < 0) @ second, margins @ (first - second)
        return votes + sums / (3 * (abs(sums) + 1))


def _unpack_multipliers(packed: np.ndarray, codes: np.ndarray) -> WeightMatrix:
    """A row for each pair of classes, from LIBSVM's layout.

    There, row r holds an object's multiplier against the r-th class other than its own.
    """
    class_count, (other_codes, columns) = len(packed) + 1, np.indices(packed.shape)
    other_codes += other_codes >= codes
    low, high = np.minimum(codes, other_codes), np.maximum(codes, other_codes)
    rows = low * (2 * class_count - low - 1) // 2 + high - low - 1
    shape = class_count * (class_count - 1) // 2, len(codes)
    return densify_weights(csr_array((packed.ravel(), (rows.ravel(), columns.ravel())), shape))


def _is_proto_euclidean(centered: CenteredOperator, kernel: Array) -> bool:
    """``kernel`` is the commonality divided by the mean of S."""
    n, distances = centered.n, centered.distances
    # LIBSVM holds the kernel in float32, so smaller eigenvalues do not affect it.
    tolerance = centered.compute_tolerances(built=True)[1]
    tolerance += get_epsilon(np.float32) * distances.norm
    if n > _MAX_UNSAMPLED_OBJECTS:
        step = 1 + n // (4 * _LEADING_AXES)
        sample_values = np.linalg.eigvalsh(to_host(kernel[::step, ::step].copy())) * distances.mean
        if sample_values[0] < -tolerance:  # by interlacing, so is an eigenvalue of the matrix
            return False
        if (sample_values > tolerance / step).sum() <= 0.75 * _LEADING_AXES:
            solver = Solver(n, _LEADING_AXES, centered.dtype)
            values = solver.find_eigenpairs(centered, "magnitude").values
            if values.min() < -tolerance or abs(values).min() <= tolerance:
                return bool(values.min() >= -tolerance)
    for dtype in np.float32, np.float64:  # float32 is twice as fast; only float64 can reject
        shifted: np.ndarray = kernel.astype(dtype, order="C")
        shifted.reshape(-1)[:: n + 1] += tolerance / distances.mean
        if centered.backend.is_positive_definite(shifted):
            return True
        del shifted
    return False
