"""The pseudo-Euclidean space of a distance matrix."""
