"""Signed (pseudo-Euclidean) embeddings of distance matrices, on NVIDIA GPUs and on the CPU."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0.dev0"

# A name's module is imported on first use, so that a job pays only for what it runs.
_PUBLIC = {
    "errors": ["BackendError", "ConvergenceError", "InputError", "TooLargeError"],
    "metrics": ["Rarefaction", "Tree", "rarefy_counts"],
    "sources.distance_matrix": ["DistanceMatrix"],
    "solvers.batched": ["eigh_batch", "eigvalsh_batch"],
    "geometry.affine": [
        "AffineCombinations",
        "Nearest",
        "affine_combinations",
        "affine_squared_distances",
        "nearest_combination",
    ],
    "geometry.affine_pairs": ["affine_between", "affine_inner_products"],
    "geometry.weights": ["Weights", "centroid_weights", "coaxial_weights"],
    "geometry.procrustes": ["Alignment", "align"],
    "geometry.serialization": ["load"],
    "geometry.batch": ["BatchEmbedding", "Signatures", "embed_batch"],
    "geometry.commonality": ["commonality", "recenter"],
    "geometry.embed": ["embed"],
    "geometry.embedding": ["Embedding"],
    "geometry.pairwise": ["pairwise_distances"],
    "geometry.projection": ["Projection"],
    "geometry.signature": ["Signature", "signature"],
    "analysis.diagnosis": ["Diagnosis", "diagnose"],
    "analysis.kmeans": ["Clustering", "kmeans"],
    "analysis.neighbors": ["Neighbors", "find_neighbors"],
    "analysis.dbrda": ["Dbrda", "fit_dbrda"],
    "analysis.mantel": ["MantelTest", "run_mantel_test"],
    "analysis.models": ["ModelTest"],
    "analysis.permanova": ["Permanova", "permanova"],
    "analysis.permdisp": ["Permdisp", "permdisp"],
    "report.page": ["render_report"],
    "report.plots": ["plot_dispersions", "plot_embedding", "plot_shepard", "plot_spectrum"],
    "io.distances": ["read_distances"],
    "io.numbers": ["read_numbers"],
    "io.objects": ["read_objects"],
    "io.writers": ["write_ordination"],
    "io.trees": ["read_tree"],
    "io.tables": ["read_table"],
}
_MODULES = {name: module for module, names in _PUBLIC.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "estimators":
        return import_module("gpu_pe.estimators")
    if name not in _MODULES:
        raise AttributeError(f"module 'gpu_pe' has no attribute {name!r}")
    return getattr(import_module(f"gpu_pe.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
