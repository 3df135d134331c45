"""Rules that compare an object with centroids, by Theorem 3. They need no embedding."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin

from gpu_pe.analysis.kmeans import kmeans
from gpu_pe.arrays import to_host
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.estimators.base import RuleClassifier, RuleEstimator
from gpu_pe.estimators.checks import encode_labels, get_seed
from gpu_pe.estimators.rule import Rule, densify_weights
from gpu_pe.geometry.affine import AffineCombinations, affine_combinations
from gpu_pe.geometry.weights import centroid_weights


class _CentroidEstimator(RuleEstimator):
    def squared_distances(self, X: Any) -> np.ndarray:
        """(m, centroids) squared distances from new objects. Signed: never clamped.

        Parameters
        ----------
        X : (m, n) distances from new objects to the training objects, or m raw objects
        """
        return self._compute_scores(X)

    def _set_centroids(self, centroids: AffineCombinations) -> None:
        scaling = DistanceScaling.from_largest(centroids.largest, self.squared)
        weights = densify_weights(centroids.weights)
        self.rule_ = Rule(centroids.reference, weights, -centroids.own_terms, scaling, scaling.unit)


class NearestCentroid(_CentroidEstimator, RuleClassifier):
    """Predicts the class whose centroid is at the smallest signed squared distance.

    Parameters
    ----------
    metric : "precomputed", a metric's name, or a function
    metric_params : dict, optional
    squared : bool
        Whether precomputed distances are squared already.
    backend : {"auto", "cpu", "cuda"}

    Attributes
    ----------
    classes_ : (classes,) array
    variances_ : (classes,) array
        The mean squared distance from each class's members to its centroid.
    """

    def __init__(
        self,
        metric: Any = "precomputed",
        *,
        metric_params: dict[str, Any] | None = None,
        squared: bool = False,
        backend: str = "auto",
    ) -> None:
        self.metric, self.metric_params = metric, metric_params
        self.squared, self.backend = squared, backend

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from (n, n) distances, or n raw objects, and their n labels."""
        training = self._start_fit(X)
        self.classes_, codes = encode_labels(self, y, training.n, training.ids)
        centroids = affine_combinations(training, centroid_weights(codes).values)
        self.variances_ = centroids.own_terms
        self._set_centroids(centroids)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Minus ``squared_distances``; with two classes, (m,) the first minus the second."""
        squared = self.squared_distances(X)
        return squared[:, 0] - squared[:, 1] if squared.shape[1] == 2 else -squared


class KMeans(ClusterMixin, _CentroidEstimator):
    """k-means from distances alone. It terminates, with no empty cluster, for any signature.

    Parameters
    ----------
    n_clusters : int
    n_init : int
        The number of runs. The one with the lowest inertia is kept.
    metric : "precomputed", a metric's name, or a function
    metric_params : dict, optional
    squared : bool
        Whether precomputed distances are squared already.
    backend : {"auto", "cpu", "cuda"}
    random_state : int, RandomState or None

    Attributes
    ----------
    labels_ : (n,) array
        Where the space is not Euclidean, an object may be kept out of its nearest centroid's
        cluster because the move would raise the inertia. ``predict`` then differs from these.
    inertia_ : float
        The sum of the squared distances from the objects to their own centroids.
    n_iter_ : int
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_init: int = 10,
        metric: Any = "precomputed",
        metric_params: dict[str, Any] | None = None,
        squared: bool = False,
        backend: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_clusters, self.n_init, self.random_state = n_clusters, n_init, random_state
        self.metric, self.metric_params = metric, metric_params
        self.squared, self.backend = squared, backend

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster from (n, n) distances, or n raw objects."""
        training, seed = self._start_fit(X), get_seed(self.random_state)
        result = kmeans(training, self.n_clusters, n_init=self.n_init, seed=seed)
        self.labels_, self.inertia_ = to_host(result.labels), result.inertia
        self.n_iter_ = result.n_iter
        self._set_centroids(result.centroids)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The nearest centroid of each new object. ``X`` is as for ``squared_distances``."""
        return self.squared_distances(X).argmin(1)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the sum of the squared distances from new objects to their nearest centroids."""
        return -float(self.squared_distances(X).min(1).sum())
