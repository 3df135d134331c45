"""scikit-learn estimators that learn from distances alone, of any signature."""

from gpu_pe.estimators.centroids import KMeans, NearestCentroid
from gpu_pe.estimators.embedding import PseudoEuclideanEmbedding
from gpu_pe.estimators.krein import KreinSVC
from gpu_pe.estimators.relational import RelationalSVC
from gpu_pe.estimators.separating import SeparatingFeatures
from gpu_pe.estimators.support import SupportObjectSVC

__all__ = [
    "KMeans",
    "KreinSVC",
    "NearestCentroid",
    "PseudoEuclideanEmbedding",
    "RelationalSVC",
    "SeparatingFeatures",
    "SupportObjectSVC",
]
