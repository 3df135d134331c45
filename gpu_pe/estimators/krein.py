"""The SVM in a Krein space (Loosli, Canu and Ong 2016; low rank: Oglic and Gaertner 2019)."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from gpu_pe.arrays import to_host
from gpu_pe.backends.scaling import DistanceScaling
from gpu_pe.estimators.base import SupportVectorClassifier
from gpu_pe.estimators.checks import get_seed
from gpu_pe.estimators.linear import check_solver_memory, train_linear_svm
from gpu_pe.estimators.rule import Rule
from gpu_pe.geometry.embed import embed
from gpu_pe.geometry.landmarks import get_landmark_axis_count
from gpu_pe.solvers.base import check_selection
from gpu_pe.sources.input import Input


class KreinSVC(SupportVectorClassifier):
    """An SVM for distances of any signature.

    It trains a linear SVM (squared hinge, one class against the rest) on the pseudo-Euclidean
    coordinates, negative axes included, which is a convex problem. The rule is dense: it needs a
    new object's distances to all the training objects, or to all the landmarks.

    Parameters
    ----------
    C : float
        The cost of a margin error, for distances in units of their root mean square.
    n_components : int, "half" or None
        The number of axes, the largest in magnitude: by default half the number of training
        objects, or of landmarks. None keeps all, which with landmarks is the same.
    landmarks : int or None
        With more training objects than this, the embedding is that of ``embed(landmarks=)``: it is
        fitted to every object's distances to this many landmarks, of which three quarters are
        uniform and the others favour outliers. None always uses every object.
    metric : "precomputed", a metric's name, or a function
    metric_params : dict, optional
    squared : bool
        Whether precomputed distances are squared already.
    class_weight : dict or "balanced", optional
        Multiplies C for the objects of each class.
    backend : {"auto", "cpu", "cuda"}
    random_state : int, RandomState or None
        Draws the landmarks.

    Attributes
    ----------
    classes_ : (classes,) array
    signature_ : Signature
    landmarks_ : array of int or None
        Their indices, ascending. New distances may have these columns alone.
    dual_coef_, intercept_ : (scores, n or landmarks) and (scores,) arrays
        For new squared distances S, the scores are ``intercept_ - S @ dual_coef_.T``.
    """

    def __init__(
        self,
        C: float = 3.0,
        *,
        n_components: int | str | None = "half",
        landmarks: int | None = 2000,
        metric: Any = "precomputed",
        metric_params: dict[str, Any] | None = None,
        squared: bool = False,
        class_weight: Any = None,
        backend: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.C, self.n_components, self.landmarks = C, n_components, landmarks
        self.metric, self.metric_params, self.squared = metric, metric_params, squared
        self.class_weight, self.backend, self.random_state = class_weight, backend, random_state

    def _fit_rule(self, training: Input, codes: np.ndarray, costs: np.ndarray) -> Rule:
        n = training.n
        axis_count, landmark_count = self._resolve_sizes(n)
        check_solver_memory(n, min(axis_count or n, n), "lower n_components or landmarks")
        seed = get_seed(self.random_state)
        embedding = embed(training, axis_count, landmarks=landmark_count, seed=seed)
        projector, reference = embedding.projector, embedding.projector.reference
        rms_distance = math.sqrt(projector.mean) or 1.0
        features = np.divide(to_host(embedding.coordinates), rms_distance, dtype=np.float64)
        planes = train_linear_svm(features, codes, costs)
        weights, intercepts = planes.weights / rms_distance, planes.intercept
        if projector.turn is not None:
            weights = weights @ projector.turn.T
            intercepts = intercepts - weights @ projector.origin
        # The coordinates are J |l|^(-1/2) V (diagonal - s) / 2, so w'x = a'(diagonal - s) for
        # a = V' J |l|^(-1/2) w / 2. The cost of a prediction is then independent of the axis count.
        values = projector.eigenvalues
        a = (weights * np.sign(values) / np.sqrt(abs(values)) / 2) @ to_host(projector.vectors)
        a -= a.mean(1, keepdims=True)  # the sum is zero but for the eigenvectors' rounding
        self.dual_coef_, self.intercept_ = a, intercepts + a @ projector.diagonal
        self.signature_, self.landmarks_ = embedding.signature, reference.positions
        scaling = DistanceScaling.from_largest(projector.largest, reference.squared)
        return Rule(reference, -scaling.unit * a, self.intercept_, scaling)

    def _resolve_sizes(self, n: int) -> tuple[int | None, int | None]:
        """The axis count and the landmark count. None stands for all."""
        axis_count: Any = None if self.n_components == "half" else self.n_components
        check_selection(axis_count, "magnitude")
        if self.landmarks is None or (isinstance(self.landmarks, Integral) and self.landmarks >= n):
            return n // 2 if self.n_components == "half" else axis_count, None
        return get_landmark_axis_count(self.landmarks, axis_count), self.landmarks
