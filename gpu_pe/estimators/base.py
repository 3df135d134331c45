"""Base classes of the estimators on distances: input handling, tags, and prediction from scores."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpu_pe.arrays import as_array
from gpu_pe.errors import InputError
from gpu_pe.estimators.checks import (
    align_sample_weight,
    check_not_centered,
    check_table,
    compute_costs,
    encode_labels,
    factorize_labels,
    get_row_ids,
)
from gpu_pe.estimators.pickling import PicklableEstimator
from gpu_pe.estimators.rule import Rule
from gpu_pe.ids import get_axis_ids
from gpu_pe.metrics import Metric, Objects, resolve_metric
from gpu_pe.sources.distance_matrix import DistanceMatrix, as_distance_matrix
from gpu_pe.sources.input import Input
from gpu_pe.sources.reference import Reference
from gpu_pe.sources.validation import check_square

_METRIC_PREFIX = "metric_params__"


class DistanceEstimator(PicklableEstimator):
    """Takes a matrix of distances, or raw objects and a metric."""

    metric: Any
    metric_params: dict[str, Any] | None
    backend: str
    squared = similarities = False  # for the estimators that lack these parameters

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # "pairwise" makes cross-validation slice both axes.
        tags.input_tags.pairwise = self.metric == "precomputed"
        tags.input_tags.positive_only = tags.input_tags.pairwise and not self.similarities
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. ``metric_params__window`` sets one entry of ``metric_params``."""
        keys = [key for key in params if key.startswith(_METRIC_PREFIX)]
        entries = {key.removeprefix(_METRIC_PREFIX): params.pop(key) for key in keys}
        super().set_params(**params)
        if entries:
            self.metric_params = {**(self.metric_params or {}), **entries}
        return self

    def _start_fit(self, X: Any) -> Input:
        """Delete the fitted attributes, so that a failed fit leaves none stale, and wrap ``X``."""
        for name in [name for name in vars(self) if name.endswith("_") and name[0] != "_"]:
            delattr(self, name)
        if self.metric == "precomputed":
            if isinstance(X, np.ndarray) and X.ndim > 1:
                check_table(X, ensure_finite=X.shape[0] != X.shape[1])
            data: Any = as_distance_matrix(X)
            check_square(data.values.shape)
            if self.__sklearn_tags__().input_tags.positive_only:
                check_not_centered(self, data.values)
            self._set_features(len(data.values), data.ids)
        else:
            data = _prepare_objects(resolve_metric(self.metric, self.metric_params), X)
            if len(data.shape) == 2:
                self._set_features(data.shape[1], data.features)
        names = "metric", "metric_params", "squared", "similarities", "backend"
        return Input(data, **{name: getattr(self, name) for name in names})

    def _set_features(self, count: int, names: tuple[str, ...] | None) -> None:
        self.n_features_in_ = count
        if names is not None:
            self.feature_names_in_ = np.array(names, object)

    def _validate_queries(self, X: Any, reference: Reference) -> Any:
        """The query distances, or the prepared query objects, if they have the fitted width."""
        if isinstance(reference.metric, Metric):
            reference.check_query_objects(X)
            X = _prepare_objects(reference.metric, X)
            is_positional = len(X.shape) == 2 and reference.metric.builtin and not X.features
            width, subset_width, hint = X.shape[1] if is_positional else None, None, ""
        else:
            X = _convert_array_like(X)
            width, subset_width = _get_positional_width(X, reference), reference.n
            if isinstance(X, np.ndarray):
                check_table(X, ensure_finite=width not in (reference.n, reference.total))
            hint = ": a row for each new object, with its distance to each training object"
            hint += f", or to the {reference.n:,} that the model uses" if reference.total else ""
        feature_count = getattr(self, "n_features_in_", width)
        if width not in (None, feature_count, subset_width):
            raise InputError(
                f"X has {width} features, but {type(self).__name__} is expecting {feature_count} "
                f"features as input{hint}"
            )
        return X


class RuleEstimator(DistanceEstimator):
    """An estimator whose fitted state is a ``Rule``."""

    rule_: Rule

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "rule_")

    def _compute_scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        queries = self._validate_queries(X, self.rule_.reference)
        return self.rule_.compute_scores(queries, self.backend)


class RuleClassifier(ClassifierMixin, RuleEstimator):
    classes_: np.ndarray

    def decision_function(self, X: Any) -> np.ndarray:
        """(m, classes) scores, of which the highest predicts; for two classes, the second's (m,).

        Parameters
        ----------
        X : (m, n) distances from new objects to the training objects, or m raw objects
        """
        scores = self._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class of each new object. ``X`` is as for ``decision_function``."""
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. ``y`` and ``sample_weight`` are joined to the rows of ``X`` by ID."""
        predictions, ids = self.predict(X), get_row_ids(X)
        classes, codes = factorize_labels(y, len(predictions), ids)
        weights = align_sample_weight(sample_weight, len(predictions), ids)
        return accuracy_score(classes[codes], predictions, sample_weight=weights)


class SupportVectorClassifier(RuleClassifier):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from an (n, n) matrix, or n raw objects, and their n labels.

        ``sample_weight`` multiplies C for each object.
        """
        training = self._start_fit(X)
        self.classes_, codes = encode_labels(self, y, training.n, training.ids)
        costs = compute_costs(self, codes, sample_weight, training.ids)
        self.rule_ = self._fit_rule(training, codes, costs)
        return self

    def _fit_rule(self, training: Input, codes: np.ndarray, costs: np.ndarray) -> Rule:
        raise NotImplementedError


def _get_positional_width(X: Any, reference: Reference) -> int | None:
    """The column count of query distances; None if they are joined by ID, or are not 2-D."""
    if len(getattr(X, "shape", ())) != 2:
        return None
    ids = X.ids if isinstance(X, DistanceMatrix) else get_axis_ids(getattr(X, "columns", None))
    return None if reference.ids and ids else X.shape[1]


def _convert_array_like(X: Any) -> Any:
    """Convert a list, a tuple or an object that has only ``__array__``. Others may carry IDs."""
    is_array_like = hasattr(X, "__array__") and not hasattr(X, "shape")
    return as_array(X) if is_array_like or isinstance(X, list | tuple) else X


def _prepare_objects(metric: Metric, X: Any) -> Objects:
    """The metric validates series and strings. A table first passes scikit-learn's checks."""
    X = X if isinstance(X, list | tuple) else _convert_array_like(X)
    if isinstance(X, np.ndarray):
        if X.shape[1:] == (1,) and X.size and isinstance(X[0, 0], str):
            X = X[:, 0]  # a column of strings, as a ColumnTransformer passes it on
        elif X.ndim != 1 or X.dtype.kind not in "OSTU":
            check_table(X)
    return metric.prepare_objects(X)
