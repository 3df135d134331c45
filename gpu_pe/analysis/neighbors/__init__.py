"""Nearest neighbours: exact, or from a landmark embedding's shortlist."""

from gpu_pe.analysis.neighbors.search import Neighbors, build_neighbors_job, find_neighbors

__all__ = ["Neighbors", "build_neighbors_job", "find_neighbors"]
