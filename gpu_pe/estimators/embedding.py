"""``embed`` as a transformer."""

from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpu_pe.arrays import Array
from gpu_pe.estimators.base import DistanceEstimator
from gpu_pe.estimators.checks import check_input_features, get_seed
from gpu_pe.geometry.embed import embed


class PseudoEuclideanEmbedding(TransformerMixin, DistanceEstimator):
    """Signed coordinates, for the training objects and for new ones.

    The parameters are those of `gpu_pe.embed`, with ``random_state`` for its ``seed``. A later
    step of a pipeline sees plain numbers, and so treats a negative axis as a positive one.

    Attributes
    ----------
    embedding_ : Embedding
        The whole result, with its residuals and explained proportions.
    eigenvalues_, signs_ : (k,) arrays
    signature_ : Signature
    """

    def __init__(
        self,
        n_components: int | None = 10,
        *,
        metric: Any = "precomputed",
        metric_params: dict[str, Any] | None = None,
        select: str = "magnitude",
        center: Any = None,
        squared: bool = False,
        correction: str | None = None,
        landmarks: int | None = None,
        tol: float | None = None,
        backend: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.select, self.center = n_components, select, center
        self.metric, self.metric_params, self.squared = metric, metric_params, squared
        self.correction, self.landmarks, self.tol = correction, landmarks, tol
        self.backend, self.random_state = backend, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "embedding_")

    def fit(self, X: Any, y: Any = None) -> Self:
        """Embed (n, n) distances, or n raw objects."""
        self.embedding_ = embedding = embed(
            self._start_fit(X),
            self.n_components,
            select=self.select,
            center=self.center,
            correction=self.correction,
            landmarks=self.landmarks,
            tol=self.tol,
            seed=get_seed(self.random_state),
        )
        self.eigenvalues_, self.signs_ = embedding.eigenvalues, embedding.signs
        self.signature_ = embedding.signature
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Array:
        """The (n, k) coordinates, with no further pass over the distances."""
        embedding = self.fit(X).embedding_
        return embedding.to_pandas() if self._needs_frame(X) else embedding.coordinates.copy()

    def transform(self, X: Any) -> Array:
        """The coordinates of m new objects: raw, or as (m, n) distances to the training objects."""
        check_is_fitted(self)
        queries = self._validate_queries(X, self.embedding_.projector.reference)
        projection = self.embedding_.project(queries, backend=self.backend)
        return projection.to_pandas() if self._needs_frame(X) else projection.coordinates

    def _needs_frame(self, X: Any) -> bool:
        """scikit-learn takes a frame's index from ``X``, but only if that is a frame too."""
        config = getattr(self, "_sklearn_output_config", {})
        output = config.get("transform", get_config()["transform_output"])
        return output == "pandas" and not hasattr(X, "iloc")

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``axis1``, ``axis2``, ``axis3_negative``, ..."""
        check_input_features(self, input_features)
        return np.array(self.embedding_.axis_names, object)
