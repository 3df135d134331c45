"""Relational discriminant analysis: rule (6)."""

import math
from typing import Any

import numpy as np
from sklearn.utils import Tags

from gpu_pe.arrays import to_host
from gpu_pe.backends import CpuBackend, choose_backend
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.errors import InputError
from gpu_pe.estimators.base import SupportVectorClassifier
from gpu_pe.estimators.linear import check_solver_memory, train_linear_svm
from gpu_pe.estimators.rule import Rule
from gpu_pe.geometry.pairwise import pairwise_distances
from gpu_pe.sources.input import Input
from gpu_pe.sources.reference import Reference
from gpu_pe.sources.resident import ResidentSource
from gpu_pe.sources.validation import CellNames, check_finite, check_range


class RelationalSVC(SupportVectorClassifier):
    """A linear SVM whose features are an object's comparisons with every training object.

    It accepts any finite comparison: asymmetric, negative, or a similarity. Row i compares object i
    with each training object, in training as in prediction.

    Parameters
    ----------
    C : float
        The cost of a margin error. It does not depend on the unit of the comparisons.
    loss : {"squared_hinge", "hinge"}
        "hinge" is the paper's loss. Its intercept is not penalised.
    metric : "precomputed", a metric's name, or a function
    metric_params : dict, optional
    class_weight : dict or "balanced", optional
        Multiplies C for the objects of each class.
    backend : {"auto", "cpu", "cuda"}

    Attributes
    ----------
    classes_ : (classes,) array
    coef_, intercept_ : (scores, n) and (scores,) arrays
        For new comparisons X, the scores are ``X @ coef_.T + intercept_``.
    support_ : array of int
        The indices of the objects with a nonzero multiplier, ascending.
    dual_coef_ : (scores, support objects) array
        For the training matrix D, ``coef_`` is ``dual_coef_ @ (D - D.mean(0))[support_]``.
    """

    loss = "squared_hinge"  # for pickles of release 0.1.0

    def __init__(
        self,
        C: float = 300.0,
        *,
        loss: str = "squared_hinge",
        metric: Any = "precomputed",
        metric_params: dict[str, Any] | None = None,
        class_weight: Any = None,
        backend: str = "auto",
    ) -> None:
        self.C, self.metric, self.metric_params = C, metric, metric_params
        self.loss, self.class_weight, self.backend = loss, class_weight, backend

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = False
        return tags

    def _fit_rule(self, training: Input, codes: np.ndarray, costs: np.ndarray) -> Rule:
        if self.loss not in ("squared_hinge", "hinge"):
            raise InputError(f"loss must be 'squared_hinge' or 'hinge', not {self.loss!r}")
        check_solver_memory(training.n, training.n, "use KreinSVC, which takes landmarks")
        rows, means, rms_norm = _standardize_rows(self._read_comparisons(training), training.ids)
        planes = train_linear_svm(rows, codes, costs, self.loss)
        self.coef_ = planes.weights / rms_norm
        self.intercept_ = planes.intercept - self.coef_ @ means
        self.support_ = np.flatnonzero(planes.multipliers.any(0))
        self.dual_coef_ = planes.multipliers[:, self.support_] / rms_norm / rms_norm
        reference = Reference.from_input(training, training.input_metadata)
        return Rule(reference, self.coef_, self.intercept_, DistanceScaling(True), signed=True)

    def _read_comparisons(self, training: Input) -> np.ndarray:
        data, metric = training.data, training.metric
        if metric is None:
            choose_backend(self.backend)  # only prediction uses it, but fit validates the name
            return to_host(data.values)
        # For one set, pairwise_distances computes one triangle, but a function may be asymmetric.
        columns = None if metric.builtin else data.take(np.arange(len(data)))
        return to_host(pairwise_distances(data, columns, metric=metric, backend=self.backend))


def _standardize_rows(values: np.ndarray, ids: Any) -> tuple[np.ndarray, np.ndarray, float]:
    """The centred rows divided by their root mean square norm, the column means, and that norm."""
    with np.errstate(over="ignore", invalid="ignore"):
        means = values.mean(0, np.float64)
        rows = np.subtract(values, means, order="C")
    rms_norm = math.sqrt(np.einsum("ij,ij", rows, rows) / len(rows))
    if not 1e-30 < rms_norm < 1e30:  # only then are the validation passes needed
        check_finite(ResidentSource(values, CpuBackend()), CellNames(ids, ids), "comparisons")
        check_range(max(float(values.max()), -float(values.min())), values.dtype)
    rows *= 1 / (rms_norm := rms_norm or 1.0)
    return rows, means, rms_norm
